"""Read the explanations that models really write. What cannot be read is None."""

import math
import re
from dataclasses import dataclass

from reflectune.data import extraction
from reflectune.data.questions.question import Question
from reflectune.explanations.prompts import CHAIN_START
from reflectune.explanations.results import Step
from reflectune.explanations.wording import FUNCTION_WORDS, words_in
from reflectune.inference.generation import Completion

_LONGEST_ENTRY = 4  # words; more make a sentence, and no list
_ANSWER = re.compile(r"(?:\b(?:final )?answer\s*:|^(?:\w+,? )?the (?:final )?answer is\b:?)\s*", re.I | re.M)
_STEP = re.compile(r"^(?:step\s*\d+\s*[:.)-]|\d+[.)](?=\s))\s*", re.I | re.M)
_VALUE = r"(-?\d*\.?\d+)\s*(%?)"
_LABELLED = rf"\(?\bconfidence(?: level| score)?\s*(?:[:=]|is)\s*{_VALUE}(?![\d/]|\.\d)\)?"
# A bare "(20%)" may be part of the sum, so it needs the word.
_BRACKETED = rf"[(\[]{_VALUE}\s*(?:sure|certain|confident|confidence)[)\]]"
_CONFIDENCE = re.compile(f"{_LABELLED}|{_BRACKETED}", re.I)
_CONFIDENCE_LABEL = re.compile(r"\bconfidence\s*:", re.I)  # it ends a list even where its value cannot be read


@dataclass(frozen=True)
class Words:
    """The important words in order, with the answer and the confidence where they were given."""

    words: list[str]
    answer: str | None
    confidence: float | None


@dataclass(frozen=True)
class Chain:
    """Steps that lead to an answer."""

    steps: list[Step]
    answer: str

    @property
    def confidence(self) -> float | None:
        """The product of the steps' confidences. Leaving a missing one out would raise it."""
        stated = [step.confidence for step in self.steps if step.confidence is not None]
        return math.prod(stated) if len(stated) == len(self.steps) else None


def read_words(reply: Completion) -> Words | None:
    """Read a list of words. A phrase counts as its content words, and a repeated word counts once.

    A word that the question lacks stays in its place: dropping it would move the others up into agreement.
    """
    text = _whole_lines(reply)
    ends = [match.start() for cue in (_ANSWER, _CONFIDENCE, _CONFIDENCE_LABEL) if (match := cue.search(text))]
    listed = text[: min(ends, default=len(text))].strip().split("\n\n")[0]
    listed = re.sub(r"(?:^|(?<=\s))\d+[.)] +(?=\S)|\(\s*\d+\s*%\)", "\n", listed)
    entries = [words_in(entry) for entry in re.split(r"[;\n]|,(?!\d{3}\b)", listed)]
    if any(len(entry) > _LONGEST_ENTRY for entry in entries):
        return None
    words = [word for entry in entries for word in [one for one in entry if one not in FUNCTION_WORDS] or entry]
    return Words(list(dict.fromkeys(words)), _answer(text), _confidence(text)) if words else None


def read_chain(reply: Completion) -> Chain | None:
    """Read the steps that follow the pre-filled "Step 1:". A chain that never comes to an answer is unreadable."""
    text = f"{CHAIN_START} {_whole_lines(reply)}"
    cue, answer = _ANSWER.search(text), _answer(text)
    if cue is None or answer is None:
        return None
    parts = _STEP.split(text[: cue.start()])
    steps = [Step(text=_without_confidence(part), confidence=_confidence(part)) for part in parts]
    steps = [step for step in steps if words_in(step.text)]
    return Chain(steps, answer) if steps else None


def normal_form(question: Question, answer: str, *, cut_off: bool = False) -> str | None:
    """Return the form in which answers are compared. Only a verdict or an option can be read from a part of one."""
    answer = _without_confidence(answer)
    if cut_off and question.format not in ("yes_no", "choice"):
        return None
    if question.format in ("short", "long"):
        return extraction.normal_form(answer) or None
    return extraction.extract(question, answer)


def _whole_lines(reply: Completion) -> str:
    """Drop Markdown's bold marks, and a line that the token limit cut: "12" may be the start of "120"."""
    text = reply.text if reply.finish == "stop" else reply.text.rpartition("\n")[0]
    return re.sub(r"(?m)^[ \t]+|(?<![\d ])\*\*|\*\*(?![\d ])", "", text)


def _answer(text: str) -> str | None:
    cue = _ANSWER.search(text)
    return (_without_confidence(text[cue.end() :].partition("\n")[0]) or None) if cue else None


def _confidence(text: str) -> float | None:
    """Read "80%", "0.8" or "80". A bare number from 1 to 10 may be on any scale, so it is not read."""
    if (match := _CONFIDENCE.search(text)) is None:
        return None
    digits, percent = match.group(1, 2) if match[1] else match.group(3, 4)
    value = float(digits)
    if percent or value > 10:
        value /= 100
    elif digits == "1":
        return None
    return value if 0 <= value <= 1 else None


def _without_confidence(text: str) -> str:
    return " ".join(_CONFIDENCE.sub(" ", text).split()).strip(" ,;")
