"""Tell which of a run's adapters differ only in their trainers' seeds, by the settings that each was started with."""

import json
import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from reflectune.hashing import digest
from reflectune.inference.identity import adapter_digest
from reflectune.store.checkpoints import Checkpoint, TrainerFolder, holds_adapter

_START = re.compile(r'"start": "(\w+)"')  # in a trainer's own settings, and in those of its pairs


def group_by_seed(run_folder: Path, checkpoints: Sequence[Checkpoint]) -> list[list[Checkpoint]]:
    """Return the sets of two or more that had the same training up to the same step. Equal weights count once."""

    @cache
    def by_digest() -> dict[str | None, Path]:
        folders = [*run_folder.glob("adapters/*/*/final"), *run_folder.glob("adapters/*/*/step-*")]
        return {adapter_digest(folder): folder for folder in folders if _is_whole(folder)}

    def without_seed(adapter: Path, later: frozenset[str] = frozenset()) -> str | None:
        settings = TrainerFolder(adapter.parent, {}).stored_settings()
        if not isinstance(settings, dict) or "seed" not in settings:
            return None

        def seedless(start: re.Match[str]) -> str:
            folder = None if start[1] in later else by_digest().get(start[1])  # a copied folder can start from itself
            return (folder and without_seed(folder, later | {start[1]})) or start[0]

        return digest(_START.sub(seedless, json.dumps(settings | {"seed": None}, sort_keys=True)), adapter.name)

    groups: dict[str, dict[str | None, Checkpoint]] = {}
    for checkpoint in checkpoints:
        if checkpoint.adapter and (training := without_seed(checkpoint.adapter.resolve())):
            groups.setdefault(training, {}).setdefault(checkpoint.adapter_digest, checkpoint)
    return [list(group.values()) for group in groups.values() if len(group) > 1]


def _is_whole(folder: Path) -> bool:
    return holds_adapter(folder) and (folder / "adapter_model.safetensors").is_file()
