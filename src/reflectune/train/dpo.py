"""The `dpo` stage: train on ranked pairs. The adapter that it starts from is also its reference."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from trl import DPOConfig, DPOTrainer
from trl.trainer.dpo_trainer import DataCollatorForPreference

from reflectune.inference.loading import load_chat
from reflectune.store.records import DpoRow
from reflectune.store.run import Run
from reflectune.train.losses import ShareLoss
from reflectune.train.setup import SIDES, UNTRAINED, Encoder, TrainJob
from reflectune.train.trainers import TrainerMixin, train

_SHARE_WEIGHT = 0.1  # of the mean share loss, which then pulls about as hard as DPO's at its usual beta


@dataclass
class _ReflectionCollator(DataCollatorForPreference):
    """Narrows DPO to the alternatives' tokens, and adds `shares`: the true share at each digit, and elsewhere -1."""

    def torch_call(self, examples: list[dict[str, Any]]) -> dict[str, Any]:
        batch: dict[str, Any] = super().torch_call(examples)
        completion = batch["completion_mask"].bool()  # [chosen, then rejected; tokens]
        names, shares = (
            torch.tensor([value for side in SIDES for one in examples for value in one[f"{side}_{part}"]])
            for part in ("names", "shares")
        )
        batch["completion_mask"] = batch["completion_mask"].masked_scatter(completion, names.long())
        batch["shares"] = torch.full(completion.shape, -1.0).masked_scatter(completion, shares)
        return batch


class DpoTrainer(TrainerMixin, DPOTrainer):
    """In a reflection, DPO chooses the alternatives, and the share loss keeps the digits true."""

    config_class = DPOConfig
    encode = Encoder.dpo
    shares_prefixes = True
    prepares_dataset = reads_targets = False

    def __init__(self, job: TrainJob, trained_on: set[str], **options: Any) -> None:
        if job.run.reflects:
            encoder = Encoder(load_chat(job.run.recipe.policy))
            self._digits, self._share_loss = encoder.layout.digits, ShareLoss(**job.run.recipe.plugins.get("share", {}))
            options["data_collator"] = _ReflectionCollator(
                encoder.stop, pad_to_multiple_of=options["args"].pad_to_multiple_of
            )
        super().__init__(job, trained_on, **options)

    @classmethod
    def configure(cls, job: TrainJob) -> Any:
        """The rows are shuffled by question already. Kept so, a question's pairs share most of their tokens."""
        grouped = {"train_sampling_strategy": "sequential", "remove_unused_columns": False} if job.run.reflects else {}
        return cls.config_class(**grouped | job.options())

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """Read the digits in the pass that TRL makes anyway, so that DDP and ZeRO see one pass a step."""
        if "shares" not in inputs:
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        inputs = dict(inputs)
        shares, names = inputs.pop("shares"), inputs["completion_mask"].bool()
        rated, digit_logprobs = shares >= 0, []

        def ask_for_digits(_model: Any, args: Any, options: dict[str, Any]) -> Any:
            if torch.is_grad_enabled():  # and not the reference's pass
                options["labels"] = inputs["input_ids"].masked_fill(~(names | rated), UNTRAINED)
                options["score_ids"] = inputs["input_ids"].new_tensor(self._digits).expand(*shares.shape, -1)
            return args, options

        def take_digits(_model: Any, _args: Any, output: Any) -> None:
            if torch.is_grad_enabled():
                digit_logprobs.append(output.score_log_probs[rated[:, 1:].to(output.log_probs.device)])
                output.log_probs = output.log_probs * names[:, 1:].to(output.log_probs.device)

        with (
            self.model.register_forward_pre_hook(ask_for_digits, with_kwargs=True),
            self.model.register_forward_hook(take_digits),
        ):
            loss = super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        (logprobs,) = digit_logprobs
        return loss + _SHARE_WEIGHT * self._share_loss.of_digits(logprobs, shares[rated].to(logprobs.device)).mean()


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
        return DpoTrainer


def dpo(run: Run) -> dict[str, Any]:
    """Run this stage alone."""
    return train(run, "dpo")
