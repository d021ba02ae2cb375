"""Export a checkpoint with all that `ask` needs and a model card, and upload it if a repository is named."""

import logging
import re
import shutil
import tempfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from reflectune.errors import UserError
from reflectune.inference.identity import files_digest
from reflectune.publish.files import EXPORT_FILE, files_in, write_export
from reflectune.publish.llama_cpp import GgufType
from reflectune.publish.release import Release, base_licence, evaluation_of, training_of
from reflectune.recipe import load_recipe
from reflectune.store.atomic import read_json
from reflectune.store.checkpoints import UNMERGE_FOLDER, Checkpoint, holds_adapter, locate, read_usage
from reflectune.store.manifest import is_run, read_manifest
from reflectune.store.portable import is_commit, is_hub_id, public_name
from reflectune.store.processes import is_main
from reflectune.store.results import Results, last_sweep, read_results
from reflectune.store.run import Run

log = logging.getLogger(__name__)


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
    from reflectune.publish.upload import upload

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
