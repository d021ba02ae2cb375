"""The metrics of one checkpoint's confidences on one set of questions."""

from collections.abc import Iterator, Sequence

from reflectune.confidence.calibrator import Evidence
from reflectune.eval.sweep.figures import negated
from reflectune.stats.calibration import RiskPoint, calibration, paired_calibration, reliability, risk_coverage
from reflectune.stats.intervals import (
    Estimate,
    proportion,
)
from reflectune.store.results import Curves

Named = tuple[str, str | None, Estimate]  # metric, confidence method, estimate
Columns = dict[str, list[float | None]]  # confidences by method
_NOT_PLOTTED = ("eagle_argmax", "last_layer", "base_rate")


def confidence_figures(columns: Columns, correct: Sequence[bool], seed: int) -> Iterator[Named]:
    """Yield each method's calibration figures."""
    for method, column in columns.items():
        found = calibration(column, correct, seed)
        yield from ((metric, method, getattr(found, metric)) for metric in ("ece", "auroc", "brier"))
        yield "ece_floor", method, Estimate(found.ece_floor, None, None, found.n)
        yield "coverage", method, proportion([value is not None for value in column], seed)


def confidence_differences(columns: Columns, correct: Sequence[bool], seed: int) -> Iterator[Named]:
    """Yield calibrated EAGLE's paired differences from each other fitted method, above 0 where EAGLE is better."""
    for method, column in columns.items() if "eagle_calibrated" in columns else ():
        if method in ("combined", "base_rate") or (method.endswith("_calibrated") and method != "eagle_calibrated"):
            found = paired_calibration(columns["eagle_calibrated"], column, correct, seed)
            yield "auroc", method, found.auroc
            yield "brier", method, negated(found.brier)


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
        auroc_by_layer=[calibration(column, correct, seed).auroc for column in by_layer],
    )


def _thinned(points: list[RiskPoint]) -> list[RiskPoint]:
    return points[:: -max(1, len(points) // 100)][::-1]  # a plot needs no more, and the last point stays
