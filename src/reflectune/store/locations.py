"""Remember where a recipe's relative paths led, so that its run folder can be used from any working directory."""

import glob
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

Places = dict[str, list[str]]  # for each relative path: its way from the run folder, and its absolute path
_PATH_KEYS = {"source", "model", "start", "checkpoints"}  # plug-ins are known by their form, under any key


def places_of(recipe: dict[str, Any], run_folder: Path) -> Places:
    """Return where the recipe's question files, local models, adapters and plug-in files are."""
    places: Places = {}

    def note(path: str) -> str:
        if not Path(path).is_absolute() and _exists(path):
            absolute = os.path.realpath(path)
            places[path] = [os.path.relpath(absolute, run_folder.resolve()), absolute]
        return path

    _with_paths(recipe, note)
    return places


def relocated(recipe: dict[str, Any], places: Places, run_folder: Path) -> dict[str, Any]:
    """Return the recipe with an absolute path wherever the relative one now leads elsewhere.

    The way from the run folder is tried first, so a project that was copied as a whole reads its own files.
    """

    def find(path: str) -> str:
        candidates = (os.path.normpath(run_folder.resolve() / place) for place in places.get(path, ()))
        found = next(filter(_exists, candidates), None)
        return path if found in (None, os.path.realpath(path)) else str(found)

    return dict(_with_paths(recipe, find))


def _exists(path: str) -> bool:
    return os.path.lexists(path) or any(glob.iglob(path, recursive=True))  # noqa: PTH207  a pattern may be absolute


def _with_paths(value: Any, change: Callable[[str], str], key: str = "") -> Any:
    if isinstance(value, dict):
        # A server's model is a name on another machine.
        return {name: own if name == "server" else _with_paths(own, change, name) for name, own in value.items()}
    if isinstance(value, list):
        return [_with_paths(item, change, key) for item in value]
    if isinstance(value, str):
        file, _, name = value.rpartition(":")
        if file.endswith(".py"):
            return f"{change(file)}:{name}"
        if key in _PATH_KEYS and value not in ("auto", "base", "sft"):
            return change(value)
    return value
