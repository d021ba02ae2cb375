"""Grouping whose NLI calls are cached by pair. The groups themselves are worked out afresh each time."""

from functools import partial
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from reflectune.hashing import digest
from reflectune.inference.manager import ModelManager
from reflectune.store.atomic import sole_writer
from reflectune.store.table import Record, Table
from reflectune.summaries.grouping import Grouper

if TYPE_CHECKING:
    from reflectune.store.run import Run


class _Entailment(Record):
    value: float


# What this process has added to each table, which spares indexing the table again after every question.
_added: WeakKeyDictionary[Table[_Entailment], dict[str, float]] = WeakKeyDictionary()


def cached_grouper(run: "Run", models: ModelManager) -> Grouper:
    """Return the run's grouper. Processes may use it on any questions at any time: none waits for another."""
    return Grouper(run.recipe.summarize.grouping, partial(_entailment, run, models))


def _entailment(run: "Run", models: ModelManager, pairs: list[tuple[str, str]]) -> list[float]:
    table = run.table("summaries/entailment", _Entailment, "summarize", nli=run.describe(run.recipe.nli))
    if table not in _added and (table.folder / "pending").exists():
        with sole_writer(table.folder, wait=True):
            table.merge()
        table.refresh()
    added, keys = _added.setdefault(table, {}), [digest(*pair) for pair in pairs]
    if missing := {key: pair for key, pair in zip(keys, pairs, strict=True) if key not in added and key not in table}:
        values = dict(zip(missing, models.entailment(list(missing.values())), strict=True))
        with sole_writer(table.folder, wait=True):  # a merge removes the folder of pending records
            table.add(_Entailment(key=key, value=value) for key, value in values.items())
        added.update(values)
    return [added[key] if key in added else table[key].value for key in keys]
