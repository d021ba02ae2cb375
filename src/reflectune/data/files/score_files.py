"""Reading the answers and summaries of `reflectune score`, in the layouts of the metric authors' tool."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any

from reflectune.data.files.records import read_objects
from reflectune.data.files.tables import ColumnSpec
from reflectune.data.files.text import Record, shown, whole_text
from reflectune.errors import UserError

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
        waiting[_text(record.values["question"], record, "question").strip()].append(record)
    cases: list[ScoreCase] = []
    for record in _entries(answers_path, _CONDITIONING, _HELD_OUT):
        question = _text(record.values["question"], record, "question")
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


def _text(value: Any, record: Record, name: str) -> str:
    if type(value) not in (str, int, Decimal):
        raise UserError(f"{record.where}: expected text in {name}, not {shown(value)}; put it in quotes")
    try:
        return whole_text(str(value))
    except UserError as error:
        raise UserError(f"{record.where}: {error}") from None


def _answers(record: Record, key: str) -> list[str]:
    if not isinstance(record.values[key], list):
        raise UserError(f'{record.where}: {key} is {shown(record.values[key])}; write a list such as ["x", "y"]')
    return [_text(answer, record, key) for answer in record.values[key]]


def _summaries(record: Record) -> dict[str, str]:
    summaries = record.values["summaries"]
    if not isinstance(summaries, dict):
        raise UserError(f'{record.where}: summaries is {shown(summaries)}; name each, as in {{"mine": "text"}}')
    return {_text(name, record, "summaries"): _text(text, record, "summaries") for name, text in summaries.items()}
