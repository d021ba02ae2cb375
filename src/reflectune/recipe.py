"""The recipe: one YAML file and its command-line overrides, checked without loading any model library."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from reflectune.data.files.yaml_file import read_yaml
from reflectune.errors import UserError
from reflectune.settings.confidence import ESTIMATORS
from reflectune.settings.recipe import Recipe, merged, validated, with_overrides
from reflectune.store.manifest import is_run, read_manifest, stored_recipe
from reflectune.summaries.strategies import STRATEGIES

DEMO = Path(__file__).parent / "data" / "builtin" / "demo.yaml"
STARTER = DEMO.with_name("starter.yaml")


def load_recipe(config: str | Path | None = None, overrides: Mapping[str, Any] | None = None) -> Recipe:
    """Read a recipe file or a run folder's own recipe, and apply `section.key` overrides.

    With neither, it is the demo's or, where the overrides name questions, the starter's. A folder from an earlier
    release goes on under its own recipe, and keeps the defaults of its day.
    """
    overrides = overrides or {}
    own_questions = {"questions", "questions.source", "questions.sets"} & overrides.keys()
    path = Path(config).expanduser() if config else STARTER if own_questions else DEMO
    variant = str(overrides.get("variant", "main"))
    values = stored_recipe(path, variant) if is_run(path) else _read_file(path)
    folder = Path(str(overrides.get("run_dir", values.setdefault("run_dir", f"runs/{path.stem}")))).expanduser()
    defaults = read_manifest(folder).get("defaults", {})
    if defaults and not config:
        values = stored_recipe(folder, variant) | {"stages": Recipe().stages}
    values = merged(defaults, with_overrides(values, overrides))
    recipe: Recipe = validated(Recipe, values)
    for name in {recipe.summarize.teacher, *recipe.summarize.baselines} - {"auto"}:
        STRATEGIES.check(name)
    for name in recipe.sweep.confidences:
        ESTIMATORS.check(name)
    return recipe


def _read_file(path: Path, extended_by: tuple[Path, ...] = ()) -> dict[str, Any]:
    """Read a recipe file over the one that it `extends`."""
    if path.resolve() in extended_by:
        raise UserError(f"{path} extends itself, directly or through other recipes; remove one extends.")
    values = {key: value for key, value in read_yaml(path).items() if value is not None}  # an empty heading is None
    if (parent := values.pop("extends", None)) is None:
        return values
    if not isinstance(parent, str):
        raise UserError(f"In {path}, extends must name one recipe file.")
    return merged(_read_file(path.parent / Path(parent).expanduser(), (*extended_by, path.resolve())), values)
