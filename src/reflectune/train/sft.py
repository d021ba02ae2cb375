"""The `sft` stage: train a new adapter to write the teacher's summaries."""

from typing import Any

from reflectune.store.checkpoints import TrainerFolder
from reflectune.store.run import Run
from reflectune.train.folder import train_once


def sft(run: Run) -> dict[str, Any]:
    """Train on every process of the launch, and return the figures that the manifest keeps."""
    data = run.sft_data()

    def train(training: TrainerFolder) -> None:
        from reflectune.train.fit import fit
        from reflectune.train.job import TrainJob
        from reflectune.train.sft_trainer import SftTrainer

        fit(TrainJob(run, training, run.recipe.sft, run.base), SftTrainer, data)

    return train_once(run, "sft", data.require, train)
