"""Load a causal language model for inference, on this process's device."""

from __future__ import annotations

import os
from dataclasses import dataclass
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from reflectune.errors import UserError, first_line
from reflectune.inference.chat import Chat

if TYPE_CHECKING:  # the scorer and the sampler also run where pydantic is not installed
    from reflectune.settings.models import DType, ModelSettings


@dataclass
class LanguageModel:
    """A transformers causal LM (never a `PeftModel` wrapper; LoRA layers may be injected) and its chat renderer."""

    model: Any
    chat: Chat

    @property
    def window(self) -> int | None:
        """The most tokens that the model reads, where its config says."""
        window: int | None = getattr(self.model.config.get_text_config(), "max_position_embeddings", None)
        return window


def local_device() -> torch.device:
    """Return this process's GPU, or the CPU."""
    if torch.cuda.is_available():
        return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
    return torch.device("cpu")


def resolve_dtype(name: DType) -> torch.dtype:
    """Turn `auto` into bfloat16 where the hardware multiplies it faster than float32."""
    if name != "auto":
        dtype: torch.dtype = getattr(torch, name)
        return dtype
    if torch.cuda.is_available():
        faster = torch.cuda.is_bf16_supported(including_emulation=False)
    else:  # Intel's AVX-512 has bfloat16 too, but at little over half the speed of its float32
        cpu = torch.cpu.get_capabilities()
        faster = cpu.get("amx_bf16") or (cpu.get("avx512_bf16") and "AMD" in cpu["cpu_name"])
    return torch.bfloat16 if faster else torch.float32


def from_pretrained(loader: Any, settings: ModelSettings, **options: Any) -> Any:
    """Call a transformers loader, and turn its failure into one line."""
    try:
        return loader.from_pretrained(
            settings.model, revision=settings.revision, trust_remote_code=settings.trust_remote_code, **options
        )
    except (OSError, ValueError) as error:
        cure = "check the Hub id or folder, and your access to it"
        if "trust_remote_code" in str(error):
            cure = "it runs its own code, so set trust_remote_code: true if you trust it"
        raise UserError(f"Cannot load {settings.model}: {cure}. ({first_line(error)})") from error


def load_chat(settings: ModelSettings, *, thinking: bool = False) -> Chat:
    """Load a model's tokenizer and template, and no weights."""
    return Chat(from_pretrained(AutoTokenizer, settings), thinking=thinking)


def weight_options(settings: ModelSettings) -> dict[str, Any]:
    """Return the `from_pretrained` options that set the weights' precision."""
    dtype = resolve_dtype(settings.dtype)
    if not settings.load_in_4bit:
        return {"dtype": dtype}
    if find_spec("bitsandbytes") is None:
        raise UserError("load_in_4bit needs bitsandbytes; install the project with its [4bit] extra.")
    from transformers import BitsAndBytesConfig

    quantization = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)
    return {"dtype": dtype, "quantization_config": quantization}


def load_model(settings: ModelSettings, *, thinking: bool = False) -> LanguageModel:
    """Load a model in evaluation mode. Without a `device_map` it goes whole onto this process's device."""
    chat = load_chat(settings, thinking=thinking)
    options = weight_options(settings)
    placed_while_loading = settings.device_map is not None or settings.load_in_4bit
    if placed_while_loading:
        options["device_map"] = settings.device_map or {"": local_device()}
    model = from_pretrained(AutoModelForCausalLM, settings, **options)
    if not placed_while_loading:
        model.to(local_device())
    return LanguageModel(model.eval().requires_grad_(False), chat)
