"""What the trainers change in their libraries' set-up. It matters on GPUs, and shows on a CPU."""

import sys

import pytest
import torch
from peft import peft_model
from safetensors.torch import load_file
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

from reflectune.common import UserError
from reflectune.store.manifest import load_recipe
from reflectune.store.run import Run
from reflectune.train.setup import TrainJob
from tests.runs import brief_recipe, cli, exact_recipe
from tests.train.conftest import dpo, grpo, sft


def weights(run, stage):
    return load_file(run.adapters.training(stage).final / "adapter_model.safetensors")


@pytest.mark.slow
def test_on_a_4bit_base_steps_that_bfloat16_would_round_away_move_every_weight(tmp_path):
    policy, steps = {"dtype": "bfloat16", "load_in_4bit": True}, {"max_steps": 2, "per_device_train_batch_size": 64}
    recipe = brief_recipe(tmp_path, count=8, policy=policy, sft=steps, dpo=steps | {"learning_rate": 1e-6})
    assert cli("run", "--config", recipe, "--stages", "[sample,summarize,sft,pairs,dpo]") is None
    start, end = (weights(Run(load_recipe(recipe)), stage) for stage in ("sft", "dpo"))
    moves = torch.cat([(end[name] - start[name]).float().abs().flatten() for name in start])
    assert (moves > 0).float().mean() > 0.95
    assert moves.max() < 3e-6  # Adam's two steps, so the start was not rounded either


@pytest.mark.parametrize("reentrant", [False, True])
def test_dpos_backward_pass_stops_below_the_adapted_blocks_in_every_batch(again, reentrant):
    checkpointing = {"gradient_checkpointing": True, "activation_checkpointing_kwargs": {"use_reentrant": reentrant}}
    options = {f"dpo__{name}": value for name, value in (checkpointing | {"start": "base"}).items()}
    run, lowest = again(variant="upper", lora__layers=0.5, pairs__attempts=0, **options), []
    assert cli("pairs", run.folder, "--variant", "upper", "--dpo.start", "base", "--pairs.attempts", 0) is None

    def note(module, inputs):
        if isinstance(module, LlamaDecoderLayer) and module.self_attn.layer_idx == 0:
            lowest.append(inputs[0].requires_grad)

    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        dpo(run)
    assert len(lowest) >= 8 and any(lowest) == reentrant  # which cannot do without
    assert all(".layers.1." in name and tensor.any() for name, tensor in weights(run, "dpo").items())


def test_neither_a_start_nor_a_checkpoint_is_read_onto_gpu_0(again, monkeypatch):
    run, devices, read = again("dpo", dpo__save_steps=1), [], peft_model.load_peft_weights

    def noting(folder, device, **options):
        devices.append(device)
        return read(folder, device="cpu", **options)

    monkeypatch.setattr(peft_model, "infer_device", lambda: "cuda")  # as on any machine with a GPU
    monkeypatch.setattr(peft_model, "load_peft_weights", noting)
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(TrainJob, "finish", lambda *_: sys.exit())
        dpo(run)
    dpo(run)
    assert devices == ["cpu"] * 3  # the start, the start again, and the checkpoint


@pytest.mark.parametrize(("overrides", "searches"), [({}, False), ({"sft__ddp_find_unused_parameters": True}, True)])
def test_ddp_does_not_search_a_dense_model_for_unused_parameters(again, monkeypatch, overrides, searches):
    trainers = []
    monkeypatch.setattr(TrainJob, "finish", lambda _, trainer: trainers.append(trainer))
    sft(again("adapters", sft__max_steps=1, **overrides))
    assert trainers[0].accelerator.ddp_handler.find_unused_parameters is searches


def test_grpo_refuses_reflections_on_whole_replies(tmp_path):
    run = Run(load_recipe(exact_recipe(tmp_path, summarize={"final_answers": True})))
    with pytest.raises(UserError, match="GRPO cannot train a reflection on a whole reply"):
        grpo(run)
