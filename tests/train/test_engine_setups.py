"""The scorer's tree and the sampler on models that are adapted, quantized or spread over devices."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from reflectune.inference.engine.sampler import Sampler
from reflectune.inference.engine.teacher_forcing import head_logits, read_rows
from reflectune.inference.loading import LanguageModel, load_model, resolve_dtype
from reflectune.settings.models import ModelSettings
from tests.families import plain_logits
from tests.inference.test_sampler import ask, plain_replies
from tests.inference.test_tree import assert_plain, branching
from tests.tiny import save_model, tiny_model

SEQUENCES, POSITIONS = branching(7, count=2)
REQUESTS = [ask("Why?", tokens=3)]


def assert_exact(lm, sampler):
    states = read_rows(lm, SEQUENCES, POSITIONS, [2, 1])
    assert_plain(lm, SEQUENCES, POSITIONS, states)
    torch.testing.assert_close(head_logits(lm, states[0], [9, 4]), head_logits(lm, states[0])[..., [9, 4]])
    assert sampler.generate(REQUESTS) == plain_replies(lm, REQUESTS)
    return states[0]


def with_lora(lm, targets):
    from peft import LoraConfig, get_peft_model

    return get_peft_model(lm.model, LoraConfig(r=2, target_modules=targets, init_lora_weights=False)).eval()


def test_adapters_may_be_switched_and_disabled_between_calls():
    lm = tiny_model(tie_word_embeddings=False)
    sampler = Sampler(lm)
    base = assert_exact(lm, sampler)
    adapted = with_lora(lm, ["k_proj", "down_proj", "lm_head"])
    adapted.add_adapter("other", adapted.peft_config["default"])
    first = assert_exact(lm, sampler)
    adapted.set_adapter("other")
    second = assert_exact(lm, sampler)
    with adapted.disable_adapter():
        assert torch.equal(assert_exact(lm, sampler), base)
    assert not torch.allclose(first, base, atol=0.01)
    assert not torch.allclose(first, second, atol=0.01)


@pytest.mark.slow
def test_offloaded_weights(tmp_path):
    plain = tiny_model(tie_word_embeddings=False)
    places = {"model.layers.0": "cpu", "model.rotary_emb": "cpu"}
    places |= dict.fromkeys(["model.embed_tokens", "model.layers.1", "model.norm", "lm_head"], "disk")
    folder = save_model(plain, tmp_path / "model")
    model = AutoModelForCausalLM.from_pretrained(folder, device_map=places, offload_folder=tmp_path / "offload")
    assert model.lm_head.weight.is_meta
    lm = LanguageModel(model, plain.chat)
    torch.testing.assert_close(assert_exact(lm, Sampler(lm)), assert_exact(plain, Sampler(plain)))


@pytest.mark.slow
def test_4bit_weights_are_read_and_can_be_trained_through_afterwards(tmp_path):
    folder = save_model(tiny_model(hidden_size=64, head_dim=16, intermediate_size=128), tmp_path)
    lm = load_model(ModelSettings(model=folder, dtype="float32", load_in_4bit=True))
    adapted = with_lora(lm, ["q_proj"])

    def gradient():
        tokens = torch.tensor([SEQUENCES[1]])
        loss = adapted.train()(tokens, labels=tokens).loss
        adapted.eval()
        return torch.autograd.grad(loss, next(p for p in adapted.parameters() if p.requires_grad))[0]

    before = gradient()
    [states] = read_rows(lm, SEQUENCES[1:2], POSITIONS[1:2])
    assert [len(replies) for replies in Sampler(lm).generate(REQUESTS)] == [3]
    torch.testing.assert_close(gradient(), before)
    ours, own = head_logits(lm, states[:, 0]), plain_logits(lm, SEQUENCES[1])[POSITIONS[1]]
    assert (ours - own).norm() < 0.05 * own.norm()  # the 4-bit kernel of a CPU computes in bfloat16


def test_a_text_decoder_inside_a_multimodal_model():
    from transformers import Gemma3Config, Gemma3ForConditionalGeneration

    text = tiny_model("gemma3_text", sliding_window=6)
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 1}
    config = Gemma3Config(text_config=text.model.config.to_dict(), vision_config=vision)
    lm = LanguageModel(Gemma3ForConditionalGeneration(config).eval(), text.chat)
    assert_exact(lm, Sampler(lm))


@pytest.mark.parametrize(
    ("cpu", "dtype"),
    [
        ({"cpu_name": "AMD EPYC", "avx512_bf16": True}, torch.bfloat16),
        ({"cpu_name": "AMD EPYC", "avx512_bf16": False}, torch.float32),
        ({"cpu_name": "Intel Xeon", "avx512_bf16": True, "amx_bf16": True}, torch.bfloat16),
        ({"cpu_name": "Intel Xeon", "avx512_bf16": True, "amx_bf16": False}, torch.float32),
        ({"architecture": "arm64"}, torch.float32),
    ],
)
def test_auto_takes_bfloat16_only_on_cpus_that_are_faster_in_it(monkeypatch, cpu, dtype):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: cpu)
    assert resolve_dtype("auto") == dtype
