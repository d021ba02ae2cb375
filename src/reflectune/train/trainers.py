"""TRL's trainers with our rows, checkpoints and progress. The losses are TRL's own."""

import logging
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar

from peft import PeftModel
from transformers import PrinterCallback, TrainerCallback
from trl import DPOConfig, DPOTrainer

from reflectune.errors import UserError
from reflectune.store.processes import main_first
from reflectune.train.job import TrainJob
from reflectune.train.resume import mark_whole, writing
from reflectune.train.shared_prefix import obstacle, share_prefixes
from reflectune.train.snapshots import keep_snapshot, save_adapter
from reflectune.train.tokens import Encoded, Encoder

log = logging.getLogger(__name__)
_LOG_EVERY = 15  # seconds between progress lines


class TrainerMixin:
    """What we change in every trainer; it goes before TRL's class among the bases."""

    config_class: ClassVar[Any]
    encode: ClassVar[Callable[[Encoder, Any], Encoded]]
    shares_prefixes: ClassVar[bool] = False  # whether its model sees only batches that are padded on the right
    args: Any
    model: Any
    state: Any

    def __init__(self, job: TrainJob, trained_on: set[str], **options: Any) -> None:
        if self.shares_prefixes:
            _share_prefixes(**options)
        super().__init__(**options)
        self.job = job
        self.trained_on = trained_on
        self.remove_callback(PrinterCallback)  # type: ignore[attr-defined]
        self.add_callback(_Progress(job.settings.section))  # type: ignore[attr-defined]
        self.add_callback(_ShortBackward())  # type: ignore[attr-defined]

    @classmethod
    def configure(cls, job: TrainJob) -> Any:
        """Build TRL's config. This joins the process group, and must come before the model is loaded."""
        return cls.config_class(**job.options())

    def save_model(self, output_dir: str | Path, _internal_call: bool = False) -> None:
        """Write the adapter, and nothing else."""
        save_adapter(self.model, Path(output_dir))

    def keep(self, saved: Path, target: Path) -> bool:
        """Make a checked snapshot of a saved adapter, unless it is all zero."""
        usage = self.job.run.adapters.metadata(self.state.global_step)
        usage.unknown_start = self.job.start.has_unknown_past
        on_shuffled = self.job.settings.section == "sft" and self.job.run.recipe.summarize.shuffle_shares
        usage.shuffled = on_shuffled or self.job.start.is_control
        return keep_snapshot(saved, target, self.model, usage, self.trained_on)

    def create_model_card(self, *args: Any, **options: Any) -> None:
        """Leave the card to `reflectune publish`."""

    def _send_telemetry(self) -> None:
        """Send none, also where the library is used without the command line."""

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        step = self.state.global_step
        if step >= self.state.max_steps:  # `final` is this step's snapshot
            return
        checkpoint = self.job.resume_folder / f"checkpoint-{step}"
        with writing(checkpoint):
            super()._save_checkpoint(model, trial)  # type: ignore[misc]
        with main_first() as main:
            if main:
                self.keep(checkpoint, self.job.training.snapshot(step))
                mark_whole(checkpoint, self.args)


class DpoTrainer(TrainerMixin, DPOTrainer):
    """DPO on pairs that are tokenized already."""

    config_class = DPOConfig
    encode = Encoder.dpo
    shares_prefixes = True

    def _prepare_dataset(self, dataset: Any, *args: Any, **options: Any) -> Any:
        return dataset


def _share_prefixes(model: Any, args: Any, train_dataset: Any, peft_config: Any, **_: Any) -> None:
    base = model.get_base_model() if isinstance(model, PeftModel) else model
    dropout = peft_config.lora_dropout if peft_config else 0
    if cause := obstacle(base, args, dropout, max(train_dataset.unique("length"))):
        log.info("Each row is encoded on its own, which is slower: a shared opening is not exact with %s.", cause)
    else:
        share_prefixes(base)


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
            figures = ", ".join(f"{name} {logs[name]:.4f}" for name in ("loss", "reward") if name in logs)
            log.info(
                "  %s: step %d of %d in %.0f s, %s", self._section, step, state.max_steps, now - self._start, figures
            )
            self._last = now
