"""Grade a checkpoint's greedy answers. Only a grader model's replies are cached, so a mended rule reaches every run."""

from collections.abc import Sequence

from reflectune.data.questions.question import Question
from reflectune.inference.manager import ModelManager
from reflectune.scoring.grading import Grade, grade_replies, grader_identity, grader_name
from reflectune.settings.models import GeneratorSettings, ModelSettings
from reflectune.store.checkpoints import Checkpoint
from reflectune.store.fill import write_output
from reflectune.store.records import key_of
from reflectune.store.replies import CachedGenerator
from reflectune.store.run import Run
from reflectune.store.table import Record


class Verdict(Record):
    """Whether an answer is right. `None`: it was never asked for, has nothing to be graded by, or got no grade."""

    question: str
    answer: str
    correct: bool | None
    read: str | None = None  # the answer that a rule read in the reply
    undecided: bool = False  # the rules could not decide, and it counts as wrong
    by_model: bool = False


def grade_answers(
    run: Run, models: ModelManager, checkpoint: Checkpoint, questions: Sequence[Question]
) -> dict[Question, Verdict]:
    """Return the grade of each greedy answer. Every process of a launch must make the same call."""
    greedy, judge = run.samples("greedy", checkpoint), run.recipe.judge
    model = run.recipe.grader or GeneratorSettings(**judge.model_dump(include=set(ModelSettings.model_fields)))
    replies = {question: greedy[key_of(question)].completions[0] for question in questions}
    asked = [question for question, reply in replies.items() if reply.finish != "too_long"]
    texts, size = [replies[question].text for question in asked], run.recipe.sweep.batch_size
    grader = CachedGenerator(run, models, Checkpoint("the grader", model), "grades/replies", "sweep", size)
    grades = dict(zip(asked, grade_replies(asked, texts, generator=lambda: grader), strict=True))
    found = {
        question: Verdict(
            key=key_of(question, reply.text, question.answers),
            question=question.text,
            answer=reply.text,
            **vars(grades.get(question, Grade(None))),
        )
        for question, reply in replies.items()
    }
    for name in sorted({grader_name(question) for question in questions}):
        by_model = run.describe(model) if name in ("model", "rules_then_model") else None
        table = run.table("grades/verdicts", Verdict, "sweep", grader=grader_identity(name), model=by_model)
        write_output(table, (verdict for question, verdict in found.items() if grader_name(question) == name))
    return found
