"""One training job: its TRL options, the model that it starts from, and the global state that it must not leave."""

import atexit
import gc
import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any
from unittest.mock import patch

import datasets
import torch
from peft import LoraConfig, PeftModel
from transformers import AutoConfig
from transformers.utils import logging as transformers_logging

from reflectune.errors import UserError
from reflectune.inference.adapters import read_weights
from reflectune.inference.loading import from_pretrained, load_weights, local_device, resolve_dtype, weight_options
from reflectune.inference.parts import blocks_of, non_text_modules
from reflectune.settings.training import TrainerSettings, trainer_settings
from reflectune.store.checkpoints import Checkpoint, TrainerFolder
from reflectune.store.processes import world_size
from reflectune.store.run import Run
from reflectune.train import trl_compat
from reflectune.train.folder import RESUME_FOLDER
from reflectune.train.snapshots import check_fit

# In bfloat16 on a CPU, the fused attention's backward pass is slower than plain matrix products. Those keep
# tokens x tokens weights for each head, so long rows stay with the fused one.
_EAGER_UP_TO = 512


@dataclass(frozen=True)
class TrainJob:
    """What is trained, from which checkpoint, and into which folder."""

    run: Run
    stage: str
    training: TrainerFolder
    start: Checkpoint

    @cached_property
    def settings(self) -> TrainerSettings:
        """The stage's section of the recipe."""
        return trainer_settings(self.run.recipe, self.stage)

    @property
    def resume_folder(self) -> Path:
        """Holds the tokenized rows and the optimizer states until training ends."""
        return self.training.folder / RESUME_FOLDER

    def options(self) -> dict[str, Any]:
        """Return the arguments of TRL's config."""
        recipe, on_gpu = self.run.recipe, torch.cuda.is_available()
        dtype = resolve_dtype(recipe.policy.dtype)
        if dtype == torch.float16 and not on_gpu:
            raise UserError("Training in float16 needs a GPU; set policy.dtype to auto.")
        given = self.settings.trl_options()
        if given["learning_rate"] is None:
            given["learning_rate"] = min(
                1e-3, 1 / from_pretrained(AutoConfig, recipe.policy).get_text_config().hidden_size
            )
        checkpointing = given.pop("gradient_checkpointing")
        defaults = {
            "activation_checkpointing": on_gpu if checkpointing is None else checkpointing,
            "logging_first_step": True,
            "logging_nan_inf_filter": False,  # it would log a diverged step as the mean of the earlier ones
            "run_name": f"{self.run.folder.name}/{recipe.variant}/{self.training.folder.name}",
        }
        if not on_gpu:
            defaults["pad_to_multiple_of"] = None  # TRL pads to 128 for cuDNN's sake, which can double a CPU's work
        ours = {
            "output_dir": str(self.resume_folder),
            "seed": self.training.settings["seed"],
            "report_to": recipe.report_to if isinstance(recipe.report_to, str) else list(recipe.report_to),
            "use_cpu": not on_gpu,
            "bf16": dtype == torch.bfloat16,
            "fp16": dtype == torch.float16,
            "disable_tqdm": True,
        }
        return defaults | given | ours

    def load(self, config: Any, longest_row: int) -> tuple[Any, LoraConfig | None]:
        """Return the model to train and, if it has no adapter yet, a new one's shape. Under ZeRO-3 it loads sharded."""
        policy, sharded = self.run.recipe.policy, zero_stage(config) == 3
        if sharded and policy.load_in_4bit:
            raise UserError(
                "ZeRO-3 cannot shard a 4-bit base; launch with DDP or ZeRO-2, or unset policy.load_in_4bit."
            )
        options = weight_options(policy)
        if policy.device_map and world_size() == 1 and config.deepspeed_plugin is None:
            options["device_map"] = policy.device_map
        elif policy.load_in_4bit:
            options["device_map"] = {"": local_device()}
        if config.use_cpu and config.bf16 and longest_row <= _EAGER_UP_TO:
            options["attn_implementation"] = "eager"
        model = load_weights(policy, **options)
        if self.start.adapter is None:
            lora = self.run.recipe.lora
            excluded = "|".join(filter(None, [non_text_modules(model), _lower_blocks(model, lora.layers)]))
            shape = lora.model_dump(mode="json", exclude={"layers"}) | {"exclude_modules": excluded or None}
            return model, LoraConfig(**shape, task_type="CAUSAL_LM", revision=policy.revision)
        read_weights(self.start.adapter)
        # ZeRO-3 gathers parameters of one dtype only, and keeps float32 copies of the trained ones itself.
        model = PeftModel.from_pretrained(
            model, str(self.start.adapter), is_trainable=True, autocast_adapter_dtype=not sharded
        )
        check_fit(self.start.adapter, model)
        return model, None


def _lower_blocks(model: Any, adapted: float) -> str | None:
    """Return a pattern for the modules below the upper fraction `adapted` of the blocks."""
    if adapted == 1:
        return None
    blocks = blocks_of(model)
    name = next(name for name, module in model.named_modules() if module is blocks)
    lower = range(len(blocks) - max(1, round(adapted * len(blocks))))
    return rf"{re.escape(name)}\.({'|'.join(map(str, lower))})\..*" if lower else None


def zero_stage(config: Any) -> int:
    """Return the launch's ZeRO stage, which is 0 without DeepSpeed."""
    return int(config.deepspeed_plugin.zero_stage) if config.deepspeed_plugin else 0


@contextmanager
def training_state(job: TrainJob) -> Iterator[None]:
    """Set the libraries up for a trainer, and leave none of its state to the next stage."""
    logs = str(job.training.folder / "logs")
    environment = {name: os.environ.get(name, logs) for name in ("TENSORBOARD_LOGGING_DIR", "WANDB_DIR")}
    trl_compat.skip_shared_memory_build()
    datasets.disable_progress_bars()
    transformers_logging.disable_progress_bar()
    try:
        with (
            patch.dict(os.environ, environment),
            warnings.catch_warnings(),
            trl_compat.head_on_trained_positions(),
        ):
            # ZeRO-3 calls these hundreds of times a step, and nothing that a user can do would change that.
            warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
            yield
    finally:
        trl_compat.reset_global_state()
        gc.collect()
        torch.cuda.empty_cache()
    # The process group stays for the next trainer: a second one would meet the first one's keys in the store.
    atexit.unregister(_leave_process_group)
    atexit.register(_leave_process_group)


def _leave_process_group() -> None:
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
