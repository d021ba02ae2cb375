"""The plain cached path, for models that a flat pass cannot serve: recurrent, hybrid or unknown ones."""

import inspect
from collections.abc import Iterator, Sequence
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from torch import Tensor

from reflectune.inference.batching import Extend
from reflectune.inference.flat import input_device, rotary_limit
from reflectune.inference.parts import decoder_states
from reflectune.inference.replies import Branch, extend
from reflectune.inference.trie import prefix_order, shared_length

_PROBE_TOKENS = 12


def _cache_argument(model: Any) -> str:
    """Name the decoder's cache, which differs between versions of transformers and between families."""
    parameters = inspect.signature(model.get_decoder().forward).parameters
    return next((name for name in ("cache", "cache_params") if name in parameters), "past_key_values")


def _encode(model: Any, tokens: Any, cache: Any = None) -> tuple[Tensor, Any]:
    """Continue from a cache with tokens [batch, length]. Returns the final states and the cache, which is changed."""
    name = _cache_argument(model)
    ids = torch.as_tensor(tokens, dtype=torch.long, device=input_device(model))
    output = model.get_decoder()(input_ids=ids, use_cache=True, **{name: cache})
    return output.last_hidden_state, getattr(output, name, None)


def _resumes(model: Any, tokens: np.ndarray) -> bool:
    """Test whether the model takes several tokens on top of a cache. Some recurrent layers start afresh, silently."""
    tokens = np.resize(tokens, _PROBE_TOKENS)[None]
    half = _PROBE_TOKENS // 2
    whole = _encode(model, tokens)[0][:, half:].float()
    cache = _encode(model, tokens[:, :half])[1]
    if cache is None:
        return False
    try:
        resumed = _encode(model, tokens[:, half:], cache)[0].float()
    except (RuntimeError, ValueError):
        return False
    rounding = max(1e-4, 4 * torch.finfo(model.dtype).eps)
    return resumed.shape == whole.shape and bool((resumed - whole).norm() <= rounding * whole.norm())


def _runs(sequences: Sequence[np.ndarray], positions: Sequence[np.ndarray]) -> Iterator[tuple[list[int], int]]:
    """Group sequences, and give each group the length of an opening that all share and none reads."""
    run: list[int] = []
    opening = 0
    for index in prefix_order(sequences):
        unread = int(positions[index].min())
        shared = min(opening, unread, shared_length(sequences[run[0]], sequences[index])) if run else 0
        # A newcomer joins if it saves more tokens than the shorter opening costs the others.
        if run and shared <= (opening - shared) * (len(run) - 1):
            yield run, opening
            run = []
        opening = shared if run else unread
        run.append(index)
    yield run, opening


def read_plainly(
    model: Any, sequences: Sequence[np.ndarray], positions: Sequence[np.ndarray], layers: Sequence[int]
) -> list[Tensor]:
    """Do what `read_rows` does, one sequence at a time, each from a copy of its opening's cache."""
    cacheable = max(map(len, sequences)) <= rotary_limit(model) and _resumes(model, sequences[0])
    states = {}
    for run, opening in _runs(sequences, positions):
        start = opening if cacheable and len(run) > 1 else 0
        cache = _encode(model, sequences[run[0]][None, :start])[1] if start else None
        for index in run:
            ids = torch.as_tensor(sequences[index][None, start:], dtype=torch.long, device=input_device(model))
            inputs = {"input_ids": ids, "use_cache": start > 0, _cache_argument(model): deepcopy(cache)}
            states[index] = decoder_states(model, torch.as_tensor(positions[index] - start), layers, **inputs)
    return [states[index] for index in range(len(sequences))]


def sample_plainly(model: Any, root: Branch, extend: Extend = extend) -> None:
    """Finish one prompt's replies: the prompt is encoded once, and the cache follows the branches."""
    prompt, branches = root.job.prompt.tolist(), [root]
    states, cache = _encode(model, [prompt])
    while branches := extend(model, branches, states[:, -1]):
        # Past the rotary limit the cached keys belong to other frequencies.
        if cache is None or len(prompt) + len(branches[0].tokens) == rotary_limit(model) + 1:
            states, cache = _encode(model, [prompt + branch.tokens for branch in branches])
        else:
            cache.reorder_cache(torch.tensor([branch.parent for branch in branches], device=states.device))
            states, cache = _encode(model, [branch.tokens[-1:] for branch in branches], cache)
