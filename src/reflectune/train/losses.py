"""What an SFT loss is given, and the built-in ones. `settings.training.LOSSES` lists them."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any

from torch import Tensor
from torch.nn import functional

from reflectune.common import UserError
from reflectune.inference.engine.reflection import DIGIT_SHARES

NEEDS_REFLECTIONS = (
    "The share loss trains reflections, and these rows are whole summaries; unset sft.loss, or train with the exact "
    "teacher and summarize.reflect on."
)


@dataclass(frozen=True)
class ReflectionLabels:
    """What a batch of reflections knows beyond one label for each token."""

    tokens: Tensor  # [tokens, choices]: all that the base model might write there, padded
    weights: Tensor  # [tokens, choices]: their probabilities; 0 throughout at a share's digit
    shares: Tensor  # [tokens]: at a share's digit the true share, and elsewhere below 0
    digits: list[int]  # the tokens 0 to 9


@dataclass(frozen=True)
class LossInputs:
    """The trained tokens of one batch. A loss returns its sum over them, which the trainer divides by their count."""

    logits: Tensor  # [tokens, vocabulary], in float32
    labels: Tensor  # [tokens]: the token that each row of `logits` should predict
    rows: Tensor  # [tokens]: each token's training row, from 0. A row's tokens are contiguous and in order.
    tokenizer: Any
    stop_token: int  # what ends a reply
    base_logits: Callable[[], Tensor]  # `logits` with the adapter off, without gradient; the first call costs a pass
    reflection: ReflectionLabels | None = None  # None: the rows are whole summaries


def cross_entropy(batch: LossInputs) -> Tensor:
    """The negative log-likelihood. As `sft.loss` it runs in TRL's fused head, which never holds all logits."""
    return functional.cross_entropy(batch.logits, batch.labels, reduction="sum")


@dataclass(frozen=True)
class ShareLoss:
    """Cross-entropy on a reflection's soft labels, plus `distance` times the squared error of each stated share."""

    VERSION = 2  # raise it with any change to the loss or its labels, so that no earlier adapter counts as finished

    distance: float = 30

    @classmethod
    def settings(cls, options: dict[str, Any]) -> dict[str, Any]:
        """Return what determines the loss under `plugins.share`: its version, and every option."""
        if unknown := sorted(options.keys() - {field.name for field in fields(cls)}):
            raise UserError(f"The share loss has no option plugins.share.{unknown[0]}; remove it.")
        loss = cls(**options)
        if not (isinstance(loss.distance, int | float) and loss.distance >= 0):
            raise UserError(f"plugins.share.distance must be a number, 0 or more (given {loss.distance!r}).")
        return {"version": cls.VERSION, **vars(loss)}

    def __call__(self, batch: LossInputs) -> Tensor:
        if (labels := batch.reflection) is None:
            raise UserError(NEEDS_REFLECTIONS)
        logprobs, rated = batch.logits.log_softmax(-1), labels.shares >= 0
        naming = -(logprobs.gather(1, labels.tokens) * labels.weights).sum()
        return naming + self.of_digits(logprobs[:, labels.digits][rated], labels.shares[rated]).sum()

    def of_digits(self, logprobs: Tensor, shares: Tensor) -> Tensor:
        """Return the loss of each share, from the digits' log-probabilities [shares, 10] and the true shares.

        The label is spread over the two nearest digits, so that its mean is the true share.
        """
        values = logprobs.new_tensor(DIGIT_SHARES)
        reached = ((shares[:, None] - values[:-1]) / values.diff()).clamp(0, 1)  # of each step from digit to digit
        label = functional.pad(reached, (1, 0), value=1) - functional.pad(reached, (0, 1))
        error = (logprobs.softmax(-1) * values).sum(-1) - shares
        return -(label * logprobs).sum(-1) + self.distance * error**2
