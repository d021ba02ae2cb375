"""Grading: the registry of graders, and what holds for all of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from reflectune.data.extraction import extract, normalize_answer
from reflectune.data.questions.question import Question
from reflectune.errors import UserError
from reflectune.inference.generation import Generator
from reflectune.registry import Registry
from reflectune.scoring.graders.model import WORDING
from reflectune.scoring.graders.rules import Rule
from reflectune.summaries.shares import leading_answer

__all__ = ["check_grader", "extract", "grade", "grade_replies", "grader_identity", "grader_name", "normalize_answer"]

GRADERS = Registry(
    "grader",
    "(question, answer, accepted)",
    alias="reflectune.scoring.graders.alias:Alias",
    number="reflectune.scoring.graders.rules:Number",
    option="reflectune.scoring.graders.rules:Option",
    yes_no="reflectune.scoring.graders.rules:YesNo",
    model="reflectune.scoring.graders.model:ModelGrader",
    rules_then_model="reflectune.scoring.graders.model:ModelGrader",
)
_USUAL = {"short": "alias", "long": "alias", "number": "number", "choice": "option", "yes_no": "yes_no"}
Model = Callable[[], Generator]


class Grader(Protocol):
    """A plug-in that grades a batch. A plain `function(question, answer, accepted)` serves too."""

    def grade(self, questions: Sequence[Question], answers: Sequence[str], model: Model) -> Sequence[bool | None]:
        """Return a grade for each answer, or None to leave it out. `model()` is the recipe's grader model."""
        ...


@dataclass(frozen=True)
class Grade:
    """A reply that the rules cannot decide counts as wrong, since leaving it out would raise accuracy."""

    correct: bool | None  # None: no accepted answer to grade by, or a model or plug-in gave no grade
    read: str | None = None  # the answer that a rule read in the reply
    undecided: bool = False
    by_model: bool = False


def grader_name(question: Question) -> str:
    """Return the question's own grader, or the usual one of its format."""
    return question.grader or _USUAL[question.format]


def check_grader(name: str) -> None:
    """Raise a `UserError` unless `name` is a built-in grader or a plug-in that loads."""
    GRADERS.load(name)


def grader_identity(name: str) -> str:
    """Identify a grader by what it does: a user's function by its source file's content, wherever that lies."""
    return f"{name}:{WORDING}" if name in ("model", "rules_then_model") else GRADERS.identity(name)


def grade(
    questions: Sequence[Question], answers: Sequence[str], *, generator: Model | None = None
) -> list[bool | None]:
    """Tell whether each answer is right. `generator` is called only if a model grades."""
    return [one.correct for one in grade_replies(questions, answers, generator=generator)]


def grade_replies(
    questions: Sequence[Question], replies: Sequence[str], *, generator: Model | None = None
) -> list[Grade]:
    """Grade each reply. Of a summary only the first answer is graded, or naming many would raise accuracy."""
    answers = [leading_answer(reply) for reply in replies]
    grades: list[Grade] = []
    waiting: dict[str, list[int]] = {}
    for index, (question, answer) in enumerate(zip(questions, answers, strict=True)):
        name = grader_name(question)
        rule = _USUAL[question.format] if name == "rules_then_model" else name
        gradable = any(accepted.strip() for accepted in question.answers)
        if rule in _USUAL.values():
            grades.append(_by_rule(GRADERS.load(rule)(), question, answer, gradable))
        else:
            grades.append(Grade(False if gradable else None, undecided=gradable and bool(answer.strip())))
        if grades[-1].undecided and name not in _USUAL.values():
            waiting.setdefault(name, []).append(index)
    for name, indices in waiting.items():
        found = _in_batch(name, [questions[i] for i in indices], [answers[i] for i in indices], generator)
        for index, correct in zip(indices, found, strict=True):
            if correct is not None or name != "rules_then_model":
                grades[index] = replace(grades[index], correct=correct, undecided=False, by_model=name in GRADERS)
    return grades


def _by_rule(rule: Rule, question: Question, answer: str, gradable: bool) -> Grade:
    read = rule.reader(question)
    if not gradable or all(read(accepted) is None for accepted in question.answers):
        return Grade(None, read(answer) or None)
    if not answer.strip():
        return Grade(False)
    correct = rule.decide(question, answer)
    return Grade(bool(correct), read(answer), undecided=correct is None)


def _in_batch(name: str, questions: list[Question], answers: list[str], generator: Model | None) -> list[bool | None]:
    def model() -> Generator:
        if generator is None:
            raise UserError(f"The grader {name!r} has no model to ask; name one, or choose another grader.")
        return generator()

    plugin, found = GRADERS.load(name), []
    if isinstance(plugin, type) and hasattr(plugin, "grade"):
        with GRADERS.calling(name):
            grader: Grader = plugin()
            found = list(grader.grade(questions, answers, model))
    else:
        for question, answer in zip(questions, answers, strict=True):
            with GRADERS.calling(name, question.question):
                found.append(plugin(question.text, answer, list(question.answers)))
    if len(found) != len(answers):
        raise UserError(f"The grader {name} gave {len(found)} grades for {len(answers)} answers; give one for each.")
    for one in found:
        if one not in (True, False, None):
            raise UserError(f"The grader {name} returned {repr(one)[:60]}; make it return True or False.")
    return [None if one is None else bool(one) for one in found]
