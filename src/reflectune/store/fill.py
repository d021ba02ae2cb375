"""Fill a table with the results of model calls, or write derived records to it as an output."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from reflectune.store.processes import is_main, run_sharded
from reflectune.store.records import key_of
from reflectune.store.table import R, Table

T = TypeVar("T")


def fill_table(
    label: str,
    table: Table[R],
    items: Sequence[T],
    make: Callable[[Sequence[T]], Iterable[R]],
    batch_size: int,
    key: Callable[[Any], str] = key_of,
) -> Table[R]:
    """Make the records that `table` lacks, once for each key, sharing the items among the processes.

    Items are questions unless `key` says otherwise.
    """
    keyed: dict[str, T] = {}
    for item in items:
        keyed.setdefault(key(item), item)
    run_sharded(
        label,
        [table],
        lambda: [item for name, item in keyed.items() if name not in table],
        lambda batch: table.add(make(batch)),
        batch_size,
    )
    return table


def write_output(table: Table[R], records: Iterable[R]) -> None:
    """Write derived records for people to read. No stage reads them back, so the other processes do not wait."""
    if is_main():
        table.upsert(records)
