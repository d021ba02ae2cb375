"""The recipe: one YAML file and its command-line overrides, checked without loading any model library."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from reflectune.data.files.yaml_file import read_yaml
from reflectune.errors import UserError
from reflectune.settings.confidence import ESTIMATORS
from reflectune.settings.recipe import Recipe, validated, with_overrides
from reflectune.store.manifest import is_run, read_manifest, stored_recipe
from reflectune.summaries.strategies import STRATEGIES

QUICKSTART = Path(__file__).parent / "data" / "builtin" / "quickstart.yaml"
# A run folder of format 1 keeps the defaults that it was made under.
_FORMAT_1_DEFAULTS = {
    "summarize": {"teacher": "tally"},
    "sweep": {"columns": ["selfreflect", "accuracy", "confidence"]},
}


def load_recipe(config: str | Path | None = None, overrides: Mapping[str, Any] | None = None) -> Recipe:
    """Read a recipe file, a run folder's own recipe or the quickstart, and apply `section.key` overrides."""
    overrides = overrides or {}
    path = Path(config).expanduser() if config else QUICKSTART
    if not config and _format_of(overrides.get("run_dir", "runs/quickstart")) == 1:
        path = QUICKSTART.with_name("quickstart-format-1.yaml")
    values = stored_recipe(path, str(overrides.get("variant", "main"))) if is_run(path) else _read_file(path)
    values.setdefault("run_dir", f"runs/{path.stem}")
    values = with_overrides(values, overrides)
    if _format_of(values["run_dir"]) == 1:
        values = _merged(_FORMAT_1_DEFAULTS, values)
    recipe: Recipe = validated(Recipe, values)
    for name in {recipe.summarize.teacher, *recipe.summarize.baselines} - {"auto"}:
        STRATEGIES.check(name)
    for name in recipe.sweep.confidences:
        ESTIMATORS.check(name)
    return recipe


def _format_of(run_dir: object) -> int:
    return int(read_manifest(Path(str(run_dir)).expanduser())["format"])


def _read_file(path: Path, extended_by: tuple[Path, ...] = ()) -> dict[str, Any]:
    """Read a recipe file over the one that it `extends`."""
    if path.resolve() in extended_by:
        raise UserError(f"{path} extends itself, directly or through other recipes; remove one extends.")
    values = {key: value for key, value in read_yaml(path).items() if value is not None}  # an empty heading is None
    if (parent := values.pop("extends", None)) is None:
        return values
    if not isinstance(parent, str):
        raise UserError(f"In {path}, extends must name one recipe file.")
    return _merged(_read_file(path.parent / Path(parent).expanduser(), (*extended_by, path.resolve())), values)


def _merged(under: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    sections = (key for key in over if isinstance(over[key], dict) and isinstance(under.get(key), dict))
    return {**under, **over} | {key: _merged(under[key], over[key]) for key in sections}
