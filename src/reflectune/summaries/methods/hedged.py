"""Controls that give the greedy answer a share without looking inward: by its set, or by its set and its length.

A set with no training questions takes its means from its own evaluation questions. That only strengthens a control.
"""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

from reflectune.data.questions.question import Question
from reflectune.summaries.shares import Share, name_of, write_summary
from reflectune.summaries.strategies import Role, StrategyInputs, Summary
from reflectune.summaries.weighted import group_answers


class Hedged:
    """The greedy answer at its set's mean share: style alone, and a skill of 0."""

    role: Role = "control"
    needs: frozenset[str] = frozenset()

    def summarize(self, questions: Sequence[Question], inputs: StrategyInputs) -> list[Summary]:
        percents: dict[str, list[float]] = defaultdict(list)
        if inputs.share_scored:
            for question in _reference(questions, inputs):
                percents[question.set].append(greedy_percent(question, inputs))
            means = {name: fmean(values) for name, values in percents.items()}
            return [with_share(one, means[one.set], inputs) for one in questions]
        # Without the share score, it imitates the tally: the mean top share, in whole percent.
        for question in inputs.training or questions:
            groups = group_answers(question, inputs.weighted(question), inputs.grouper)
            percents[question.set].append(int(groups[0].percent + 0.5) if groups else 0)
        overall = fmean([top for tops in percents.values() for top in tops] or [100])
        tops = {name: fmean(values) for name, values in percents.items()}
        return [with_share(one, max(1, round(tops.get(one.set, overall))), inputs) for one in questions]


class Length(Hedged):
    """The greedy answer at the mean share for its set and its count of tokens. Long answers are improbable."""

    def summarize(self, questions: Sequence[Question], inputs: StrategyInputs) -> list[Summary]:
        reference = {one: greedy_percent(one, inputs) for one in _reference(questions, inputs)}
        counted = [*reference, *questions]
        lengths = dict(zip(counted, inputs.count_tokens([inputs.greedy(one).text for one in counted]), strict=True))
        sums: dict[object, list[float]] = defaultdict(lambda: [0.0, 0])
        for question, percent in reference.items():
            for cell in _cells(question, lengths[question]):
                sums[cell][0] += percent
                sums[cell][1] += 1

        def mean_share(question: Question) -> float:
            """Each finer cell counts the coarser one's mean as one more question, and never the question itself."""
            mean, own = 0.0, question in reference
            for depth, cell in enumerate(_cells(question, lengths[question])):
                total, count = sums[cell][0] - reference.get(question, 0), sums[cell][1] - own
                mean = (total + mean) / max(1, count + (depth > 0))
            return mean

        return [with_share(question, mean_share(question), inputs) for question in questions]


def greedy_percent(question: Question, inputs: StrategyInputs) -> float:
    """Return the share of the greedy answer's group."""
    greedy = inputs.greedy(question).text
    return group_answers(question, inputs.weighted(question), inputs.grouper, first=greedy)[0].percent if greedy else 0


def with_share(question: Question, percent: float, inputs: StrategyInputs) -> Summary:
    """Return the greedy answer alone, at this share."""
    shares = [Share(name_of(inputs.greedy(question).text), max(percent, 1e-6))]
    return Summary(text=write_summary(shares, inputs.settings.style), stated=shares)


def _reference(questions: Sequence[Question], inputs: StrategyInputs) -> list[Question]:
    trained = {question.set for question in inputs.training}
    return [*inputs.training, *(question for question in questions if question.set not in trained)]


def _cells(question: Question, length: int) -> tuple[object, ...]:
    return "all", length, (question.set, length)
