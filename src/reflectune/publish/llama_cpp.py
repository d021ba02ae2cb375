"""Write a Llama-family model with a byte-level BPE tokenizer, such as SmolLM2, as a GGUF file for llama.cpp."""

import json
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

from reflectune.errors import UserError

GGUF_FILE = "model.gguf"
GgufType = Literal["float32", "float16", "bfloat16"]
_TENSOR_TYPES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}
# llama.cpp knows a way to split text only by its name. The keys are the tokenizer's steps.
_PRE_TOKENIZERS = {("ByteLevel",): "gpt-2", ("Digits", "ByteLevel"): "smollm"}
_NO_MERGE = "<none> <none>"  # llama.cpp insists on a list of merges; no text ever holds these two pieces


def write_gguf(model: Any, tokenizer: Any, output: Path, dtype: GgufType = "float16") -> Path:
    """Write a transformers model, its tokenizer and its chat template to `output`, and return that path."""
    if find_spec("gguf") is None:
        raise UserError("Writing GGUF needs the gguf package; install the project with its [gguf] extra.")
    import gguf

    writer = gguf.GGUFWriter(output, "llama")
    _add_architecture(writer, model.config)
    _add_tokenizer(writer, tokenizer, model.config.vocab_size)
    kind = gguf.GGMLQuantizationType[_TENSOR_TYPES[dtype]]
    writer.add_file_type(gguf.LlamaFileType["ALL_F32" if dtype == "float32" else f"MOSTLY_{kind.name}"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, model.config.num_hidden_layers)
    for name, parameter in model.named_parameters():  # which lists a tied head once, as llama.cpp expects
        if (known := names.get_name(name, try_suffixes=(".weight", ".bias"))) is None:
            raise _unsupported(f"the tensor {name}")
        values = parameter.detach().float().cpu().numpy()
        if ".q_proj." in name or ".k_proj." in name:
            values = _interleaved(values, model.config.head_dim)
        own = kind if values.ndim > 1 else gguf.GGMLQuantizationType.F32  # norms and biases stay exact
        writer.add_tensor(known, gguf.quantize(values, own), raw_dtype=own)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return output


def _unsupported(what: str) -> UserError:
    return UserError(
        f"The built-in GGUF writer does not know {what}; export with --merge alone, "
        "and convert that folder with llama.cpp's convert_hf_to_gguf.py."
    )


def _interleaved(rows: Any, head_size: int) -> Any:
    """Reorder each head's rows: transformers rotates row i with row i + half, and llama.cpp rotates neighbours."""
    return rows.reshape(-1, 2, head_size // 2, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)


def _add_architecture(writer: Any, config: Any) -> None:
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
