"""Grade a checkpoint's greedy answers, and store each verdict."""

from collections.abc import Sequence

from reflectune.data.questions.question import Question
from reflectune.inference.manager import ModelManager
from reflectune.scoring.grading import grade, grader_identity, grader_name
from reflectune.settings.models import GeneratorSettings, ModelSettings
from reflectune.store.checkpoints import Checkpoint
from reflectune.store.fill import fill_table
from reflectune.store.records import key_of
from reflectune.store.run import Run
from reflectune.store.table import Record


class Verdict(Record):
    """Whether an answer is right. `None`: there is nothing to grade by, or the grader's reply could not be read."""

    question: str
    answer: str
    correct: bool | None


def grade_answers(
    run: Run, models: ModelManager, checkpoint: Checkpoint, questions: Sequence[Question]
) -> dict[Question, Verdict]:
    """Return the verdict on each greedy answer. Checkpoints that give the same answer share one verdict."""
    greedy, judge = run.samples("greedy", checkpoint), run.recipe.judge
    model = run.recipe.grader or GeneratorSettings(**judge.model_dump(include=set(ModelSettings.model_fields)))
    answers = {question: greedy[key_of(question)].answers[0] for question in questions}
    keys = {question: key_of(question, answers[question], question.answers) for question in questions}

    def verdicts(batch: Sequence[Question]) -> list[Verdict]:
        flags = grade(batch, [answers[one] for one in batch], generator=lambda: models.writer(Checkpoint("", model)))
        return [
            Verdict(key=keys[question], question=question.text, answer=answers[question], correct=flag)
            for question, flag in zip(batch, flags, strict=True)
        ]

    found: dict[Question, Verdict] = {}
    for name in sorted({grader_name(question) for question in questions}):
        graded = [question for question in questions if grader_name(question) == name]
        by_model = run.describe(model) if name == "model" else None
        table = run.table("grades/verdicts", Verdict, "sweep", grader=grader_identity(name), model=by_model)
        batch_size = run.recipe.sweep.batch_size if by_model else 1024
        fill_table(f"grades of {checkpoint.name}", table, graded, verdicts, batch_size, keys.__getitem__)
        found |= {question: table[keys[question]] for question in graded}
    return found
