"""TRL's SFT trainer on rows that carry their labels, with the loss that `sft.loss` names."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from trl import SFTConfig, SFTTrainer

from reflectune.errors import UserError
from reflectune.inference.loading import load_chat
from reflectune.inference.parts import blocks_of, evaluating
from reflectune.settings.training import DEFAULT_LOSS, LOSSES
from reflectune.train.frozen_blocks import FrozenBlocks
from reflectune.train.job import TrainJob, zero_stage
from reflectune.train.losses import LossInputs
from reflectune.train.tokens import UNTRAINED, Encoder
from reflectune.train.trainers import TrainerMixin


class SftTrainer(TrainerMixin, SFTTrainer):
    """Supervised training."""

    config_class = SFTConfig
    encode = Encoder.sft
    shares_prefixes = True

    def __init__(self, job: TrainJob, trained_on: set[str], **options: Any) -> None:
        recipe = job.run.recipe
        self._loss_name = name = recipe.sft.loss
        plugin = LOSSES.load(name)
        with LOSSES.calling(name):
            built = plugin(**recipe.plugins.get(name.rpartition(":")[2], {})) if isinstance(plugin, type) else plugin
        self._loss: Callable[[LossInputs], Tensor] = built
        self._stop_token = Encoder(load_chat(recipe.policy, thinking=recipe.policy.thinking)).stop
        super().__init__(job, trained_on, **options)

    @classmethod
    def configure(cls, job: TrainJob) -> Any:
        """Leave the rows as they are, unless TRL is to pack them."""
        options = job.options()
        return cls.config_class(**options, dataset_kwargs={"skip_prepare_dataset": not options.get("packing")})

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """Divide the loss's sum by the trained tokens of the whole step, as TRL does with its own."""
        if self._loss_name == DEFAULT_LOSS:
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        labels = inputs["labels"][:, 1:]
        trained = labels != UNTRAINED
        inputs = {name: value for name, value in inputs.items() if name != "labels"} | {"use_cache": False}
        # What makes a shared opening exact also makes the frozen blocks' output the same in both passes.
        frozen = FrozenBlocks(blocks_of(self.model.get_base_model()) if self.sharing_prefixes else ())

        @cache
        def base_logits() -> Tensor:
            with evaluating(self.model), self.model.disable_adapter(), frozen.replaying():
                return self._forward(self.model, inputs, trained).logits[0].float()

        if zero_stage(self.args) == 3:  # a pass gathers weights from all processes, so none may leave it out
            base_logits()
        with frozen.recording():
            outputs = self._forward(
                model, inputs | {"output_router_logits": True} if self.aux_loss_enabled else inputs, trained
            )
        logits = outputs.logits[0].float()
        opens_row = trained & ~torch.nn.functional.pad(trained[:, :-1], (1, 0))  # packed rows share a line
        rows = opens_row[trained].cumsum(dim=0) - 1
        batch = LossInputs(
            logits,
            labels[trained].to(logits.device),
            rows.to(logits.device),
            self.processing_class,
            self._stop_token,
            base_logits,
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
