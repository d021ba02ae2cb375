"""The teachers, which write training targets: the exact one, the tally, and sample-and-summarize."""

from collections.abc import Sequence

from reflectune.data.question import Question
from reflectune.inference.generation import Completion, Request
from reflectune.summaries.baselines import not_among
from reflectune.summaries.grouping import Grouper, group_answers, weigh_samples
from reflectune.summaries.prompts import summarizer_messages
from reflectune.summaries.shares import Share, write_summary
from reflectune.summaries.strategies import BuiltIn, StrategyInputs, Summary, summary_of


class Exact(BuiltIn):
    """The greedy answer leads even where it is rare: "I am guessing" is the lesson there."""

    role, needs = "teacher", frozenset({"exact"})

    def one(self, question: Question, inputs: StrategyInputs) -> Summary:
        greedy, options = inputs.greedy(question), inputs.settings
        shares = group_answers(question, inputs.exact(question), inputs.grouper, first=greedy.text)
        if not shares:
            return Summary(text="", problem="too_long" if greedy.finish == "too_long" else "empty")
        # A sweep's teacher keeps every share as it is: a weaker one would flatter the skill.
        least = 100 * options.min_share if inputs.for_training else 0
        shares = [shares[0], *(share for share in shares[1:] if share.percent >= least)][: options.max_answers]
        shares = [Share(share.answer, max(share.percent, 1e-6)) for share in shares]
        return Summary(text=write_summary(shares, options.style, fixed=inputs.for_training), stated=shares)


class Tally(BuiltIn):
    """Only targets are rounded: a sweep's teacher would be weaker for it, and flatter the gap closed."""

    role, needs = "teacher", frozenset({"samples"})

    def one(self, question: Question, inputs: StrategyInputs) -> Summary:
        options, step = inputs.settings, inputs.settings.round_to if inputs.for_training else 1
        if shares := tally(question, inputs.samples(question), inputs.grouper, options.max_answers, step):
            return Summary(text=write_summary(shares, options.style), stated=shares)
        return Summary(text="", problem="empty")


def tally(
    question: Question, samples: Sequence[Completion], grouper: Grouper, most: int, round_to: int = 1
) -> list[Share]:
    """Name the commonest groups by their commonest wording. A top share that would round to 0 is written finer."""
    largest = group_answers(question, weigh_samples(samples), grouper)[:most]
    rounded = [round_to * int(share.percent / round_to + 0.5) for share in largest]
    while sum(rounded) > 100:
        most_raised = max(range(len(largest)), key=lambda index: (rounded[index] - largest[index].percent, index))
        rounded[most_raised] -= round_to
    named = [Share(share.answer, percent) for share, percent in zip(largest, rounded, strict=True) if percent]
    return named or [Share(share.answer, max(1, round(share.percent))) for share in largest[:1]]


class SampleAndSummarize(BuiltIn):
    """A summary that names an answer which is not among the samples is marked as invented."""

    role, needs = "teacher", frozenset({"samples"})

    def summarize(self, questions: Sequence[Question], inputs: StrategyInputs) -> list[Summary]:
        options = inputs.settings
        answers = {question: [sample.text for sample in inputs.samples(question)] for question in questions}
        prompts = (summarizer_messages(one, answers[one], options.style, options.max_answers) for one in questions)
        replies = inputs.generate([Request(one, [None], options.max_new_tokens) for one in prompts], summarizer=True)
        summaries = [summary_of(reply, options.style) for reply in replies]
        for question, summary in zip(questions, summaries, strict=True):
            if summary.stated and not_among(question, summary.stated, answers[question], inputs.grouper):
                summary.problem = "invented"
        return summaries
