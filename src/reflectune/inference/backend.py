"""What a model can be asked, whether its weights are here or behind a server."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

from reflectune.inference.generation import Generator, Message

if TYPE_CHECKING:
    from reflectune.inference.loading import LanguageModel


class Backend(Generator, Protocol):
    """A generator that may also give probabilities. Call only what `supports` names; all of that has thinking off."""

    @property
    def supports(self) -> frozenset[str]:
        """Some of "logprobs" (which covers `option_logprobs`), "next_tokens" and "states"."""
        ...

    def logprobs(self, prompts: Sequence[Sequence[Message]], answers: Sequence[str]) -> list[list[float] | None]:
        """Return the log-probability of each token of each answer, without the stop token. None: too long."""
        ...

    def option_logprobs(self, prompts: Sequence[Sequence[Message]], options: Sequence[str]) -> list[list[float] | None]:
        """Return for each prompt the log-probability of the token that tells each option apart. None: too long."""
        ...

    def next_tokens(self, prefixes: Sequence[Sequence[int]], min_prob: float) -> list[dict[int, float]]:
        """Return the tokens that follow each prefix with at least `min_prob`, and their probabilities."""
        ...

    def states(self) -> "LanguageModel":
        """Return the local weights, for what reads layers or attention. They are valid until the next call."""
        ...
