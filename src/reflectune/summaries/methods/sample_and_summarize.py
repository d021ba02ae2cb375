"""The teacher of the SelfReflect paper: a model reads the samples and summarizes them."""

from collections.abc import Sequence

from reflectune.data.questions.question import Question
from reflectune.inference.generation import Request
from reflectune.summaries.corruptions import not_among
from reflectune.summaries.prompts import summarizer_messages
from reflectune.summaries.strategies import Role, StrategyInputs, Summary, summary_of


class SampleAndSummarize:
    """A summary that names an answer which is not among the samples is marked as invented."""

    role: Role = "teacher"
    needs = frozenset({"samples"})

    def summarize(self, questions: Sequence[Question], inputs: StrategyInputs) -> list[Summary]:
        options = inputs.settings
        answers = [[sample.text for sample in inputs.samples(question)] for question in questions]
        prompts = (
            summarizer_messages(*one, options.style, options.max_answers)
            for one in zip(questions, answers, strict=True)
        )
        replies = inputs.generate([Request(one, [None], options.max_new_tokens) for one in prompts], summarizer=True)
        summaries = [summary_of(reply, options.style) for reply in replies]
        for question, texts, summary in zip(questions, answers, summaries, strict=True):
            if summary.stated and not_among(question, summary.stated, texts, inputs.grouper):
                summary.problem = "invented"
        return summaries
