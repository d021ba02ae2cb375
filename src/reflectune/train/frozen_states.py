"""Keep on disk what the blocks below an adapter make of each SFT row, for later epochs, seeds and variants.

Only `lora.layers` below 1 leaves such blocks. The run folder holds the states of one training set at a time.
"""

import logging
import shutil
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor

from reflectune.common import digest
from reflectune.inference.engine.attention import shared_length
from reflectune.inference.loading import blocks_of
from reflectune.store.files import replacing
from reflectune.train.checkpoints import zero_stage
from reflectune.train.setup import TrainJob
from reflectune.train.shared_prefix import PrefixTree

log = logging.getLogger(__name__)


def cache_frozen_states(job: TrainJob, trainer: Any) -> None:
    """For a trainer whose model shares prefixes. It does nothing unless all of its rows' states fit `sft.cache_gb`."""
    model, rows, run = trainer.model.get_base_model(), trainer.train_dataset, job.run
    blocks = blocks_of(model)
    frozen = list(takewhile(lambda block: not any(one.requires_grad for one in block.parameters()), blocks))
    trained_elsewhere = {one for one in model.parameters() if one.requires_grad} - set(blocks.parameters())
    # Processes that gather shards must all run the same blocks, and reentrant checkpointing wants their gradients.
    needed = zero_stage(trainer.args) == 3 or trainer.is_fsdp_enabled or trainer.args.activation_checkpointing_kwargs
    if not frozen or trained_elsewhere or needed:
        return
    first = rows[0]["input_ids"]
    opening = min(shared_length([first, *some["input_ids"]]) for some in rows.select_columns("input_ids").iter(256))
    tokens = opening + sum(rows["length"]) - opening * len(rows)
    size = tokens * model.get_input_embeddings().weight[0].nbytes / 1e9
    if size > run.recipe.sft.cache_gb:
        log.info("The frozen blocks' states are not kept for later passes: at %.1f GB they exceed sft.cache_gb.", size)
        return
    name = digest(run.describe(run.recipe.policy), len(frozen), run.adapters.rows_digest("sft"), len(rows))
    for other in {*run.folder.glob("frozen/*")} - {folder := run.folder / "frozen" / name}:
        shutil.rmtree(other, ignore_errors=True)
    log.info("The frozen blocks' states take %.1f GB in %s, which you may delete at any time.", size, folder)
    FrozenStates(frozen, folder, opening)


class FrozenStates:
    """Makes blocks skip a batch whose states are all on disk: a file for the rows' opening, and one for each rest."""

    def __init__(self, blocks: list[Any], folder: Path, opening: int) -> None:
        self._folder, self._opening = folder, opening
        self._found: Tensor | None = None
        for block in blocks:
            block.forward = partial(self._forward, block.forward, block is blocks[0], block is blocks[-1])

    def _forward(self, stock: Any, first: bool, last: bool, states: Tensor, *args: Any, **options: Any) -> Any:
        if first:
            self._found = self._read(options["prefix_tree"], states)
        if self._found is not None:
            return self._found
        states = stock(states, *args, **options)
        if last:
            self._write(options["prefix_tree"], states.detach().cpu())
        return states

    def _files(self, tree: PrefixTree) -> Iterator[tuple[Path, Tensor]]:
        """Yield each file of a batch, and the nodes whose states it holds."""
        tokens, depths, rows = tree.tokens.cpu(), tree.depths.cpu(), tree.nodes.cpu()
        parts = [(rows[0], 0, self._opening), *((row, self._opening, int(depths[row].max()) + 1) for row in rows)]
        for row, start, end in parts:
            yield self._folder / f"{digest(start, tokens[row[:end]].tolist())}.safetensors", row[start:end]

    def _read(self, tree: PrefixTree, like: Tensor) -> Tensor | None:
        found = torch.empty_like(like, device="cpu")
        try:
            for path, nodes in self._files(tree):
                found[0, nodes] = load_file(path)["states"].to(found.dtype)
        except (OSError, SafetensorError):
            return None
        return found.to(like.device)

    def _write(self, tree: PrefixTree, states: Tensor) -> None:
        with suppress(OSError):  # a full disk, or another variant that has cleared the folder, only costs time
            for path, nodes in self._files(tree):
                with replacing(path) as file:
                    file.write(save({"states": states[0, nodes]}))
