"""Fit a sweep's confidences on the development split, and report them on the test split."""

from dataclasses import asdict
from typing import Any

from reflectune.confidence.calibrator import Calibrator, fit_calibrator
from reflectune.data.questions.question import Question
from reflectune.eval.sweep import confidence_figures
from reflectune.eval.sweep.checkpoints import CheckpointSelection
from reflectune.eval.sweep.figures import compared
from reflectune.eval.sweep.measure import Measurements
from reflectune.stats.intervals import mean
from reflectune.store.results import MetricValue, Results
from reflectune.store.run import Run


def add_confidence_results(run: Run, results: Results, measured: Measurements, sets: dict[str, list[Question]]) -> None:
    """Add the calibrators, and each set's metrics. This also writes calibrated confidences into the outcomes."""
    recipe, overall = run.recipe, results.overall
    results.calibrators = {name: _fit(run, measured, name, measured.questions) for name in measured.evidence}
    for name, questions in sets.items():
        for system in measured.evidence:
            # Across sets one map serves all, or knowing the set would pass for knowing the answer.
            own = results.calibrators[system] if name == overall else _fit(run, measured, system, questions)
            calibrator = own if own.platt else results.calibrators[system]
            if calibrator.platt and not own.platt:
                results.warnings.append(
                    f"{name} has too few development questions that {system} gets right and wrong for a fit of its "
                    "own. Its calibrated rows and its base_rate come from all sets, so beating base_rate shows little."
                )
            _add_confidences(results, measured, name, system, questions, calibrator, recipe.seed)


def drop_unusable_calibrators(run: Run, results: Results, found: CheckpointSelection) -> None:
    """Keep only the calibrators that were fitted under the prompt that `ask` uses."""
    recipe = run.recipe
    for checkpoint in found.checkpoints:
        usage = checkpoint.usage
        asked_otherwise = usage and (usage.answer, usage.thinking) != (run.answer_prompt, recipe.policy.thinking)
        if asked_otherwise and results.calibrators.pop(checkpoint.name, None):
            results.warnings.append(
                f"The calibration of {checkpoint.name} is not saved, since `ask` uses another answer prompt."
            )


def _add_confidences(
    results: Results,
    measured: Measurements,
    name: str,
    system: str,
    questions: list[Question],
    calibrator: Calibrator,
    seed: int,
) -> None:
    """Only test questions are reported: on the development split the maps and CSL's heads have seen the answers."""
    tested = _graded(measured, system, questions, "test")
    if not tested:
        return
    evidence, correct = [measured.evidence[system][one] for one in tested], list(tested.values())
    rows = [calibrator.confidences(one) for one in evidence]
    for question, row in zip(tested, rows, strict=True):
        measured.outcomes[system][question].confidence = row  # the question's own set comes last, and stays
    columns = {method: [row[method] for row in rows] for method in rows[0]}
    where: dict[str, Any] = {"set": name, "split": "test", "system": system}
    named = list(confidence_figures.confidence_figures(columns, correct, seed))
    if "eagle" in columns:
        named.append(("digit_mass", None, mean([one.digit_mass for one in evidence], seed)))
    results.figures += [
        MetricValue(**where, metric=metric, method=method, **asdict(one)) for metric, method, one in named
    ]
    if system in ("base", results.best):
        results.curves.append(confidence_figures.curves(name, system, columns, evidence, correct, seed))
        for metric, rival, estimate in confidence_figures.confidence_differences(columns, correct, seed):
            results.comparisons.append(
                compared(estimate, **where, method="eagle_calibrated", against=rival, metric=metric)
            )


def _fit(run: Run, measured: Measurements, system: str, questions: list[Question]) -> Calibrator:
    dev = _graded(measured, system, questions, "dev")
    return fit_calibrator([measured.evidence[system][one] for one in dev], list(dev.values()), run.recipe.confidence)


def _graded(measured: Measurements, system: str, questions: list[Question], split: str) -> dict[Question, bool]:
    verdicts = ((one, measured.outcomes[system][one].correct) for one in questions if one.split == split)
    return {question: correct for question, correct in verdicts if correct is not None}
