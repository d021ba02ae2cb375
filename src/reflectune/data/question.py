"""A question, and the chat that may lead to it."""

import json
import re
import string
import unicodedata
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from reflectune.common import UserError, digest
from reflectune.data.text import column_key, shown, whole_text
from reflectune.inference.generation import finish_reply
from reflectune.settings.protocol import AnswerFormat

Split = Literal["train", "dev", "test"]
OPTION_LETTERS = string.ascii_uppercase
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
_SHAREGPT_ROLES = {"human": "user", **dict.fromkeys(["gpt", "chatgpt", "bing", "bard"], "assistant")}
_TEXT_PARTS = ("text", "input_text", "output_text")
_TRACE_PARTS = ("thinking", "redacted_thinking", "reasoning")
_OWN_TRACE = re.compile(r"(?s)^<(reasoning|thinking|scratchpad)>.*?(?:</\1>|(?=<answer>)|$)")  # as a prompt asks for it
# Inside a sentence such a mark is only talked about. `</s>` may also close HTML's `<s>`.
_END_OF_TURN = re.compile(
    r"(?:<\|(?i:im_end|endoftext|end_of_text|eo[tm]_id|eot|end|return|end_message|end_of_turn_token)\|>|"
    r"<(?:end_of_turn|turn\||eos|pad|｜end▁of▁sentence｜)>|</s>)(?=[ \t]*(?:$|[\n<]))"
)


@dataclass(frozen=True)
class Question:
    """One question. With `choices`, `answers` holds the letters of the right options."""

    question: str
    answers: tuple[str, ...] = ()
    context: str = ""
    choices: tuple[str, ...] = ()
    id: str | None = None
    format: AnswerFormat = "short"
    set: str = ""
    split: Split | None = None
    grader: str | None = None  # None: the usual grader of the format
    system: str = ""
    history: tuple[tuple[str, str], ...] = ()  # the (role, content) turns before the question

    @cached_property
    def key(self) -> str:
        """Identify the question's records: its text, context and choices together, and its chat if it has one."""
        chat = (self.system, self.history) if self.system or self.history else ()
        return digest(self.question, self.context, self.choices, *chat)

    @cached_property
    def text_key(self) -> str:
        """Identify the normalized text alone, which decides the split: other case or marks make no new question."""
        return digest(re.findall(r"\w+", unicodedata.normalize("NFKC", self.question).casefold()) or self.question)

    @property
    def text(self) -> str:
        """The question with its choices and without its passages: what the judge sees."""
        options = (f"{letter}. {choice}" for letter, choice in zip(OPTION_LETTERS, self.choices, strict=False))
        return "\n".join([self.question, *options])

    @property
    def text_with_context(self) -> str:
        """The question after its passages: what the policy and the summarizer see."""
        return f"{self.context}\n\n{self.text}" if self.context else self.text


def read_chat(messages: Any) -> tuple[Question, str | None]:
    """Return a chat's last user turn as a question, and the assistant's reply to it, if the chat ends with one.

    System messages are joined wherever they stand, and so are neighbouring turns of one role, since many chat
    templates take one system message and then only alternating turns.
    """
    turns = chat_turns(messages)
    system = "\n\n".join(text for role, text in turns if role == "system" and text)
    dialogue: list[tuple[str, str]] = []
    for role, text in turns:
        if dialogue and dialogue[-1][0] == role:
            dialogue[-1] = (role, f"{dialogue[-1][1]}\n\n{text}".strip())
        elif role != "system":
            dialogue.append((role, text))
    reply = dialogue.pop()[1] if dialogue and dialogue[-1][0] == "assistant" else None
    if not dialogue or not dialogue[-1][1]:
        raise UserError("the messages ask nothing; put the question in the last message with the role user")
    return Question(dialogue[-1][1], system=system, history=tuple(dialogue[:-1])), reply


def chat_turns(messages: Any) -> list[tuple[str, str]]:
    """Return each message as (role, text), where the role is system, user or assistant."""
    if not isinstance(messages, list | tuple) or not all(isinstance(message, dict) for message in messages):
        raise UserError(f'{shown(messages)} is no list of messages; write [{{"role": "user", "content": "..."}}]')
    turns = []
    for number, message in enumerate(messages, 1):
        role, content = message.get("role"), message.get("content")
        if not isinstance(role, str) or role not in _ROLES:
            raise UserError(f"message {number} has the role {shown(role)}; use system, user or assistant")
        if message.get("tool_calls") or message.get("function_call"):
            raise UserError(f"message {number} calls a tool, which is not supported; give text alone")
        declined = role == "assistant" and content is None and "content" in message
        if (text := "" if declined else content_text(content)) is None:
            raise UserError(f"the content of message {number} is {shown(content)}; give text, or a list of text parts")
        turns.append((_ROLES[role], without_marks(text) if role == "assistant" else text))
    return turns


def content_text(content: Any) -> str | None:
    """Return a message's text without its thinking blocks, or None if it holds anything else."""
    texts = []
    for part in content if isinstance(content, list) else [{"type": "text", "text": content}]:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind in _TEXT_PARTS and isinstance(part.get("text"), str):
            texts.append(part["text"])
        elif kind not in _TRACE_PARTS:
            return None
    return whole_text("\n".join(texts).strip())


def without_marks(reply: str) -> str:
    """Return what stands between a reply's trace and the end of its turn. An unclosed trace leaves nothing."""
    text = _OWN_TRACE.sub("", finish_reply(reply, "stop", thinking=False).text)
    ends = (end.start() for end in _END_OF_TURN.finditer(text) if end[0] != "</s>" or "<s>" not in text[: end.start()])
    return text[: next(ends, None)].strip()


def messages_in(value: Any) -> Any:
    """Return a file's chat as OpenAI-style messages. It may be JSON in a cell, ShareGPT's turns, or pairs."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            raise UserError(f"the chat {shown(value)} is not valid JSON; write it with double quotes") from None
    if not isinstance(value, list | tuple):
        return value
    messages = []
    for item in value:
        if isinstance(item, list | tuple) and len(item) == 2:  # a role and its content, or a user's turn and the reply
            turns = [item] if item[0] in list(_ROLES) else zip(("user", "assistant"), item, strict=True)
            messages += [{"role": role, "content": content} for role, content in turns]
            continue
        if isinstance(item, dict):
            item = {column_key(name): part for name, part in item.items()}
            item = {"content": item["value"], **item} if "value" in item else item
            role = column_key(item.get("role") or item.get("from"))
            item["role"] = _SHAREGPT_ROLES.get(role, role)
        messages.append(item)
    return messages
