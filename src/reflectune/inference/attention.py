"""Read what a sequence's last token attends to, without forming the attention of any other position."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from reflectune.inference.flat import input_device, supports_flat_pass
from reflectune.inference.forcing import shared_length
from reflectune.inference.loading import LanguageModel
from reflectune.inference.parts import evaluating

_BATCH_TOKENS = 2048  # tokens in the cache at once


@dataclass(frozen=True)
class LastToken:
    """What a model computes at a sequence's last position."""

    attention: torch.Tensor  # [heads of all attention layers, sequence length], float32 on the CPU
    state: torch.Tensor  # [hidden], after the final norm


def last_tokens(lm: LanguageModel, sequences: Sequence[Sequence[int]]) -> Iterator[tuple[int, LastToken]]:
    """Yield each sequence's index and its last position, in any order. Each sequence has two tokens or more."""
    longest = max(map(len, sequences), default=0)
    window = getattr(lm.model.config.get_text_config(), "sliding_window", None)
    if (window and window <= longest) or not supports_flat_pass(lm.model, longest):
        # Padding would count towards a sliding window, and enter a recurrent state.
        for row, sequence in enumerate(sequences):
            yield row, _read_batch(lm.model, None, 0, [sequence])[0]
        return
    shared = shared_length([sequence[:-2] for sequence in sequences])
    opening = _run(lm.model, [sequences[0][:shared]], None).cache if shared else None
    rows = sorted(range(len(sequences)), key=lambda row: -len(sequences[row]))
    while rows:
        width = len(sequences[rows[0]])
        # A batch takes rows that are at most a sixth padding.
        shortest = width - (width - shared) // 6
        batch = [row for row in rows[: max(1, _BATCH_TOKENS // width)] if len(sequences[row]) >= shortest]
        rows = rows[len(batch) :]
        yield from zip(batch, _read_batch(lm.model, opening, shared, [sequences[row] for row in batch]), strict=True)


def _run(model: Any, tokens: Sequence[Sequence[int]], cache: Any, **options: Any) -> Any:
    input_ids = torch.tensor(tokens, device=input_device(model))
    with evaluating(model):
        return model.get_decoder()(input_ids=input_ids, cache=cache, use_cache=True, **options)


def _read_batch(model: Any, opening: Any, shared: int, sequences: Sequence[Sequence[int]]) -> list[LastToken]:
    """Run all but the last tokens, padded on the right, after the cached opening. Then run the last tokens alone."""
    width = max(map(len, sequences))
    cache = copy.deepcopy(opening)
    if cache is not None:
        cache.batch_repeat_interleave(len(sequences))
    bodies = [[*sequence[shared:-1], *[0] * (width - len(sequence))] for sequence in sequences]
    cache = _run(model, bodies, cache).cache
    positions = torch.tensor([[len(sequence) - 1] for sequence in sequences], device=input_device(model))
    real = torch.arange(width, device=input_device(model)) < positions  # [sequences, width]
    real[:, -1] = True
    usual = model.config._attn_implementation
    model.set_attn_implementation("eager")  # the only kind that returns its weights
    try:
        last = [sequence[-1:] for sequence in sequences]
        output = _run(model, last, cache, attention_mask=real.long(), position_ids=positions, output_attentions=True)
    finally:
        model.set_attn_implementation(usual)
    # Each layer gives [sequences, heads, 1, keys]; a sliding layer has only the latest keys.
    layers = [layer[:, :, 0].float().cpu() for layer in getattr(output, "attentions", None) or () if layer is not None]
    padded = [torch.nn.functional.pad(layer, (width - layer.shape[-1], 0)) for layer in layers]
    attention = torch.cat([torch.zeros(len(sequences), 0, width), *padded], dim=1)
    states = output.last_hidden_state[:, -1]
    return [LastToken(heads[:, seen], state) for heads, seen, state in zip(attention, real.cpu(), states, strict=True)]
