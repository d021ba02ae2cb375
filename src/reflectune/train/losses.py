"""What an SFT loss is given, and the default one. `settings.training.LOSSES` lists the built-ins."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.nn import functional


@dataclass(frozen=True)
class LossInputs:
    """The trained tokens of one batch. A loss returns its sum over them, which the trainer divides by their count."""

    logits: Tensor  # [tokens, vocabulary], in float32
    labels: Tensor  # [tokens]: the token that each row of `logits` should predict
    rows: Tensor  # [tokens]: each token's training row, from 0. A row's tokens are contiguous and in order.
    tokenizer: Any
    stop_token: int  # the last label of every row
    base_logits: Callable[[], Tensor]  # `logits` with the adapter off, without gradient; the first call costs a pass


def cross_entropy(batch: LossInputs) -> Tensor:
    """The negative log-likelihood. As `sft.loss` it runs in TRL's fused head, which never holds all logits."""
    return functional.cross_entropy(batch.logits, batch.labels, reduction="sum")
