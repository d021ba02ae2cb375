"""Load a causal language model on this process's device, and reach its parts: blocks, final norm and head."""

from __future__ import annotations

import logging
import math
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    BitsAndBytesConfig,
)

from reflectune.common import UserError, first_line
from reflectune.inference.chat import Chat, thinks_unasked
from reflectune.inference.identity import has_vocabulary

if TYPE_CHECKING:
    from reflectune.settings.models import DType, ModelSettings

log = logging.getLogger(__name__)

_FINAL_NORMS = ("norm", "ln_f", "norm_f", "final_layernorm", "final_layer_norm", "final_norm", "embedding_norm")
_CAST_ROWS = 4096  # of the head at a time, so that no whole float32 copy of it is held


@dataclass
class LanguageModel:
    """A transformers causal LM (never a `PeftModel` wrapper; LoRA layers may be injected) and its chat renderer."""

    model: Any
    chat: Chat
    thinks_unasked: bool = False  # it opens a trace that its template does not, so it cannot judge or rate

    @property
    def window(self) -> int | None:
        """The most tokens that the model reads, where its config says."""
        return getattr(self.model.config.get_text_config(), "max_position_embeddings", None)

    def fits(self, length: int) -> bool:
        return length <= (self.window or math.inf)


def local_device() -> torch.device:
    """Return this process's GPU, or the CPU. The GPU becomes the current one, so that a bare "cuda" means it too."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
    torch.cuda.set_device(device)
    return device


def input_device(model: Any) -> torch.device:
    """Return where a model takes its tokens. Offloaded embeddings fetch them from the CPU."""
    device: torch.device = model.get_input_embeddings().weight.device
    return torch.device("cpu") if device.type == "meta" else device


@cache
def log_idle_gpus() -> None:
    """Say, once, how many GPUs have no process. Call it where a whole model goes onto one device."""
    gpus, processes = torch.cuda.device_count(), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if gpus > processes:
        cure = "`reflectune run` uses all, as does a stage under `accelerate launch`"
        log.info("%d of %d GPUs are idle. %s.", gpus - processes, gpus, cure)


def resolve_dtype(name: DType) -> torch.dtype:
    return getattr(torch, auto_dtype() if name == "auto" else name)


def auto_dtype() -> str:
    """Return what `auto` means here: bfloat16 where the hardware multiplies it faster than float32."""
    if local_device().type == "cuda":
        return "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float32"
    return "bfloat16" if _cpu_has_fast_bfloat16() else "float32"


def _cpu_has_fast_bfloat16() -> bool:
    """Intel's AVX-512 has bfloat16 too, but at little over half the speed of its float32."""
    cpu = torch.cpu.get_capabilities()
    return bool(cpu.get("amx_bf16") or (cpu.get("avx512_bf16") and "AMD" in cpu["cpu_name"]))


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
    # Where mistral-common is installed, transformers would pick its tokenizer, which has no template.
    load, source = partial(from_pretrained, AutoTokenizer, mistral_format=False), settings
    if adapter is not None and has_vocabulary(adapter):
        config = adapter / "tokenizer_config.json"
        # Trusting a base model's code is not trusting an adapter's.
        if not (config.is_file() and b'"auto_map"' in config.read_bytes()):
            source = settings.model_copy(update={"model": str(adapter), "revision": None, "trust_remote_code": False})
    tokenizer = load(source)
    if adapter is not None and (template := adapter / "chat_template.jinja").is_file():
        tokenizer.chat_template = template.read_text(encoding="utf-8", errors="replace")
    elif adapter is not None and not tokenizer.chat_template:
        tokenizer.chat_template = load(settings).chat_template
    return Chat(tokenizer, thinking=thinking)


def model_class(settings: ModelSettings) -> Any:
    """Return the auto class that loads a model. Some text models come only inside a multimodal wrapper."""
    config = from_pretrained(AutoConfig, settings)
    if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or "AutoModelForCausalLM" in getattr(config, "auto_map", {}):
        return AutoModelForCausalLM
    if type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and not getattr(config, "is_encoder_decoder", False):
        return AutoModelForImageTextToText
    raise UserError(f"{settings.model} is a {config.model_type} model, not a causal language model; name a chat model.")


def load_weights(settings: ModelSettings, **options: Any) -> Any:
    return from_pretrained(model_class(settings), settings, **options)


def weight_options(settings: ModelSettings) -> dict[str, Any]:
    """Return the `from_pretrained` options that set the weights' precision."""
    dtype = resolve_dtype(settings.dtype)
    if not settings.load_in_4bit:
        return {"dtype": dtype}
    if find_spec("bitsandbytes") is None:
        raise UserError("load_in_4bit needs bitsandbytes; install the project with its [4bit] extra.")
    quantization = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)
    return {"dtype": dtype, "quantization_config": quantization}


def load_model(settings: ModelSettings, *, thinking: bool = False, adapter: Path | None = None) -> LanguageModel:
    """Load a model for evaluation, by default whole on this process's device. Of `adapter` it takes the tokenizer."""
    chat = load_chat(settings, thinking=thinking, adapter=adapter)
    options = weight_options(settings)
    if settings.device_map is None:
        log_idle_gpus()
    if settings.device_map is not None or settings.load_in_4bit:
        model = load_weights(settings, **options, device_map=settings.device_map or {"": local_device()})
    else:
        model = load_weights(settings, **options).to(local_device())
    lm = LanguageModel(model.eval().requires_grad_(False), chat)
    lm.thinks_unasked = thinks_unasked(chat, partial(_plain_logprobs, lm))
    return lm


def _plain_logprobs(lm: LanguageModel, tokens: list[int], start: int) -> list[float]:
    # An adapter's own tokens are yet to come.
    if not lm.fits(len(tokens)) or max(tokens) >= len(lm.model.get_input_embeddings().weight):
        return [-math.inf]
    with evaluating(lm.model):
        ids = torch.tensor([tokens], device=input_device(lm.model))
        logprobs = lm.model(ids, use_cache=False).logits[0, start - 1 : -1].float().log_softmax(-1)
    return list(logprobs[range(len(logprobs)), tokens[start:]].tolist())


def blocks_of(model: Any) -> nn.ModuleList:
    count = model.config.get_text_config().num_hidden_layers
    for module in model.get_decoder().modules():
        if isinstance(module, nn.ModuleList) and len(module) == count:
            return module
    raise UserError(f"Cannot find the blocks of {type(model).__name__}; read its last layer alone.")


def final_norm_of(model: Any) -> nn.Module:
    """Return the norm between the last block and the head."""
    for name in _FINAL_NORMS:
        if isinstance(norm := getattr(model.get_decoder(), name, None), nn.Module):
            return norm
    raise UserError(f"Cannot find the final norm of {type(model).__name__}; read its last layer alone.")


def non_text_modules(model: Any) -> str | None:
    """Return a pattern for all modules but the text model's and its head, or None where a model holds nothing else."""
    if model.config.get_text_config() is model.config:
        return None
    kept = (model.get_decoder(), model.get_output_embeddings())
    names = [re.escape(name) for name, module in model.named_modules() if any(module is one for one in kept)]
    return rf"(?!({'|'.join(names)})(\.|$)).*"


def is_out_of_memory(error: RuntimeError) -> bool:
    """Tell an allocator's failure from other errors. The CPU's has no class of its own."""
    return isinstance(error, torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error)


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Shadow an attribute for a while. A `forward` that accelerate has wrapped comes back as it was."""
    own = vars(owner)
    before = {name: own[name]} if name in own else {}
    own[name] = value
    try:
        yield
    finally:
        del own[name]
        own.update(before)


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Switch off dropout and gradients, and give each module its mode back afterwards."""
    with ExitStack() as stack, torch.no_grad():  # a buffer updated under inference_mode could not be trained through
        for module in model.modules():
            # On a CPU, bitsandbytes would repack an evaluating layer for good, into a form that passes no gradient.
            for switch in ("training", "support_avx512bf16_for_cpu"):
                if vars(module).get(switch):
                    stack.enter_context(replaced(module, switch, False))
        yield


def decoder_states(model: Any, places: tuple[Any, Tensor], layers: Sequence[int], **inputs: Any) -> Tensor:
    """Run the decoder, and read it at (rows, columns): [places, layers, hidden], each under the final norm once."""
    last = model.config.get_text_config().num_hidden_layers
    states: dict[int, Tensor] = {}

    def keep(layer: int, _block: Any, _inputs: Any, output: Any) -> None:
        hidden = output[0] if isinstance(output, tuple) else output
        states[layer] = hidden[places[0], places[1].to(hidden.device)]

    with ExitStack() as hooks:
        for layer in set(layers) - {last}:
            hooks.enter_context(blocks_of(model)[layer - 1].register_forward_hook(partial(keep, layer)))
        final = model.get_decoder()(**inputs).last_hidden_state
    states = {layer: final_norm_of(model)(hidden.to(final.device)) for layer, hidden in states.items()}
    keep(last, None, None, final)
    return torch.stack([states[layer].to(final) for layer in layers or [last]], dim=1)


class _Decoded:
    """Stands in for a decoder's output, of whatever class: it holds the states, and every other field is empty."""

    def __init__(self, states: Tensor) -> None:
        self.last_hidden_state = states

    def __getitem__(self, _index: int) -> Tensor:
        return self.last_hidden_state

    def __getattr__(self, _name: str) -> None:
        return None


def raw_logits(model: Any, states: Tensor) -> Tensor:
    """Return the logits of final states [rows, hidden], in the model's own precision.

    Each family caps or scales its logits in its own way, so the model's own `forward` runs, with its decoder cut out.
    """
    states = states[None].to(model.dtype)
    with ExitStack() as stack:
        for decoder in {model.base_model, model.get_decoder()}:
            stack.enter_context(replaced(decoder, "forward", lambda *_, **__: _Decoded(states)))
        return model(inputs_embeds=states).logits[0]


def float32_logits(model: Any, states: Tensor, token_ids: Sequence[int] | None = None) -> Tensor:
    """Return the same from a head that runs in float32: [rows, vocabulary or token_ids].

    In bfloat16, logits between 16 and 32 step by 0.125, which moves a token's probability by up to 6%.
    """
    head = model.get_output_embeddings()
    if type(head) is not nn.Linear or head.weight.is_meta:  # adapted, quantized or offloaded: it has no plain rows
        logits = raw_logits(model, states).float()
        return logits if token_ids is None else logits[:, list(token_ids)]
    rows: Any = slice(None) if token_ids is None else list(token_ids)
    weight, bias = head.weight[rows], None if head.bias is None else head.bias[rows]

    def forward(hidden: Tensor) -> Tensor:
        hidden = hidden[0].to(weight.device)
        if weight.dtype == torch.float32:
            logits = hidden.float() @ weight.T
        elif weight.is_cuda:  # it sums in float32 anyway, and can leave the sums unrounded
            logits = torch.mm(hidden.to(weight.dtype), weight.T, out_dtype=torch.float32)
        else:
            logits = hidden.new_empty(len(hidden), len(weight), dtype=torch.float32)
            for start in range(0, len(weight), _CAST_ROWS):
                logits[:, start : start + _CAST_ROWS] = _unrounded(hidden, weight[start : start + _CAST_ROWS].T)
        return (logits if bias is None else logits.add_(bias))[None]

    with replaced(head, "forward", forward):
        return raw_logits(model, states).float()


def _unrounded(left: Tensor, right: Tensor) -> Tensor:
    """Multiply 16-bit matrices on a CPU, into float32."""
    if right.dtype != torch.bfloat16 or not _cpu_has_fast_bfloat16():
        return left.float() @ right.float()
    # The kernel sums in float32, so a second product gives what the first one's rounding lost. Both together are
    # right to 16 bits, and twice as fast as one in float32.
    rounded = left @ right
    return rounded.float().add_(rounded.addmm_(left, right, beta=-1))


def head_logits(lm: LanguageModel, states: Tensor, token_ids: Sequence[int] | None = None) -> Tensor:
    """Turn normed states [..., hidden] into the model's own logits, in float32: [..., vocabulary or token_ids]."""
    with evaluating(lm.model):
        logits = float32_logits(lm.model, states.reshape(-1, states.shape[-1]), token_ids)
    return logits.reshape(*states.shape[:-1], logits.shape[-1])
