"""The probability that a model gives to the tokens of a given answer, to given options, and to what may come next."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from reflectune.inference.forcing import ForcedReplies, fitting_chunks
from reflectune.inference.generation import Message

if TYPE_CHECKING:
    from torch import Tensor

    from reflectune.inference.loading import LanguageModel

_CHUNK = 64  # answers whose states are held at once
_HEAD_ROWS = 256  # positions whose logits over the vocabulary are held at once


def answer_logprobs(
    lm: "LanguageModel", prompts: Sequence[Sequence[Message]], answers: Sequence[str]
) -> list[list[float] | None]:
    """Return the log-probability of each token of each answer, with thinking off and without the stop token.

    An empty answer has no tokens. None: the prompt and the answer exceed the model's window.
    """
    import torch  # here, so that stored log-probabilities are read without it

    from reflectune.inference.tree import head_logits, read_rows

    replies = ForcedReplies(lm.chat)
    encoded = [replies.encode(prompt, answer.strip()) for prompt, answer in zip(prompts, answers, strict=True)]
    found: list[list[float] | None] = [None if tokens[start:] else [] for tokens, start in encoded]
    for chunk in fitting_chunks(lm.window, [tokens for tokens, _ in encoded], _CHUNK):
        spoken = {row: encoded[row] for row in chunk if found[row] is None}
        if not spoken:
            continue
        sequences = [tokens[:-1] for tokens, _ in spoken.values()]
        positions = [list(range(start - 1, len(tokens) - 1)) for tokens, start in spoken.values()]
        states = torch.cat(read_rows(lm, sequences, positions))[:, 0]  # [answer tokens, hidden]
        targets = torch.tensor([token for tokens, start in spoken.values() for token in tokens[start:]])
        parts = []
        for part, wanted in zip(states.split(_HEAD_ROWS), targets.split(_HEAD_ROWS), strict=True):
            logprobs = head_logits(lm, part).log_softmax(-1)
            parts.append(logprobs.gather(1, wanted[:, None].to(logprobs.device))[:, 0])
        for row, values in zip(spoken, torch.cat(parts).split([len(read) for read in positions]), strict=True):
            found[row] = values.tolist()
    return found


def option_logprobs(
    lm: "LanguageModel", prompts: Sequence[Sequence[Message]], options: Sequence[str]
) -> list[list[float] | None]:
    """Return for each prompt the log-probability of the token that tells each option apart. None: too long."""
    replies = ForcedReplies(lm.chat)
    tokens = replies.options(options)
    found: list[list[float] | None] = [None] * len(prompts)
    for row, logprobs in _following(lm, [replies.before_options(prompt, options) for prompt in prompts]):
        found[row] = logprobs[tokens].tolist()
    return found


def next_tokens(lm: "LanguageModel", prefixes: Sequence[Sequence[int]], min_prob: float) -> list[dict[int, float]]:
    """Return the tokens that follow each prefix with at least `min_prob`. A prefix that is too long has none."""
    found: list[dict[int, float]] = [{} for _ in prefixes]
    for row, logprobs in _following(lm, prefixes):
        probabilities = logprobs.exp()
        likely = (probabilities >= min_prob).nonzero()[:, 0]
        found[row] = dict(zip(likely.tolist(), probabilities[likely].tolist(), strict=True))
    return found


def _following(lm: "LanguageModel", prefixes: Sequence[Sequence[int]]) -> Iterator[tuple[int, "Tensor"]]:
    """Yield the index of each prefix that fits, and the next token's log-probabilities: [vocabulary]."""
    import torch

    from reflectune.inference.tree import head_logits, read_rows

    for rows in fitting_chunks(lm.window, prefixes, _HEAD_ROWS):
        states = torch.cat(read_rows(lm, [prefixes[row] for row in rows], [[-1]] * len(rows)))[:, 0]
        yield from zip(rows, head_logits(lm, states).log_softmax(-1), strict=True)
