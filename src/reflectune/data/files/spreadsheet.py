"""Writing CSV that a spreadsheet opens as it was meant: text stays text, and numbers stay numbers."""

import csv
from collections.abc import Iterable, Mapping
from numbers import Number
from pathlib import Path


def write_csv(path: str | Path, rows: Iterable[Mapping[str, object]]) -> None:
    """Write the columns of all rows, in the order first met. None and an absent value are empty cells."""
    cells = [{_cell(name): _cell(value) for name, value in row.items()} for row in rows]
    # Without the byte-order mark, Excel reads UTF-8 in the system's own encoding.
    with Path(path).open("w", encoding="utf-8-sig", newline="") as file:
        if cells:
            names = list(dict.fromkeys(name for row in cells for name in row))
            writer = csv.DictWriter(file, names)
            writer.writeheader()
            writer.writerows(cells)


def _cell(value: object) -> object:
    if value is None or isinstance(value, Number):
        return value
    text = str(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r")) else text
