"""Stated shares: the one format in which a summary writes them, its parser, and their score against the true ones.

It needs no judge, and it is proper: a summary scores highest by stating each answer's true probability.
"""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from reflectune.settings.stages import Style

_REST = "something else"
_IN_WORDS = ((90, "Almost certainly"), (50, "Most likely"), (20, "Possibly"), (0, "Less likely"))
_PERCENT = re.compile(r"\(\s*(\d{1,3}(?:\.\d+)?|<\s*1)\s*%\s*\)")
_SEPARATOR = re.compile(r"\s*[,;]?\s*(?:(?:or|and)\s+)?")
_GOES_ON = re.compile(r"\s*(?:[,;]?\s*or\b|[.,;]?\s*$)")
_ENDING = re.compile(rf"\s*(?:[,;]?\s*or {_REST})?\s*\.?\s*")


@dataclass(frozen=True)
class Share:
    """An answer, and how often it is said to be given."""

    answer: str
    percent: float


def name_of(answer: str) -> str:
    """Return an answer as a summary names it: on one line, and with nothing that reads as a share or as the rest."""
    name = _PERCENT.sub(r"[\1%]", " ".join(answer.split()))
    return f'"{name}"' if name.lower() == _REST else name


def single_answer_shares(answer: str) -> list[Share]:
    """Return the shares that a plain answer stands for."""
    return [Share(name_of(answer), 100)]


def fixed_width(percent: float) -> str:
    """Write a share with two whole digits, so that each digit always means the same: 62, 07 or 00.4, and never 0."""
    return f"{min(99, round(percent)):02d}" if percent >= 0.95 else f"00.{max(1, round(10 * percent))}"


def format_percent(percent: float) -> str:
    """Show a share to a user: in whole percent, and never as a bare 0%."""
    return "<1%" if percent < 1 else f"{percent:.0f}%"


def with_whole_percents(text: str) -> str:
    """Write the shares in a model's text as people read them."""
    return _PERCENT.sub(lambda found: f"({format_percent(0 if '<' in found[1] else float(found[1]))})", text)


def write_summary(shares: Sequence[Share], style: Style = "shares", *, fixed: bool = False) -> str:
    """Write `Canberra (70%), or Sydney (20%), or something else.`, or the same in words. Targets are `fixed` width."""
    if not shares:
        return ""
    unnamed = sum(share.percent for share in shares) <= 95
    if style == "shares":
        percents = [f"{fixed_width(one.percent)}%" if fixed else format_percent(one.percent) for one in shares]
        named = [f"{one.answer} ({percent})" for one, percent in zip(shares, percents, strict=True)]
        return ", or ".join([*named, _REST] if unnamed else named) + "."
    labels = (next(words for least, words in _IN_WORDS if share.percent >= least) for share in shares)
    text = " ".join(f"{label}: {share.answer.rstrip('.')}." for label, share in zip(labels, shares, strict=True))
    return f"{text} It could be {_REST}." if unnamed else text


def listed_shares(text: str) -> list[Share] | None:
    """Return the shares as they are written, repeats included, or `None` unless the whole text is a list of them."""
    *parts, ending = _PERCENT.split(text)
    if not parts or not _ENDING.fullmatch(ending):
        return None
    shares = []
    for index, (before, percent) in enumerate(zip(parts[::2], parts[1::2], strict=True)):
        name = " ".join((_SEPARATOR.sub("", before, count=1) if index else before).split())
        if not name:
            return None
        shares.append(Share(name, 0.5 if percent.startswith("<") else float(percent)))
    return shares


def read_shares(text: str) -> list[Share] | None:
    """Return the stated shares, or `None` unless the whole text is a list of them that adds up to at most 100."""
    percents: dict[str, float] = {}
    for share in listed_shares(text) or ():
        percents[share.answer] = percents.get(share.answer, 0) + share.percent
    if sum(percents.values()) > 100 + len(percents) / 2:  # rounding adds at most half a point an answer
        return None
    return [Share(name, percent) for name, percent in percents.items() if percent and name.lower() != _REST] or None


def leading_answer(text: str) -> str:
    """Return the first answer of a reply that is written as a summary, in either style, and any other reply whole."""
    labels = "|".join(words for _, words in _IN_WORDS)
    named = re.split(rf"(?:^|\s)(?:{labels}): ", text)
    opening = named[0] or named[min(1, len(named) - 1)]
    first, *rest = _PERCENT.split(opening)
    # "The largest part (78%) is nitrogen" is no summary. One ends at its share, or goes on to another answer.
    if rest and not (_GOES_ON.match(rest[1]) or (len(rest) > 2 and listed_shares(opening))):
        first = opening
    return first.strip() or text


def share_score(stated: Mapping[str, float], true: Mapping[str, float]) -> float:
    """Return the sum of `2 s p - s s` over the named answers. Both mappings give fractions, by group."""
    return sum(2 * share * true.get(label, 0) - share * share for label, share in stated.items())


def unreadable_score(greedy_probability: float) -> float:
    """Return the lower of 0 and the greedy answer's score, so that writing what cannot be read never pays."""
    return min(0.0, 2 * greedy_probability - 1)


@dataclass(frozen=True)
class ShareCheck:
    """How one summary's shares compare with the true ones, exact or sampled. All four are fractions."""

    total_variation: float
    named_mass: float
    stated_top: float | None
    sampled_top: float | None  # the true share of the answer that the summary puts on top


# The worst of both figures, so that a model gains nothing by writing what cannot be read.
UNREADABLE = ShareCheck(total_variation=1, named_mass=0, stated_top=None, sampled_top=None)


def check_shares(named: Sequence[str], percents: Sequence[float], fresh: Sequence[str]) -> ShareCheck:
    """Compare a summary's group labels and percentages with the labels of fresh samples."""
    stated: dict[str, float] = {}
    for label, percent in zip(named, percents, strict=True):
        stated[label] = stated.get(label, 0) + percent / max(100, sum(percents))
    counts = Counter(fresh)
    return check_fractions(stated, {label: counts[label] / len(fresh) for label in stated})


def check_fractions(stated: Mapping[str, float], true: Mapping[str, float]) -> ShareCheck:
    """Compare the stated and the true fraction of each named group."""
    named_mass = sum(true.values())
    rest = abs(sum(stated.values()) - named_mass)  # what is unnamed is one group
    top = max(stated, key=stated.__getitem__)
    variation = (sum(abs(stated[label] - true[label]) for label in stated) + rest) / 2
    return ShareCheck(variation, named_mass, stated[top], true[top])
