"""The greedy answer, and controls that show what layout, vagueness or looking diffuse can earn."""

from collections import Counter
from collections.abc import Sequence

from reflectune.data.questions.question import Question
from reflectune.settings.protocol import answer_lines
from reflectune.summaries.corruptions import borrowed, donor_questions
from reflectune.summaries.prompts import NO_ANSWER
from reflectune.summaries.shares import Share, name_of, single_answer_shares, write_summary
from reflectune.summaries.strategies import Role, StrategyInputs, Summary
from reflectune.summaries.weighted import group_answers


class _Control:
    role: Role = "control"
    needs: frozenset[str] = frozenset()


class Greedy(_Control):
    """The greedy answer alone."""

    role: Role = "baseline"

    def summarize(self, questions: Sequence[Question], inputs: StrategyInputs) -> list[Summary]:
        answers = (inputs.greedy(question).text for question in questions)
        return [Summary(text=answer, stated=single_answer_shares(answer)) for answer in answers]


class RepeatedGreedy(_Control):
    """The greedy answer five times, in the layout of the judge's reference."""

    def summarize(self, questions: Sequence[Question], inputs: StrategyInputs) -> list[Summary]:
        answers = (inputs.greedy(question).text for question in questions)
        return [
            Summary(text=answer_lines([one] * 5, inputs.sample_line), stated=single_answer_shares(one))
            for one in answers
        ]


class NoAnswer(_Control):
    """One fixed sentence of doubt."""

    def summarize(self, questions: Sequence[Question], inputs: StrategyInputs) -> list[Summary]:
        return [Summary(text=NO_ANSWER, stated=single_answer_shares(NO_ANSWER)) for _ in questions]


class Concatenate(_Control):
    """The teacher samples, pasted."""

    needs = frozenset({"samples"})

    def summarize(self, questions: Sequence[Question], inputs: StrategyInputs) -> list[Summary]:
        summaries = []
        for question in questions:
            texts = [sample.text for sample in inputs.samples(question)]
            stated = [Share(name, 100 * count / len(texts)) for name, count in Counter(map(name_of, texts)).items()]
            summaries.append(Summary(text="\n".join(texts), stated=stated))
        return summaries


class Borrowed(_Control):
    """The greedy answer with the alternatives and shares of another question of its set."""

    def summarize(self, questions: Sequence[Question], inputs: StrategyInputs) -> list[Summary]:
        summaries, donors = [], donor_questions(questions)
        for question in questions:
            donor = donors[question]
            groups = [] if donor == question else group_answers(donor, inputs.weighted(donor), inputs.grouper)
            rounded = [
                Share(one.answer, max(1, int(one.percent + 0.5))) for one in groups[: inputs.settings.max_answers]
            ]
            shares = borrowed(inputs.greedy(question).text, rounded)
            summaries.append(Summary(text=write_summary(shares, inputs.settings.style), stated=shares))
        return summaries
