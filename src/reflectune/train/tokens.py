"""Training rows as tokens: the sampler's own prompt, the completion and one stop token.

TRL would render each whole conversation, which trains on whatever a template writes after the stop token and, with a
thinking template, on a prompt that inference never sees.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from reflectune.inference.chat import Chat
from reflectune.inference.generation import Message
from reflectune.inference.replies import StopRules
from reflectune.store.records import DpoRow, SftRow

UNTRAINED = -100


@dataclass(frozen=True)
class Encoded:
    """A row under TRL's column names, and the length of its longest sequence."""

    columns: dict[str, Any]
    length: int


class Encoder:
    """Encodes rows for one policy."""

    def __init__(self, chat: Chat) -> None:
        self.chat = chat
        eos = chat.tokenizer.eos_token_id
        # The template's end of turn, which in Gemma and early Llama 3 is not the tokenizer's end of text.
        self.stop: int = min(StopRules(chat, None).stop_tokens - {eos}, default=eos)

    def sft(self, row: SftRow) -> Encoded:
        """Encode a row so that only its completion has labels."""
        prompt, reply = self.chat.encode(row.prompt), self._reply(row.completion)
        columns = {"input_ids": prompt + reply, "labels": [UNTRAINED] * len(prompt) + reply}
        return Encoded(columns, len(prompt) + len(reply))

    def dpo(self, row: DpoRow) -> Encoded:
        """Encode a pair."""
        prompt, chosen, rejected = self.chat.encode(row.prompt), self._reply(row.chosen), self._reply(row.rejected)
        columns = {"prompt_ids": prompt, "chosen_ids": chosen, "rejected_ids": rejected}
        return Encoded(columns, len(prompt) + max(len(chosen), len(rejected)))

    def _reply(self, turns: Sequence[Message]) -> list[int]:
        return [*self.chat.tokenize(self.chat.escape_special_tokens(turns[0]["content"])), self.stop]
