"""Read a file of records, whatever its kind. JSON is streamed, so only a record's size has a limit."""

import json
import logging
import re
from collections import Counter
from collections.abc import Iterator
from decimal import Decimal
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

from reflectune.common import UserError, first_line
from reflectune.data.tables import ColumnSpec, read_delimited, read_workbook, text_lines
from reflectune.data.text import NESTING, RECORD_CHARS, Record, column_key, open_text, shown, too_deep, too_long

log = logging.getLogger(__name__)

_SPACE = re.compile(r"[\s\ufeff]*")  # files that were joined keep their byte-order marks
# SQuAD's training files are one object, larger than a record may be, so their list of articles is streamed.
_VERSION = r'"version"\s*:\s*"[^"]{0,20}"\s*'
_SQUAD_OPENING = re.compile(rf'\{{\s*(?:{_VERSION},\s*)?"data"\s*:\s*(?=\[\s*\{{\s*"(?:title|paragraphs)")')
_SQUAD_CLOSING = re.compile(rf"(?:,\s*{_VERSION})?\}}")
_OPEN, _COMMA, _CLOSE = re.compile(r"\["), re.compile(","), re.compile("]")


def read_records(path: Path, wanted: ColumnSpec) -> Iterator[Record]:
    """Yield a file's rows in order. Its name says what kind of file it is."""
    if path.suffix.lower() not in READERS:
        raise UserError(f"cannot tell what kind of file {path} is; save it as one of {', '.join(READERS)}")
    return READERS[path.suffix.lower()](path, wanted)


def keyed(where: str, row: Any) -> Record:
    """Check that a row is an object, and put its keys as `column_key` gives them."""
    if not isinstance(row, dict):
        raise UserError(f"{where}: expected an object with named fields, not {shown(row)}")
    values = {column_key(name): value for name, value in row.items()}
    if len(values) < len(row):
        raise UserError(f"{where}: two of {shown(list(row))} differ only in case or spaces; keep one")
    return Record(where, values)


def read_objects(path: Path, wanted: ColumnSpec) -> Iterator[Record]:
    """Yield the rows of a JSON or JSON Lines file."""
    records = read_json(path)
    head = list(islice(records, 2))
    if len(head) == 1 and isinstance(head[0].values, dict):
        rows = _rows_inside(keyed(head[0].where, head[0].values).values, wanted)
        if rows is not None:
            head = [Record(f"{path}, record {number}", row) for number, row in enumerate(rows, 1)]
    for where, row, _ in chain(head, records):
        yield keyed(where, {wanted.line: row} if isinstance(row, str) and wanted.line else row)


def _rows_inside(whole: dict[str, Any], wanted: ColumnSpec) -> list[Any] | None:
    """Find the rows of a file that is one object: its one list of objects, or its columns of one length."""
    numbers = next(iter(whole.values()), None)  # pandas writes each column as an object keyed by row number
    columns = [column.keys() if isinstance(column, dict) else None for column in whole.values()]
    if isinstance(numbers, dict) and all(map(str.isdigit, numbers)) and all(own == numbers.keys() for own in columns):
        return [{name: column[number] for name, column in whole.items()} for number in numbers]
    lists = [value for value in whole.values() if isinstance(value, list)]
    tables = [rows for rows in lists if rows and isinstance(rows[0], dict)]
    for rows in tables:  # a chat's turns belong to one row, and so do the questions on one passage
        names = set(map(column_key, rows[0]))
        if {"role", "content"} <= names or {"from", "value"} <= names or ("context" in whole and "qas" in whole):
            return None
    main = [value for name, value in whole.items() if name in wanted.main]
    if len(tables) == 1 and (not main or main[0] is tables[0]):
        return tables[0]
    if main and len(lists) == len(whole) and len({len(column) for column in lists}) == 1:
        return [dict(zip(whole, row, strict=True)) for row in zip(*lists, strict=True)]
    return None


def read_json(path: Path) -> Iterator[Record]:
    """Yield the items of a top-level list, or else each top-level value."""
    with open_text(path) as file:
        stream = _Stream(path, file)
        while stream.peek():
            wrapped = not stream.ended and stream.take(_SQUAD_OPENING)
            if not stream.take(_OPEN):
                yield stream.record()
                continue
            while not stream.take(_CLOSE):
                yield stream.record()
                if not stream.take(_COMMA) and stream.peek() != "]":
                    raise UserError(f"{stream.where}: not valid JSON; a comma or the closing ] is missing")
            if wrapped and not stream.take(_SQUAD_CLOSING):
                raise UserError(f"{stream.where}: not valid JSON; the closing }} is missing")


class _Stream:
    """A window on the file that always holds one record of the greatest length allowed."""

    def __init__(self, path: Path, file: TextIO) -> None:
        self.path, self.file = str(path), file
        self.text, self.at, self.line, self.ended = "", 0, 1, False
        # Decimal keeps 1.10 as it was written; pandas writes NaN for an empty cell.
        self.decoder = json.JSONDecoder(
            object_pairs_hook=self._object,
            parse_float=Decimal,
            parse_constant=lambda name: None if name == "NaN" else float(name),
        )

    @property
    def where(self) -> str:
        return f"{self.path}, line {self.line}"

    def peek(self) -> str:
        """Pass white space and return the next character, or nothing at the end."""
        while True:
            self._advance(_SPACE.match(self.text, self.at).end())  # type: ignore[union-attr]
            if self.ended or len(self.text) - self.at > RECORD_CHARS:
                return self.text[self.at : self.at + 1]
            more = self.file.read(RECORD_CHARS // 4)
            self.text, self.at, self.ended = self.text[self.at :] + more, 0, not more

    def take(self, pattern: re.Pattern[str]) -> bool:
        if match := self.peek() and pattern.match(self.text, self.at):
            self._advance(match.end())
        return bool(match)

    def record(self) -> Record:
        """Decode the value that `peek` has reached."""
        where, start = self.where, self.at
        try:
            value, end = self.decoder.raw_decode(self.text, start)
        except json.JSONDecodeError as error:
            if not self.ended and (error.msg.startswith("Unterminated") or error.pos > len(self.text) - 16):
                raise too_long(where) from None  # the window ended, not the record
            self._advance(error.pos)
            cause = error.msg.removesuffix(" at").removesuffix(" starting")
            raise UserError(f"{self.where}: not valid JSON ({cause}); correct it there or just before") from None
        except RecursionError:
            raise too_deep(where) from None
        except (ValueError, ArithmeticError):
            raise UserError(f"{where}: a number is too large to read; put it in quotes") from None
        if end - start > RECORD_CHARS:
            raise too_long(where)
        if self.text.count("[", start, end) + self.text.count("{", start, end) > NESTING and _depth(value) > NESTING:
            raise too_deep(where)
        self._advance(end)
        return Record(where, value)

    def _object(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(values := dict(pairs)) < len(pairs):
            key = Counter(key for key, _ in pairs).most_common(1)[0][0]
            raise UserError(f"{self.where}: the key {shown(key)} is given twice; keep one")
        return values

    def _advance(self, to: int) -> None:
        self.line += self.text.count("\n", self.at, to)
        self.at = to


def _depth(value: Any) -> int:
    depth, level = 0, [value]
    while level := [item for item in level if isinstance(item, dict | list)]:
        depth += 1
        level = [inner for item in level for inner in (item.values() if isinstance(item, dict) else item)]
    return depth


def has_blocks(path: Path) -> bool:
    """Tell whether a file has OpenTriviaQA's blocks of `#Q` and `^` lines. The dataset's own files have no suffix."""
    if path.suffix.lower() not in (".txt", ""):
        return False
    with open_text(path) as file:
        start = file.read(10_000)
    return all(re.search(rf"(?m)^[ \t]*{mark}\s", start) for mark in ("#Q", r"\^"))


def read_blocks(path: Path) -> Iterator[Record]:
    """Yield a row of `question`, `choices` and `answer` for each block."""
    where, block, size = "", list[str](), 0
    for number, line in enumerate((line.strip("\ufeff").strip() for line in chain(text_lines(path), ["#Q"])), 1):
        if line.split(maxsplit=1)[:1] == ["#Q"]:
            if block:
                yield _block_row(where, block)
            where, block, size = f"{path}, line {number}", [line[2:].strip()], 0
        elif line and block:
            block.append(line)
            if (size := size + len(line)) > RECORD_CHARS:
                raise too_long(where)
        elif line:
            log.warning("%s, line %d stands above the first question and is not read: %s", path, number, shown(line))


def _block_row(where: str, block: list[str]) -> Record:
    split = next((index for index, line in enumerate(block) if index and line.startswith("^")), None)
    if split is None:
        raise UserError(f"{where}: the question has no line that starts with ^; add one with the right answer")
    answer, choices = block[split][1:].strip(), dict[str, str]()
    for line in block[split + 1 :]:
        letter = chr(ord("A") + len(choices))
        if not (choice := re.fullmatch(rf"{re.escape(letter)}[.)]?\s+(.+)", line)):
            raise UserError(f"{where}: {shown(line)} stands where choice {letter} or the next #Q should; correct it")
        choices[letter] = choice[1]
    # The answer is a choice's text, even where it looks like a letter.
    alike = [letter for letter, text in choices.items() if text.casefold().split() == answer.casefold().split()]
    right = [letter for letter in alike if choices[letter] == answer] or alike
    if choices and not right:
        raise UserError(f"{where}: the answer {shown(answer)} is the text of no choice; correct one of them")
    return Record(where, {"question": "\n".join(block[:split]), "choices": choices, "answer": right or answer})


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
                yield keyed(f"{path}, row {number}", row)
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise UserError(f"cannot read {path} ({first_line(error)}); check the path, or save it again") from None


READERS = {
    **dict.fromkeys([".csv", ".tsv", ".txt"], read_delimited),
    **dict.fromkeys([".json", ".jsonl", ".ndjson"], read_objects),
    **dict.fromkeys([".parquet", ".arrow", ".feather"], _read_columnar),
    ".xlsx": read_workbook,
}
