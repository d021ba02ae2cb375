"""The kinds of answer that a question can ask for. Needs only the standard library."""

from typing import Literal

AnswerFormat = Literal["short", "long", "choice", "number", "yes_no"]
