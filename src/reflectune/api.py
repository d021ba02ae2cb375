"""The Python API's functions. They take and return plain values, and import torch only once those are checked."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from reflectune.common import UserError
from reflectune.data.logs import ScoreCase
from reflectune.settings.models import JudgeSettings
from reflectune.settings.recipe import validated
from reflectune.settings.stages import EagleSettings
from reflectune.store.manifest import load_recipe


def score_summaries(
    cases: Iterable[Mapping[str, Any]], judge: str, *, neutral: bool = False, **settings: Any
) -> list[dict[str, float | None]]:
    """Return each case's SelfReflect scores by summary name: as written, or layout-neutral. Lower is better.

    A case has a `question`, two independent lists of answers, `conditioning` and `held_out`, and `summaries` by name.
    `settings` are the keys of a recipe's `judge` section, such as `dtype`.
    """
    checked = validated(JudgeSettings, {"model": judge, **settings})
    try:
        typed = TypeAdapter(list[ScoreCase]).validate_python(list(cases))
    except ValidationError as error:
        fault = error.errors()[0]
        raise UserError(f"Case {'.'.join(map(str, fault['loc']))}: {fault['msg']}.") from None
    from reflectune.scoring.judging import score_cases

    return score_cases(typed, checked, neutral=neutral)


def eagle_confidence(
    pairs: Iterable[Sequence[str] | Mapping[str, Any]], model: str, *, dtype: str = "auto", **settings: Any
) -> list[float | None]:
    """Return a model's raw EAGLE confidence in each answer: `None` if it is empty, or past the context length.

    Each is `(question, answer)`, a mapping with those two keys, or a row that `load_rater(...).rate` takes.
    `settings` are the keys of a recipe's `confidence.eagle` section, such as `layers`.
    """
    validated(EagleSettings, settings)
    rows = [_as_row(number, pair) for number, pair in enumerate(pairs, 1)]
    from reflectune.serving.rating import load_rater

    return [row["eagle"] for row in load_rater(model, ["eagle"], dtype=dtype, eagle=settings).rate(rows)]


def _as_row(number: int, pair: object) -> dict[str, Any]:
    if isinstance(pair, Mapping):
        return {"response": pair["answer"], **pair} if "answer" in pair and "messages" not in pair else dict(pair)
    parts = list(pair) if isinstance(pair, Iterable) and not isinstance(pair, str) else []
    if len(parts) != 2:
        raise UserError(f"Row {number} is {pair!r:.80}; give (question, answer), or a mapping with those two keys.")
    return {"question": parts[0], "response": parts[1]}


def calibration(confidence: Sequence[float | None], correct: Sequence[bool]) -> dict[str, Any]:
    """Return `ece`, `auroc`, `brier` and `prr`, each with its 95% `_interval`, and `ece_floor`, `n` and `coverage`.

    A confidence of `None` is missing, and lowers the coverage. What is undefined is `None`.
    """
    from reflectune.stats.calibration import calibration as measure

    found = measure(confidence, correct)
    figures: dict[str, Any] = {}
    for name in ("ece", "auroc", "brier", "prr"):
        estimate = getattr(found, name)
        figures[name] = estimate.value
        figures[f"{name}_interval"] = None if estimate.low is None else [estimate.low, estimate.high]
    return {**figures, "ece_floor": found.ece_floor, "n": found.n, "coverage": found.coverage}


def abstention_threshold(
    confidence: Sequence[float | None], correct: Sequence[bool], risk: float = 0.1, delta: float = 0.05
) -> float | None:
    """Return the lowest confidence to accept, or `None` where these labels can vouch for none.

    With probability 1 - `delta`, at most `risk` of the future answers with that confidence or more are wrong. The rows
    must be drawn like the future ones, and must not be those on which the confidence itself was fitted or chosen.
    """
    from reflectune.stats.calibration import lowest_safe_threshold

    return lowest_safe_threshold(confidence, correct, risk, delta)


def run(config: str | Path | None = None, overrides: Mapping[str, Any] | None = None) -> Path:
    """Run every stage of a recipe, by default the quickstart, and return its run folder.

    `overrides` are dotted recipe keys, such as `{"dpo.beta": 0.05}`.
    """
    recipe = load_recipe(config, overrides)
    from reflectune.pipeline import run_stages

    run_stages(recipe)
    return Path(recipe.run_dir).expanduser()
