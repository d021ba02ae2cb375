"""Chats as questions."""

import pytest

from reflectune.common import UserError, digest
from reflectune.data.question import Question, read_chat


def said(role, content):
    return {"role": role, "content": content}


def test_the_last_user_turn_is_the_question_and_the_rest_is_kept():
    parts = [{"type": "text", "text": "And of"}, {"type": "text", "text": "Peru?"}]
    chat = [said("developer", "Be brief."), said("user", "Capital of Chile?"), said("assistant", "Santiago")]
    history = (("user", "Capital of Chile?"), ("assistant", "Santiago"))
    question = Question("And of\nPeru?", system="Be brief.", history=history)
    assert read_chat([*chat, said("user", parts)]) == (question, None)
    assert read_chat([*chat, said("user", parts), said("assistant", "Lima")]) == (question, "Lima")
    assert read_chat([said("user", "Hello."), said("user", "Why?")]) == (Question("Hello.\n\nWhy?"), None)


def test_only_a_chat_changes_the_key():
    assert Question("Why?").key == digest("Why?", "", ())
    chats = [Question("Why?"), Question("Why?", system="a"), Question("Why?", history=(("user", "a"),))]
    assert len({question.key for question in chats}) == 3


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ("Why?", "no list of messages"),
        ([], "ask nothing"),
        ([said("system", "Hi"), said("assistant", "Hi")], "ask nothing"),
        ([said("user", " ")], "ask nothing"),
        ([said("user", "Why?"), said("tool", "4")], "message 2 has the role"),
        ([said(["user"], "Why?")], "has the role"),
        ([said("user", None)], "content of message 1"),
        ([said("user", [{"type": "image_url", "image_url": {"url": "a.png"}}])], "content of message 1"),
        ([said("user", "Why?"), {"role": "assistant", "tool_calls": [{"id": "1"}]}], "calls a tool"),
    ],
)
def test_a_bad_chat_is_refused_in_one_line(messages, cause):
    with pytest.raises(UserError, match=cause) as error:
        read_chat(messages)
    assert "\n" not in str(error.value)
