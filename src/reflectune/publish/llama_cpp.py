"""Write a model, or its LoRA, as GGUF for llama.cpp. Its own converters know more models, but are in no package."""

import json
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

from peft.tuners.lora import LoraLayer

from reflectune.common import UserError

GgufType = Literal["float32", "float16", "bfloat16"]

_TENSOR_TYPES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}
# llama.cpp knows a way to split text only by its name. The keys are the tokenizer's steps.
_PRE_TOKENIZERS = {("ByteLevel",): "gpt-2", ("Digits", "ByteLevel"): "smollm"}
_NO_MERGE = "<none> <none>"  # llama.cpp insists on a list of merges; no text ever holds these two pieces


def write_gguf(model: Any, tokenizer: Any, output: Path, dtype: GgufType = "float16") -> Path:
    """Write a transformers model, its tokenizer and its chat template for llama.cpp, and return `output`."""
    if find_spec("gguf") is None:
        raise UserError("Writing GGUF needs the gguf package; install the project with its [gguf] extra.")
    import gguf

    config, writer = model.config, gguf.GGUFWriter(output, "llama")
    if config.model_type != "llama" or config.hidden_act != "silu":
        raise _unsupported(f"this {config.model_type} architecture")
    if (rope := config.rope_parameters["rope_type"]) != "default":
        raise _unsupported(f"{rope} rope scaling")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    _add_tokenizer(writer, tokenizer, config.vocab_size)
    kind = gguf.GGMLQuantizationType[_TENSOR_TYPES[dtype]]
    writer.add_file_type(gguf.LlamaFileType["ALL_F32" if dtype == "float32" else f"MOSTLY_{kind.name}"])
    for name, parameter in model.named_parameters():  # which lists a tied head once, as llama.cpp expects
        known, rows = _as_gguf(name, parameter, config)
        own = kind if rows.ndim > 1 else gguf.GGMLQuantizationType.F32  # norms and biases stay exact
        writer.add_tensor(known, gguf.quantize(rows, own), raw_dtype=own)
    _close(writer)
    return output


def write_lora_gguf(model: Any, output: Path) -> None:
    """Write the LoRA that is attached to a model, in float32. Each layer's scale goes into its B."""
    import gguf

    writer = gguf.GGUFWriter(output, "llama")
    writer.add_type(gguf.GGUFType.ADAPTER)
    writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
    writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, 0)  # which llama.cpp takes for a scale of 1
    for name, layer in model.named_modules():
        for adapter, scale in layer.scaling.items() if isinstance(layer, LoraLayer) else ():
            if adapter not in layer.lora_B or layer.lora_B[adapter].bias is not None:
                raise _unsupported(f"this kind of LoRA on {name}")
            known, rows = _as_gguf(f"{name}.weight", scale * layer.lora_B[adapter].weight, model.config)
            writer.add_tensor(f"{known}.lora_a", layer.lora_A[adapter].weight.detach().float().cpu().numpy())
            writer.add_tensor(f"{known}.lora_b", rows)
    _close(writer)


def _as_gguf(name: str, weight: Any, config: Any) -> tuple[str, Any]:
    """Return a tensor's name and rows as llama.cpp has them."""
    import gguf

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    if (known := names.get_name(name, try_suffixes=(".weight", ".bias"))) is None:
        raise _unsupported(f"the tensor {name}")
    rows = weight.detach().float().cpu().numpy()
    if ".q_proj." in name or ".k_proj." in name:
        # In each head, transformers rotates row i with row i + half, and llama.cpp rotates neighbours.
        rows = rows.reshape(-1, 2, config.head_dim // 2, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)
    return known, rows


def _close(writer: Any) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_tokenizer(writer: Any, tokenizer: Any, size: int) -> None:
    from gguf import TokenType

    spec = json.loads(tokenizer.backend_tokenizer.to_str())
    splitting = spec["pre_tokenizer"] or {"type": None}
    steps = splitting.get("pretokenizers", [splitting])
    name = _PRE_TOKENIZERS.get(tuple(step["type"] for step in steps))
    usual = all(
        step.get("individual_digits", True) and step.get("use_regex", True) and not step.get("add_prefix_space")
        for step in steps
    )
    if not (name and usual and spec["model"]["type"] == "BPE") or spec["normalizer"]:
        raise _unsupported("this kind of tokenizer")
    texts = {number: text for text, number in tokenizer.get_vocab().items()}
    kinds = dict.fromkeys(texts, TokenType.NORMAL)
    for number, added in tokenizer.added_tokens_decoder.items():
        kinds[number] = TokenType.CONTROL if added.special else TokenType.USER_DEFINED
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(name)
    writer.add_token_list([texts.get(number, f"<unused{number}>") for number in range(size)])
    writer.add_token_types([kinds.get(number, TokenType.UNUSED) for number in range(size)])
    writer.add_token_merges([" ".join(pair) for pair in spec["model"]["merges"]] or [_NO_MERGE])
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_bos_token_id(tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id)
    writer.add_add_bos_token(False)  # a template that wants one writes it
    template = tokenizer.chat_template
    writer.add_chat_template(template["default"] if isinstance(template, dict) else template)


def _unsupported(what: str) -> UserError:
    cure = "export without --gguf, and use llama.cpp's convert_hf_to_gguf.py and convert_lora_to_gguf.py"
    return UserError(f"The built-in GGUF writer does not know {what}; {cure}.")
