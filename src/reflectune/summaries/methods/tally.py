"""The tally: teacher samples, grouped and written out with their shares."""

from collections.abc import Sequence

from reflectune.data.questions.question import Question
from reflectune.inference.generation import Completion
from reflectune.summaries.grouping import Grouper
from reflectune.summaries.shares import Share, write_summary
from reflectune.summaries.strategies import Role, StrategyInputs, Summary
from reflectune.summaries.weighted import group_answers, weigh_samples


class Tally:
    """Only targets are rounded: a sweep's teacher would be weaker for it, and flatter the gap closed."""

    role: Role = "teacher"
    needs = frozenset({"samples"})

    def summarize(self, questions: Sequence[Question], inputs: StrategyInputs) -> list[Summary]:
        options = inputs.settings
        step = options.round_to if inputs.for_training else 1
        tallies = (tally(one, inputs.samples(one), inputs.grouper, options.max_answers, step) for one in questions)
        return [
            Summary(
                text=write_summary(shares, options.style), stated=shares or None, problem=None if shares else "empty"
            )
            for shares in tallies
        ]


def tally(
    question: Question, samples: Sequence[Completion], grouper: Grouper, most: int, round_to: int = 1
) -> list[Share]:
    """Name the commonest groups by their commonest wording. A top share that would round to 0 is written finer."""
    largest = group_answers(question, weigh_samples(samples), grouper)[:most]
    rounded = [round_to * int(share.percent / round_to + 0.5) for share in largest]
    while sum(rounded) > 100:
        rounded[max(range(len(largest)), key=lambda index: (rounded[index] - largest[index].percent, index))] -= (
            round_to
        )
    named = [Share(share.answer, percent) for share, percent in zip(largest, rounded, strict=True) if percent]
    return named or [Share(share.answer, max(1, round(share.percent))) for share in largest[:1]]
