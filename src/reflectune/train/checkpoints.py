"""A trainer's folder: finished work, checked snapshots, and checkpoints to resume from."""

import logging
import os
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, redirect_stdout
from pathlib import Path
from typing import Any

import torch
from peft import get_peft_model_state_dict
from safetensors import SafetensorError

from reflectune.common import UserError, first_line
from reflectune.inference.identity import ADAPTER_FILES
from reflectune.inference.manager import BrokenAdapterError, read_weights
from reflectune.store.checkpoints import ROWS_FILE, TRAINED_ON_FILE, USAGE_FILE, AdapterMetadata, TrainerFolder
from reflectune.store.files import read_json, sole_writer, write_json
from reflectune.store.run import Run
from reflectune.store.table import barrier, differences, is_main, main_first, world_size

log = logging.getLogger(__name__)

RESULT_FILE = "result.json"
LOG_FILE = "log.json"
RESUME_FOLDER = "resume"


def train_once(
    run: Run,
    training: TrainerFolder,
    rows: Callable[[], str | None],
    check: Callable[[], None],
    fit: Callable[[TrainerFolder], None],
) -> dict[str, Any]:
    """Call `check` and `fit` unless the adapter is finished, and return its metrics. `rows` gives the rows' digest."""
    _refuse_other_work(training, rows)
    if training.is_finished:
        log.info("%s is finished already.", training.final)
    else:
        check()
        with ExitStack() as lock:
            with main_first() as main:
                if main:
                    lock.enter_context(sole_writer(training.folder))
                    _refuse_other_work(training, rows)  # another launch may have come between the look and the lock
                    write_json(training.folder / ROWS_FILE, {"digest": rows()})
                    write_json(training.folder / "settings.json", training.settings)
            if not training.is_finished:
                with redirect_stdout(sys.stderr):  # DeepSpeed logs there, from its import on
                    fit(training)
            barrier()
        log.info("Wrote %s", training.final)
    result = read_json(training.folder / RESULT_FILE) if (training.folder / RESULT_FILE).is_file() else {}
    if result.get("processes", world_size()) != world_size():
        log.warning(
            "%s was trained on %d processes, at a global batch of %d. To train it again, move its folder away.",
            *(training.final, result["processes"], result["global_batch_size"]),
        )
    return {"adapter": training.final.relative_to(run.folder).as_posix()} | result


def _refuse_other_work(training: TrainerFolder, rows: Callable[[], str | None]) -> None:
    if not any(any(training.folder.glob(name)) for name in ("final", "step-*", f"{RESUME_FOLDER}/checkpoint-*")):
        return
    fix = "add --variant NAME to train beside it, or delete that folder."
    if changes := differences(training.stored_settings() or {}, training.settings):
        raise UserError(f"{training.folder} was trained with other settings ({'; '.join(changes[:3])}); {fix}")
    if training.has_other_rows(rows()):
        raise UserError(f"{training.folder} was trained on other rows than the run's samples now give; {fix}")


def save_adapter(model: Any, folder: Path) -> None:
    """Write the trained adapter alone, without TRL's `ref` copy or the base. Every process must call this."""
    trained = _trained(model)
    with _gathered(list(trained.values())):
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


def keep_snapshot(source: Path, target: Path, model: Any, usage: AdapterMetadata, trained_on: Iterable[str]) -> bool:
    """Copy a saved adapter to `target`, whole or not at all. False means that it is all zero, and was not kept."""
    draft = source / "draft"
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir()
    for name in ADAPTER_FILES:
        shutil.copyfile(source / name, draft / name)
    # LoRA's B starts at zero. While it stays there the adapter is the base model, whatever A holds.
    factors = [weight for name, weight in check_fit(draft, model).items() if "lora_" not in name or "_B" in name]
    if not any(weight.any() for weight in factors):
        return False
    write_json(draft / USAGE_FILE, usage.model_dump(mode="json"))
    write_json(draft / TRAINED_ON_FILE, sorted(trained_on))
    flush(draft)
    if target.exists():  # from a launch that died before it could mark this step's checkpoint as whole
        target.rename(source / "replaced")
    draft.rename(target)
    return True


def flush(folder: Path) -> None:
    """Put a folder's files on the disk, so that a name given afterwards outlasts a power cut with them."""
    for path in folder.rglob("*"):
        if path.is_file():
            with path.open("rb") as file:
                os.fsync(file.fileno())


def _trained(model: Any) -> dict[str, Any]:
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def _gathered(parameters: list[Any]) -> Any:
    if not any(hasattr(parameter, "ds_id") for parameter in parameters):
        return nullcontext()
    import deepspeed

    return deepspeed.zero.GatheredParameters(parameters)


_MARK = "whole.json"
_KEPT = 2


def zero_stage(config: Any) -> int:
    """Return the launch's ZeRO stage, which is 0 without DeepSpeed."""
    return int(config.deepspeed_plugin.zero_stage) if config.deepspeed_plugin else 0


def last_checkpoint(folder: Path, config: Any) -> Path | None:
    """Return the newest whole checkpoint, if this launch can carry on from it."""
    if not (whole := _whole(folder)):
        return None
    then, now = read_json(whole[-1] / _MARK)["launch"], _launch(config)
    if then != now:  # the global batch, and so the meaning of a step, would change; so would the optimizer's shards
        raise UserError(
            f"The training in {folder.parent} began on {then} and cannot carry on with {now}; "
            "launch it as before, or delete that folder to start again."
        )
    return whole[-1]


def mark_whole(checkpoint: Path, config: Any) -> None:
    """Make a checkpoint the one to resume from, and remove all but the last two."""
    flush(checkpoint)
    write_json(checkpoint / _MARK, {"launch": _launch(config)})
    for old in _whole(checkpoint.parent)[:-_KEPT]:
        (old / _MARK).unlink()
        shutil.rmtree(old)


def clear_leftovers(folder: Path) -> None:
    """Remove everything but whole checkpoints."""
    folder.mkdir(parents=True, exist_ok=True)
    for path in folder.iterdir():
        if path.is_dir() and not (path / _MARK).exists():
            shutil.rmtree(path)


@contextmanager
def writing(folder: Path) -> Iterator[None]:
    """Turn a failed write into one line: torch and safetensors report a full disk without an `OSError`."""
    try:
        yield
    except (RuntimeError, SafetensorError) as error:
        if isinstance(error, RuntimeError) and "inline_container" not in str(error):  # torch.save's archive writer
            raise
        raise UserError(
            f"Cannot write {folder}, most likely because the disk is full ({first_line(error)}); "
            "free some space and run the same command again to carry on."
        ) from error


def _whole(folder: Path) -> list[Path]:
    marked = (mark.parent for mark in folder.glob(f"checkpoint-*/{_MARK}"))
    return sorted(marked, key=lambda path: int(path.name.rpartition("-")[2]))


def _launch(config: Any) -> str:
    processes = "1 process" if config.world_size == 1 else f"{config.world_size} processes"
    return f"{processes} under ZeRO-{zero_stage(config)}" if config.deepspeed_plugin else processes
