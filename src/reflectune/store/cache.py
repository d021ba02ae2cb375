"""Files in a run's `cache/`, which spare a rerun slow work. One counts only under its own key and our own code."""

import hashlib
import json
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from reflectune.hashing import digest
from reflectune.store.atomic import replacing

_PACKAGE = Path(__file__).parent.parent


def remembered(path: Path, key: object, make: Callable[[], Any]) -> Any:
    """Return the JSON value that `make` returns. `key` holds all that determines it, beside this package's code."""
    if (value := recall(path, key)) is None:
        keep(path, key, value := make())
    return value


def recall(path: Path, key: object) -> Any:
    """Return what was kept under this key, or None if the file is missing, stale or damaged."""
    with suppress(OSError):
        seal, _, content = path.read_bytes().partition(b"\n")
        if seal == _seal(key, content):
            return json.loads(content)
    return None


def keep(path: Path, key: object, value: Any) -> None:
    """Store a JSON value. A folder that cannot be written is only slower."""
    content = json.dumps(value).encode() + b"\n"
    with suppress(OSError), replacing(path) as file:
        file.writelines([_seal(key, content), b"\n", content])


def contents(paths: Iterable[Path]) -> list[tuple[str, str]]:
    """Return each file's name and SHA-256, for a key."""
    found = []
    for path in paths:
        with path.open("rb") as file:
            found.append((path.name, hashlib.file_digest(file, "sha256").hexdigest()))
    return found


def _seal(key: object, content: bytes) -> bytes:
    return json.dumps({"key": digest(key, _code()), "sha256": hashlib.sha256(content).hexdigest()}).encode()


@cache
def _code() -> str:
    return digest(contents(sorted(_PACKAGE.rglob("*.py"))), sys.version)
