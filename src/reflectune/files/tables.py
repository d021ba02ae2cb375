"""Tables in text files and workbooks: finding the separator and the header, and holding each row to the header."""

import csv
import logging
import re
import warnings
import zipfile
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from reflectune.errors import UserError, first_line
from reflectune.files import limits
from reflectune.files.text import Record, Unclear, column_key, open_text, shown

logger = logging.getLogger(__name__)

HEAD_ROWS = 50  # how far down the header may stand
Row = tuple[int, list[Any]]  # the row's number, from 1, and its cells


@dataclass(frozen=True)
class Wanted:
    """What a reader looks for in a table. Names are as `column_key` gives them."""

    main: Collection[str]  # a header holds one of these
    others: Collection[str]
    cure: str  # what to do about a table with no such header
    headerless: Callable[[list[Any]], list[str] | None] = lambda cells: None  # names the columns of a known layout
    line: str | None = None  # the column that the lines of a .txt file fill, where it holds no table

    def __contains__(self, name: str) -> bool:
        return name in self.main or name in self.others


@dataclass(frozen=True)
class _Header:
    names: list[str]
    row: int
    known: int  # how many of the names are wanted; 0 where the row is already data


def read_delimited(path: Path, wanted: Wanted) -> Iterator[Record]:
    """Yield the rows of a table that is separated by commas, semicolons, tabs or bars."""
    csv.field_size_limit(limits.RECORD_CHARS)
    suffix = path.suffix.lower()
    heads: dict[str, list[Row]] = {}
    for separator in ",;\t|" if suffix == ".csv" else "\t,;|":
        heads[separator] = []
        with suppress(csv.Error):  # the wrong separator can make a quoted cell of the whole file
            heads[separator].extend(islice(_text_rows(path, separator, strict=False), HEAD_ROWS))
    found = {separator: header for separator, head in heads.items() if (header := _find_header(head, wanted))}
    plain = wanted.line is not None and suffix == ".txt"
    if plain:  # a line that happens to read "question" is no header
        found = {mark: head for mark, head in found.items() if head.known != 1 or head.row == heads[mark][0][0]}
    if found:
        separator = max(found, key=lambda mark: (found[mark].known, len(found[mark].names)))
        yield from _records(str(path), _text_rows(path, separator, strict=True), found[separator], wanted)
    elif plain:
        for number, line in enumerate(_lines(path), 1):
            if "\t" in line.strip():
                raise UserError(f"{path}, line {number} holds a tab, as a table would; {wanted.cure}")
            if line.strip():
                yield Record(f"{path}, line {number}", {wanted.line: line})
    elif any(heads.values()):
        raise _no_header(path, max((head[0][1] for head in heads.values() if head), key=len), wanted)


def read_workbook(path: Path, wanted: Wanted) -> Iterator[Record]:
    """Yield the rows of the one sheet that has the wanted header."""
    import openpyxl

    try:
        with ExitStack() as stack:
            with zipfile.ZipFile(path) as archive:
                if sum(part.file_size for part in archive.infolist()) > limits.WORKBOOK_BYTES:
                    raise UserError(f"{path} unpacks to over the limit of {limits.WORKBOOK_BYTES:,} bytes; use CSV")
            with warnings.catch_warnings(action="ignore"):  # about styles and extensions, which we do not read
                values, formulas = (
                    stack.enter_context(closing(openpyxl.load_workbook(path, read_only=True, data_only=data_only)))
                    for data_only in (True, False)
                )
            titles = [sheet.title for sheet in values.worksheets]
            heads = {title: list(islice(_sheet_rows(values[title], formulas[title]), HEAD_ROWS)) for title in titles}
            found = {title: header for title, head in heads.items() if (header := _find_header(head, wanted))}
            if not found:
                raise _no_header(path, next((head[0][1] for head in heads.values() if head), []), wanted)
            if len(found) > 1:
                raise UserError(f"{path}: the sheets {shown(list(found))} each hold such a table; save each alone")
            [(title, header)] = found.items()
            width = len(header.names)
            rows = ((n, (cells + [""] * width)[:width]) for n, cells in _sheet_rows(values[title], formulas[title]))
            yield from _records(str(path), rows, header, wanted)
    except UserError:
        raise
    except Exception as error:  # a damaged workbook fails in zip, zlib, XML or openpyxl, each with its own errors
        raise UserError(f"cannot read {path} as a workbook ({first_line(error)}); save it as xlsx or CSV") from None


def _no_header(path: Path, first_row: list[Any], wanted: Wanted) -> UserError:
    return UserError(f"{path}: found no header that I know, and it starts with {shown(first_row)}; {wanted.cure}")


def _lines(path: Path) -> Iterator[str]:
    with open_text(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(limits.RECORD_CHARS + 1), ""), 1):
            if len(line) > limits.RECORD_CHARS:
                raise limits.too_long(f"{path}, line {number}")
            yield line


def _text_rows(path: Path, separator: str, strict: bool) -> Iterator[Row]:
    """Yield the rows that are not empty, numbered as a spreadsheet would."""
    number, size = 1, 0

    def lines() -> Iterator[str]:
        nonlocal size
        for line in _lines(path):
            size += len(line)
            if size > limits.RECORD_CHARS:
                raise csv.Error(f"it is longer than the limit of {limits.RECORD_CHARS:,} characters")
            yield line

    try:
        for cells in csv.reader(lines(), delimiter=separator, skipinitialspace=True, strict=strict):
            if any(cell.strip() for cell in cells):
                yield number, cells
            number, size = number + 1, 0
    except csv.Error as error:
        if not strict and number > 1:
            raise
        cause = str(error).replace("\t", "\\t")
        raise UserError(
            f'{path}, row {number} cannot be read ({cause}); close each quote, and write a quote inside a cell as ""'
        ) from None


def _sheet_rows(values: Any, formulas: Any) -> Iterator[Row]:
    for sheet in values, formulas:
        sheet.reset_dimensions()  # some programs state too few rows, and openpyxl would stop there
    for number, (row, written) in enumerate(zip(values.iter_rows(), formulas.iter_rows(), strict=True), 1):
        cells = [_cell(cell, source) for cell, source in zip(row, written, strict=True)]
        if any(str(cell).strip() for cell in cells):
            yield number, cells


def _cell(cell: Any, source: Any) -> Any:
    """Return a cell's value, as the sheet shows it where that changes the meaning: 007 and 50%."""
    value = cell.value
    if source.data_type == "f" and value is None and cell.data_type == "n":
        return Unclear("is a formula that was never worked out; open and save the workbook, or store it as text")
    if cell.data_type == "e":
        return Unclear(f"is the spreadsheet error {shown(value)}; correct it")
    if cell.data_type == "d":
        return Unclear(f"is stored as the date {value}, not as typed; format the column as text and type it again")
    if type(value) in (int, float) and cell.number_format.endswith("0%"):
        return f"{value * 100:.15g}%"
    if type(value) is int and re.fullmatch("0+", cell.number_format):
        return str(value).zfill(len(cell.number_format))
    return "" if value is None else value


def _find_header(head: list[Row], wanted: Wanted) -> _Header | None:
    """Take the first of the rows with the most wanted names, so that a title that reads "Questions" loses."""
    candidates, widest = [], 0
    for number, cells in head:
        names = [column_key(cell) for cell in cells]
        filled = sum(map(bool, names))
        opens_table = widest < max(filled, 2)  # else the rows above look like data, which must not be passed over
        if any(name in wanted.main for name in names):
            known = sum(name in wanted for name in set(names))
            if known > 1 or opens_table:
                candidates.append(_Header(names, number, known))
        elif opens_table and (layout := wanted.headerless(cells)):
            candidates.append(_Header(layout + [""] * (len(cells) - len(layout)), number, 0))
        widest = max(widest, filled)
    return max(candidates, key=lambda header: header.known, default=None)


def _records(file: str, rows: Iterable[Row], header: _Header, wanted: Wanted) -> Iterator[Record]:
    names = header.names
    for name in names:
        if name in wanted and names.count(name) > 1:
            raise UserError(f"{file}, row {header.row}: two columns are called {shown(name)}; rename one")
    needed = max(index for index, name in enumerate(names) if name in wanted or (name and not header.known)) + 1
    width = None
    for number, cells in rows:
        where = f"{file}, row {number}"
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
