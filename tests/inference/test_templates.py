"""Each family's real chat template, on tiny weights: its switch, its date, and the marks around its trace."""

import json
import tomllib
from datetime import datetime
from functools import cache
from pathlib import Path

import pytest
import torch
from transformers.models.auto import tokenization_auto
from transformers.utils import chat_template_utils

from reflectune.common import UserError
from reflectune.inference.chat import Chat
from reflectune.inference.engine.decoding import StopRules
from reflectune.inference.generation import Completion, Request, chat_messages, finish_reply
from reflectune.inference.loading import load_chat, load_model
from reflectune.settings.models import ModelSettings
from tests.families import local, plain_logits
from tests.tiny import TEMPLATES, save_model, tiny_model, tiny_tokenizer

ASK = chat_messages("Be brief.", [("Peru?", "Lima")], "Why?")
OPENED = ("Sydney?\n", "</think>\n\n")
# template: how the prompt ends with thinking off; then, with it on, a trace and what leads from it to the answer
FAMILIES = {
    "qwen3": ("assistant\n<think>\n\n</think>\n\n", "<think>Sydney?", "</think>\n\n"),
    "qwen3_thinking_2507": ("assistant\n<think>\n\n</think>\n\n", *OPENED),
    "deepseek_r1_distill": ("><think>\n\n</think>\n\n", *OPENED),
    "deepseekv3": ("><think>\n\n</think>\n\n", *OPENED),
    "deepseekv3_v5": ("></think>", *OPENED),
    "deepseekv3_v6": ("></think>", *OPENED),
    "olmo3_think": ("assistant\n<think></think>\n\n", *OPENED),
    "glm5_3": ("<|assistant|><think></think>", *OPENED),
    "gptoss": (
        "<|start|>assistant<|channel|>final<|message|>",
        "<|channel|>analysis<|message|>Sydney?",
        "<|end|><|start|>assistant<|channel|>final<|message|>",
    ),
    "gemma4": ("<|turn>model\n", "<|channel>thought\nSydney?", "<channel|>"),
    "mistral_medium_3_5": ("Why?[/INST]", "[THINK]Sydney?", "[/THINK]"),
    "muse_glimmer": (
        "<|start|>assistant to=user<|message|>",
        " to=self<|message|>Sydney?",
        "<|eom|><|start|>assistant to=user<|message|>",
    ),
    "inkling": (
        "<|message_model|><|content_text|>",
        "<|content_thinking|>Sydney?",
        "<|end_message|><|message_model|><|content_text|>",
    ),
}


@cache
def model(name):
    return tiny_model(template=f"trl/{name}")


def reply(chat, written, *, ends=True, stop=()):
    """Feed a reply to the stop rules token by token, as the sampler does."""
    tokens = chat.tokenize(written) if isinstance(written, str) else written
    rules, request = StopRules(chat, None), Request(ASK, max_new_tokens=len(tokens) + ends, stop=stop)
    tokens = tokens + [chat.tokenizer.eos_token_id] * ends
    return next(filter(None, (rules.completion(tokens[:end], request) for end in range(1, len(tokens) + 1))))


@pytest.mark.parametrize("name", FAMILIES)
def test_with_thinking_off_a_model_is_read_where_its_answer_starts(name):
    lm = model(name)
    prompt = lm.chat.render(ASK)
    assert prompt.endswith(FAMILIES[name][0])
    # Trainers and users of an export apply the template themselves.
    options = {"tokenize": False, "add_generation_prompt": True, **lm.chat.template_options}
    assert lm.chat.tokenizer.apply_chat_template(ASK, **options) == prompt == Chat(lm.chat.tokenizer).render(ASK)
    expected = plain_logits(lm, lm.chat.tokenize(prompt))[-1].log_softmax(-1)[lm.chat.tokenize("tf")]
    assert local(lm).option_logprobs([ASK], ["true", "false"]) == [pytest.approx(expected, abs=1e-4)]
    assert reply(lm.chat, "Canberra", ends=False) == Completion("Canberra", "length")


@pytest.mark.parametrize("name", FAMILIES)
def test_with_thinking_on_the_prompt_changes_and_the_trace_is_dropped(name):
    off, (_, trace, lead) = model(name).chat, FAMILIES[name]
    chat = Chat(off.tokenizer, thinking=True)
    assert chat.render(ASK) != off.render(ASK)
    assert reply(chat, f"{trace}{lead}Canberra") == Completion("Canberra", "stop")
    assert reply(chat, f"{trace}{lead}Canberra?More", stop=("?", "\n")) == Completion("Canberra", "stop")
    assert reply(chat, f"{trace}{lead}Canb", ends=False) == Completion("Canb", "length")
    assert reply(chat, trace) == reply(chat, trace, ends=False) == Completion("", "length")
    assert finish_reply(f"{trace}{lead}Canberra", "stop", thinking=False) == Completion("Canberra", "stop")


@pytest.mark.parametrize("name", ["qwen3_instruct_2507_v2", "llama3_2", "mistral", "gemma3", "phi4", "qwen2_5"])
def test_a_template_that_needs_no_amending_is_left_as_it_is(name):
    tokenizer = tiny_tokenizer(f"trl/{name}")
    before = tokenizer.chat_template
    assert Chat(tokenizer).template_options == {"enable_thinking": False, "date_string": "26 Jul 2024"}
    assert tokenizer.chat_template == before


def test_a_model_that_thinks_by_default_is_told_not_to():
    assert model("inkling").chat.template_options["reasoning_effort"] == "none"
    assert "reasoning_effort" not in model("gptoss").chat.template_options  # it would print an effort that it lacks


def test_a_mark_that_is_only_spelled_out_ends_no_trace():
    chat = Chat(model("mistral_medium_3_5").chat.tokenizer, thinking=True)
    spelled = [token for character in "[/THINK]" for token in chat.tokenize(character)]
    assert reply(chat, chat.tokenize("[THINK]Say ") + spelled + chat.tokenize("Sydney")) == Completion("", "length")


def test_a_tokenizers_own_response_parser_reads_marks_that_are_not_known_here():
    tokenizer = tiny_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|ponder|>", "<|speak|>"]})
    fields = {"thinking": {"open": "<|ponder|>", "close": "<|speak|>"}, "content": {"close": "<|im_end|>"}}
    fields = {name: field | {"content": "text"} for name, field in fields.items()}
    tokenizer.response_template = {"start_anchor": "<|im_start|>assistant\n", "fields": fields}
    chat = Chat(tokenizer)
    assert (
        reply(chat, "<|ponder|>Sydney?<|speak|>Canberra") == reply(chat, "Canberra") == Completion("Canberra", "stop")
    )
    assert reply(chat, "<|ponder|>Sydney?") == Completion("", "length")


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("analysisIt might be Ottawa or Toronto. Toronto is bigger.assistantfinalToronto", "Toronto"),
        ("<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Rome<|return|>", "Rome"),
        ("<think>Perhaps Ottawa? No.</think>Montreal", "Montreal"),
        ("analysisIt might be Ottawa", ""),
        ("[THINK]Ottawa", ""),
        ("analysis of variance", "analysis of variance"),
        ("final", "final"),
        ("finalScore", "finalScore"),
        ("analysisResult", "analysisResult"),
        ("analysisUser holds finalValue", "analysisUser holds finalValue"),
        ("call assistantfinalize()", "call assistantfinalize()"),
        ("analysisOttawa?assistantfinalfinalScore", "finalScore"),
        ("finalThe answer is Rome.", "The answer is Rome."),
    ],
)
def test_a_trace_is_cut_from_text_that_was_decoded_elsewhere(text, answer):
    assert finish_reply(text, "stop", thinking=False).text == answer


@pytest.mark.parametrize("name", ["gptoss", "mistral_medium_3_5_v2", "muse_glimmer", "llama3_2", None])
def test_a_prompt_is_the_same_on_any_day(name, monkeypatch):
    tokenizer = tiny_tokenizer(f"trl/{name}" if name else "chatml")
    if name is None:
        tokenizer.chat_template = "{{ strftime_now('%A, %d %B %Y') }}" + tokenizer.chat_template
    original, prompts, question = tokenizer.chat_template, set(), ASK[-1:]
    for day in (datetime(2031, 1, 1), datetime(2032, 2, 2)):
        monkeypatch.setattr(chat_template_utils, "datetime", type("Clock", (), {"now": lambda day=day: day}))
        prompts.add(Chat(tokenizer).render(question))
    (prompt,) = prompts
    assert "2032" not in prompt and (name or prompt.startswith("Friday, 26 July 2024<|im_start|>"))
    plain = [tokenizer.apply_chat_template(question, chat_template=one, tokenize=False) for one in (None, original)]
    assert plain[0] == plain[1] and "2032" in plain[0]  # without our options, the template is as it was


@pytest.mark.parametrize("text", ["finalScore", "analysisResult"])
def test_another_familys_channel_names_are_text_in_a_models_own_reply(text):
    assert reply(Chat(tiny_tokenizer()), text) == reply(model("gptoss").chat, text) == Completion(text, "stop")


def test_a_chat_that_the_template_refuses_is_one_line():
    greeted = [{"role": "assistant", "content": "Hello!"}, {"role": "user", "content": "Do you sell rye bread?"}]
    with pytest.raises(UserError, match=r"cannot take.*assistant, user.*must alternate"):
        local(model("gemma3")).logprobs([greeted], ["Yes"])


def test_an_open_trace_that_cannot_be_closed_is_refused():
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template += "{% if add_generation_prompt %}<|begin_of_thought|>{% endif %}"
    with pytest.raises(UserError, match="always opens a trace"):
        Chat(tokenizer)


def test_a_template_that_drops_plain_text_is_refused():
    with pytest.raises(UserError, match="leaves out messages"):
        Chat(tiny_tokenizer("trl/idefics3"))


def test_a_model_that_opens_a_trace_by_itself_is_not_read_until_its_template_says_so(tmp_path):
    lm = tiny_model(template="trl/deepseek_r1_distill_v2")
    before, opening = lm.chat.encode(ASK)[-1], lm.chat.tokenize("<think>")
    lm.model.model.embed_tokens.weight.data[before, 0] = 1000
    lm.model.lm_head.weight.data[opening, 0] = 10
    settings = ModelSettings(model=save_model(lm, tmp_path), dtype="float32")
    with pytest.raises(UserError, match="starts to think"):
        local(load_model(settings)).option_logprobs([ASK], ["true", "false"])
    lm.model.lm_head.weight.data[opening, 1:] = lm.model.model.embed_tokens.weight.data[lm.chat.tokenize("\n"), 0] = 0
    lm.model.lm_head.weight.data[opening, 0] = 1.5
    lm.chat.tokenizer.chat_template += "{% if add_generation_prompt %}<think>{% endif %}"
    save_model(lm, tmp_path)
    assert local(load_model(settings)).option_logprobs([ASK], ["true", "false"])[0]


def test_mistrals_own_tokenizer_is_never_picked(tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr(tokenization_auto, "_use_mistral_format", lambda *_, **options: asked.append(options))
    monkeypatch.setitem(tokenization_auto.TOKENIZER_MAPPING_NAMES, "mistral", "MistralCommonBackend")  # as if installed
    save_model(tiny_model("mistral"), tmp_path)
    (tmp_path / "tekken.json").write_text(json.dumps({}))
    assert load_chat(ModelSettings(model=str(tmp_path))).tokenizer.chat_template == TEMPLATES["chatml"][0]
    assert {options["mistral_format"] for options in asked} == {False}


def test_the_jinja_that_is_required_is_one_that_transformers_accepts():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert any(line.lower().startswith("jinja2>=3.1.6") for line in project["dependencies"])


def test_the_trees_attention_leaves_cudnn_out(monkeypatch):
    fused, allowed = torch.nn.functional.scaled_dot_product_attention, set()

    def watched(*inputs, **options):
        allowed.add(torch.backends.cuda.cudnn_sdp_enabled())
        return fused(*inputs, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", watched)
    local(tiny_model()).logprobs([ASK], ["Rome"])
    assert allowed == {False}
