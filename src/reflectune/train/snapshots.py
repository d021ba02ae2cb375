"""Write the adapter under training, reopen and check it, and only then give its folder its name."""

import os
import shutil
from collections.abc import Iterable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from peft import get_peft_model_state_dict

from reflectune.inference.adapters import BrokenAdapterError, read_weights
from reflectune.inference.identity import ADAPTER_FILES
from reflectune.store.atomic import read_json, write_json
from reflectune.store.checkpoints import TRAINED_ON_FILE, USAGE_FILE, AdapterMetadata
from reflectune.store.processes import is_main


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
