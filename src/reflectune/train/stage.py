"""A training stage: one adapter for each seed, from the trainer that an entry of `stages` names."""

import logging
from functools import partial
from typing import Any

from reflectune.errors import UserError
from reflectune.settings.training import TRAINERS
from reflectune.store.checkpoints import TrainerFolder
from reflectune.store.run import Run
from reflectune.train.folder import train_once

log = logging.getLogger(__name__)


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
            train_once(run, training, rows, partial(_check, run, stage, seed), partial(_fit, run, stage, seed))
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


def _fit(run: Run, stage: str, seed: int, training: TrainerFolder) -> None:
    from reflectune.train.fit import fit
    from reflectune.train.job import TrainJob

    fit(TrainJob(run, stage, training, run.adapters.start_of(stage, seed)))
