"""Tables: finding a text file's separator, finding the header, and holding each row to the header."""

import csv
import io
import logging
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from reflectune.data.files import limits
from reflectune.data.files.text import Record, column_key, open_text, shown
from reflectune.errors import UserError

logger = logging.getLogger(__name__)

HEAD_ROWS = 50  # how far down the header may stand
_HEAD_CHARS = 250_000  # all that is searched for it, since the wrong separator can make one cell of the whole file
Row = tuple[int, list[Any]]  # the row's number, from 1, and its cells


@dataclass(frozen=True)
class ColumnSpec:
    """What a reader looks for in a table. Names are as `column_key` gives them."""

    main: Collection[str]  # a header holds one of these
    others: Collection[str]
    cure: str  # what to do about a table with no such header
    headerless: Callable[[list[Any]], list[str] | None] = lambda cells: None  # names the columns of a known layout
    line: str | None = None  # the column that the lines of a .txt file fill, where it holds no table

    def __contains__(self, name: str) -> bool:
        return name in self.main or name in self.others


@dataclass(frozen=True)
class Header:
    names: list[str]
    row: int
    known: int  # how many of the names are wanted; 0 where the row is already data


def read_delimited(path: Path, wanted: ColumnSpec) -> Iterator[Record]:
    """Yield the rows of a table that is separated by commas, semicolons, tabs or bars."""
    csv.field_size_limit(max(limits.RECORD_CHARS, _HEAD_CHARS))
    suffix = path.suffix.lower()
    with open_text(path) as file:
        start = file.read(_HEAD_CHARS)
    heads = {mark: _head(start, mark) for mark in (",;\t|" if suffix == ".csv" else "\t,;|")}
    found = {separator: header for separator, head in heads.items() if (header := find_header(head, wanted))}
    plain = wanted.line is not None and suffix == ".txt"
    if plain:  # a line that happens to read "question" is no header
        found = {mark: head for mark, head in found.items() if head.known != 1 or head.row == heads[mark][0][0]}
    if found:
        separator = max(found, key=lambda mark: (found[mark].known, len(found[mark].names)))
        yield from table_records(str(path), _text_rows(path, separator), found[separator], wanted)
    elif plain:
        for number, line in enumerate(text_lines(path), 1):
            if "\t" in line.strip():
                raise UserError(f"{path}, line {number} holds a tab, as a table would; {wanted.cure}")
            if line.strip():
                yield Record(f"{path}, line {number}", {wanted.line: line})
    elif len(start) == _HEAD_CHARS and "\n" not in start.strip():
        raise _too_wide(str(path))
    elif any(heads.values()):
        raise no_header(path, max((head[0][1] for head in heads.values() if head), key=len), wanted)


def _too_wide(where: str) -> UserError:
    return UserError(f"{where}: the header runs past the limit of {_HEAD_CHARS:,} characters; remove unused columns")


def no_header(path: Path, first_row: list[Any], wanted: ColumnSpec) -> UserError:
    return UserError(f"{path}: found no known header, and it starts with {shown(first_row)}; {wanted.cure}")


def _head(start: str, separator: str) -> list[Row]:
    rows = enumerate(csv.reader(io.StringIO(start), delimiter=separator, skipinitialspace=True), 1)
    return list(islice(((number, cells) for number, cells in rows if "".join(cells).strip()), HEAD_ROWS))


def text_lines(path: Path) -> Iterator[str]:
    """Yield a text file's lines, and refuse one that is too long."""
    with open_text(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(limits.RECORD_CHARS + 1), ""), 1):
            if len(line) > limits.RECORD_CHARS:
                raise limits.too_long(f"{path}, line {number}")
            yield line


def _text_rows(path: Path, separator: str) -> Iterator[Row]:
    """Yield the rows that are not empty, numbered as a spreadsheet would."""
    number, size = 1, 0

    def lines() -> Iterator[str]:
        nonlocal size
        for line in text_lines(path):
            size += len(line)
            if size > limits.RECORD_CHARS:
                raise csv.Error(f"it is longer than the limit of {limits.RECORD_CHARS:,} characters")
            yield line

    try:
        for cells in csv.reader(lines(), delimiter=separator, skipinitialspace=True, strict=True):
            if any(cell.strip() for cell in cells):
                yield number, cells
            number, size = number + 1, 0
    except csv.Error as error:
        cause = str(error).replace("\t", "\\t")
        raise UserError(
            f'{path}, row {number} cannot be read ({cause}); close each quote, and write a quote inside a cell as ""'
        ) from None


def find_header(head: list[Row], wanted: ColumnSpec) -> Header | None:
    """Take the first of the rows with the most wanted names, so that a title that reads "Questions" loses."""
    candidates, widest = [], 0
    for number, cells in head:
        names = [column_key(cell) for cell in cells]
        filled = sum(map(bool, names))
        opens_table = widest < max(filled, 2)  # else the rows above look like data, which must not be passed over
        if any(name in wanted.main for name in names):
            known = sum(name in wanted for name in set(names))
            if known > 1 or opens_table:
                candidates.append(Header(names, number, known))
        elif opens_table and (layout := wanted.headerless(cells)):
            candidates.append(Header(layout + [""] * (len(cells) - len(layout)), number, 0))
        widest = max(widest, filled)
    return max(candidates, key=lambda header: header.known, default=None)


def table_records(file: str, rows: Iterable[Row], header: Header, wanted: ColumnSpec) -> Iterator[Record]:
    """Yield the rows under the header. Each that is passed over is logged."""
    names = header.names
    for name in names:
        if name in wanted and names.count(name) > 1:
            raise UserError(f"{file}, row {header.row}: two columns are called {shown(name)}; rename one")
    needed = max(index for index, name in enumerate(names) if name in wanted or (name and not header.known)) + 1
    width = None
    for number, cells in rows:
        where = f"{file}, row {number}"
        if number == header.row and len(cells) > len(names):  # only its start was searched
            raise _too_wide(where)
        if number < header.row:
            logger.warning("%s stands above the table and is not read: %s", where, shown(cells))
        elif header.known and column_key(cells[0]).lstrip("\ufeff") == names[0] and _same(cells[1:], names[1:]):
            if number > header.row:
                logger.warning("%s repeats the header and is not read", where)
        else:
            # Every row may end in a spare separator. One that does so alone has more likely a separator in its text.
            width = width or len(cells)
            spare = any(cells[len(names) :]) or (len(cells) != width and max(len(cells), width) > len(names))
            if spare or len(cells) < needed:
                raise UserError(
                    f"{where} has {len(cells)} cells, {shown(cells)}, where the table has "
                    f"{width if len(cells) == len(names) else len(names)}; "
                    "give each row the same number, with quotes round a cell that holds the separator or a line break"
                )
            yield Record(where, dict(zip(names, cells, strict=False)), from_cells=True)


def _same(cells: list[Any], names: list[str]) -> bool:
    return [column_key(cell) for cell in cells] == names
