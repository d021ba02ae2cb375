"""Tables of JSON Lines records, each in a folder named by a fingerprint of all that determines its records.

The processes of a launch share the work of filling them. They meet in the launcher's key-value store and not in a
process group. So waiting for a slow process has no time-out, and neither accelerate nor DeepSpeed is started for a
stage that only runs inference.
"""

import functools
import hashlib
import itertools
import json
import os
import shutil
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, Generic, TypeVar

from pydantic import BaseModel, ValidationError

from reflectune.common import UserError, digest
from reflectune.console import progress
from reflectune.store.files import read_json, replacing, sole_writer, write_json

T = TypeVar("T")
_meetings = itertools.count()


class Record(BaseModel):
    """One line of a table."""

    key: str


R = TypeVar("R", bound=Record)
_UNSET = "unset"  # an option that is left out takes a default, which need not be null


class Table(Generic[R]):
    """Records by key. Only their offsets are held in memory.

    Each batch lands as one whole file under `pending/`, so a kill tears no line; `merge` moves them into
    `records.jsonl`. Other settings give another folder, so nothing is ever overwritten or wrongly served.
    """

    def __init__(self, stem: Path, record: type[R], settings: Mapping[str, Any], made_by: str) -> None:
        self.settings = json.loads(json.dumps(settings))
        self.folder = stem.with_name(f"{stem.name}-{digest(self.settings)}")
        self.path = self.folder / "records.jsonl"
        self._stem = stem
        self._record = record
        self._made_by = made_by
        self._digest_path = self.folder / "digest.json"
        self._index: dict[str, tuple[str, int, int]] = {}  # a line's file, offset and length
        self._indexed: list[tuple[Path, int, int, int]] | None = None

    def refresh(self) -> None:
        """Take in what any process has written since the last look."""
        try:
            # Pending files are listed first: a merge between the two looks then hides nothing.
            pending = sorted(self.folder.glob("pending/*.jsonl"))
            found = [(path, path.stat()) for path in [*self.folder.glob(self.path.name), *pending]]
            files = [(path, stat.st_ino, stat.st_size, stat.st_mtime_ns) for path, stat in found]
            if files != self._indexed:
                self._index, self._indexed = {}, None
                for path, _ in found:
                    self._index_file(path)
                self._indexed = files
        except FileNotFoundError:
            self.refresh()

    def __contains__(self, key: str) -> bool:
        if self._indexed is None:
            self.refresh()
        return key in self._index

    def __getitem__(self, key: str) -> R:
        if key not in self:
            raise KeyError(key)
        file, offset, length = self._index[key]
        fault = "it changed while it was read"
        try:
            record = self._record.model_validate_json(_read(file, offset, length))
            if record.key == key:
                return record
        except FileNotFoundError:
            pass
        except ValidationError as error:
            first = error.errors()[0]
            fault = ": ".join([*map(str, first["loc"][:1]), first["msg"].lower()])
        before = self._indexed
        self.refresh()
        if self._indexed != before:  # another launch has merged or rewritten the file
            return self[key]
        number = _read(file, 0, offset).count(b"\n") + 1
        raise UserError(f"Line {number} of {file} is damaged ({fault}); delete it to have it made again.")

    def __iter__(self) -> Iterator[R]:
        self.refresh()
        return (self[key] for key in list(self._index))

    def __len__(self) -> int:
        self.refresh()
        return len(self._index)

    def add(self, records: Iterable[R]) -> None:
        """Store one batch, all of it or none."""
        if records := list(records):
            with replacing(self.folder / "pending" / f"{uuid.uuid4().hex}.jsonl") as file:
                file.writelines(map(_line, records))
                self._write_settings()

    def write_whole(self, records: Iterable[R]) -> None:
        """Store a table that is made in one go, such as a training set, with the digest that `require` checks.

        A file that has this content already is left alone.
        """
        content = hashlib.sha256()
        with sole_writer(self.folder, wait=True), replacing(self.path, if_changed=True) as file:
            for line in map(_line, records):
                content.update(line)
                file.write(line)
            self._write_settings()
            with replacing(self._digest_path, if_changed=True) as beside:  # first, so no table is without one
                beside.write(json.dumps({"sha256": content.hexdigest()}).encode() + b"\n")
        self._indexed = None

    def upsert(self, records: Iterable[R]) -> None:
        """Write derived records as an output: they replace those of the same keys, and damaged lines are dropped.

        Other variants may do so at the same time. A file that has this content already is left alone.
        """
        new = {record.key: _line(record) for record in records}
        if not new:
            return
        with sole_writer(self.folder, wait=True):
            lines: dict[str, bytes] = {}
            for line in self.path.read_bytes().splitlines() if self.path.exists() else ():
                with suppress(ValidationError):
                    lines[Record.model_validate_json(line).key] = line + b"\n"
            self._write_settings()
            with replacing(self.path, if_changed=True) as file:
                file.writelines(line for _, line in sorted((lines | new).items()))
            shutil.rmtree(self.folder / "pending", ignore_errors=True)
        self._indexed = None

    def content_digest(self) -> str:
        """Return the SHA-256 of `records.jsonl`, whatever blank lines and line ends an editor has left in it."""
        content = hashlib.sha256()
        with self.path.open("rb") as file:
            for line in _lines(file):
                content.update(line)
        return content.hexdigest()

    def merge(self) -> None:
        """Append the pending records to `records.jsonl` in the order of their keys. Needs the folder's lock."""
        self.refresh()
        if not (self.folder / "pending").exists():
            return
        with replacing(self.path) as merged:
            if self.path.exists():
                with self.path.open("rb") as earlier:
                    merged.writelines(_lines(earlier))
            for _, place in sorted(self._index.items()):
                if place[0] != str(self.path):
                    merged.write(_read(*place))
        shutil.rmtree(self.folder / "pending")
        for draft in self.folder.glob(".*.tmp"):
            draft.unlink()

    def require(self, keys: Iterable[str] | None = None) -> None:
        """Stop with cause and fix unless the table has these records or, without keys, is as it was written whole."""
        what = f"{self._stem.parent.name}/{self._stem.name}"
        fix = f"run `reflectune {self._made_by}` with this recipe first"
        checkable = keys is None and self.path.exists() and self._digest_path.exists()
        if checkable and read_json(self._digest_path) != {"sha256": self.content_digest()}:
            raise UserError(f"{self.path} was cut or edited after it was written; {fix}.")
        self.refresh()
        missing = int(not self.path.exists()) if keys is None else sum(key not in self for key in keys)
        if not missing:
            return
        if self._index:
            raise UserError(f"{self.folder} lacks {missing} of the recipe's questions; {fix}.")
        others = [read_json(path) for path in self._stem.parent.glob(f"{self._stem.name}-*/settings.json")]
        if changes := min((differences(other, self.settings) for other in others), key=len, default=None):
            raise UserError(
                f"The run's {what} data was made with other settings ({'; '.join(changes[:3])}); "
                f"pass those settings, or {fix}."
            )
        raise UserError(f"{self._stem.parent.parent} has no {what} data yet; {fix}.")

    def _write_settings(self) -> None:
        if not (self.folder / "settings.json").exists():
            write_json(self.folder / "settings.json", self.settings)

    def _index_file(self, path: Path) -> None:
        name, offset = str(path), 0
        with path.open("rb") as file:
            for number, line in enumerate(file, 1):
                try:
                    if not line.isspace():
                        self._index.setdefault(Record.model_validate_json(line).key, (name, offset, len(line)))
                except ValidationError:
                    raise UserError(f"Line {number} of {path} is damaged; delete it to have it made again.") from None
                offset += len(line)


def differences(stored: Any, wanted: Any, key: str = "") -> list[str]:
    """Name the settings in which two nested mappings differ."""
    if isinstance(stored, dict) and isinstance(wanted, dict):
        names = dict.fromkeys([*stored, *wanted])
        sides = ((stored.get(name, _UNSET), wanted.get(name, _UNSET), f"{key}.{name}") for name in names)
        return [text for side in sides for text in differences(*side)]
    short = ".".join(key.strip(".").split(".")[-2:])
    return [] if stored == wanted else [f"{short} was {stored!r:.60}, is now {wanted!r:.60}"]


def _line(record: Record) -> bytes:
    return record.model_dump_json().encode() + b"\n"


def _lines(file: Iterable[bytes]) -> Iterator[bytes]:
    return (line.rstrip() + b"\n" for line in file if not line.isspace())


def _read(path: str, offset: int, length: int) -> bytes:
    descriptor = os.open(path, os.O_RDONLY)  # a buffered file would cost more than parsing the record
    try:
        return os.pread(descriptor, length, offset)
    finally:
        os.close(descriptor)


def rank() -> int:
    return int(os.environ.get("RANK", 0))


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def is_main() -> bool:
    """Tell whether this is the process that writes shared files and reports."""
    return rank() == 0


def from_all(value: T) -> list[T]:
    """Wait for every process, and return each one's JSON value in the order of their ranks."""
    if world_size() == 1:
        return [value]
    key = f"reflectune/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_meetings)}"
    _store().set(f"{key}/{rank()}", json.dumps(value))
    _store().add(key, 1)
    _wait_for(key)
    values = _store().multi_get([f"{key}/{other}" for other in range(world_size())])
    _store().add(f"{key}/left", 1)
    if is_main():  # it may host the store, so it leaves last
        _wait_for(f"{key}/left")
    return [json.loads(one) for one in values]


def barrier() -> None:
    from_all(None)


@contextmanager
def main_first() -> Iterator[bool]:
    """Yield whether this is the main process, and hold the others until it has finished the block."""
    barrier()
    yield is_main()
    barrier()


def run_sharded(
    label: str,
    tables: Sequence[Table[Any]],
    unfinished: Callable[[], Sequence[T]],
    work: Callable[[Sequence[T]], None],
    batch_size: int,
) -> None:
    """Call `work` exactly once on each unfinished item, in batches dealt out to the processes.

    `work` adds its records to `tables`. Batches do not depend on the number of processes.
    """

    def look() -> Sequence[T]:
        for table in tables:
            table.refresh()
        return unfinished()

    with ExitStack() as locks:
        writing = is_main() and (len(look()) > 0 or any((table.folder / "pending").exists() for table in tables))
        if writing:
            for table in tables:
                locks.enter_context(sole_writer(table.folder))
        barrier()
        items = look()
        barrier()  # nobody writes until all have seen the same unfinished items
        batches = [items[start : start + batch_size] for start in range(0, len(items), batch_size)]
        for batch in progress(label, batches[rank() :: world_size()], shown=is_main()):
            work(batch)
        with main_first():
            if writing:
                for table in tables:
                    table.merge()
    for table in tables:
        table.refresh()


@functools.cache
def _store() -> Any:
    from torch.distributed import rendezvous

    store, _, _ = next(rendezvous("env://", timeout=timedelta(hours=1)))
    return store


def _wait_for(key: str) -> None:
    while _store().add(key, 0) < world_size():  # polling, unlike the store's own wait, lets Ctrl-C through
        time.sleep(0.01)
