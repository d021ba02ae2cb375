"""TRL's trainers with our rows, checkpoints and progress. A user's trainer gets the same."""

import logging
import math
import time
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any, ClassVar, cast

from peft import PeftModel
from transformers import PrinterCallback, TrainerCallback

from reflectune.console import time_left
from reflectune.errors import UserError
from reflectune.store.processes import main_first
from reflectune.train.job import TrainJob
from reflectune.train.resume import mark_whole, writing
from reflectune.train.shared_prefix import obstacle, share_prefixes
from reflectune.train.snapshots import keep_snapshot, save_adapter
from reflectune.train.tokens import Encoded, Encoder
from reflectune.train.trl_compat import TrainerHooks

log = logging.getLogger(__name__)
_LOG_EVERY = 15  # seconds between progress lines


class TrainerMixin(TrainerHooks):
    """What we change in every trainer; it goes before TRL's class among the bases."""

    config_class: ClassVar[Any]
    encode: ClassVar[Callable[[Encoder, Any], Encoded]] = Encoder.unchanged
    shares_prefixes: ClassVar[bool] = False  # whether its model sees only batches that are padded on the right
    reads_targets: ClassVar[bool] = True  # whether its rows may hold the SFT targets, which a control shuffles
    args: Any
    model: Any
    state: Any

    def __init__(self, job: TrainJob, trained_on: set[str], **options: Any) -> None:
        self.sharing_prefixes = self.shares_prefixes and _share_prefixes(**options)
        super().__init__(**options)
        self.job = job
        self.trained_on = trained_on
        self.remove_callback(PrinterCallback)  # type: ignore[attr-defined]
        self.add_callback(_Progress(job.settings.section))  # type: ignore[attr-defined]
        self.add_callback(_ShortBackward())  # type: ignore[attr-defined]

    @classmethod
    def configure(cls, job: TrainJob) -> Any:
        """Build TRL's config. This joins the process group, and must come before the model is loaded."""
        options, known = job.options(), {field.name for field in fields(cls.config_class)}
        if unknown := sorted(set(job.settings.model_extra or ()) - known):
            raise UserError(
                f"Unknown recipe key {job.settings.section}.{unknown[0]}; see {cls.config_class.__name__} for the keys."
            )
        return cls.config_class(**{name: value for name, value in options.items() if name in known})

    def save_model(self, output_dir: str | Path, _internal_call: bool = False) -> None:
        """Write the adapter, and nothing else."""
        save_adapter(self.model, Path(output_dir))

    def keep(self, saved: Path, target: Path) -> bool:
        """Make a checked snapshot of a saved adapter, unless it is all zero."""
        usage = self.job.run.adapters.metadata(self.state.global_step)
        usage.unknown_start = self.job.start.has_unknown_past
        usage.shuffled = self.reads_targets and self.job.run.recipe.summarize.shuffle_shares
        return keep_snapshot(saved, target, self.model, usage, self.trained_on)

    def create_model_card(self, *args: Any, **options: Any) -> None:
        """Leave the card to `reflectune publish`."""

    def save_checkpoint(self, save: Callable[[], None]) -> None:
        """Keep a snapshot beside each checkpoint, and mark the checkpoint whole once all processes have written."""
        step = self.state.global_step
        if step >= self.state.max_steps:  # `final` is this step's snapshot
            return
        checkpoint = self.job.resume_folder / f"checkpoint-{step}"
        with writing(checkpoint):
            save()
        with main_first() as main:
            if main:
                self.keep(checkpoint, self.job.training.snapshot(step))
                mark_whole(checkpoint, self.args)


def with_mixin(trainer: Any) -> type[TrainerMixin]:
    """Return the class that trains for a stage. A plug-in names a class of TRL's, or its own subclass of one."""
    kind = trainer.trainer_class
    if issubclass(kind, TrainerMixin):
        return cast(type[TrainerMixin], kind)
    return type(kind.__name__, (TrainerMixin, kind), {"config_class": trainer.config_class})


def _share_prefixes(model: Any, args: Any, train_dataset: Any, peft_config: Any, **_: Any) -> bool:
    base = model.get_base_model() if isinstance(model, PeftModel) else model
    dropout = peft_config.lora_dropout if peft_config else 0
    if cause := obstacle(base, args, dropout, max(train_dataset.unique("length"))):
        log.info("Each row is encoded on its own, which is slower: a shared opening is not exact with %s.", cause)
    else:
        share_prefixes(base)
    return not cause


class _ShortBackward(TrainerCallback):
    """Ends the backward pass at the lowest adapted block.

    Activation checkpointing asks for the embeddings' gradient, which only its reentrant form needs.
    """

    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any, **others: Any) -> None:
        options = args.activation_checkpointing_kwargs or {}
        if args.activation_checkpointing and not options.get("use_reentrant", bool(options)):
            model.disable_input_require_grads()


class _Progress(TrainerCallback):
    """Logs a line now and then, and stops a run that has diverged."""

    def __init__(self, section: str) -> None:
        self._section = section
        self._start = time.monotonic()
        self._last = -math.inf
        self._first_step = 0

    def on_train_begin(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        self._start, self._first_step = time.monotonic(), state.global_step

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **others: Any) -> None:
        if "loss" not in logs:
            return
        step, now = state.global_step, time.monotonic()
        if not math.isfinite(logs["loss"]):
            raise UserError(
                f"The loss is {logs['loss']} at step {step}; lower {self._section}.learning_rate, "
                "or set policy.dtype to bfloat16 or float32."
            )
        if now - self._last > _LOG_EVERY or step == state.max_steps:
            metrics = ", ".join(f"{name} {logs[name]:.4f}" for name in ("loss", "reward") if name in logs)
            seconds = now - self._start
            left = time_left(step - self._first_step, state.max_steps - step, seconds)
            log.info(
                "  %s: step %d of %d in %.0f s, %s%s", self._section, step, state.max_steps, seconds, metrics, left
            )
            self._last = now
