"""Adapters as others save them, switched on and off, and text models inside a multimodal wrapper."""

import copy
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoConfig, AutoModelForImageTextToText, T5Config

from reflectune.common import UserError
from reflectune.inference import loading
from reflectune.inference import manager as adapters
from reflectune.inference.engine.teacher_forcing import head_logits, read_rows
from reflectune.inference.generation import Request, chat_messages
from reflectune.inference.identity import adapter_digest, tokenizer_digest
from reflectune.inference.loading import LanguageModel, load_model, non_text_modules
from reflectune.inference.manager import BrokenAdapterError, ModelManager, attach
from reflectune.settings.models import GeneratorSettings, NliSettings
from tests.families import local, plain_logits
from tests.tiny import TEMPLATES, save_model, tiny_model, tiny_tokenizer

ASK = chat_messages("", [], "Why?")


@dataclass
class Source:
    model: GeneratorSettings
    adapter: Path | None = None


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return GeneratorSettings(model=save_model(tiny_model(), tmp_path_factory.mktemp("base")), dtype="float32")


def adapted(folder, lm=None, lora=None, **saving):
    """Save a LoRA adapter that changes the logits, and return the model that has it on."""
    lm = lm or tiny_model()
    config = LoraConfig(**{"r": 2, "target_modules": "all-linear", "init_lora_weights": False} | (lora or {}))
    get_peft_model(lm.model, config).eval().save_pretrained(folder, **saving)
    return lm


def assert_behaves_as(backend, lm, messages=ASK):
    """Compare with the model's own forward pass."""
    tokens = lm.chat.encode(messages)
    expected = plain_logits(lm, tokens)[-1].softmax(-1)
    (states,) = read_rows(backend.states(), [tokens], [[-1]])
    torch.testing.assert_close(head_logits(backend.states(), states[0, 0]).softmax(-1), expected, atol=1e-5, rtol=0)
    options = [lm.chat.tokenize(text)[0] for text in "tf"]
    assert backend.option_logprobs([messages], ["true", "false"])[0] == pytest.approx(expected[options].log(), abs=1e-4)


def test_backends_with_and_without_an_adapter_alternate_without_reading_a_file(base, tmp_path, monkeypatch):
    tuned, models = adapted(tmp_path), ModelManager(NliSettings())
    on, off = models.backend(Source(base, tmp_path)), models.backend(Source(base))
    first = on.generate([Request(ASK)])
    for name in ("load_model", "load_chat", "attach"):
        monkeypatch.setattr(adapters, name, None)
    for _ in range(2):
        assert_behaves_as(off, tiny_model())
        assert off.generate([Request(ASK)]) != first
        assert_behaves_as(on, tuned)
        assert on.generate([Request(ASK)]) == first
    assert not any(parameter.requires_grad for parameter in on.states().model.parameters())


def test_another_adapter_takes_the_place_of_one_that_is_switched_off(base, tmp_path):
    models = ModelManager(NliSettings())
    for name, rank in (("one", 2), ("two", 3)):
        tuned = adapted(tmp_path / name, lora={"r": rank})
        assert_behaves_as(models.backend(Source(base, tmp_path / name)), tuned)
        assert_behaves_as(models.backend(Source(base)), tiny_model())


@pytest.mark.parametrize("whole_tokenizer", [True, False])
@pytest.mark.parametrize("base_has_one", [True, False])
def test_an_adapters_own_template_is_used(tmp_path, whole_tokenizer, base_has_one):
    lm, folder = tiny_model(), tmp_path / "adapter"
    lm.chat.tokenizer.chat_template = TEMPLATES["chatml"][0] if base_has_one else None
    base = GeneratorSettings(model=save_model(lm, tmp_path / "base"))
    adapted(folder)
    if whole_tokenizer:
        lm.chat.tokenizer.save_pretrained(folder)
    before = tokenizer_digest(folder)
    (folder / "chat_template.jinja").write_text("Own. " + TEMPLATES["chatml"][0])
    assert tokenizer_digest(folder) != before and (before is not None) == whole_tokenizer
    models = ModelManager(NliSettings())
    assert models.model(base, folder).chat.render(ASK) == "Own. " + tiny_model().chat.render(ASK)
    if base_has_one:
        assert models.model(base).chat.render(ASK) == tiny_model().chat.render(ASK)


@pytest.mark.parametrize(
    "lora", [{}, {"modules_to_save": ["embed_tokens", "lm_head"]}, {"target_modules": ["embed_tokens", "lm_head"]}]
)
def test_an_adapter_with_added_tokens_loads_and_leaves_the_base_as_it_was(base, tmp_path, lora):
    lm, models = tiny_model(), ModelManager(NliSettings())
    lm.chat.tokenizer.add_tokens(["glorp", "fnord"])
    lm.model.resize_token_embeddings(len(lm.chat.tokenizer), mean_resizing=False)
    adapted(tmp_path, lm, lora, save_embedding_layers=True).chat.tokenizer.save_pretrained(tmp_path)
    assert_behaves_as(models.backend(Source(base, tmp_path)), lm, chat_messages("", [], "glorp fnord"))
    assert_behaves_as(models.backend(Source(base)), tiny_model())


def test_bin_weights_load_and_are_part_of_the_digest(base, tmp_path):
    tuned = adapted(tmp_path, safe_serialization=False)
    assert_behaves_as(ModelManager(NliSettings()).backend(Source(base, tmp_path)), tuned)
    before = adapter_digest(tmp_path)
    adapted(tmp_path, tiny_model(seed=1), safe_serialization=False)
    assert adapter_digest(tmp_path) != before


@pytest.mark.parametrize("content", [{"a": Path("x")}, [1], b"", b"not a pickle", b"PK\x03\x04cut"])
def test_a_bin_file_that_is_not_weights_alone_is_refused(tmp_path, content):
    path = tmp_path / "adapter_model.bin"
    path.write_bytes(content) if isinstance(content, bytes) else torch.save(content, path)
    with pytest.raises(BrokenAdapterError):
        attach(tiny_model().model, tmp_path)


def test_an_activated_lora_is_refused_by_name(base, tmp_path):
    adapted(tmp_path, lora={"alora_invocation_tokens": tiny_model().chat.encode(ASK)[-3:], "task_type": "CAUSAL_LM"})
    with pytest.raises(UserError, match="activated LoRA"):
        ModelManager(NliSettings()).model(base, tmp_path)


def test_running_out_of_memory_does_not_make_an_adapter_broken(tmp_path, monkeypatch):
    def fail(*_, torch_device, **__):
        raise torch.OutOfMemoryError(f"no room on {torch_device}")

    adapted(tmp_path)
    monkeypatch.setattr(PeftModel, "from_pretrained", fail)
    with pytest.raises(torch.OutOfMemoryError, match="on cpu"):
        attach(tiny_model().model, tmp_path)


def test_a_process_makes_its_own_gpu_the_current_one(monkeypatch):
    chosen = []
    monkeypatch.setenv("LOCAL_RANK", "3")
    for name, fake in {"is_available": lambda: True, "device_count": lambda: 8, "set_device": chosen.append}.items():
        monkeypatch.setattr(torch.cuda, name, fake)
    assert [loading.local_device()] == chosen == [torch.device("cuda", 3)]


_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
_QWEN_TOWER = {"hidden_size": 16, "intermediate_size": 16, "depth": 2, "num_heads": 2, "out_hidden_size": 32}
_SECTIONS = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}}
WRAPPERS = {
    "mistral3": ({"model_type": "mistral"}, _TOWER | {"model_type": "pixtral", "head_dim": 8}),
    "qwen2_5_vl": (_SECTIONS, _QWEN_TOWER),
    "qwen3_vl": (_SECTIONS, _QWEN_TOWER | {"deepstack_visual_indexes": [0]}),
    "gemma3": ({"sliding_window": 6}, _TOWER),
}


@pytest.mark.parametrize("name", WRAPPERS)
def test_a_text_model_inside_a_multimodal_wrapper_samples_scores_and_takes_an_adapter(tmp_path, name):
    plain, (text, tower) = tiny_model(), copy.deepcopy(WRAPPERS[name])
    sizes = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "head_dim")
    sizes += ("num_key_value_heads", "initializer_range", "bos_token_id", "eos_token_id", "pad_token_id")
    text |= {size: getattr(plain.model.config, size) for size in sizes}
    config = AutoConfig.for_model(name, text_config=text, vision_config=tower)
    lm = LanguageModel(AutoModelForImageTextToText.from_config(config, dtype=torch.float32).eval(), plain.chat)
    settings = GeneratorSettings(model=save_model(lm, tmp_path / "base"), dtype="float32")
    backend = local(load_model(settings))
    assert_behaves_as(backend, lm)
    tokens = lm.chat.encode(ASK)
    for _ in range(4):
        tokens.append(int(plain_logits(lm, tokens)[-1].argmax()))
    (reply,), _ = backend.generate([Request(ASK, max_new_tokens=4), Request(ASK, (1, 2, 3), 4)])
    assert reply.text == lm.chat.tokenizer.decode(tokens[-4:], skip_special_tokens=True).strip()

    adapted(tmp_path / "adapter", lm, {"exclude_modules": non_text_modules(lm.model)})
    lm.model(torch.tensor([tokens])).logits.sum().backward()
    assert {weight.grad is not None for weight in lm.model.parameters() if weight.requires_grad} == {True}
    assert_behaves_as(ModelManager(NliSettings()).backend(Source(settings, tmp_path / "adapter")), lm)


def test_a_model_that_is_no_causal_language_model_is_named_as_such(tmp_path):
    T5Config().save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    with pytest.raises(UserError, match="a t5 model, not a causal language model"):
        load_model(GeneratorSettings(model=str(tmp_path)))
