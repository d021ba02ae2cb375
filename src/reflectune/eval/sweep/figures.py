"""The figures of one system on one set of questions."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

from reflectune.confidence.calibrator import Evidence
from reflectune.data.questions.question import Question
from reflectune.settings.summaries import ScoreKind
from reflectune.stats.calibration import RiskPoint, calibration, paired_calibration, reliability, risk_coverage
from reflectune.stats.derived import gap_closed, spearman_within
from reflectune.stats.intervals import (
    Estimate,
    mean,
    mean_difference,
    paired_difference,
    proportion,
    proportion_difference,
)
from reflectune.store.results import Curves, Outcome

Named = tuple[str, str | None, Estimate]  # metric, confidence method, estimate
Columns = dict[str, list[float | None]]  # confidences by method
_NOT_PLOTTED = ("eagle_argmax", "last_layer", "base_rate")


def outcome_figures(
    outcomes: Mapping[Question, Outcome], kinds: Sequence[ScoreKind], seed: int
) -> Iterator[tuple[str, Estimate]]:
    """Yield whatever these outcomes allow: scores, judge-free checks, length, accuracy and explanations."""
    rows = list(outcomes.values())
    if summaries := [row.summary for row in rows if row.summary]:
        for kind in kinds:
            gains = [row.gain[kind] for row in rows]
            yield kind, mean([row.scores[kind] for row in rows], seed)
            yield f"{kind}_gain", mean_difference(gains, seed)
            yield f"{kind}_gap_closed", gap_closed(gains, [row.teacher_gain[kind] for row in rows], seed)
        yield "words", mean([len(summary.text.split()) for summary in summaries], seed)
        yield "unreadable", proportion([summary.problem not in (None, "invented") for summary in summaries], seed)
    if checks := [row.check for row in rows if row.check]:
        yield "total_variation", mean([check.total_variation for check in checks], seed)
        yield "named_mass", mean([check.named_mass for check in checks], seed)
        stated, sampled = [check.stated_top for check in checks], [check.sampled_top for check in checks]
        yield "share_spearman", spearman_within(stated, sampled, [question.set for question in outcomes], seed)
    if any(row.correct is not None for row in rows):
        yield "accuracy", proportion([row.correct for row in rows], seed)
    explained = [row.explanation["figures"] for row in rows if row.explanation]
    for name in dict.fromkeys(name for figures in explained for name in figures):
        yield f"explanation_{name}", mean([figures.get(name) for figures in explained], seed)


def outcome_differences(
    ours: Sequence[Outcome], theirs: Sequence[Outcome], kinds: Sequence[ScoreKind], seed: int
) -> Iterator[tuple[str, Estimate]]:
    """Yield paired differences, above 0 where `ours` is better."""

    def difference(figure: Callable[[Outcome], float | None]) -> Estimate:
        return paired_difference([*map(figure, ours)], [*map(figure, theirs)], seed)

    for kind in kinds:
        yield (
            kind,
            paired_difference([row.gain.get(kind) for row in ours], [row.gain.get(kind) for row in theirs], seed),
        )
    yield "total_variation", _negated(difference(lambda row: row.check.total_variation if row.check else None))
    yield "named_mass", difference(lambda row: row.check.named_mass if row.check else None)
    yield "accuracy", proportion_difference([row.correct for row in ours], [row.correct for row in theirs], seed)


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
            yield "brier", method, _negated(found.brier)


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


def _negated(estimate: Estimate) -> Estimate:
    value, low, high = (None if end is None else -end for end in (estimate.value, estimate.high, estimate.low))
    return replace(estimate, value=value, low=low, high=high)
