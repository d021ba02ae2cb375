"""Export a checkpoint with all that `ask` and a stock server need, and upload it if a repository is named."""

import json
import logging
import re
import shutil
import tempfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

from huggingface_hub import HfApi
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.utils import httpx
from safetensors.torch import save_file

from reflectune.common import UserError, first_line
from reflectune.data.question import Question
from reflectune.inference.chat import Chat
from reflectune.inference.engine import reflection
from reflectune.inference.engine.decoding import StopRules
from reflectune.inference.generation import Message
from reflectune.inference.identity import files_digest
from reflectune.inference.loading import load_chat, load_weights, model_class, resolve_dtype
from reflectune.inference.manager import attach, read_weights
from reflectune.publish import card
from reflectune.publish.card import Release
from reflectune.publish.llama_cpp import GgufType, write_gguf, write_lora_gguf
from reflectune.settings.protocol import AnswerFormat
from reflectune.store import checkpoints
from reflectune.store.checkpoints import CALIBRATION_FILE, UNMERGE_FOLDER, AdapterMetadata, Checkpoint, is_commit
from reflectune.store.files import read_json, write_json, write_text
from reflectune.store.manifest import is_run, library_versions, load_recipe, read_manifest
from reflectune.store.records import Results, last_sweep, read_results
from reflectune.store.run import Run
from reflectune.store.table import is_main
from reflectune.summaries.one_pass import LEAST_SHOWN, summary_request
from reflectune.summaries.prompts import answer_messages, summary_messages

log = logging.getLogger(__name__)

EXPORT_FILE = "export.json"  # lists an export's files, so that only an untouched export is ever replaced
# What an earlier export to the same repository may have left, and what would be loaded in place of this one's files.
_REPLACED = ["adapter_*", "model*.safetensors*", "config.json", "generation_config.json", CALIBRATION_FILE]
_REPLACED += ["model.gguf", "base.gguf", "adapter.gguf", f"{UNMERGE_FOLDER}/*", "chat_template.jinja", "reflect.*"]
_PROCESSORS = ["processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"]
_QUESTION = "@QUESTION@"
_END_OF_PRELUDE = "{#- The model's own template follows. #}"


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
    if not is_run(run_folder):
        raise UserError(f"{run_folder} is not a run folder; give one in which an adapter has been trained.")
    for option, value in (("--base-id", base_id), ("--repo", repo)):
        if value is not None and not checkpoints.is_hub_id(value):
            raise UserError(f"{option} {value} is no Hub id; give it as OWNER/NAME.")
    if public and repo is None:
        raise UserError("--public needs a repository; name one with --repo.")
    swept = read_results(last_sweep(run_folder)) if (run_folder / "sweeps" / "latest.json").is_file() else None
    run, chosen, name = _choose(run_folder, checkpoint, swept)
    aliases = card.private_sets(run, swept)
    results = card.results_of(swept, chosen, name, aliases) if swept else None
    if checkpoint is None and results is None:
        raise UserError(f"{name} has changed since the sweep chose it; sweep again, or name it with --checkpoint.")

    usage = chosen.usage or run.adapters.metadata()
    merge = merge or (gguf is not None and not usage.summary.reflects)  # a reflection needs the base and the LoRA apart
    if is_commit(usage.base_revision):
        if base_id not in (None, usage.base_model):
            raise UserError(f"The base model is {usage.base_model} from the Hub already; leave out --base-id.")
        base_id = usage.base_model
    elif not base_id and not merge:
        if repo:
            raise UserError("Nobody else can load a local base model; give its Hub id as --base-id, or add --merge.")
        log.warning("The base model is a local folder, so asking the export needs --base; or publish with --base-id.")
    default = run_folder / "export" / re.sub(r"[^\w-]+", "-", f"{name}-merged" if merge else name)
    output = (output or default).expanduser()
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
        usage=usage.model_copy(update={"base_model": base_id or Path(usage.base_model).resolve().name}),
        base_on_hub=bool(base_id),
        licence=card.base_licence(chosen.model, base_id),
        training=card.training_of(run, chosen, aliases),
        results=results,
    )
    output.mkdir(parents=True, exist_ok=True)
    # Beside the output, so that a failure leaves an earlier export whole, and moving in copies nothing.
    with tempfile.TemporaryDirectory(prefix=".export-", dir=output.resolve().parent) as draft:
        _write_export(Path(draft), chosen, release)
        for path in replaced:
            path.unlink()
        if (output / UNMERGE_FOLDER).is_dir():
            (output / UNMERGE_FOLDER).rmdir()
        for path in sorted(Path(draft).iterdir(), key=lambda path: path.name != EXPORT_FILE):
            shutil.move(path, output / path.name)
    log.info("Exported %s to %s", chosen.name, output)
    return _upload(output, repo, public) if repo else str(output)


def _choose(run_folder: Path, name: str | None, results: Results | None) -> tuple[Run, Checkpoint, str]:
    """Return the run under the recipe of the variant that trained the adapter, the adapter, and its public name."""
    name = name or (results.best if results else None)
    if name is None:
        raise UserError("No sweep has chosen a checkpoint; run `reflectune sweep`, or name one with --checkpoint.")
    swept = next((one.folder for one in results.systems if one.name == name), None) if results else None
    place = run_folder / swept if swept else checkpoints.locate(name, run_folder, download=False)
    folder = place if checkpoints.holds_adapter(place) else None
    if name == "base" or (folder is None and (place / "config.json").is_file()):
        raise UserError(f"{name} is a full model, and only adapters are exported; name one with --checkpoint.")
    variant = name.partition("/")[0]
    overrides = {"variant": variant} if variant in read_manifest(run_folder)["variants"] else {}
    if (usage := folder and checkpoints.read_usage(folder)) and is_commit(usage.base_revision):
        overrides |= {"policy.model": usage.base_model, "policy.revision": usage.base_revision}  # main may have moved
    run = Run(load_recipe(run_folder, overrides))
    chosen = replace(run.adapters.named(str(folder.resolve()) if folder else name), name=name)
    found, adapters = Path(str(chosen.adapter)).resolve(), (run_folder / "adapters").resolve()
    if found.is_relative_to(adapters):  # named as its run does, however it was given
        return run, chosen, found.relative_to(adapters).as_posix().removesuffix("/final")
    return run, chosen, checkpoints.public_name(name.removesuffix("/final"))


def _files_in(folder: Path) -> dict[str, Path]:
    """Return what a folder holds, by name, with the files of the one subfolder that an export may have."""
    paths = {*folder.glob("*"), *folder.glob(f"{UNMERGE_FOLDER}/*")} - {*folder.glob(f"{UNMERGE_FOLDER}/")}
    return {path.relative_to(folder).as_posix(): path for path in sorted(paths)}


def _earlier_export(output: Path) -> list[Path]:
    """Return the files that this export will replace, and refuse a folder that holds anything else."""
    if output.is_file():
        raise UserError(f"{output} is a file; give a new or empty folder as --output.")
    present, listed = _files_in(output), {}
    with suppress(UserError, OSError, KeyError, TypeError, ValueError):
        listed = dict(read_json(output / EXPORT_FILE)["files"])
    for name, path in present.items():
        if not (name == EXPORT_FILE and listed) and not (path.is_file() and listed.get(name) == files_digest([path])):
            cause = "has been edited since it was exported" if name in listed else "is no part of an export"
            raise UserError(f"{path} {cause}, and is not overwritten; give a new or empty folder as --output.")
    return list(present.values())


def _write_export(folder: Path, checkpoint: Checkpoint, release: Release) -> None:
    source, usage = Path(str(checkpoint.adapter)), release.usage
    weights = read_weights(source)  # refuses empty and non-finite weights, and an activated LoRA
    chat = load_chat(checkpoint.model, thinking=usage.thinking, adapter=source)
    loader = model_class(checkpoint.model).__name__
    if not usage.summary.reflects:  # a reflection's prompt is the base's own, and its script holds that
        chat.tokenizer.chat_template = standalone_template(usage, chat)
    if release.merged or usage.summary.reflects:
        _write_from_model(folder, checkpoint, release, weights, chat, loader)
    if not release.merged:
        _write_adapter(folder, weights, release)
    # A copy of the weights keeps their digest.
    for name in [checkpoints.TRAINED_ON_FILE, *(path.name for path in folder.glob("adapter_model.*"))]:
        with suppress(FileNotFoundError):
            shutil.copyfile(source / name, folder / name)
    chat.tokenizer.save_pretrained(folder, save_jinja_files=not isinstance(chat.tokenizer.chat_template, dict))
    for path in folder.glob("*config.json"):  # transformers notes there where it loaded from
        kept = {key: one for key, one in read_json(path).items() if not re.fullmatch(r"_?name_or_path|.*_file", key)}
        write_json(path, kept)

    opening = _prompt_messages(usage, chat)
    write_json(folder / "prompt.json", opening)
    write_text(folder / "system_prompt.txt", "".join(one["content"] for one in opening if one["role"] == "system"))
    write_json(folder / checkpoints.USAGE_FILE, usage.model_dump(mode="json"))
    calibrator = release.results and release.results.calibrators.get(release.name)
    if not (calibrator and calibrator.platt):
        calibrator = checkpoints.calibration_in(source)
    if release.merged and usage.summary.answering and not (folder / UNMERGE_FOLDER).is_dir():
        calibrator = None  # it was fitted on the base model, which this export cannot give back
    if calibrator:
        write_json(folder / CALIBRATION_FILE, calibrator.model_dump(mode="json"))
    write_text(folder / "README.md", card.model_card(release, chat, loader, calibrator))
    files = {name: files_digest([path]) for name, path in _files_in(folder).items()}
    record = {"checkpoint": release.name, "adapter_digest": checkpoint.adapter_digest, "libraries": library_versions()}
    write_json(folder / EXPORT_FILE, record | {"files": files})


def _write_adapter(folder: Path, weights: dict[str, Any], release: Release) -> None:
    tensors = {key: value.contiguous().clone() for key, value in weights.items()}
    save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})
    base = {"base_model_name_or_path": release.usage.base_model, "revision": release.revision}
    write_json(folder / "adapter_config.json", release.adapter_config | base)


def _write_from_model(
    folder: Path, checkpoint: Checkpoint, release: Release, weights: dict[str, Any], chat: Chat, loader: str
) -> None:
    """Write what needs the base model loaded: a reflection's script, GGUF files and merged weights."""
    settings, reflects = checkpoint.model, release.usage.summary.reflects
    model = load_weights(settings, dtype=resolve_dtype(settings.dtype))
    if reflects and release.gguf:
        write_gguf(model, chat.tokenizer, folder / "base.gguf", release.gguf)
    wrapper = attach(model, Path(str(checkpoint.adapter)))
    only_adds = wrapper.leaves_base_intact and not release.adapter_config.get("use_dora")
    if reflects:
        if not (only_adds if release.merged or release.gguf else wrapper.leaves_base_intact):
            raise UserError(
                f"This export of {release.name} could not give the base model's own answer; use a plain LoRA."
            )
        _write_script(folder, release, StopRules(chat, model), loader)
        if release.gguf:
            write_lora_gguf(model, folder / "adapter.gguf")
    if (release.merged or release.gguf) and (licence := card.base_file(settings, "LICENSE")):
        shutil.copyfile(licence, folder / "LICENSE")
    if not release.merged:
        return
    model = wrapper.merge_and_unload(safe_merge=True)
    if release.gguf and not reflects:  # first, since it may refuse the model
        write_gguf(model, chat.tokenizer, folder / "model.gguf", release.gguf)
    model.save_pretrained(folder)
    for name in _PROCESSORS:  # vLLM loads a multimodal model's, and would prefer a template in them to ours
        if path := card.base_file(settings, name):
            write_json(folder / name, {key: one for key, one in read_json(path).items() if key != "chat_template"})
    if release.usage.summary.answering and only_adds:
        # Plain answers come from the base, which is the merged weights less B x A: the same adapter with -B.
        negated = {key: -one if re.search(r"\.lora_(embedding_)?B\b", key) else one for key, one in weights.items()}
        (folder / UNMERGE_FOLDER).mkdir()
        _write_adapter(folder / UNMERGE_FOLDER, negated, release)


def _write_script(folder: Path, release: Release, stop_rules: StopRules, loader: str) -> None:
    """Write the script that decodes a reflection as `ask` does. All that varies goes into a file of data."""
    chat, layout, prompt = stop_rules.chat, reflection.Layout(stop_rules), release.usage.summary
    requests = {form: summary_request(Question(_QUESTION, format=form), prompt) for form in get_args(AnswerFormat)}
    messages = requests["short"].messages
    tokens = {"first": layout.first, "open": layout.open, "next": layout.next, "digits": layout.digits}
    spec = {
        "base": release.usage.base_model,
        "revision": release.revision,
        "loader": loader,
        "merged": release.merged,
        # What stands before a question and after it. Rendered here, so that no server's template plays a part.
        "prompts": {form: chat.render(one.messages).rsplit(_QUESTION, 1) for form, one in requests.items()},
        "lead": layout.replies.render(messages, "").removeprefix(chat.render(messages)),
        "finals": prompt.finals,
        "answer_tokens": (prompt.answering or release.usage.answer).max_new_tokens,
        "name_tokens": requests["short"].max_new_tokens,
        "alternatives": prompt.alternatives,
        "tokens": tokens | {"stops": sorted(stop_rules.stop_tokens)},
        "digit_shares": reflection.DIGIT_SHARES,
        "top_tokens": reflection.TOP_TOKENS,
        "least_shown": LEAST_SHOWN,
        "control_start": chat.control_start,
    }
    write_json(folder / "reflect.json", spec)
    shutil.copyfile(card.TEMPLATES / "reflect.py.txt", folder / "reflect.py")


def _prompt_messages(usage: AdapterMetadata, chat: Chat) -> list[Message]:
    """Return the messages that stand before a short question: the system message and the example turns."""
    messages = summary_messages(Question("?"), usage.summary)[:-1]
    return [one | {"content": chat.escape_special_tokens(one["content"])} for one in messages]


def standalone_template(usage: AdapterMetadata, chat: Chat) -> Any:
    """Return the tokenizer's template, or its templates by name, each opened by the summary prompt.

    The prelude uses only what both Jinja2 and llama.cpp know, and names that keep clear of the model's own.
    """
    opening = _prompt_messages(usage, chat)
    # A chat that opens with any instruction of this adapter comes from a client that knows the prompts.
    asked = [Question("?", format=form) for form in get_args(AnswerFormat)]
    firsts = [summary_messages(one, usage.summary)[0] for one in asked]
    firsts += [answer_messages(one, usage.answer)[0] for one in asked]
    values = {
        "INSTRUCTION": "".join(one["content"] for one in opening if one["role"] == "system"),
        "EXAMPLES": [one for one in opening if one["role"] != "system"],
        "KNOWN": sorted({chat.escape_special_tokens(one["content"]) for one in firsts if one["role"] == "system"}),
        "TAKES_SYSTEM": chat.takes_system,
    }
    pieces = (card.TEMPLATES / "prelude.jinja").read_text(encoding="utf-8").split("@")
    pieces[1::2] = [json.dumps(values[name], ensure_ascii=False) for name in pieces[1::2]]

    def opened(template: str) -> str:
        template = template.rpartition(_END_OF_PRELUDE)[2]  # an export that is exported again has one prompt
        defaults = [
            f"{{%- set {name} = {name} if {name} is defined else {json.dumps(value)} -%}}\n"
            for name, value in chat.template_options.items()
            if name in template
        ]
        return "".join([*pieces, *defaults, _END_OF_PRELUDE, template])

    own = chat.tokenizer.chat_template
    return {name: opened(one) for name, one in own.items()} if isinstance(own, dict) else opened(own)


def _upload(folder: Path, repo: str, public: bool) -> str:
    api = HfApi()
    try:
        url = api.create_repo(repo, private=not public, exist_ok=True)
        found = api.model_info(url.repo_id)
        if not found.private and not public:
            raise UserError(f"{repo} exists and is public; add --public to upload there, or name another repository.")
        files = {sibling.rfilename for sibling in found.siblings or ()}
        if EXPORT_FILE not in files and files - {".gitattributes", "README.md"}:  # which a new repository has
            raise UserError(f"{repo} holds files that are no export of reflectune; name another repository.")
        api.upload_folder(
            repo_id=url.repo_id,
            folder_path=folder,
            commit_message="Upload with reflectune",
            delete_patterns=_REPLACED + _PROCESSORS,
        )
    except (httpx.HTTPError, OSError, RuntimeError, ValueError) as error:
        denied = isinstance(error, HfHubHTTPError) and error.response.status_code in (401, 403)
        cure = "log in with `hf auth login` and a token that may write there, then " if denied else ""
        raise UserError(
            f"The upload to {repo} failed ({first_line(error)}). The export is in {folder}; "
            f"{cure}run the same command again."
        ) from error
    return str(url)
