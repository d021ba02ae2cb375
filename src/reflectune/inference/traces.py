"""Take a thinking trace out of a reply's tokens, and notice a model that thinks though its prompt says not to."""

import math
from collections.abc import Callable, Sequence

from reflectune.errors import UserError
from reflectune.inference.chat import Chat
from reflectune.inference.marks import MARKS, after_trace, opens_trace

_ANY_CHAT = ({"role": "user", "content": "What is the capital of Peru?"},)


def _control_marks(chat: Chat) -> dict[str, str]:
    """Return the marks that hold a control token of this vocabulary, and so cannot be mistaken for text."""
    added = {token.content for token in chat.tokenizer.added_tokens_decoder.values()}
    return {
        opening: closing
        for opening, closing in MARKS.items()
        if closing in added or (closing.endswith("<|message|>") and "<|message|>" in added)
    }


class TraceReader:
    """Decodes replies without their traces and special tokens."""

    def __init__(self, chat: Chat) -> None:
        self._chat, tokenizer = chat, chat.tokenizer
        marks = _control_marks(chat)
        self._by_token = tuple(marks)
        self._openings = [chat.tokenize(mark) for mark in marks]
        self._closings = [chat.tokenize(mark) for mark in marks.values()]
        special = {index for index, token in tokenizer.added_tokens_decoder.items() if token.special}
        self._unwritten = special | set(tokenizer.all_special_ids)
        self._prompt = chat.encode(_ANY_CHAT) if getattr(tokenizer, "response_template", None) else None

    def read(self, tokens: list[int], *, ended: bool) -> str | None:
        """Return a reply's text after any trace. None: it is still inside one, or may be. `ended`: by a stop token."""
        thought, answer = self._parsed(tokens)
        if thought and answer.strip():
            return answer.lstrip()
        closed = max((_end_of_last(mark, tokens) for mark in self._closings), default=0)
        rest = tokens[closed:]
        if any(_end_of_last(mark, rest) for mark in self._openings):
            return None
        written = [token for token in rest if token not in self._unwritten]
        text = str(self._chat.tokenizer.decode(written, clean_up_tokenization_spaces=False))
        if closed:
            return text.lstrip()
        # OLMo 3 and others spell their marks in ordinary tokens.
        if (after := after_trace(text, self._by_token)) is not None:
            return after.lstrip()
        thought = thought or opens_trace(text, self._by_token)
        return None if thought or self._chat.starts_in_trace or (self._chat.thinking and not ended) else text

    def _parsed(self, tokens: list[int]) -> tuple[bool, str]:
        """Ask the tokenizer's own response parser, if it has one, whether there is a trace, and for the answer."""
        if self._prompt is None or not tokens:
            return False, ""
        try:
            message = self._chat.tokenizer.parse_response(tokens, prefix=self._prompt)
        except ValueError:  # a malformed tool call, say
            return False, ""
        thought = any(str(message.get(field) or "").strip() for field in ("thinking", "reasoning", "reasoning_content"))
        return thought, self._chat.without_special_tokens(message.get("content") or "")


def _end_of_last(mark: list[int], tokens: list[int]) -> int:
    """Return the index after the last place where `mark` stands in `tokens`, or 0."""
    if mark[-1] not in tokens:
        return 0
    ends = range(len(tokens), len(mark) - 1, -1)
    return next((end for end in ends if tokens[end - len(mark) : end] == mark), 0)


def thinks_unasked(chat: Chat, logprobs: Callable[[list[int], int], Sequence[float]]) -> bool:
    """Tell whether a model mostly opens a trace with thinking off. `logprobs` scores tokens from an index on."""
    chat = Chat(chat.tokenizer) if chat.thinking else chat
    prompt = chat.encode(_ANY_CHAT)
    # Spelled out, a mark's ">" may share a token with the line break after it.
    marks = _control_marks(chat)
    openings = [chat.tokenize(mark) for mark in ([*marks] if "<think>" in marks else [*marks, "<think"])]
    return any(sum(logprobs(prompt + opening, len(prompt))) > math.log(0.5) for opening in openings)


def thinking_error(chat: Chat) -> UserError:
    """Say why a model that thinks unasked is not read."""
    return UserError(
        f"{chat.tokenizer.name_or_path} starts to think where its answer should be read, and its template cannot stop "
        "that; name another model, or end the prompt in its chat_template.jinja with the mark that opens a trace."
    )
