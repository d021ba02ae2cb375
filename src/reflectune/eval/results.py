"""Turn a sweep's measurements into results: choose on the development split, and report on the test split."""

import math
from collections.abc import Sequence
from dataclasses import asdict
from itertools import cycle
from statistics import fmean, stdev
from typing import Any

from scipy.special import stdtrit

from reflectune.data.question import Question
from reflectune.eval.figures import (
    add_confidence_results,
    compared,
    drop_unusable_calibrators,
    outcome_differences,
    outcome_figures,
)
from reflectune.eval.measure import RIVAL_CONTROLS, CheckpointSelection, Measurements, series_and_step
from reflectune.report.conclusion import (
    cautions,
    graded_by_model,
    longer_answers,
    one_summary_for_most,
    other_first_answers,
    ungraded,
    verdict,
)
from reflectune.stats.intervals import Estimate
from reflectune.store.checkpoints import Checkpoint
from reflectune.store.manifest import library_versions
from reflectune.store.records import ALL_SETS, MetricValue, Results, System
from reflectune.store.run import Run
from reflectune.summaries.strategies import load_strategy


def over_seeds(estimates: Sequence[Estimate]) -> Estimate:
    """Return the seeds' mean. Its interval holds the doubt about the questions and, by Student's t, about the seeds."""
    values, n = [one.value for one in estimates if one.value is not None], min(one.n for one in estimates)
    if len(values) < len(estimates):
        return Estimate(None, None, None, n)
    lows, highs = (
        [one.low for one in estimates if one.low is not None],
        [one.high for one in estimates if one.high is not None],
    )
    mean = fmean(values)
    if len(lows) < len(estimates):
        return Estimate(mean, None, None, n)
    by_seed = float(stdtrit(len(values) - 1, 0.975)) * stdev(values) / math.sqrt(len(values)) if len(values) > 1 else 0
    return Estimate(
        mean, mean - math.hypot(mean - fmean(lows), by_seed), mean + math.hypot(fmean(highs) - mean, by_seed), n
    )


def spread(estimates: Sequence[Estimate]) -> Estimate:
    """Return the standard deviation over seeds. Its `n` counts them."""
    values = [one.value for one in estimates if one.value is not None]
    return Estimate(stdev(values) if len(values) > 1 else None, None, None, len(values))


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
        runner_up=None if recipe.sweep.chosen else runner_up,
        subject=next((name for name, seeds in measured.seeds.items() if best in seeds), best),
        split=measured.reported_split,
        overall=overall,
        kinds=list(recipe.score_kinds) if "selfreflect" in recipe.sweep.columns else [],
        teacher=run.teacher,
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
    records = measured.records()
    results.warnings[:0] = [*cautions(results, records), *found.warnings, *_outcome_cautions(run, measured)]
    drop_unusable_calibrators(run, results, found)
    results.verdict = verdict(results, records)
    return results


def _outcome_cautions(run: Run, measured: Measurements) -> list[str]:
    base = measured.outcomes["base"]
    said = graded_by_model((run.recipe.grader or run.recipe.judge).model, base)
    for system, outcomes in measured.outcomes.items():
        said += ungraded(system, outcomes)
    for checkpoint in measured.candidates:
        outcomes = measured.outcomes[checkpoint.name]
        said += one_summary_for_most(checkpoint.name, outcomes, measured.reported_split)
        if run.teacher == "exact":  # whose targets all open with the greedy answer
            said += other_first_answers(checkpoint.name, outcomes, measured.reported_split)
        said += longer_answers(checkpoint.name, outcomes, base)
    return said


def _add_outcomes(results: Results, measured: Measurements, name: str, members: list[Question], seed: int) -> None:
    where: dict[str, Any] = {"set": name, "split": members[0].split}
    estimates = {
        system: dict(outcome_figures({one: outcomes[one] for one in members}, results.kinds, seed))
        for system, outcomes in measured.outcomes.items()
    }
    for group, seeds in measured.seeds.items():
        own = {
            metric: [estimates[one][metric] for one in seeds] for metric in _shared([estimates[one] for one in seeds])
        }
        estimates[group] = {metric: over_seeds(each) for metric, each in own.items()}
        estimates[group] |= {f"{metric}_spread": spread(each) for metric, each in own.items()}
    for system, metrics in estimates.items():
        results.figures += [
            MetricValue(**where, system=system, metric=key, **asdict(one)) for key, one in metrics.items()
        ]
    if where["split"] == results.split:
        subject = results.subject or "base"
        for system in dict.fromkeys([subject, results.best or "base", *measured.seeds.get(subject, ())]):
            _add_comparisons(results, measured, system, members, where, seed)


def _add_comparisons(
    results: Results, measured: Measurements, system: str, members: list[Question], where: dict[str, Any], seed: int
) -> None:
    """Compare a system with the baselines, the controls and the other trainings. Seeds meet seed by seed."""
    ours = measured.seeds.get(system, [system])
    grouped = {name for seeds in measured.seeds.values() for name in seeds}
    finals = [one.name for one in measured.checkpoints if one.is_control or series_and_step(one)[0] == one.name]
    others = [name for name in (results.runner_up, *finals) if name and name not in grouped]
    models = dict.fromkeys(["base", *others, *(name for name, seeds in measured.seeds.items() if ours[0] not in seeds)])
    for rival in dict.fromkeys(["greedy", *models, *RIVAL_CONTROLS, "few_shot", "probe"]):
        differences = []
        for own, other in zip(ours, cycle(measured.seeds.get(rival, [rival]))):
            # A checkpoint that is scored on its own samples meets the controls made of those, never the base model's.
            rivals = measured.outcomes if rival in models else measured.own_controls.get(own, measured.outcomes)
            if other != own and other in rivals:
                sides = ([side[one] for one in members] for side in (measured.outcomes[own], rivals[other]))
                differences.append(dict(outcome_differences(next(sides), next(sides), results.kinds, seed)))
        for metric in _shared(differences):
            estimate = over_seeds([one[metric] for one in differences]) if len(ours) > 1 else differences[0][metric]
            if estimate.n and (rival, metric) != ("repeated_greedy", "neutral"):  # that is the row of greedy again
                results.comparisons.append(compared(estimate, **where, system=system, against=rival, metric=metric))


def _shared(estimates: list[dict[str, Estimate]]) -> list[str]:
    return [metric for metric in (estimates[0] if estimates else ()) if all(metric in one for one in estimates)]


def _systems(run: Run, measured: Measurements) -> list[System]:
    def of_checkpoint(checkpoint: Checkpoint) -> System:
        if checkpoint.folder is None:
            return System(name=checkpoint.name, kind="base", identity=run.identity(checkpoint))
        folder, root = checkpoint.folder.resolve(), run.folder.resolve()
        series, step = series_and_step(checkpoint)
        shown = str(folder.relative_to(root) if folder.is_relative_to(root) else folder)
        identity = run.identity(checkpoint)
        count = None if (trained_on := checkpoint.trained_on()) is None else len(trained_on)
        if checkpoint.is_control:
            return System(name=checkpoint.name, kind="control", folder=shown, identity=identity, trained_on=count)
        return System(
            name=checkpoint.name,
            kind="checkpoint",
            series=series,
            step=step,
            folder=shown,
            identity=identity,
            trained_on=count,
            prose=run.prompt_of(checkpoint).style == "prose",
            answers_from_base=checkpoint.answerer != checkpoint,
        )

    systems = [of_checkpoint(checkpoint) for checkpoint in measured.checkpoints]
    by_name = {system.name: system for system in systems}
    for name, seeds in measured.seeds.items():
        first = by_name[seeds[0]]
        if first.kind == "control":
            systems.append(System(name=name, kind="control", folder=first.folder, seeds=seeds))
        else:
            systems.append(System(name=name, kind="seeds", trained_on=first.trained_on, prose=first.prose, seeds=seeds))

    def of_strategy(name: str) -> System:
        if name == run.teacher:
            return System(name=name, kind="teacher")
        return System(
            name=name, kind="control" if load_strategy(name, run.recipe.plugins).role == "control" else "baseline"
        )

    strategies = [of_strategy(name) for name in measured.outcomes if name not in by_name]
    return systems + sorted(strategies, key=lambda system: ("teacher", "baseline", "control").index(system.kind))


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
