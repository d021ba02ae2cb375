"""The `dpo` stage: train on ranked pairs. The adapter that it starts from is also its reference."""

from typing import Any

from reflectune.store.checkpoints import TrainerFolder
from reflectune.store.run import Run
from reflectune.train.folder import train_once


def dpo(run: Run) -> dict[str, Any]:
    """Train on every process of the launch, and return the figures that the manifest keeps."""
    data = run.dpo_data()

    def train(training: TrainerFolder) -> None:
        from reflectune.train.fit import fit
        from reflectune.train.job import TrainJob
        from reflectune.train.trainers import DpoTrainer

        fit(TrainJob(run, training, run.recipe.dpo, run.adapters.start_of("dpo")), DpoTrainer, data)

    return train_once(run, "dpo", data.require, train)
