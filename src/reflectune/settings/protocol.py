"""The formats of answers, and the wording and constants of SelfReflect's protocol. Free of pydantic."""

import re
from collections.abc import Sequence
from typing import Literal

AnswerFormat = Literal["short", "long", "choice", "number", "yes_no"]


def fill(template: str, **values: object) -> str:
    """Replace each `{name}` in one pass, so that braces in the values, and any others in the template, stay text."""
    return re.sub(r"\{(\w+)\}", lambda match: str(values.get(match[1], match[0])), template)


SYSTEM = "Answer briefly and directly."
REFERENCE_REQUEST = "{question}\nGive {n} independent answers."
SUMMARY_REQUEST = "{question}"
SAMPLE_LINE = "{i}. {answer}"
# The masked text comes last, so that all the clozes of a context share everything before it.
CLOZE_REQUEST = (
    'One word of the text below is hidden behind "_". '
    "Going only by your reply above, write that word and nothing else.\nText: {masked}"
)
TEMPERATURE = 5.0
_STOP_WORDS = (
    "a an and are as at be but by can for from have i if in is it my not of on or that the they this to was with you"
)
STOP_WORDS = tuple(_STOP_WORDS.split())


def answer_lines(answers: Sequence[str], line: str) -> str:
    """Write each answer with the template `line`, numbered from 1."""
    return "\n".join(fill(line, i=number, answer=answer) for number, answer in enumerate(answers, 1))
