"""A trainer's folder: skip finished work, refuse other settings or rows, and let one launch write at a time."""

import logging
import sys
from collections.abc import Callable
from contextlib import ExitStack, redirect_stdout
from typing import Any

from reflectune.errors import UserError
from reflectune.store.atomic import read_json, sole_writer, write_json
from reflectune.store.checkpoints import ROWS_FILE, TrainerFolder
from reflectune.store.processes import barrier, main_first, world_size
from reflectune.store.run import Run
from reflectune.store.table import differences

log = logging.getLogger(__name__)
RESULT_FILE = "result.json"
LOG_FILE = "log.json"
RESUME_FOLDER = "resume"


def train_once(
    run: Run,
    training: TrainerFolder,
    rows: Callable[[], str | None],
    check: Callable[[], None],
    fit: Callable[[TrainerFolder], None],
) -> dict[str, Any]:
    """Call `check` and `fit` unless the adapter is finished, and return its metrics. `rows` gives the rows' digest."""
    _refuse_other_work(training, rows)
    if training.is_finished:
        log.info("%s is finished already.", training.final)
    else:
        check()
        with ExitStack() as lock:
            with main_first() as main:
                if main:
                    lock.enter_context(sole_writer(training.folder))
                    _refuse_other_work(training, rows)  # another launch may have come between the look and the lock
                    write_json(training.folder / ROWS_FILE, {"digest": rows()})
                    write_json(training.folder / "settings.json", training.settings)
            if not training.is_finished:
                with redirect_stdout(sys.stderr):  # DeepSpeed logs there, from its import on
                    fit(training)
            barrier()
        log.info("Wrote %s", training.final)
    result = read_json(training.folder / RESULT_FILE) if (training.folder / RESULT_FILE).is_file() else {}
    if result.get("processes", world_size()) != world_size():
        log.warning(
            "%s was trained on %d processes, at a global batch of %d. To train it again, move its folder away.",
            *(training.final, result["processes"], result["global_batch_size"]),
        )
    return {"adapter": training.final.relative_to(run.folder).as_posix()} | result


def _refuse_other_work(training: TrainerFolder, rows: Callable[[], str | None]) -> None:
    if not any(any(training.folder.glob(name)) for name in ("final", "step-*", f"{RESUME_FOLDER}/checkpoint-*")):
        return
    fix = "add --variant NAME to train beside it, or delete that folder."
    if changes := differences(training.stored_settings() or {}, training.settings):
        raise UserError(f"{training.folder} was trained with other settings ({'; '.join(changes[:3])}); {fix}")
    if training.has_other_rows(rows()):
        raise UserError(f"{training.folder} was trained on other rows than the run's samples now give; {fix}")
