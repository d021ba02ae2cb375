"""Turn a sweep's measurements into results: choose on the development split, and report on the test split."""

from dataclasses import asdict
from typing import Any

from reflectune.data.questions.question import Question
from reflectune.eval.sweep import figures, outcome_cautions
from reflectune.eval.sweep.checkpoints import CheckpointSelection, series_and_step
from reflectune.eval.sweep.confidence_results import add_confidence_results, drop_unusable_calibrators
from reflectune.eval.sweep.measure import RIVAL_CONTROLS, Measurements
from reflectune.eval.sweep.verdict import cautions, verdict
from reflectune.store.checkpoints import Checkpoint
from reflectune.store.manifest import library_versions
from reflectune.store.results import ALL_SETS, MetricValue, Results, System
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
        calibrators={},
        provenance=_provenance(run, measured),
    )
    for name, questions in {overall: measured.questions, **sets}.items():
        for split in ("dev", "test"):
            if members := [question for question in questions if question.split == split]:
                _add_outcomes(results, measured, name, members, recipe.seed)
    add_confidence_results(run, results, measured, {overall: measured.questions, **sets})
    results.warnings[:0] = [*cautions(results), *found.warnings, *_outcome_cautions(run, measured)]
    drop_unusable_calibrators(run, results, found)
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
                results.comparisons.append(
                    figures.compared(estimate, **where, system=system, against=rival, metric=metric)
                )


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
