"""Checkpoints to resume from. One counts only once every process has written its part and it has been marked whole."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from reflectune.errors import UserError, first_line
from reflectune.store.atomic import read_json, write_json
from reflectune.train.job import zero_stage
from reflectune.train.snapshots import flush

_MARK = "whole.json"
_KEPT = 2


def last_checkpoint(folder: Path, config: Any) -> Path | None:
    """Return the newest whole checkpoint, if this launch can carry on from it."""
    if not (whole := _whole(folder)):
        return None
    then, now = read_json(whole[-1] / _MARK)["launch"], _launch(config)
    if then != now:  # the global batch, and so the meaning of a step, would change; so would the optimizer's shards
        raise UserError(
            f"The training in {folder.parent} began on {then} and cannot carry on with {now}; "
            "launch it as before, or delete that folder to start again."
        )
    return whole[-1]


def mark_whole(checkpoint: Path, config: Any) -> None:
    """Make a checkpoint the one to resume from, and remove all but the last two."""
    flush(checkpoint)
    write_json(checkpoint / _MARK, {"launch": _launch(config)})
    for old in _whole(checkpoint.parent)[:-_KEPT]:
        (old / _MARK).unlink()
        shutil.rmtree(old)


def clear_leftovers(folder: Path) -> None:
    """Remove everything but whole checkpoints."""
    folder.mkdir(parents=True, exist_ok=True)
    for path in folder.iterdir():
        if path.is_dir() and not (path / _MARK).exists():
            shutil.rmtree(path)


@contextmanager
def writing(folder: Path) -> Iterator[None]:
    """Turn a failed write into one line: torch and safetensors report a full disk without an `OSError`."""
    try:
        yield
    except (RuntimeError, SafetensorError) as error:
        if isinstance(error, RuntimeError) and "inline_container" not in str(error):  # torch.save's archive writer
            raise
        raise UserError(
            f"Cannot write {folder}, most likely because the disk is full ({first_line(error)}); "
            "free some space and run the same command again to carry on."
        ) from error


def _whole(folder: Path) -> list[Path]:
    marked = (mark.parent for mark in folder.glob(f"checkpoint-*/{_MARK}"))
    return sorted(marked, key=lambda path: int(path.name.rpartition("-")[2]))


def _launch(config: Any) -> str:
    processes = "1 process" if config.world_size == 1 else f"{config.world_size} processes"
    return f"{processes} under ZeRO-{zero_stage(config)}" if config.deepspeed_plugin else processes
