"""Weigh the tokens of a summary's percentages in the SFT loss, where they are few and the answers' are noisy."""

from typing import Any

import torch

_MOST_DIGITS = 3


class ShareWeights:
    """Finds the digits before each percent sign, and the sign itself, which tells 10 from 100."""

    def __init__(self, tokenizer: Any, weight: float) -> None:
        texts = tokenizer.batch_decode([[token] for token in range(len(tokenizer))])
        self._digits = torch.tensor([text.isdecimal() for text in texts])
        self._signs = torch.tensor([text.startswith("%") for text in texts])
        self._weight = weight

    def __call__(self, tokens: torch.Tensor) -> torch.Tensor:
        """Return the weight of each token of a batch."""
        digits, signs = (table.to(tokens.device)[tokens] for table in (self._digits, self._signs))
        signs[:, 0] = False
        marked = signs & digits.roll(1, dims=1)
        for _ in range(_MOST_DIGITS):
            marked |= digits & marked.roll(-1, dims=1)
        return torch.where(marked, self._weight, 1.0)
