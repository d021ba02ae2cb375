"""What is asked of a loaded model, and what comes back."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, get_args

from reflectune.data.files.text import shown, whole_text
from reflectune.data.questions.chats import chat_turns, read_chat
from reflectune.data.questions.question import OPTION_LETTERS, Question
from reflectune.errors import UserError
from reflectune.explanations.results import Explanation
from reflectune.inference.generation import Finish
from reflectune.settings.confidence import ESTIMATORS
from reflectune.settings.formats import AnswerFormat
from reflectune.summaries.shares import Share

_PARTS = ("summary", "answer", "confidence", "explanation")


@dataclass(frozen=True)
class Reply:
    """What a model says about one question. What was not asked for, or could not be read, is `None`."""

    question: str
    summary: str | None
    shares: list[Share] | None  # None for prose, and for a summary that cannot be read
    answer: str | None  # what the confidences are about
    confidence: float | None  # a probability of being right only if `calibrated`
    calibrated: bool
    eagle: float | None  # raw
    combined: float | None  # the saved fit of several confidences, where there is one
    notes: list[str]  # reasons to doubt the above, in words
    explanation: Explanation | None = None
    id: Any = None
    method: str | None = None  # what `confidence` is made of
    confidences: dict[str, float | None] = field(default_factory=dict)  # all that was measured
    abstain: bool | None = None  # None: there is no threshold
    finish: Finish | None = None  # how the answer ended


@dataclass(frozen=True)
class Query:
    """A question, and the token limits of its answer and its summary."""

    question: Question
    answer_tokens: int
    summary_tokens: int


@dataclass(frozen=True)
class Outputs:
    """What a caller pays for: parts of a reply, and raw confidences by name."""

    parts: frozenset[str]
    confidences: tuple[str, ...]


def read_outputs(names: Any) -> Outputs:
    """Check a caller's choice of outputs."""
    names = [names] if isinstance(names, str) else names
    if not isinstance(names, list | tuple | set | frozenset) or not names or not all(isinstance(n, str) for n in names):
        raise UserError(f"Give the outputs as a list of names, such as [summary, likelihood] (given {shown(names)}).")
    confidences = tuple(name for name in dict.fromkeys(names) if name not in _PARTS)
    for name in confidences:
        try:
            ESTIMATORS.check(name)
        except UserError as error:
            raise UserError(f"An output is one of {', '.join(_PARTS)}, or a confidence: {error}") from None
    return Outputs(frozenset(names).intersection(_PARTS), confidences)


def checked_count(name: str, value: Any) -> int:
    """Return a limit or a size that a caller gave."""
    if isinstance(value, bool) or not isinstance(value, int) or value < 1:
        raise UserError(f"{name} must be a whole number of 1 or more (given {shown(value)}).")
    return value


def read_row(row: Any) -> tuple[Question, Any]:
    """Return the question and the id of a text, a list of messages, or a mapping with `question` or `messages`."""
    if isinstance(row, Question):
        return row, row.id
    given = row if isinstance(row, Mapping) else {"question": row}
    values = {name: value for name, value in given.items() if value is not None}
    if ("question" in values) == ("messages" in values):
        raise UserError(f"Give either a question or messages (given {shown(row)}).")
    asked = values.get("question", values.get("messages"))
    if isinstance(asked, str) and "question" in values:
        if not asked.strip():
            raise UserError("The question is empty; give some text.")
        question = Question(whole_text(asked))
    else:
        question, reply = read_chat(asked)
        if reply is not None:
            raise UserError("The messages end in the assistant's reply; end them with the user's question.")
    system = "\n\n".join(_texts(values.get("system", ()), "system"))
    question = in_chat(question, system, values.get("history", ()))
    choices = values.get("choices", ())
    if not isinstance(choices, list | tuple) or len(choices) > len(OPTION_LETTERS):
        raise UserError(f"Give the choices as a list of at most {len(OPTION_LETTERS)} texts.")
    form = values.get("format", "choice" if choices else "short")
    if form not in get_args(AnswerFormat):
        raise UserError(f"The format is one of {', '.join(get_args(AnswerFormat))} (given {shown(form)}).")
    context = "\n\n".join(_texts(values.get("context", ()), "context"))
    options = tuple(whole_text(str(choice)) for choice in choices)
    return replace(question, context=context, choices=options, format=form), values.get("id")


def read_rows(rows: Any) -> list[tuple[Question, Any]]:
    """Read every row, and name the first that cannot be read."""
    if isinstance(rows, str | Mapping) or not isinstance(rows, Iterable):
        raise UserError("Give a list of questions, or ask a single one with `ask`.")
    found = []
    for number, row in enumerate(rows, 1):
        try:
            found.append(read_row(row))
        except UserError as error:
            raise UserError(f"Row {number}: {error}") from None
    return found


def in_chat(question: Question, system: str, history: Any) -> Question:
    """Put a system prompt and earlier messages before a question."""
    if not system and not history:
        return question
    turns = [("system", system), ("system", question.system), *chat_turns(history), *question.history]
    turns.append(("user", question.question))
    chat, _ = read_chat([{"role": role, "content": text} for role, text in turns])
    return replace(question, question=chat.question, system=chat.system, history=chat.history)


def _texts(value: Any, name: str) -> Sequence[str]:
    texts = [value] if isinstance(value, str) else value
    if not isinstance(texts, list | tuple) or not all(isinstance(text, str) for text in texts):
        raise UserError(f"Give the {name} as a text or a list of texts (given {shown(value)}).")
    return [whole_text(text) for text in texts if text]
