"""What the commands share: reading leftover words as settings, and writing a result."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from reflectune.data.files.yaml_file import parse_value
from reflectune.errors import UserError
from reflectune.store.atomic import write_json

log = logging.getLogger(__name__)


def read_overrides(words: Sequence[str], paths: list[str] | None = None, allowed: str = "") -> dict[str, Any]:
    """Read `--key VALUE` and `--key=VALUE`. Other words go into `paths`, where a command takes any."""
    overrides: dict[str, Any] = {}
    remaining = iter(words)
    for word in remaining:
        if paths is not None and not word.startswith("-"):
            paths.append(word)
            continue
        if not word.startswith(f"--{allowed}"):
            raise UserError(f"Unknown argument {word}; see this command's --help.")
        key, equals, value = word[2:].partition("=")
        if not equals and (value := next(remaining, "--")).startswith("--"):
            raise UserError(f"{word} needs a value; a switch takes true or false.")
        overrides[key.replace("-", "_")] = parse_value(value)
    return overrides


def emit(result: object, output: str | None) -> None:
    """Write JSON to a file, or to standard output."""
    if output is None:
        print(json.dumps(result, indent=1))
    elif Path(output).exists() and not Path(output).is_file():  # such as /dev/stdout, which must not be replaced
        Path(output).write_text(json.dumps(result, indent=1) + "\n")
    else:
        write_json(Path(output), result)
        log.info("Wrote %s", output)
