"""Attention for one decoding step, in three tiers: the opening of all prompts, each prompt's rest, each row's reply.

A tier's keys are read once for all the rows that share them, and one softmax runs over the three.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from reflectune.inference.flat import Rule
from reflectune.inference.trie import shared_length

_CPU_PART = 2**19  # key elements gathered at a time: few enough to be in the cache when they are multiplied
_GPU_PART = 2**28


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
    """The pattern of rows that each add one token. The rows of a prompt are neighbours."""

    def __init__(self, prompts: Sequence[np.ndarray], widths: Sequence[int], replies: Sequence[Sequence[int]]) -> None:
        """Take each prompt's slots and number of rows, and each row's slots, the new token's included."""
        opening = min(shared_length(prompts[0], prompt) for prompt in prompts)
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

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, rule: Rule) -> Tensor:
        heads, count, group, size = queries.shape
        device = queries.device
        if device not in self._parts:
            most = (_CPU_PART if device.type == "cpu" else _GPU_PART) // (heads * size)
            self._parts[device] = list(self._cut(most, device))
        queries = queries.float() * rule.scale
        scores = queries.new_zeros(heads, count, group, self._distances.shape[1])
        for part in self._parts[device]:
            products = torch.bmm(part.grouped(queries[:, part.rows]), part.gathered(keys).float().mT)
            scores[:, part.rows, :, part.columns] = part.ungrouped(products, heads, group)
        if rule.softcap is not None:
            scores.div_(rule.softcap).tanh_().mul_(rule.softcap)
        weights = scores.add_(self._bias(device, rule.window)).softmax(-1)
        output = queries.new_zeros(heads, count, group, values.shape[-1])
        for part in self._parts[device]:
            mixed = torch.bmm(part.grouped(weights[:, part.rows, :, part.columns]), part.gathered(values).float())
            output[:, part.rows] += part.ungrouped(mixed, heads, group)
        return output.to(values.dtype)

    def _bias(self, device: torch.device, window: int | None) -> Tensor:
        if (device, window) not in self._biases:
            hidden = (self._distances < 0) | (self._distances >= (window or np.inf))
            bias = np.where(hidden, np.float32(-np.inf), np.float32(0))
            self._biases[device, window] = torch.as_tensor(bias[:, None], device=device)
        return self._biases[device, window]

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
