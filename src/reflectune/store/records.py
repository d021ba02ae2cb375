"""The records that stages hand to each other."""

from typing import Any, Literal

from pydantic import BaseModel

from reflectune.data.questions.question import Question
from reflectune.hashing import digest
from reflectune.inference.generation import Completion, Finish, Message
from reflectune.store.table import Record
from reflectune.summaries.shares import Share
from reflectune.summaries.strategies import Problem

SampleSet = Literal["greedy", "teacher", "conditioning", "held_out"]


def key_of(question: Question, *about: object) -> str:
    """Key a record by its question, by the format that picks its prompt, and by any text that it is about."""
    return f"{question.key}-{question.format}" + (f"-{digest(*about)}" if about else "")


class Samples(Record):
    """One set of a question's answers."""

    question: str
    answers: list[str]
    finish: list[Finish]

    @property
    def completions(self) -> list[Completion]:
        """The answers with their finish reasons."""
        return [Completion(*pair) for pair in zip(self.answers, self.finish, strict=True)]


class Summary(BaseModel):
    """A summary, and the shares that it states: `None` for free prose and for text that cannot be read."""

    name: str
    text: str
    stated: list[Share] | None = None
    problem: Problem | None = None


class Summaries(Record):
    """One or more summaries of a question."""

    question: str
    summaries: list[Summary]


class Score(Record):
    """The SelfReflect score of one text as the judge saw it."""

    text: str
    score: float | None
    dtype: str  # the judge's, with auto resolved
    clozes: int
    clozes_scored: int
    too_long: bool


class Candidate(Summary):
    """A summary with the score that ranks it."""

    score: float


class TrainingRow(Record):
    """What TRL's conversational layouts have in common."""

    text_key: str
    prompt: list[Message]
    chat_template_kwargs: dict[str, Any]


class SftRow(TrainingRow):
    """A row in TRL's prompt-completion layout."""

    completion: list[Message]


class DpoRow(TrainingRow):
    """A row in TRL's prompt-chosen-rejected layout, with where its two sides came from."""

    chosen: list[Message]
    rejected: list[Message]
    chosen_source: str
    rejected_source: str
    chosen_score: float
    rejected_score: float
