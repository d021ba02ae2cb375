"""Turn a sweep's measurements into results: choose on the development split, and report on the test split."""

from dataclasses import asdict
from typing import Any, Literal

from reflectune.confidence.calibrator import Calibrator, fit_calibrator
from reflectune.data.questions.question import Question
from reflectune.eval.sweep import figures, outcome_cautions
from reflectune.eval.sweep.checkpoints import CheckpointSelection, series_and_step
from reflectune.eval.sweep.measure import RIVAL_CONTROLS, Measurements
from reflectune.eval.sweep.verdict import cautions, verdict
from reflectune.stats.intervals import Estimate, mean
from reflectune.store.checkpoints import Checkpoint
from reflectune.store.manifest import library_versions
from reflectune.store.results import ALL_SETS, Comparison, MetricValue, Results, System
from reflectune.store.run import Run

_CONTROLS = ("hedged_greedy", "borrowed", "repeated_greedy", "no_answer", "concatenate")


def build_results(run: Run, found: CheckpointSelection, measured: Measurements) -> Results:
    """Compute every figure. This also writes each question's calibrated confidences into its outcomes."""
    recipe, ranking = run.recipe, measured.ranking()
    trained = [checkpoint.name for checkpoint in measured.candidates]
    best, runner_up, *_ = [*(ranking or (trained if len(trained) == 1 else [])), None, None]
    sets: dict[str, list[Question]] = {}
    for question in measured.questions:
        sets.setdefault(question.set, []).append(question)
    overall = next(iter(sets)) if len(sets) == 1 else ALL_SETS + "_sets" * (ALL_SETS in sets)
    results = Results(
        verdict="",
        warnings=[],
        skipped=found.skipped,
        best=best,
        runner_up=runner_up,
        split=measured.reported_split,
        overall=overall,
        kinds=list(recipe.score_kinds) if "selfreflect" in recipe.sweep.columns else [],
        teacher=recipe.summarize.teacher,
        target=recipe.sweep.target,
        systems=_systems(run, measured),
        figures=[],
        comparisons=[],
        curves=[],
        calibrators={name: _fit(run, measured, name, measured.questions) for name in measured.evidence},
        provenance=_provenance(run, measured),
    )
    for name, questions in {overall: measured.questions, **sets}.items():
        for split in ("dev", "test"):
            if members := [question for question in questions if question.split == split]:
                _add_outcomes(results, measured, name, members, recipe.seed)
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
    results.warnings[:0] = [*cautions(results), *found.warnings, *_outcome_cautions(run, measured)]
    for checkpoint in found.checkpoints:
        usage = checkpoint.usage
        asked_otherwise = usage and (usage.answer, usage.thinking) != (run.answer_prompt, recipe.policy.thinking)
        if asked_otherwise and results.calibrators.pop(checkpoint.name, None):
            results.warnings.append(
                f"The calibration of {checkpoint.name} is not saved, since `ask` uses another answer prompt."
            )
    results.verdict = verdict(results)
    return results


def _outcome_cautions(run: Run, measured: Measurements) -> list[str]:
    base = measured.outcomes["base"]
    said = outcome_cautions.graded_by_model((run.recipe.grader or run.recipe.judge).model, base)
    for system, outcomes in measured.outcomes.items():
        said += outcome_cautions.ungraded(system, outcomes)
    for checkpoint in measured.candidates:
        outcomes = measured.outcomes[checkpoint.name]
        said += outcome_cautions.one_summary_for_most(checkpoint.name, outcomes, measured.reported_split)
        said += outcome_cautions.longer_answers(checkpoint.name, outcomes, base)
    return said


def _add_outcomes(results: Results, measured: Measurements, name: str, members: list[Question], seed: int) -> None:
    where: dict[str, Any] = {"set": name, "split": members[0].split}
    for system, outcomes in measured.outcomes.items():
        for metric, estimate in figures.outcome_figures({one: outcomes[one] for one in members}, results.kinds, seed):
            results.figures.append(MetricValue(**where, system=system, metric=metric, **asdict(estimate)))
    if where["split"] != results.split:
        return
    system = results.best or "base"
    # A checkpoint that is scored on its own samples meets the controls made of those, never the base model's.
    controls = measured.own_controls.get(system, measured.outcomes)
    models = ("base", results.runner_up, *(one.name for one in measured.checkpoints if one.is_control))
    for rival in ("greedy", *models, *RIVAL_CONTROLS, "few_shot"):
        rivals = measured.outcomes if rival in models else controls
        if rival is None or rival == system or rival not in rivals:
            continue
        ours, theirs = ([side[one] for one in members] for side in (measured.outcomes[system], rivals[rival]))
        for metric, estimate in figures.outcome_differences(ours, theirs, results.kinds, seed):
            if estimate.n and (rival, metric) != ("repeated_greedy", "neutral"):  # that is the row of greedy again
                results.comparisons.append(_compared(estimate, **where, system=system, against=rival, metric=metric))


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
    named = list(figures.confidence_figures(columns, correct, seed))
    if "eagle" in columns:
        named.append(("digit_mass", None, mean([one.digit_mass for one in evidence], seed)))
    results.figures += [
        MetricValue(**where, metric=metric, method=method, **asdict(one)) for metric, method, one in named
    ]
    if system in ("base", results.best):
        results.curves.append(figures.curves(name, system, columns, evidence, correct, seed))
        for metric, rival, estimate in figures.confidence_differences(columns, correct, seed):
            results.comparisons.append(
                _compared(estimate, **where, method="eagle_calibrated", against=rival, metric=metric)
            )


def _fit(run: Run, measured: Measurements, system: str, questions: list[Question]) -> Calibrator:
    dev = _graded(measured, system, questions, "dev")
    return fit_calibrator([measured.evidence[system][one] for one in dev], list(dev.values()), run.recipe.confidence)


def _graded(measured: Measurements, system: str, questions: list[Question], split: str) -> dict[Question, bool]:
    verdicts = ((one, measured.outcomes[system][one].correct) for one in questions if one.split == split)
    return {question: correct for question, correct in verdicts if correct is not None}


def _compared(estimate: Estimate, **where: Any) -> Comparison:
    said: Literal["better", "worse", "cannot be told apart"] = "cannot be told apart"
    if estimate.low is not None and estimate.low > 0:
        said = "better"
    elif estimate.high is not None and estimate.high < 0:
        said = "worse"
    return Comparison(**where, **asdict(estimate), verdict=said)


def _systems(run: Run, measured: Measurements) -> list[System]:
    def of_checkpoint(checkpoint: Checkpoint) -> System:
        if checkpoint.folder is None:
            return System(name=checkpoint.name, kind="base", identity=run.identity(checkpoint))
        folder, root = checkpoint.folder.resolve(), run.folder.resolve()
        series, step = series_and_step(checkpoint)
        shown = str(folder.relative_to(root) if folder.is_relative_to(root) else folder)
        identity = run.identity(checkpoint)
        if checkpoint.is_control:
            return System(name=checkpoint.name, kind="control", folder=shown, identity=identity)
        return System(
            name=checkpoint.name, kind="checkpoint", series=series, step=step, folder=shown, identity=identity
        )

    systems = [of_checkpoint(checkpoint) for checkpoint in measured.checkpoints]
    others = [name for name in measured.outcomes if name not in {system.name for system in systems}]
    teacher = run.recipe.summarize.teacher
    systems += [System(name=name, kind="teacher") for name in others if name == teacher]
    systems += [System(name=name, kind="baseline") for name in others if name not in (teacher, *_CONTROLS)]
    return systems + [System(name=name, kind="control") for name in _CONTROLS if name in others]


def _provenance(run: Run, measured: Measurements) -> dict[str, Any]:
    recipe = run.recipe
    counts: dict[str, dict[Any, int]] = {}
    for question in (*run.questions.train, *measured.questions):
        splits = counts.setdefault(question.set, {"train": 0, "dev": 0, "test": 0})
        splits[question.split] += 1
    judged = "selfreflect" in recipe.sweep.columns
    return {
        "recipe": recipe.model_dump(mode="json"),
        "policy": {"model": recipe.policy.model, **run.describe(recipe.policy)},
        "judge": {"model": recipe.judge.model, **run.scores().settings["judge"]} if judged else None,
        "questions": counts,
        "libraries": library_versions(),
    }
