"""What a sweep's results show, as facts from which its conclusion and its warnings are worded."""

import math
import re
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path

from reflectune.stats.intervals import paired_difference, proportion
from reflectune.store.checkpoints import trainer_of
from reflectune.store.records import Summary
from reflectune.store.results import Comparison, QuestionResult, Results

ENOUGH_FOR_COLLAPSE = 10  # questions
_POWER = (1.96 + 0.84) / 1.96  # a lead of this many half intervals is found four times in five
_FOUR_IN_FIVE = 0.8


def subject_of(results: Results) -> str:
    """Return the system that the conclusion is about: the mean over seeds, else the best checkpoint."""
    return results.subject or results.best or "base"


def shuffled_controls(results: Results) -> list[str]:
    """Return the controls that are trained adapters. One with several seeds counts once, as their mean."""
    averaged = {name for one in results.systems for name in one.seeds}
    return [one.name for one in results.systems if one.kind == "control" and one.folder and one.name not in averaged]


def training_of(name: str) -> tuple[str, str]:
    """Return the variant and the trainer of a checkpoint, such as `main` and `sft` for `main/sft-seed1/step-20`."""
    series = Path(re.sub(r"/((step|checkpoint)-\d+|final)/?$", "", name))
    return series.parent.as_posix(), trainer_of(series)


def value_of(results: Results, system: str, metric: str) -> float | None:
    """Return a metric of all sets on the reported split."""
    figure = results.figure(system, metric)
    return figure.value if figure else None


def lead_over(results: Results, baseline: str, metric: str, system: str | None = None) -> Comparison | None:
    """Return a paired difference from a baseline over all sets, by default the subject's."""
    wanted = (results.overall, system or subject_of(results), baseline, metric)
    return next((one for one in results.comparisons if (one.set, one.system, one.against, one.metric) == wanted), None)


def questions_needed(lead: Comparison, smallest: float) -> int | None:
    """Estimate how many questions would put a lead of the size seen above 0, or else below `smallest`."""
    if lead.value is None or lead.low is None or lead.high is None:
        return None
    needed = lead.n * (_POWER * (lead.high - lead.low) / 2 / max(lead.value, smallest - lead.value)) ** 2
    needed = max(needed, 2 * lead.n, 50)  # an estimate from few questions is rough, so never advise a small step
    step = 10 ** int(math.log10(needed)) / 2
    return int(math.ceil(needed / step) * step)


def seeds_disagree(results: Results, lead: Comparison) -> bool:
    """Tell whether most of a lead's uncertainty comes from the seeds, which more questions would not lessen."""
    own = lead_over(results, lead.against, lead.metric, results.best)
    if own is None or own.low is None or own.high is None or lead.low is None or lead.high is None:
        return False
    return (lead.high - lead.low) ** 2 > 2 * (own.high - own.low) ** 2


def controls_that_beat_the_teacher(results: Results, questions: Sequence[QuestionResult]) -> list[str]:
    """Return the controls that the judge prefers to the teacher beyond a paired interval, by the deciding score."""
    reported = [one.outcomes for one in questions if one.split == results.split]

    def gains(system: str) -> list[float | None]:
        return [one[system].gain.get(results.kinds[0]) if system in one else None for one in reported]

    # Pasted samples hold all that the teacher does, so a sound judge may prefer them.
    controls = [one.name for one in results.systems if one.kind == "control" and one.name != "concatenate"]
    leads = {name: paired_difference(gains(name), gains(results.teacher)) for name in controls if results.kinds}
    return [name for name, lead in leads.items() if lead.low is not None and lead.low > 0]


def collapse_of(results: Results, questions: Sequence[QuestionResult], system: str) -> str | None:
    """Say how a system's summaries are all alike, where the teacher's are not: in their text, or in their shares."""

    def commonest(name: str, part: Callable[[Summary], Hashable]) -> tuple[int, int]:
        outcomes = (one.outcomes.get(name) for one in questions if one.split == results.split)
        parts = [part(one.summary) for one in outcomes if one and one.summary]
        return max(Counter(filter(None, parts)).values(), default=0), len(parts)

    tests: list[tuple[str, float, Callable[[Summary], Hashable]]] = [
        ("are one and the same text", 0.5, lambda summary: summary.text),
        ("state the very same shares", _FOUR_IN_FIVE, lambda summary: tuple(s.percent for s in summary.stated or ())),
    ]
    for alike, most, part in tests:
        (same, total), (teachers, taught) = commonest(system, part), commonest(results.teacher, part)
        if total >= ENOUGH_FOR_COLLAPSE and same > most * total:
            low = proportion([index < same for index in range(total)]).low or 0
            if not taught or low > teachers / taught:
                return f"{same} of its {total} summaries {alike}"
    return None
