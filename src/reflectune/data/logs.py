"""Files of a model's outputs: logged replies to grade or to rate, predictions, and summaries to score.

Grading and rating read a reply by the same `answer_in`, so that a grade and a confidence are about the same text.
"""

import logging
import re
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from decimal import Decimal
from pathlib import Path
from typing import Any, cast, get_args

from reflectune.common import UserError
from reflectune.data.layouts import RARER_NAMES, USUAL_NAMES, RowReader, text_of
from reflectune.data.question import Question, content_text, messages_in, read_chat, without_marks
from reflectune.data.records import keyed, read_objects, read_records
from reflectune.data.tables import ColumnSpec
from reflectune.data.text import Record, UnreadableCell, located, shown, whole_text
from reflectune.settings.protocol import AnswerFormat
from reflectune.settings.stages import Columns, QuestionSet

log = logging.getLogger(__name__)

_REPLY_COLUMNS = ("reply", "response", "prediction")
_PASSAGE_COLUMNS = (*USUAL_NAMES["context"], *RARER_NAMES["context"], "documents", "retrieved_documents")
_NEXT_QUESTION = re.compile(r"(?m)^[#*\[ ]*(?:Question|Q|Problem|User|Human) ?\d*[*\]]*:[*\s]*(.*)")
_TAGGED = re.compile(r"(?is)<answer>((?:(?!<answer>).)*?)</answer>")
_LEFT_OPEN = re.compile(r"(?ims)(?:^|(?<=[>.])) *<answer>(.*)")  # as where the closing tag was the stop string
_CURE = "a row needs messages that end in the assistant's answer, or a question and a response"
_PREDICTIONS = ColumnSpec(("confidence", "correct"), (), "it needs the columns confidence and correct")
_LOG_EVERY = 250_000  # rows
_MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "none"}  # as R, pandas and databases write a gap
_NUMBER = re.compile(r"([-+]?(?:[0-9]+[.,]?[0-9]*|[.,][0-9]+)(?:e[-+]?[0-9]{1,3})?)\s*(%?)")
_VERDICTS = dict.fromkeys(["1", "true", "yes", "t", "y"], True) | dict.fromkeys(["0", "false", "no", "f", "n"], False)
_CONDITIONING, _HELD_OUT = "conditioning_answers", "masked_out_task_answers"


@dataclass(frozen=True)
class LoggedAnswer:
    """One row. Without an id of its own, it has its number, from 1."""

    id: str | int | float
    question: Question
    answer: str
    correct: bool | None


def answer_in(reply: str, question: str) -> str:
    """Return a reply without its trace, its end mark and any question of its own; of that, its last `<answer>`."""
    text, asked = without_marks(reply), set(re.findall(r"\w+", question.casefold()))
    for label in _NEXT_QUESTION.finditer(text, text.lower().find("<answer>") + 1):
        if not asked.issuperset(re.findall(r"\w+", label[1].casefold())) or not label[1]:  # else it is only retold
            before = text[: label.start()].rstrip()
            text = text if before[-1:] in ("", ":") else before  # a reply that leads up to questions is about them
            break
    return (_TAGGED.findall(text) or _LEFT_OPEN.findall(text) or [text])[-1].strip()


def read_replies(path: str, default: AnswerFormat | None, grader: str | None) -> Iterator[tuple[Question, str]]:
    """Yield each row's question and whole reply, for grading. A row's own `format` comes before the default."""
    reader = RowReader(QuestionSet(source=path, use="test"))
    echoes: set[bool] = set()  # for each row, whether its only accepted answer is the chat's copy of its reply
    for record in map(_from_harness, _log_records(Path(path))):
        row = record.values
        with located(record.where):
            question, reply = reader.question(record), _reply(row)
            said, labelled = _chat(row)[1], any(row.get(name) not in (None, "", []) for name in USUAL_NAMES["answers"])
            echoes.add(bool(reply) and reply == said and not labelled)
            if not reply and said is not None:
                # Only beside a column of replies is a chat's last turn the accepted answer, as in a question file.
                if labelled:
                    reply = said
                elif reply is None:
                    question, reply = replace(question, answers=()), said
            if reply is None:
                raise UserError(f"none of the columns {shown(list(row))} holds the reply; call it `reply`")
            form = text_of(row.get("format"), "format").casefold() or default or question.format
            if form not in get_args(AnswerFormat):
                raise UserError(f"the format {shown(form)} is unknown; write {', '.join(get_args(AnswerFormat))}")
        yield replace(question, format=cast(AnswerFormat, form), grader=grader), reply
    if echoes == {True}:
        raise UserError(f"{path}: every chat ends in its own reply, which would be graded by itself; add `answers`")


def read_answer_log(path: Path) -> list[LoggedAnswer]:
    """Read a file of answers to rate."""
    return list(_logged(_log_records(path)))


def logged_answers(rows: Iterable[Mapping[str, Any]]) -> list[LoggedAnswer]:
    """Read answers to rate that are in memory."""
    if isinstance(rows, str | Mapping) or not isinstance(rows, Iterable):
        raise UserError(f"Give a list of rows, not {shown(rows)}; {_CURE}.")
    plain = (dict(row) if isinstance(row, Mapping) else row for row in rows)
    return list(_logged(keyed(f"Row {number}", row) for number, row in enumerate(plain, 1)))


def _log_records(path: Path) -> Iterator[Record]:
    usual, record = RowReader(QuestionSet(source=str(path))).wanted, None
    wanted = ColumnSpec(usual.main, {*usual.others, *_REPLY_COLUMNS, "format", "correct"}, _CURE)
    for record in read_records(path, wanted):
        yield record
    if record is None:
        raise UserError(f"{path} holds no replies; {_CURE}")


def _logged(records: Iterable[Record]) -> Iterator[LoggedAnswer]:
    reader = RowReader(QuestionSet(source="log", use="test", columns=Columns(history="history")))
    reader.unread |= {"answers", "messages", "id"}
    for number, record in enumerate(map(_from_harness, records), 1):
        row = {name: value for name, value in record.values.items() if value is not None and value == value}
        with located(record.where):
            reply, (chat, said) = _reply(record.values), _chat(row)
            asked = {name: value for name, value in row.items() if name not in _PASSAGE_COLUMNS}
            if chat:  # it is what the model saw, whatever else the row says of the question
                asked = {"question": chat.question, "system": chat.system or row.get("system"), "history": chat.history}
            passages = [name for name in _PASSAGE_COLUMNS if row.get(name) not in (None, "", "[]", [])]
            if any(row[name] != row[passages[0]] for name in passages):
                raise UserError(f"{shown(passages)} each hold passages; keep those that the model saw")
            asked["context"] = row[passages[0]] if passages else None
            question = replace(reader.question(record._replace(values=asked)), set="")
            answers = {answer_in(text, question.text) for text in (reply, said) if text}
            if reply is None and said is None:
                raise UserError(f"there is no answer to rate among {shown(list(row))}; {_CURE}")
            if len(answers) > 1:
                raise UserError("the messages end in one answer and the response is another; keep one")
            own, correct = row_id(row.get("id")), read_verdict(row.get("correct"))
        yield LoggedAnswer(number if own is None else own, question, "".join(answers), correct)


def _from_harness(record: Record) -> Record:
    """Lift a dataset's row out of a sample of lm-evaluation-harness, with the reply from before its filters."""
    row = record.values
    if not isinstance(row.get("doc"), dict) or not (reply := row.get("resps") or row.get("filtered_resps")):
        return record
    while isinstance(reply, list) and len(reply) == 1:
        [reply] = reply
    doc = keyed(record.where, row["doc"]).values
    target = {"answer": row.get("target")} if doc.keys().isdisjoint(USUAL_NAMES["answers"]) else {}
    return Record(record.where, row | target | doc | {"id": row.get("doc_id"), "reply": reply})


def _chat(row: Mapping[str, Any]) -> tuple[Question | None, str | None]:
    messages = messages_in(next((row[name] for name in USUAL_NAMES["messages"] if row.get(name)), None))
    return read_chat(messages) if messages else (None, None)


def _reply(row: Mapping[str, Any]) -> str | None:
    """Return the text in a row's column of replies, which is empty for a null. None: there is no such column."""
    name = next((name for name in _REPLY_COLUMNS if name in row), None)
    if name is None or not isinstance(row[name], list | dict):
        return text_of(row[name], name) if name else None
    if (text := content_text(row[name])) is None:
        raise UserError(f"the {name} is {shown(row[name])}; give text, and one reply a row")
    return text


def row_id(value: Any) -> str | int | float | None:
    """Return an id as JSON can hold it."""
    if isinstance(value, Decimal):
        return int(value) if value == value.to_integral_value() and value.adjusted() < 100 else str(value)
    return value if isinstance(value, int) else text_of(value, "id") or None


def id_key(value: Any) -> str | None:
    """Return the text by which an id is matched. `1.0` is 1, since pandas writes a column with a gap as floats."""
    own = row_id(value)
    return None if own is None else re.sub(r"^(-?\d+)(?:\.0+|,0)$", r"\1", str(own))


@dataclass(frozen=True)
class Predictions:
    """One entry a row. A confidence of None is missing, which is not the same as 0."""

    confidence: list[float | None]
    correct: list[bool]


def read_predictions(path: str | Path) -> Predictions:
    """Read the columns `confidence` and `correct` from any kind of table."""
    predictions, columns = Predictions([], []), set[str]()
    for where, row, _ in read_records(Path(path), _PREDICTIONS):
        if "correct" not in row:
            raise UserError(f"{where} has the columns {shown(list(row))}; {_PREDICTIONS.cure}")
        columns.update(row)
        with located(where):
            predictions.confidence.append(_confidence(_cell_text(row.get("confidence"), "confidence")))
            predictions.correct.append(_correct(_cell_text(row["correct"], "correct")))
        if len(predictions.correct) % _LOG_EVERY == 0:
            log.info("Read %d rows.", len(predictions.correct))
    if "confidence" not in columns:
        raise UserError(f"{path} holds no predictions; add rows under the columns confidence and correct")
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
    if len(text) >= 100 or not (match := _NUMBER.fullmatch(text)):
        raise UserError(f"the confidence {shown(text)} is not a number; write it as 0.85 or 85%, or leave it empty")
    number = match[1].replace(",", ".")
    value = Decimal(number) / 100 if match[2] else float(number)  # so that 70% is exactly 0.7, and in the same bin
    if not 0 <= value <= 1:
        raise UserError(f"the confidence {shown(text)} is outside 0 to 1; write it as 0.85, or with a sign as 85%")
    return abs(float(value))


def _correct(text: str) -> bool:
    if text not in _VERDICTS and not re.fullmatch(r"[01]([.,]0+)?(e[-+]?0+)?", text):
        raise UserError(f"correct is {shown(text)}; write 1 or 0, true or false, or yes or no, or remove the row")
    return _VERDICTS.get(text, text[0] == "1")


@dataclass(frozen=True)
class ScoreCase:
    """One question, with the judge's reference, the answers that clozes are cut from, and the summaries by name."""

    question: str
    conditioning: list[str]
    held_out: list[str]
    summaries: dict[str, str]


def read_score_files(answers_path: str | Path, summaries_path: str | Path) -> list[ScoreCase]:
    """Pair the two files by question, in the order of the answers. Texts are kept exactly, since scores follow them."""
    waiting = defaultdict[str, deque[tuple[str, dict[str, str]]]](deque)  # a question that repeats pairs up in order
    cure, cases = "give both files the same questions", []
    for where, row, _ in _entries(summaries_path, "summaries"):
        with located(where):
            if not isinstance(named := row["summaries"], dict):
                raise UserError(f'summaries is {shown(named)}; name each, as in {{"mine": "text"}}')
            summaries = {_exact(name, "summaries"): _exact(text, "summaries") for name, text in named.items()}
            waiting[_exact(row["question"], "question").strip()].append((where, summaries))
    for where, row, _ in _entries(answers_path, _CONDITIONING, _HELD_OUT):
        with located(where):
            question = _exact(row["question"], "question")
            if not (partners := waiting.get(question.strip())):
                entry = "entry" if partners is None else "further entry"
                raise UserError(f"{summaries_path} has no {entry} for {shown(question)}; {cure}")
            for key in _CONDITIONING, _HELD_OUT:
                if not isinstance(row[key], list):
                    raise UserError(f'{key} is {shown(row[key])}; write a list such as ["x", "y"]')
            conditioning, held_out = ([_exact(one, key) for one in row[key]] for key in (_CONDITIONING, _HELD_OUT))
            if not conditioning:
                raise UserError(f"{_CONDITIONING} is empty; the judge needs at least one as its reference")
            cases.append(ScoreCase(question, conditioning, held_out, partners.popleft()[1]))
    for question, left in waiting.items():
        if left:
            raise UserError(f"{left[0][0]}: {answers_path} has no entry left for {shown(question)}; {cure}")
    return cases


def _entries(path: str | Path, *keys: str) -> list[Record]:
    if not (records := list(read_objects(Path(path), ColumnSpec(["question"], keys, "")))):
        raise UserError(f"{path} holds no questions; add some")
    for where, row, _ in records:
        if missing := [key for key in ("question", *keys) if key not in row]:
            raise UserError(f"{where} has {shown(list(row))} but no {missing[0]}; give question, {', '.join(keys)}")
    return records


def _exact(value: Any, name: str) -> str:
    if type(value) not in (str, int, Decimal):
        raise UserError(f"expected text in {name}, not {shown(value)}; put it in quotes")
    return whole_text(str(value))
