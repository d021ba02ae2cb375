"""Writes that leave the old file or the whole new one, and locks that name the other writer."""

import filecmp
import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from filelock import FileLock, Timeout

from reflectune.common import UserError


@contextmanager
def replacing(path: Path, *, if_changed: bool = False) -> Iterator[BinaryIO]:
    """Open a hidden file that takes the place of `path` once it is whole and on the disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        with draft.open("wb") as file:
            yield file
            file.flush()
            if if_changed and path.exists() and filecmp.cmp(draft, path, shallow=False):
                return
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode())


def write_json(path: Path, value: object) -> None:
    write_text(path, json.dumps(value, indent=1, ensure_ascii=False, allow_nan=False) + "\n")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is damaged ({error}); restore it, or move its folder away to redo it.") from None


@contextmanager
def sole_writer(folder: Path, *, wait: bool = False) -> Iterator[None]:
    """Hold a folder's lock. The system frees it when its holder dies, so there is never a stale one to remove."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(folder / ".lock", blocking=wait).acquire()
    except Timeout:
        cure = "wait for it to end, then run this command again"
        raise UserError(f"Another process is writing {folder}; {cure}.") from None
    with held:
        yield
