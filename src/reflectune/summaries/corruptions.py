"""Summaries that are made worse on purpose: the rejected side of pairs, and the shuffled control's targets."""

from collections.abc import Iterable, Sequence
from itertools import groupby

from reflectune.data.questions.question import Question
from reflectune.summaries.grouping import Grouper
from reflectune.summaries.shares import Share, name_of

CORRUPTIONS = ("dropped", "invented", "swapped", "scaled")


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
    taken = min(shares[0].percent, max(1, round(0.4 * shares[0].percent)))
    changed = [Share(shares[0].answer, shares[0].percent - taken), Share(answer, taken), *shares[1:]]
    return sorted((share for share in changed if share.percent > 0), key=lambda share: -share.percent)


def swapped(shares: Sequence[Share]) -> list[Share] | None:
    """Exchange the shares of the first and the last answer, where they differ."""
    if len(shares) < 2 or shares[0].percent == shares[-1].percent:
        return None
    first, *middle, last = shares
    return [Share(last.answer, first.percent), *middle, Share(first.answer, last.percent)]


def scaled(shares: Sequence[Share]) -> list[Share]:
    """Keep the answers and their ratios, and turn sure into unsure or the reverse. The neutral judge sees no change."""
    total = sum(share.percent for share in shares)
    factor = 1 / 3 if total > 50 else 95 / total
    return [Share(share.answer, share.percent * factor) for share in shares]
