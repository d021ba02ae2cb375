"""Put PEFT adapters on a loaded model, take them off again, and refuse those that would load wrongly."""

import warnings
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
from peft import PeftModel, get_peft_model_state_dict
from safetensors import SafetensorError
from safetensors.torch import load_file

from reflectune.errors import UserError, first_line
from reflectune.inference.flat import input_device
from reflectune.inference.identity import adapter_weights
from reflectune.inference.parts import is_out_of_memory


class BrokenAdapterError(UserError):
    """An adapter that cannot be used as it is."""

    def __init__(self, folder: Path, cause: str) -> None:
        super().__init__(f"The adapter in {folder} is broken: {cause}. Train or copy it again.")


def read_weights(folder: Path) -> dict[str, torch.Tensor]:
    """Open an adapter's file, and check that its tensors are there and finite."""
    path = adapter_weights(folder)
    try:
        weights = torch.load(path, "cpu", weights_only=True) if path.suffix == ".bin" else load_file(path)
    except UnpicklingError as error:  # torch's own message advises running the file's code
        raise BrokenAdapterError(folder, f"{path.name} is damaged, or holds more than weights") from error
    except (OSError, SafetensorError, RuntimeError, EOFError, KeyError, IndexError) as error:
        raise BrokenAdapterError(folder, first_line(error)) from error
    if not isinstance(weights, dict) or not all(isinstance(tensor, torch.Tensor) for tensor in weights.values()):
        raise BrokenAdapterError(folder, f"{path.name} holds more than weights")
    if not weights or any(tensor.numel() == 0 for tensor in weights.values()):
        raise BrokenAdapterError(folder, "it holds empty tensors, as when ZeRO-3 shards were not gathered")
    if not all(tensor.isfinite().all() for tensor in weights.values()):
        raise BrokenAdapterError(folder, "it holds NaN or infinite weights")
    return weights


def fit_embeddings(model: Any, weights: dict[str, torch.Tensor]) -> None:
    """Resize the vocabulary to that of the embeddings which an adapter was saved with, if it has any."""
    embedding = model.get_input_embeddings()
    name = next(name for name, module in model.named_modules() if module is embedding).rpartition(".")[2]
    endings = tuple(f".{name}{wrapped}.weight" for wrapped in ("", ".base_layer", ".token_adapter.base_layer"))
    sizes = {len(tensor) for key, tensor in weights.items() if key.endswith(endings)}
    if sizes and embedding.num_embeddings not in sizes:
        model.resize_token_embeddings(max(sizes), mean_resizing=False)  # the adapter's rows replace them all


def attach(model: Any, folder: Path) -> Any:
    """Inject an adapter into `model` in place, and return PEFT's wrapper. After an error, discard the model."""
    weights = read_weights(folder)
    stored, device = set(weights), str(input_device(model))  # left to itself, PEFT reads to GPU 0 in every process
    try:
        fit_embeddings(model, weights)
        with warnings.catch_warnings(action="ignore"):  # PEFT only warns of missing keys; they are an error below
            wrapper = PeftModel.from_pretrained(model, str(folder), autocast_adapter_dtype=False, torch_device=device)
    except (OSError, ValueError, RuntimeError, KeyError, TypeError) as error:
        if isinstance(error, RuntimeError) and is_out_of_memory(error):
            raise
        raise BrokenAdapterError(folder, f"it does not fit this base model ({first_line(error)})") from error
    if wrapper.active_peft_config.is_prompt_learning:
        raise BrokenAdapterError(folder, "prompt-tuning adapters are not supported")
    expected = set(get_peft_model_state_dict(wrapper, save_embedding_layers=False))
    if odd := (expected - stored) | {name for name in stored - expected if "lora_" in name}:
        raise BrokenAdapterError(folder, f"it does not fit this base model ({min(odd)} is missing or extra)")
    wrapper.leaves_base_intact = all("lora_" in name for name in stored) and (
        getattr(wrapper.active_peft_config, "init_lora_weights", None) in (True, False, "gaussian")
    )
    wrapper.switched_on = True
    return wrapper.eval()


def switch(wrapper: Any, *, on: bool) -> None:
    """Switch an attached adapter on or off. Off, the model is its base only if `leaves_base_intact`."""
    if on != wrapper.switched_on:
        if on:
            wrapper.base_model.enable_adapter_layers()
            wrapper.requires_grad_(False)  # PEFT makes them trainable as well
        else:
            wrapper.base_model.disable_adapter_layers()
        wrapper.switched_on = on


def detach(wrapper: Any) -> bool:
    """Take an adapter off. False means that it replaced or rewrote base weights, so the base must be loaded again."""
    if wrapper.leaves_base_intact:
        vars(wrapper.unload()).pop("peft_config", None)
    return bool(wrapper.leaves_base_intact)
