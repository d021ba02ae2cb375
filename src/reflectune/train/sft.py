"""The `sft` stage: train a new adapter to write the teacher's summaries."""

from collections.abc import Iterable
from typing import Any

from reflectune.settings.training import LOSSES
from reflectune.store.records import SftRow
from reflectune.store.run import Run
from reflectune.train.losses import ShareLoss
from reflectune.train.stage import train


class Sft:
    """Supervised training on the rows of `summarize`."""

    def rows(self, run: Run) -> Iterable[SftRow]:
        """Return the training set, if it is whole."""
        data = run.sft_data()
        data.require()
        return data

    def loss_settings(self, run: Run) -> dict[str, Any]:
        """Return what determines the loss: nothing for TRL's own."""
        if (name := run.sft_loss) == "cross_entropy":
            return {}
        options = run.recipe.plugins.get(name.rpartition(":")[2], {})
        reflecting = name == "share" and run.reflects
        return {"loss": LOSSES.identity(name), "loss_options": ShareLoss.settings(options) if reflecting else options}

    def inputs(self, run: Run) -> dict[str, Any]:
        """Return the settings that determine the rows."""
        return {"data": run.sft_data().settings}

    @property
    def trainer_class(self) -> type:
        """Imported late, since a finished stage needs no torch."""
        from reflectune.train.sft_trainer import SftTrainer

        return SftTrainer


def sft(run: Run) -> dict[str, Any]:
    """Run this stage alone."""
    return train(run, "sft")
