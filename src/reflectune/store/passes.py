"""Keep the model passes of confidences in tables, by question and by the content of the answer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from reflectune.confidence.passes import Item, M, Make
from reflectune.store.fill import fill_table
from reflectune.store.records import key_of
from reflectune.store.table import Record, Table


@dataclass(frozen=True)
class TableCache:
    """A `Cache` that resumes, shows progress, and shares the work among the processes of a launch."""

    table_of: Callable[..., Table[Any]]  # takes a pass's name, its record type and its settings
    batch_size: int
    label: str = ""

    def __call__(self, name: str, record: type[M], items: Sequence[Item], make: Make[M], /, **settings: Any) -> list[M]:
        stored = _with_key(record)
        table = self.table_of(name, stored, **settings)

        def key(item: Item) -> str:
            return key_of(*item)

        def records(batch: Sequence[Item]) -> list[Any]:
            return [stored(key=key_of(*item), **dict(one)) for item, one in zip(batch, make(batch), strict=True)]

        fill_table(name + self.label, table, items, records, self.batch_size, key)
        return [table[key(item)] for item in items]


@cache
def _with_key(record: type) -> Any:
    return type(record.__name__, (record, Record), {"__module__": __name__})
