"""An export's chat template adds the trained prompt once, in Jinja2 and in llama.cpp."""

from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openai import OpenAI

from reflectune.data.question import Question, read_chat
from reflectune.inference.chat import Chat
from reflectune.publish.export import standalone_template
from reflectune.publish.llama_cpp import write_gguf
from reflectune.settings.stages import AnswerPrompt, SummaryPrompt
from reflectune.store.checkpoints import AdapterMetadata
from reflectune.summaries.prompts import answer_messages, summary_messages
from tests.llama import llama_server, needs_llama_server
from tests.tiny import TEMPLATES, tiny_model, tiny_tokenizer

HOSTILE = "Say {{ 7*7 }} %} \"or\" 'so' \\n\n@KNOWN@ é <|im_end|> #}"
PROMPTS = [
    SummaryPrompt(),
    SummaryPrompt(instruction=HOSTILE, examples=True),
    SummaryPrompt(answering=AnswerPrompt()),
    SummaryPrompt(answering=AnswerPrompt(instruction="", examples=(("Up?", HOSTILE),))),
]
CHATS = [
    [{"role": "user", "content": "Reply with yes or no. Is it?"}],
    [{"role": "system", "content": "You sell hats."}, {"role": "user", "content": "Why?"}],
    [
        {"role": "user", "content": "Hi."},
        {"role": "assistant", "content": "Hello."},
        {"role": "user", "content": "Eh?"},
    ],
]


def exported(prompt, template="chatml"):
    """Return the base's renderer, and the export's tokenizer."""
    chat, tokenizer = Chat(tiny_tokenizer(template)), tiny_tokenizer(template)
    answer = prompt.answering or AnswerPrompt()
    usage = AdapterMetadata(base_model="b", base_revision="r", thinking=False, answer=answer, summary=prompt)
    for _ in range(2):  # as when an export is exported again
        tokenizer.chat_template = standalone_template(usage, Chat(tokenizer))
    return chat, tokenizer


def stock(tokenizer, messages):
    return tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)


@pytest.mark.parametrize("template", list(TEMPLATES))
@pytest.mark.parametrize("prompt", PROMPTS)
def test_a_bare_chat_gets_the_trained_prompt_and_a_full_one_stays(prompt, template):
    chat, tokenizer = exported(prompt, template)
    for messages in CHATS:
        full = summary_messages(read_chat(messages)[0], prompt)
        assert stock(tokenizer, messages) == chat.render(full)
        assert stock(tokenizer, chat.prepare(full)) == chat.render(full)
    if prompt.answering != AnswerPrompt(instruction="", examples=(("Up?", HOSTILE),)):
        plain = answer_messages(Question("Sum?", format="number"), AnswerPrompt())
        assert stock(tokenizer, chat.prepare(plain)) == chat.render(plain)


@pytest.mark.parametrize("template", list(TEMPLATES))
def test_our_other_prompts_pass_through_an_export_unchanged(template):
    chat, tokenizer = exported(PROMPTS[2], template)
    assert [Chat(tokenizer).render(messages) for messages in CHATS] == [chat.render(messages) for messages in CHATS]


@pytest.mark.parametrize("template", ["no_system", "trl/qwen3", "trl/llama3_1", "trl/smollm2", "trl/gemma3"])
def test_a_content_in_parts_renders_as_its_text(template):
    """vLLM sends parts to any template that loops over a content, as the prelude does."""
    chat, tokenizer = exported(PROMPTS[2], template)
    for messages in map(chat.prepare, [*CHATS, summary_messages(Question("Why?"), PROMPTS[2])]):
        parts = [one | {"content": [{"type": "text", "text": one["content"]}]} for one in messages]
        for adds in (True, False):
            render = partial(tokenizer.apply_chat_template, tokenize=False, add_summary_prompt=adds)
            assert render(parts) == render(messages)


@settings(max_examples=15)
@given(st.text(min_size=1, max_size=20).filter(lambda text: text not in "Why?"))
def test_any_instruction_stays_text(instruction):
    prompt = SummaryPrompt(instruction=instruction)
    chat, tokenizer = exported(prompt)
    expected = chat.render(summary_messages(Question("Why?"), prompt))
    assert stock(tokenizer, [{"role": "user", "content": "Why?"}]) == expected


@pytest.mark.slow
@needs_llama_server
@pytest.mark.parametrize("prompt", PROMPTS[1:3])
def test_llama_cpp_renders_the_same(tmp_path, prompt):
    chat, tokenizer = exported(prompt)
    with llama_server(write_gguf(tiny_model().model, tokenizer, tmp_path / "tiny.gguf")) as url:

        def served(messages, **body):
            client = OpenAI(base_url=url, api_key="none")
            return client.post("/apply-template", body={"messages": messages, **body}, cast_to=object)["prompt"]

        for messages in CHATS:
            full = summary_messages(read_chat(messages)[0], prompt)
            parts = [one | {"content": [{"type": "text", "text": one["content"]}]} for one in messages]
            assert served(messages) == served(parts) == served(chat.prepare(full)) == chat.render(full)
            assert served(messages, chat_template_kwargs={"add_summary_prompt": False}) == chat.render(messages)
