"""Run one trainer from its rows to its checked final adapter, carrying on from the last whole checkpoint."""

import logging
import math
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from datasets import Dataset
from datasets.arrow_writer import ArrowWriter
from transformers import AutoConfig, set_seed

from reflectune.errors import UserError, first_line
from reflectune.inference.chat import Chat
from reflectune.inference.loading import from_pretrained, load_chat
from reflectune.store.atomic import write_json
from reflectune.store.processes import is_main, main_first
from reflectune.store.records import TrainingRow
from reflectune.train.folder import LOG_FILE, RESULT_FILE
from reflectune.train.job import TrainJob, training_state, zero_stage
from reflectune.train.resume import clear_leftovers, last_checkpoint, writing
from reflectune.train.tokens import Encoder
from reflectune.train.trainers import TrainerMixin

log = logging.getLogger(__name__)


def fit(job: TrainJob, kind: type[TrainerMixin], rows: Iterable[TrainingRow], **extra: Any) -> None:
    """Train, on every process of the launch. `extra` goes to TRL's trainer."""
    with training_state(job):
        try:
            _fit(job, kind, rows, extra)
        except torch.OutOfMemoryError as error:
            section = job.settings.section
            raise UserError(
                f"Out of memory; halve {section}.per_device_train_batch_size and double "
                f"{section}.gradient_accumulation_steps, or launch with ZeRO-3. ({first_line(error)})"
            ) from error


def _fit(job: TrainJob, kind: type[TrainerMixin], rows: Iterable[TrainingRow], extra: dict[str, Any]) -> None:
    policy = job.run.recipe.policy
    chat = load_chat(policy, thinking=policy.thinking)
    path, dropped = job.resume_folder / "rows" / "rows.arrow", 0
    with main_first() as main:
        if main:
            clear_leftovers(job.resume_folder)
            path.parent.mkdir()
            dropped = _write_rows(job, kind, chat, rows, str(path))
    dataset = Dataset.from_file(str(path))  # one file that all processes map, so memory does not grow with the rows

    with _config_errors(job):
        config = kind.configure(job)
        config._n_gpu = min(config.n_gpu, 1)  # a lone process that sees several GPUs trains on its first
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


def _write_rows(job: TrainJob, kind: type[TrainerMixin], chat: Chat, rows: Iterable[TrainingRow], path: str) -> int:
    """Tokenize the rows that fit into an Arrow file, and return how many do not."""
    section, encoder = job.settings.section, Encoder(chat)
    model_config = from_pretrained(AutoConfig, job.run.recipe.policy).get_text_config()
    window = getattr(model_config, "max_position_embeddings", None) or math.inf
    limit = min(getattr(job.settings, "max_length", None) or math.inf, window)
    kept = dropped = 0
    with ArrowWriter(path=path, writer_batch_size=256) as writer:
        for row in rows:
            encoded = kind.encode(encoder, row)
            if encoded.length > limit:
                dropped += 1
            else:
                writer.write({**encoded.columns, "length": encoded.length, "text_key": row.text_key})
                kept += 1
        if kept:
            writer.finalize()
    cure = f"raise {section}.max_length" if limit < window else "shorten their contexts, or use a longer window"
    if not kept:
        cause = f"All {dropped} {section} rows are longer than {limit} tokens; {cure}."
        raise UserError(cause if dropped else f"There are no {section} rows; give the recipe more training questions.")
    if dropped:
        log.warning("Dropped %d of %d rows that are longer than %d tokens; %s.", dropped, kept + dropped, limit, cure)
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
    """Report a value that TRL or PEFT refuses as one line. They check some only in the first step."""
    try:
        yield
    except (ValueError, NotImplementedError, ImportError) as error:
        if trainer is not None and trainer.state.global_step:
            raise
        raise UserError(
            f"The trainer refuses the recipe: {first_line(error)} "
            f"Check the {job.settings.section}, lora and report_to settings."
        ) from error
