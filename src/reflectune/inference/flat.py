"""Run a stock model on one flat row of tokens from many sequences.

The dense layers see every token at once. Attention is ours: keys and values go into a pool of numbered slots, and a
`Pattern` says which slots each token reads.
"""

import logging
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface

from reflectune.inference.parts import blocks_of, decoder_states, replaced

logger = logging.getLogger(__name__)

# In these, tokens meet only in the attention function, which is told the layer's window. A test covers each.
FAMILIES = (
    "cohere",
    "gemma",
    "gemma2",
    "gemma3_text",
    "gpt2",
    "gpt_neox",
    "granite",
    "llama",
    "mistral",
    "mixtral",
    "olmo2",
    "olmo3",
    "phi",
    "phi3",
    "qwen2",
    "qwen3",
    "qwen3_moe",
    "smollm3",
)
_IMPLEMENTATION = "reflectune_flat"


@dataclass(frozen=True)
class Rule:
    """How one layer attends."""

    scale: float
    window: int | None  # a token reads this many positions, its own included
    softcap: float | None


class Pattern(Protocol):
    """Who reads whom in one pass."""

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, rule: Rule) -> Tensor:
        """Map queries [kv heads, tokens, group, dim] and the pool [kv heads, slots, dim] to the queries' shape."""
        ...


def rotary_limit(model: Any) -> int:
    """Return the length past which a sequence's rotary frequencies depend on how long it is."""
    config = model.config.get_text_config()
    rope = getattr(config, "rope_parameters", None) or {}
    limits = [sys.maxsize]
    for kind in [rope, *(value for value in rope.values() if isinstance(value, dict))]:
        if kind.get("rope_type") == "longrope":
            limits.append(kind["original_max_position_embeddings"])
        elif kind.get("rope_type") == "dynamic":
            limits.append(config.max_position_embeddings)
    return min(limits)


def supports_flat_pass(model: Any, length: int) -> bool:
    """Say whether a flat pass is exact for a sequence of this length, and log it once if it is not."""
    decoder = model.get_decoder()
    stock = type(decoder).__module__.startswith("transformers.") and decoder.config.model_type in FAMILIES
    if not stock or getattr(decoder.config, "use_bidirectional_attention", False):
        _log_plain_path(f"{model.config.model_type} models")
        return False
    if length > (limit := rotary_limit(model)):
        _log_plain_path(f"sequences over {limit} tokens, where this model rescales its positions")
        return False
    return True


@cache
def _log_plain_path(subject: str) -> None:
    logger.warning("The prefix tree is not known to be exact for %s: taking the plain path, which is slower.", subject)


class Pool:
    """Every layer's keys and values, in slots that are taken and released. It grows on demand."""

    def __init__(self) -> None:
        self._size = 0
        self._free: list[int] = []
        self._layers: dict[int, tuple[Tensor, Tensor]] = {}

    def take(self, count: int) -> np.ndarray:
        """Return the numbers of `count` unused slots."""
        reused = [self._free.pop() for _ in range(min(count, len(self._free)))]
        first, self._size = self._size, self._size + count - len(reused)
        return np.array([*reused, *range(first, self._size)], dtype=np.int64)

    def release(self, slots: np.ndarray) -> None:
        """Hand back slots that nothing will read again."""
        self._free += slots[::-1].tolist()

    def write(self, layer: int, slots: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Store keys and values [kv heads, tokens, dim], and return the layer's whole pool."""
        stores = self._layers.get(layer) or (keys[:, :0], values[:, :0])
        if stores[0].shape[1] < self._size:
            stores = self._layers[layer] = (self._grown(stores[0]), self._grown(stores[1]))
        slots = slots.to(keys.device)
        return stores[0].index_copy_(1, slots, keys), stores[1].index_copy_(1, slots, values)

    def _grown(self, store: Tensor) -> Tensor:
        grown = store.new_empty(store.shape[0], self._size * 3 // 2, store.shape[2])
        grown[:, : store.shape[1]] = store
        return grown


@dataclass(frozen=True)
class _Step:
    pool: Pool
    slots: Tensor
    pattern: Pattern


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, _mask: None, *, flat_step: _Step, **options: Any
) -> tuple[Tensor, None]:
    """The function that transformers calls: [1, heads, tokens, dim] in, [1, tokens, heads, dim] out."""
    keys, values = flat_step.pool.write(module.layer_idx, flat_step.slots, key[0].to(value.dtype), value[0])
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    rule = Rule(scale, options.get("sliding_window"), options.get("softcap"))
    queries = query[0].to(value.dtype).unflatten(0, (len(keys), -1)).transpose(1, 2)
    return flat_step.pattern.attend(queries, keys, values, rule).transpose(0, 1).flatten(1, 2)[None].contiguous(), None


def _on_rows(forward: Any, rows: Tensor, hidden: Tensor) -> Tensor:
    output = torch.zeros_like(hidden)
    if len(rows):
        rows = rows.to(hidden.device)
        output[:, rows] = forward(hidden[:, rows]).to(output)
    return output


@contextmanager
def _flat_attention(model: Any) -> Iterator[None]:
    AttentionInterface.register(_IMPLEMENTATION, _attention)
    with replaced(model.get_decoder().config, "_attn_implementation_internal", _IMPLEMENTATION):
        yield


def flat_pass(
    model: Any,
    pool: Pool,
    pattern: Pattern,
    *,
    tokens: np.ndarray,
    positions: np.ndarray,
    slots: np.ndarray,
    rows: np.ndarray,
    layers: Sequence[int] = (),
) -> Tensor:
    """Encode tokens into their slots, and return the normed states of the distinct `rows`: [rows, layers, hidden]."""
    on_device = partial(torch.as_tensor, dtype=torch.long, device=input_device(model))
    read = on_device(rows)
    with _flat_attention(model), ExitStack() as stack:
        mlp: Any = blocks_of(model)[-1].mlp
        if len(rows) < len(tokens) and not hasattr(mlp, "experts"):  # nothing attends to the last block's output
            stack.enter_context(replaced(mlp, "forward", partial(_on_rows, mlp.forward, read)))
        return decoder_states(
            model,
            read,
            layers,
            input_ids=on_device(tokens)[None],
            position_ids=on_device(positions)[None],
            use_cache=False,
            flat_step=_Step(pool, on_device(slots), pattern),
        )


def input_device(model: Any) -> torch.device:
    """Return where a model takes its tokens. Offloaded embeddings fetch them from the CPU."""
    device: torch.device = model.get_input_embeddings().weight.device
    return torch.device("cpu") if device.type == "meta" else device
