"""Reading answers that have already been given: chats that end in the assistant's turn, or questions and responses."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from decimal import Decimal
from pathlib import Path
from typing import Any

from reflectune.data.files.predictions import read_verdict
from reflectune.data.files.records import keyed, read_records
from reflectune.data.files.tables import ColumnSpec
from reflectune.data.files.text import Record, shown
from reflectune.data.questions.chats import read_chat
from reflectune.data.questions.question import Question
from reflectune.data.questions.values import list_in_cell, text_of
from reflectune.errors import UserError

_CURE = "a row needs messages that end in the assistant's answer, or a question and a response"
_COLUMNS = ColumnSpec(("messages", "question", "response"), ("id", "system", "history", "context", "correct"), _CURE)


@dataclass(frozen=True)
class LoggedAnswer:
    """One row. Without an id of its own, it has its number, from 1."""

    id: str | int | float
    question: Question
    answer: str
    correct: bool | None


def read_answer_log(path: Path) -> list[LoggedAnswer]:
    """Read any kind of table or JSON."""
    rows = [_logged(number, record) for number, record in enumerate(read_records(path, _COLUMNS), 1)]
    if not rows:
        raise UserError(f"{path} holds no answers; {_CURE}.")
    return rows


def logged_answers(rows: Iterable[Mapping[str, Any]]) -> list[LoggedAnswer]:
    """Read rows that are in memory."""
    if isinstance(rows, str | Mapping) or not isinstance(rows, Iterable):
        raise UserError(f"Give a list of rows, not {shown(rows)}; {_CURE}.")
    records = (Record(f"Row {n}", dict(row) if isinstance(row, Mapping) else row) for n, row in enumerate(rows, 1))
    return [_logged(number, keyed(record)) for number, record in enumerate(records, 1)]


def row_id(value: Any) -> str | int | float | None:
    """Return an id as JSON can hold it."""
    if isinstance(value, Decimal):
        return int(value) if value == value.to_integral_value() and value.adjusted() < 100 else str(value)
    return value if isinstance(value, int) else _text(value, "id") or None


def _logged(number: int, record: Record) -> LoggedAnswer:
    row = {name: value for name, value in record.values.items() if value is not None and value == value}
    try:
        if record.from_cells:
            row |= {name: _json_in_cell(row[name], name) for name in ("messages", "history") if name in row}
            row |= {"context": list_in_cell(row["context"])} if "context" in row else {}
        question, answer = read_chat(row["messages"] if row.get("messages") else _messages(row))
        if answer is None and "response" not in row:
            raise UserError(f"there is no answer to rate among {shown(list(row))}; {_CURE}")
        if answer is not None and "response" in row and _text(row["response"], "response") not in ("", answer):
            raise UserError("the messages end in one answer and the response is another; keep one")
        passages = row.get("context") if isinstance(row.get("context"), list | tuple) else [row.get("context")]
        context = "\n\n".join(filter(None, (_text(passage, "context") for passage in passages or ())))
        system = question.system or _text(row.get("system"), "system")
        own = row_id(row.get("id"))
        return LoggedAnswer(
            id=number if own is None else own,
            question=replace(question, context=context, system=system),
            answer=_text(row["response"], "response") if answer is None else answer,
            correct=read_verdict(row.get("correct")),
        )
    except UserError as error:
        raise UserError(f"{record.where}: {error}") from None


def _messages(row: dict[str, Any]) -> list[Any]:
    """Return a row's earlier turns and its question as one chat."""
    if not (question := _text(row.get("question"), "question")):
        raise UserError(f"there is no question in {shown(row)}; {_CURE}")
    history = row.get("history") or []
    if not isinstance(history, list | tuple):
        raise UserError(f'the history {shown(history)} is no list; write [{{"role": "user", "content": "..."}}, ...]')
    system = {"role": "system", "content": _text(row.get("system"), "system")}
    return [system, *history, {"role": "user", "content": question}]


def _json_in_cell(cell: Any, name: str) -> Any:
    try:
        return json.loads(cell) if isinstance(cell, str) and cell.strip() else None
    except (ValueError, RecursionError):
        raise UserError(f"the cell for {name} is not JSON: {shown(cell)}; write a list of messages") from None


def _text(value: Any, name: str) -> str:
    if isinstance(value, dict | list):
        raise UserError(f"the {name} is {shown(value)}; give text")
    return text_of(value, name)
