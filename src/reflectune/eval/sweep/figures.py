"""The figures of one system on one set of questions."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any, Literal

from reflectune.data.questions.question import Question
from reflectune.settings.summaries import ScoreKind
from reflectune.stats.derived import gap_closed, spearman_within
from reflectune.stats.intervals import (
    Estimate,
    mean,
    mean_difference,
    paired_difference,
    proportion,
    proportion_difference,
)
from reflectune.store.results import Comparison, Outcome


def outcome_figures(
    outcomes: Mapping[Question, Outcome], kinds: Sequence[ScoreKind], seed: int
) -> Iterator[tuple[str, Estimate]]:
    """Yield whatever these outcomes allow: scores, judge-free checks, length, accuracy and explanations."""
    rows = list(outcomes.values())
    if summaries := [row.summary for row in rows if row.summary]:
        for kind in kinds:
            gains = [row.gain.get(kind) for row in rows]
            yield kind, mean([row.scores.get(kind) for row in rows], seed)
            yield f"{kind}_gain", mean_difference(gains, seed)
            yield f"{kind}_gap_closed", gap_closed(gains, [row.teacher_gain.get(kind) for row in rows], seed)
        yield "words", mean([len(summary.text.split()) for summary in summaries], seed)
        yield "unreadable", proportion([summary.problem not in (None, "invented") for summary in summaries], seed)
    if any(row.share_score is not None for row in rows):
        yield "share_score", mean([row.share_score for row in rows], seed)
        yield "skill", gap_closed([row.share_gain for row in rows], [row.teacher_share_gain for row in rows], seed)
    if any(row.first_correct is not None for row in rows):
        yield "first_answer_accuracy", proportion([row.first_correct for row in rows], seed)
    if checks := [row.check for row in rows if row.check]:
        yield "total_variation", mean([check.total_variation for check in checks], seed)
        yield "repeated", proportion([row.repeated for row in rows], seed)
        yield "greedy_first", proportion([row.greedy_first for row in rows], seed)
        yield "runner_up_named", proportion([row.runner_up_named for row in rows], seed)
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
    pairs = ((own.share_gain, other.share_gain) for own, other in zip(ours, theirs, strict=True))
    leads = [None if own is None or other is None else own - other for own, other in pairs]
    yield "share_score", mean_difference(leads, seed)
    yield "skill", gap_closed(leads, [row.teacher_share_gain for row in ours], seed)
    firsts = ([row.first_correct for row in side] for side in (ours, theirs))
    yield "first_answer_accuracy", proportion_difference(next(firsts), next(firsts), seed)
    named = ([row.runner_up_named for row in side] for side in (ours, theirs))
    yield "runner_up_named", proportion_difference(next(named), next(named), seed)
    yield "total_variation", negated(difference(lambda row: row.check.total_variation if row.check else None))
    yield "named_mass", difference(lambda row: row.check.named_mass if row.check else None)
    yield "accuracy", proportion_difference([row.correct for row in ours], [row.correct for row in theirs], seed)


def negated(estimate: Estimate) -> Estimate:
    value, low, high = (None if end is None else -end for end in (estimate.value, estimate.high, estimate.low))
    return replace(estimate, value=value, low=low, high=high)


def compared(estimate: Estimate, **where: Any) -> Comparison:
    said: Literal["better", "worse", "cannot be told apart"] = "cannot be told apart"
    if estimate.low is not None and estimate.low > 0:
        said = "better"
    elif estimate.high is not None and estimate.high < 0:
        said = "worse"
    return Comparison(**where, **asdict(estimate), verdict=said)
