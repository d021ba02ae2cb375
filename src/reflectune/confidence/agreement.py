"""Confidence as the share that goes to the given answer: of the model's samples, or of its own summary."""

from collections.abc import Sequence

from reflectune.confidence.estimator import Estimator
from reflectune.confidence.passes import Item, Passes
from reflectune.summaries.grouping import Grouper
from reflectune.summaries.shares import name_of


class SelfConsistency(Estimator):
    """The share of samples that agree with the answer."""

    needs = frozenset({"samples"})

    def estimate(self, items: Sequence[Item], passes: Passes) -> list[float | None]:
        return [
            _share(item, [(sample.text, 1 / len(samples)) for sample in samples], passes.grouper)
            for item, samples in zip(items, passes.samples(items), strict=True)
        ]


class Stated(Estimator):
    """The share that the model's one-pass summary gives to the answer."""

    needs = frozenset({"summary"})

    def estimate(self, items: Sequence[Item], passes: Passes) -> list[float | None]:
        return [
            _share(item, [(one.answer, one.percent / 100) for one in passes.stated.get(item[0]) or ()], passes.grouper)
            for item in items
        ]


def _share(item: Item, shares: Sequence[tuple[str, float]], grouper: Grouper) -> float | None:
    if not shares:
        return None
    question, answer = item
    own, *labels = grouper.labels(question, [name_of(answer), *(name_of(text) for text, _ in shares)])
    return min(1.0, round(float(sum(part for label, (_, part) in zip(labels, shares, strict=True) if label == own)), 9))
