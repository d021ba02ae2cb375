"""A training stage: one adapter for each seed, unless it is finished. Also the training of a user's own trainer."""

import logging
import re
import sys
from collections.abc import Callable
from contextlib import ExitStack, redirect_stdout
from typing import Any

import torch
from safetensors import SafetensorError

from reflectune.common import UserError, first_line
from reflectune.settings.training import TRAINERS, launched_settings
from reflectune.store.checkpoints import ROWS_FILE, TrainerFolder
from reflectune.store.files import read_json, sole_writer, write_json
from reflectune.store.run import Run, row_content
from reflectune.store.table import barrier, differences, main_first, world_size
from reflectune.train.checkpoints import RESULT_FILE, RESUME_FOLDER
from reflectune.train.setup import Encoder, TrainerHooks, TrainJob, training_state

log = logging.getLogger(__name__)

Fit = Callable[[TrainJob], None]


def train(run: Run, stage: str, fit: Fit | None = None) -> dict[str, Any]:
    """Train on every process of the launch. Returns the first seed's result and, of several, each one's."""
    fit = fit or (run.adapters.trainer(stage).fit if stage in TRAINERS else train_plugin)
    seeds, results = run.adapters.seeds(stage), {}
    batch = launched_settings(run.recipe, stage).batch * world_size()
    for number, seed in enumerate(seeds, 1):
        if len(seeds) > 1:
            log.info("Seed %d (%d of %d).", seed, number, len(seeds))
        training = run.adapters.training(stage, seed)
        refuse_other_work(run, stage, training)
        if training.is_finished:
            log.info("%s is finished already.", training.final)
        else:
            _train_once(run, stage, seed, training, fit)
            log.info("Wrote %s", training.final)
        result = read_json(training.folder / RESULT_FILE) if (training.folder / RESULT_FILE).is_file() else {}
        # It is in no fingerprint, since `pairs` and `sweep` must find the adapter from any number of processes.
        if result.get("global_batch_size", batch) != batch:
            log.warning(
                f"{training.final} was trained at a global batch of {result['global_batch_size']}, and this launch's "
                f"is {batch}. To train it again, move its folder away."
            )
        results[str(seed)] = {"adapter": training.final.relative_to(run.folder).as_posix()} | result
    return results[str(seeds[0])] | ({"seeds": results} if len(seeds) > 1 else {})


def refuse_other_work(run: Run, stage: str, training: TrainerFolder) -> None:
    if not any(any(training.folder.glob(name)) for name in ("final", "step-*", f"{RESUME_FOLDER}/checkpoint-*")):
        return
    fix = "add --variant NAME to train beside it, set another --run_dir, or delete that folder."
    if changes := differences(training.stored_settings() or {}, training.settings):
        raise UserError(f"{training.folder} was trained with other settings ({'; '.join(changes[:3])}); {fix}")
    if training.has_other_rows(run.adapters.rows_digest(stage)):
        raise UserError(f"{training.folder} was trained on other rows than the run's samples now give; {fix}")


def _train_once(run: Run, stage: str, seed: int, training: TrainerFolder, fit: Fit) -> None:
    start = run.adapters.start_of(stage, seed)
    if start.is_control:
        raise UserError(
            f"{start.name} is a shuffled control, and {stage} would teach it the true shares; "
            f"leave {stage} out of this variant's stages, or start it from another adapter."
        )
    if hasattr(trainer := run.adapters.trainer(stage), "prepare"):
        with TRAINERS.calling(stage):
            trainer.prepare(run)
    next(run.adapters.rows(stage), None)  # names the command that makes what is missing
    with ExitStack() as lock:
        with main_first() as main:
            if main:
                lock.enter_context(sole_writer(training.folder))
                refuse_other_work(run, stage, training)  # another launch may have come between the look and the lock
                write_json(training.folder / ROWS_FILE, {"digest": run.adapters.rows_digest(stage)})
                write_json(training.folder / "settings.json", training.settings)
        if not training.is_finished:
            _fit(fit, TrainJob(run, stage, training, start))
        barrier()


def _fit(fit: Fit, job: TrainJob) -> None:
    # DeepSpeed logs to standard output, from its import on.
    with redirect_stdout(sys.stderr), training_state(job.training.folder), TRAINERS.calling(job.stage):
        try:
            fit(job)
        except torch.OutOfMemoryError as error:
            raise UserError(
                f"Out of memory; halve {job.settings.section}.per_device_train_batch_size and double "
                f"its gradient_accumulation_steps, or launch with ZeRO-3. ({first_line(error)})"
            ) from error
        except (RuntimeError, SafetensorError) as error:
            # torch.save's archive writer and safetensors report a full disk without an `OSError`.
            if not re.search("inline_container|while serializing", str(error)):
                raise
            raise UserError(
                f"Cannot write to {job.training.folder}, most likely because the disk is full ({first_line(error)}); "
                "free some space and run the same command again to resume."
            ) from error


def train_plugin(job: TrainJob) -> None:
    """Train with the trainer and config of TRL's that a plug-in names, or with its own subclasses of them."""
    plugin = job.run.adapters.trainer(job.stage)
    extra = dict(plugin.arguments(job)) if hasattr(plugin, "arguments") else {}
    rows = job.tokenize(_measured)
    config = job.config(plugin.config_class)
    model, new_lora = job.load_policy(config, rows)
    trainer = type(plugin.trainer_class.__name__, (TrainerHooks, plugin.trainer_class), {})(
        model=model,
        args=config,
        train_dataset=rows,
        processing_class=job.chat.tokenizer,
        peft_config=new_lora,
        callbacks=[*extra.pop("callbacks", ()), *job.callbacks],
        **extra,
    )
    trainer.train(resume_from_checkpoint=job.output.last_checkpoint())
    job.finish(trainer)


def _measured(encoder: Encoder, row: Any) -> dict[str, Any]:
    """Leave a plug-in's row for TRL to tokenize, and measure it where it has one of TRL's layouts."""
    columns, chat = row_content(row), encoder.chat
    prompt = columns.get("prompt") or ""
    replies = [reply for name in ("completion", "chosen", "rejected") if (reply := columns.get(name))]
    texts = [reply if isinstance(reply, str) else reply[0]["content"] for reply in replies]
    length = len(chat.tokenize(prompt) if isinstance(prompt, str) else chat.encode(prompt))
    return columns | {"length": length + max((len(chat.tokenize(text)) + 1 for text in texts), default=0)}
