"""The `dpo` stage: train on ranked pairs. The adapter that it starts from is also its reference."""

from collections.abc import Iterable
from typing import Any

from reflectune.store.records import DpoRow
from reflectune.store.run import Run
from reflectune.train.losses import ShareLoss
from reflectune.train.stage import train


class Dpo:
    """DPO on the rows of `pairs`."""

    def rows(self, run: Run) -> Iterable[DpoRow]:
        """Return the training set, if it is whole."""
        data = run.dpo_data()
        data.require()
        return data

    def loss_settings(self, run: Run) -> dict[str, Any]:
        """Return what determines the share loss, which stays on for reflections."""
        return {"loss_options": ShareLoss.settings(run.recipe.plugins.get("share", {}))} if run.reflects else {}

    def inputs(self, run: Run) -> dict[str, Any]:
        """Return the settings that determine the rows."""
        return {"data": run.dpo_data().settings}

    @property
    def trainer_class(self) -> type:
        """Imported late, since a finished stage needs no torch."""
        from reflectune.train.dpo_trainer import DpoTrainer

        return DpoTrainer


def dpo(run: Run) -> dict[str, Any]:
    """Run this stage alone."""
    return train(run, "dpo")
