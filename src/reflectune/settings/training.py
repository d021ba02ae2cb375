"""Settings of the trainers: the common options with LoRA defaults of ours, and TRL's others by their own names."""

import ast
import difflib
import functools
import operator
import re
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self, cast

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError, model_validator

from reflectune.common import Registry, UserError
from reflectune.settings.models import Settings

_PLAIN = {"int": int, "float": float, "bool": bool, "str": str, "None": type(None)}


@functools.cache
def trl_options(trainer: str) -> dict[str, Any]:
    """Return the fields of `SFTConfig`, `DPOConfig` or `GRPOConfig`, each with its type or `Any`."""
    return (
        _fields("transformers", "training_args.py", "TrainingArguments")
        | _fields("trl", "trainer/base_config.py", "_BaseConfig")
        | _fields("trl", f"trainer/{trainer}_config.py", f"{trainer.upper()}Config")
    )


def _fields(package: str, file: str, name: str) -> dict[str, Any]:
    spec = find_spec(package)
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError(f"No module named {package!r}", name=package)
    module = ast.parse((Path(spec.origin).parent / file).read_bytes())
    config = next(node for node in module.body if isinstance(node, ast.ClassDef) and node.name == name)
    fields = [node for node in config.body if isinstance(node, ast.AnnAssign)]
    return {ast.unparse(field.target): _type_of(ast.unparse(field.annotation)) for field in fields}


def _type_of(annotation: str) -> Any:
    members = annotation.split(" | ")
    return functools.reduce(operator.or_, map(_PLAIN.get, members)) if set(members) <= set(_PLAIN) else Any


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
    "sync_ref_model": "the reference is the start; for another round, set start to this adapter under a new --variant",
}
# Options that say how to log, save or spend memory, and leave the adapter as it is.
_INCIDENTAL = re.compile(
    "start|log_.*|logging_.*|save_.*|disable_tqdm|run_name|project|trackio_.*|ddp_.*|dataset_num_proc"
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

    def result_options(self) -> dict[str, Any]:
        """The options that determine the adapter, without those that only say how to log or save."""
        options = self.model_dump(
            mode="json", exclude={"seed", "seeds", "loss"}
        )  # the store names these in its own way
        return {key: value for key, value in options.items() if not _INCIDENTAL.fullmatch(key)}

    def trl_options(self) -> dict[str, Any]:
        """The options that go to TRL's config as they are."""
        return self.model_dump(exclude={"start", "length_cost", "loss", "seed", "seeds"})

    def _known_options(self) -> dict[str, Any]:
        return trl_options(self.section)

    @model_validator(mode="after")
    def _check_seeds(self) -> Self:
        if self.seeds and self.seed is not None:
            raise UserError(f"{self.section}.seed and {self.section}.seeds are both set; keep one of them.")
        if len(set(self.seeds)) < len(self.seeds):
            raise UserError(f"{self.section}.seeds names a seed twice; give each once.")
        return self

    @model_validator(mode="after")
    def _check_trl_options(self) -> Self:
        extra = self.model_extra or {}
        for key, value in extra.items():
            known, name = self._known_options(), f"{self.section}.{key}"
            if key not in known:
                close = difflib.get_close_matches(key.lower(), [*type(self).model_fields, *known], n=1)
                cure = f"did you mean {close[0]}?" if close else f"see TRL's {self.section.upper()}Config for the keys."
                raise UserError(f"Unknown recipe key {name}; {cure}")
            for pattern, cure in _OWNED.items():
                if re.fullmatch(pattern, key):
                    raise UserError(f"Recipe key {name} cannot be set; {cure}.")
            try:
                extra[key] = TypeAdapter(known[key]).validate_python(value)
            except ValidationError as error:
                raise UserError(f"Recipe key {name}: {error.errors()[0]['msg']} (given {value!r:.60}).") from None
        return self


class SftSettings(TrainerSettings):
    """The `sft` section."""

    section = "sft"
    # None: 1 / the model's width, and at most 1e-3. That is 1e-3 for SmolLM2-360M, and 2.4e-4 for a 7B model.
    learning_rate: float | None = Field(None, gt=0)  # type: ignore[assignment]
    num_train_epochs: float = Field(2, gt=0)
    max_length: int | None = Field(None, ge=2)  # None: the model's window
    loss: str = "auto"  # share for reflections, else cross_entropy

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
    """The `dpo` section."""

    section = "dpo"
    start: str = "auto"  # auto, sft, base or an adapter's name
    beta: float = Field(0.1, gt=0)
    max_length: int | None = Field(None, ge=2)


class GrpoSettings(TrainerSettings):
    """The `grpo` section. Its batch sizes count summaries, `num_generations` for each question."""

    section = "grpo"
    start: str = "auto"
    beta: float = Field(0.02, ge=0)
    num_generations: int = Field(8, ge=2)
    length_cost: float = Field(1e-4, ge=0)  # score for each word: 20 words cost as much as the default pairs.margin


class PluginTrainerSettings(TrainerSettings):
    """`plugins.NAME` of a user's trainer. Its own config class checks the options that are not named here."""

    start: str = "auto"
    max_length: int | None = Field(None, ge=2)

    def _known_options(self) -> dict[str, Any]:
        return dict.fromkeys(self.model_extra or (), Any)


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

    class Section(PluginTrainerSettings):
        section = f"plugins.{name}"

    try:
        return Section.model_validate(recipe.plugins.get(name, {}))
    except ValidationError as error:
        fault = error.errors()[0]
        raise UserError(f"Recipe key plugins.{name}.{fault['loc'][0]}: {fault['msg']}.") from None


def check_plugins(recipe: Any) -> None:
    """Load the loss and the trainers that a recipe names, so that a wrong one fails before any work."""
    if "sft" in recipe.stages and ":" in recipe.sft.loss:
        LOSSES.load(recipe.sft.loss)
    stages = [stage for stage in dict.fromkeys(recipe.stages) if ":" in stage]
    if len(set(map(trainer_name, stages))) < len(stages):
        raise UserError("Two trainers in stages have one class name, and would share a folder; rename one.")
    for stage in stages:
        trainer_settings(recipe, stage)
        TRAINERS.load(stage)
