"""What is asked of a loaded model, what comes back, and how a terminal shows that."""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal, get_args

from reflectune.common import UserError
from reflectune.console import printable
from reflectune.data.question import OPTION_LETTERS, Question, chat_turns, read_chat
from reflectune.data.text import shown, whole_text
from reflectune.explanations.analysis import Explanation, Probes
from reflectune.inference.generation import Completion, Finish
from reflectune.settings.protocol import AnswerFormat
from reflectune.settings.stages import ESTIMATORS, AnswerPrompt
from reflectune.summaries.prompts import ChatQuestion
from reflectune.summaries.shares import Share, format_percent

_PARTS = ("summary", "answer", "confidence", "explanation")
_INDENT, _BAR = 13, 20  # columns of a label, and of a bar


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
    final_answer: str | None = None  # the answer as a summary would name it
    shares_from: Literal["enumeration", "samples", "summary"] | None = None
    samples: int | None = None  # how many were drawn
    margin: int | None = None  # the points by which a sampled share may be off, at 95%
    temperature: float | None = None  # that enumerated and sampled shares describe


@dataclass(frozen=True)
class Query:
    """A question, its answer's prompt, the token limits of its answer and its summary, and what a server adds."""

    question: Question
    prompt: AnswerPrompt
    answer_tokens: int
    summary_tokens: int
    temperature: float  # of enumerated and sampled shares. The answer is greedy
    stop: tuple[str, ...] = ()
    watch: Callable[[str, Finish | None], bool] | None = None  # as in `Request`
    answer: Completion | None = None  # where it has been written already
    stopped: bool = False  # a stop string cut that answer short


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
        question = chat_question(asked)
    question = in_chat(question, _joined(values, "system"), values.get("history", ()))
    choices = values.get("choices", ())
    if not isinstance(choices, list | tuple) or len(choices) > len(OPTION_LETTERS):
        raise UserError(f"Give the choices as a list of at most {len(OPTION_LETTERS)} texts.")
    form = values.get("format", "choice" if choices else "short")
    if form not in get_args(AnswerFormat):
        raise UserError(f"The format is one of {', '.join(get_args(AnswerFormat))} (given {shown(form)}).")
    options = tuple(whole_text(str(choice)) for choice in choices)
    return replace(question, context=_joined(values, "context"), choices=options, format=form), values.get("id")


def chat_question(messages: Any) -> ChatQuestion:
    """Read messages that end with the user's turn."""
    question, reply = read_chat(messages)
    if reply is not None:
        raise UserError("The messages end in the assistant's reply; end them with the user's question.")
    turns = zip(messages, chat_turns(messages), strict=True)
    given = [(role, turn["content"] if isinstance(turn["content"], str) else text) for turn, (role, text) in turns]
    whole = tuple((role, whole_text(content)) for role, content in given)
    return ChatQuestion(question.question, system=question.system, history=question.history, messages=whole)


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
    own = {field.name: getattr(question, field.name) for field in fields(Question)}  # without any verbatim messages
    return replace(Question(**own), question=chat.question, system=chat.system, history=chat.history)


def _joined(row: Mapping[str, Any], name: str) -> str:
    value = row.get(name, ())
    texts = [value] if isinstance(value, str) else value
    if not isinstance(texts, list | tuple) or not all(isinstance(text, str) for text in texts):
        raise UserError(f"Give the {name} as a text or a list of texts (given {shown(value)}).")
    return "\n\n".join(whole_text(text) for text in texts if text)


def as_text(reply: Reply, named: Sequence[str], *, question: bool, summary: bool) -> str:
    """Write a reply, with the raw confidences that are `named`, and with its question and summary if so asked."""
    rows = [("Question", reply.question if question else None), ("Summary", reply.summary if summary else None)]
    rows.append(("Answers", _bars(reply.shares) if reply.shares else None))
    if reply.temperature is not None:
        how = f"from {reply.samples} samples" if reply.samples else "enumerated"
        known = f", each within {reply.margin} points" if reply.margin else "" if reply.samples else ", as lower bounds"
        rows.append(("Shares", f"{how} at temperature {reply.temperature:g}{known}"))
    rows.append(("Answer", reply.answer))
    if reply.confidence is not None:
        kind = "calibrated" if reply.calibrated else "uncalibrated"
        rows.append(("Confidence", f"{reply.confidence:.2f} ({reply.method}, {kind})"))
    if reply.combined not in (None, reply.confidence):
        rows.append(("Combined", f"{reply.combined:.2f} (several confidences, fitted together)"))
    if reply.abstain is not None:
        rows.append(("Abstain", "yes" if reply.abstain else "no"))
    raw = {name: reply.confidences.get(name) for name in ([*named, "eagle"] if reply.calibrated else named)}
    rows.append(("Raw", ", ".join(f"{name} {value:.2f}" for name, value in raw.items() if value is not None) or None))
    rows += _explained(reply.explanation) if reply.explanation else []
    rows += [("Note", note) for note in reply.notes]
    # A model's own line breaks are indented, so that its text cannot pass for a line of ours.
    lines = (f"{label + ':':{_INDENT}}{printable(text)}" for label, text in rows if text is not None)
    return "\n".join(line.replace("\n", "\n" + " " * _INDENT) for line in lines)


def _bars(shares: Sequence[Share]) -> str:
    """Draw each answer's share, and what they leave, in whole percents that add up to 100."""
    names, percents = [share.answer for share in shares], [share.percent for share in shares]
    gap = 100 - sum(map(round, percents))
    if gap > 0 and sum(percents) <= 99.5:
        names, percents = [*names, "(something else)"], [*percents, gap]
    else:  # rounding alone made the gap
        largest = percents.index(max(percents))
        percents[largest] = round(percents[largest]) + gap
    full, empty = "█·" if (sys.stdout.encoding or "").lower().startswith("utf") else "#."
    return "\n".join(
        f"{full * round(percent * _BAR / 100):{empty}<{_BAR}} {format_percent(percent):>4}  {name}"
        for name, percent in zip(names, percents, strict=True)
    )


def _explained(explanation: Explanation) -> list[tuple[str, str]]:
    def probing(kind: str, samples: Probes) -> str:
        agreement = explanation.figures.get(f"{kind}_model_probing")
        if agreement is None:
            return f"no probing confidence: none of {samples.asked} sampled explanations could be read"
        return f"probing confidence {agreement:.2f}, from {samples.read} of {samples.asked} sampled explanations"

    words, chain = explanation.words, explanation.chain
    named = reasoned = "The model's explanation could not be read."
    if words and words.readable:
        named = f"{', '.join(words.words)}\n({probing('words', words.samples)})"
    if chain and chain.readable:
        steps = [
            f"{number}. {step.text}" + ("" if step.agreement is None else f" [agreement {step.agreement:.2f}]")
            for number, step in enumerate(chain.steps, 1)
        ]
        reasoned = "\n".join([*steps, f"So: {chain.answer}", f"({probing('chain', chain.samples)})"])
    return [("Key words", named), ("Reasoning", reasoned)]
