"""The libraries' private hooks are still there, and still do what the trainers need of them."""

import inspect
import weakref

import pytest
import torch
import trl
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState, PartialState
from transformers.integrations import deepspeed as integration
from trl.trainer.utils import add_fused_lm_head

from reflectune.train import setup as trl_compat
from reflectune.train.grpo import _unsharded
from tests.tiny import tiny_model


@pytest.fixture(autouse=True)
def fresh_state():
    yield
    trl_compat.reset_global_state()


@pytest.fixture
def zero3(monkeypatch):
    config = integration.HfDeepSpeedConfig.__new__(integration.HfDeepSpeedConfig)
    config.is_zero3 = lambda: True
    monkeypatch.setattr(integration, "_hf_deepspeed_config_weak_ref", weakref.ref(config))
    assert integration.is_deepspeed_zero3_enabled()
    yield config


@pytest.mark.parametrize(
    ("trainer", "hook", "parameters"),
    [
        *[(name, "_send_telemetry", []) for name in ("SFT", "DPO", "GRPO")],
        ("DPO", "_prepare_dataset", ["dataset", "processing_class", "args", "dataset_name"]),
        ("GRPO", "_tokenize_prompts", ["prompts"]),
        ("GRPO", "_calculate_rewards", ["inputs", "prompts", "completions", "completion_ids_list"]),
    ],
)
def test_an_overridden_method_exists_and_is_called(trainer, hook, parameters):
    kind = getattr(trl, f"{trainer}Trainer")
    assert list(inspect.signature(getattr(kind, hook)).parameters) == ["self", *parameters]
    assert any(f"self.{hook}(" in inspect.getsource(inspect.getmodule(base)) for base in kind.__mro__[:-1])


def test_the_head_skips_untrained_positions(monkeypatch):
    from trl.trainer.utils import _ChunkedLogProbFunction as head

    seen, apply = [], head.apply
    monkeypatch.setattr(head, "apply", lambda states, *rest: seen.append(len(states)) or apply(states, *rest))
    add_fused_lm_head(model := tiny_model().model)
    with trl_compat.head_on_trained_positions():
        model(torch.arange(6)[None], labels=torch.tensor([[-100] * 4 + [4, 5]]), fused_lm_head=True)
    assert seen == [2]


def test_models_load_whole_for_a_while(zero3):
    with _unsharded:
        assert not integration.is_deepspeed_zero3_enabled()
    assert integration.is_deepspeed_zero3_enabled()


def test_a_lone_process_takes_one_gpu(tmp_path):
    config = trl.SFTConfig(str(tmp_path), use_cpu=True, bf16=False, per_device_train_batch_size=2)
    config._n_gpu = 8
    assert config.train_batch_size == 16
    trl_compat.use_one_gpu(config)
    assert (config.n_gpu, config.train_batch_size) == (1, 2)


def test_no_state_is_left_for_the_next_trainer(zero3):
    Accelerator(cpu=True)
    states = (AcceleratorState, PartialState, GradientState)
    assert all(state._shared_state for state in states)
    trl_compat.reset_global_state()
    assert not any(state._shared_state for state in states)
    assert not integration.is_deepspeed_zero3_enabled()


@pytest.mark.slow
def test_deepspeed_skips_its_shared_memory_build_on_cpus(monkeypatch, tmp_path):
    from deepspeed.comm.torch import build_shm_op
    from deepspeed.ops import __compatible_ops__ as compatible

    monkeypatch.setenv("ACCELERATE_USE_DEEPSPEED", "true")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setitem(compatible, "deepspeed_shm_comm", True)
    with trl_compat.training_state(tmp_path):
        assert compatible["deepspeed_shm_comm"] is False
        assert build_shm_op() is None
