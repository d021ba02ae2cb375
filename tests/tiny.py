"""Tiny random models and byte-level tokenizers, made offline."""

import re
from importlib.util import find_spec
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from reflectune.inference.chat import Chat
from reflectune.inference.loading import LanguageModel

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_CHATML_TURNS = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{{ '\\n' }}{% endfor %}"
_CHATML_REPLY = "<|im_start|>assistant{{ '\\n' }}"
_EMPTY_TRACE = "{{ '<think>\\n\\n</think>\\n\\n' }}"

# name: (template, end of turn, other control tokens)
TEMPLATES = {
    "chatml": (
        _CHATML_TURNS + "{% if add_generation_prompt %}" + _CHATML_REPLY + "{% endif %}",
        "<|im_end|>",
        ["<|im_start|>"],
    ),
    "llama3": (
        "<|begin_of_text|>{% for m in messages %}<|start_header_id|>{{ m.role }}<|end_header_id|>\n\n"
        "{{ m.content | trim }}<|eot_id|>{% endfor %}"
        "{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>{{ '\\n\\n' }}{% endif %}",
        "<|eot_id|>",
        ["<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>"],
    ),
    # As in Qwen3: a closing assistant turn carries an empty trace, and so does the prompt when thinking is off.
    "qwen3": (
        "{% for m in messages %}<|im_start|>{{ m.role }}{{ '\\n' }}"
        "{% if m.role == 'assistant' and loop.last %}" + _EMPTY_TRACE + "{% endif %}"
        "{{ m.content.split('</think>')[-1] if m.role == 'assistant' else m.content }}<|im_end|>{{ '\\n' }}{% endfor %}"
        "{% if add_generation_prompt %}" + _CHATML_REPLY + "{% if enable_thinking is defined and not enable_thinking %}"
        "" + _EMPTY_TRACE + "{% endif %}{% endif %}",
        "<|im_end|>",
        ["<|im_start|>"],
    ),
    "no_system": (
        "{% if messages[0].role == 'system' %}{{ raise_exception('no system turn') }}{% endif %}"
        "" + _CHATML_TURNS + "{% if add_generation_prompt %}" + _CHATML_REPLY + "{% endif %}",
        "<|im_end|>",
        ["<|im_start|>"],
    ),
}


def _real_template(name):
    """A model's own template, as TRL ships it, with every tag in it taken for a special token."""
    text = (Path(find_spec("trl").origin).parent / "chat_templates" / f"{name}.jinja").read_text(encoding="utf-8")
    tags = r"<\|\w+\|?>|<\w+\|>|<｜[^｜]+｜>|\[/?[A-Z_]{4,}\]|</?think>|<\w+_of_turn>"
    spelled = {"<think>", "</think>"} if name.startswith("olmo") else set()
    found = set(re.findall(tags, text))
    return text, "</s>", sorted((found | ({"<think>", "</think>"} if "think>" in text else set())) - spelled)


def tiny_tokenizer(template="chatml"):
    """One token a byte, plus the control tokens of a template: one of `TEMPLATES`, or `trl/NAME`."""
    real = template.startswith("trl/")
    chat_template, end, controls = _real_template(template[4:]) if real else TEMPLATES[template]
    vocabulary = {byte: index for index, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    backend = Tokenizer(models.BPE(vocabulary, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens([end, *controls])
    if template == "qwen3":
        backend.add_tokens(["<think>", "</think>"])
    named = {"eos_token": end, "pad_token": end} | ({"bos_token": "<s>"} if real else {})
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=chat_template, **named)


def tiny_model(model_type="llama", template="chatml", seed=0, thinking=False, **overrides):
    """A float32 `LanguageModel` whose random weights are large enough for the context to matter."""
    tokenizer = tiny_tokenizer(template)
    sizes = {
        "vocab_size": len(tokenizer),
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 8,
        "max_position_embeddings": 4096,
        "initializer_range": 0.2,
        "bos_token_id": None,
        "eos_token_id": tokenizer.eos_token_id,
        "pad_token_id": tokenizer.pad_token_id,
    }
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **sizes | overrides), dtype=torch.float32)
    return LanguageModel(model.eval(), Chat(tokenizer, thinking=thinking))


def save_model(language_model, folder):
    """Save a model with its tokenizer, and return the name that loads it."""
    language_model.model.save_pretrained(folder)
    language_model.chat.tokenizer.save_pretrained(folder)
    return str(folder)
