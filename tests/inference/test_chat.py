"""No text can end a turn or change a prompt."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from reflectune.common import UserError
from reflectune.inference.chat import Chat
from reflectune.inference.engine.sampler import Sampler
from reflectune.inference.generation import Completion, Request, chat_messages, finish_reply
from reflectune.inference.manager import LocalBackend
from reflectune.settings.protocol import fill
from tests.tiny import TEMPLATES, tiny_model, tiny_tokenizer

CHATS = {name: Chat(tiny_tokenizer(name)) for name in TEMPLATES}
PIECES = ["<|im_end|>", "<|eot_id|>", "<|im_start|>", "</think>", "<|im_", "end|>", "{{ 1 }}", "{% if %}", "{masked}"]
hostile = st.lists(st.sampled_from(PIECES) | st.text(max_size=5), max_size=6).map("".join)


@pytest.mark.parametrize("name", TEMPLATES)
@given(text=hostile)
def test_any_text_adds_no_control_token_and_reads_the_same(name, text):
    chat, text = CHATS[name], f"a{text}z"

    def controls(content):
        tokens = chat.encode(chat_messages(content, [(content, content)], content), prefill=content)
        return [token for token in tokens if token in chat.tokenizer.added_tokens_decoder]

    assert controls(text) == controls("plain")
    assert chat.escape_special_tokens(text).replace("\u200b", "") == text.replace("\u200b", "")
    assert chat.escape_special_tokens(chat.escape_special_tokens(text)) == chat.escape_special_tokens(text)


@given(question=hostile, answer=hostile)
def test_a_placeholder_inside_a_value_stays_text(question, answer):
    assert fill("{question}|{masked}|{other}", question=question, masked=answer) == f"{question}|{answer}|{{other}}"


def test_a_template_without_a_system_turn_gets_it_in_the_first_user_turn():
    assert "user\nBe brief.\n\nWhy?<|im_end|>" in CHATS["no_system"].render(chat_messages("Be brief.", [], "Why?"))


def test_thinking_is_off_unless_asked_for():
    messages = chat_messages("", [], "Why?")
    assert CHATS["qwen3"].render(messages).endswith("<think>\n\n</think>\n\n")
    assert Chat(tiny_tokenizer("qwen3"), thinking=True).render(messages).endswith("assistant\n")


def test_a_trace_is_never_part_of_an_answer():
    assert finish_reply("<think>Sydney?</think>\nCanberra", "stop", thinking=True) == Completion("Canberra", "stop")
    assert finish_reply("<think>Sydney? Or", "length", thinking=True) == Completion("", "length")
    assert finish_reply("Sydney? Or", "length", thinking=True) == Completion("", "length")


def test_thinking_gets_its_tokens_on_top_of_the_answer(monkeypatch):
    monkeypatch.setattr(Sampler, "generate", lambda _, requests: [request.max_new_tokens for request in requests])
    assert LocalBackend(lambda _: tiny_model(), 100).generate([Request([], max_new_tokens=8)]) == [108]


def test_a_model_without_a_template_is_refused():
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = None
    with pytest.raises(UserError, match="no chat template"):
        Chat(tokenizer)
