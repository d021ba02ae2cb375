"""TRL's trainers with our rows, checkpoints and progress. A user's trainer gets the same."""

import logging
import math
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, cast

import torch
from datasets import Dataset
from datasets.arrow_writer import ArrowWriter
from peft import PeftModel
from transformers import AutoConfig, PrinterCallback, TrainerCallback, set_seed

from reflectune.common import UserError, digest, first_line
from reflectune.console import time_left
from reflectune.inference.chat import Chat
from reflectune.inference.loading import from_pretrained, load_chat
from reflectune.settings.training import TRAINERS
from reflectune.store.checkpoints import TrainerFolder
from reflectune.store.files import write_json
from reflectune.store.run import Run, row_content
from reflectune.store.table import is_main, main_first
from reflectune.train.checkpoints import (
    LOG_FILE,
    RESULT_FILE,
    clear_leftovers,
    keep_snapshot,
    last_checkpoint,
    mark_whole,
    save_adapter,
    train_once,
    writing,
    zero_stage,
)
from reflectune.train.setup import Encoded, Encoder, TrainerHooks, TrainJob, training_state, use_one_gpu
from reflectune.train.shared_prefix import obstacle, share_prefixes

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


def fit(job: TrainJob) -> None:
    """Train, on every process of the launch."""
    with TRAINERS.calling(job.stage):
        trainer = job.run.adapters.trainer(job.stage)
        kind = with_mixin(trainer)
        extra = trainer.arguments(job) if hasattr(trainer, "arguments") else {}
    with training_state(job):
        try:
            with TRAINERS.calling(job.stage):
                _fit(job, kind, extra)
        except torch.OutOfMemoryError as error:
            section = job.settings.section
            raise UserError(
                f"Out of memory; halve {section}.per_device_train_batch_size and double "
                f"{section}.gradient_accumulation_steps, or launch with ZeRO-3. ({first_line(error)})"
            ) from error


def _fit(job: TrainJob, kind: type[TrainerMixin], extra: dict[str, Any]) -> None:
    policy = job.run.recipe.policy
    chat = load_chat(policy, thinking=policy.thinking)
    path, dropped = job.resume_folder / "rows" / "rows.arrow", 0
    with main_first() as main:
        if main:
            clear_leftovers(job.resume_folder)
            path.parent.mkdir()
            dropped = _write_rows(job, kind, chat, str(path))
    dataset = Dataset.from_file(str(path))  # one file that all processes map, so memory does not grow with the rows

    with _config_errors(job):
        config = kind.configure(job)
        use_one_gpu(config)
        checkpoint = last_checkpoint(job.resume_folder, config)
        model, new_adapter = job.load(config, max(dataset.unique("length")))
        set_seed(config.seed)  # after loading, which draws other numbers under ZeRO-3
        trainer: Any = kind(
            job,
            set(dataset.unique("text_key")) | (job.start.trained_on() or set()),
            model=model,
            args=config,
            train_dataset=dataset,
            processing_class=chat.tokenizer,
            peft_config=new_adapter,
            **extra,
        )
    log.info("Training on %d rows from %s.", len(dataset), job.start.name)
    if checkpoint:
        log.info("Carrying on from %s.", checkpoint.name)
    with _config_errors(job, trainer):
        trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
    _finish(job, trainer, {"rows": len(dataset), "dropped_too_long": dropped})
    if trainer.is_deepspeed_enabled:
        trainer.deepspeed.destroy()  # its hooks and buffers would keep the model alive
    trainer.accelerator.free_memory()


def _write_rows(job: TrainJob, kind: type[TrainerMixin], chat: Chat, path: str) -> int:
    """Tokenize the rows that fit into an Arrow file, in an order that their content sets. Returns how many do not."""
    section, encoder = job.settings.section, Encoder(chat, job.run.training_prompt.alternatives)
    model_config = from_pretrained(AutoConfig, job.run.recipe.policy).get_text_config()
    window = getattr(model_config, "max_position_embeddings", None) or math.inf
    limit = min(getattr(job.settings, "max_length", None) or math.inf, window)
    kept, dropped, digests = 0, 0, []
    with ArrowWriter(path=f"{path}.unsorted", writer_batch_size=256) as writer:
        for row in job.run.adapters.rows(job.stage):
            encoded, content = kind.encode(encoder, row), row_content(row)
            if encoded.length > limit:
                dropped += 1
            else:
                writer.write({**encoded.columns, "length": encoded.length, "text_key": content["text_key"]})
                digests.append(content["text_key"] + digest(content))  # a question's rows stay together
                kept += 1
        if kept:
            writer.finalize()
    fix = f"raise {section}.max_length" if limit < window else "shorten their contexts, or use a longer window"
    if not kept:
        cause = f"All {dropped} {section} rows are longer than {limit} tokens; {fix}."
        raise UserError(cause if dropped else f"There are no {section} rows; give the recipe more training questions.")
    if dropped:
        log.warning("Dropped %d of %d rows that are longer than %d tokens; %s.", dropped, kept + dropped, limit, fix)
    ordered = Dataset.from_file(f"{path}.unsorted").select(sorted(range(kept), key=digests.__getitem__))
    ordered.flatten_indices(cache_file_name=path, writer_batch_size=256)
    return dropped


def _finish(job: TrainJob, trainer: Any, counts: dict[str, int]) -> None:
    saved, config = job.resume_folder / "last", trainer.args
    with writing(saved):
        trainer.save_model(saved)
    if not is_main():
        return
    history = [
        {name: value if math.isfinite(value) else None for name, value in entry.items()}
        for entry in trainer.state.log_history
        if "loss" in entry
    ]
    result = {
        **counts,
        "start": job.start.name,
        "steps": trainer.state.global_step,
        "first_loss": history[0]["loss"] if history else None,
        "last_loss": history[-1]["loss"] if history else None,
        "processes": config.world_size,
        "zero_stage": zero_stage(config),
        "global_batch_size": config.world_size * config.train_batch_size * config.gradient_accumulation_steps,
    }
    write_json(job.training.folder / LOG_FILE, history)
    write_json(job.training.folder / RESULT_FILE, result)
    if not trainer.keep(saved, job.training.final):
        raise UserError(
            f"{result['steps']} steps left the adapter all zero; give {job.settings.section} more steps than its "
            "warm-up, and rows that differ in what they reward."
        )
    shutil.rmtree(job.resume_folder, ignore_errors=True)


@contextmanager
def _config_errors(job: TrainJob, trainer: Any = None) -> Iterator[None]:
    """Report in one line what may be a value that TRL or PEFT refuses. They check some only in the first step."""
    try:
        yield
    except (ValueError, NotImplementedError, ImportError) as error:
        if trainer is not None and trainer.state.global_step:
            raise
        raise UserError(
            f"Training could not start, possibly because the trainer refuses the recipe: {first_line(error)} "
            f"Check the {job.settings.section}, lora and report_to settings; --debug shows where it failed."
        ) from error


def train(run: Run, stage: str) -> dict[str, Any]:
    """Train on every process of the launch. Returns the first seed's metrics and, of several, each one's."""
    seeds = run.adapters.seeds(stage)
    results: list[dict[str, Any]] = []
    rows = partial(run.adapters.rows_digest, stage)
    for seed in seeds:
        if len(seeds) > 1:
            log.info("Seed %d (%d of %d).", seed, len(results) + 1, len(seeds))
        training = run.adapters.training(stage, seed)
        results.append(
            train_once(run, training, rows, partial(_check, run, stage, seed), partial(_fit_seed, run, stage, seed))
        )
    return results[0] | ({"seeds": dict(zip(map(str, seeds), results, strict=True))} if len(seeds) > 1 else {})


def _check(run: Run, stage: str, seed: int) -> None:
    start = run.adapters.start_of(stage, seed)
    if start.is_control:
        raise UserError(
            f"{start.name} is a shuffled control, and {stage} would teach it the true shares; "
            f"leave {stage} out of this variant's stages, or start it from another adapter."
        )
    if hasattr(trainer := run.adapters.trainer(stage), "prepare"):
        with TRAINERS.calling(stage):
            trainer.prepare(run)
    next(iter(run.adapters.rows(stage)), None)  # names the command that makes what is missing


def _fit_seed(run: Run, stage: str, seed: int, training: TrainerFolder) -> None:
    fit(TrainJob(run, stage, training, run.adapters.start_of(stage, seed)))
