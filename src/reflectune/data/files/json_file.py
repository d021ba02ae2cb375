"""Streaming records from JSON: a list, JSON Lines, or objects one after another, whatever the file is called."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any, TextIO

from reflectune.data.files import limits
from reflectune.data.files.text import Record, open_text, shown
from reflectune.errors import UserError

_SPACE = re.compile(r"[\s\ufeff]*")  # files that were joined keep their byte-order marks
# SQuAD's training files are one object, larger than a record may be, so their list of articles is streamed.
_VERSION = r'"version"\s*:\s*"[^"]{0,20}"\s*'
_SQUAD_OPENING = re.compile(rf'\{{\s*(?:{_VERSION},\s*)?"data"\s*:\s*(?=\[\s*\{{\s*"(?:title|paragraphs)")')
_SQUAD_CLOSING = re.compile(rf"(?:,\s*{_VERSION})?\}}")


def read_json(path: Path) -> Iterator[Record]:
    """Yield the items of a top-level list, or else each top-level value."""
    with open_text(path) as file:
        stream = _Stream(path, file)
        while stream.peek():
            wrapped = not stream.ended and stream.skip(_SQUAD_OPENING)
            if not stream.take("["):
                yield stream.record()
                continue
            while not stream.take("]"):
                yield stream.record()
                if not stream.take(",") and stream.peek() != "]":
                    raise UserError(f"{stream.where}: not valid JSON; a comma or the closing ] is missing")
            if wrapped and not (stream.peek() and stream.skip(_SQUAD_CLOSING)):
                raise UserError(f"{stream.where}: not valid JSON; the closing }} is missing")


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = dict(pairs)
    if len(values) < len(pairs):
        key = Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise UserError(f"the key {shown(key)} is given twice; keep one")
    return values


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(limits.NESTING):
        inner = (item.values() if isinstance(item, dict) else item for item in level)
        level = [item for items in inner for item in items if isinstance(item, dict | list)]
    return bool(level)


class _Stream:
    """A window on the file that always holds one record of the greatest length allowed."""

    def __init__(self, path: Path, file: TextIO) -> None:
        self.path, self.file = str(path), file
        self.text, self.at, self.line, self.ended = "", 0, 1, False
        # Decimal keeps 1.10 as it was written; pandas writes NaN for an empty cell.
        self.decoder = json.JSONDecoder(
            object_pairs_hook=_object, parse_float=Decimal, parse_constant=lambda c: None if c == "NaN" else float(c)
        )

    @property
    def where(self) -> str:
        return f"{self.path}, line {self.line}"

    def peek(self) -> str:
        """Pass white space and return the next character, or nothing at the end."""
        while True:
            self._advance(_SPACE.match(self.text, self.at).end())  # type: ignore[union-attr]
            if self.ended or len(self.text) - self.at > limits.RECORD_CHARS:
                return self.text[self.at : self.at + 1]
            more = self.file.read(limits.RECORD_CHARS // 4)
            self.text, self.at, self.ended = self.text[self.at :] + more, 0, not more

    def take(self, mark: str) -> bool:
        found = self.peek() == mark
        self.at += found
        return found

    def skip(self, pattern: re.Pattern[str]) -> bool:
        if match := pattern.match(self.text, self.at):
            self._advance(match.end())
        return bool(match)

    def record(self) -> Record:
        """Decode the value that `peek` has reached."""
        where, start = self.where, self.at
        try:
            value, end = self.decoder.raw_decode(self.text, start)
        except json.JSONDecodeError as error:
            if not self.ended and (error.msg.startswith("Unterminated") or error.pos > len(self.text) - 16):
                raise limits.too_long(where) from None  # the window ended, not the record
            self._advance(error.pos)
            cause = error.msg.removesuffix(" at").removesuffix(" starting")
            raise UserError(f"{self.where}: not valid JSON ({cause}); correct it there or just before") from None
        except RecursionError:
            raise limits.too_deep(where) from None
        except (ValueError, ArithmeticError):
            raise UserError(f"{where}: a number is too large to read; put it in quotes") from None
        except UserError as error:
            raise UserError(f"{where}: {error}") from None
        if end - start > limits.RECORD_CHARS:
            raise limits.too_long(where)
        brackets = self.text.count("[", start, end) + self.text.count("{", start, end)
        if brackets > limits.NESTING and not isinstance(value, str) and _is_too_deep(value):
            raise limits.too_deep(where)
        self._advance(end)
        return Record(where, value)

    def _advance(self, to: int) -> None:
        self.line += self.text.count("\n", self.at, to)
        self.at = to
