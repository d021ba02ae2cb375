"""Reading one set's questions, row by row, from whatever its source is."""

import logging
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from operator import itemgetter
from typing import Any

from reflectune.data.files import limits
from reflectune.data.files.tables import ColumnSpec
from reflectune.data.files.text import Record, column_key, shown
from reflectune.data.questions.chats import messages_in, read_chat
from reflectune.data.questions.layouts import (
    LAYOUTS,
    QUESTION_COLUMNS,
    USUAL_NAMES,
    Layout,
    Row,
    headerless_columns,
    rows_within,
)
from reflectune.data.questions.question import Question
from reflectune.data.questions.sources import expanded, preset_of, source_records
from reflectune.data.questions.values import list_in_cell, options_of, split_of, text_of, texts_of
from reflectune.errors import UserError
from reflectune.settings.questions import QuestionSet

logger = logging.getLogger(__name__)

Getters = dict[str, Callable[[Row], Any]]
_ABSENT = object()
_USUAL = Layout(set())
_CURE = "call the column of questions `question` in a header row, or name it with columns.question"


def read_questions(question_set: QuestionSet, *, graded: bool = True) -> Iterator[Question]:
    """Yield a question for every row, in the source's order. Repeats, splits and limits are for `load_questions`.

    Questions without answers get a warning only if they are to be `graded`.
    """
    reader = RowReader(question_set)
    count = unanswered = 0
    example = None
    for record in chain.from_iterable(map(rows_within, source_records(question_set, reader.wanted))):
        try:
            question = reader.question(record)
        except UserError as error:
            raise UserError(f"{record.where}: {error}") from None
        texts = (question.question, question.context, question.system, *question.answers, *question.choices)
        texts += tuple(text for _, text in question.history)
        if sum(map(len, texts)) > limits.RECORD_CHARS:  # Parquet, Arrow and xlsx are read with no limit of their own
            raise limits.too_long(record.where)
        count += 1
        if not question.answers:
            unanswered += 1
            example = example or record
        yield question
    if not count:
        raise UserError(f"{question_set.source} holds no questions; add some, or give another source")
    if reader.unseen:
        raise UserError(f"{question_set.source} has no column {shown(min(reader.unseen))}; correct it in columns")
    if example and graded:
        logger.warning(
            "%d of %d questions have no answer and cannot be graded. The first is at %s, with the columns %s; "
            "if one of them holds the answers, name it with columns.answers",
            *(unanswered, count, example.where, shown(list(example.values))),
        )


def as_json(question: Question) -> dict[str, Any]:
    """Return a question as `reflectune questions` prints it: the text and answers always, the rest where present."""
    rest = {name: getattr(question, name) for name in ("context", "choices", "id", "format", "set", "split", "grader")}
    rest |= {"system": question.system, "history": [{"role": role, "content": text} for role, text in question.history]}
    present = {name: list(value) if name == "choices" else value for name, value in rest.items() if value}
    return {"question": question.question, "answers": list(question.answers), **present}


class RowReader:
    """Finds each part of a question where the user names it, else where a layout has it, else by its usual name."""

    def __init__(self, question_set: QuestionSet) -> None:
        self.set = question_set
        self.preset = preset_of(expanded(question_set.source))
        self.named = {
            part: [column_key(name) for name in ([names] if isinstance(names, str) else names)]
            for part, names in question_set.columns
            if names
        }
        self.unread = {part for part, names in question_set.columns if names is False}
        self.unseen = {name for names in self.named.values() for name in names}
        self.plans: dict[tuple[str, ...], tuple[Getters, list[Layout]]] = {}
        others = {*self.unseen, *(name for names in USUAL_NAMES.values() for name in names)}
        main = self.named.get("question") or self.named.get("messages") or (*QUESTION_COLUMNS, *USUAL_NAMES["messages"])
        cure = f"it needs the column {shown(main[0])} of columns.question" if "question" in self.named else _CURE
        self.wanted = ColumnSpec(main, others, cure, headerless_columns, line="question")

    def question(self, record: Record) -> Question:
        row = record.values
        columns = tuple(row)
        if columns not in self.plans:
            self.plans = {columns: self._plan(row)}  # rows of a file nearly always share their columns
        getters, layouts = self.plans[columns]
        layout = next((layout for layout in layouts if layout.fits(row)), _USUAL)
        parts = {part: get(row) for part, get in {**getters, **layout.parts}.items()}
        chat = self._chat(parts) if "messages" in parts or "system" in parts or "history" in parts else None
        if "question" not in parts:
            raise UserError(f"none of the columns {shown(list(row))} is known to hold the question; {_CURE}")
        if (
            self.named.get("answers", [""])[0].endswith("s") and "answers" in parts
        ):  # a list that an export left as text
            parts["answers"] = list_in_cell(parts["answers"])
        if record.from_cells:
            parts |= {part: list_in_cell(parts[part]) for part in ("answers", "context", "choices") if part in parts}
        text = text_of(parts["question"], "question")
        if not text:
            name = self.named.get("question", ["question"])[0]
            raise UserError(f"there is nothing under {shown(name)} in {shown(row)}; fill it in, or remove the row")
        choices: list[str] = []
        answers = texts_of(parts.get("answers"), "answers")
        if "choices" in parts:
            choices, answers = options_of(parts["choices"], answers, layout.fewest_choices)
        if self.set.format == "choice" and not choices:
            raise UserError("format is choice but there are no choices; name their columns with columns.choices")
        known = self.preset or layout
        return Question(
            question=text,
            answers=tuple(answers),
            context="\n\n".join(texts_of(parts["context"], "context")) if "context" in parts else "",
            choices=tuple(choices),
            id=text_of(parts.get("id"), "id") or None,
            format=self.set.format or known.format or ("choice" if choices else "short"),
            set=self.set.name,
            split=split_of(parts["split"]) if "split" in parts and self.set.use == "auto" else None,
            grader=self.set.grader or known.grader,
            system=chat.system if chat else "",
            history=chat.history if chat else (),
        )

    def _chat(self, parts: dict[str, Any]) -> Question | None:
        """Read a row's chat. Without a column of questions, the chat gives the question, and its reply the answer."""
        system = text_of(parts.get("system"), "system")
        opening = [{"role": "system", "content": system}] if system else []
        if "messages" in parts and parts.get("question") is None:
            messages = messages_in(parts["messages"])
            chat, reply = read_chat(opening + messages if isinstance(messages, list) else messages)
            parts["question"] = chat.question
            if not texts_of(parts.get("answers"), "answers"):
                parts["answers"] = [reply]
            return chat
        try:
            return self._with_history(opening, messages_in(parts.get("history")) or [])
        except UserError as error:
            raise UserError(f"in the history, {error} (or leave it unread, with columns.history false)") from None

    def _with_history(self, opening: list[dict[str, str]], history: Any) -> Question | None:
        if not isinstance(history, list):
            if "history" in self.named or isinstance(history, dict):
                raise UserError(f"{shown(history)} is no list of turns; give a list of messages")
            if "history" not in self.unread:
                logger.warning("%s: the column history holds no list of turns, and is not read", self.set.source)
            self.unread.add("history")
            history = []
        if not opening and not history:
            return None
        chat, _ = read_chat([*opening, *history, {"role": "user", "content": "?"}])
        if chat.question != "?":
            raise UserError("the last turn is the user's; end it with the assistant's reply")
        return chat

    def _plan(self, row: Row) -> tuple[Getters, list[Layout]]:
        """Work out, once for rows with these columns, how to get each part and which layouts could apply."""
        getters: Getters = {part: partial(self._named_value, part) for part in self.named}
        taken = {name for names in self.named.values() for name in names}
        for part, usual in USUAL_NAMES.items():
            names = [name for name in usual if name in row and name not in taken]
            if part not in getters and part not in self.unread and names:
                if len(names) > 1 and part != "id":
                    raise UserError(
                        f"the columns {shown(names)} could each be the {part}; name one with columns.{part}"
                    )
                getters[part] = itemgetter(names[0])
        # A layout gives way where the user names a column for what it would read.
        return getters, [
            layout
            for layout in LAYOUTS.values()
            if layout.needs <= row.keys() and not layout.parts.keys() & self.named.keys()
        ]

    def _named_value(self, part: str, row: Row) -> Any:
        values = []
        for name in self.named[part]:
            value = _lookup(row, name)
            if value is not _ABSENT:
                self.unseen.discard(name)
            values.append(None if value is _ABSENT else value)
        if len(values) == 1:
            return values[0]
        return [item for value in values for item in (value if isinstance(value, list) else [value])]


def _lookup(value: Any, name: str) -> Any:
    """Return a column, or follow a dotted name into objects and lists of objects."""
    if isinstance(value, list):
        found = [item for item in (_lookup(item, name) for item in value) if item is not _ABSENT]
        return found or _ABSENT
    if not isinstance(value, dict):
        return _ABSENT
    inner = {column_key(key): item for key, item in value.items()}
    outer, _, rest = name.partition(".")
    return inner[name] if name in inner else _lookup(inner.get(outer), rest) if rest else _ABSENT
