"""The backend of local weights."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from reflectune.inference.generation import Completion, Generator, Message, Request, Thinking
from reflectune.inference.logprobs import answer_logprobs, next_tokens, option_logprobs

if TYPE_CHECKING:
    from reflectune.inference.loading import LanguageModel


@dataclass(frozen=True)
class LocalBackend:
    """Fetches its model for every call, so that backends with and without an adapter can share one copy."""

    fetch: Callable[[bool], "LanguageModel"]  # takes whether the model is to think
    thinking_tokens: int = 0  # none where it does not
    supports = frozenset({"logprobs", "next_tokens", "states"})

    @classmethod
    def of(cls, lm: "LanguageModel") -> "LocalBackend":
        """Wrap a model that is loaded already."""
        return cls(lambda _thinking: lm)

    def generate(self, requests: Sequence[Request]) -> list[list[Completion]]:
        """Return, for each request, one completion for each of its seeds."""
        from reflectune.inference.sampler import Sampler

        sampler: Generator = Sampler(self.fetch(self.thinking_tokens > 0))
        return Thinking(sampler, self.thinking_tokens).generate(requests)

    def logprobs(self, prompts: Sequence[Sequence[Message]], answers: Sequence[str]) -> list[list[float] | None]:
        """Return the log-probability of each token of each answer."""
        return answer_logprobs(self.states(), prompts, answers)

    def option_logprobs(self, prompts: Sequence[Sequence[Message]], options: Sequence[str]) -> list[list[float] | None]:
        """Return for each prompt the log-probability of the token that tells each option apart."""
        return option_logprobs(self.states(), prompts, options)

    def next_tokens(self, prefixes: Sequence[Sequence[int]], min_prob: float) -> list[dict[int, float]]:
        """Return the likely tokens after each prefix."""
        return next_tokens(self.states(), prefixes, min_prob)

    def states(self) -> "LanguageModel":
        """Return the weights, with thinking off."""
        return self.fetch(False)
