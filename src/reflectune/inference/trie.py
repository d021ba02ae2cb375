"""A prefix tree of token sequences, and the walk that encodes each of its nodes once."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from reflectune.inference.flat import Pool, Rule, flat_pass, input_device

_KEY_MULTIPLE = 16  # kernels want aligned rows, and a CPU compiles one for each shape
# All but cuDNN's, which Hopper tries first: it builds a plan for each new shape, and key lengths keep changing here.
# None leaves the choice to torch.
KERNELS: list[SDPBackend] | None = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def shared_length(first: np.ndarray, second: np.ndarray) -> int:
    """Return how many opening items two arrays have in common."""
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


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
            shared = shared_length(previous, sequence)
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

    def __len__(self) -> int:
        return len(self.tokens)


@dataclass(frozen=True)
class _Block:
    """Neighbouring nodes that attend together: to the first one's ancestors, and among themselves."""

    rows: slice
    slots: np.ndarray  # [keys]
    distances: np.ndarray  # [rows, keys]: how many positions back a key lies; negative where it is no ancestor


class _Blocks:
    """The attention pattern of one stretch of a trie."""

    def __init__(self, blocks: list[_Block]) -> None:
        self._blocks = blocks
        self._prepared: dict[tuple[torch.device, int | None], list[tuple[slice, Tensor, Tensor]]] = {}

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, rule: Rule) -> Tensor:
        heads, _, group, _ = queries.shape
        if (kind := (queries.device, rule.window)) not in self._prepared:
            self._prepared[kind] = [self._prepare(block, queries, rule.window) for block in self._blocks]
        outputs = []
        for rows, slots, bias in self._prepared[kind]:
            # The heads of a group become rows, so that they share one read of their keys.
            packed = queries[:, rows].flatten(1, 2)
            outputs.append(_attend(packed, keys.index_select(1, slots), values.index_select(1, slots), bias, rule))
        return torch.cat(outputs, dim=1).view(heads, -1, group, values.shape[-1])

    @staticmethod
    def _prepare(block: _Block, queries: Tensor, window: int | None) -> tuple[slice, Tensor, Tensor]:
        slots, hidden = block.slots, block.distances < 0
        if window is not None:
            hidden |= block.distances >= window
            read = ~hidden.all(axis=0)
            slots, hidden = slots[read], hidden[:, read]
        padding = -len(slots) % _KEY_MULTIPLE
        slots, hidden = (
            np.pad(slots, (0, padding), "edge"),
            np.pad(hidden, ((0, 0), (0, padding)), constant_values=True),
        )
        bias = queries.new_zeros(hidden.shape).masked_fill_(torch.as_tensor(hidden, device=queries.device), -torch.inf)
        return block.rows, torch.as_tensor(slots, device=queries.device), bias.repeat_interleave(queries.shape[2], 0)


def _attend(queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor, rule: Rule) -> Tensor:
    """Plain attention over [heads, rows or keys, dim], with an additive mask [rows, keys]."""
    if rule.softcap is not None:
        scores = (queries @ keys.mT).float().mul_(rule.scale / rule.softcap).tanh_().mul_(rule.softcap)
        return scores.add_(bias).softmax(-1).to(values.dtype) @ values
    if queries.is_cpu and queries.dtype == torch.bfloat16:
        # The fused CPU kernel is no faster in bfloat16 than in float32; two matrix products take under half its time.
        return torch.baddbmm(bias, queries, keys.mT, alpha=rule.scale).softmax(-1) @ values
    fused = torch.nn.functional.scaled_dot_product_attention
    with sdpa_kernel(KERNELS) if KERNELS else nullcontext():
        return fused(queries[None], keys[None], values[None], attn_mask=bias, scale=rule.scale)[0]


class Walk:
    """Encodes a trie stretch by stretch. Only the nodes in `open` are read by later stretches."""

    def __init__(self, model: Any, trie: Trie, pool: Pool) -> None:
        self._model, self._trie, self._pool = model, trie, pool
        on_cpu = input_device(model).type == "cpu"
        # On a CPU a stretch's activations should stay in the cache, and a block's masked pairs cost as much as its
        # others. A GPU wants few, large kernels.
        self.stretch, self._block = (512, 64) if on_cpu else (4096, 512)
        self.done = 0
        self.open = np.empty(0, dtype=np.int64)  # the ancestors of the next node
        self.slots = np.empty(len(trie), dtype=np.int64)

    def advance(self, stop: int, read: np.ndarray, layers: Sequence[int] = ()) -> Tensor:
        """Encode the nodes up to `stop`, and return the states of those in `read`. A failure changes nothing."""
        trie, span = self._trie, slice(self.done, stop)
        slots = self.slots[span] = self._pool.take(stop - self.done)
        blocks, ancestors = [], self.open
        for start in range(self.done, stop, self._block):
            nodes = np.arange(start, min(start + self._block, stop))
            keys = np.concatenate([ancestors, nodes])
            visible = (keys <= nodes[:, None]) & (nodes[:, None] < trie.ends[keys])
            distances = np.where(visible, trie.depths[nodes, None] - trie.depths[keys], -1)
            rows = slice(start - self.done, start - self.done + len(nodes))
            blocks.append(_Block(rows, self.slots[keys], distances))
            ancestors = keys[trie.ends[keys] > nodes[-1] + 1]
        try:
            states = flat_pass(
                self._model,
                self._pool,
                _Blocks(blocks),
                tokens=trie.tokens[span],
                positions=trie.depths[span],
                slots=slots,
                rows=read - self.done,
                layers=layers,
            )
        except RuntimeError:
            self._pool.release(slots)
            raise
        self.done, self.open = stop, ancestors
        return states
