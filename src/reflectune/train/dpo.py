"""DPO on ranked pairs of summaries. The adapter that it starts from is also its reference.

Between two reflections it departs from the paper. DPO's loss covers only the alternatives' tokens, since the judge
cannot tell one share from another, and the share loss stays on to keep the digits true.
"""

from collections.abc import Iterable
from typing import Any

import torch
from trl import DPOConfig, DPOTrainer
from trl.trainer.dpo_trainer import DataCollatorForPreference

from reflectune.store.records import DpoRow
from reflectune.store.run import Run
from reflectune.train.losses import ShareLoss
from reflectune.train.setup import UNTRAINED, Encoder, TrainerHooks, TrainJob
from reflectune.train.shared_prefix import share_prefixes_if_exact

_SIDES = ("chosen", "rejected")
# Of the mean share loss, which then pulls about as hard as DPO's at its usual beta. `ShareLoss.VERSION` covers it.
_SHARE_WEIGHT = 0.1


def train_dpo(job: TrainJob) -> None:
    # Reflections are shuffled by question, and not by TRL: side by side, a question's pairs share most tokens.
    pairs = job.tokenize(encode_pair, order=job.training.settings["seed"] if job.run.reflects else 0)
    grouped = {"train_sampling_strategy": "sequential", "remove_unused_columns": False} if job.run.reflects else {}
    config = job.config(DPOConfig, **grouped)  # it comes first: under ZeRO-3 it makes the model load in shards
    model, new_lora = job.load_policy(config, pairs)  # the SFT adapter, or else the base model
    share_prefixes_if_exact(model, config, new_lora, pairs)  # both sides of a pair encode their prompt once

    trainer = PairTrainer(
        job,
        model=model,
        args=config,
        train_dataset=pairs,
        processing_class=job.chat.tokenizer,
        peft_config=new_lora,
        callbacks=job.callbacks,  # snapshots, progress, and a stop where the loss is not finite
    )
    trainer.train(resume_from_checkpoint=job.output.last_checkpoint())
    job.finish(trainer)


def encode_pair(encoder: Encoder, row: DpoRow) -> dict[str, Any]:
    columns: dict[str, Any] = {}
    if row.chosen_listed:
        for side, listed in zip(_SIDES, (row.chosen_listed, row.rejected_listed), strict=True):
            columns["prompt_ids"], steps = encoder.reflection(row.prompt, listed)
            columns[f"{side}_ids"] = [step.token for step in steps]
            columns[f"{side}_names"] = [step.names for step in steps]
            columns[f"{side}_shares"] = [step.share for step in steps]
    else:
        prompt, chosen, rejected = encoder.summaries(row.prompt, row.chosen, row.rejected)
        columns = {"prompt_ids": prompt, "chosen_ids": chosen, "rejected_ids": rejected}
    return columns | {"length": len(columns["prompt_ids"]) + max(len(columns[f"{side}_ids"]) for side in _SIDES)}


class _ReflectionCollator(DataCollatorForPreference):
    """Narrows DPO to the alternatives' tokens, and adds `shares`: the true share at each digit, and elsewhere -1."""

    def torch_call(self, examples: list[dict[str, Any]]) -> dict[str, Any]:
        batch: dict[str, Any] = super().torch_call(examples)
        completion = batch["completion_mask"].bool()  # [chosen, then rejected; tokens]
        names, shares = (
            torch.tensor([value for side in _SIDES for one in examples for value in one[f"{side}_{part}"]])
            for part in ("names", "shares")
        )
        batch["completion_mask"] = batch["completion_mask"].masked_scatter(completion, names.long())
        batch["shares"] = torch.full(completion.shape, -1.0).masked_scatter(completion, shares)
        return batch


class PairTrainer(TrainerHooks, DPOTrainer):
    """TRL's trainer on rows that are tokenized already, with the share loss added for reflections."""

    prepares_dataset = False

    def __init__(self, job: TrainJob, **options: Any) -> None:
        if job.run.reflects:
            self._digits = job.encoder.layout.digits
            self._share_loss = ShareLoss(**job.run.recipe.plugins.get("share", {}))
            multiple = options["args"].pad_to_multiple_of
            options["data_collator"] = _ReflectionCollator(job.encoder.stop, pad_to_multiple_of=multiple)
        super().__init__(**options)

    def compute_loss(self, model: Any, inputs: Any, *args: Any, **options: Any) -> Any:
        """Read the digits in the pass that TRL makes anyway, so that DDP and ZeRO see one pass a step."""
        if "shares" not in inputs:
            return super().compute_loss(model, inputs, *args, **options)
        inputs = dict(inputs)
        shares, names = inputs.pop("shares"), inputs["completion_mask"].bool()
        rated, digit_logprobs = shares >= 0, []

        def ask_for_digits(_model: Any, _args: Any, keywords: dict[str, Any]) -> None:
            if torch.is_grad_enabled():  # and not the reference's pass
                keywords["labels"] = inputs["input_ids"].masked_fill(~(names | rated), UNTRAINED)
                keywords["score_ids"] = inputs["input_ids"].new_tensor(self._digits).expand(*shares.shape, -1)

        def take_digits(_model: Any, _args: Any, output: Any) -> None:
            if torch.is_grad_enabled():
                digit_logprobs.append(output.score_log_probs[rated[:, 1:].to(output.log_probs.device)])
                output.log_probs = output.log_probs * names[:, 1:].to(output.log_probs.device)

        with (
            self.model.register_forward_pre_hook(ask_for_digits, with_kwargs=True),
            self.model.register_forward_hook(take_digits),
        ):
            loss = super().compute_loss(model, inputs, *args, **options)
        (logprobs,) = digit_logprobs
        return loss + _SHARE_WEIGHT * self._share_loss.of_digits(logprobs, shares[rated].to(logprobs.device)).mean()


class Dpo:
    """The stage as the run folder knows it: its rows, and the settings that determine its adapter."""

    trainer_class, config_class, fit = PairTrainer, DPOConfig, staticmethod(train_dpo)

    def rows(self, run: Run) -> Iterable[DpoRow]:
        run.dpo_data().require()
        return run.dpo_data()

    def inputs(self, run: Run) -> dict[str, Any]:
        return {"data": run.dpo_data().settings}

    def loss_settings(self, run: Run) -> dict[str, Any]:
        return {"loss_options": ShareLoss.settings(run.recipe.plugins.get("share", {}))} if run.reflects else {}
