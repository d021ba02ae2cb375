"""A question, as every stage sees it."""

import re
import string
import unicodedata
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from reflectune.hashing import digest
from reflectune.settings.formats import AnswerFormat

Split = Literal["train", "dev", "test"]
OPTION_LETTERS = string.ascii_uppercase


@dataclass(frozen=True)
class Question:
    """One question. With `choices`, `answers` holds the letters of the right options."""

    question: str
    answers: tuple[str, ...] = ()
    context: str = ""
    choices: tuple[str, ...] = ()
    id: str | None = None
    format: AnswerFormat = "short"
    set: str = ""
    split: Split | None = None
    grader: str | None = None  # None: the usual grader of the format
    system: str = ""
    history: tuple[tuple[str, str], ...] = ()  # the (role, content) turns before the question

    @cached_property
    def key(self) -> str:
        """Identify the question's records: its text, context and choices together, and its chat if it has one."""
        chat = (self.system, self.history) if self.system or self.history else ()
        return digest(self.question, self.context, self.choices, *chat)

    @cached_property
    def text_key(self) -> str:
        """Identify the normalized text alone, which decides the split: other case or marks make no new question."""
        return digest(re.findall(r"\w+", unicodedata.normalize("NFKC", self.question).casefold()) or self.question)

    @property
    def text(self) -> str:
        """The question with its choices and without its passages: what the judge sees."""
        options = (f"{letter}. {choice}" for letter, choice in zip(OPTION_LETTERS, self.choices, strict=False))
        return "\n".join([self.question, *options])

    @property
    def text_with_context(self) -> str:
        """The question after its passages: what the policy and the summarizer see."""
        return f"{self.context}\n\n{self.text}" if self.context else self.text
