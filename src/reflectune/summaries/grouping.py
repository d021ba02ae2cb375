"""Decide which answers to a question are the same answer, and add up their weights."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from reflectune.data.answers import extract, normal_form
from reflectune.data.answers.numbers import values_of
from reflectune.data.question import Question
from reflectune.inference.generation import Completion
from reflectune.summaries.shares import Share, name_of

Entails = Callable[[list[tuple[str, str]]], list[float]]
Weighted = Sequence[tuple[str, float]]


class Grouper:
    """Groups by the extracted option, number or verdict, by normalized text, or by entailment both ways."""

    def __init__(self, mode: str = "rule", entails: Entails | None = None) -> None:
        self._mode, self._entails = mode, entails

    def labels(self, question: Question, answers: Sequence[str]) -> list[str]:
        """Return a label for each answer; equal labels are one group."""
        labels = _rule_labels(question, answers)
        by_meaning = {"auto": ("long",), "entailment": ("short", "long")}.get(self._mode, ())
        if self._entails is None or question.format not in by_meaning:
            return labels
        wordings = {label: answers[labels.index(label)] for label in labels if label}
        joined = _join_by_entailment(question.question, wordings, self._entails)
        return [joined.get(label, label) for label in labels]


def _rule_labels(question: Question, answers: Sequence[str]) -> list[str]:
    """Read each distinct answer once. "20%" joins whichever of 0.2 and 20 is among the answers."""
    readings = {answer: extract(question, answer) for answer in dict.fromkeys(answers)}
    present = set(readings.values())
    labels = {}
    for answer, reading in readings.items():
        if reading is None:
            labels[answer] = normal_form(answer)
        else:
            labels[answer] = "=" + next((value for value in values_of(reading) if value in present), reading)
    return [labels[answer] for answer in answers]


def _join_by_entailment(question: str, wordings: dict[str, str], entails: Entails) -> dict[str, str]:
    """Let the first ungrouped answer take all that are equivalent to it, until none is left."""
    texts = {label: f"{question} {wording}" for label, wording in wordings.items()}
    joined: dict[str, str] = {}
    while left := [label for label in texts if label not in joined]:
        head, *others = left
        if others:
            forward = entails([(texts[head], texts[other]) for other in others])
            others = [other for other, probability in zip(others, forward, strict=True) if probability >= 0.5]
        if others:
            back = entails([(texts[other], texts[head]) for other in others])
            others = [other for other, probability in zip(others, back, strict=True) if probability >= 0.5]
        joined |= dict.fromkeys([head, *others], head)
    return joined


def weigh_samples(samples: Sequence[Completion]) -> Weighted:
    """Give each finished sample an equal weight. Cut-off samples count, but are never named."""
    return [(sample.text, 1 / len(samples)) for sample in samples if sample.finish == "stop"]


def group_answers(question: Question, answers: Weighted, grouper: Grouper, first: str | None = None) -> list[Share]:
    """Return the groups, the largest first, each named by its likeliest wording. Empty answers are never named.

    With `first`, that answer leads and names its own group, even where its share is 0.
    """
    named = [(name_of(text), weight) for text, weight in [(first, 0.0), *answers] if text]
    groups: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for label, (name, weight) in zip(grouper.labels(question, [name for name, _ in named]), named, strict=True):
        groups[label][name] += weight
    shares = [Share(max(own, key=own.__getitem__), round(100 * sum(own.values()), 9)) for own in groups.values()]
    leading = [Share(named[0][0], shares.pop(0).percent)] if first else []
    return leading + sorted(shares, key=lambda share: -share.percent)
