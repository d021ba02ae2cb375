"""The parts of a transformers causal LM that are used on their own: its blocks, its final norm and its head."""

import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from reflectune.errors import UserError

if TYPE_CHECKING:
    from reflectune.inference.loading import LanguageModel

_FINAL_NORMS = ("norm", "ln_f", "norm_f", "final_layernorm", "final_layer_norm", "final_norm", "embedding_norm")
_CAST_ROWS = 4096  # of the head at a time, so that no whole float32 copy of it is held


def blocks_of(model: Any) -> nn.ModuleList:
    """Return the decoder's blocks, first to last."""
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


def decoder_states(model: Any, rows: Tensor, layers: Sequence[int], **inputs: Any) -> Tensor:
    """Run the decoder on one row of tokens. Returns [rows, layers, hidden], the final norm applied once to each."""
    last = model.config.get_text_config().num_hidden_layers
    states: dict[int, Tensor] = {}
    with ExitStack() as hooks:
        for layer in set(layers) - {last}:

            def keep(_block: nn.Module, _inputs: Any, output: Any, layer: int = layer) -> None:
                hidden = output[0] if isinstance(output, tuple) else output
                states[layer] = hidden[:, rows.to(hidden.device)]

            hooks.enter_context(blocks_of(model)[layer - 1].register_forward_hook(keep))
        final = model.get_decoder()(**inputs).last_hidden_state
    states = {layer: final_norm_of(model)(hidden.to(final.device)) for layer, hidden in states.items()}
    states[last] = final[:, rows.to(final.device)]
    return torch.stack([states[layer][0].to(final) for layer in layers or [last]], dim=1)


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
        logits: Tensor = model(inputs_embeds=states).logits[0]
    return logits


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
        hidden = hidden.to(weight.device, torch.float32)
        if weight.dtype == torch.float32:
            return nn.functional.linear(hidden, weight, bias)
        logits = hidden.new_empty(*hidden.shape[:-1], len(weight))
        for start in range(0, len(weight), _CAST_ROWS):
            logits[..., start : start + _CAST_ROWS] = hidden @ weight[start : start + _CAST_ROWS].float().T
        return logits if bias is None else logits + bias

    with replaced(head, "forward", forward):
        return raw_logits(model, states).float()


def head_logits(lm: "LanguageModel", states: Tensor, token_ids: Sequence[int] | None = None) -> Tensor:
    """Turn normed states [..., hidden] into the model's own logits, in float32: [..., vocabulary or token_ids]."""
    with evaluating(lm.model):
        logits = float32_logits(lm.model, states.reshape(-1, states.shape[-1]), token_ids)
    return logits.reshape(*states.shape[:-1], logits.shape[-1])
