"""The manifest: a run folder's format version, and how each stage was last run."""

import platform
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from filelock import FileLock

from reflectune.errors import UserError
from reflectune.store.atomic import read_json, write_json
from reflectune.store.locations import places_of, relocated
from reflectune.store.migrate import FORMAT, MANIFEST_FILE, MANIFEST_LOCK, upgraded_manifest

# Their results record their own settings. One sweep's choice of checkpoints must not become the next one's.
_EVALUATING = ("sweep", "explain")
_LIBRARIES = ("reflectune", "torch", "transformers", "trl", "peft", "accelerate", "datasets", "deepspeed")


def is_run(folder: Path) -> bool:
    """Tell whether a path is a run folder."""
    return (folder / MANIFEST_FILE).is_file()


def read_manifest(folder: Path) -> dict[str, Any]:
    """Return the manifest, which is empty for a folder that no stage has written."""
    if not is_run(folder):
        return {"format": FORMAT, "variants": {}}
    manifest = read_json(folder / MANIFEST_FILE)
    if not isinstance(manifest, dict) or "variants" not in manifest:
        raise UserError(f"{folder} holds another program's {MANIFEST_FILE}; choose another run_dir.")
    return upgraded_manifest(folder, manifest)


def stored_recipe(folder: Path, variant: str) -> dict[str, Any]:
    """Return the recipe that last made a variant's data or adapters. A new variant starts from the first one's."""
    variants = read_manifest(folder)["variants"]
    if not variants:
        raise UserError(f"No stage has finished in {folder}; pass its recipe file as --config.")
    stored = variants.get(variant, next(iter(variants.values())))
    return {**relocated(stored["recipe"], stored.get("places", {}), folder), "run_dir": str(folder)}


def record_stage(
    folder: Path, variant: str, recipe: dict[str, Any], stage: str, entry: dict[str, Any], dtype: str
) -> None:
    """Note a finished stage. `dtype` is what `auto` has meant. Variants may do this at the same time."""
    folder.mkdir(parents=True, exist_ok=True)
    read_manifest(folder)  # an upgrade takes the lock itself
    with FileLock(folder / MANIFEST_LOCK):
        manifest = read_manifest(folder)
        manifest.setdefault("dtype", dtype)
        stored = manifest["variants"].setdefault(variant, {"recipe": recipe, "stages": {}})
        stored["stages"][stage] = entry
        if stage not in _EVALUATING:
            stored["recipe"] = recipe
        if stored["recipe"] is recipe:
            stored["places"] = places_of(recipe, folder)
        write_json(folder / MANIFEST_FILE, manifest)


def library_versions() -> dict[str, str]:
    """Return the versions that a result depends on."""
    versions = {"python": platform.python_version()}
    for name in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions
