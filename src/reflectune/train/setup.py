"""What every trainer is set up with: its tokenized rows, TRL's config, the policy, and the libraries' state."""

import atexit
import gc
import logging
import math
import os
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any
from unittest.mock import patch

import datasets
import torch
from accelerate.state import AcceleratorState, GradientState
from datasets import Dataset
from datasets.arrow_writer import ArrowWriter
from peft import LoraConfig, PeftModel
from transformers import AutoConfig, PrinterCallback, TrainerCallback, set_seed
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from reflectune.common import UserError, digest, first_line
from reflectune.console import Pace
from reflectune.inference import loading
from reflectune.inference.chat import Chat
from reflectune.inference.engine.attention import FAMILIES
from reflectune.inference.engine.decoding import StopRules
from reflectune.inference.engine.reflection import Layout, nearest_digit
from reflectune.inference.engine.teacher_forcing import ForcedReplies, shared_length
from reflectune.inference.generation import Listed, Message, Request
from reflectune.inference.manager import read_weights
from reflectune.settings.training import TRAINERS, launched_settings
from reflectune.store.checkpoints import Checkpoint, TrainerFolder
from reflectune.store.run import Run, row_content
from reflectune.store.table import main_first, world_size
from reflectune.train.checkpoints import Output, check_fit, save_adapter, zero_stage

log = logging.getLogger(__name__)

UNTRAINED = -100
# In bfloat16 on a CPU, the fused attention's backward pass is slower than plain matrix products. Those keep
# tokens x tokens weights for each head, so long rows stay with the fused one.
_EAGER_UP_TO = 512


@dataclass(frozen=True)
class Step:
    """One token of a reflection."""

    token: int  # what is fed on
    label: int
    soft_labels: dict[int, float]
    share: float = -1.0  # at a share's digit, the true one
    names: bool = False  # it is part of an alternative, or ends one


class Encoder:
    """Tokenizes replies after the sampler's own prompt.

    TRL would render each whole conversation, which trains on whatever a template writes after the stop token and, with
    a thinking template, on a prompt that inference never sees.
    """

    def __init__(self, chat: Chat, alternatives: int | None = None) -> None:
        self.chat, self.alternatives = chat, alternatives
        self.stop = StopRules(chat, None).end_of_reply
        forced, any_chat = ForcedReplies(chat), [{"role": "user", "content": "?"}]
        self._lead = forced.render(any_chat, "").removeprefix(forced.chat.render(any_chat))  # the space after [/INST]

    @cached_property
    def layout(self) -> Layout:
        return Layout(StopRules(self.chat, None))

    def summaries(self, prompt: Sequence[Message], *replies: Sequence[Message]) -> list[list[int]]:
        """Return the prompt's tokens, and then each reply's, with one stop token.

        They are cut from the whole chat: alone, a reply would open with SentencePiece's word mark.
        """
        wholes = [self.chat.encode(prompt, self._lead + turns[0]["content"]) for turns in replies]
        start = shared_length([self.chat.encode(prompt), *wholes])
        return [wholes[0][:start], *([*whole[start:], self.stop] for whole in wholes)]

    def reflection(self, prompt: Sequence[Message], listed: Sequence[Listed]) -> tuple[list[int], list[Step]]:
        """Return the tokens up to the end of the base model's answer, and what follows. A short list does not end.

        A prompt that ends in the assistant's turn holds a whole reply, whose final answer the list names first.
        """
        layout, steps, answered = self.layout, [], Request(prompt, prefill=listed[0].answer)
        if prompt[-1]["role"] == "assistant":
            answered = Request(prompt[:-1], prefill=prompt[-1]["content"])
            steps += [Step(token, token, {token: 1.0}) for token in layout.first]
        for place, one in enumerate(listed):
            opening = [*one.tokens, *layout.open]
            soft = [*one.soft_labels, *({token: 1.0} for token in opening[len(one.soft_labels) :])]
            for depth, (token, labels) in enumerate(zip(opening, soft, strict=True)):
                steps.append(Step(token, token, labels, names=place > 0 and depth <= len(one.tokens)))
            steps.append(Step(layout.digits[one.digit], layout.digits[nearest_digit(one.share)], {}, one.share))
            closing = layout.end if place == self.alternatives else layout.next
            steps += [Step(token, token, {token: 1.0}) for token in closing]
        return layout.answered(answered), steps


Encode = Callable[[Encoder, Any], dict[str, Any]]  # a row as TRL's columns, and the `length` of its longest sequence


class TrainJob:
    """One adapter to train: by which stage, from which checkpoint, and into which folder."""

    def __init__(self, run: Run, stage: str, training: TrainerFolder, start: Checkpoint) -> None:
        self.run, self.stage, self.training, self.start = run, stage, training, start
        self.settings, policy = launched_settings(run.recipe, stage), run.recipe.policy
        self.chat = loading.load_chat(policy, thinking=policy.thinking)
        self.encoder = Encoder(self.chat, run.training_prompt.alternatives)
        self._model_config = loading.from_pretrained(AutoConfig, policy).get_text_config()
        usage = run.adapters.metadata()
        usage.unknown_start = start.has_unknown_past
        # The rows of any other trainer may hold the SFT targets, which a control shuffles.
        usage.shuffled = run.recipe.summarize.shuffle_shares and stage not in ("dpo", "grpo")
        self.output = Output(training, usage, start.trained_on() or set(), {"start": start.name})
        self.callbacks = [self.output, _Progress(self.settings.section)]

    def tokenize(self, encode: Encode, order: int = 0) -> Dataset:
        """Return the rows that fit, from one file that all processes map, so memory does not grow with them."""
        path = self.output.resume_folder / "rows" / "rows.arrow"
        with main_first() as main:
            if main:
                self.output.clear_leftovers()
                path.parent.mkdir(parents=True)
                self._write_rows(encode, order, str(path))
        dataset = Dataset.from_file(str(path))
        self.output.trained_on.update(dataset.unique("text_key"))
        log.info("Training on %d rows from %s.", len(dataset), self.start.name)
        return dataset

    def _write_rows(self, encode: Encode, order: int, path: str) -> None:
        """Their content sets their order, which each `order` above 0 shuffles. A question's rows stay together."""
        window = getattr(self._model_config, "max_position_embeddings", None) or math.inf
        limit, section = min(getattr(self.settings, "max_length", None) or math.inf, window), self.settings.section
        fix = f"raise {section}.max_length" if limit < window else "shorten their contexts, or use a longer window"
        places, dropped = [], 0
        with ArrowWriter(path=f"{path}.unsorted", writer_batch_size=256) as writer:
            for row in self.run.adapters.rows(self.stage):
                columns, content = encode(self.encoder, row), row_content(row)
                key = content["text_key"]
                if columns["length"] > limit:
                    dropped += 1
                else:
                    writer.write(columns | {"text_key": key})
                    places.append((digest(order, key) if order else key, digest(content)))
            if not places and dropped:
                raise UserError(f"All {dropped} {section} rows are longer than {limit} tokens; {fix}.")
            if not places:
                raise UserError(f"There are no {section} rows; give the recipe more training questions.")
            writer.finalize()
        if dropped:
            log.warning(
                f"Dropped {dropped} of {len(places) + dropped} rows that are longer than {limit} tokens; {fix}."
            )
        ordered = Dataset.from_file(f"{path}.unsorted").select(sorted(range(len(places)), key=places.__getitem__))
        ordered.flatten_indices(cache_file_name=path, writer_batch_size=256)
        self.output.result |= {"rows": len(places), "dropped_too_long": dropped}

    def options(self, config_class: type) -> dict[str, Any]:
        """Return the arguments of TRL's config: the recipe's section, over our defaults and under what is not its."""
        recipe, on_gpu = self.run.recipe, torch.cuda.is_available()
        dtype = loading.resolve_dtype(recipe.policy.dtype)
        if dtype == torch.float16 and not on_gpu:
            raise UserError("Training in float16 needs a GPU; set policy.dtype to auto.")
        checkpointing = self.settings.gradient_checkpointing
        defaults = {
            "activation_checkpointing": on_gpu if checkpointing is None else checkpointing,
            "logging_first_step": True,
            "logging_nan_inf_filter": False,  # it would log a diverged step as the mean of the earlier ones
            "run_name": f"{self.run.folder.name}/{recipe.variant}/{self.training.folder.name}",
        }
        if not on_gpu:
            defaults["pad_to_multiple_of"] = None  # TRL pads to 128 for cuDNN's sake, which can double a CPU's work
        ours = {
            "learning_rate": self.settings.learning_rate or min(1e-3, 1 / self._model_config.hidden_size),
            "output_dir": str(self.output.resume_folder),
            "save_total_limit": 2,  # the newest may be half written
            "seed": self.training.settings["seed"],
            "report_to": recipe.report_to if isinstance(recipe.report_to, str) else list(recipe.report_to),
            "use_cpu": not on_gpu,
            "bf16": dtype == torch.bfloat16,
            "fp16": dtype == torch.float16,
            "disable_tqdm": True,
        }
        return defaults | self.settings.trl_options(config_class) | ours

    def config(self, config_class: Any, **defaults: Any) -> Any:
        """Build TRL's config, which joins the process group. `defaults` stand where the recipe says nothing."""
        options = defaults | self.options(config_class)
        try:
            config = config_class(**{key: options[key] for key in options.keys() & config_class.__dataclass_fields__})
        except ValueError as error:
            raise UserError(f"TRL refuses the {self.settings.section} settings: {first_line(error)}") from error
        use_one_gpu(config)
        self.output.refuse_other_launch(config)
        return config

    def load_policy(self, config: Any, dataset: Dataset) -> tuple[Any, LoraConfig | None]:
        """Return the model to train and, if it has no adapter yet, a new one's shape. Under ZeRO-3 it loads sharded."""
        policy, adapter, sharded = self.run.recipe.policy, self.start.adapter, zero_stage(config) == 3
        if sharded and policy.load_in_4bit:
            raise UserError("ZeRO-3 cannot shard a 4-bit base; use DDP or ZeRO-2, or unset policy.load_in_4bit.")
        options = loading.weight_options(policy)
        if policy.device_map and world_size() == 1 and config.deepspeed_plugin is None:
            options["device_map"] = policy.device_map
        elif policy.load_in_4bit:
            options["device_map"] = {"": loading.local_device()}
        elif not policy.device_map:
            loading.log_idle_gpus()
        if config.use_cpu and config.bf16 and max(dataset.unique("length")) <= _EAGER_UP_TO:
            options["attn_implementation"] = "eager"
        model = loading.load_weights(policy, **options)
        dense = model.config.model_type in FAMILIES and not hasattr(model.config, "output_router_logits")
        if dense and self.stage in TRAINERS and config.ddp_find_unused_parameters is None:
            config.ddp_find_unused_parameters = False  # or DDP would search at every step, and warn that it found none
        checkpointing = config.activation_checkpointing_kwargs or {}
        if not checkpointing.get("use_reentrant", bool(checkpointing)):
            # The backward pass can then end at the lowest adapted block. Turning checkpointing on, as TRL does after
            # every reference pass, would take it down to the embeddings.
            model.enable_input_require_grads = lambda: None
        if adapter:
            read_weights(adapter)
            # ZeRO-3 gathers parameters of one dtype only, and keeps float32 copies of the trained ones itself.
            model = PeftModel.from_pretrained(
                model, str(adapter), is_trainable=True, autocast_adapter_dtype=not sharded
            )
            check_fit(adapter, model)
        set_seed(config.seed)  # after loading, which draws other numbers under ZeRO-3
        return model, None if adapter else self._new_lora(model)

    def _new_lora(self, model: Any) -> LoraConfig:
        lora, excluded = self.run.recipe.lora, [loading.non_text_modules(model)]
        if lora.layers < 1:
            blocks = loading.blocks_of(model)
            name = next(name for name, module in model.named_modules() if module is blocks)
            if lower := range(len(blocks) - max(1, round(lora.layers * len(blocks)))):
                excluded.append(rf"{re.escape(name)}\.({'|'.join(map(str, lower))})\..*")
        return LoraConfig(
            **lora.model_dump(mode="json", exclude={"layers"}),
            exclude_modules="|".join(filter(None, excluded)) or None,
            task_type="CAUSAL_LM",
            revision=self.run.recipe.policy.revision,
        )

    def finish(self, trainer: Any) -> None:
        """Save the final adapter, and free the trainer's memory for the next stage."""
        self.output.save_final(trainer)
        if trainer.is_deepspeed_enabled:
            trainer.deepspeed.destroy()  # its hooks and buffers would keep the model alive
        trainer.accelerator.free_memory()


class _Progress(TrainerCallback):
    """Logs a line now and then, where the trainer would print all figures of every step. Stops a diverged run."""

    def __init__(self, section: str) -> None:
        self._section = section

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._pace = Pace(self._section, state.max_steps, state.global_step)
        if state.global_step:
            log.info("Carrying on from checkpoint-%d.", state.global_step)

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
        if not math.isfinite(logs.get("loss", 0)):
            raise UserError(
                f"The loss is {logs['loss']} at step {state.global_step}; lower {self._section}.learning_rate, "
                "or set policy.dtype to bfloat16 or float32."
            )
        if figures := "".join(f", {name} {logs[name]:.4f}" for name in ("loss", "reward") if name in logs):
            self._pace.note(state.global_step, figures)


class TrainerHooks:
    """What we change in every trainer of TRL's. It goes before TRL's class among the bases."""

    prepares_dataset = True  # if not, its rows are tokenized already
    model: Any

    def __init__(self, model: Any, **options: Any) -> None:
        start = {weight: weight.data for weight in model.parameters() if weight.requires_grad}
        super().__init__(model=model, **options)  # type: ignore[call-arg]
        # On a quantized base TRL casts the adapter to bfloat16, where small steps round away. DeepSpeed keeps a copy.
        if getattr(model, "is_quantized", False) and options["args"].deepspeed_plugin is None:
            for weight in self.model.parameters():
                if weight.requires_grad:
                    weight.data = start.get(weight, weight.data).to(weight.device, torch.float32)
        self.remove_callback(PrinterCallback)  # type: ignore[attr-defined]

    def save_model(self, output_dir: str | Path, _internal_call: bool = False) -> None:
        save_adapter(self.model, Path(output_dir))

    def create_model_card(self, *args: Any, **options: Any) -> None:
        """Leave the card to `reflectune publish`."""

    def _prepare_dataset(self, dataset: Any, *args: Any, **options: Any) -> Any:
        if not self.prepares_dataset:
            return dataset
        return super()._prepare_dataset(dataset, *args, **options)  # type: ignore[misc]

    def _send_telemetry(self) -> None:
        """Send none, also where the library is used without the command line."""


def head_on_trained_positions() -> AbstractContextManager[Any]:
    """Skip the LM head on prompts and padding, as TRL does only where Triton runs. This name decides just that."""
    return patch("trl.trainer.utils._use_triton", lambda device: True)


def use_one_gpu(config: Any) -> None:
    """Make a lone process that sees several GPUs train on its first: TRL refuses `DataParallel`."""
    config._n_gpu = min(config.n_gpu, 1)


def reset_global_state() -> None:
    """Forget the last trainer. Left in place, ZeRO-3's config would shard every model that is loaded afterwards."""
    unset_hf_deepspeed_config()
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


@contextmanager
def training_state(folder: Path) -> Iterator[None]:
    """Set the libraries up for a trainer that logs to this folder, and leave none of its state to the next stage."""
    logs = {name: os.environ.get(name, str(folder / "logs")) for name in ("TENSORBOARD_LOGGING_DIR", "WANDB_DIR")}
    datasets.disable_progress_bars()
    if os.environ.get("ACCELERATE_USE_DEEPSPEED") == "true" and not torch.cuda.is_available():
        import deepspeed.ops

        # It would first compile an all-reduce for minutes. gloo does the job.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    try:
        with (
            patch.dict(os.environ, logs),
            warnings.catch_warnings(),
            head_on_trained_positions(),
            # Or every process would read its start, and a checkpoint to resume from, onto GPU 0.
            patch("peft.peft_model.infer_device", lambda: "cpu"),
        ):
            # ZeRO-3 calls these hundreds of times a step, and nothing that a user can do would change that.
            warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
            yield
    finally:
        reset_global_state()
        gc.collect()
        torch.cuda.empty_cache()
    # The process group stays for the next trainer: a second one would meet the first one's keys in the store.
    if torch.distributed.is_initialized():
        atexit.unregister(torch.distributed.destroy_process_group)
        atexit.register(torch.distributed.destroy_process_group)
