"""Read chosen positions of many token sequences, encoding whatever they share only once."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from reflectune.errors import UserError
from reflectune.inference.flat import Pool, input_device, supports_flat_pass
from reflectune.inference.loading import LanguageModel
from reflectune.inference.parts import evaluating, head_logits, is_out_of_memory
from reflectune.inference.plain import read_plainly
from reflectune.inference.traces import thinking_error
from reflectune.inference.trie import Trie, Walk

__all__ = ["head_logits", "read_rows"]

logger = logging.getLogger(__name__)


def read_rows(
    lm: LanguageModel,
    sequences: Sequence[Sequence[int] | np.ndarray],
    positions: Sequence[Sequence[int]],
    layers: Sequence[int] = (),
) -> list[Tensor]:
    """Return, for each sequence, its states [positions, layers, hidden], each under the final norm exactly once.

    `layers` are blocks counted from 1; by default the last. A negative position counts from the sequence's end.
    """
    if lm.thinks_unasked:
        raise thinking_error(lm.chat)
    model, config = lm.model, lm.model.config.get_text_config()
    if not all(1 <= layer <= config.num_hidden_layers for layer in layers):
        raise UserError(f"Cannot read layers {list(layers)}; choose among blocks 1 to {config.num_hidden_layers}.")
    arrays = [np.asarray(sequence, dtype=np.int32) for sequence in sequences]
    places = [np.arange(len(array))[list(wanted)] for array, wanted in zip(arrays, positions, strict=True)]
    shape = (0, max(1, len(layers)), config.hidden_size)
    states = [torch.empty(shape, dtype=model.dtype, device=input_device(model))] * len(arrays)
    served = {length: supports_flat_pass(model, length) for length in {len(array) for array in arrays}}
    with evaluating(model):
        for flat, read in ((True, _read_tree), (False, read_plainly)):
            chosen = [i for i, array in enumerate(arrays) if len(places[i]) and served[len(array)] == flat]
            if chosen:
                found = read(model, [arrays[i] for i in chosen], [places[i] for i in chosen], layers)
                for index, rows in zip(chosen, found, strict=True):
                    states[index] = rows
    return states


def _read_tree(
    model: Any, sequences: Sequence[np.ndarray], positions: Sequence[np.ndarray], layers: Sequence[int]
) -> list[Tensor]:
    trie = Trie([tokens[: wanted.max() + 1] for tokens, wanted in zip(sequences, positions, strict=True)], positions)
    read, places = np.unique(np.concatenate(trie.nodes), return_inverse=True)
    pool = Pool()
    walk, found = Walk(model, trie, pool), []
    while (start := walk.done) < len(trie):
        stop = min(start + walk.stretch, len(trie))
        held = np.concatenate([walk.open, np.arange(start, stop)])
        try:
            found.append(walk.advance(stop, read[read.searchsorted(start) : read.searchsorted(stop)], layers))
        except RuntimeError as error:
            if not is_out_of_memory(error) or stop - start == 1:
                raise
            walk.stretch = (stop - start) // 2
            logger.info("Out of memory: going on with %d tokens a pass.", walk.stretch)
        else:
            pool.release(walk.slots[held[trie.ends[held] <= stop]])
    states = torch.cat(found)
    found.clear()
    return list(states[torch.as_tensor(places, device=states.device)].split([len(nodes) for nodes in trie.nodes]))
