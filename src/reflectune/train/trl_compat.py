"""Every private hook of TRL, transformers, accelerate and DeepSpeed that the trainers rely on. Each has a test."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

import torch
from accelerate.state import AcceleratorState, GradientState
from transformers.integrations.deepspeed import unset_hf_deepspeed_config


class TrainerHooks:
    """Gives a TRL trainer's private methods public names. It goes before TRL's class among the bases."""

    prepares_dataset = True  # if not, its rows are tokenized already

    def save_checkpoint(self, save: Callable[[], None]) -> None:
        """Called when a checkpoint is due. `save` writes it to `checkpoint-STEP`."""
        save()

    def completions_to_reward(self, rows: list[Any], completions: list[Any], tokens: list[list[int]]) -> list[Any]:
        """Return what an online trainer's reward functions get as `completions`."""
        return completions

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        stock = super()._save_checkpoint  # type: ignore[misc]
        self.save_checkpoint(lambda: stock(model, trial))

    def _prepare_dataset(self, dataset: Any, *args: Any, **options: Any) -> Any:
        if not self.prepares_dataset:
            return dataset
        return super()._prepare_dataset(dataset, *args, **options)  # type: ignore[misc]

    def _calculate_rewards(self, inputs: Any, prompts: Any, completions: Any, tokens: list[list[int]]) -> Any:
        completions = self.completions_to_reward(inputs, completions, tokens)
        return super()._calculate_rewards(inputs, prompts, completions, tokens)  # type: ignore[misc]

    def _send_telemetry(self) -> None:
        """Send none, also where the library is used without the command line."""


def head_on_trained_positions() -> AbstractContextManager[Any]:
    """Skip the LM head on prompts and padding, as TRL does only where Triton runs. This name decides just that."""
    return patch("trl.trainer.utils._use_triton", lambda device: True)


def unsharded() -> AbstractContextManager[Any]:
    """Load models whole. Once a config exists under ZeRO-3 they load sharded, and only its trainer could run them."""
    return patch("transformers.integrations.deepspeed._hf_deepspeed_config_weak_ref", None)


def use_one_gpu(config: Any) -> None:
    """Make a lone process that sees several GPUs train on its first: TRL refuses `DataParallel`."""
    config._n_gpu = min(config.n_gpu, 1)


def skip_shared_memory_build() -> None:
    """Keep a DeepSpeed launch on CPUs from first compiling an all-reduce for minutes. gloo does the job."""
    if os.environ.get("ACCELERATE_USE_DEEPSPEED") == "true" and not torch.cuda.is_available():
        import deepspeed.ops

        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


def reset_global_state() -> None:
    """Forget the last trainer. Left in place, ZeRO-3's config would shard every model that is loaded afterwards."""
    unset_hf_deepspeed_config()
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
