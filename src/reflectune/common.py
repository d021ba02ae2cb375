"""What every layer uses: a user's error, stable digests and seeds, and registries of plug-ins."""

import hashlib
import importlib
import json
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

Plugins = Mapping[str, Mapping[str, Any]]  # by a plug-in's name, the arguments that build it


class UserError(Exception):
    """Something that the user can put right. Its message is one line that names the cause and the cure."""


def first_line(error: BaseException) -> str:
    """Return the opening line of a library's error, for quoting in a `UserError`."""
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__


def digest(*parts: object) -> str:
    """Return 16 hexadecimal digits that identify JSON-like values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def seed_of(*parts: object) -> int:
    """Return a 63-bit seed that depends on nothing but `parts`."""
    return int(digest(*parts), 16) >> 1


def options_of(name: str, plugins: Plugins) -> dict[str, Any]:
    """Return the options of `share`, or of `mine.py:Smoothed`."""
    return dict(plugins.get(name.rpartition(":")[2], {}))


class Registry:
    """The plug-ins of one kind. A built-in is imported only when it is used, so a wrong name fails without torch."""

    def __init__(self, kind: str, signature: str, **built_in: str) -> None:
        """`signature` is that of the simplest plug-in, for error messages. Each built-in is `name="module:Name"`."""
        self.kind, self._signature, self._built_in = kind, signature, built_in
        self.names = list(built_in)

    def __contains__(self, name: str) -> bool:
        return name in self._built_in

    def check(self, name: str) -> str:
        """Return a name that has the form of a built-in or a plug-in. Imports nothing."""
        if name not in self and not all(name.rpartition(":")):
            raise UserError(f"Unknown {self.kind} {name!r}; use {', '.join(self.names)}, module:Name or file.py:Name.")
        return name

    def load(self, name: str) -> Any:
        """Return the function or class. Never call this with a name that came from an adapter's files."""
        return self._resolve(name)[1]

    def build(self, name: str, plugins: Plugins) -> Any:
        """Return a function as it is, and a class built with its entry of the recipe's `plugins`."""
        plugin = self.load(name)
        with self.calling(name):
            return plugin(**options_of(name, plugins)) if isinstance(plugin, type) else plugin

    def identity(self, name: str) -> str:
        """Identify a built-in by its name, and a user's plug-in by its source's content, wherever that lies."""
        if name in self:
            return name
        module, plugin = self._resolve(name)
        files = {module.__file__, getattr(sys.modules.get(plugin.__module__), "__file__", None)}
        sources = sorted(Path(file).read_bytes().hex() for file in files if file)
        return f"{name.rpartition(':')[2]}:{digest(sources)}"

    @contextmanager
    def calling(self, name: str, about: str = "") -> Iterator[None]:
        """Turn a failure inside a user's plug-in into one line. `about` is the question that it was given."""
        try:
            yield
        except Exception as error:
            if name in self or isinstance(error, UserError):
                raise
            where, cause = f" on {about[:60]!r}" if about else "", f"{type(error).__name__}: {first_line(error)}"
            raise UserError(f"The {self.kind} {name} failed{where} ({cause}); fix it.") from error

    def _resolve(self, name: str) -> tuple[ModuleType, Any]:
        source, _, attribute = self._built_in.get(self.check(name), name).rpartition(":")
        try:
            in_file = source.endswith(".py")
            module = _run_file(source, Path(source).read_bytes()) if in_file else importlib.import_module(source)
        except Exception as error:
            if name in self:
                raise
            fix = "name an installed module:Name, or a file.py:Name that runs"
            raise UserError(f"Cannot load the {self.kind} {name} ({first_line(error)}); {fix}.") from error
        if not callable(plugin := getattr(module, attribute, None)):
            raise UserError(f"{source} has no function {attribute!r}; define {attribute}{self._signature}.")
        return module, plugin


@cache
def _run_file(path: str, source: bytes) -> ModuleType:
    """Run a file once for each content, so that the code that runs is the code that `identity` names."""
    module = ModuleType(f"reflectune_plugin_{digest(path)}")
    module.__file__ = str(Path(path).resolve())
    sys.modules[module.__name__] = module  # dataclasses look their module up
    exec(compile(source, path, "exec"), module.__dict__)
    return module
