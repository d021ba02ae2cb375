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
from reflectune.store.adapters import Row, row_content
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

    def unchanged(self, row: Row) -> Encoded:
        """Leave a plug-in's row for TRL to tokenize, and measure it where it has one of TRL's layouts."""
        columns = row_content(row)
        prompt = columns.get("prompt") or ""
        length = len(self.chat.tokenize(prompt) if isinstance(prompt, str) else self.chat.encode(prompt))
        replies = [reply for name in ("completion", "chosen", "rejected") if (reply := columns.get(name))]
        texts = [[{"content": reply}] if isinstance(reply, str) else reply for reply in replies]
        return Encoded(columns, length + max((len(self._reply(turns)) for turns in texts), default=0))

    def _reply(self, turns: Sequence[Message]) -> list[int]:
        return [*self.chat.tokenize(self.chat.escape_special_tokens(turns[0]["content"])), self.stop]
