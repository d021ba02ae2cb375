"""What a trainer is set up with: tokenized rows, TRL's options, the model to start from, and the libraries' state.

TRL would render each whole conversation, which trains on whatever a template writes after the stop token and, with a
thinking template, on a prompt that inference never sees.
"""

import atexit
import gc
import os
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any
from unittest.mock import patch

import datasets
import torch
from accelerate.state import AcceleratorState, GradientState
from peft import LoraConfig, PeftModel
from transformers import AutoConfig
from transformers.integrations.deepspeed import unset_hf_deepspeed_config
from transformers.utils import logging as transformers_logging

from reflectune.common import UserError
from reflectune.inference.chat import Chat
from reflectune.inference.engine.decoding import StopRules
from reflectune.inference.engine.reflection import Layout, nearest_digit
from reflectune.inference.generation import Listed, Message, Request
from reflectune.inference.loading import (
    blocks_of,
    from_pretrained,
    load_weights,
    local_device,
    non_text_modules,
    resolve_dtype,
    weight_options,
)
from reflectune.inference.manager import read_weights
from reflectune.settings.training import TrainerSettings, trainer_settings
from reflectune.store.checkpoints import Checkpoint, TrainerFolder
from reflectune.store.records import DpoRow, SftRow
from reflectune.store.run import Row, Run, row_content
from reflectune.store.table import world_size
from reflectune.train.checkpoints import RESUME_FOLDER, check_fit, zero_stage

UNTRAINED = -100
SIDES = ("chosen", "rejected")


@dataclass(frozen=True)
class Encoded:
    """A row under TRL's column names, and the length of its longest sequence."""

    columns: dict[str, Any]
    length: int


@dataclass(frozen=True)
class _Step:
    """One token of a reflection."""

    token: int  # what is fed on
    label: int
    soft_labels: dict[int, float]
    share: float = -1.0  # at a share's digit, the true one
    names: bool = False  # it is part of an alternative, or ends one


class Encoder:
    """Encodes rows for one policy."""

    def __init__(self, chat: Chat, alternatives: int | None = None) -> None:
        self.chat, self._alternatives = chat, alternatives
        self.reflects = alternatives is not None
        self._stop_rules = StopRules(chat, None)
        self.stop = self._stop_rules.end_of_reply

    @cached_property
    def layout(self) -> Layout:
        """The punctuation of reflections."""
        return Layout(self._stop_rules)

    def sft(self, row: SftRow) -> Encoded:
        """Encode a row so that only its completion has labels."""
        if row.listed:
            prompt, steps = self._answered(row.prompt, row.listed), self._reflection(row.listed)
            columns: dict[str, Any] = {
                "input_ids": prompt + [step.token for step in steps],
                "labels": [UNTRAINED] * len(prompt) + [step.label for step in steps],
                "soft_tokens": [list(step.soft_labels) for step in steps],
                "soft_weights": [list(step.soft_labels.values()) for step in steps],
                "shares": [step.share for step in steps],
            }
            return Encoded(columns, len(prompt) + len(steps))
        prompt, reply = self.chat.encode(row.prompt), self._reply(row.completion)
        columns = {"input_ids": prompt + reply, "labels": [UNTRAINED] * len(prompt) + reply}
        return Encoded(columns, len(prompt) + len(reply))

    def dpo(self, row: DpoRow) -> Encoded:
        """Encode a pair."""
        if row.chosen_listed:
            columns: dict[str, Any] = {"prompt_ids": self._answered(row.prompt, row.chosen_listed)}
            for side, listed in (("chosen", row.chosen_listed), ("rejected", row.rejected_listed)):
                steps = self._reflection(listed)
                columns[f"{side}_ids"] = [step.token for step in steps]
                columns[f"{side}_names"] = [step.names for step in steps]
                columns[f"{side}_shares"] = [step.share for step in steps]
            return Encoded(columns, len(columns["prompt_ids"]) + max(len(columns[f"{side}_ids"]) for side in SIDES))
        prompt, chosen, rejected = self.chat.encode(row.prompt), self._reply(row.chosen), self._reply(row.rejected)
        columns = {"prompt_ids": prompt, "chosen_ids": chosen, "rejected_ids": rejected}
        return Encoded(columns, len(prompt) + max(len(chosen), len(rejected)))

    def unchanged(self, row: Row) -> Encoded:
        """Leave a plug-in's row for TRL to tokenize, and measure it where it has one of TRL's layouts."""
        columns = row_content(row)
        prompt = columns.get("prompt") or ""
        length = len(self.chat.tokenize(prompt) if isinstance(prompt, str) else self.chat.encode(prompt))
        replies = [reply for name in ("completion", "chosen", "rejected") if (reply := columns.get(name))]
        texts = [[{"content": reply}] if isinstance(reply, str) else reply for reply in replies]
        return Encoded(columns, length + max((len(self._reply(turns)) for turns in texts), default=0))

    def _answered(self, prompt: Sequence[Message], listed: Sequence[Listed]) -> list[int]:
        return self.layout.answered(Request(prompt, prefill=listed[0].answer))

    def _reflection(self, listed: Sequence[Listed]) -> list[_Step]:
        """Return what follows the base model's answer. A list that lacks alternatives is not taught to end."""
        layout, steps = self.layout, []
        for place, one in enumerate(listed):
            opening = [*one.tokens, *layout.open]
            soft = [*one.soft_labels, *({token: 1.0} for token in opening[len(one.soft_labels) :])]
            for depth, (token, labels) in enumerate(zip(opening, soft, strict=True)):
                steps.append(_Step(token, token, labels, names=place > 0 and depth <= len(one.tokens)))
            steps.append(_Step(layout.digits[one.digit], layout.digits[nearest_digit(one.share)], {}, one.share))
            closing = layout.end if place == self._alternatives else layout.next
            steps += [_Step(token, token, {token: 1.0}) for token in closing]
        return steps

    def _reply(self, turns: Sequence[Message]) -> list[int]:
        return [*self.chat.tokenize(self.chat.escape_special_tokens(turns[0]["content"])), self.stop]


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


@contextmanager
def training_state(job: TrainJob) -> Iterator[None]:
    """Set the libraries up for a trainer, and leave none of its state to the next stage."""
    logs = str(job.training.folder / "logs")
    environment = {name: os.environ.get(name, logs) for name in ("TENSORBOARD_LOGGING_DIR", "WANDB_DIR")}
    skip_shared_memory_build()
    datasets.disable_progress_bars()
    transformers_logging.disable_progress_bar()
    try:
        with (
            patch.dict(os.environ, environment),
            warnings.catch_warnings(),
            head_on_trained_positions(),
        ):
            # ZeRO-3 calls these hundreds of times a step, and nothing that a user can do would change that.
            warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
            yield
    finally:
        reset_global_state()
        gc.collect()
        torch.cuda.empty_cache()
    # The process group stays for the next trainer: a second one would meet the first one's keys in the store.
    atexit.unregister(_leave_process_group)
    atexit.register(_leave_process_group)


def _leave_process_group() -> None:
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
