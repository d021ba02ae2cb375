"""Turn a sweep's measurements into results: choose on the development split, and report on the test split."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import cycle, product
from statistics import stdev
from typing import Any

from reflectune.data.question import Question
from reflectune.data.read import load_questions
from reflectune.eval.confidences import add_confidence_results, asked_otherwise
from reflectune.eval.measure import RIVAL_CONTROLS, CheckpointSelection, Measurements, series_and_step
from reflectune.report import conclusion
from reflectune.settings.stages import ScoreKind
from reflectune.stats.intervals import (
    Estimate,
    gap_closed,
    mean,
    mean_difference,
    over_seeds,
    paired_difference,
    proportion,
    proportion_difference,
    spearman_within,
)
from reflectune.store.checkpoints import Checkpoint, scrubbed
from reflectune.store.manifest import library_versions
from reflectune.store.records import ALL_SETS, Outcome, Results, System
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
    add_confidence_results(run, results, measured.outcomes, measured.evidence, sets)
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
        system: dict(_outcome_figures({one: outcomes[one] for one in members}, results.kinds, seed))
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
            results.add(estimate, **where, system=system, metric=metric)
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
                differences.append(dict(_outcome_differences(next(sides), next(sides), results.kinds, seed)))
        for metric, each in _by_metric(differences).items():
            estimate = over_seeds(each) if len(ours) > 1 else each[0]
            if estimate.n and (rival, metric) != ("repeated_greedy", "neutral"):  # that is the row of greedy again
                results.add(estimate, **where, system=system, against=rival, metric=metric)


def _outcome_figures(
    outcomes: Mapping[Question, Outcome], kinds: Sequence[ScoreKind], seed: int
) -> Iterator[tuple[str, Estimate]]:
    """Yield whatever these outcomes allow: scores, judge-free checks, length, accuracy and explanations."""
    rows = list(outcomes.values())
    if summaries := [row.summary for row in rows if row.summary]:
        for kind in kinds:
            gains = [row.gain.get(kind) for row in rows]
            yield kind, mean([row.scores.get(kind) for row in rows], seed)
            yield f"{kind}_gain", mean_difference(gains, seed)
            yield f"{kind}_gap_closed", gap_closed(gains, [row.teacher_gain.get(kind) for row in rows], seed)
        yield "words", mean([len(summary.text.split()) for summary in summaries], seed)
        yield "unreadable", proportion([summary.problem not in (None, "invented") for summary in summaries], seed)
    if any(row.share_score is not None for row in rows):
        yield "share_score", mean([row.share_score for row in rows], seed)
        readable = [row for row in rows if row.summary and row.summary.stated]
        for metric, own in (("skill", rows), ("skill_readable", readable)):
            yield metric, gap_closed([row.share_gain for row in own], [row.teacher_share_gain for row in own], seed)
        if any(row.tally_loss is not None for row in rows):
            yield "worth_samples", gap_closed([row.tally_loss for row in rows], [row.share_loss for row in rows], seed)
    if any(row.first_correct is not None for row in rows):
        yield "first_answer_accuracy", proportion([row.first_correct for row in rows], seed)
    if checks := [row.check for row in rows if row.check]:
        yield "total_variation", mean([check.total_variation for check in checks], seed)
        for flag in ("repeated", "greedy_first", "runner_up_named"):
            yield flag, proportion([getattr(row, flag) for row in rows], seed)
        yield "named_mass", mean([check.named_mass for check in checks], seed)
        stated, sampled = [check.stated_top for check in checks], [check.sampled_top for check in checks]
        yield "share_spearman", spearman_within(stated, sampled, [question.set for question in outcomes], seed)
    if any(row.correct is not None for row in rows):
        yield "accuracy", proportion([row.correct for row in rows], seed)
    explained = [row.explanation["figures"] for row in rows if row.explanation]
    for name in dict.fromkeys(name for figures in explained for name in figures):
        yield f"explanation_{name}", mean([figures.get(name) for figures in explained], seed)


def _outcome_differences(
    ours: Sequence[Outcome], theirs: Sequence[Outcome], kinds: Sequence[ScoreKind], seed: int
) -> Iterator[tuple[str, Estimate]]:
    """Yield paired differences, above 0 where `ours` is better."""

    def both(figure: Callable[[Outcome], Any]) -> tuple[list[Any], list[Any], int]:
        return [figure(row) for row in ours], [figure(row) for row in theirs], seed

    for kind in kinds:
        yield kind, paired_difference(*both(lambda row: row.gain.get(kind)))  # noqa: B023  it is called at once
    pairs = ((own.share_gain, other.share_gain) for own, other in zip(ours, theirs, strict=True))
    leads = [None if own is None or other is None else own - other for own, other in pairs]
    yield "share_score", mean_difference(leads, seed)
    yield "skill", gap_closed(leads, [row.teacher_share_gain for row in ours], seed)
    yield "first_answer_accuracy", proportion_difference(*both(lambda row: row.first_correct))
    yield "runner_up_named", proportion_difference(*both(lambda row: row.runner_up_named))
    yield "total_variation", -paired_difference(*both(lambda row: row.check and row.check.total_variation))
    yield "named_mass", paired_difference(*both(lambda row: row.check and row.check.named_mass))
    yield "accuracy", proportion_difference(*both(lambda row: row.correct))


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
