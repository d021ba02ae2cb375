"""Encode each distinct prefix of a training batch once.

The rows of a batch open with the same example turns, and a DPO pair shares its prompt. The decoder's dense layers
see the batch's prefix tree as one packed row, with depth as the position. Attention gathers each branch's ancestors,
so its cost grows with the rows and not with their square. TRL hands in and gets back its usual padded batch.
"""

import logging
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from peft import PeftModel
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AttentionInterface

from reflectune.inference.engine.attention import supports_flat_pass

log = logging.getLogger(__name__)

_IMPLEMENTATION = "reflectune_shared_prefix"
# Not cuDNN, which plans anew for each shape, and here every batch has its own.
_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_KEY_ALIGNMENT = 8  # or the GPU's kernel copies the mask in every layer


def share_prefixes_if_exact(model: Any, config: Any, new_lora: Any, rows: Any) -> bool:
    """For a trainer whose batches are padded on the right. Returns whether they are shared."""
    base = model.get_base_model() if isinstance(model, PeftModel) else model
    if cause := obstacle(base, config, new_lora.lora_dropout if new_lora else 0, max(rows.unique("length"))):
        log.info("Each row is encoded on its own, which is slower: a shared opening is not exact with %s.", cause)
    else:
        share_prefixes(base)
    return not cause


def obstacle(model: Any, config: Any, lora_dropout: float, longest_row: int) -> str | None:
    """Name what would make sharing inexact for a model without its PEFT wrapper, under this TRL config."""
    dropouts = [lora_dropout, *(module.p for module in model.modules() if isinstance(module, torch.nn.Dropout))]
    dropout = any(dropouts) and not getattr(config, "disable_dropout", False)
    obstacles: dict[str, Any] = {
        "this kind of model": model.base_model is not model.get_decoder() or not supports_flat_pass(model, longest_row),
        "a router's balancing loss, which counts every row's tokens": hasattr(model.config, "output_router_logits"),
        "dropout, which each row draws anew": dropout or getattr(model.config, "attention_dropout", None),
    }
    for option in ("packing", "padding_free", "neftune_noise_alpha", "torch_compile", "use_liger_kernel"):
        obstacles[option] = getattr(config, option, None)
    return next((name for name, present in obstacles.items() if present), None)


def share_prefixes(model: Any) -> None:
    """Make a model's decoder encode a padded batch as its prefix tree, for good: a backward pass may rerun layers."""
    decoder = model.get_decoder()
    AttentionInterface.register(_IMPLEMENTATION, _attention)
    decoder.forward = partial(_forward, decoder.forward, decoder.config._attn_implementation == "eager")
    decoder.config._attn_implementation_internal = _IMPLEMENTATION


@dataclass(frozen=True)
class PrefixTree:
    """A batch's distinct prefixes as nodes. For attention, each branch is cut into segments of one width."""

    tokens: Tensor  # [nodes]
    depths: Tensor  # [nodes]
    nodes: Tensor  # [rows, length]: the node of each position of the padded batch
    queries: Tensor  # [segments, width]: a segment's nodes, the last one repeated as padding
    keys: Tensor  # [segments, depth]: the node at each depth of the row that it lies on
    places: Tensor  # [nodes]: where each stands in the flattened `queries`
    _masks: dict[Any, Tensor] = field(default_factory=dict)

    def mask(self, window: int | None, like: Tensor) -> Tensor:
        """Return the additive mask [segments, 1, width, depth]. All layers share it."""
        if (kind := (window, like.dtype, like.device)) not in self._masks:
            depth = self.keys.shape[1]
            distance = self.depths[self.queries].to(like.device)[..., None] - torch.arange(depth, device=like.device)
            hidden = (distance < 0) | (distance >= (window or depth))
            self._masks[kind] = like.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)[:, None]
        return self._masks[kind]


def prefix_tree(input_ids: Tensor, attention_mask: Tensor) -> PrefixTree:
    """Build the tree of a batch that is padded on the right."""
    ids, lengths = input_ids.cpu().numpy(), attention_mask.sum(dim=1).tolist()
    nodes = np.zeros((len(ids), ids.shape[1] + _KEY_ALIGNMENT), dtype=np.int64)
    branches: list[tuple[int, int, int]] = []  # a row, and the depths from and to which no earlier row has its nodes
    count, last = 0, None
    # In sorted order, no earlier row shares more with a row than the one just before it.
    for row in sorted(range(len(ids)), key=lambda row: ids[row, : lengths[row]].tolist()):
        start, end = 0, lengths[row]
        if last is not None:
            common = min(end, lengths[last])
            start = int(np.cumprod(ids[row, :common] == ids[last, :common]).sum())
            nodes[row, :start] = nodes[last, :start]
        nodes[row, start:end] = np.arange(count, count + end - start)
        if end > start:
            branches.append((row, start, end))
        count, last = count + end - start, row

    width = _segment_width([end - start for _, start, end in branches])
    segments = np.array([(row, first, end) for row, start, end in branches for first in range(start, end, width)])
    rows, ends = segments[:, :1], segments[:, 2:]
    depths = segments[:, 1:2] + np.arange(width)
    real, depths = depths < ends, np.minimum(depths, ends - 1)
    arrays = {
        "tokens": ids[rows, depths][real],
        "depths": depths[real],
        "nodes": nodes[:, : ids.shape[1]],
        "queries": nodes[rows, depths],
        "keys": nodes[rows[:, 0], : -(-max(lengths) // _KEY_ALIGNMENT) * _KEY_ALIGNMENT],
        "places": np.flatnonzero(real),
    }
    tensors = [torch.as_tensor(np.ascontiguousarray(array), device=input_ids.device) for array in arrays.values()]
    return PrefixTree(*tensors)  # type: ignore[arg-type]


def _segment_width(sizes: list[int]) -> int:
    """Return the width that pads least. From the mean size up, segments are at most twice as many as the rows."""
    widths = {size for size in sizes if size * len(sizes) >= sum(sizes)} | {-(-sum(sizes) // len(sizes))}
    return min(sorted(widths), key=lambda width: width * sum(-(-size // width) for size in sizes))


def _forward(stock: Any, eager: bool, input_ids: Tensor, *, attention_mask: Tensor, **options: Any) -> Any:
    tree = prefix_tree(input_ids, attention_mask)
    options |= {"position_ids": tree.depths[None], "use_cache": False, "prefix_tree": tree, "eager": eager}
    output = stock(input_ids=tree.tokens[None], **options)
    output.last_hidden_state = _gather(output.last_hidden_state[0], tree.nodes)
    return output


def _gather(states: Tensor, nodes: Tensor) -> Tensor:
    return states.index_select(0, nodes.flatten().to(states.device)).unflatten(0, nodes.shape)


def _attention(
    _module: Any, query: Tensor, key: Tensor, value: Tensor, _mask: None, *, eager: bool, **options: Any
) -> tuple[Tensor, None]:
    """The function that transformers calls: [1, heads, nodes, dim] in, [1, nodes, heads, dim] out."""
    tree: PrefixTree = options["prefix_tree"]
    queries = _gather(query[0].transpose(0, 1).to(value.dtype), tree.queries).transpose(1, 2)
    # Every row adds to the gradient of the opening's keys, and 16 bits would round each addition.
    pairs = _gather(torch.stack([key[0], value[0]]).permute(2, 0, 1, 3).float(), tree.keys).to(value.dtype)
    keys, values = pairs.permute(2, 0, 3, 1, 4).unbind()
    group = query.shape[1] // key.shape[1]
    mask, scale = tree.mask(options.get("sliding_window"), value), options.get("scaling") or query.shape[-1] ** -0.5
    if eager or options.get("softcap"):  # a group's heads are rows of one product, so their keys are not copied
        scores = queries.reshape(*keys.shape[:2], -1, queries.shape[-1]) @ keys.mT * scale
        if cap := options.get("softcap"):
            scores = (scores / cap).tanh() * cap
        weights = (scores.view(*queries.shape[:3], -1) + mask).softmax(dim=-1, dtype=torch.float32).to(value.dtype)
        output = (weights.view_as(scores) @ values).view(*queries.shape[:3], -1)
    else:
        if group > 1 and query.is_cuda:  # only the CPU's kernel takes groups and a mask
            keys, values, group = keys.repeat_interleave(group, dim=1), values.repeat_interleave(group, dim=1), 1
        with sdpa_kernel(_KERNELS):
            attend = torch.nn.functional.scaled_dot_product_attention
            output = attend(queries, keys, values, mask, scale=scale, enable_gqa=group > 1)
    return _gather(output.transpose(1, 2).flatten(0, 1), tree.places)[None], None
