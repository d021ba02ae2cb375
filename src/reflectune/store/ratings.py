"""The output of `reflectune confidence`, and the folder beside it that holds its model passes and settings."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import ValidationError

from reflectune.confidence.calibrator import Conditions
from reflectune.confidence.estimator import Evidence
from reflectune.errors import UserError
from reflectune.store.atomic import read_json, replacing, write_json
from reflectune.store.passes import TableCache
from reflectune.store.table import Table

_CONDITIONS = "conditions.json"


def folder_of(output: Path) -> Path:
    """Return the folder that goes with an output."""
    return output.with_name(f"{output.name}.cache")


def pass_cache(output: Path, batch_size: int, **shared: Any) -> TableCache:
    """Return the cache of an output's passes. `shared` determines all of them."""

    def table_of(name: str, record: Any, **settings: Any) -> Table[Any]:
        return Table(folder_of(output) / name, record, shared | settings, "confidence")

    return TableCache(table_of, batch_size)


def write_ratings(
    output: Path, rows: Sequence[dict[str, Any]], evidence: Sequence[Evidence], conditions: Conditions
) -> None:
    """Write the rows, and beside them what `calibrate` needs to fit CSL's heads and the probe again."""
    folder = folder_of(output)
    write_json(folder / _CONDITIONS, conditions.model_dump(mode="json", include=set(Conditions.model_fields)))
    for name in evidence[0].features:
        pairs = ((_key(row, name), one.features[name]) for row, one in zip(rows, evidence, strict=True))
        known = {key: features for key, features in pairs if features is not None}
        with replacing(folder / f"{name}.npz") as file:
            np.savez(file, keys=np.array(list(known), str), features=np.array(list(known.values())))
    with replacing(output) as file:
        file.writelines(json.dumps(row, ensure_ascii=False).encode() + b"\n" for row in rows)


def read_conditions(output: Path) -> Conditions | None:
    """Return how an output was measured, if its folder is still beside it."""
    path = folder_of(output) / _CONDITIONS
    try:
        return Conditions.model_validate(read_json(path)) if path.is_file() else None
    except ValidationError:
        raise UserError(f"{path} is damaged; run `reflectune confidence` again.") from None


def read_features(output: Path, name: str, rows: Sequence[dict[str, Any]]) -> list[np.ndarray | None] | None:
    """Return the features behind each row's value, however the rows have been sorted or cut. None: some are lost."""
    try:
        with np.load(folder_of(output) / f"{name}.npz") as stored:
            known = dict(zip(stored["keys"].tolist(), stored["features"], strict=True))
        return [None if row.get(name) is None else known[_key(row, name)] for row in rows]
    except (OSError, ValueError, KeyError):
        return None


def _key(row: dict[str, Any], name: str) -> str:
    value = row[name]
    return f"{row.get('id')} {None if value is None else float(value)}"
