"""The one chat renderer: sampling, judging, servers and training rows all go through it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from jinja2 import TemplateError

from reflectune.errors import UserError
from reflectune.inference.generation import Message
from reflectune.inference.templates import AMENDED, amend, open_trace, template_options

_BREAK = "\u200b"  # a zero-width space: invisible to a reader, and no tokenizer matches a control string across it


@dataclass(frozen=True)
class Escaping:
    """What makes messages safe for one tokenizer and its template."""

    control_start: str  # a pattern for the first character of each control string
    takes_system: bool

    def escape(self, text: str) -> str:
        """Break up the control strings, so that they encode as ordinary text. Idempotent."""
        return re.sub(self.control_start, rf"\g<0>{_BREAK}", text)

    def prepare(self, messages: Sequence[Message]) -> list[Message]:
        """Return messages that are safe to hand to whoever applies the template: us, TRL or a server."""
        safe = [{"role": message["role"], "content": self.escape(message["content"])} for message in messages]
        if safe[0]["role"] == "system" and not self.takes_system:
            system = safe.pop(0)["content"]
            safe[0]["content"] = f"{system}\n\n{safe[0]['content']}"
        return safe


class Chat:
    """A tokenizer and its chat template, behind which no text can end a turn."""

    def __init__(self, tokenizer: Any, *, thinking: bool = False) -> None:
        if not tokenizer.chat_template:
            raise UserError(
                f"{tokenizer.name_or_path} has no chat template; name an instruction-tuned model, "
                "or add a chat_template.jinja to its folder."
            )
        self.tokenizer = tokenizer
        self.thinking = thinking
        amend(tokenizer)
        self.template_options = template_options(tokenizer, thinking=thinking)
        template = tokenizer.get_chat_template()
        self.amended = AMENDED in template  # a server's copy of it then renders another prompt
        self.named_options = {name: value for name, value in self.template_options.items() if name in template}
        mark = open_trace(self._apply([{"role": "user", "content": "?"}]))
        if mark and not thinking:
            raise UserError(
                f"The chat template of {tokenizer.name_or_path} always opens a trace with {mark}, whose end is not "
                "known; close it in the model's chat_template.jinja where enable_thinking is false."
            )
        self.starts_in_trace = mark is not None
        # Tags such as <think> steer templates without being marked as special.
        added = tokenizer.added_tokens_decoder.values()
        controls = {token.content for token in added if token.special or token.content.startswith(("<", "["))}
        controls = {text for text in controls | set(tokenizer.all_special_tokens) if len(text) > 1}
        starts = (f"{re.escape(text[0])}(?={re.escape(text[1:])})" for text in sorted(controls))
        self.escaping = Escaping("|".join(starts) or "(?!)", self._accepts_system_turn())
        self.escape_special_tokens, self.prepare = self.escaping.escape, self.escaping.prepare
        special = {token.content for token in added if token.special} | set(tokenizer.all_special_tokens)
        self._special = sorted(special, key=len, reverse=True)

    def without_special_tokens(self, text: str) -> str:
        """Drop the special tokens from a text that was decoded with them."""
        for token in self._special:
            text = text.replace(token, "")
        return text

    def render(self, messages: Sequence[Message], prefill: str = "") -> str:
        """Return the prompt for the assistant's next reply, which starts with `prefill`."""
        return self._apply(self.prepare(messages)) + self.escape_special_tokens(prefill)

    def tokenize(self, text: str) -> list[int]:
        """Encode rendered text. The template has added the special tokens already."""
        return list(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def encode(self, messages: Sequence[Message], prefill: str = "") -> list[int]:
        """Return the tokens of `render`."""
        return self.tokenize(self.render(messages, prefill))

    def _apply(self, messages: list[Message]) -> str:
        options = self.template_options
        return str(self.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True, **options))

    def _accepts_system_turn(self) -> bool:
        try:
            return "PROBE" in self._apply([{"role": "system", "content": "PROBE"}, {"role": "user", "content": "?"}])
        except TemplateError:
            return False
