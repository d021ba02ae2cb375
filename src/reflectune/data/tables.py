"""Tables as users save them, in CSV or as a workbook, and tables written for a spreadsheet."""

import csv
import io
import logging
import re
import warnings
import zipfile
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing
from itertools import islice
from numbers import Number
from pathlib import Path
from typing import Any, NamedTuple

from reflectune.common import UserError, first_line
from reflectune.data.text import RECORD_CHARS, Record, UnreadableCell, column_key, open_text, shown, too_long

log = logging.getLogger(__name__)

WORKBOOK_BYTES = 500_000_000  # unpacked
HEAD_ROWS = 50  # how far down the header may stand
_HEAD_CHARS = 250_000  # all that is searched for it, since the wrong separator can make one cell of the whole file
_TOTAL = re.compile(r"(?i)\s*(?:grand )?(?:total|sum):?(?:\t[-\d.,% ]*)+")  # of cells joined by tabs
Row = tuple[int, list[Any]]  # the row's number, from 1, and its cells


class ColumnSpec(NamedTuple):
    """What a reader looks for in a table. Names are as `column_key` gives them."""

    main: Collection[str]  # a header holds one of these
    others: Collection[str]
    cure: str  # what to do about a table with no such header
    headerless: Callable[[list[Any]], list[str] | None] = lambda cells: None  # names the columns of a known layout
    line: str | None = None  # the column that the lines of a .txt file fill, where it holds no table


class _Header(NamedTuple):
    names: list[str]
    row: int
    known: int  # how many of the names are wanted; 0 where the row is already data


def read_delimited(path: Path, wanted: ColumnSpec) -> Iterator[Record]:
    """Yield the rows of a table that is separated by commas, semicolons, tabs or bars."""
    csv.field_size_limit(max(RECORD_CHARS, _HEAD_CHARS))
    suffix = path.suffix.lower()
    with open_text(path) as file:
        start = file.read(_HEAD_CHARS)
    plain = wanted.line is not None and suffix == ".txt"
    found, first_rows = {}, []
    for separator in ",;\t|" if suffix == ".csv" else "\t,;|":
        rows = enumerate(csv.reader(io.StringIO(start), delimiter=separator, skipinitialspace=True), 1)
        head = list(islice(((number, cells) for number, cells in rows if "".join(cells).strip()), HEAD_ROWS))
        first_rows += [cells for _, cells in head[:1]]
        header = _find_header(head, wanted)
        if header and not (plain and header.known == 1 and header.row != head[0][0]):  # else a line reads "question"
            found[separator] = header
    if found:
        separator = max(found, key=lambda mark: (found[mark].known, len(found[mark].names)))
        yield from _records(str(path), _text_rows(path, separator), found[separator], wanted)
    elif plain:
        for number, line in enumerate(text_lines(path), 1):
            if "\t" in line.strip():
                raise UserError(f"{path}, line {number} holds a tab, as a table would; {wanted.cure}")
            if line.strip():
                yield Record(f"{path}, line {number}", {wanted.line: line})
    elif len(start) == _HEAD_CHARS and "\n" not in start.strip():
        raise _too_wide(str(path))
    elif first_rows:
        raise _no_header(path, max(first_rows, key=len), wanted)


def _too_wide(where: str) -> UserError:
    return UserError(f"{where}: the header runs past the limit of {_HEAD_CHARS:,} characters; remove unused columns")


def _no_header(path: Path, first_row: list[Any], wanted: ColumnSpec) -> UserError:
    return UserError(f"{path}: found no known header, and it starts with {shown(first_row)}; {wanted.cure}")


def text_lines(path: Path) -> Iterator[str]:
    """Yield a text file's lines, and refuse one that is too long."""
    with open_text(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(RECORD_CHARS + 1), ""), 1):
            if len(line) > RECORD_CHARS:
                raise too_long(f"{path}, line {number}")
            yield line


def _text_rows(path: Path, separator: str) -> Iterator[Row]:
    """Yield the rows that are not empty, numbered as a spreadsheet would."""
    number, size = 1, 0

    def lines() -> Iterator[str]:
        nonlocal size
        for line in text_lines(path):
            size += len(line)
            if size > RECORD_CHARS:
                raise csv.Error(f"it is longer than the limit of {RECORD_CHARS:,} characters")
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


def _find_header(head: list[Row], wanted: ColumnSpec) -> _Header | None:
    """Take the first of the rows with the most wanted names, so that a title that reads "Questions" loses."""
    candidates, widest = [], 0
    for number, cells in head:
        names = [column_key(cell) for cell in cells]
        filled = sum(map(bool, names))
        opens_table = widest < max(filled, 2)  # else the rows above look like data, which must not be passed over
        if any(name in wanted.main for name in names):
            known = len({*wanted.main, *wanted.others}.intersection(names))
            if known > 1 or opens_table:
                candidates.append(_Header(names, number, known))
        elif opens_table and (layout := wanted.headerless(cells)):
            candidates.append(_Header(layout + [""] * (len(cells) - len(layout)), number, 0))
        widest = max(widest, filled)
    return max(candidates, key=lambda header: header.known, default=None)


def _records(file: str, rows: Iterable[Row], header: _Header, wanted: ColumnSpec) -> Iterator[Record]:
    """Yield the rows under the header. Each that is passed over is logged."""
    names = header.names
    used = [name for name in names if name in wanted.main or name in wanted.others or (name and not header.known)]
    if twice := [name for name in used if used.count(name) > 1]:
        raise UserError(f"{file}, row {header.row}: two columns are called {shown(twice[0])}; rename one")
    needed = names.index(used[-1]) + 1
    width = None
    for number, cells in rows:
        where = f"{file}, row {number}"
        if number == header.row and len(cells) > len(names):  # only its start was searched
            raise _too_wide(where)
        if number < header.row:
            log.warning("%s stands above the table and is not read: %s", where, shown(cells))
        elif column_key(cells[0]).lstrip("\ufeff") == names[0] and list(map(column_key, cells[1:])) == names[1:]:
            if number > header.row:
                log.warning("%s repeats the header and is not read", where)
        elif _TOTAL.match(str(cells[0]) + "\t") and _TOTAL.fullmatch("\t".join(map(str, cells))):
            log.warning("%s is a row of totals and is not read", where)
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


def read_workbook(path: Path, wanted: ColumnSpec) -> Iterator[Record]:
    """Yield the rows of the one sheet that has the wanted header."""
    import openpyxl

    try:
        with ExitStack() as stack:
            with zipfile.ZipFile(path) as archive:
                if sum(part.file_size for part in archive.infolist()) > WORKBOOK_BYTES:
                    raise UserError(f"{path} unpacks to over the limit of {WORKBOOK_BYTES:,} bytes; use CSV")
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
            rows = _unmerged(_sheet_rows(values[title], formulas[title]), values[title], len(header.names))
            yield from _records(str(path), rows, header, wanted)
    except UserError:
        raise
    except Exception as error:  # a damaged workbook fails in zip, zlib, XML or openpyxl, each with its own errors
        raise UserError(f"cannot read {path} as a workbook ({first_line(error)}); save it as xlsx or CSV") from None


def _sheet_rows(values: Any, formulas: Any) -> Iterator[Row]:
    for sheet in values, formulas:
        sheet.reset_dimensions()  # some programs state too few rows, and openpyxl would stop there
    for number, (row, written) in enumerate(zip(values.iter_rows(), formulas.iter_rows(), strict=True), 1):
        cells = [_cell(cell, source) for cell, source in zip(row, written, strict=True)]
        if any(str(cell).strip() for cell in cells):
            yield number, cells


def _unmerged(rows: Iterator[Row], sheet: Any, width: int) -> Iterator[Row]:
    """Give each row the header's width, and the value of any cell that is merged down into it, such as a passage."""
    from openpyxl.utils import range_boundaries

    with sheet._get_source() as source:  # openpyxl lists the ranges only where it holds every cell in memory
        ranges = [
            range_boundaries(cells.decode()) for cells in re.findall(rb'mergeCell ref="(\w+:\w+)"', source.read())
        ]
    last_rows = {(top, left - 1): bottom for left, top, _, bottom in ranges}
    above: dict[int, tuple[int, Any]] = {}
    for number, cells in rows:
        cells = (cells + [""] * width)[:width]
        for column in range(width):
            if (number, column) in last_rows:
                above[column] = last_rows[number, column], cells[column]
            elif column in above and number <= above[column][0]:
                cells[column] = above[column][1]
        yield number, cells


def _cell(cell: Any, source: Any) -> Any:
    """Return a cell's value, as the sheet shows it where that changes the meaning: 007 and 50%."""
    value = cell.value
    if source.data_type == "f" and value is None and cell.data_type == "n":
        return UnreadableCell("is a formula that was never worked out; open and save the workbook, or store it as text")
    if cell.data_type == "e":
        return UnreadableCell(f"is the spreadsheet error {shown(value)}; correct it")
    if cell.data_type == "d":
        return UnreadableCell(f"is stored as the date {value}; format the column as text and type it again")
    if type(value) in (int, float) and cell.number_format.endswith("0%"):
        return f"{value * 100:.15g}%"
    if type(value) is int and re.fullmatch("0+", cell.number_format):
        return str(value).zfill(len(cell.number_format))
    return "" if value is None else value


def write_csv(path: str | Path, rows: Iterable[Mapping[str, object]]) -> None:
    """Write the columns of all rows, in the order first met. None and an absent value are empty cells."""
    cells = [{_safe_cell(name): _safe_cell(value) for name, value in row.items()} for row in rows]
    # Without the byte-order mark, Excel reads UTF-8 in the system's own encoding.
    with Path(path).open("w", encoding="utf-8-sig", newline="") as file:
        if cells:
            writer = csv.DictWriter(file, list(dict.fromkeys(name for row in cells for name in row)))
            writer.writeheader()
            writer.writerows(cells)


def _safe_cell(value: object) -> object:
    if value is None or isinstance(value, Number):
        return value
    text = str(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r")) else text
