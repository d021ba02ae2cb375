"""Export a checkpoint with all that `ask` needs and a model card, and upload it if a repository is named."""

import json
import logging
import re
import shutil
import tempfile
from contextlib import suppress
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.utils import httpx
from safetensors.torch import save_file

from reflectune.common import UserError, first_line
from reflectune.inference.identity import files_digest
from reflectune.inference.loading import load_chat, load_weights, model_class, resolve_dtype
from reflectune.inference.manager import attach, read_weights
from reflectune.publish.card import (
    GGUF_FILE,
    GgufType,
    Release,
    base_file,
    base_licence,
    evaluation_of,
    model_card,
    prompt_messages,
    standalone_template,
    training_of,
)
from reflectune.store.checkpoints import (
    CALIBRATION_FILE,
    TRAINED_ON_FILE,
    UNMERGE_FOLDER,
    USAGE_FILE,
    Checkpoint,
    calibration_in,
    holds_adapter,
    is_commit,
    is_hub_id,
    locate,
    public_name,
    read_usage,
)
from reflectune.store.files import read_json, write_json, write_text
from reflectune.store.manifest import is_run, library_versions, load_recipe, read_manifest
from reflectune.store.records import Results, last_sweep, read_results
from reflectune.store.run import Run
from reflectune.store.table import is_main

log = logging.getLogger(__name__)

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


EXPORT_FILE = "export.json"  # lists an export's files, so that only an untouched export is ever replaced


def files_in(folder: Path) -> dict[str, Path]:
    """Return what a folder holds, by name, with the files of the one subfolder that an export may have."""
    inner = folder / UNMERGE_FOLDER
    paths = {*folder.iterdir(), *inner.iterdir()} - {inner} if inner.is_dir() else folder.iterdir()
    return {path.relative_to(folder).as_posix(): path for path in sorted(paths)}


def write_export(folder: Path, checkpoint: Checkpoint, release: Release) -> None:
    """Fill an empty folder."""
    source, usage = Path(str(checkpoint.adapter)), release.usage
    weights = read_weights(source)  # refuses empty and non-finite weights
    chat = load_chat(checkpoint.model, thinking=usage.thinking, adapter=source)
    chat.tokenizer.chat_template = standalone_template(usage, chat)
    if release.merged:
        _write_merged(folder, checkpoint, release, weights, chat.tokenizer)
    else:
        _write_adapter(folder, weights, release, source)
    chat.tokenizer.save_pretrained(folder, save_jinja_files=not isinstance(chat.tokenizer.chat_template, dict))
    for path in folder.glob("*config.json"):  # transformers notes there where it loaded from
        kept = {key: one for key, one in read_json(path).items() if not re.fullmatch(r"_?name_or_path|.*_file", key)}
        write_json(path, kept)

    opening = prompt_messages(usage, chat)
    write_json(folder / "prompt.json", opening)
    write_text(folder / "system_prompt.txt", "".join(one["content"] for one in opening if one["role"] == "system"))
    write_json(folder / USAGE_FILE, usage.model_dump(mode="json"))
    if (source / TRAINED_ON_FILE).is_file():
        shutil.copyfile(source / TRAINED_ON_FILE, folder / TRAINED_ON_FILE)
    calibrator = release.evaluation and release.evaluation.calibrators.get(release.name)
    if not (calibrator and calibrator.platt):
        calibrator = calibration_in(source)
    if release.merged and usage.summary.answering and not (folder / UNMERGE_FOLDER).is_dir():
        calibrator = None  # it was fitted on the base model, which this export cannot give back
    if calibrator:
        write_json(folder / CALIBRATION_FILE, calibrator.model_dump(mode="json"))
    write_text(folder / "README.md", model_card(release, chat, model_class(checkpoint.model).__name__, calibrator))
    record = {
        "checkpoint": release.name,
        "adapter_digest": checkpoint.adapter_digest,
        "libraries": library_versions(),
        "files": {name: files_digest([path]) for name, path in files_in(folder).items()},
    }
    write_json(folder / EXPORT_FILE, record)


def _write_adapter(folder: Path, weights: dict[str, Any], release: Release, source: Path | None = None) -> None:
    """Write an adapter. The file in `source` is copied where there is one, so that its digest stays."""
    name = "adapter_model.safetensors"
    if source and (source / name).is_file():
        shutil.copyfile(source / name, folder / name)
    else:
        save_file({key: value.contiguous().clone() for key, value in weights.items()}, folder / name, {"format": "pt"})
    base = {"base_model_name_or_path": release.usage.base_model, "revision": release.pinned_revision}
    write_json(folder / "adapter_config.json", release.adapter_config | base)


def _write_merged(
    folder: Path, checkpoint: Checkpoint, release: Release, weights: dict[str, Any], tokenizer: Any
) -> None:
    settings = checkpoint.model
    wrapper = attach(load_weights(settings, dtype=resolve_dtype(settings.dtype)), Path(str(checkpoint.adapter)))
    only_adds = wrapper.leaves_base_intact and not release.adapter_config.get("use_dora")
    model = wrapper.merge_and_unload(safe_merge=True)
    if release.gguf:  # first, since it may refuse the model
        write_gguf(model, tokenizer, folder / GGUF_FILE, release.gguf)
    model.save_pretrained(folder)
    if licence := base_file(settings, "LICENSE"):
        shutil.copyfile(licence, folder / "LICENSE")
    if release.usage.summary.answering and only_adds:
        # Plain answers come from the base, which is the merged weights less B x A: the same adapter with -B.
        negated = {
            key: -value if re.search(r"\.lora_(embedding_)?B\b", key) else value for key, value in weights.items()
        }
        (folder / UNMERGE_FOLDER).mkdir()
        _write_adapter(folder / UNMERGE_FOLDER, negated, release)


# What an earlier export to the same repository may have left, and what would be loaded in place of this one's files.
_REPLACED = ["adapter_*", "model*.safetensors*", "config.json", "generation_config.json", "calibration.json"]
_REPLACED += [GGUF_FILE, f"{UNMERGE_FOLDER}/*", "chat_template.jinja"]
_IN_A_NEW_REPOSITORY = {".gitattributes", "README.md"}


def upload(folder: Path, repo: str, *, public: bool, marker: str) -> str:
    """Upload a folder and return its URL. `marker` is the file by which an earlier export is known."""
    api = HfApi()
    try:
        url = api.create_repo(repo, private=not public, exist_ok=True)
        found = api.model_info(url.repo_id)
        if not found.private and not public:
            raise UserError(f"{repo} exists and is public; add --public to upload there, or name another repository.")
        files = {sibling.rfilename for sibling in found.siblings or ()}
        if marker not in files and files - _IN_A_NEW_REPOSITORY:
            raise UserError(f"{repo} holds files that are no export of reflectune; name another repository.")
        api.upload_folder(
            repo_id=url.repo_id, folder_path=folder, commit_message="Upload with reflectune", delete_patterns=_REPLACED
        )
    except (httpx.HTTPError, OSError, RuntimeError, ValueError) as error:
        denied = isinstance(error, HfHubHTTPError) and error.response.status_code in (401, 403)
        cure = "log in with `hf auth login` and a token that may write there, then " if denied else ""
        raise UserError(
            f"The upload to {repo} failed ({first_line(error)}). The export is in {folder}; "
            f"{cure}run the same command again."
        ) from error
    return str(url)


def publish(
    run_folder: Path,
    *,
    output: Path | None = None,
    checkpoint: str | None = None,
    merge: bool = False,
    gguf: GgufType | None = None,
    base_id: str | None = None,
    repo: str | None = None,
    public: bool = False,
) -> str:
    """Export the last sweep's best checkpoint, or a named one, and return the folder, or the URL after an upload."""
    _check_arguments(run_folder, base_id, repo, public)
    merge = merge or gguf is not None
    results = read_results(last_sweep(run_folder)) if (run_folder / "sweeps" / "latest.json").is_file() else None
    run, chosen = _choose(run_folder, checkpoint, results)
    name, usage = _name_of(chosen, run_folder), chosen.usage or run.adapters.metadata()
    evaluation = evaluation_of(results, chosen, name)
    if checkpoint is None and evaluation is None:
        raise UserError(f"{name} has changed since the sweep chose it; sweep again, or name it with --checkpoint.")
    local_base = not is_commit(usage.base_revision)
    if base_id and not local_base and base_id != usage.base_model:
        raise UserError(f"The base model is {usage.base_model} from the Hub already; leave out --base-id.")
    if local_base and not base_id and not merge:
        if repo:
            raise UserError(
                "The base model is a local folder, which nobody else can load; give its Hub id as --base-id, "
                "or add --merge."
            )
        log.warning("The base model is a local folder, so asking the export needs --base; or publish with --base-id.")
    base = base_id or (Path(usage.base_model).resolve().name if local_base else usage.base_model)
    output = (output or run_folder / "export" / (re.sub(r"[^\w-]+", "-", name) + "-merged" * merge)).expanduser()
    if not is_main():
        return str(output)
    replaced = _earlier_export(output)
    release = Release(
        name=name,
        repo=repo,
        merged=merge,
        gguf=gguf,
        trained_here=chosen.usage is not None,
        adapter_config=read_json(Path(str(chosen.adapter)) / "adapter_config.json"),
        usage=usage.model_copy(update={"base_model": base}),
        base_on_hub=bool(base_id) or not local_base,
        licence=base_licence(chosen.model, base_id),
        training=training_of(run, chosen),
        evaluation=evaluation,
    )
    output.mkdir(parents=True, exist_ok=True)
    # Beside the output, so that a failure leaves an earlier export whole, and moving in copies nothing.
    with tempfile.TemporaryDirectory(prefix=".export-", dir=output.resolve().parent) as draft:
        write_export(Path(draft), chosen, release)
        for path in replaced:
            path.unlink()
        if (output / UNMERGE_FOLDER).is_dir():
            (output / UNMERGE_FOLDER).rmdir()
        for path in sorted(Path(draft).iterdir(), key=lambda path: path.name != EXPORT_FILE):
            shutil.move(path, output / path.name)
    log.info("Exported %s to %s", chosen.name, output)
    if repo is None:
        return str(output)
    return upload(output, repo, public=public, marker=EXPORT_FILE)


def _check_arguments(run_folder: Path, base_id: str | None, repo: str | None, public: bool) -> None:
    if not is_run(run_folder):
        raise UserError(f"{run_folder} is not a run folder; give one in which an adapter has been trained.")
    for option, value in (("--base-id", base_id), ("--repo", repo)):
        if value is not None and not is_hub_id(value):
            raise UserError(f"{option} {value} is no Hub id; give it as OWNER/NAME.")
    if public and repo is None:
        raise UserError("--public needs a repository; name one with --repo.")


def _choose(run_folder: Path, name: str | None, results: Results | None) -> tuple[Run, Checkpoint]:
    """Return the adapter, and the run under the recipe of the variant that trained it."""
    name = name or (results.best if results else None)
    if name is None:
        raise UserError("No sweep has chosen a checkpoint; run `reflectune sweep`, or name one with --checkpoint.")
    swept = next((one.folder for one in results.systems if one.name == name), None) if results else None
    place = run_folder / swept if swept else locate(name, run_folder, download=False)
    folder = place if holds_adapter(place) else None
    if name == "base" or (folder is None and (place / "config.json").is_file()):
        raise UserError(f"{name} is a full model, and only adapters are exported; name one with --checkpoint.")
    variant = name.partition("/")[0]
    overrides = {"variant": variant} if variant in read_manifest(run_folder)["variants"] else {}
    if (usage := folder and read_usage(folder)) and is_commit(usage.base_revision):  # the Hub's main may have moved
        overrides |= {"policy.model": usage.base_model, "policy.revision": usage.base_revision}
    run = Run(load_recipe(run_folder, overrides))
    return run, replace(run.adapters.named(str(folder.resolve()) if folder else name), name=name)


def _name_of(checkpoint: Checkpoint, run_folder: Path) -> str:
    """Name a checkpoint as its run does, however it was given, and never by a path."""
    folder, adapters = Path(str(checkpoint.adapter)).resolve(), (run_folder / "adapters").resolve()
    if folder.is_relative_to(adapters):
        return folder.relative_to(adapters).as_posix().removesuffix("/final")
    return public_name(checkpoint.name.removesuffix("/final"))


def _earlier_export(output: Path) -> list[Path]:
    """Return the files that this export will replace, and refuse a folder that holds anything else."""
    if output.is_file():
        raise UserError(f"{output} is a file; give a new or empty folder as --output.")
    present = files_in(output) if output.exists() else {}
    listed = {}
    with suppress(UserError, OSError, KeyError, TypeError, ValueError):
        listed = dict(read_json(output / EXPORT_FILE)["files"])
    for name, path in present.items():
        is_list = name == EXPORT_FILE and bool(listed)
        if not is_list and not (path.is_file() and listed.get(name) == files_digest([path])):
            cause = "has been edited since it was exported" if name in listed else "is no part of an export"
            raise UserError(f"{path} {cause}, and is not overwritten; give a new or empty folder as --output.")
    return list(present.values())
