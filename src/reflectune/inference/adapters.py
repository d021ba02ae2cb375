"""Put PEFT adapters on a loaded model, take them off again, and refuse those that would load wrongly."""

import warnings
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel, get_peft_model_state_dict
from safetensors import SafetensorError
from safetensors.torch import load_file

from reflectune.errors import UserError, first_line


class BrokenAdapterError(UserError):
    """An adapter that cannot be used as it is."""

    def __init__(self, folder: Path, cause: str) -> None:
        super().__init__(f"The adapter in {folder} is broken: {cause}. Train or copy it again.")


def read_weights(folder: Path) -> dict[str, torch.Tensor]:
    """Open an adapter's file, and check that its tensors are there and finite."""
    try:
        weights = load_file(folder / "adapter_model.safetensors")
    except (OSError, SafetensorError) as error:
        raise BrokenAdapterError(folder, first_line(error)) from error
    if not weights or any(tensor.numel() == 0 for tensor in weights.values()):
        raise BrokenAdapterError(folder, "it holds empty tensors, as when ZeRO-3 shards were not gathered")
    if not all(tensor.isfinite().all() for tensor in weights.values()):
        raise BrokenAdapterError(folder, "it holds NaN or infinite weights")
    return weights


def attach(model: Any, folder: Path) -> Any:
    """Inject an adapter into `model` in place, and return PEFT's wrapper. After an error, discard the model."""
    stored = set(read_weights(folder))
    try:
        with warnings.catch_warnings(action="ignore"):  # PEFT only warns of missing keys; they are an error below
            wrapper = PeftModel.from_pretrained(model, str(folder), autocast_adapter_dtype=False)
    except (OSError, ValueError, RuntimeError, KeyError, TypeError) as error:
        raise BrokenAdapterError(folder, f"it does not fit this base model ({first_line(error)})") from error
    if wrapper.active_peft_config.is_prompt_learning:
        raise BrokenAdapterError(folder, "prompt-tuning adapters are not supported")
    expected = set(get_peft_model_state_dict(wrapper, save_embedding_layers=False))
    if odd := (expected - stored) | {name for name in stored - expected if "lora_" in name}:
        raise BrokenAdapterError(folder, f"it does not fit this base model ({min(odd)} is missing or extra)")
    wrapper.leaves_base_intact = all("lora_" in name for name in stored) and (
        getattr(wrapper.active_peft_config, "init_lora_weights", None) in (True, False, "gaussian")
    )
    return wrapper.eval()


def detach(wrapper: Any) -> bool:
    """Take an adapter off. False means that it replaced or rewrote base weights, so the base must be loaded again."""
    if wrapper.leaves_base_intact:
        vars(wrapper.unload()).pop("peft_config", None)
    return bool(wrapper.leaves_base_intact)
