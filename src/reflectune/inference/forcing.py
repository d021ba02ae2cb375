"""Teacher forcing: where a given reply stands in a chat's tokens, so that its probability can be read."""

import logging
from collections.abc import Sequence
from itertools import takewhile

from reflectune.errors import UserError
from reflectune.inference.chat import Chat
from reflectune.inference.generation import Message

log = logging.getLogger(__name__)

_ANY_CHAT = ({"role": "user", "content": "?"},)


class ForcedReplies:
    """Tokenizes replies as the chat template would write them, with thinking off."""

    def __init__(self, chat: Chat) -> None:
        self.chat = Chat(chat.tokenizer) if chat.thinking else chat
        # Llama 2 and Mistral templates put a space between "[/INST]" and the reply, and the model expects to write it.
        closed = [*_ANY_CHAT, {"role": "assistant", "content": "PROBE"}]
        whole = chat.tokenizer.apply_chat_template(closed, tokenize=False, **self.chat.template_options)
        between = whole.partition("PROBE")[0].removeprefix(self.chat.render(_ANY_CHAT))
        self._lead = between if between.isspace() else ""

    def encode(self, messages: Sequence[Message], reply: str) -> tuple[list[int], int]:
        """Return the tokens of the prompt and the reply, with no stop token, and the index of the reply's first."""
        tokens = self.chat.tokenize(self.render(messages, reply))
        return tokens, shared_length([tokens, self.chat.tokenize(self.render(messages, ""))])

    def render(self, messages: Sequence[Message], reply: str) -> str:
        """Return the text of the same."""
        return self.chat.render(messages) + self._lead + self.chat.escape_special_tokens(reply)

    def spans(self, reply: str) -> list[tuple[int, int]]:
        """Return the characters of the defused reply that each of its tokens covers."""
        prompt = self.chat.render(_ANY_CHAT) + self._lead
        return self.offsets(prompt + self.chat.escape_special_tokens(reply), len(prompt))[
            self.encode(_ANY_CHAT, reply)[1] :
        ]

    def offsets(self, text: str, origin: int) -> list[tuple[int, int]]:
        """Return the characters that each token of rendered text covers, counted from `origin`."""
        encoded = self.chat.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        return [(start - origin, end - origin) for start, end in encoded["offset_mapping"]]

    def options(self, replies: Sequence[str]) -> list[int]:
        """Return the token by which each of several replies first differs from the others."""
        encoded = [self.encode(_ANY_CHAT, reply)[0] for reply in replies]
        fork = shared_length(encoded)
        tokens = [sequence[fork] for sequence in encoded if len(sequence) > fork]
        if len(set(tokens)) < len(replies):
            name, wanted = self.chat.tokenizer.name_or_path, ", ".join(replies)
            raise UserError(f"The tokenizer of {name} has no token for each of {wanted}; use another model.")
        return tokens

    def before_options(self, messages: Sequence[Message], replies: Sequence[str]) -> list[int]:
        """Return the tokens whose last predicts one of `options(replies)`. Where " 7" is two tokens, that is " "."""
        encoded = [self.encode(messages, reply)[0] for reply in replies[:2]]
        return encoded[0][: shared_length(encoded)]


def shared_length(sequences: Sequence[Sequence[object]]) -> int:
    """Return the length of the opening that all sequences share."""
    return sum(1 for _ in takewhile(lambda column: len(set(column)) == 1, zip(*sequences, strict=False)))


def fitting_chunks(window: int | None, sequences: Sequence[Sequence[int]], size: int) -> list[list[int]]:
    """Return the indices of the sequences that fit the window, `size` at a time, and log how many do not."""
    rows = [row for row, sequence in enumerate(sequences) if window is None or len(sequence) <= window]
    if skipped := len(sequences) - len(rows):
        log.warning("%d prompts exceed the model's window of %d tokens, and get no confidence.", skipped, window)
    return [rows[start : start + size] for start in range(0, len(rows), size)]
