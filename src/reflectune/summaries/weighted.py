"""Weighted answers, from samples or from enumeration, and their groups. What they leave of 1 is the unnamed rest."""

from collections import defaultdict
from collections.abc import Sequence

from reflectune.data.questions.question import Question
from reflectune.inference.generation import Completion
from reflectune.summaries.grouping import Grouper
from reflectune.summaries.shares import Share, name_of

Weighted = Sequence[tuple[str, float]]


def weigh_samples(samples: Sequence[Completion]) -> Weighted:
    """Give each finished sample an equal weight. Cut-off samples count, but are never named."""
    return [(sample.text, 1 / len(samples)) for sample in samples if sample.finish == "stop"]


def group_answers(question: Question, answers: Weighted, grouper: Grouper, first: str | None = None) -> list[Share]:
    """Return the groups, the largest first, each named by its likeliest wording. Empty answers are never named.

    With `first`, that answer leads and names its own group, even where its share is 0.
    """
    named = [(name_of(text), weight) for text, weight in [*[(first, 0.0)] * bool(first), *answers] if text]
    groups: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for label, (name, weight) in zip(grouper.labels(question, [name for name, _ in named]), named, strict=True):
        groups[label][name] += weight
    shares = [
        Share(max(group, key=group.__getitem__), round(100 * sum(group.values()), 9)) for group in groups.values()
    ]
    leading = [Share(named[0][0], shares.pop(0).percent)] if first else []
    return leading + sorted(shares, key=lambda share: -share.percent)
