"""Answer, then reflect: an adapter continues the base model's answer with its share, and then with alternatives.

    Canberra (7)
    assistant
    Sydney (2)
    assistant
    Melbourne (0)

After a whole reply, such as a sentence or a chain of reasoning, the first line too follows `assistant`, and the adapter
writes the name of the reply's final answer there.

Decoding departs from plain generation in three ways. The punctuation is forced, so every reflection can be read. A
share is the expectation over its digit's distribution, since a proper score wants the mean and not the mode. And an
alternative may not open as an earlier answer did.
"""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import numpy as np
from torch import Tensor

from reflectune.common import UserError
from reflectune.inference.engine.attention import shared_length
from reflectune.inference.engine.decoding import Branch, Job, StopRules, decode, finite
from reflectune.inference.engine.teacher_forcing import ForcedReplies
from reflectune.inference.generation import Listed, Request
from reflectune.inference.loading import LanguageModel, float32_logits

DIGIT_SHARES = (0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.95)
# Untrained, SmolLM2 recalls its second choice after a line break in 0% of cases, and after a new assistant turn in 33%.
OPEN, CLOSE, NEXT = " (", ")", "\nassistant\n"
TOP_TOKENS = 20  # that an alternative's token is chosen among: as many as a stock server reports
NAME_TOKENS = 12  # of a final answer's name
_ROWS = 256  # reflections in a batch
_WRITTEN = re.compile(r"(.*?) ?\((\d)\)", re.DOTALL)


def nearest_digit(share: float) -> int:
    return int(np.abs(np.array(DIGIT_SHARES) - share).argmin())


def reflection_text(listed: Sequence[Listed]) -> str:
    return NEXT.join(f"{one.answer}{OPEN}{one.digit}{CLOSE}" for one in listed)


def read_reflection(answer: str, continuation: str) -> list[Listed]:
    """Read freely generated text, each share as its digit says. Text in any other layout gives no answers."""
    parts = [_WRITTEN.fullmatch(part) for part in continuation.strip().split(NEXT)]
    found = [(part[1].strip(), int(part[2])) for part in parts if part]
    if len(found) < len(parts) or found[0][0] or not all(name for name, _ in found[1:]):
        return []
    return [Listed(name or answer, DIGIT_SHARES[digit], digit) for name, digit in found]


class Layout:
    """A reflection's punctuation as one tokenizer cuts it, and the rules for its alternatives."""

    def __init__(self, stop_rules: StopRules) -> None:
        self.chat, self._stops = stop_rules.chat, stop_rules.stop_tokens
        self.replies = ForcedReplies(self.chat)
        self.opening = cache(self._opening)
        self.piece = cache(lambda token: str(self.chat.tokenizer.decode([token])))
        self.open = self._after("x", OPEN)
        digits = [self._after(f"x{OPEN}", str(digit)) for digit in range(len(DIGIT_SHARES))]
        if any(len(tokens) != 1 for tokens in digits):
            name = self.chat.tokenizer.name_or_path
            raise UserError(f"The tokenizer of {name} has no token for each digit; set summarize.reflect to false.")
        self.digits = [token for (token,) in digits]
        self.first, self.next = self._after("x", NEXT), self._after(f"x{OPEN}0", CLOSE + NEXT)
        self.end = [*self._after(f"x{OPEN}0", CLOSE), stop_rules.end_of_reply]

    def answered(self, request: Request) -> list[int]:
        """Return the tokens of the chat up to the end of the base model's answer, which is the request's `prefill`."""
        return self.replies.encode(request.messages, request.prefill)[0]

    def name(self, answer: str) -> list[int]:
        """Return an answer's tokens at the start of a line."""
        return self._after(f"x{NEXT}", answer)

    def ends_name(self, token: int) -> bool:
        """Tell whether an alternative ends before this token."""
        return token in self._stops or "(" in self.piece(token) or "\n" in self.piece(token)

    def plain(self, tokens: Sequence[int]) -> str:
        """Return the start of a name as it is compared with openings."""
        return "".join(map(self.piece, tokens)).strip().lower()

    def allows(self, name: Sequence[int], token: int, openings: Collection[str]) -> bool:
        """Tell whether a token may follow the start of a name."""
        return bool(name) if self.ends_name(token) else self.plain([*name, token]) not in {"", *openings}

    def _opening(self, answer: str) -> str:
        """Return what no later answer may open with: its first token that is not blank, or its first number."""
        tokens, start = self.replies.encode([{"role": "user", "content": "?"}], answer)
        number = re.match(r"\d+", answer)
        return number[0] if number else next(filter(None, (self.plain([token]) for token in tokens[start:])), "")

    def _after(self, before: str, text: str) -> list[int]:
        tokens = self.chat.tokenize(before + text)
        return tokens[shared_length([tokens, self.chat.tokenize(before)]) :]


@dataclass(eq=False)
class _Job(Job):
    layout: Layout
    alternatives: int
    name_tokens: int
    finals: bool

    def root(self) -> "_Reflection":
        return _Reflection(self, super().root().streams, answer=None if self.finals else self.request.prefill)


@dataclass(eq=False)
class _Reflection(Branch):
    """A reflection in the making. After its tokens so far it reads the share of `answer`, or else names one."""

    listed: list[Listed] = field(default_factory=list)
    name: list[int] = field(default_factory=list)
    answer: str | None = None


def reflect(
    lm: LanguageModel, requests: Sequence[Request], alternatives: int, finals: bool = False
) -> list[list[list[Listed]]]:
    """Return, for each request and each of its seeds, the answers with their shares; none past the context length.

    A request's `prefill` is the base model's answer or, with `finals`, its whole reply. `max_new_tokens` limits a name.
    """
    stop_rules = StopRules(lm.chat, lm.model)
    layout, jobs = Layout(stop_rules), []
    for request in requests:
        prompt = [*layout.answered(request), *(layout.first if finals else layout.open)]
        longest = 1 + (finals + alternatives) * (len(layout.next) + request.max_new_tokens + len(layout.open) + 1)
        whole, seeds = replace(request, max_new_tokens=longest), list(dict.fromkeys(request.seeds))
        jobs.append(_Job(whole, prompt, seeds, stop_rules, layout, alternatives, request.max_new_tokens, finals))
    decode(lm, jobs, _extend, _ROWS)
    return [[job.replies.get(seed, []) for seed in job.request.seeds] for job in jobs]


def _extend(model: Any, branches: Sequence[Any], states: Tensor) -> list[Branch]:
    """Give each reflection its next tokens, from its state [reflections, hidden]. Returns those that go on."""
    layout: Layout = branches[0].job.layout
    rating = [row for row, one in enumerate(branches) if one.answer is not None]
    naming = [row for row, one in enumerate(branches) if one.answer is None]
    grown: dict[int, list[_Reflection]] = {row: [one] for row, one in enumerate(branches)}
    if rating:
        chances = finite(float32_logits(model, states[rating], layout.digits)).softmax(-1).cpu().numpy()
        grown |= {row: _with_share(branches[row], own) for row, own in zip(rating, chances, strict=True)}
    if naming:
        top = finite(float32_logits(model, states[naming])).topk(TOP_TOKENS)
        for row, tokens, logits in zip(naming, top.indices.tolist(), top.values.cpu().numpy(), strict=True):
            _add_to_name(branches[row], tokens, logits)
    return [replace(one, parent=row) for row, own in grown.items() for one in own]


def _with_share(one: Any, chances: np.ndarray) -> list[_Reflection]:
    """List the answer. Seeds share a branch up to the first share, and each then has its own."""
    job, digit = one.job, int(chances.argmax())
    listed = [*one.listed, Listed(one.answer, float(chances @ DIGIT_SHARES), digit, one.name)]
    if len(listed) > job.alternatives:
        job.replies.update(dict.fromkeys(one.streams, listed))
        return []
    tokens = [*one.tokens, job.layout.digits[digit], *job.layout.next]
    return [_Reflection(job, {seed: stream}, tokens, 0, listed) for seed, stream in one.streams.items()]


def _add_to_name(one: Any, tokens: list[int], logits: np.ndarray) -> None:
    """Take the likeliest token that is allowed or, for a seed's alternative, draw one. At its end, open its share."""
    layout, stream = one.job.layout, next(iter(one.streams.values())) if one.listed else None
    openings = {layout.opening(earlier.answer) for earlier in one.listed}
    order = np.argsort(-logits - (0 if stream is None else stream.gumbel(size=len(logits))), kind="stable")
    token = next((tokens[place] for place in order if layout.allows(one.name, tokens[place], openings)), None)
    if token is not None and not layout.ends_name(token) and len(one.name) < one.job.name_tokens:
        one.name, one.tokens = [*one.name, token], [*one.tokens, token]
        return
    # Where the bracket is a space and a parenthesis, the model has written the space already.
    written = len(layout.open) > 1 and one.name[-1:] == layout.open[:1]
    one.name, one.tokens = one.name[: len(one.name) - written], [*one.tokens, *layout.open[written:]]
    one.answer = layout.chat.tokenizer.decode(one.name, skip_special_tokens=True).strip()
