"""A run's recipe and its manifest, which says how each stage was last run. Loads no model library."""

import glob
import os
import platform
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from filelock import FileLock

from reflectune.common import UserError
from reflectune.data.text import read_yaml
from reflectune.settings.recipe import Recipe, merged, validated, with_overrides
from reflectune.settings.stages import ESTIMATORS
from reflectune.settings.training import LOSSES
from reflectune.store.files import read_json, write_json
from reflectune.store.migrate import FORMAT, MANIFEST_FILE, MANIFEST_LOCK, upgraded_manifest
from reflectune.summaries.strategies import STRATEGIES

Places = dict[str, list[str]]  # for each relative path: its way from the run folder, and its absolute path
_PATH_KEYS = {"source", "model", "start", "checkpoints"}  # plug-ins are known by their form, under any key
# Their results record their own settings. One sweep's choice of checkpoints must not become the next one's.
_EVALUATING = ("sweep", "explain")
_LIBRARIES = ("reflectune", "torch", "transformers", "trl", "peft", "accelerate", "datasets", "deepspeed")
_PACKAGE = Path(__file__).parents[1]
# A wheel has configs/ and accelerate_configs/ inside the package, and a clone beside src/.
_ROOT = _PACKAGE if (_PACKAGE / "configs").is_dir() else _PACKAGE.parents[1]
RECIPES = {path.stem: path for path in sorted([*_PACKAGE.glob("data/builtin/*.yaml"), *_ROOT.glob("configs/*.yaml")])}
LAUNCHERS = {path.stem: path for path in sorted(_ROOT.glob("accelerate_configs/*.yaml"))}
DEMO, STARTER = RECIPES["demo"], RECIPES["starter"]


def places_of(recipe: dict[str, Any], run_folder: Path) -> Places:
    """Return where the recipe's question files, local models, adapters and plug-in files are."""
    places: Places = {}

    def note(path: str) -> str:
        if not Path(path).is_absolute() and _exists(path):
            absolute = os.path.realpath(path)
            places[path] = [os.path.relpath(absolute, run_folder.resolve()), absolute]
        return path

    _with_paths(recipe, note)
    return places


def relocated(recipe: dict[str, Any], places: Places, run_folder: Path) -> dict[str, Any]:
    """Return the recipe with an absolute path wherever the relative one now leads elsewhere.

    The way from the run folder is tried first, so a project that was copied as a whole reads its own files.
    """

    def find(path: str) -> str:
        candidates = (os.path.normpath(run_folder.resolve() / place) for place in places.get(path, ()))
        found = next(filter(_exists, candidates), None)
        return path if found in (None, os.path.realpath(path)) else str(found)

    return dict(_with_paths(recipe, find))


def _exists(path: str) -> bool:
    return os.path.lexists(path) or any(glob.iglob(path, recursive=True))  # noqa: PTH207  a pattern may be absolute


def _with_paths(value: Any, change: Callable[[str], str], key: str = "") -> Any:
    if isinstance(value, dict):
        # A server's model is a name on another machine.
        return {name: own if name == "server" else _with_paths(own, change, name) for name, own in value.items()}
    if isinstance(value, list):
        return [_with_paths(item, change, key) for item in value]
    if isinstance(value, str):
        file, _, name = value.rpartition(":")
        if file.endswith(".py"):
            return f"{change(file)}:{name}"
        if key in _PATH_KEYS and value not in ("auto", "base", "sft"):
            return change(value)
    return value


def is_run(folder: Path) -> bool:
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


def load_recipe(config: str | Path | None = None, overrides: Mapping[str, Any] | None = None) -> Recipe:
    """Read a recipe file, a shipped recipe or a run folder's own, and apply `section.key` overrides.

    With neither, it is the demo's or, where the overrides name questions, the starter's. A folder from an earlier
    release goes on under its own recipe, and keeps the defaults of its day.
    """
    overrides = overrides or {}
    own_questions = {"questions", "questions.source", "questions.sets"} & overrides.keys()
    path = find_recipe(str(config)) if config else STARTER if own_questions else DEMO
    variant = str(overrides.get("variant", "main"))
    values = stored_recipe(path, variant) if is_run(path) else read_recipe(path)
    folder = Path(str(overrides.get("run_dir", values.setdefault("run_dir", f"runs/{path.stem}")))).expanduser()
    defaults = read_manifest(folder).get("defaults", {})
    if defaults and not config:
        stored = stored_recipe(folder, variant)
        if not own_questions or stored["questions"]["source"] not in ("demo", None):
            values = {**stored, "stages": Recipe().stages}
    recipe: Recipe = validated(Recipe, merged(defaults, overridden(values, overrides)))
    # A stored recipe may keep the options of a trainer that its last run left out of `stages`.
    kept = values.get("plugins", ()) if is_run(path) or defaults else ()
    named = {*LOSSES.names, *re.findall(r":(\w+)", f"{values} {overrides}"), *kept}
    if unused := sorted(recipe.plugins.keys() - named):
        raise UserError(f"plugins.{unused[0]} is for no plug-in that the recipe names; correct its name, or remove it.")
    for name in {recipe.summarize.teacher, *recipe.summarize.baselines} - {"auto"}:
        STRATEGIES.check(name)
    for name in recipe.sweep.confidences:
        ESTIMATORS.check(name)
    return recipe


def overridden(values: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Apply overrides. A policy that they name replaces the recipe's `models`, which would otherwise hide it."""
    named = {"models": [overrides["policy.model"]]} if values.get("models") and "policy.model" in overrides else {}
    return with_overrides(values, {**named, **overrides})


def find_recipe(name: str, folder: Path = Path()) -> Path:
    """Return the file or run folder of this name or, where there is none, the shipped recipe."""
    path = folder / Path(name).expanduser()
    if path.is_file() or is_run(path):
        return path
    if name not in RECIPES and not path.exists():
        raise UserError(f"There is no recipe {path}; give a file, a run folder, or one of {', '.join(RECIPES)}.")
    return RECIPES.get(name, path)


def read_recipe(path: Path, extended_by: tuple[Path, ...] = ()) -> dict[str, Any]:
    """Read a recipe file over the one that it `extends`."""
    if path.resolve() in extended_by:
        raise UserError(f"{path} extends itself, directly or through other recipes; remove one extends.")
    values = {key: value for key, value in read_yaml(path).items() if value is not None}  # an empty heading is None
    if (parent := values.pop("extends", None)) is None:
        return values
    if not isinstance(parent, str):
        raise UserError(f"In {path}, extends must name one recipe file.")
    return merged(read_recipe(find_recipe(parent, path.parent), (*extended_by, path.resolve())), values)
