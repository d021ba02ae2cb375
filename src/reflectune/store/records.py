"""The records that stages hand to each other."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from reflectune.data.questions.question import Question
from reflectune.hashing import digest
from reflectune.inference.generation import Completion, Finish, Listed, Message
from reflectune.inference.likely import Leaf, LikelyAnswer
from reflectune.store.table import Record
from reflectune.summaries.strategies import Summary

SampleSet = Literal["greedy", "teacher", "conditioning", "held_out"]


def key_of(question: Question, *about: object) -> str:
    """Key a record by its question, by the format that picks its prompt, and by any text that it is about."""
    return f"{question.key}-{question.format}" + (f"-{digest(*about)}" if about else "")


class Samples(Record):
    """One set of a question's answers."""

    question: str
    answers: list[str]
    finish: list[Finish]

    @model_validator(mode="after")
    def _one_reason_each(self) -> Self:
        if len(self.answers) != len(self.finish):
            raise ValueError("each answer needs one finish reason")
        return self

    @property
    def completions(self) -> list[Completion]:
        """The answers with their finish reasons."""
        return [Completion(*pair) for pair in zip(self.answers, self.finish, strict=True)]


class Likely(Record):
    """A question's enumerated answers, and the mass that they leave."""

    question: str
    answers: list[LikelyAnswer]
    greedy: Completion
    cut_off: float
    unexplored: float
    leaves: list[Leaf] = Field([], exclude_if=lambda leaves: not leaves)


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


class TrainingRow(Record):
    """What TRL's conversational layouts have in common."""

    text_key: str
    prompt: list[Message]
    chat_template_kwargs: dict[str, Any]


class SftRow(TrainingRow):
    """A row in TRL's prompt-completion layout."""

    completion: list[Message]
    listed: list[Listed] = Field([], exclude_if=lambda listed: not listed)  # where the completion is a reflection


class DpoRow(TrainingRow):
    """A row in TRL's prompt-chosen-rejected layout, with where its two sides came from."""

    chosen: list[Message]
    rejected: list[Message]
    chosen_source: str
    rejected_source: str
    chosen_score: float
    rejected_score: float
    chosen_share_score: float | None = None
    rejected_share_score: float | None = None
    # Where the two are reflections: their answers, with the true shares.
    chosen_listed: list[Listed] = Field([], exclude_if=lambda listed: not listed)
    rejected_listed: list[Listed] = Field([], exclude_if=lambda listed: not listed)
