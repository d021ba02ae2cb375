"""Files of a model's outputs: logged answers, predictions, and summaries to score."""

import json
import logging
import re
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import lru_cache
from pathlib import Path
from typing import Any, cast, get_args

from reflectune.common import UserError
from reflectune.data.layouts import list_in_cell, text_of
from reflectune.data.question import Question, read_chat
from reflectune.data.read import RowReader
from reflectune.data.records import keyed, read_objects, read_records
from reflectune.data.tables import ColumnSpec
from reflectune.data.text import Record, UnreadableCell, shown, whole_text
from reflectune.settings.protocol import AnswerFormat
from reflectune.settings.stages import QuestionSet

log = logging.getLogger(__name__)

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


_LOG_EVERY = 250_000  # rows
_PREDICTION_COLUMNS = ("confidence", "correct")
_PREDICTION_CURE = "it needs the columns confidence and correct"
_MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "none"}  # as R, pandas and databases write a gap
_NUMBER = re.compile(r"([-+]?(?:[0-9]+[.,]?[0-9]*|[.,][0-9]+)(?:e[-+]?[0-9]{1,3})?)\s*(%?)")
_VERDICTS = {"true": True, "yes": True, "t": True, "y": True, "false": False, "no": False, "f": False, "n": False}


@dataclass(frozen=True)
class Predictions:
    """One entry a row. A confidence of None is missing, which is not the same as 0."""

    confidence: list[float | None]
    correct: list[bool]


def read_predictions(path: str | Path) -> Predictions:
    """Read the columns `confidence` and `correct` from any kind of table."""
    predictions = Predictions([], [])
    has_confidence = False
    for where, row, _ in read_records(Path(path), ColumnSpec(_PREDICTION_COLUMNS, (), _PREDICTION_CURE)):
        if "correct" not in row:
            raise UserError(f"{where} has the columns {shown(list(row))}; {_PREDICTION_CURE}")
        has_confidence |= "confidence" in row
        try:
            predictions.confidence.append(_confidence(_cell_text(row.get("confidence"), "confidence")))
            predictions.correct.append(_correct(_cell_text(row.get("correct"), "correct")))
        except UserError as error:
            raise UserError(f"{where}: {error}") from None
        if len(predictions.correct) % _LOG_EVERY == 0:
            log.info("Read %d rows.", len(predictions.correct))
    if not predictions.correct:
        raise UserError(f"{path} holds no predictions; add rows under the columns confidence and correct")
    if not has_confidence:
        raise UserError(f"{path} has the columns {shown(list(row))}; {_PREDICTION_CURE}")
    return predictions


def read_verdict(value: Any) -> bool | None:
    """Read whether an answer is right. None: it has no label."""
    text = _cell_text(value, "correct")
    return None if text in _MISSING else _correct(text)


def _cell_text(value: Any, name: str) -> str:
    if isinstance(value, UnreadableCell):
        raise UserError(f"the cell for {name} {value.reason}")
    return "" if value is None else str(value).strip().lower()


def _confidence(text: str) -> float | None:
    if text.startswith("0.") and text[2:].isdecimal() and text.isascii():  # most are, and this is five times as fast
        return float(text)
    if text in _MISSING:
        return None
    match = _NUMBER.fullmatch(text) if len(text) < 100 else None
    if not match:
        raise UserError(f"the confidence {shown(text)} is not a number; write it as 0.85 or 85%, or leave it empty")
    number = match[1].replace(",", ".")
    value = Decimal(number) / 100 if match[2] else float(number)  # so that 70% is exactly 0.7, and in the same bin
    if not 0 <= value <= 1:
        raise UserError(f"the confidence {shown(text)} is outside 0 to 1; write it as 0.85, or with a sign as 85%")
    return abs(float(value))


@lru_cache(maxsize=32)
def _correct(text: str) -> bool:
    if re.fullmatch(r"[01]([.,]0+)?(e[-+]?0+)?", text):
        return text[0] == "1"
    if text not in _VERDICTS:
        raise UserError(f"correct is {shown(text)}; write 1 or 0, true or false, or yes or no, or remove the row")
    return _VERDICTS[text]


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


def id_key(value: Any) -> str | None:
    """Return the text by which an id is matched. `1.0` is 1, since pandas writes a column with a gap as floats."""
    own = row_id(value)
    return None if own is None else re.sub(r"^(-?\d+)(?:\.0+|,0)$", r"\1", str(own))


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


_CONDITIONING, _HELD_OUT = "conditioning_answers", "masked_out_task_answers"


@dataclass(frozen=True)
class ScoreCase:
    """One question, with the judge's reference, the answers that clozes are cut from, and the summaries by name."""

    question: str
    conditioning: list[str]
    held_out: list[str]
    summaries: dict[str, str]


def read_score_files(answers_path: str | Path, summaries_path: str | Path) -> list[ScoreCase]:
    """Pair the two files by question, in the order of the answers. Texts are kept exactly, since scores follow them."""
    waiting: dict[str, deque[Record]] = defaultdict(deque)  # a question that repeats pairs up in order
    for record in _entries(summaries_path, "summaries"):
        waiting[_json_text(record.values["question"], record, "question").strip()].append(record)
    cases: list[ScoreCase] = []
    for record in _entries(answers_path, _CONDITIONING, _HELD_OUT):
        question = _json_text(record.values["question"], record, "question")
        if not waiting[question.strip()]:
            count = Counter(case.question.strip() for case in cases)[question.strip()]
            raise UserError(
                f"{record.where}: {summaries_path} has no {'further ' * bool(count)}entry for {shown(question)}; "
                "give both files the same questions"
            )
        conditioning, held_out = _answers(record, _CONDITIONING), _answers(record, _HELD_OUT)
        if not conditioning:
            raise UserError(f"{record.where}: {_CONDITIONING} is empty; the judge needs at least one as its reference")
        cases.append(ScoreCase(question, conditioning, held_out, _summaries(waiting[question.strip()].popleft())))
    for question, records in waiting.items():
        if records:
            raise UserError(
                f"{records[0].where}: {answers_path} has no entry left for {shown(question)}; "
                "give both files the same questions"
            )
    return cases


def _entries(path: str | Path, *keys: str) -> Iterator[Record]:
    record = None
    for record in read_objects(Path(path), ColumnSpec(["question"], keys, "")):
        for key in ("question", *keys):
            if key not in record.values:
                raise UserError(
                    f"{record.where} has {shown(list(record.values))} but no {key}; "
                    f"each entry of this file needs question and {' and '.join(keys)}"
                )
        yield record
    if record is None:
        raise UserError(f"{path} holds no questions; add some")


def _json_text(value: Any, record: Record, name: str) -> str:
    if type(value) not in (str, int, Decimal):
        raise UserError(f"{record.where}: expected text in {name}, not {shown(value)}; put it in quotes")
    try:
        return whole_text(str(value))
    except UserError as error:
        raise UserError(f"{record.where}: {error}") from None


def _answers(record: Record, key: str) -> list[str]:
    if not isinstance(record.values[key], list):
        raise UserError(f'{record.where}: {key} is {shown(record.values[key])}; write a list such as ["x", "y"]')
    return [_json_text(answer, record, key) for answer in record.values[key]]


def _summaries(record: Record) -> dict[str, str]:
    summaries = record.values["summaries"]
    if not isinstance(summaries, dict):
        raise UserError(f'{record.where}: summaries is {shown(summaries)}; name each, as in {{"mine": "text"}}')
    return {
        _json_text(name, record, "summaries"): _json_text(text, record, "summaries") for name, text in summaries.items()
    }
