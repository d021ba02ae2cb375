"""Reading a table of confidences and outcomes, for `reflectune calibration`."""

import logging
import re
from dataclasses import dataclass
from decimal import Decimal
from functools import lru_cache
from pathlib import Path
from typing import Any

from reflectune.data.files.records import read_records
from reflectune.data.files.tables import ColumnSpec
from reflectune.data.files.text import UnreadableCell, shown
from reflectune.errors import UserError

log = logging.getLogger(__name__)

_LOG_EVERY = 250_000  # rows
_COLUMNS = ("confidence", "correct")
_CURE = "it needs the columns confidence and correct"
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
    for where, row, _ in read_records(Path(path), ColumnSpec(_COLUMNS, (), _CURE)):
        if "correct" not in row:
            raise UserError(f"{where} has the columns {shown(list(row))}; {_CURE}")
        has_confidence |= "confidence" in row
        try:
            predictions.confidence.append(_confidence(_text(row.get("confidence"), "confidence")))
            predictions.correct.append(_correct(_text(row.get("correct"), "correct")))
        except UserError as error:
            raise UserError(f"{where}: {error}") from None
        if len(predictions.correct) % _LOG_EVERY == 0:
            log.info("Read %d rows.", len(predictions.correct))
    if not predictions.correct:
        raise UserError(f"{path} holds no predictions; add rows under the columns confidence and correct")
    if not has_confidence:
        raise UserError(f"{path} has the columns {shown(list(row))}; {_CURE}")
    return predictions


def read_verdict(value: Any) -> bool | None:
    """Read whether an answer is right. None: it has no label."""
    text = _text(value, "correct")
    return None if text in _MISSING else _correct(text)


def _text(value: Any, name: str) -> str:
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
