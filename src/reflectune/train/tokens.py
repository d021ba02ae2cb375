"""Training rows as tokens: the sampler's own prompt, the completion and one stop token.

TRL would render each whole conversation, which trains on whatever a template writes after the stop token and, with a
thinking template, on a prompt that inference never sees.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from reflectune.inference.chat import Chat
from reflectune.inference.generation import Listed, Message, Request
from reflectune.inference.reflection import Layout, nearest_digit
from reflectune.inference.replies import StopRules
from reflectune.store.adapters import Row, row_content
from reflectune.store.records import DpoRow, SftRow

UNTRAINED = -100
SIDES = ("chosen", "rejected")


@dataclass(frozen=True)
class Encoded:
    """A row under TRL's column names, and the length of its longest sequence."""

    columns: dict[str, Any]
    length: int


@dataclass(frozen=True)
class _Step:
    """One token of a reflection."""

    token: int  # what is fed on
    label: int
    soft_labels: dict[int, float]
    share: float = -1.0  # at a share's digit, the true one
    names: bool = False  # it is part of an alternative, or ends one


class Encoder:
    """Encodes rows for one policy."""

    def __init__(self, chat: Chat, alternatives: int | None = None) -> None:
        self.chat, self._alternatives = chat, alternatives
        self.reflects = alternatives is not None
        self._stop_rules = StopRules(chat, None)
        self.stop = self._stop_rules.end_of_reply

    @cached_property
    def layout(self) -> Layout:
        """The punctuation of reflections."""
        return Layout(self._stop_rules)

    def sft(self, row: SftRow) -> Encoded:
        """Encode a row so that only its completion has labels."""
        if row.listed:
            prompt, steps = self._answered(row.prompt, row.listed), self._reflection(row.listed)
            columns: dict[str, Any] = {
                "input_ids": prompt + [step.token for step in steps],
                "labels": [UNTRAINED] * len(prompt) + [step.label for step in steps],
                "soft_tokens": [list(step.soft_labels) for step in steps],
                "soft_weights": [list(step.soft_labels.values()) for step in steps],
                "shares": [step.share for step in steps],
            }
            return Encoded(columns, len(prompt) + len(steps))
        prompt, reply = self.chat.encode(row.prompt), self._reply(row.completion)
        columns = {"input_ids": prompt + reply, "labels": [UNTRAINED] * len(prompt) + reply}
        return Encoded(columns, len(prompt) + len(reply))

    def dpo(self, row: DpoRow) -> Encoded:
        """Encode a pair."""
        if row.chosen_listed:
            columns: dict[str, Any] = {"prompt_ids": self._answered(row.prompt, row.chosen_listed)}
            for side, listed in (("chosen", row.chosen_listed), ("rejected", row.rejected_listed)):
                steps = self._reflection(listed)
                columns[f"{side}_ids"] = [step.token for step in steps]
                columns[f"{side}_names"] = [step.names for step in steps]
                columns[f"{side}_shares"] = [step.share for step in steps]
            return Encoded(columns, len(columns["prompt_ids"]) + max(len(columns[f"{side}_ids"]) for side in SIDES))
        prompt, chosen, rejected = self.chat.encode(row.prompt), self._reply(row.chosen), self._reply(row.rejected)
        columns = {"prompt_ids": prompt, "chosen_ids": chosen, "rejected_ids": rejected}
        return Encoded(columns, len(prompt) + max(len(chosen), len(rejected)))

    def unchanged(self, row: Row) -> Encoded:
        """Leave a plug-in's row for TRL to tokenize, and measure it where it has one of TRL's layouts."""
        columns = row_content(row)
        prompt = columns.get("prompt") or ""
        length = len(self.chat.tokenize(prompt) if isinstance(prompt, str) else self.chat.encode(prompt))
        replies = [reply for name in ("completion", "chosen", "rejected") if (reply := columns.get(name))]
        texts = [[{"content": reply}] if isinstance(reply, str) else reply for reply in replies]
        return Encoded(columns, length + max((len(self._reply(turns)) for turns in texts), default=0))

    def _answered(self, prompt: Sequence[Message], listed: Sequence[Listed]) -> list[int]:
        return self.layout.answered(Request(prompt, prefill=listed[0].answer))

    def _reflection(self, listed: Sequence[Listed]) -> list[_Step]:
        """Return what follows the base model's answer. A list that lacks alternatives is not taught to end."""
        layout, steps = self.layout, []
        for place, one in enumerate(listed):
            opening = [*one.tokens, *layout.open]
            soft = [*one.soft_labels, *({token: 1.0} for token in opening[len(one.soft_labels) :])]
            for depth, (token, labels) in enumerate(zip(opening, soft, strict=True)):
                steps.append(_Step(token, token, labels, names=place > 0 and depth <= len(one.tokens)))
            steps.append(_Step(layout.digits[one.digit], layout.digits[nearest_digit(one.share)], {}, one.share))
            closing = layout.end if place == self._alternatives else layout.next
            steps += [_Step(token, token, {token: 1.0}) for token in closing]
        return steps

    def _reply(self, turns: Sequence[Message]) -> list[int]:
        return [*self.chat.tokenize(self.chat.escape_special_tokens(turns[0]["content"])), self.stop]
