"""Tables of JSON Lines records, each in a folder named by a fingerprint of all that determines its records."""

import json
import shutil
import uuid
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Generic, TypeVar

from pydantic import BaseModel

from reflectune.errors import UserError
from reflectune.hashing import digest
from reflectune.store.atomic import read_json, replacing, write_json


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
        self._index: dict[str, tuple[Path, int]] = {}
        self._indexed: list[tuple[Path, int]] | None = None

    def refresh(self) -> None:
        """Take in what any process has written since the last look."""
        try:
            # Pending files are listed first: a merge between the two looks then hides nothing.
            pending = sorted(self.folder.glob("pending/*.jsonl"))
            files = [(path, path.stat().st_size) for path in [*self.folder.glob(self.path.name), *pending]]
            if files != self._indexed:
                self._index = {}
                for path, _ in files:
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
        try:
            return self._record.model_validate_json(_line_at(*self._index[key]))
        except FileNotFoundError:  # another launch has merged the pending file
            self.refresh()
            return self[key]

    def __iter__(self) -> Iterator[R]:
        self.refresh()
        return (self[key] for key in list(self._index))

    def __len__(self) -> int:
        self.refresh()
        return len(self._index)

    def add(self, records: Iterable[R]) -> None:
        """Store one batch, all of it or none."""
        if records := list(records):
            self._write(self.folder / "pending" / f"{uuid.uuid4().hex}.jsonl", records)

    def write_whole(self, records: Iterable[R]) -> None:
        """Store a table that is made in one go, such as a training set."""
        self._write(self.path, records)
        self.refresh()

    def merge(self) -> None:
        """Append the pending records to `records.jsonl` in the order of their keys. Needs the folder's lock."""
        self.refresh()
        if not (self.folder / "pending").exists():
            return
        with replacing(self.path) as merged:
            if self.path.exists():
                with self.path.open("rb") as earlier:
                    merged.writelines(line.rstrip(b"\n") + b"\n" for line in earlier)  # an editor may drop the last
            for _, (path, offset) in sorted(self._index.items()):
                if path != self.path:
                    merged.write(_line_at(path, offset))
        shutil.rmtree(self.folder / "pending")
        for draft in self.folder.glob(".*.tmp"):
            draft.unlink()

    def require(self, keys: Iterable[str] | None = None) -> None:
        """Stop with cause and cure unless the table has these records or, without keys, has been written whole."""
        self.refresh()
        missing = int(not self.path.exists()) if keys is None else sum(key not in self for key in keys)
        if not missing:
            return
        what = f"{self._stem.parent.name}/{self._stem.name}"
        cure = f"run `reflectune {self._made_by}` with this recipe first"
        if self._index:
            raise UserError(f"{self.folder} lacks {missing} of the recipe's questions; {cure}.")
        others = [read_json(path) for path in self._stem.parent.glob(f"{self._stem.name}-*/settings.json")]
        if changes := min((differences(other, self.settings) for other in others), key=len, default=None):
            raise UserError(
                f"The run's {what} data was made with other settings ({'; '.join(changes[:3])}); "
                f"pass those settings, or {cure}."
            )
        raise UserError(f"{self._stem.parent.parent} has no {what} data yet; {cure}.")

    def _write(self, path: Path, records: Iterable[R]) -> None:
        with replacing(path) as file:
            file.writelines(record.model_dump_json().encode() + b"\n" for record in records)
            if not (self.folder / "settings.json").exists():
                write_json(self.folder / "settings.json", self.settings)

    def _index_file(self, path: Path) -> None:
        offset = 0
        with path.open("rb") as file:
            for number, line in enumerate(file, 1):
                try:
                    self._index.setdefault(json.loads(line)["key"], (path, offset))
                except (ValueError, KeyError, TypeError):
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


def _line_at(path: Path, offset: int) -> bytes:
    with path.open("rb") as file:
        file.seek(offset)
        return file.readline()
