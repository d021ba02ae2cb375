"""Write the files of an export."""

import re
import shutil
from pathlib import Path
from typing import Any

from reflectune.inference.identity import files_digest
from reflectune.publish.card import model_card
from reflectune.publish.llama_cpp import GGUF_FILE, write_gguf
from reflectune.publish.release import Release, base_file
from reflectune.publish.template import prompt_messages, standalone_template
from reflectune.store.atomic import read_json, write_json, write_text
from reflectune.store.checkpoints import CALIBRATION_FILE, TRAINED_ON_FILE, UNMERGE_FOLDER, USAGE_FILE, Checkpoint
from reflectune.store.manifest import library_versions
from reflectune.store.portable import calibration_in

EXPORT_FILE = "export.json"  # lists an export's files, so that only an untouched export is ever replaced


def files_in(folder: Path) -> dict[str, Path]:
    """Return what a folder holds, by name, with the files of the one subfolder that an export may have."""
    inner = folder / UNMERGE_FOLDER
    paths = {*folder.iterdir(), *inner.iterdir()} - {inner} if inner.is_dir() else folder.iterdir()
    return {path.relative_to(folder).as_posix(): path for path in sorted(paths)}


def write_export(folder: Path, checkpoint: Checkpoint, release: Release) -> None:
    """Fill an empty folder."""
    from reflectune.inference.adapters import read_weights
    from reflectune.inference.loading import load_chat, model_class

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
    from safetensors.torch import save_file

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
    from reflectune.inference.adapters import attach
    from reflectune.inference.loading import load_weights, resolve_dtype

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
