"""Tiny random models of each family that the engine is held to, with windows far shorter than the tests' prompts."""

from functools import cache

import torch

from reflectune.inference.engine.attention import FAMILIES
from reflectune.inference.manager import LocalBackend
from tests.tiny import tiny_model

_MIXED = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
_LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
OPTIONS = {
    "gemma2": _MIXED | {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0, "query_pre_attn_scalar": 4},
    "gemma3_text": _MIXED | {"query_pre_attn_scalar": 4},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True, "num_key_value_heads": 4},
    "granite": {"logits_scaling": 3.0, "attention_multiplier": 0.2, "residual_multiplier": 0.5},
    "mistral": {"sliding_window": 6},
    "mixtral": {"sliding_window": 6, "num_local_experts": 3},
    "olmo3": _MIXED,
    "phi3": {"sliding_window": 6},
    "qwen2": _MIXED | {"use_sliding_window": True},
    "qwen3": _MIXED | {"use_sliding_window": True},
    "qwen3_moe": {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "smollm3": _MIXED | {"use_sliding_window": True, "no_rope_layers": [1, 0]},
    # The rest take the plain path.
    "bloom": {},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "mamba": {"state_size": 4},
    "phi3 longrope": {"original_max_position_embeddings": 40, "rope_parameters": _LONG_ROPE},
}
EVERY = sorted({*FAMILIES, *OPTIONS})
MAIN = ["llama", "qwen2", "qwen3", "mistral", "gemma2", "gemma3_text", "phi3", "gpt2", "lfm2"]


@cache
def family(name):
    """A shared model: leave it as you found it. Its own forward pass, the reference, uses eager attention."""
    lm = tiny_model(name.split()[0], **OPTIONS.get(name, {}))
    lm.model.set_attn_implementation("eager")
    with torch.no_grad():  # norms start as identities and biases as zeros, which would hide one applied twice or never
        for parameter in lm.model.parameters():
            if parameter.ndim == 1:
                parameter += 0.2 * torch.randn_like(parameter)
    return lm


def local(lm):
    return LocalBackend(lambda _thinking: lm)


@torch.no_grad()
def plain_logits(lm, tokens):
    """The model's own logits for one sequence: [tokens, vocabulary]."""
    return lm.model(torch.tensor([list(tokens)]), use_cache=False).logits[0]


def fail_above(lm, most_tokens, error):
    """Make the model's last block raise on more than `most_tokens` at once. Returns the hook and the sizes refused."""
    refused = []

    def check(_module, inputs):
        if (size := inputs[0].shape[:2].numel()) > most_tokens:
            refused.append(size)
            raise error

    return lm.model.get_decoder().layers[-1].register_forward_pre_hook(check), refused


def count_tokens(lm):
    """Returns a hook, and a list that gains the number of tokens in each pass."""
    sizes = []
    embedding = lm.model.get_input_embeddings()
    return embedding.register_forward_pre_hook(lambda _module, inputs: sizes.append(inputs[0].numel())), sizes
