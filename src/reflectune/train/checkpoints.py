"""What a training writes: checked snapshots of its adapter, checkpoints to resume from, and its results."""

import math
import os
import shutil
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from peft import get_peft_model_state_dict
from transformers import TrainerCallback

from reflectune.common import UserError
from reflectune.inference.identity import ADAPTER_FILES
from reflectune.inference.manager import BrokenAdapterError, read_weights
from reflectune.store.checkpoints import TRAINED_ON_FILE, USAGE_FILE, AdapterMetadata, TrainerFolder
from reflectune.store.files import read_json, write_json
from reflectune.store.table import is_main, main_first

RESULT_FILE = "result.json"
RESUME_FOLDER = "resume"  # holds the tokenized rows and the optimizer states until training ends
_MARK = "whole.json"  # in a checkpoint that every process has finished writing


@dataclass
class Output(TrainerCallback):
    """Keeps a snapshot beside each of the trainer's checkpoints, and then marks that as one to resume from."""

    training: TrainerFolder
    usage: AdapterMetadata
    trained_on: set[str]  # the text keys of its questions, and of its start's
    result: dict[str, Any]

    @property
    def resume_folder(self) -> Path:
        return self.training.folder / RESUME_FOLDER

    def clear_leftovers(self) -> None:
        """Remove everything but whole checkpoints."""
        for path in self.resume_folder.glob("*/"):
            if not (path / _MARK).exists():
                shutil.rmtree(path)

    def last_checkpoint(self) -> str | None:
        """Return the newest whole checkpoint."""
        whole = (str(mark.parent) for mark in self.resume_folder.glob(f"checkpoint-*/{_MARK}"))
        return max(whole, key=lambda path: int(path.rpartition("-")[2]), default=None)

    def refuse_other_launch(self, config: Any) -> None:
        """Resume only as the training began. Otherwise a step's meaning would change, or the optimizer's shards."""
        if checkpoint := self.last_checkpoint():
            now = _launch(config)
            if (then := now | read_json(Path(checkpoint, _MARK))) != now:
                raise UserError(
                    f"The training in {self.training.folder} began on {then['launch']} (global batch {then['batch']}, "
                    f"now {now['batch']}) and cannot carry on with {now['launch']}; "
                    "launch it as before, or delete that folder to start again."
                )

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step >= state.max_steps:  # `final` is this step's snapshot
            control.should_save = False

    on_epoch_end = on_step_end

    def on_save(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
        step = state.global_step
        checkpoint = self.resume_folder / f"checkpoint-{step}"
        with main_first() as main:
            if main:
                self._keep(checkpoint, self.training.snapshot(step), model, step)
                _flush(checkpoint)
                write_json(checkpoint / _MARK, _launch(args))

    def save_final(self, trainer: Any) -> None:
        """Write the log, the result and, last of all, the adapter. Every process must call this."""
        saved, config, steps = self.resume_folder / "last", trainer.args, trainer.state.global_step
        save_adapter(trainer.model, saved)
        if not is_main():
            return
        history = [
            {name: value if math.isfinite(value) else None for name, value in entry.items()}
            for entry in trainer.state.log_history
            if "loss" in entry
        ]
        result = self.result | {
            "steps": steps,
            "first_loss": history[0]["loss"] if history else None,
            "last_loss": history[-1]["loss"] if history else None,
            "processes": config.world_size,
            "zero_stage": zero_stage(config),
            "global_batch_size": _launch(config)["batch"],
        }
        write_json(self.training.folder / "log.json", history)
        write_json(self.training.folder / RESULT_FILE, result)
        self._keep(saved, self.training.final, trainer.model, steps)
        if not self.training.final.exists():
            raise UserError(
                f"{steps} steps left the adapter all zero; give {self.training.folder.name} more steps than its "
                "warm-up, and rows that differ in what they reward."
            )
        shutil.rmtree(self.resume_folder, ignore_errors=True)

    def _keep(self, saved: Path, target: Path, model: Any, step: int) -> None:
        """Copy a saved adapter to `target`, whole or not at all. One that is all zero is not kept."""
        draft = saved / "draft"
        draft.mkdir()
        for name in ADAPTER_FILES:
            shutil.copyfile(saved / name, draft / name)
        # LoRA's B starts at zero. While it stays there the adapter is the base model, whatever A holds.
        factors = [weight for name, weight in check_fit(draft, model).items() if "lora_" not in name or "_B" in name]
        if not any(weight.any() for weight in factors):
            return
        write_json(draft / USAGE_FILE, self.usage.model_dump(mode="json") | {"step": step})
        write_json(draft / TRAINED_ON_FILE, sorted(self.trained_on))
        _flush(draft)
        if target.exists():  # from a launch that died before it could mark this step's checkpoint as whole
            target.rename(saved / "replaced")
        draft.rename(target)


def save_adapter(model: Any, folder: Path) -> None:
    """Write the trained adapter alone, without TRL's `ref` copy or the base. Every process must call this."""
    trained, gathered = _trained(model), nullcontext()
    if any(hasattr(parameter, "ds_id") for parameter in trained.values()):
        import deepspeed

        gathered = deepspeed.zero.GatheredParameters(list(trained.values()))
    with gathered:
        if not is_main():
            return
        weights = {name: parameter.detach().to("cpu", copy=True) for name, parameter in trained.items()}
    model.save_pretrained(folder, state_dict=weights, selected_adapters=["default"], save_embedding_layers=False)
    config = read_json(folder / "adapter_config.json")
    if isinstance(config.get("target_modules"), list):
        config["target_modules"].sort()  # PEFT holds them in a set, and equal adapters must have equal digests
    write_json(folder / "adapter_config.json", config)


def check_fit(folder: Path, model: Any) -> dict[str, torch.Tensor]:
    """Reopen an adapter, and return its weights if they are finite and have the keys and shapes of the model's."""
    whole = {
        name: torch.empty(getattr(parameter, "ds_shape", parameter.shape), device="meta")
        for name, parameter in _trained(model).items()
    }
    expected = get_peft_model_state_dict(model, state_dict=whole, save_embedding_layers=False)
    weights = read_weights(folder)
    for name in sorted({*expected, *weights}):
        if name not in weights or name not in expected or weights[name].shape != expected[name].shape:
            raise BrokenAdapterError(folder, f"it does not fit this base model ({name} is missing, extra or misshapen)")
    return weights


def zero_stage(config: Any) -> int:
    """Return the launch's ZeRO stage, which is 0 without DeepSpeed."""
    return int(config.deepspeed_plugin.zero_stage) if config.deepspeed_plugin else 0


def _launch(config: Any) -> dict[str, Any]:
    processes = "1 process" if config.world_size == 1 else f"{config.world_size} processes"
    return {
        "launch": f"{processes} under ZeRO-{zero_stage(config)}" if config.deepspeed_plugin else processes,
        "batch": config.world_size * config.train_batch_size * config.gradient_accumulation_steps,
    }


def _trained(model: Any) -> dict[str, Any]:
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def _flush(folder: Path) -> None:
    """Put a folder's files on the disk, so that a name given afterwards outlasts a power cut with them."""
    for path in folder.rglob("*"):
        if path.is_file():
            with path.open("rb") as file:
                os.fsync(file.fileno())
