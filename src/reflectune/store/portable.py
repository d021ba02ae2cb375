"""What lets an adapter travel: names and settings without local paths or secrets, and its files read with care."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath
from typing import Any

from pydantic import TypeAdapter, ValidationError

from reflectune.confidence.calibrator import Calibrator
from reflectune.errors import UserError
from reflectune.store.checkpoints import CALIBRATION_FILE
from reflectune.store.migrate import upgraded_calibration

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_FILE = re.compile(r"\.(csv|tsv|txt|jsonl?|ndjson|parquet|arrow|feather|xlsx|ya?ml|py|jinja)$", re.IGNORECASE)
_PRIVATE_KEY = re.compile(r"server|copies|checkpoints|.*_dir|.*(hub|auth|access)_token|token|.*(api_key|secret).*")
_PATH_KEY = re.compile(r"model|source|grader|start|deepspeed|resume_from_checkpoint|.*_(path|file|config)")
_PROMPT_KEYS = ("instruction", "examples", "wording")  # which may well start with a slash, as /no_think does
_ROOTED = re.compile(r"/|~/|\.\.?[/\\]|[A-Za-z]:[/\\]")


def is_commit(revision: str) -> bool:
    """Tell a Hub commit from the digest that stands for a local model's files."""
    return re.fullmatch(r"[0-9a-f]{40}", revision) is not None


def is_hub_id(name: str) -> bool:
    """Tell whether a name has the form `owner/name`."""
    return _HUB_ID.fullmatch(name) is not None


def public_name(name: str) -> str:
    """Return a Hub id as it is, and only the last part of a path."""
    if is_hub_id(name) and not _FILE.search(name) and not Path(name).exists():
        return name
    return PureWindowsPath(name).name or "local"  # which takes both kinds of slash


def scrubbed(value: Any, key: str = "") -> Any:
    """Return JSON-like settings without servers, secrets and folders, and with each path cut to its last part."""
    if key in _PROMPT_KEYS:
        return value
    if isinstance(value, dict):
        return {name: scrubbed(one, name) for name, one in value.items() if not _PRIVATE_KEY.fullmatch(name)}
    if isinstance(value, list):
        return [scrubbed(one, key) for one in value]
    if isinstance(value, str) and (_PATH_KEY.fullmatch(key) or _ROOTED.match(value)):
        return public_name(value)
    return value


@contextmanager
def readable(path: Path) -> Iterator[None]:
    """Turn the failure to read a JSON file of the wrong shape into one line."""
    try:
        yield
    except (ValidationError, AttributeError, TypeError):
        raise UserError(f"{path} does not hold what it should; copy or export the adapter again.") from None


def read_calibration(path: str | Path) -> Calibrator:
    """Read a calibration file. This imports nothing that it names."""
    try:
        values = TypeAdapter(dict[str, Any]).validate_json(Path(path).expanduser().read_bytes())
        return Calibrator.model_validate(upgraded_calibration(values))
    except OSError as error:
        raise UserError(f"Cannot read the calibration {path} ({error.strerror}); check the path.") from None
    except ValidationError as error:
        fault = error.errors()[0]
        cause = f"{'.'.join(map(str, fault['loc']))} {fault['msg']}".strip()
        raise UserError(
            f"{path} is no calibration file ({cause:.100}); make one with `reflectune calibrate`."
        ) from None


def calibration_in(folder: Path) -> Calibrator | None:
    """Return an adapter's own calibration, which it has only after a sweep."""
    return read_calibration(folder / CALIBRATION_FILE) if (folder / CALIBRATION_FILE).is_file() else None
