"""EAGLE (arXiv 2509.01564): the score that a model expects to give its own answer, read from several layers.

The costly pass stores every layer's digit logits as a `Rating`, so a change of layers is only arithmetic.
"""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from statistics import fmean

import numpy as np
import torch
from pydantic import BaseModel
from scipy.special import softmax

from reflectune.common import UserError
from reflectune.confidence.estimator import Estimator, Evidence, Item, Passes, as_pairs
from reflectune.inference.engine.decoding import StopRules
from reflectune.inference.engine.reflection import NAME_TOKENS, Layout, reflect
from reflectune.inference.engine.teacher_forcing import ForcedReplies, fitting_chunks, read_rows
from reflectune.inference.generation import Message, Request, chat_messages
from reflectune.inference.loading import LanguageModel, head_logits
from reflectune.settings.protocol import fill
from reflectune.settings.stages import EagleSettings
from reflectune.summaries.prompts import answer_messages

log = logging.getLogger(__name__)

LOW_DIGIT_MASS = 0.5
CHUNK = 256  # prompts whose states, and whose logits over the vocabulary, are held at once


@dataclass(frozen=True)
class Rating:
    """What a model's layers say at the position that predicts its score for an answer."""

    digit_logits: list[list[float]]  # [every block, from the first][scores, from 0]
    digit_mass: float  # the last layer's probability of writing a score at all


class EagleRecord(BaseModel):
    rating: Rating | None


class Eagle(Estimator):
    """EAGLE. Its pass also gives each layer's own score, and the paper's three ablations."""

    needs = frozenset({"states"})

    def measure(self, items: Sequence[Item], passes: Passes, evidence: Sequence[Evidence]) -> None:
        settings = passes.settings.eagle

        def ask(batch: Sequence[Item]) -> list[EagleRecord]:
            return [EagleRecord(rating=one) for one in rate(passes.backend.states(), as_pairs(batch), settings)]

        prompt = settings.model_dump(exclude={"layers", "layer_weights"})
        for one, record in zip(evidence, passes.cached("eagle", EagleRecord, items, ask, eagle=prompt), strict=True):
            if rating := record.rating:
                logits = np.array(rating.digit_logits)
                pooled = _layer_weights(len(logits), settings) @ logits
                one.layers, one.digit_mass = [*map(_expected, logits)], rating.digit_mass
                one.raw |= {self.name: _expected(pooled), "eagle_argmax": _most_likely(pooled)}
                one.raw |= {"last_layer": one.layers[-1], "self_eval": _most_likely(logits[-1])}


class AdapterEagle(Estimator):
    """EAGLE with the adapter on, read at the digit with which it states its answer's share."""

    needs = frozenset({"reflecting"})

    def estimate(self, items: Sequence[Item], passes: Passes) -> list[float | None]:
        if (adapter := passes.reflecting) is None:
            raise UserError(f"{self.name} reads the share that a reflecting adapter states; use eagle for this model.")

        def ask(batch: Sequence[Item]) -> list[EagleRecord]:
            lm = adapter.backend.states()
            layout = Layout(StopRules(lm.chat, lm.model))
            requests = [Request(answer_messages(one, adapter.prompt), [None], NAME_TOKENS, said) for one, said in batch]
            names: list[list[int]] = [[] for _ in batch]
            if adapter.finals:
                names = [layout.first + (own[0].tokens if own else []) for (own,) in reflect(lm, requests, 0, True)]
            prompts = [layout.answered(one) + name + layout.open for one, name in zip(requests, names, strict=True)]
            return [EagleRecord(rating=one) for one in _read_digits(lm, prompts, layout.digits)]

        records = passes.cached("adapter_eagle", EagleRecord, items, ask, adapter=adapter.identity)
        return [eagle_confidence(one.rating, passes.settings.eagle) if one.rating else None for one in records]


def judging_chat(system: str, settings: EagleSettings, pair: tuple[str, str], right: str, wrong: str) -> list[Message]:
    """Return the chat that asks about a question and its answer. Its example turns reply `right` or `wrong`."""

    def turn(question: str, answer: str) -> str:
        return fill(settings.user, question=question, answer=answer.strip(), max_score=settings.max_score)

    examples = [(turn(shown.question, shown.answer), right if shown.correct else wrong) for shown in settings.examples]
    return chat_messages(system, examples, turn(*pair))


def rate(lm: LanguageModel, pairs: Sequence[tuple[str, str]], settings: EagleSettings) -> list[Rating | None]:
    """Ask for a score for each question and answer. None: the prompt exceeds the context length."""
    _layer_weights(lm.model.config.get_text_config().num_hidden_layers, settings)  # refuse a bad layer before the work
    replies, digits = ForcedReplies(lm.chat), [str(score) for score in range(settings.max_score + 1)]
    system = fill(settings.system, max_score=settings.max_score)
    prompts = [replies.before_options(judging_chat(system, settings, pair, digits[-1], "0"), digits) for pair in pairs]
    ratings = _read_digits(lm, prompts, replies.options(digits))
    masses = [rating.digit_mass for rating in ratings if rating]
    if masses and fmean(masses) < LOW_DIGIT_MASS:
        _warn_of_few_digits(lm.model.name_or_path)
    return ratings


def _read_digits(lm: LanguageModel, prompts: Sequence[list[int]], digits: list[int]) -> list[Rating | None]:
    """Read every block's logits for the digit that follows each prompt."""
    blocks = range(1, lm.model.config.get_text_config().num_hidden_layers + 1)
    ratings: list[Rating | None] = [None] * len(prompts)
    for rows in fitting_chunks(lm.window, prompts, CHUNK):
        chunk = [prompts[row] for row in rows]
        states = torch.cat(read_rows(lm, chunk, [[-1]] * len(rows), blocks))  # [prompts, blocks, hidden]
        masses = head_logits(lm, states[:, -1]).softmax(-1)[:, digits].sum(-1).tolist()
        for row, digit_logits, mass in zip(rows, head_logits(lm, states, digits).tolist(), masses, strict=True):
            ratings[row] = Rating(digit_logits, mass)
    return ratings


@cache  # once for a model, not for every batch
def _warn_of_few_digits(model: str) -> None:
    log.warning("%s seldom rates an answer with a digit, so EAGLE may be noise.", model or "The model")


def eagle_confidence(rating: Rating, settings: EagleSettings) -> float:
    """Return the expected score under the chosen layers' mean logits, from 0 to 1."""
    return _expected(_layer_weights(len(rating.digit_logits), settings) @ rating.digit_logits)


def _layer_weights(depth: int, settings: EagleSettings) -> np.ndarray:
    """Return every block's weight, summing to 1: [depth]."""
    layers = settings.layers or range(math.ceil(3 * depth / 5), depth + 1)
    weights = np.zeros(depth)
    for layer, weight in zip(layers, settings.layer_weights or [1.0] * len(layers), strict=True):
        if abs(layer) > depth:
            raise UserError(f"EAGLE's layers name block {layer}, but the model has {depth}; choose from 1 to {depth}.")
        weights[layer - 1 if layer > 0 else layer] += weight
    return weights / weights.sum()


def _expected(logits: np.ndarray) -> float:
    return min(float(softmax(logits) @ np.linspace(0, 1, len(logits))), 1.0)


def _most_likely(logits: np.ndarray) -> float:
    return int(logits.argmax()) / (len(logits) - 1)
