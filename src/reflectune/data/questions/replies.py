"""Reading a file of questions with the replies to grade, for `reflectune grade`."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import cast, get_args

from reflectune.data.files.records import read_records
from reflectune.data.files.text import Record, shown
from reflectune.data.questions.question import Question
from reflectune.data.questions.read import RowReader
from reflectune.data.questions.values import text_of
from reflectune.errors import UserError
from reflectune.settings.formats import AnswerFormat
from reflectune.settings.questions import QuestionSet

_REPLY_COLUMNS = ("reply", "response", "prediction")


def read_replies(path: str, default: AnswerFormat | None, grader: str | None) -> Iterator[tuple[Question, str]]:
    """Yield each row's question and reply. A row's own `format` comes before the default."""
    reader = RowReader(QuestionSet(source=path, use="test"))
    wanted = replace(reader.wanted, others={*reader.wanted.others, *_REPLY_COLUMNS, "format"})
    count = 0
    for record in read_records(Path(path), wanted):
        try:
            question = reader.question(record)
            row = replace(question, format=_format(record, default or question.format), grader=grader), _reply(record)
        except UserError as error:
            raise UserError(f"{record.where}: {error}") from None
        count += 1
        yield row
    if not count:
        raise UserError(f"{path} holds no replies; add rows with question, answers and reply")


def _format(record: Record, usual: AnswerFormat) -> AnswerFormat:
    name = text_of(record.values.get("format"), "format").casefold() or usual
    if name not in get_args(AnswerFormat):
        raise UserError(f"the format {shown(name)} is unknown; write one of {', '.join(get_args(AnswerFormat))}")
    return cast(AnswerFormat, name)


def _reply(record: Record) -> str:
    name = next((name for name in _REPLY_COLUMNS if name in record.values), None)
    if name is None:
        raise UserError(f"none of the columns {shown(list(record.values))} holds the reply; call it `reply`")
    if isinstance(record.values[name], list | dict):
        raise UserError(f"the reply {shown(record.values[name])} is not text; give one reply a row")
    return text_of(record.values[name], name)
