"""Supervised training of a new adapter on the teacher's reflections or summaries, under the loss of `sft.loss`."""

import logging
from collections.abc import Iterable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from trl import SFTConfig, SFTTrainer

from reflectune.common import UserError, options_of
from reflectune.inference.loading import evaluating
from reflectune.settings.training import LOSSES
from reflectune.store.records import SftRow
from reflectune.store.run import Run
from reflectune.train.checkpoints import zero_stage
from reflectune.train.frozen_states import cache_frozen_states
from reflectune.train.losses import LossInputs, ReflectionLabels, ShareLoss
from reflectune.train.setup import UNTRAINED, Encoder, TrainerHooks, TrainJob
from reflectune.train.shared_prefix import share_prefixes_if_exact

log = logging.getLogger(__name__)

_SOFT = ("soft_tokens", "soft_weights", "shares")  # the columns of `ReflectionLabels`


def train_sft(job: TrainJob) -> None:
    # Reflections on whole replies are shuffled by question, and not by TRL: side by side, they share their prompt.
    grouped = {"train_sampling_strategy": "sequential"} if job.run.training_prompt.finals else {}
    rows = job.tokenize(encode_row, order=job.training.settings["seed"] if grouped else 0)
    soft = job.run.reflects and job.run.sft_loss != "cross_entropy"
    # The config comes first: under ZeRO-3 it makes the model load in shards.
    config = job.config(SFTConfig, remove_unused_columns=not soft, **grouped)
    if soft and config.packing:
        log.info("Rows are not packed, since that would lose their soft labels.")
        config.packing = False
    config.dataset_kwargs = {"skip_prepare_dataset": not config.packing}
    model, new_lora = job.load_policy(config, rows)
    shared = share_prefixes_if_exact(model, config, new_lora, rows)  # a batch encodes its example turns once

    trainer = LossTrainer(
        job,
        model=model,
        args=config,
        train_dataset=rows,
        processing_class=job.chat.tokenizer,
        peft_config=new_lora,
        callbacks=job.callbacks,  # snapshots, progress, and a stop where the loss is not finite
    )
    if shared:
        cache_frozen_states(job, trainer)
    if soft:
        trainer.data_collator = partial(_with_soft_labels, trainer.data_collator)
    trainer.train(resume_from_checkpoint=job.output.last_checkpoint())
    job.finish(trainer)


def encode_row(encoder: Encoder, row: SftRow) -> dict[str, Any]:
    """Only the completion has labels."""
    columns: dict[str, Any] = {}
    if row.listed:
        prompt, steps = encoder.reflection(row.prompt, row.listed)
        reply, labels = [step.token for step in steps], [step.label for step in steps]
        columns["soft_tokens"] = [list(step.soft_labels) for step in steps]
        columns["soft_weights"] = [list(step.soft_labels.values()) for step in steps]
        columns["shares"] = [step.share for step in steps]
    else:
        prompt, reply = encoder.summaries(row.prompt, row.completion)
        labels = reply
    tokens = prompt + reply
    return columns | {"input_ids": tokens, "labels": [UNTRAINED] * len(prompt) + labels, "length": len(tokens)}


def _with_soft_labels(collate: Any, rows: list[dict[str, Any]]) -> dict[str, Any]:
    """Add those columns, with one entry for each trained token of the batch."""
    tokens, weights, shares = ([value for row in rows for value in row[name]] for name in _SOFT)
    return {
        **collate(rows),
        "soft_tokens": pad_sequence([torch.tensor(one, dtype=torch.long) for one in tokens], batch_first=True),
        "soft_weights": pad_sequence([torch.tensor(one) for one in weights], batch_first=True),
        "shares": torch.tensor(shares),
    }


class LossTrainer(TrainerHooks, SFTTrainer):
    """TRL's trainer, which hands the trained tokens' logits to any loss but its own cross-entropy."""

    def __init__(self, job: TrainJob, **options: Any) -> None:
        self._encoder, self._loss_name = job.encoder, job.run.sft_loss
        self._loss = LOSSES.build(self._loss_name, job.run.recipe.plugins)
        super().__init__(**options)

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """Divide the loss's sum by the trained tokens of the whole step, as TRL does with its own."""
        if self._loss_name == "cross_entropy":
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        inputs = {**inputs, "use_cache": False}
        labels, soft = inputs.pop("labels")[:, 1:], [inputs.pop(name) for name in _SOFT if name in inputs]
        trained = labels != UNTRAINED

        def forward(model: Any, **options: Any) -> Any:
            """Run the model's own head, with its scale or cap, on the trained positions alone."""
            head = self.model.get_output_embeddings()
            with head.register_forward_pre_hook(lambda _, args: args[0][:, :-1][trained.to(args[0].device)][None]):
                return model(**inputs, **options)

        @cache
        def base_logits() -> Tensor:
            with evaluating(self.model), self.model.disable_adapter():
                return forward(self.model).logits[0].float()

        # A pass gathers weights from all processes, so under ZeRO-3 a user's loss cannot ask for it on only some.
        may_ask = self._loss_name not in LOSSES and "base_logits" in getattr(self._loss, "needs", {"base_logits"})
        if zero_stage(self.args) == 3 and may_ask:
            base_logits()
        outputs = forward(model, output_router_logits=True) if self.aux_loss_enabled else forward(model)
        logits = outputs.logits[0].float()
        opens_row = trained & ~torch.nn.functional.pad(trained[:, :-1], (1, 0))  # packed rows share a line
        rows = opens_row[trained].cumsum(dim=0) - 1
        labels, rows, *soft = (one.to(logits.device) for one in (labels[trained], rows, *soft))
        reflection = ReflectionLabels(soft[0], soft[1], soft[2], self._encoder.layout.digits) if soft else None
        batch = LossInputs(logits, labels, rows, self.processing_class, self._encoder.stop, base_logits, reflection)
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


class Sft:
    """The stage as the run folder knows it: its rows, and the settings that determine its adapter."""

    trainer_class, config_class, fit = LossTrainer, SFTConfig, staticmethod(train_sft)

    def rows(self, run: Run) -> Iterable[SftRow]:
        run.sft_data().require()
        return run.sft_data()

    def inputs(self, run: Run) -> dict[str, Any]:
        return {"data": run.sft_data().settings}

    def loss_settings(self, run: Run) -> dict[str, Any]:
        if (name := run.sft_loss) == "cross_entropy":  # TRL's own
            return {}
        options = options_of(name, run.recipe.plugins)
        reflecting = name == "share" and run.reflects
        return {"loss": LOSSES.identity(name), "loss_options": ShareLoss.settings(options) if reflecting else options}
