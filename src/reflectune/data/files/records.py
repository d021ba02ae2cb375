"""Any file of records as one stream of rows, whose column names are without case and spaces round them."""

from collections.abc import Callable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from reflectune.data.files.json_file import read_json
from reflectune.data.files.tables import ColumnSpec, read_delimited
from reflectune.data.files.text import Record, column_key, shown
from reflectune.data.files.workbook import read_workbook
from reflectune.errors import UserError, first_line


def read_records(path: Path, wanted: ColumnSpec) -> Iterator[Record]:
    """Yield a file's rows in order. Its name says what kind of file it is."""
    reader = READERS.get(path.suffix.lower())
    if reader is None:
        raise UserError(f"cannot tell what kind of file {path} is; save it as one of {', '.join(READERS)}")
    return reader(path, wanted)


def keyed(record: Record) -> Record:
    """Check that a record is an object, and put its keys as `column_key` gives them."""
    if not isinstance(record.values, dict):
        raise UserError(f"{record.where}: expected an object with named fields, not {shown(record.values)}")
    values = {column_key(name): value for name, value in record.values.items()}
    if len(values) < len(record.values):
        raise UserError(f"{record.where}: two of {shown(list(record.values))} differ only in case or spaces; keep one")
    return Record(record.where, values)


def read_objects(path: Path, wanted: ColumnSpec) -> Iterator[Record]:
    """Yield the objects of a JSON or JSON Lines file."""
    records = read_json(path)
    head = list(islice(records, 2))
    if len(head) == 1 and isinstance(head[0].values, dict):
        rows = _rows_inside(keyed(head[0]).values, wanted)
        if rows is not None:
            head = [Record(f"{path}, record {number}", row) for number, row in enumerate(rows, 1)]
    for record in chain(head, records):
        if isinstance(record.values, str) and wanted.line:
            record = Record(record.where, {wanted.line: record.values})
        yield keyed(record)


def _rows_inside(whole: dict[str, Any], wanted: ColumnSpec) -> list[Any] | None:
    """Find the rows of a file that is one object: its one list of objects, or its columns of one length."""
    numbers = next(iter(whole.values()), None)  # pandas writes each column as an object keyed by row number
    if isinstance(numbers, dict) and all(map(str.isdigit, numbers)):
        same = all(isinstance(column, dict) and column.keys() == numbers.keys() for column in whole.values())
        return [{name: column[number] for name, column in whole.items()} for number in numbers] if same else None
    lists = [value for value in whole.values() if isinstance(value, list)]
    tables = [rows for rows in lists if rows and isinstance(rows[0], dict)]
    # A chat's turns belong to one row, and so do the questions on one passage.
    if any(_is_turn(rows[0]) or ("context" in whole and rows is whole.get("qas")) for rows in tables):
        return None
    main = [value for name, value in whole.items() if name in wanted.main]
    if len(tables) == 1 and (not main or main[0] is tables[0]):
        return tables[0]
    if main and len(lists) == len(whole) and len({len(column) for column in lists}) == 1:
        return [dict(zip(whole, row, strict=True)) for row in zip(*lists, strict=True)]
    return None


def _is_turn(row: dict[Any, Any]) -> bool:
    names = set(map(column_key, row))
    return {"role", "content"} <= names or {"from", "value"} <= names


def _read_columnar(path: Path, wanted: ColumnSpec) -> Iterator[Record]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with pa.OSFile(str(path)) as file:
            if path.suffix.lower() == ".parquet":
                batches = pq.ParquetFile(file).iter_batches(batch_size=256)
            elif file.read_at(6, 0) == b"ARROW1":
                table = pa.ipc.open_file(file)
                batches = map(table.get_batch, range(table.num_record_batches))
            else:  # `datasets` saves the stream format under the same suffix
                file.seek(0)
                batches = pa.ipc.open_stream(file)
            for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
                yield keyed(Record(f"{path}, row {number}", row))
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise UserError(f"cannot read {path} ({first_line(error)}); check the path, or save it again") from None


READERS: dict[str, Callable[[Path, ColumnSpec], Iterator[Record]]] = {
    **dict.fromkeys([".csv", ".tsv", ".txt"], read_delimited),
    **dict.fromkeys([".json", ".jsonl", ".ndjson"], read_objects),
    **dict.fromkeys([".parquet", ".arrow", ".feather"], _read_columnar),
    ".xlsx": read_workbook,
}
