"""Run one trainer from its rows to its checked final adapter, carrying on from the last whole checkpoint."""

import logging
import math
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from datasets import Dataset
from datasets.arrow_writer import ArrowWriter
from transformers import AutoConfig, set_seed

from reflectune.errors import UserError, first_line
from reflectune.hashing import digest
from reflectune.inference.chat import Chat
from reflectune.inference.loading import from_pretrained, load_chat
from reflectune.settings.training import TRAINERS
from reflectune.store.adapters import row_content
from reflectune.store.atomic import write_json
from reflectune.store.processes import is_main, main_first
from reflectune.train.folder import LOG_FILE, RESULT_FILE
from reflectune.train.job import TrainJob, training_state, zero_stage
from reflectune.train.resume import clear_leftovers, last_checkpoint, writing
from reflectune.train.tokens import Encoder
from reflectune.train.trainers import TrainerMixin, with_mixin
from reflectune.train.trl_compat import use_one_gpu

log = logging.getLogger(__name__)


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
