"""Tables in xlsx workbooks, read as the sheet shows them."""

import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, closing
from itertools import islice
from pathlib import Path
from typing import Any

from reflectune.data.files import limits
from reflectune.data.files.tables import HEAD_ROWS, ColumnSpec, Row, find_header, no_header, table_records
from reflectune.data.files.text import Record, UnreadableCell, shown
from reflectune.errors import UserError, first_line


def read_workbook(path: Path, wanted: ColumnSpec) -> Iterator[Record]:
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
            found = {title: header for title, head in heads.items() if (header := find_header(head, wanted))}
            if not found:
                raise no_header(path, next((head[0][1] for head in heads.values() if head), []), wanted)
            if len(found) > 1:
                raise UserError(f"{path}: the sheets {shown(list(found))} each hold such a table; save each alone")
            [(title, header)] = found.items()
            width = len(header.names)
            rows = _filled(_sheet_rows(values[title], formulas[title]), _merged(values[title]), width)
            yield from table_records(str(path), rows, header, wanted)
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


def _merged(sheet: Any) -> dict[tuple[int, int], int]:
    """Map the row and column at the top of each merged range to its last row."""
    from openpyxl.utils import range_boundaries

    with sheet._get_source() as source:  # openpyxl lists the ranges only where it holds every cell in memory
        ranges = re.findall(rb'mergeCell ref="(\w+:\w+)"', source.read())
    corners = (range_boundaries(cells.decode()) for cells in ranges)
    return {(top, left - 1): bottom for left, top, _, bottom in corners}


def _filled(rows: Iterator[Row], merged: dict[tuple[int, int], int], width: int) -> Iterator[Row]:
    """Give each row the header's width, and the value of any cell that is merged down into it, such as a passage."""
    above: dict[int, tuple[int, Any]] = {}
    for number, cells in rows:
        cells = (cells + [""] * width)[:width]
        for column in range(width):
            if (number, column) in merged:
                above[column] = merged[number, column], cells[column]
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
        return UnreadableCell(
            f"is stored as the date {value}, not as typed; format the column as text and type it again"
        )
    if type(value) in (int, float) and cell.number_format.endswith("0%"):
        return f"{value * 100:.15g}%"
    if type(value) is int and re.fullmatch("0+", cell.number_format):
        return str(value).zfill(len(cell.number_format))
    return "" if value is None else value
