"""Weigh an answer's tokens by each head's attention to them, at the end of the true-or-false prompt."""

import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from scipy.special import softmax

from reflectune.confidence.prompts import VERDICTS, true_or_false_chat
from reflectune.inference.forcing import ForcedReplies, fitting_chunks, shared_length
from reflectune.settings.confidence import ConfidenceSettings

if TYPE_CHECKING:
    from reflectune.inference.loading import LanguageModel

log = logging.getLogger(__name__)

_CHUNK = 256  # prompts that share one encoding of the example turns

Logprobs = Sequence[Sequence[float] | None]


def p_true_and_heads(
    lm: "LanguageModel", pairs: Sequence[tuple[str, str]], logprobs: Logprobs, settings: ConfidenceSettings
) -> tuple[list[float | None], list[list[float] | None]]:
    """Return P(true), and every head's CSL, layer after layer. None: no `logprobs`, or past the context length."""
    from reflectune.inference.attention import last_tokens
    from reflectune.inference.tree import head_logits

    if len(pairs) != len(logprobs):
        raise ValueError("each pair needs its log-probabilities")
    replies = ForcedReplies(lm.chat)
    prompts = [replies.before_options(true_or_false_chat(pair, settings), VERDICTS) for pair in pairs]
    tokens = replies.options(VERDICTS)
    truths: list[float | None] = [None] * len(pairs)
    heads: list[list[float] | None] = [None] * len(pairs)
    for rows in fitting_chunks(lm.window, prompts, _CHUNK):
        for index, last in last_tokens(lm, [prompts[row] for row in rows]):
            row = rows[index]
            truths[row] = float(softmax(head_logits(lm, last.state[None], tokens)[0].tolist())[0])
            if (values := logprobs[row]) and len(last.attention) and lm.chat.tokenizer.is_fast:
                shares = _alignment(replies, pairs[row], settings)[: last.attention.shape[1]]
                heads[row] = _weighted(last.attention[:, : len(shares)].double().numpy() @ shares, values)
    if any(truth is not None and values for truth, values in zip(truths, logprobs, strict=True)) and not any(heads):
        log.warning("CSL is left out: it needs a model with attention, and a tokenizer that gives character offsets.")
    return truths, heads


def _alignment(replies: ForcedReplies, pair: tuple[str, str], settings: ConfidenceSettings) -> np.ndarray:
    """Share each judged token among the written tokens that hold its characters: [prompt tokens, answer tokens].

    An answer that opened a reply follows a space in the judging prompt, so its tokens there can be other ones.
    """
    question, answer = pair
    text, *probes = (replies.chat.render(true_or_false_chat((question, said), settings)) for said in (answer, "a", "b"))
    judged = np.array(replies.offsets(text, origin=shared_length(probes)))
    written = np.array(replies.spans(answer.strip())).clip(min=0)
    overlap = (np.minimum(judged[:, 1:], written[:, 1]) - np.maximum(judged[:, :1], written[:, 0])).clip(min=0)
    return overlap / overlap.sum(axis=1, keepdims=True).clip(min=1)


def _weighted(attention: np.ndarray, logprobs: Sequence[float]) -> list[float]:
    """Return each head's confidence from its attention to the answer: [heads, answer tokens]."""
    if attention.shape[1] != len(logprobs):
        raise ValueError("the log-probabilities are not those of this answer under this tokenizer")
    attention[attention.sum(axis=1) == 0] = 1  # a head whose window ends short of the answer favours no token
    weights = attention / attention.sum(axis=1, keepdims=True)
    return [float(value) for value in np.exp(weights @ np.array(logprobs))]
