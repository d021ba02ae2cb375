"""The `sft` stage: train a new adapter to write the teacher's summaries."""

import logging
from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from trl import SFTConfig, SFTTrainer

from reflectune.common import UserError
from reflectune.inference.loading import evaluating, load_chat
from reflectune.settings.training import LOSSES
from reflectune.store.records import SftRow
from reflectune.store.run import Run
from reflectune.train.checkpoints import zero_stage
from reflectune.train.losses import LossInputs, ReflectionLabels, ShareLoss
from reflectune.train.setup import UNTRAINED, Encoder, TrainJob
from reflectune.train.trainers import TrainerMixin, train

log = logging.getLogger(__name__)

_SOFT = ("soft_tokens", "soft_weights", "shares")


def _with_soft_labels(collate: Any, rows: list[dict[str, Any]]) -> dict[str, Any]:
    """Add the columns of `ReflectionLabels`, with one entry for each trained token of the batch."""
    tokens, weights, shares = ([value for row in rows for value in row[name]] for name in _SOFT)
    return {
        **collate(rows),
        "soft_tokens": pad_sequence([torch.tensor(one, dtype=torch.long) for one in tokens], batch_first=True),
        "soft_weights": pad_sequence([torch.tensor(one) for one in weights], batch_first=True),
        "shares": torch.tensor(shares),
    }


class SftTrainer(TrainerMixin, SFTTrainer):
    """Supervised training."""

    config_class = SFTConfig
    encode = Encoder.sft
    shares_prefixes = True

    def __init__(self, job: TrainJob, trained_on: set[str], **options: Any) -> None:
        recipe = job.run.recipe
        self._loss_name = name = job.run.sft_loss
        self._loss: Callable[[LossInputs], Tensor] = LOSSES.build(name, recipe.plugins)
        self._encoder = Encoder(load_chat(recipe.policy, thinking=recipe.policy.thinking))
        super().__init__(job, trained_on, **options)
        if job.run.reflects and name != "cross_entropy":
            self.data_collator: Any = partial(_with_soft_labels, self.data_collator)

    @classmethod
    def configure(cls, job: TrainJob) -> Any:
        """Leave the rows as they are, unless TRL is to pack them."""
        options = job.options()
        if job.run.reflects and job.run.sft_loss != "cross_entropy":
            if options.get("packing"):
                log.info("Rows are not packed, since that would lose their soft labels.")
            options |= {"packing": False, "remove_unused_columns": False}
        return cls.config_class(**options, dataset_kwargs={"skip_prepare_dataset": not options.get("packing")})

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """Divide the loss's sum by the trained tokens of the whole step, as TRL does with its own."""
        if self._loss_name == "cross_entropy":
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        labels = inputs["labels"][:, 1:]
        trained = labels != UNTRAINED
        soft = {name: inputs[name] for name in _SOFT if name in inputs}
        inputs = {name: value for name, value in inputs.items() if name not in ("labels", *_SOFT)} | {
            "use_cache": False
        }

        @cache
        def base_logits() -> Tensor:
            with evaluating(self.model), self.model.disable_adapter():
                return self._forward(self.model, inputs, trained).logits[0].float()

        # A pass gathers weights from all processes, so under ZeRO-3 a user's loss cannot ask for it on only some.
        if zero_stage(self.args) == 3 and self._loss_name not in LOSSES:
            base_logits()
        outputs = self._forward(
            model, inputs | {"output_router_logits": True} if self.aux_loss_enabled else inputs, trained
        )
        logits = outputs.logits[0].float()
        opens_row = trained & ~torch.nn.functional.pad(trained[:, :-1], (1, 0))  # packed rows share a line
        rows = opens_row[trained].cumsum(dim=0) - 1
        reflection = None
        if soft:
            tokens, weights, shares = (one.to(logits.device) for one in soft.values())
            reflection = ReflectionLabels(tokens, weights, shares, self._encoder.layout.digits)
        batch = LossInputs(
            logits,
            labels[trained].to(logits.device),
            rows.to(logits.device),
            self.processing_class,
            self._encoder.stop,
            base_logits,
            reflection,
        )
        with LOSSES.calling(self._loss_name):
            total = self._loss(batch)
        if not (isinstance(total, Tensor) and total.ndim == 0 and total.requires_grad):
            raise UserError(
                f"The loss {self._loss_name} must return one number as a tensor that depends on batch.logits; "
                "sum it over the tokens."
            )
        if num_items_in_batch is None:
            loss, steps = total / len(logits), 1
        else:  # DDP averages over processes, and the count is that of all of them
            processes = self.accelerator.num_processes if self.args.average_tokens_across_devices else 1
            loss, steps = total * processes / int(num_items_in_batch), self.current_gradient_accumulation_steps
        return loss + self.router_aux_loss_coef * outputs.aux_loss / steps if self.aux_loss_enabled else loss

    def _forward(self, model: Any, inputs: dict[str, Any], trained: Tensor) -> Any:
        """Run the model's own head, with its scale or cap, on the trained positions alone."""

        def pick(_head: Any, given: tuple[Tensor]) -> Tensor:
            return given[0][:, :-1][trained.to(given[0].device)][None]

        with self.model.get_output_embeddings().register_forward_pre_hook(pick):
            return model(**inputs)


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
        return SftTrainer


def sft(run: Run) -> dict[str, Any]:
    """Run this stage alone."""
    return train(run, "sft")
