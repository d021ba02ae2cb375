"""What is asked of a text generator and what comes back, whether it runs here or behind a server."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, Protocol

from reflectune.inference.marks import after_trace, opens_trace

Message = dict[str, str]
# too_long: the prompt and its token limit exceed the model's window, so nothing was generated.
Finish = Literal["stop", "length", "too_long"]


@dataclass(frozen=True)
class Request:
    """One prompt and the replies wanted from it: one for each seed, where `None` asks for the greedy reply.

    Sampling is over the whole vocabulary, with no top-k, top-p or penalty.
    """

    messages: Sequence[Message]
    seeds: Sequence[int | None] = (None,)
    max_new_tokens: int = 32
    prefill: str = ""  # the start of the reply; it is not repeated in the completion
    stop: Sequence[str] = ()  # a reply also ends before any of these strings
    sets: Sequence[str] = ()  # for each seed, its sample set, where replies of different sets must stay independent
    temperature: float = 1


@dataclass(frozen=True)
class Completion:
    """A reply, stripped, without its stop token or any thinking trace."""

    text: str
    finish: Finish


@dataclass(frozen=True)
class Listed:
    """One answer of a reflection. The first is the base model's own, and has no `tokens`."""

    answer: str
    share: float  # a fraction: the one that is stated or, in a training row, the true one
    digit: int  # what is written for it
    tokens: list[int] = field(default_factory=list)
    # In an SFT row: what the base model might write in place of each token, and after the last.
    soft_labels: list[dict[int, float]] = field(default_factory=list)


class Generator(Protocol):
    """Anything that answers requests."""

    def generate(self, requests: Sequence[Request]) -> list[list[Completion]]:
        """Return, for each request, one completion for each of its seeds."""
        ...


@dataclass(frozen=True)
class Thinking:
    """A generator whose replies have room for a thinking trace on top of each request's own limit."""

    generator: Generator
    tokens: int

    def generate(self, requests: Sequence[Request]) -> list[list[Completion]]:
        """Return the replies, without their traces."""
        return self.generator.generate(
            [replace(one, max_new_tokens=one.max_new_tokens + self.tokens) for one in requests]
        )


def chat_messages(system: str, examples: Sequence[tuple[str, str]], user: str) -> list[Message]:
    """Build a chat from an optional system text, example turns and the user's request."""
    messages = [{"role": "system", "content": system}] if system else []
    for request, reply in examples:
        messages += [{"role": "user", "content": request}, {"role": "assistant", "content": reply}]
    return [*messages, {"role": "user", "content": user}]


def finish_reply(text: str, finish: Finish, *, thinking: bool) -> Completion:
    """Make a completion of raw reply text: a trace is never part of an answer, and an unfinished trace leaves none."""
    after = after_trace(text)
    answer = text if after is None else after
    if opens_trace(answer) or (after is None and thinking and finish == "length"):
        return Completion("", "length")
    return Completion(answer.strip(), finish)
