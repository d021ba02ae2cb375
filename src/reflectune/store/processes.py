"""Share work among the processes of a launch.

They meet in the launcher's key-value store and not in a process group. So waiting for a slow process has no
time-out, and neither accelerate nor DeepSpeed is started for a stage that only runs inference.
"""

import functools
import itertools
import json
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import Any, TypeVar

from reflectune.console import progress
from reflectune.store.atomic import sole_writer
from reflectune.store.table import Table

T = TypeVar("T")
_meetings = itertools.count()


def rank() -> int:
    """Return this process's number in the launch."""
    return int(os.environ.get("RANK", 0))


def world_size() -> int:
    """Return the number of processes in the launch."""
    return int(os.environ.get("WORLD_SIZE", 1))


def is_main() -> bool:
    """Tell whether this is the process that writes shared files and reports."""
    return rank() == 0


def barrier() -> None:
    """Wait until every process has come here."""
    if world_size() == 1:
        return
    key = _next_key()
    _store().add(key, 1)
    _wait_for(key)
    _store().add(f"{key}/left", 1)
    if is_main():  # it may host the store, so it leaves last
        _wait_for(f"{key}/left")


@contextmanager
def main_first() -> Iterator[bool]:
    """Yield whether this is the main process, and hold the others until it has finished the block."""
    barrier()
    yield is_main()
    barrier()


def from_main(names: list[str]) -> list[str]:
    """Return the main process's list on every process."""
    if world_size() == 1:
        return names
    key = _next_key()
    with main_first() as main:
        if main:
            _store().set(key, json.dumps(names))
    shared: list[str] = json.loads(_store().get(key))
    return shared


def from_all(value: T) -> list[T]:
    """Return every process's JSON value, in the order of their ranks, on every process."""
    if world_size() == 1:
        return [value]
    key = _next_key()
    _store().set(f"{key}/{rank()}", json.dumps(value))
    barrier()
    values = [json.loads(_store().get(f"{key}/{other}")) for other in range(world_size())]
    barrier()
    return values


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


def _next_key() -> str:
    return f"reflectune/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_meetings)}"


@functools.cache
def _store() -> Any:
    from torch.distributed import rendezvous

    store, _, _ = next(rendezvous("env://", timeout=timedelta(hours=1)))
    return store


def _wait_for(key: str) -> None:
    while _store().add(key, 0) < world_size():  # polling, unlike the store's own wait, lets Ctrl-C through
        time.sleep(0.01)
