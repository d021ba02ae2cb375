"""The best plain scorer, on stock forward passes: the baseline of `scoring.py`.

Each context is cached once, up to the first token in which its clozes differ. The reference serves all summaries.
Clozes run in padded batches of like length, and the head only where it is read. It also shares the product's cloze
encoding, its weighting of repeated clozes and its distance code, so that a ratio shows the tree alone.
"""

import inspect
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache

from reflectune.inference.engine.attention import shared_length
from reflectune.inference.loading import LanguageModel
from reflectune.scoring.selfreflect import (
    ClozeEncoder,
    ScoreTask,
    TeacherForcedInput,
    contexts_of,
    distances,
    drawn_clozes,
)


@dataclass(frozen=True)
class Tuning:
    """How the clozes of one context are run."""

    attention: str
    batch_size: int


class CachedContext:
    """The keys and values of what a context's clozes have in common."""

    def __init__(self, model: Any, clozes: list[TeacherForcedInput]) -> None:
        self._decoder, self._device = model.get_decoder(), model.device
        self._length = shared_length([cloze.tokens[: -cloze.reads] for cloze in clozes])
        self._argument = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
        self._cache = DynamicCache()
        self._run([torch.as_tensor(clozes[0].tokens[: self._length])], self._cache)

    def read(self, clozes: list[TeacherForcedInput], batch_size: int) -> Tensor:
        """Return the states that predict the clozes' words: [rows, hidden]."""
        order, states = sorted(range(len(clozes)), key=lambda index: len(clozes[index].tokens)), {}
        for start in range(0, len(order), batch_size):
            batch = order[start : start + batch_size]
            cache = DynamicCache()
            for index, layer in enumerate(self._cache.layers):
                keys, values = (part.expand(len(batch), -1, -1, -1) for part in (layer.keys, layer.values))
                cache.update(keys[:, :, :0], values[:, :, :0], index)
                cache.layers[index].keys, cache.layers[index].values = keys, values  # views: nothing is copied yet
            tails = [torch.as_tensor(clozes[index].tokens[self._length :]) for index in batch]
            for index, tail, hidden in zip(batch, tails, self._run(tails, cache), strict=True):
                states[index] = hidden[len(tail) - clozes[index].reads : len(tail)].clone()
        return torch.cat([states[index] for index in range(len(clozes))])

    def _run(self, rows: list[Tensor], cache: Any) -> Tensor:
        # Padding on the right needs no mask: nothing that is read comes after it.
        ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True).long().to(self._device)
        return self._decoder(input_ids=ids, use_cache=True, **{self._argument: cache}).last_hidden_state


def encoded_contexts(
    lm: LanguageModel, task: ScoreTask, settings: Any
) -> tuple[list[list[TeacherForcedInput]], list[int]]:
    """Return the distinct clozes after the reference and after each summary, and how often each occurs."""
    clozes = drawn_clozes(task, settings, 0)[0]
    encoder = ClozeEncoder(lm.chat, list(clozes))
    reference, summaries = contexts_of(task, settings.wording)
    return [encoder.encode(context) for context in (reference, *summaries.values())], list(clozes.values())


@torch.inference_mode()
def plain_scores(lm: LanguageModel, task: ScoreTask, settings: Any, tunings: tuple[Tuning, Tuning]) -> list[float]:
    """Score a task's summaries, with one tuning for the reference and one for the summaries."""
    contexts, counts = encoded_contexts(lm, task, settings)
    states = []
    for index, clozes in enumerate(contexts):
        tuning = tunings[min(index, 1)]
        lm.model.set_attn_implementation(tuning.attention)
        states.append(CachedContext(lm.model, clozes).read(clozes, tuning.batch_size))
    weights = np.repeat(counts, [cloze.reads for cloze in contexts[0]])
    means = distances(lm.model, torch.stack(states), settings.temperature) @ weights / weights.sum()
    scores = dict(zip(dict.fromkeys(task.summaries), means.tolist(), strict=True))
    return [scores[summary] for summary in task.summaries]
