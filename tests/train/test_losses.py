"""The shared opening, a plug-in loss and a choice of layers, through the stages."""

import json
import shutil

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

from reflectune.common import UserError
from reflectune.train.trainers import train
from tests.launching import history
from tests.runs import terse_model
from tests.train.conftest import sft

PLUGIN = """
import torch
from reflectune.train.losses import cross_entropy

class Anchored:
    def __init__(self, weight=0.0):
        self.weight = weight

    def __call__(self, batch):
        ends = torch.cat([batch.rows.diff() == 1, torch.tensor([True], device=batch.rows.device)])
        assert ends.tolist() == (batch.labels == batch.stop_token).tolist() and batch.rows[0] == 0
        assert batch.logits.dtype == torch.float32 and not batch.base_logits().requires_grad
        base = torch.nn.functional.cross_entropy(batch.base_logits(), batch.labels, reduction="sum")
        return cross_entropy(batch) + self.weight * base

class Unsaid:
    __call__ = staticmethod(cross_entropy)

class Plain(Unsaid):
    needs = set()

def unsummed(batch):
    return batch.logits[:, 0]

def failing(batch):
    return 1 / 0
"""


@pytest.fixture
def mine(tmp_path):
    (tmp_path / "mine.py").write_text(PLUGIN)
    return tmp_path / "mine.py"


@pytest.fixture
def blocks_seen():
    """For each pass of a block: its number, its tokens, and whether a gradient will flow out of it."""
    seen = []

    def note(module, _inputs, output):
        if isinstance(module, LlamaDecoderLayer):
            seen.append((module.self_attn.layer_idx, output.shape[:2], output.requires_grad))

    with torch.nn.modules.module.register_module_forward_hook(note):
        yield seen


def weights(run, stage="sft"):
    return load_file(run.adapters.training(stage).final / "adapter_model.safetensors")


def assert_same_training(one, other, stage):
    for metric in ("loss", "grad_norm"):
        assert history(one.folder, stage, metric) == pytest.approx(history(other.folder, stage, metric), rel=1e-3)
    torch.testing.assert_close(weights(one, stage), weights(other, stage), atol=2e-4, rtol=0)


@pytest.mark.parametrize("stage", ["sft", "dpo"])
def test_a_shared_opening_trains_as_stock_trl_does_on_fewer_tokens(finished, again, monkeypatch, blocks_seen, stage):
    tokens = []
    for shared in (True, False):
        if not shared:
            monkeypatch.setattr("reflectune.train.shared_prefix.obstacle", lambda *_: "this test")
        run = again(**{f"{stage}__gradient_checkpointing": shared})
        shutil.rmtree(run.folder / "adapters/main" / stage)
        train(run, stage)
        assert_same_training(run, finished, stage)
        tokens.append(blocks_seen[0][1].numel())
        blocks_seen.clear()
    assert tokens[0] < 0.8 * tokens[1]


@pytest.mark.parametrize("options", [{}, {"sft__padding_free": True}], ids=["shared", "stock"])
def test_a_plugin_loss_is_normalized_as_trls_own(finished, again, mine, options):
    run = again("adapters", sft__loss=f"{mine}:Anchored", **options)
    sft(run)
    assert_same_training(run, finished, "sft")


def test_base_logits_are_the_base_models_and_a_losss_options_and_source_are_settings(again, mine):
    whole = {"sft__loss": f"{mine}:Anchored", "sft__per_device_train_batch_size": 64}
    plain = again("adapters", **whole, variant="plain")
    sft(plain)
    anchored = again(**whole, plugins={"Anchored": {"weight": 2}})
    sft(anchored)
    first, second = (entry["loss"] for entry in json.loads((plain.folder / "adapters/plain/sft/log.json").read_text()))
    assert second < first - 0.01
    assert history(anchored.folder, "sft") == pytest.approx([3 * first, second + 2 * first], rel=1e-3)
    mine.write_text(PLUGIN + "# edited")
    with pytest.raises(UserError, match=r"other settings \(sft.loss was 'Anchored:"):
        sft(again(**whole, plugins={"Anchored": {"weight": 2}}))


@pytest.mark.parametrize(("name", "passes"), [("Unsaid", 4), ("Plain", 2)])
def test_under_zero3_a_loss_pays_for_the_base_unless_it_needs_none(again, mine, blocks_seen, monkeypatch, name, passes):
    monkeypatch.setattr("reflectune.train.sft.zero_stage", lambda _: 3)
    sft(again("adapters", sft__loss=f"{mine}:{name}", sft__max_steps=1, sft__per_device_train_batch_size=1))
    assert [block for block, _, _ in blocks_seen].count(1) == passes


@pytest.mark.parametrize(("name", "message"), [("unsummed", "sum it over"), ("failing", "failed .ZeroDivisionError")])
def test_a_faulty_loss_gets_one_line(again, mine, name, message):
    with pytest.raises(UserError, match=message):
        sft(again("adapters", sft__loss=f"{mine}:{name}"))


@pytest.mark.parametrize("checkpointing", [False, True])
def test_the_backward_pass_stops_below_the_adapted_layers(again, blocks_seen, checkpointing):
    run = again("adapters", lora__layers=0.5, sft__gradient_checkpointing=checkpointing)
    sft(run)
    assert {(block, flows) for block, _, flows in blocks_seen} == {(0, False), (1, True)}
    assert len(weights(run)) == 14
    assert all(".layers.1." in name and tensor.any() for name, tensor in weights(run).items())
    loaded = PeftModel.from_pretrained(terse_model().model, run.adapters.training("sft").final)
    assert sum("lora_" in name for name, _ in loaded.named_parameters()) == 14


def test_the_new_keys_defaults_stay_out_of_the_fingerprint(finished):
    settings = finished.adapters.training("sft").settings
    assert not {"loss", "loss_options", "seed", "seeds", "layers"} & {*settings["sft"], *settings["lora"]}
