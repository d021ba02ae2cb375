"""Settings that say where questions come from, and how they are split."""

import re
from pathlib import PurePath
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from reflectune.settings.base import Settings
from reflectune.settings.formats import AnswerFormat

Use = Literal["auto", "train", "dev", "test", "eval"]
ColumnNames = str | Annotated[list[str], Field(min_length=1)]


class Columns(Settings):
    """The names of a source's columns, where they are not the usual ones. `answer.text` reaches into an object."""

    question: str | None = None
    answers: ColumnNames | None = None
    context: ColumnNames | None = None
    choices: ColumnNames | None = None
    id: str | None = None
    split: str | None = None
    messages: str | None = None
    system: str | Literal[False] | None = None  # false: a column of that name is about something else
    history: str | Literal[False] | None = None


class QuestionSet(Settings):
    """One source of questions, and what it is for."""

    source: str = Field(min_length=1)  # a file, a folder, a glob, a preset, a Hub id or "quickstart"
    name: str = ""  # by default from the source
    use: Use = "auto"  # auto: by the split column, else by hash; eval: by hash into dev and test alone
    limit: int | None = Field(default=None, ge=1)
    skip: int = Field(default=0, ge=0)  # leave out the questions that a limit of this size would take
    config: str | None = None  # of a Hub dataset
    split: str | None = None  # of a Hub dataset
    columns: Columns = Columns()
    format: AnswerFormat | None = None
    grader: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _fill_name(cls, given: Any) -> Any:
        if isinstance(given, str):
            given = {"source": given}
        if isinstance(given, dict) and isinstance(given.get("source"), str) and not given.get("name"):
            parts = [_name_of(given["source"]), given.get("config"), given.get("split")]
            return {**given, "name": "-".join(str(part) for part in parts if part)}
        return given


class QuestionsSettings(Settings):
    """The question sets of a run. `source`, with `columns`, `format` and `grader`, is shorthand for one set."""

    source: str | None = Field(default=None, min_length=1)
    columns: Columns = Columns()
    format: AnswerFormat | None = None
    grader: str | None = None
    sets: list[QuestionSet] = Field(default_factory=list)
    dev_share: float = Field(default=0.1, ge=0, le=1)
    test_share: float = Field(default=0.1, ge=0, le=1)
    limit: int | None = Field(default=None, ge=1)  # of each set that has none of its own

    @property
    def all_sets(self) -> list[QuestionSet]:
        """The set that `source` stands for, then `sets`; the quickstart's where there is neither."""
        if self.sets and not self.source:
            return list(self.sets)
        source = self.source or "quickstart"
        return [QuestionSet(source=source, columns=self.columns, format=self.format, grader=self.grader), *self.sets]

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.dev_share + self.test_share > 1:
            raise ValueError("dev_share and test_share add up to more than 1; lower one of them")
        if self.sets and not self.source and (self.format or self.grader or self.columns != Columns()):
            raise ValueError("columns, format and grader go with source; with sets, give them inside each set")
        names = [question_set.name for question_set in self.all_sets]
        for name in names:
            if names.count(name) > 1:
                raise ValueError(f"two question sets are called {name!r}; give one of them another name")
        return self


def _name_of(source: str) -> str:
    """Name a set after its file, with the folder where the file's name says only which split it is."""
    parts = [part for part in PurePath(source).parts if not re.search(r"[*?]|^(/|~|\.\.)$", part)] or ["questions"]
    name = re.sub(r"\.(csv|tsv|txt|jsonl?|ndjson|parquet|arrow|feather|xlsx)$", "", parts[-1], flags=re.IGNORECASE)
    if len(parts) > 1 and re.match(r"(train|dev|val|validation|test)\b", name):
        return f"{parts[-2]}-{name}"
    return name
