"""The metrics of one checkpoint's confidences on one set of questions."""

from collections.abc import Iterator, Sequence
from itertools import combinations

from reflectune.confidence.estimator import Evidence
from reflectune.confidence.selection import Columns, fit_abstention
from reflectune.eval.sweep.figures import negated
from reflectune.stats.calibration import (
    Confidences,
    RiskPoint,
    auroc,
    calibration,
    paired_calibration,
    reliability,
    risk_coverage,
)
from reflectune.stats.intervals import Estimate, proportion
from reflectune.store.results import Curves

Named = tuple[str, str | None, Estimate]  # metric, confidence method, estimate
RISK, DELTA = 0.2, 0.05  # of `coverage_at_risk` and `error_at_risk`
_NOT_PLOTTED = ("eagle_argmax", "last_layer", "base_rate")


def confidence_figures(columns: Columns, correct: Sequence[bool], seed: int) -> Iterator[Named]:
    """Yield each method's calibration metrics."""
    for method, column in columns.items():
        found = calibration(column, correct, seed)
        yield from ((metric, method, getattr(found, metric)) for metric in ("ece", "auroc", "brier", "prr"))
        yield "ece_floor", method, Estimate(found.ece_floor, None, None, found.n)
        yield "coverage", method, proportion([value is not None for value in column], seed)


def at_risk(
    method: str, dev: Confidences, dev_correct: Sequence[bool], test: Confidences, correct: Sequence[bool], seed: int
) -> Iterator[Named]:
    """Yield the share of test questions that a development threshold answers, and the share of those that are wrong."""
    rule = fit_abstention(dev, dev_correct if dev else [], RISK, DELTA)
    answered = [not rule.abstains(value) for value in test]
    yield "coverage_at_risk", method, proportion(answered, seed)
    yield "error_at_risk", method, proportion([not y for y, kept in zip(correct, answered, strict=True) if kept], seed)


def method_differences(
    columns: Columns, correct: Sequence[bool], seed: int
) -> Iterator[tuple[str, str, str, Estimate]]:
    """Yield each pair of methods, a metric, and their paired difference: above 0 where the first is better."""
    for method, rival in combinations(_compared(columns), 2):
        found = paired_calibration(columns[method], columns[rival], correct, seed)
        if found.n:
            yield method, rival, "auroc", found.auroc
            yield method, rival, "brier", negated(found.brier)


def model_differences(
    ours: Columns, correct: Sequence[bool], theirs: Columns, their_correct: Sequence[bool], seed: int
) -> Iterator[Named]:
    """Yield each method's paired differences between two models, above 0 where ours is better."""
    for method in (method for method in _compared(ours) if method in theirs and method != "base_rate"):
        found = paired_calibration(ours[method], theirs[method], correct, seed, b_correct=their_correct)
        if found.n:
            yield "auroc", method, found.auroc
            yield "brier", method, negated(found.brier)


def _compared(columns: Columns) -> list[str]:
    """Each method once, after its map where it has one. EAGLE leads, and the pick comes next."""
    methods = [method for method in columns if f"{method}_calibrated" not in columns]
    return sorted(methods, key=lambda method: (method != "eagle_calibrated", method != "combined"))


def curves(
    name: str, system: str, columns: Columns, evidence: Sequence[Evidence], correct: Sequence[bool], seed: int
) -> Curves:
    """Return what the calibration plots are drawn from."""
    depth = max((len(one.layers or ()) for one in evidence), default=0)
    by_layer = ([one.layers[layer] if one.layers else None for one in evidence] for layer in range(depth))
    plotted = [method for method in columns if method.removesuffix("_calibrated") not in _NOT_PLOTTED]
    return Curves(
        set=name,
        system=system,
        reliability={method: reliability(columns[method], correct) for method in plotted},
        risk={method: _thinned(risk_coverage(columns[method], correct)) for method in plotted},
        auroc_by_layer=[auroc(column, correct, seed) for column in by_layer],
    )


def _thinned(points: list[RiskPoint]) -> list[RiskPoint]:
    return points[:: -max(1, len(points) // 100)][::-1]  # a plot needs no more, and the last point stays
