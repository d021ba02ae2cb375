"""Run a stock model on one flat row of tokens from many sequences.

The dense layers see every token at once. Attention is ours: keys and values go into a pool of numbered slots, and a
`Pattern` says which slots each token reads. `Walk` encodes prompts as a prefix tree, and `Cascade` decodes after them.
"""

import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AttentionInterface

from reflectune.inference.loading import blocks_of, decoder_states, input_device, replaced

log = logging.getLogger(__name__)

# In these, tokens meet only in the attention function, which is told the layer's window. A test covers each.
FAMILIES = (
    "cohere", "gemma", "gemma2", "gemma3_text", "gpt2", "gpt_neox", "granite", "llama", "mistral", "mixtral", "olmo2",
    "olmo3", "phi", "phi3", "qwen2", "qwen3", "qwen3_moe", "smollm3",
)  # fmt: skip
# All but cuDNN's, which Hopper tries first: it builds a plan for each new shape, and key lengths keep changing here.
KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_KEY_MULTIPLE = 16  # kernels want aligned rows, and a CPU compiles one for each shape
_CPU_PART, _GPU_PART = 2**19, 2**28  # key elements gathered at a time; on a CPU, few enough to stay in the cache


@dataclass(frozen=True)
class Rule:
    """How one layer attends."""

    scale: float
    window: int | None  # a token reads this many positions, its own included
    softcap: float | None


# Who reads whom: maps queries [kv heads, tokens, group, dim] and the pool [kv heads, slots, dim] to the queries' shape.
Pattern = Callable[[Tensor, Tensor, Tensor, Rule], Tensor]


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
    log.warning("The prefix tree is not known to be exact for %s: taking the plain path, which is slower.", subject)


class Pool:
    """Every layer's keys and values, in slots that are taken and released. It grows on demand."""

    def __init__(self) -> None:
        self._size = 0
        self._free: list[int] = []
        self._layers: dict[int, tuple[Tensor, Tensor]] = {}

    def take(self, count: int) -> np.ndarray:
        reused = [self._free.pop() for _ in range(min(count, len(self._free)))]
        first, self._size = self._size, self._size + count - len(reused)
        return np.array([*reused, *range(first, self._size)], dtype=np.int64)

    def release(self, slots: list[int]) -> None:
        self._free += reversed(slots)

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


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, _mask: None, *, flat_step: Any, **options: Any
) -> tuple[Tensor, None]:
    """The function that transformers calls: [1, heads, tokens, dim] in, [1, tokens, heads, dim] out."""
    pool, slots, pattern = flat_step
    keys, values = pool.write(module.layer_idx, slots, key[0].to(value.dtype), value[0])
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    rule = Rule(scale, options.get("sliding_window"), options.get("softcap"))
    queries = query[0].to(value.dtype).unflatten(0, (len(keys), -1)).transpose(1, 2)
    return pattern(queries, keys, values, rule).transpose(0, 1).flatten(1, 2)[None].contiguous(), None


AttentionInterface.register("reflectune_flat", _attention)


def _on_rows(forward: Any, rows: Tensor, hidden: Tensor) -> Tensor:
    output = torch.zeros_like(hidden)
    if len(rows):
        rows = rows.to(hidden.device)
        output[:, rows] = forward(hidden[:, rows]).to(output)
    return output


def flat_pass(
    model: Any, pool: Pool, pattern: Pattern, tokens: Any, positions: Any, slots: Any, rows: Any, layers: Any = ()
) -> Tensor:
    """Encode tokens into their slots, and return the normed states of the distinct `rows`: [rows, layers, hidden]."""
    on_device = partial(torch.as_tensor, dtype=torch.long, device=input_device(model))
    inputs = {"input_ids": on_device(tokens)[None], "position_ids": on_device(positions)[None], "use_cache": False}
    with replaced(model.get_decoder().config, "_attn_implementation_internal", "reflectune_flat"), ExitStack() as stack:
        mlp: Any = blocks_of(model)[-1].mlp
        if len(rows) < len(tokens) and not hasattr(mlp, "experts"):  # nothing attends to the last block's output
            stack.enter_context(replaced(mlp, "forward", partial(_on_rows, mlp.forward, on_device(rows))))
        step = (pool, on_device(slots), pattern)
        return decoder_states(model, (0, on_device(rows)), layers, flat_step=step, **inputs)


def shared_length(sequences: Sequence[Any]) -> int:
    """Return the length of the opening that some texts, or some sequences of numbers, all share."""
    length = min(map(len, sequences))
    rows = np.array([list(one[:length]) if isinstance(one, str) else one[:length] for one in sequences])
    differs = (rows != rows[0]).any(axis=0)
    return int(differs.argmax()) if differs.any() else length


def prefix_order(sequences: Sequence[np.ndarray]) -> list[int]:
    """Return an order in which sequences with a common opening are neighbours."""
    return sorted(range(len(sequences)), key=lambda index: sequences[index].tobytes())


class Trie:
    """Nodes in depth-first order, so that node j is an ancestor of node i, or i itself, if j <= i < ends[j]."""

    def __init__(self, sequences: Sequence[np.ndarray], positions: Sequence[np.ndarray]) -> None:
        self.order = prefix_order(sequences)
        self.nodes = list(positions)  # for each sequence, the nodes at its positions
        path = np.empty(max(map(len, sequences)), dtype=np.int64)
        previous, size = sequences[0][:0], 0
        tokens, depths, closed = [], [], []
        for index in self.order:
            sequence = sequences[index]
            shared = shared_length([previous, sequence])
            closed.append((path[shared : len(previous)].copy(), size))
            path[shared : len(sequence)] = np.arange(size, size + len(sequence) - shared)
            tokens.append(sequence[shared:])
            depths.append(np.arange(shared, len(sequence)))
            self.nodes[index] = path[positions[index]]
            previous, size = sequence, size + len(sequence) - shared
        self.tokens, self.depths = np.concatenate(tokens), np.concatenate(depths)
        self.ends = np.full(size, size)
        for nodes, end in closed:
            self.ends[nodes] = end


def _tree_pattern(blocks: list[tuple[slice, np.ndarray, np.ndarray]]) -> Pattern:
    """Let each block of neighbouring nodes attend together: to the first one's ancestors, and among themselves.

    A block is its rows, its keys' slots, and how far back each key lies [rows, keys]: negative for no ancestor.
    """

    @cache
    def masks(device: torch.device, dtype: torch.dtype, group: int, window: int | None) -> list[Any]:
        prepared = []
        for rows, slots, distances in blocks:
            hidden = (distances < 0) | (distances >= (window or np.inf))
            read = ~hidden.all(axis=0)
            padding = (0, -int(read.sum()) % _KEY_MULTIPLE)
            padded = torch.as_tensor(np.pad(slots[read], padding, "edge"), device=device)
            mask = torch.as_tensor(np.pad(hidden[:, read], ((0, 0), padding), constant_values=True), device=device)
            bias = torch.zeros_like(mask, dtype=dtype).masked_fill_(mask, -torch.inf)
            prepared.append((rows, padded, bias.repeat_interleave(group, 0).contiguous()))
        return prepared

    def attend(queries: Tensor, keys: Tensor, values: Tensor, rule: Rule) -> Tensor:
        heads, _, group, _ = queries.shape
        outputs = []
        for rows, slots, bias in masks(queries.device, queries.dtype, group, rule.window):
            packed = queries[:, rows].flatten(1, 2)  # a group's heads become rows, and so share one read of their keys
            outputs.append(_attend(packed, keys.index_select(1, slots), values.index_select(1, slots), bias, rule))
        return torch.cat(outputs, dim=1).view(heads, -1, group, values.shape[-1])

    return attend


def _attend(queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor, rule: Rule) -> Tensor:
    """Plain attention over [heads, rows or keys, dim], with an additive mask [rows, keys]."""
    if rule.softcap is not None:
        scores = (queries @ keys.mT).float().mul_(rule.scale / rule.softcap).tanh_().mul_(rule.softcap)
        return scores.add_(bias).softmax(-1).to(values.dtype) @ values
    if queries.is_cpu and queries.dtype == torch.bfloat16:
        # The fused CPU kernel is no faster in bfloat16 than in float32; two matrix products take under half its time.
        return torch.baddbmm(bias, queries, keys.mT, alpha=rule.scale).softmax(-1) @ values
    fused = torch.nn.functional.scaled_dot_product_attention
    with sdpa_kernel(KERNELS):
        return fused(queries[None], keys[None], values[None], attn_mask=bias, scale=rule.scale)[0]


class Walk:
    """Encodes a trie stretch by stretch. Only the nodes in `open` are read by later stretches."""

    def __init__(self, model: Any, trie: Trie, pool: Pool | None = None) -> None:
        self._model, self._trie, self.pool = model, trie, pool or Pool()
        # On a CPU a stretch's activations should stay in the cache, and a block's masked pairs cost as much as its
        # others. A GPU wants few, large kernels.
        self.stretch, self._block = (512, 64) if input_device(model).type == "cpu" else (4096, 512)
        self.done = 0
        self.open = np.empty(0, dtype=np.int64)  # the ancestors of the next node
        self.slots = np.full(len(trie.tokens), -1)  # a node that is given one beforehand is not encoded again

    def advance(self, stop: int, read: np.ndarray, layers: Sequence[int] = ()) -> Tensor:
        """Encode the nodes up to `stop`, and return the states of those in `read`. A failure changes nothing.

        Those, and the last, must have no slot yet.
        """
        trie, new = self._trie, self.done + np.flatnonzero(self.slots[self.done : stop] < 0)
        slots = self.slots[new] = self.pool.take(len(new))
        blocks, ancestors, seen = [], self.open, self.done
        for start in range(0, len(new), self._block):
            nodes = new[start : start + self._block]
            keys = np.concatenate([ancestors, np.arange(seen, nodes[-1] + 1)])
            visible = (keys <= nodes[:, None]) & (nodes[:, None] < trie.ends[keys])
            distances = np.where(visible, trie.depths[nodes, None] - trie.depths[keys], -1)
            blocks.append((slice(start, start + len(nodes)), self.slots[keys], distances))
            seen = nodes[-1] + 1
            ancestors = keys[trie.ends[keys] > seen]
        pattern, tokens, positions = _tree_pattern(blocks), trie.tokens[new], trie.depths[new]
        try:
            states = flat_pass(
                self._model, self.pool, pattern, tokens, positions, slots, new.searchsorted(read), layers
            )
        except RuntimeError:
            self.pool.release(slots.tolist())
            self.slots[new] = -1
            raise
        self.done, self.open = stop, ancestors
        return states


@dataclass(frozen=True)
class _Part:
    """Neighbouring groups of one tier, padded to a rectangle. A group is some rows and the keys that they share."""

    rows: slice
    columns: slice
    groups: int
    slots: Tensor  # [groups * keys]
    spread: Tensor | None  # [groups * widest group]: the row in each place; None where no group needs padding
    places: Tensor | None  # [rows]: the place of each row

    def grouped(self, rows: Tensor) -> Tensor:
        """[heads, rows, group, n] -> [heads * groups, widest * group, n]"""
        padded = rows if self.spread is None else rows.index_select(1, self.spread)
        return padded.reshape(len(rows) * self.groups, -1, rows.shape[-1])

    def ungrouped(self, padded: Tensor, heads: int, group: int) -> Tensor:
        """The inverse of `grouped`."""
        rows = padded.view(heads, -1, group, padded.shape[-1])
        return rows if self.places is None else rows.index_select(1, self.places)

    def gathered(self, pool: Tensor) -> Tensor:
        """[heads, slots, dim] -> [heads * groups, keys, dim]"""
        return pool.index_select(1, self.slots).view(len(pool) * self.groups, -1, pool.shape[-1])


class Cascade:
    """The pattern of rows that each add one token. The rows of a prompt are neighbours.

    Keys lie in three tiers: the opening of all prompts, the rest of each, and each reply. A tier's keys are read once
    for all the rows that share them, and one softmax runs over the three.
    """

    def __init__(self, prompts: Sequence[np.ndarray], widths: Sequence[int], replies: Sequence[Sequence[int]]) -> None:
        """Take each prompt's slots and number of rows, and each row's slots, the new token's included."""
        opening = shared_length(prompts)
        rests = [prompt[opening:] for prompt in prompts]
        self._tiers: list[tuple[Sequence, Sequence[int]]] = [
            ([prompts[0][:opening]], [len(replies)]),
            (rests, widths),
            (replies, [1] * len(replies)),
        ]
        # [rows, columns]: how many positions back each key lies; negative for padding.
        lengths = [np.repeat([len(slots) for slots in tier], rows)[:, None] for tier, rows in self._tiers]
        distances, later = [], np.zeros_like(lengths[0])
        for length in reversed(lengths):
            columns = np.arange(length.max())
            distances.append(np.where(columns < length, later + length - 1 - columns, -1))
            later = later + length
        self._distances = np.concatenate(distances[::-1], axis=1)
        self._parts: dict[torch.device, list[_Part]] = {}
        self._biases: dict[tuple[torch.device, int | None], Tensor] = {}

    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor, rule: Rule) -> Tensor:
        heads, count, group, size = queries.shape
        device = queries.device
        if device not in self._parts:
            most = (_CPU_PART if device.type == "cpu" else _GPU_PART) // (heads * size)
            self._parts[device] = list(self._cut(most, device))
        if (device, rule.window) not in self._biases:
            hidden = (self._distances < 0) | (self._distances >= (rule.window or np.inf))
            bias = np.where(hidden, np.float32(-np.inf), np.float32(0))
            self._biases[device, rule.window] = torch.as_tensor(bias[:, None], device=device)
        queries = queries.float() * rule.scale
        scores = queries.new_zeros(heads, count, group, self._distances.shape[1])
        for part in self._parts[device]:
            products = torch.bmm(part.grouped(queries[:, part.rows]), part.gathered(keys).float().mT)
            scores[:, part.rows, :, part.columns] = part.ungrouped(products, heads, group)
        if rule.softcap is not None:
            scores.div_(rule.softcap).tanh_().mul_(rule.softcap)
        weights = scores.add_(self._biases[device, rule.window]).softmax(-1)
        output = queries.new_zeros(heads, count, group, values.shape[-1])
        for part in self._parts[device]:
            mixed = torch.bmm(part.grouped(weights[:, part.rows, :, part.columns]), part.gathered(values).float())
            output[:, part.rows] += part.ungrouped(mixed, heads, group)
        return output.to(values.dtype)

    def _cut(self, most_keys: int, device: torch.device) -> Iterator[_Part]:
        column = 0
        for tier, widths in self._tiers:
            start = row = 0
            while start < len(tier):
                stop, longest = start + 1, len(tier[start])
                while stop < len(tier) and (stop + 1 - start) * max(longest, len(tier[stop])) <= most_keys:
                    stop, longest = stop + 1, max(longest, len(tier[stop]))
                if longest:
                    yield _part(tier[start:stop], np.array(widths[start:stop]), row, column, device)
                start, row = stop, row + sum(widths[start:stop])
            column += max(map(len, tier))


def _part(groups: Sequence, widths: np.ndarray, row: int, column: int, device: torch.device) -> _Part:
    longest = max(groups, key=len)
    slots = np.full((len(groups), len(longest)), longest[0])  # padding is masked, but must be a slot with numbers in it
    for padded, own in zip(slots, groups, strict=True):
        padded[: len(own)] = own
    spread = places = None
    if widths.min() < widths.max():
        filled = (np.arange(widths.max()) < widths[:, None]).ravel()
        spread = torch.as_tensor(filled.cumsum() - 1, device=device)
        places = torch.as_tensor(np.flatnonzero(filled), device=device)
    rows, columns = slice(row, row + int(widths.sum())), slice(column, column + len(longest))
    return _Part(rows, columns, len(groups), torch.as_tensor(slots.ravel(), device=device), spread, places)
