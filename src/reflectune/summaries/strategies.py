"""The summaries that are written by rule, and the checks on those that a model writes.

A sample-based summary is given the teacher samples and nothing else, so it cannot have seen the judge's.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Literal

from reflectune.data.questions.question import Question
from reflectune.inference.generation import Completion
from reflectune.settings.summaries import Style
from reflectune.summaries.grouping import Grouper
from reflectune.summaries.shares import Share, name_of, read_shares

Problem = Literal["too_long", "cut_off", "empty", "unreadable", "invented"]


def tally(
    question: Question, teacher: Sequence[Completion], grouper: Grouper, most: int, round_to: int = 1
) -> list[Share]:
    """Name the commonest groups by their commonest wording. Cut-off and empty samples count, but are never named."""
    whole = [name_of(sample.text) for sample in teacher if sample.finish == "stop" and sample.text]
    groups: dict[str, Counter[str]] = {}
    for label, wording in zip(grouper.labels(question, whole), whole, strict=True):
        groups.setdefault(label, Counter())[wording] += 1
    largest = sorted(groups.values(), key=lambda group: -group.total())[:most]
    exact = [100 * group.total() / len(teacher) for group in largest]
    rounded = [round_to * int(percent / round_to + 0.5) for percent in exact]
    while sum(rounded) > 100:
        rounded[max(range(len(exact)), key=lambda index: (rounded[index] - exact[index], index))] -= round_to
    named = zip(largest, rounded, strict=True)
    return [Share(group.most_common(1)[0][0], percent) for group, percent in named if percent]


def read_summary(written: Completion, style: Style) -> tuple[list[Share] | None, Problem | None]:
    """Return the shares that a model's summary states, or what is wrong with it."""
    if written.finish != "stop":
        return None, "cut_off" if written.finish == "length" else "too_long"
    if not written.text:
        return None, "empty"
    if style == "prose":
        return None, None
    stated = read_shares(written.text)
    return stated, None if stated else "unreadable"


def not_among(question: Question, shares: Sequence[Share], answers: Sequence[str], grouper: Grouper) -> list[Share]:
    """Return the shares whose answer is in no group of `answers`."""
    labels = grouper.labels(question, [*map(name_of, answers), *(share.answer for share in shares)])
    held = set(labels[: len(answers)])
    return [share for share, label in zip(shares, labels[len(answers) :], strict=True) if label not in held]


def borrowed(greedy: str, other: Sequence[Share]) -> list[Share]:
    """Put the greedy answer at the head of another question's alternatives and shares."""
    name = name_of(greedy)
    top = sum(share.percent for index, share in enumerate(other) if index == 0 or share.answer == name)
    return [Share(name, top or 100), *(share for share in other[1:] if share.answer != name)]


def with_shares_of(own: Sequence[Share], other: Sequence[Share]) -> list[Share]:
    """Give a question's answers another question's shares, for as many answers as both name."""
    return [Share(mine.answer, theirs.percent) for mine, theirs in zip(own, other, strict=False)]


def donor_questions(questions: Iterable[Question]) -> dict[Question, Question]:
    """Map each question to the next of its set and split, in an order that has nothing to do with meaning."""
    following: dict[Question, Question] = {}
    in_order = sorted(questions, key=lambda question: (question.set, question.split, question.key))
    for _, group in groupby(in_order, key=lambda question: (question.set, question.split)):
        ring = list(group)
        following |= dict(zip(ring, ring[1:] + ring[:1], strict=True))
    return following


def dropped(shares: Sequence[Share]) -> list[Share] | None:
    """Leave out the second answer, and give its share to the first."""
    if len(shares) < 2:
        return None
    return [Share(shares[0].answer, shares[0].percent + shares[1].percent), *shares[2:]]


def invented(shares: Sequence[Share], answer: str) -> list[Share]:
    """Give 40% of the first answer's share to one that was never sampled."""
    taken = max(1, round(0.4 * shares[0].percent))
    changed = [Share(shares[0].answer, shares[0].percent - taken), Share(answer, taken), *shares[1:]]
    return sorted((share for share in changed if share.percent > 0), key=lambda share: -share.percent)


def swapped(shares: Sequence[Share]) -> list[Share] | None:
    """Exchange the shares of the first and the last answer, where they differ."""
    if len(shares) < 2 or shares[0].percent == shares[-1].percent:
        return None
    first, *middle, last = shares
    return [Share(last.answer, first.percent), *middle, Share(first.answer, last.percent)]
