"""What is asked of a model and what comes back, whether it runs here or behind a server. Free of torch."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Literal, Protocol

from reflectune.common import UserError

Message = dict[str, str]
# too_long: the prompt and its token limit exceed the model's window, so nothing was generated.
Finish = Literal["stop", "length", "too_long"]

DEFAULT_FLOOR = 0.02
LOWEST_FLOOR = 1e-5  # up to 100,000 prefixes at one depth

# What opens a trace, and what the answer follows.
MARKS = {
    "<think>": "</think>",  # DeepSeek, Qwen, OLMo, GLM, SmolLM3, Nemotron and most others
    "[THINK]": "[/THINK]",  # Mistral
    "<|channel>": "<channel|>",  # Gemma 4
    "<|channel|>analysis": "<|channel|>final<|message|>",  # gpt-oss
    " to=self<|message|>": " to=user<|message|>",  # Muse
    "<|content_thinking|>": "<|content_text|>",  # Inkling
    "<seed:think>": "</seed:think>",
    "◁think▷": "◁/think▷",
}
_END_OF_TURN = re.compile(r"(<\|return\|>|<\|end\|>|<turn\|>|<\|eot\|>|<\|end_message\|>)\s*$")
# Decoded without special tokens, gpt-oss's channels leave only their names: "analysisWe need...assistantfinalRome".
# "analysisResult" and "finalScore" are ordinary text, so a lone name counts only where a sentence opens after it.
_SENTENCE = r"(?=(?:We|I|It|The|This|They|There|Let)[ '’]|Need to |User (?:asks|says|wants))"
_BARE_OPENING = f"analysis{_SENTENCE}"
_BARE_CLOSING = rf"\A\s*(?:(?:assistant)?analysis(?s:.*)assistantfinal|final{_SENTENCE})"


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
    # Local weights tell it the text so far after each token of each branch, and how it ended if it has. False ends the
    # branch, as "length". It is called between passes, so it may wait while other threads use the model.
    watch: Callable[[str, Finish | None], bool] | None = field(default=None, compare=False, repr=False)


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


@dataclass(frozen=True)
class LikelyAnswer:
    """A finished, stripped answer, and the probability that a sample is that answer."""

    text: str
    probability: float


@dataclass(frozen=True)
class Leaf:
    """An end of the enumeration's tree: a finished answer, or a prefix that was not followed to its end."""

    tokens: list[int]  # without the stop token
    probability: float
    text: str | None = None  # of a finished answer


@dataclass(frozen=True)
class Enumeration:
    """One prompt's answers, likeliest first and ungrouped. A finished greedy answer is among them, however rare."""

    answers: list[LikelyAnswer]
    greedy: Completion
    greedy_probability: float
    cut_off: float  # the mass that was followed as far as the token limit
    leaves: list[Leaf] = field(default_factory=list)  # only where rivals were asked for

    @property
    def unexplored(self) -> float:
        """The mass of the prefixes that fell below the floor."""
        return max(0.0, 1 - self.cut_off - sum(answer.probability for answer in self.answers))

    @property
    def weighted(self) -> list[tuple[str, float]]:
        return [(answer.text, answer.probability) for answer in self.answers]


class Generator(Protocol):
    def generate(self, requests: Sequence[Request]) -> list[list[Completion]]:
        """Return, for each request, one completion for each of its seeds."""


def check_floor(floor: float) -> None:
    if not (isinstance(floor, int | float) and LOWEST_FLOOR <= floor <= 1):
        raise UserError(f"The floor must be a probability from {LOWEST_FLOOR:g} to 1, such as 0.02 (given {floor!r}).")


def chat_messages(system: str, examples: Sequence[tuple[str, str]], user: str) -> list[Message]:
    """Build a chat from an optional system text, example turns and the user's request."""
    messages = [{"role": "system", "content": system}] if system else []
    for request, reply in examples:
        messages += [{"role": "user", "content": request}, {"role": "assistant", "content": reply}]
    return [*messages, {"role": "user", "content": user}]


@cache
def _patterns(ignored: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str]]:
    marks = {opening: closing for opening, closing in MARKS.items() if opening not in ignored}
    openings = [*(re.escape(mark.strip()) for mark in marks), _BARE_OPENING]
    closings = [*(re.escape(mark.strip()) for mark in marks.values()), _BARE_CLOSING]
    return re.compile("|".join(openings)), re.compile("|".join(closings))


def after_trace(text: str, ignored: tuple[str, ...] = ()) -> str | None:
    """Return what follows a text's last closed trace, or None where it has none. `ignored` are keys of `MARKS`."""
    *traces, answer = _patterns(ignored)[1].split(text)
    return _END_OF_TURN.sub("", answer) if traces else None


def opens_trace(text: str, ignored: tuple[str, ...] = ()) -> bool:
    """Tell whether a reply starts with a trace."""
    return bool(_patterns(ignored)[0].match(text.lstrip()))


def finish_reply(text: str, finish: Finish, *, thinking: bool) -> Completion:
    """Make a completion of raw reply text: a trace is never part of an answer, and an unfinished trace leaves none."""
    after = after_trace(text)
    answer = text if after is None else after
    if opens_trace(answer) or (after is None and thinking and finish == "length"):
        return Completion("", "length")
    return Completion(answer.strip(), finish)
