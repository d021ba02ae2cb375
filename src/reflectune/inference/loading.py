"""Load a causal language model for inference, on this process's device."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
)

from reflectune.errors import UserError, first_line
from reflectune.inference.chat import Chat
from reflectune.inference.gpus import log_idle_gpus
from reflectune.inference.hub import has_vocabulary
from reflectune.inference.parts import evaluating
from reflectune.inference.traces import thinks_unasked

if TYPE_CHECKING:  # the scorer and the sampler also run where pydantic is not installed
    from reflectune.settings.models import DType, ModelSettings


@dataclass
class LanguageModel:
    """A transformers causal LM (never a `PeftModel` wrapper; LoRA layers may be injected) and its chat renderer."""

    model: Any
    chat: Chat
    thinks_unasked: bool = False  # it opens a trace that its template does not, so it cannot judge or rate

    @property
    def window(self) -> int | None:
        """The most tokens that the model reads, where its config says."""
        window: int | None = getattr(self.model.config.get_text_config(), "max_position_embeddings", None)
        return window


def local_device() -> torch.device:
    """Return this process's GPU, or the CPU. The GPU becomes the current one, so that a bare "cuda" means it too."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
    torch.cuda.set_device(device)
    return device


def resolve_dtype(name: DType) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, auto_dtype() if name == "auto" else name)
    return dtype


def auto_dtype() -> str:
    """Return what `auto` means here: bfloat16 where the hardware multiplies it faster than float32."""
    if local_device().type == "cuda":
        faster = torch.cuda.is_bf16_supported(including_emulation=False)
    else:  # Intel's AVX-512 has bfloat16 too, but at little over half the speed of its float32
        cpu = torch.cpu.get_capabilities()
        faster = cpu.get("amx_bf16") or (cpu.get("avx512_bf16") and "AMD" in cpu["cpu_name"])
    return "bfloat16" if faster else "float32"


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


def load_chat(settings: ModelSettings, *, thinking: bool = False, adapter: Path | None = None) -> Chat:
    """Load a model's tokenizer and template, and no weights. Those that an adapter brings come first."""
    if adapter is not None and has_vocabulary(adapter):
        # Trusting a base model's code is not trusting an adapter's.
        own = settings.model_copy(update={"model": str(adapter), "revision": None, "trust_remote_code": False})
        tokenizer = _load_tokenizer(settings if _names_code(adapter) else own)
    else:
        tokenizer = _load_tokenizer(settings)
    if adapter is not None and (template := adapter / "chat_template.jinja").is_file():
        tokenizer.chat_template = template.read_text(encoding="utf-8", errors="replace")
    elif adapter is not None and not tokenizer.chat_template:
        tokenizer.chat_template = _load_tokenizer(settings).chat_template
    return Chat(tokenizer, thinking=thinking)


def _names_code(adapter: Path) -> bool:
    config = adapter / "tokenizer_config.json"
    return config.is_file() and b'"auto_map"' in config.read_bytes()


def _load_tokenizer(settings: ModelSettings) -> Any:
    # Where mistral-common is installed, transformers would pick its tokenizer, which has no template.
    return from_pretrained(AutoTokenizer, settings, mistral_format=False)


def model_class(settings: ModelSettings) -> Any:
    """Return the auto class that loads a model. Some text models come only inside a multimodal wrapper."""
    config = from_pretrained(AutoConfig, settings)
    if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or "AutoModelForCausalLM" in getattr(config, "auto_map", {}):
        return AutoModelForCausalLM
    if type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and not getattr(config, "is_encoder_decoder", False):
        return AutoModelForImageTextToText
    raise UserError(f"{settings.model} is a {config.model_type} model, not a causal language model; name a chat model.")


def load_weights(settings: ModelSettings, **options: Any) -> Any:
    """Load a causal language model, or the multimodal wrapper that holds it, with these `from_pretrained` options."""
    return from_pretrained(model_class(settings), settings, **options)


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


def load_model(settings: ModelSettings, *, thinking: bool = False, adapter: Path | None = None) -> LanguageModel:
    """Load a model in evaluation mode. Without a `device_map` it goes whole onto this process's device.

    Of `adapter`, only the tokenizer and template are taken.
    """
    chat = load_chat(settings, thinking=thinking, adapter=adapter)
    options = weight_options(settings)
    if settings.device_map is None:
        log_idle_gpus()
    placed_while_loading = settings.device_map is not None or settings.load_in_4bit
    if placed_while_loading:
        options["device_map"] = settings.device_map or {"": local_device()}
    model = load_weights(settings, **options)
    if not placed_while_loading:
        model.to(local_device())
    lm = LanguageModel(model.eval().requires_grad_(False), chat)
    lm.thinks_unasked = thinks_unasked(chat, partial(_plain_logprobs, lm))
    return lm


def _plain_logprobs(lm: LanguageModel, tokens: list[int], start: int) -> list[float]:
    embedding = lm.model.get_input_embeddings().weight
    if len(tokens) > (lm.window or math.inf) or max(tokens) >= len(embedding):  # an adapter's tokens are yet to come
        return [-math.inf]
    ids = torch.tensor([tokens], device="cpu" if embedding.is_meta else embedding.device)
    with evaluating(lm.model):
        logprobs = lm.model(ids, use_cache=False).logits[0, start - 1 : -1].float().log_softmax(-1)
    return list(logprobs[range(len(logprobs)), tokens[start:]].tolist())
