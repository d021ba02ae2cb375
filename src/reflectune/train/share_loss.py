"""An SFT loss for summaries that knows how far a wrong share is from the true one."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import repeat
from typing import Any

from torch import Tensor
from torch.nn import functional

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
    """Cross-entropy, where each digit of a share also pays `distance` times its expected squared error.

    Greedy decoding then moves from the mode of the shares that the model holds possible towards their mean, which a
    proper score rewards. The digits' own cross-entropy counts `weight` times.

    With an `anchor`, the first answer has that weight, and is distilled from the base model where its label agrees.
    """

    def __init__(self, distance: float = 60, weight: float = 2, anchor: float = 0) -> None:
        self._distance, self._weight, self._anchor = distance, weight, anchor

    def __call__(self, batch: LossInputs) -> Tensor:
        digits: list[int] = []  # the places that choose among several shares
        choices: list[tuple[Any, ...]] = []  # at each, every token that can follow, with its squared error
        shares = list(_shares_in(batch.labels.tolist(), batch.tokenizer))
        for start, path in shares:
            for place, node in enumerate(path[:-1], start):
                if len(node.children) > 1:
                    digits.append(place)
                    choices += zip(repeat(place), node.children, node.errors(path[-1].percents[0]))
        places, tokens, errors = ([choice[part] for choice in choices] for part in range(3))
        logprobs = batch.logits.log_softmax(-1)
        # Any other token has the largest error, 1. Were it free, the model would learn to write no share at all.
        expected_error = len(digits) + logprobs[places, tokens].exp() @ (logprobs.new_tensor(errors) - 1)
        losses = functional.nll_loss(logprobs, batch.labels, reduction="none")
        total = losses.sum() + (self._weight - 1) * losses[digits].sum() + self._distance * expected_error
        if self._anchor:
            first, base = _first_answers(batch, [start for start, _ in shares])
            # At a cut-off answer's end the base would go on. With less weight that label loses, and summaries run on.
            held = base.argmax(-1) == batch.labels[first]
            drift = functional.kl_div(logprobs[first[held]], base[held], reduction="sum")
            total = total + self._anchor * (drift + losses[first[~held]].sum()) - losses[first].sum()
        return total


def _first_answers(batch: LossInputs, share_starts: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Return the places of each row's first answer and of its end, and what the base model would write at each.

    Where the base would stop, a summary opens its share.
    """
    rows = batch.rows.tolist()
    first_share = {rows[start]: start for start in reversed(share_starts)}
    places = batch.rows.new_tensor([place for place, row in enumerate(rows) if place <= first_share.get(row, -1)])
    base = batch.base_logits().to(places.device)[places].softmax(-1)
    if share_starts:  # every share opens with the same token
        base[:, int(batch.labels[share_starts[0]])] += base[:, batch.stop_token]
        base[:, batch.stop_token] = 0
    return places, base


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
