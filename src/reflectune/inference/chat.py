"""The one chat renderer: sampling, judging, servers and training rows all go through it.

The template itself is amended, so that trainers and exported tokenizers render what the sampler does. Without the
options of `template_options`, an amended template renders as the original.
"""

import json
import math
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any

from jinja2 import TemplateError

from reflectune.common import UserError, first_line
from reflectune.inference.generation import MARKS, Message, after_trace, opens_trace

AMENDED = "{# amended by reflectune #}"
_DAY = datetime(2024, 7, 26)  # the default of Llama 3's templates
_BREAK = "\u200b"  # a zero-width space: invisible to a reader, and no tokenizer matches a control string across it
ANY_CHAT = ({"role": "user", "content": "What is the capital of Peru?"},)
_DATE_FIELD = re.compile(r"%-?[aAbBcdDeFHIjmMpSTxXyYzZ]")
_TRACE_TAG = re.compile(
    r"[<\[](?![^<\[]*(/|end|stop|no_?think))[^<\[\s]*(think|thought|reason)[^<\[\s]*[>\]]\s*$", re.I
)


def _render(tokenizer: Any, options: dict[str, Any], messages: Sequence[Message] = ANY_CHAT) -> str:
    options = {"add_generation_prompt": True} | options
    return str(tokenizer.apply_chat_template(list(messages), tokenize=False, **options))


def _finished_turn(tokenizer: Any, options: dict[str, Any], **fields: str) -> str:
    turns = [*ANY_CHAT, {"role": "assistant", "content": "PROBE", **fields}]
    return _render(tokenizer, options | {"add_generation_prompt": False}, turns)


def template_options(tokenizer: Any, *, thinking: bool) -> dict[str, Any]:
    """Return the options that fix the date, and that turn thinking on or off by whichever switch the template reads."""
    options = {"enable_thinking": thinking, "date_string": _DAY.strftime("%d %b %Y")}
    template = tokenizer.get_chat_template()
    if "add_summary_prompt" in template:  # an export's template, which would add it to the rater's prompt too
        options["add_summary_prompt"] = False
    switches: list[tuple[str, Any, Any]] = [("thinking", False, True)] if "thinking" in template else []
    if re.search(r"""["']none["']""", template):  # others print any effort, or take only some that all think
        switches.append(("reasoning_effort", "none", "high"))
    for name, off, on in switches:
        with suppress(TemplateError):
            if _render(tokenizer, options | {name: off}) != _render(tokenizer, options | {name: on}):
                return options | {name: on if thinking else off}
    return options


def open_trace(prompt: str) -> str | None:
    """Return the mark by which a prompt ends inside a trace, if it does."""
    known = next((mark for mark in MARKS if prompt.rstrip().endswith(mark)), None)
    unknown = _TRACE_TAG.search(prompt[-64:])
    return known or (unknown[0].strip() if unknown else None)


def amend(tokenizer: Any) -> None:
    """Fix the date and close an open trace in the tokenizer's template, where that is needed. Idempotent."""
    template = original = tokenizer.get_chat_template()
    options, subject = template_options(tokenizer, thinking=False), f"The chat template of {tokenizer.name_or_path}"
    try:
        prompt = _render(tokenizer, options)
    except (TemplateError, TypeError) as error:
        raise UserError(f"{subject} fails ({first_line(error)}); correct it, or name another model.") from error
    if ANY_CHAT[0]["content"] not in prompt:
        cure = "add a chat_template.jinja that takes them to its folder"
        raise UserError(f"{subject} leaves out messages that are plain text; {cure}.")
    if AMENDED in template:
        return
    if "strftime_now" in template:
        dated = _fixed_clock(template) + template
        if "date_string" not in template or _render(tokenizer, options | {"chat_template": dated}) != prompt:
            template = dated
    if lead := _lead_to_answer(tokenizer, prompt, options):
        condition = "add_generation_prompt and enable_thinking is defined and not enable_thinking"
        text = json.dumps(lead, ensure_ascii=False)
        template = template.removesuffix("\n") + "{% if " + condition + " %}{{ " + text + " }}{% endif %}"
    if template != original:
        template = f"{AMENDED}\n{template}"
        several = isinstance(tokenizer.chat_template, dict)
        tokenizer.chat_template = tokenizer.chat_template | {"default": template} if several else template


def _fixed_clock(template: str) -> str:
    """Return a macro that hides transformers' `strftime_now`, which no option can replace."""
    fields = sorted(set(_DATE_FIELD.findall(template)))
    filters = "".join(f" | replace('{field}', '{_DAY.strftime(field)}')" for field in fields)
    macro = "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}"
    return "{% if date_string is defined %}" + macro + "{% endif %}\n"


def _lead_to_answer(tokenizer: Any, prompt: str, options: dict[str, Any]) -> str:
    """Return what must follow the prompt so that the answer comes next: a trace's end, or a channel's name."""
    whole = _finished_turn(tokenizer, options)
    lead, found, _ = whole.removeprefix(prompt).partition("PROBE")
    # Some templates write an empty trace into finished turns for a model that never thinks.
    if found and whole.startswith(prompt) and lead.strip() and not any(mark in lead for mark in MARKS):
        return lead
    if (mark := open_trace(prompt)) in MARKS:
        return "\n" * prompt.endswith("\n") + MARKS[str(mark)] + "\n\n"
    return ""


class Chat:
    """A tokenizer and its chat template, behind which no text can end a turn."""

    def __init__(self, tokenizer: Any, *, thinking: bool = False) -> None:
        if not tokenizer.chat_template:
            cure = "name an instruction-tuned model, or add a chat_template.jinja to its folder"
            raise UserError(f"{tokenizer.name_or_path} has no chat template; {cure}.")
        self.tokenizer, self.thinking = tokenizer, thinking
        amend(tokenizer)
        self.template_options = template_options(tokenizer, thinking=thinking)
        template = tokenizer.get_chat_template()
        self.amended = AMENDED in template  # a server's copy of it then renders another prompt
        self.named_options = {name: value for name, value in self.template_options.items() if name in template}
        mark = open_trace(_render(tokenizer, self.template_options))
        if mark and not thinking:
            raise UserError(
                f"The chat template of {tokenizer.name_or_path} always opens a trace with {mark}, whose end is not "
                "known; close it in the model's chat_template.jinja where enable_thinking is false."
            )
        self.starts_in_trace = mark is not None
        added = tokenizer.added_tokens_decoder.values()
        special = {token.content for token in added if token.special} | set(tokenizer.all_special_tokens)
        self._special = sorted(special, key=len, reverse=True)
        # Tags such as <think> steer templates without being marked as special.
        controls = special | {token.content for token in added if token.content.startswith(("<", "["))}
        starts = (f"{re.escape(text[0])}(?={re.escape(text[1:])})" for text in sorted(controls) if len(text) > 1)
        self.control_start = "|".join(starts) or "(?!)"  # a pattern for the first character of each control string
        self.takes_system, system = False, {"role": "system", "content": "PROBE"}
        with suppress(TemplateError):
            self.takes_system = "PROBE" in _render(tokenizer, self.template_options, [system, *ANY_CHAT])

    def escape_special_tokens(self, text: str) -> str:
        """Break up the control strings, so that they encode as ordinary text. Idempotent."""
        return re.sub(self.control_start, rf"\g<0>{_BREAK}", text)

    def prepare(self, messages: Sequence[Message]) -> list[Message]:
        """Return messages that are safe to hand to whoever applies the template: us, TRL or a server."""
        safe = [{"role": one["role"], "content": self.escape_special_tokens(one["content"])} for one in messages]
        if safe[0]["role"] == "system" and not self.takes_system:
            system = safe.pop(0)["content"]
            safe[0]["content"] = f"{system}\n\n{safe[0]['content']}"
        return safe

    def without_special_tokens(self, text: str) -> str:
        for token in self._special:
            text = text.replace(token, "")
        return text

    def render(self, messages: Sequence[Message], prefill: str = "") -> str:
        """Return the prompt for the assistant's next reply, which starts with `prefill`."""
        try:
            prompt = _render(self.tokenizer, self.template_options, self.prepare(messages))
        except TemplateError as error:
            roles = ", ".join(message["role"] for message in messages)[:200]
            raise UserError(
                f"The chat template of {self.tokenizer.name_or_path} cannot take a chat with the turns {roles} "
                f"({first_line(error)}); change or leave out that chat."
            ) from error
        return prompt + self.escape_special_tokens(prefill)

    def tokenize(self, text: str) -> list[int]:
        """Encode rendered text. The template has added the special tokens already."""
        return list(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def encode(self, messages: Sequence[Message], prefill: str = "") -> list[int]:
        return self.tokenize(self.render(messages, prefill))

    def finished_turn(self, **fields: str) -> str:
        """Return a chat that the assistant has ended with the text PROBE, which shows what stands around a reply."""
        return _finished_turn(self.tokenizer, self.template_options, **fields)


def _control_marks(chat: Chat) -> dict[str, str]:
    """Return the marks that hold a control token of this vocabulary, and so cannot be mistaken for text."""
    added = {token.content for token in chat.tokenizer.added_tokens_decoder.values()}
    added |= {closing for closing in MARKS.values() if closing.endswith("<|message|>") and "<|message|>" in added}
    return {opening: closing for opening, closing in MARKS.items() if closing in added}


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
        self._prompt = chat.encode(ANY_CHAT) if getattr(tokenizer, "response_template", None) else None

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
    prompt = chat.encode(ANY_CHAT)
    # Spelled out, a mark's ">" may share a token with the line break after it.
    marks = _control_marks(chat)
    openings = [chat.tokenize(mark) for mark in ([*marks] if "<think>" in marks else [*marks, "<think"])]
    return any(sum(logprobs(prompt + opening, len(prompt))) > math.log(0.5) for opening in openings)


def thinking_error(chat: Chat) -> UserError:
    return UserError(
        f"{chat.tokenizer.name_or_path} starts to think where its answer should be read, and its template cannot stop "
        "that; name another model, or end the prompt in its chat_template.jinja with the mark that opens a trace."
    )
