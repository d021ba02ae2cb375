"""Opening a user's text file, and naming a place or a value in it."""

import reprlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from reflectune.errors import UserError


class Record(NamedTuple):
    """One row of a file, with its place for messages, such as `questions.csv, row 3`."""

    where: str
    values: Any
    from_cells: bool = False  # a table's cell can hold a list only by spelling it out


class UnreadableCell(NamedTuple):
    """A spreadsheet cell that cannot be read. It is an error only in a column that is used."""

    reason: str


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Open UTF-8 text, with or without a byte-order mark and with any line ends."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            yield file
    except UnicodeDecodeError:
        raise UserError(f'{path} is not UTF-8 text; save it as UTF-8 (in Excel, as "CSV UTF-8")') from None
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}; check the path") from None


def column_key(name: object) -> str:
    """Return a column's name without case and the spaces round it."""
    return str(name).strip().casefold()


def shown(value: object) -> str:
    """Quote a value for a message: short, on one line, and with terminal escapes spelt out."""
    short = reprlib.Repr()
    short.maxstring, short.maxlist, short.maxlevel = 60, 12, 2
    return short.repr(value)


def whole_text(text: str) -> str:
    """Refuse half of a surrogate pair, which JSON can spell but no file or tokenizer takes."""
    try:
        text.encode()
    except UnicodeEncodeError:
        raise UserError(f"{shown(text)} holds half of a Unicode character; remove that escape") from None
    return text
