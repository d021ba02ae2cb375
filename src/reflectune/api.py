"""The Python API's functions. They take and return plain values."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from reflectune.data.files.score_files import ScoreCase
from reflectune.errors import UserError
from reflectune.recipe import load_recipe
from reflectune.settings.confidence import EagleSettings
from reflectune.settings.judge import JudgeSettings
from reflectune.settings.models import ModelSettings
from reflectune.settings.recipe import validated


def score_summaries(
    cases: Iterable[Mapping[str, Any]], judge: str, *, neutral: bool = False, **settings: Any
) -> list[dict[str, float | None]]:
    """Return each case's SelfReflect scores by summary name: as written, or layout-neutral. Lower is better.

    A case has a `question`, two independent lists of answers, `conditioning` and `held_out`, and `summaries` by name.
    `settings` are the keys of a recipe's `judge` section, such as `dtype`.
    """
    checked = validated(JudgeSettings, {"model": judge, **settings})
    from pydantic import TypeAdapter, ValidationError

    try:
        typed = TypeAdapter(list[ScoreCase]).validate_python(list(cases))
    except ValidationError as error:
        fault = error.errors()[0]
        raise UserError(f"Case {'.'.join(map(str, fault['loc']))}: {fault['msg']}.") from None
    from reflectune.scoring.cases import score_cases

    return score_cases(typed, checked, neutral=neutral)


def eagle_confidence(
    pairs: Iterable[tuple[str, str]], model: str, *, dtype: str = "auto", **settings: Any
) -> list[float | None]:
    """Return a model's raw EAGLE confidence in each (question, answer): `None` where the prompt exceeds its window.

    `settings` are the keys of a recipe's `confidence.eagle` section, such as `layers`.
    """
    checked = validated(EagleSettings, settings)
    from reflectune.confidence import eagle
    from reflectune.inference.loading import load_model

    ratings = eagle.rate(load_model(validated(ModelSettings, {"model": model, "dtype": dtype})), list(pairs), checked)
    return [eagle.eagle_confidence(rating, checked) if rating else None for rating in ratings]


def calibration(confidence: Sequence[float | None], correct: Sequence[bool]) -> dict[str, Any]:
    """Return `ece`, `auroc` and `brier`, each with its 95% `_interval`, and `ece_floor`, `n` and `coverage`.

    A confidence of `None` is missing, and lowers the coverage. What is undefined is `None`.
    """
    from reflectune.stats.calibration import calibration as measure

    found = measure(confidence, correct)
    figures: dict[str, Any] = {}
    for name in ("ece", "auroc", "brier"):
        estimate = getattr(found, name)
        figures[name] = estimate.value
        figures[f"{name}_interval"] = None if estimate.low is None else [estimate.low, estimate.high]
    return {**figures, "ece_floor": found.ece_floor, "n": found.n, "coverage": found.coverage}


def run(config: str | Path | None = None, overrides: Mapping[str, Any] | None = None) -> Path:
    """Run every stage of a recipe, by default the quickstart, and return its run folder.

    `overrides` are dotted recipe keys, such as `{"dpo.beta": 0.05}`.
    """
    recipe = load_recipe(config, overrides)
    from reflectune.pipeline import run_stages

    run_stages(recipe)
    return Path(recipe.run_dir).expanduser()
