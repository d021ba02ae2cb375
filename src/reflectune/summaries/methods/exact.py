"""The exact teacher: the greedy answer, then the other likely answers, each with its enumerated probability."""

from collections.abc import Sequence

from reflectune.data.questions.question import Question
from reflectune.summaries.shares import Share, write_summary
from reflectune.summaries.strategies import Role, StrategyInputs, Summary
from reflectune.summaries.weighted import group_answers


class Exact:
    """The greedy answer leads even where it is rare: "I am guessing" is the lesson there."""

    role: Role = "teacher"
    needs = frozenset({"exact"})

    def summarize(self, questions: Sequence[Question], inputs: StrategyInputs) -> list[Summary]:
        return [_summary(question, inputs) for question in questions]


def _summary(question: Question, inputs: StrategyInputs) -> Summary:
    greedy, options = inputs.greedy(question), inputs.settings
    shares = group_answers(question, inputs.exact(question), inputs.grouper, first=greedy.text)
    if not shares:
        return Summary(text="", problem="too_long" if greedy.finish == "too_long" else "empty")
    # A sweep's teacher keeps every share as it is: a weaker one would flatter the skill.
    least = 100 * options.min_share if inputs.for_training else 0
    shares = [shares[0], *(share for share in shares[1:] if share.percent >= least)][: options.max_answers]
    shares = [Share(share.answer, max(share.percent, 1e-6)) for share in shares]
    return Summary(text=write_summary(shares, options.style, fixed=inputs.for_training), stated=shares)
