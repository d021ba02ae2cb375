"""How often a model really gives each final answer: enumerated where that covers most of it, and otherwise sampled."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from scipy.stats import binomtest

from reflectune.common import seed_of
from reflectune.data.answers.finals import is_sentence
from reflectune.data.question import Question
from reflectune.inference.engine.sampler import enumerate_answers
from reflectune.inference.generation import Completion, Generator, Request
from reflectune.inference.loading import LanguageModel
from reflectune.summaries.grouping import Grouper, group_answers, weigh_samples
from reflectune.summaries.shares import Share, format_percent

Asked = tuple[Question, Request]

# What the enumeration leaves out is other answers where replies are short, and where they are sentences it is mostly
# other wordings of the same answers, whose shares would then be too low.
_COVERS_SHORT, _COVERS_SENTENCES = 0.5, 0.8
ROUND = 10  # samples between two looks at the shares
_SETTLED = 17  # points, either way. That takes 10 samples where all agree, and 30 where two answers tie
_STEPS = (1, 5, 10, 25, 50)


@dataclass
class Tally:
    """One question's final answers, the commonest first."""

    shares: list[Share]
    temperature: float
    samples: list[Completion] = field(default_factory=list)  # none where the shares are exact
    margin: int | None = None  # the points by which a sampled share may be off, at 95%
    notes: list[str] = field(default_factory=list)


def enumerated(
    lm: LanguageModel, asked: Sequence[Asked], grouper: Grouper, floor: float, *, always: bool
) -> list[tuple[Completion, Tally | None]]:
    """Return each greedy answer and, `always` or where they cover most of the probability, the exact shares."""
    enumerations, found = enumerate_answers(lm, [request for _, request in asked], floor), []
    for (question, request), one in zip(asked, enumerations, strict=True):
        enough = _COVERS_SENTENCES if is_sentence(question, one.greedy.text) else _COVERS_SHORT
        tally, fits = None, one.greedy.finish != "too_long"
        if always or not fits or sum(answer.probability for answer in one.answers) > enough:
            groups = group_answers(question, one.weighted, grouper)
            tally = Tally(groups, request.temperature)
            if fits and not groups:
                tally.notes.append(f"No finished answer has a probability of {100 * floor:g}% or more.")
            if one.cut_off >= floor:
                tally.notes.append(f"At least {format_percent(100 * one.cut_off)} of answers pass the token limit.")
        found.append((one.greedy, tally))
    return found


def sampled(model: Generator, asked: Sequence[Asked], grouper: Grouper, count: int | None = None) -> list[Tally]:
    """Draw `count` samples of each question or, without it, rounds of samples until its shares have settled."""
    drawn: list[list[Completion]] = [[] for _ in asked]
    unsettled = list(zip(asked, drawn, strict=True))
    while unsettled:
        requests = []
        for (question, request), own in unsettled:
            seeds = [seed_of(question.key, len(own) + index) for index in range(count or ROUND)]
            requests.append(replace(request, seeds=seeds))
        for (_, own), samples in zip(unsettled, model.generate(requests), strict=True):
            own += samples
        grouper.read((question, text) for (question, _), own in unsettled for text, _ in weigh_samples(own))
        unsettled = [(one, own) for one, own in unsettled if not (count or has_settled(one[0], own, grouper))]
    return [tally_of(*one, own, grouper) for one, own in zip(asked, drawn, strict=True)]


def has_settled(question: Question, samples: Sequence[Completion], grouper: Grouper) -> bool:
    """Tell whether the top share is known well enough."""
    groups = group_answers(question, weigh_samples(samples), grouper)
    low, high = _interval(groups[0].percent if groups else 0, len(samples))
    return (high - low) / 2 <= _SETTLED


def _interval(percent: float, count: int) -> tuple[float, float]:
    """Return Wilson's 95% interval of a share of `count` samples."""
    low, high = binomtest(round(percent * count / 100), count).proportion_ci(method="wilson")
    return 100 * low, 100 * high


def tally_of(question: Question, request: Request, samples: list[Completion], grouper: Grouper) -> Tally:
    """Name the answers that came at least twice, in steps that are no finer than a share's standard error."""
    count, tally = len(samples), Tally([], request.temperature, samples)
    if samples[0].finish == "too_long":
        return tally
    if cut := sum(sample.finish != "stop" for sample in samples):
        limit = request.max_new_tokens
        tally.notes.append(f"{cut} of {count} samples were cut off at {limit} tokens, and so have no final answer.")
    # Of an answer that came once, nothing is known but that it is possible.
    groups = [one for one in group_answers(question, weigh_samples(samples), grouper) if one.percent * count > 150]
    if not groups:
        tally.notes.append(f"No final answer came twice in {count} samples.")
        return tally
    intervals = [_interval(one.percent, count) for one in groups]
    step = next(step for step in _STEPS if step >= max(high - low for low, high in intervals) / 4)
    # The largest remainders are rounded up, that of the unnamed rest too, so that all add up to 100.
    parts = [one.percent / step for one in groups]
    parts = [round(part, 6) for part in (*parts, 100 / step - sum(parts))]
    raised = sorted(range(len(parts)), key=lambda index: -(parts[index] % 1))[: 100 // step - sum(map(int, parts))]
    percents = [step * (int(part) + (index in raised)) for index, part in enumerate(parts[:-1])]
    tally.shares = [Share(one.answer, percent) for one, percent in zip(groups, percents, strict=True) if percent]
    off = max(max(shown - low, high - shown) for shown, (low, high) in zip(percents, intervals, strict=True))
    tally.margin = math.ceil(off)
    return tally
