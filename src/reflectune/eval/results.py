"""Turn a sweep's measurements into results: choose on the development split, and report on the test split."""

import logging
import math
from collections.abc import Sequence
from dataclasses import asdict
from itertools import cycle, product
from statistics import fmean, stdev
from typing import Any

from scipy.special import stdtrit

from reflectune.data.question import Question
from reflectune.data.read import load_questions
from reflectune.eval.confidences import asked_otherwise
from reflectune.eval.figures import add_confidence_results, compared, outcome_differences, outcome_figures
from reflectune.eval.measure import RIVAL_CONTROLS, CheckpointSelection, Measurements, series_and_step
from reflectune.report import conclusion
from reflectune.stats.intervals import Estimate
from reflectune.store.checkpoints import Checkpoint, scrubbed
from reflectune.store.manifest import library_versions
from reflectune.store.records import ALL_SETS, MetricValue, Results, System
from reflectune.store.run import Run
from reflectune.summaries.strategies import load_strategy

log = logging.getLogger(__name__)

_MOST_TESTED = 0.5  # the largest `questions.test_share` that is advised


def build_results(run: Run, found: CheckpointSelection, measured: Measurements) -> Results:
    """Compute every figure. This also writes each question's calibrated confidences into its outcomes."""
    recipe, ranking = run.recipe, measured.ranking()
    best = next(iter(ranking.order), None)
    sets: dict[str, list[Question]] = {}
    for question in measured.questions:
        sets.setdefault(question.set, []).append(question)
    overall = next(iter(sets)) if len(sets) == 1 else ALL_SETS + "_sets" * (ALL_SETS in sets)
    results = Results(
        verdict="",
        warnings=[],
        skipped=found.skipped,
        best=best,
        runner_up=ranking.runner_up,
        chosen_because=ranking.because,
        subject=next((name for name, seeds in measured.seeds.items() if best in seeds), best),
        split=measured.split,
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
    sets = {overall: measured.questions, **sets}
    for (name, questions), split in product(sets.items(), ("dev", "test")):
        if members := [question for question in questions if question.split == split]:
            _add_outcomes(results, measured, name, members, recipe.seed)
    add_confidence_results(run, results, measured, sets)
    records = measured.records()
    results.warnings[:0] = [*conclusion.cautions(results, records), *found.warnings, *_outcome_cautions(run, measured)]
    for checkpoint in found.checkpoints:
        if asked_otherwise(run, checkpoint) and checkpoint.name in results.calibrators:
            del results.calibrators[checkpoint.name]
            results.warnings.append(
                f"The calibration of {checkpoint.name} is not saved, since `ask` uses another answer prompt."
            )
    concluded = conclusion.conclude(results, records)
    results.verdict = concluded.sentence
    if concluded.needed and not concluded.sweep_with:
        results.more_questions = _more_questions(run, results, concluded.needed)
    return results


def _more_questions(run: Run, results: Results, needed: int) -> dict[str, float]:
    """Return a change of the recipe that gives more test questions. It is tried, since a file may hold no more."""
    settings, tested = run.recipe.questions, len(run.questions.test)
    if not run.share_scored and (run.recipe.sweep.judge_limit or tested) < tested:
        return {"sweep.judge_limit": needed}
    factor = needed / results.count()
    ways: dict[str, float] = {"limit": 100 * math.ceil(settings.limit * factor / 100)} if settings.limit else {}
    if settings.dev_share < _MOST_TESTED:
        ways["test_share"] = min(_MOST_TESTED, round(max(settings.test_share, 0.05) * factor, 2))
    for key, value in ways.items():
        log.info("To see whether questions.%s %g would give more test questions:", key, value)
        pool = load_questions(settings.model_copy(update={key: value}))
        if len(pool.test) > tested and (pool.train or key == "limit"):
            return {f"questions.{key}": value}
    return {}


def over_seeds(estimates: Sequence[Estimate]) -> Estimate:
    """Return the seeds' mean. Its interval holds the doubt about the questions and, by Student's t, about the seeds."""
    values, n = [one.value for one in estimates if one.value is not None], min(one.n for one in estimates)
    ends = [(one.low, one.high) for one in estimates if one.low is not None and one.high is not None]
    if len(values) < len(estimates):
        return Estimate(None, None, None, n)
    mean = fmean(values)
    if len(ends) < len(estimates):
        return Estimate(mean, None, None, n)
    low, high = map(fmean, zip(*ends, strict=True))
    by_seed = float(stdtrit(len(values) - 1, 0.975)) * stdev(values) / math.sqrt(len(values)) if len(values) > 1 else 0
    return Estimate(mean, mean - math.hypot(mean - low, by_seed), mean + math.hypot(high - mean, by_seed), n)


def _outcome_cautions(run: Run, measured: Measurements) -> list[str]:
    base = measured.outcomes["base"]
    said = conclusion.graded_by_model((run.recipe.grader or run.recipe.judge).model, base)
    for checkpoint in measured.checkpoints:
        if checkpoint.answerer.name == checkpoint.name or checkpoint.answerer.adapter:  # else they are the base's
            said += conclusion.ungraded(checkpoint.name, measured.outcomes[checkpoint.name])
    for checkpoint in measured.candidates:
        outcomes = measured.outcomes[checkpoint.name]
        said += conclusion.one_summary_for_most(checkpoint.name, outcomes, measured.split)
        if run.teacher == "exact":  # whose targets all open with the greedy answer
            said += conclusion.other_first_answers(checkpoint.name, outcomes, measured.split)
        said += conclusion.longer_answers(checkpoint.name, outcomes, base)
    return said


def _add_outcomes(results: Results, measured: Measurements, name: str, members: list[Question], seed: int) -> None:
    where: dict[str, Any] = {"set": name, "split": members[0].split}
    estimates = {
        system: dict(outcome_figures({one: outcomes[one] for one in members}, results.kinds, seed))
        for system, outcomes in measured.outcomes.items()
    }
    for group, seeds in measured.seeds.items():
        own = _by_metric([estimates[one] for one in seeds])
        estimates[group] = {metric: over_seeds(each) for metric, each in own.items()}
        for metric, each in own.items():  # the standard deviation over seeds, whose `n` counts them
            values = [one.value for one in each if one.value is not None]
            spread = stdev(values) if len(values) > 1 else None
            estimates[group][f"{metric}_spread"] = Estimate(spread, None, None, len(values))
    for system, metrics in estimates.items():
        for metric, estimate in metrics.items():
            results.figures.append(MetricValue(**where, system=system, metric=metric, **asdict(estimate)))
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
        for metric, each in _by_metric(differences).items():
            estimate = over_seeds(each) if len(ours) > 1 else each[0]
            if estimate.n and (rival, metric) != ("repeated_greedy", "neutral"):  # that is the row of greedy again
                results.comparisons.append(compared(estimate, **where, system=system, against=rival, metric=metric))


def _by_metric(seeds: list[dict[str, Estimate]]) -> dict[str, list[Estimate]]:
    shared = [metric for metric in (seeds[0] if seeds else ()) if all(metric in one for one in seeds)]
    return {metric: [one[metric] for one in seeds] for metric in shared}


def _systems(run: Run, measured: Measurements) -> list[System]:
    """Return the checkpoints, the means of seeds, the teacher, the baselines and the controls, in that order."""
    systems = {one.name: _system_of(run, one) for one in measured.checkpoints}
    for name, seeds in measured.seeds.items():
        first = systems[seeds[0]]
        if first.kind == "control":
            systems[name] = System(name=name, kind="control", folder=first.folder, seeds=seeds)
        else:
            systems[name] = System(name=name, kind="seeds", trained_on=first.trained_on, prose=first.prose, seeds=seeds)
    others = [name for name in measured.outcomes if name not in systems and name != run.teacher]
    controls = [name for name in others if load_strategy(name, run.recipe.plugins).role == "control"]
    if run.teacher in measured.outcomes:
        systems[run.teacher] = System(name=run.teacher, kind="teacher")
    systems |= {name: System(name=name, kind="baseline") for name in others if name not in controls}
    return [*systems.values(), *(System(name=name, kind="control") for name in controls)]


def _system_of(run: Run, checkpoint: Checkpoint) -> System:
    system = System(name=checkpoint.name, kind="base", identity=run.identity(checkpoint))
    if checkpoint.folder is None:
        return system
    folder, root = checkpoint.folder.resolve(), run.folder.resolve()
    system.kind = "control" if checkpoint.is_control else "checkpoint"
    system.folder = str(folder.relative_to(root) if folder.is_relative_to(root) else folder)
    system.trained_on = None if (trained_on := checkpoint.trained_on()) is None else len(trained_on)
    if not checkpoint.is_control:
        system.series, system.step = series_and_step(checkpoint)
        system.prose, system.reflects = run.prompt_of(checkpoint).style == "prose", run.prompt_of(checkpoint).reflects
        system.answers_from_base = checkpoint.answerer != checkpoint
    return system


def _provenance(run: Run, measured: Measurements) -> dict[str, Any]:
    recipe = run.recipe
    counts: dict[str, dict[Any, int]] = {}
    for question in (*run.questions.train, *measured.questions):
        splits = counts.setdefault(question.set, {"train": 0, "dev": 0, "test": 0})
        splits[question.split] += 1
    judged = "selfreflect" in recipe.sweep.columns
    return {
        # Servers and keys are left out. The paths of questions and checkpoints stay, for the commands to run next.
        "recipe": scrubbed(recipe.model_dump(mode="json"))
        | recipe.model_dump(mode="json", include={"questions", "sweep"}),
        "policy": {"model": recipe.policy.model, **run.describe(recipe.policy)},
        "judge": {"model": recipe.judge.model, **run.scores().settings["judge"]} if judged else None,
        "questions": counts,
        "libraries": library_versions(),
    }
