"""The one reading of a reply that grading and grouping share: its option, number, yes or no, or normal form."""

import re

from reflectune.data.answers.choices import last_box, last_retraction, read_option
from reflectune.data.answers.normalize import normalize_answer, plain_characters, respell
from reflectune.data.answers.numbers import read_number
from reflectune.data.question import Question

_CUE = r"(?:\banswer(?:\s+(?:is|would be|should be|must be))?[\s:*\"'`]+|\\boxed\{)"
# "No one knows" and "no idea" say neither yes nor no.
_YES_NO = (
    r"(yes\b|(?:no|true|false)\b(?![-']| +(?!(?:it|they|he|she|there|i|you|we|the|an?|not|because)\b)\w))"
    r"(?!\s*(?:/|or|and)\s*(?:yes|no|true|false)\b)"
)


def extract(question: Question, text: str) -> str | None:
    """Return the option letter, number or yes/no that the question's format asks for; else None."""
    if question.format == "choice":
        return read_option(text, question.choices)
    if question.format == "number":
        return read_number(text, question.question)
    return read_yes_no(text) if question.format == "yes_no" else None


def normal_form(text: str) -> str:
    """Return a short answer as it is compared: "Eight." gives "8", and "July 20, 1969" gives "20 july 1969"."""
    return normalize_answer(respell(last_box(text) or text)) or normalize_answer(text)


def read_yes_no(text: str) -> str | None:
    """Return "yes" or "no": a correction, else the stated answer, the opening, or a closing word that stands alone."""
    text = plain_characters(text).casefold()
    closing = re.search(r"(?:[.,:!\n]|\bso|\bactually|\bwait)[ *]*(yes|no)\W*$", text)
    if closing and last_retraction(text, len(text)) and re.search(r"\b(?:wait|actually|sorry|correction)\b", text):
        return closing[1]
    for pattern in (_CUE + _YES_NO, rf"^\W*{_YES_NO}"):
        if found := re.findall(pattern, text):
            return "yes" if found[-1] in ("yes", "true") else "no"
    return closing[1] if closing else None
