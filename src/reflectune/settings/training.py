"""Settings of the trainers: the common options with LoRA defaults of ours, and TRL's others by their own names."""

import dataclasses
import difflib
import math
import os
import re
from types import NoneType, UnionType
from typing import Annotated, Any, ClassVar, Self, cast, get_args

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError, model_validator

from reflectune.common import Registry, UserError
from reflectune.settings.models import Settings

LOSSES = Registry(
    "SFT loss",
    "(batch: LossInputs) -> Tensor",
    cross_entropy="reflectune.train.losses:cross_entropy",
    share="reflectune.train.losses:ShareLoss",
)
TRAINERS = Registry(
    "trainer",
    " as a class with trainer_class, config_class and rows(run)",
    sft="reflectune.train.sft:Sft",
    dpo="reflectune.train.dpo:Dpo",
    grpo="reflectune.train.grpo:Grpo",
)
SHARED_BATCH = "REFLECTUNE_SHARED_BATCH"  # `run` tells the processes that it starts their number in this variable
Seed = Annotated[int, Field(ge=0, lt=2**32)]

# Options that the recipe or the launcher sets elsewhere, as patterns, each with what to do instead.
_OWNED = {
    "output_dir|resume_from_checkpoint|ignore_data_skip": "set run_dir or --variant; a stopped run resumes by itself",
    "deepspeed|fsdp.*|parallelism_config|accelerator_config|local_rank": "pick a launcher config instead",
    "use_cpu": "the device is found by itself, and CUDA_VISIBLE_DEVICES= hides the GPUs",
    "(bf|fp)16.*": "set policy.dtype",
    "model_init_kwargs|trust_remote_code": "set the model's options under policy",
    "report_to": "set report_to at the recipe's top level",
    "push_to_hub|hub_.*": "upload with `reflectune publish`",
    "(do_|per_device_)?eval.*|do_.*|load_best_model_at_end|metric_for_best_model|greater_is_better": (
        "`reflectune sweep` evaluates the snapshots"
    ),
    "save_only_model|save_on_each_node|save_total_limit|enable_jit_checkpoint": (
        "every snapshot and the last two optimizer states are kept; set save_steps"
    ),
    "auto_find_batch_size": "set per_device_train_batch_size and gradient_accumulation_steps",
    "truncation_mode|packing_strategy": "rows are never cut, and those past max_length are dropped",
    "chat_template.*|eos_token|dataset_(text_field|kwargs)|(completion|assistant)_only_loss|remove_unused_columns": (
        "rows are the policy's own prompt and a trained completion; set policy.thinking or summarize.instruction"
    ),
    "max_completion_length": "set summarize.max_new_tokens",
    "use_vllm|vllm_.*": "vLLM does not install beside this version of TRL, so GRPO generates in its own process",
    "sync_ref_model": "the reference is the start; for another round, set start to this adapter under a new --variant",
}
# Options that say how to log, save or spend memory, and leave the adapter as it is.
_INCIDENTAL = re.compile(
    "start|cache_gb|log_.*|logging_.*|save_.*|disable_tqdm|run_name|project|trackio_.*|ddp_.*|dataset_num_proc"
    "|dataloader_(num_workers|pin_memory|persistent_workers|prefetch_factor)|torch_empty_cache_steps"
    "|(gradient|activation)_checkpointing.*|activation_offloading|num_completions_to_print"
)


class LoraSettings(Settings):
    """The adapter's shape, under PEFT's names."""

    r: int = Field(16, ge=1)
    lora_alpha: int = Field(32, ge=1)
    lora_dropout: float = Field(0, ge=0, lt=1)
    target_modules: str | tuple[str, ...] = "all-linear"
    layers: float = Field(1, gt=0, le=1)  # the upper fraction of the blocks that is adapted

    def result_options(self) -> dict[str, Any]:
        """The options that determine the adapter."""
        return self.model_dump(mode="json", exclude={"layers"} if self.layers == 1 else None)


class TrainerSettings(Settings):
    """A trainer's section. It takes any other option of TRL's config for that trainer."""

    model_config = ConfigDict(extra="allow")
    section: ClassVar[str]

    seed: Seed | None = None  # of the new weights and the rows' order; None: the recipe's
    seeds: tuple[Seed, ...] = ()  # an adapter for each, on the same rows
    learning_rate: float = Field(2e-5, gt=0)
    num_train_epochs: float = Field(1, gt=0)
    per_device_train_batch_size: int = Field(8, ge=1)
    gradient_accumulation_steps: int = Field(1, ge=1)
    max_grad_norm: float = Field(1, ge=0)
    gradient_checkpointing: bool | None = None  # None: on a GPU, and not on a CPU
    save_steps: float = Field(0.25, gt=0)  # below 1, a share of all steps
    logging_steps: float = Field(1, gt=0)

    @property
    def batch(self) -> int:
        """The rows that one process takes in a step."""
        return self.per_device_train_batch_size * self.gradient_accumulation_steps

    def shared_among(self, processes: int) -> Self:
        """Return each process's settings where together they take this batch, or else the next that they can."""
        if processes == 1:
            return self
        unit = math.lcm(processes, getattr(self, "num_generations", 1))  # GRPO takes whole groups
        each = math.ceil(self.batch / unit) * unit // processes
        size = max(size for size in range(1, self.per_device_train_batch_size + 1) if each % size == 0)
        shared = {"per_device_train_batch_size": size, "gradient_accumulation_steps": each // size}
        return self.model_copy(update=shared)

    def result_options(self) -> dict[str, Any]:
        """The options that determine the adapter, without those that only say how to log or save."""
        options = self.model_dump(mode="json", exclude={"seed", "seeds", "loss"})  # the store names these itself
        return {key: value for key, value in options.items() if not _INCIDENTAL.fullmatch(key)}

    def trl_options(self, config_class: Any) -> dict[str, Any]:
        """Return the options that go to TRL's config, once their names and plain types agree with its fields."""
        ours = {"start", "length_cost", "loss", "seed", "seeds", "gradient_checkpointing", "cache_gb"}
        options = self.model_dump(exclude=ours)
        types: dict[str, Any] = {field.name: field.type for field in dataclasses.fields(config_class)}
        for key, value in (self.model_extra or {}).items():
            name = f"{self.section}.{key}"
            if key not in types:
                close = difflib.get_close_matches(key.lower(), [*type(self).model_fields, *types], n=1)
                cure = f"did you mean {close[0]}?" if close else f"see TRL's {config_class.__name__} for the keys."
                raise UserError(f"Unknown recipe key {name}; {cure}")
            members = get_args(types[key]) if isinstance(types[key], UnionType) else [types[key]]
            if all(member in (int, float, bool, str, NoneType) for member in members):
                try:
                    options[key] = TypeAdapter(types[key]).validate_python(value)
                except ValidationError as error:
                    raise UserError(f"Recipe key {name}: {error.errors()[0]['msg']} (given {value!r:.60}).") from None
        return options

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.seeds and self.seed is not None:
            raise UserError(f"{self.section}.seed and {self.section}.seeds are both set; keep one of them.")
        if len(set(self.seeds)) < len(self.seeds):
            raise UserError(f"{self.section}.seeds names a seed twice; give each once.")
        for key in self.model_extra or ():
            for pattern, cure in _OWNED.items():
                if re.fullmatch(pattern, key):
                    raise UserError(f"Recipe key {self.section}.{key} cannot be set; {cure}.")
        return self


class SftSettings(TrainerSettings):
    section = "sft"
    # None: 1 / the model's width, and at most 1e-3. That is 1e-3 for SmolLM2-360M, and 2.4e-4 for a 7B model.
    learning_rate: float | None = Field(None, gt=0)  # type: ignore[assignment]
    num_train_epochs: float = Field(2, gt=0)
    max_length: int | None = Field(None, ge=2)  # None: the model's window
    loss: str = "auto"  # share for reflections, else cross_entropy
    cache_gb: float = Field(8, ge=0)  # on disk, for the states of the blocks that `lora.layers` leaves frozen

    @property
    def tunes_trl_loss(self) -> bool:
        """Whether an option asks for a variant of TRL's own loss."""
        extra = self.model_extra or {}
        return bool(extra.get("loss_type", "nll") != "nll" or extra.get("label_smoothing_factor"))

    @model_validator(mode="after")
    def _check_loss(self) -> Self:
        if self.loss != "auto" and LOSSES.check(self.loss) != "cross_entropy" and self.tunes_trl_loss:
            raise UserError("sft.loss replaces TRL's loss; unset sft.loss_type and sft.label_smoothing_factor.")
        return self


class DpoSettings(TrainerSettings):
    section = "dpo"
    start: str = "auto"  # auto, sft, base or an adapter's name
    beta: float = Field(0.1, gt=0)
    max_length: int | None = Field(None, ge=2)


class GrpoSettings(TrainerSettings):
    """Its batch sizes count summaries, `num_generations` for each question."""

    section = "grpo"
    start: str = "auto"
    beta: float = Field(0.02, ge=0)
    num_generations: int = Field(8, ge=2)
    length_cost: float = Field(1e-4, ge=0)  # score for each word: 20 words cost as much as the default pairs.margin


def trainer_name(stage: str) -> str:
    """Return the name of a stage's folder and options: `Kto` for `mine.py:Kto`."""
    name = TRAINERS.check(stage).rpartition(":")[2]
    if stage not in TRAINERS and (name.lower() in TRAINERS or not name.isidentifier()):
        raise UserError(f"The trainer {stage} needs a class name of its own, other than {', '.join(TRAINERS.names)}.")
    return name


def trainer_settings(recipe: Any, stage: str) -> TrainerSettings:
    """Return a built-in trainer's section of the recipe, or a plug-in's entry of `plugins`."""
    name = trainer_name(stage)
    if stage in TRAINERS:
        return cast(TrainerSettings, getattr(recipe, name))

    class Section(TrainerSettings):
        section = f"plugins.{name}"
        start: str = "auto"
        max_length: int | None = Field(None, ge=2)

    try:
        return Section.model_validate(recipe.plugins.get(name, {}))
    except ValidationError as error:
        fault = error.errors()[0]
        raise UserError(f"Recipe key plugins.{name}.{fault['loc'][0]}: {fault['msg']}.") from None


def launched_settings(recipe: Any, stage: str) -> TrainerSettings:
    """Return a trainer's settings on this process."""
    return trainer_settings(recipe, stage).shared_among(int(os.environ.get(SHARED_BATCH, 1)))
