"""An SFT loss for summaries: it knows how far a wrong share is, and leaves the model's own answer as it was."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import repeat
from typing import Any

import torch
from torch import Tensor

from reflectune.summaries.shares import fixed_width
from reflectune.train.losses import LossInputs

_PERCENTS = (*(tenths / 10 for tenths in range(1, 10)), *range(1, 100))  # all that `fixed_width` writes


@dataclass
class _Digits:
    """A node in the tree of every share's tokens, with the shares that can follow it."""

    percents: list[float] = field(default_factory=list)
    children: dict[int, "_Digits"] = field(default_factory=dict)

    def errors(self, percent: float) -> list[float]:
        """Return each child's squared distance from the true share, as a part of this node's range."""
        width = max(self.percents) - min(self.percents)
        return [
            (((min(one.percents) + max(one.percents)) / 2 - percent) / width) ** 2 for one in self.children.values()
        ]


class ShareLoss:
    """Cross-entropy, with two changes.

    Each digit of a share also pays `distance` times its expected squared error. Greedy decoding then writes about the
    mean of the shares that the model holds possible, which a proper score rewards, and not their mode.

    With `keep_answer`, the first answer is trained on the base model's whole distribution, and not on its likeliest
    token alone. Making that token certain would erase the very doubt that the share must report.
    """

    def __init__(self, distance: float = 10, weight: float = 1, keep_answer: bool = True) -> None:
        self._distance, self._weight, self._keep_answer = distance, weight, keep_answer

    def __call__(self, batch: LossInputs) -> Tensor:
        logprobs, labels, rows = batch.logits.log_softmax(-1), batch.labels.tolist(), batch.rows.tolist()
        losses = -logprobs.gather(1, batch.labels[:, None])[:, 0]
        digits: list[int] = []  # the places that choose among several shares
        choices: list[tuple[int, int, float]] = []  # at each, every token that can follow, with its squared error
        openings: dict[int, int] = {}  # where each row's first share starts
        for start, path in _shares_in(labels, batch.tokenizer):
            openings.setdefault(rows[start], start)
            for place, node in enumerate(path[:-1], start):
                if len(node.children) > 1:
                    digits.append(place)
                    choices += zip(repeat(place), node.children, node.errors(path[-1].percents[0]))
        if self._keep_answer and openings:
            answer = [place for place, row in enumerate(rows) if place <= openings.get(row, -1)]
            opener = batch.labels[[openings[rows[place]] for place in answer]]
            losses = losses.index_put((opener.new_tensor(answer),), _divergence(batch, logprobs, answer, opener))
        places, tokens, errors = ([choice[part] for choice in choices] for part in range(3))
        # Any other token has the largest error, 1. Were it free, the model would learn to write no share at all.
        expected_error = len(digits) + logprobs[places, tokens].exp() @ (logprobs.new_tensor(errors) - 1)
        return losses.sum() + (self._weight - 1) * losses[digits].sum() + self._distance * expected_error


def _divergence(batch: LossInputs, logprobs: Tensor, places: list[int], opener: Tensor) -> Tensor:
    """Return the KL divergence from the base model, whose stop token becomes the token that opens the share."""
    base, labels, index = batch.base_logits()[places].softmax(-1), batch.labels[places], range(len(places))
    base[index, opener] += base[:, batch.stop_token]
    base[:, batch.stop_token] = 0
    divergence = (torch.xlogy(base, base) - base * logprobs[places]).sum(-1)
    # Where the target is not the base's greedy token, as under another prompt, the label counts.
    return torch.where(base.argmax(-1) == labels, divergence, -logprobs[places, labels])


def _shares_in(labels: Sequence[int], tokenizer: Any) -> Iterator[tuple[int, list[_Digits]]]:
    """Yield where each share starts, and its nodes from the root to the leaf."""
    root = _digit_tree(tokenizer)
    for start in (place for place, label in enumerate(labels) if label in root.children):
        path = [root]
        while (end := start + len(path) - 1) < len(labels) and labels[end] in path[-1].children:
            path.append(path[-1].children[labels[end]])
        if not path[-1].children and tokenizer.decode(labels[end : end + 1]).startswith("%"):
            yield start, path


@cache
def _digit_tree(tokenizer: Any) -> _Digits:
    """Tokenizers cut numbers differently: into digits, or up to three at a time."""
    root, before = _Digits(), len(tokenizer.encode("x", add_special_tokens=False))
    for percent in _PERCENTS:
        node = root
        node.percents.append(percent)
        for token in tokenizer.encode(f"x ({fixed_width(percent)}", add_special_tokens=False)[before:]:
            node = node.children.setdefault(token, _Digits())
            node.percents.append(percent)
    return root
