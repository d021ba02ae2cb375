"""A system's figures on a set of questions: of its summaries, and of its confidences, which are fitted on dev."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import combinations
from typing import Any, Literal

from reflectune.confidence.calibrator import (
    Calibrator,
    Columns,
    as_columns,
    fit_abstention,
    fit_calibrator,
    split_rows,
    worse_than_constant,
)
from reflectune.confidence.estimator import Evidence
from reflectune.data.question import Question
from reflectune.eval.confidences import asked_otherwise, conditions_of
from reflectune.eval.measure import CheckpointSelection, Measurements
from reflectune.settings.stages import ESTIMATORS, ScoreKind
from reflectune.stats.calibration import (
    Confidences,
    RiskPoint,
    auroc,
    calibration,
    paired_calibration,
    reliability,
    risk_coverage,
)
from reflectune.stats.intervals import (
    Estimate,
    gap_closed,
    mean,
    mean_difference,
    paired_difference,
    proportion,
    proportion_difference,
    spearman_within,
)
from reflectune.store.records import Comparison, Curves, MetricValue, Outcome, Results, key_of
from reflectune.store.run import Run


def outcome_figures(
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
        yield "skill", gap_closed([row.share_gain for row in rows], [row.teacher_share_gain for row in rows], seed)
        readable = [row for row in rows if row.summary and row.summary.stated]
        gains = [row.share_gain for row in readable]
        yield "skill_readable", gap_closed(gains, [row.teacher_share_gain for row in readable], seed)
    if any(row.first_correct is not None for row in rows):
        yield "first_answer_accuracy", proportion([row.first_correct for row in rows], seed)
    if checks := [row.check for row in rows if row.check]:
        yield "total_variation", mean([check.total_variation for check in checks], seed)
        yield "repeated", proportion([row.repeated for row in rows], seed)
        yield "greedy_first", proportion([row.greedy_first for row in rows], seed)
        yield "runner_up_named", proportion([row.runner_up_named for row in rows], seed)
        yield "named_mass", mean([check.named_mass for check in checks], seed)
        stated, sampled = [check.stated_top for check in checks], [check.sampled_top for check in checks]
        yield "share_spearman", spearman_within(stated, sampled, [question.set for question in outcomes], seed)
    if any(row.correct is not None for row in rows):
        yield "accuracy", proportion([row.correct for row in rows], seed)
    explained = [row.explanation["figures"] for row in rows if row.explanation]
    for name in dict.fromkeys(name for figures in explained for name in figures):
        yield f"explanation_{name}", mean([figures.get(name) for figures in explained], seed)


def outcome_differences(
    ours: Sequence[Outcome], theirs: Sequence[Outcome], kinds: Sequence[ScoreKind], seed: int
) -> Iterator[tuple[str, Estimate]]:
    """Yield paired differences, above 0 where `ours` is better."""

    def difference(figure: Callable[[Outcome], float | None]) -> Estimate:
        return paired_difference([*map(figure, ours)], [*map(figure, theirs)], seed)

    for kind in kinds:
        yield (
            kind,
            paired_difference([row.gain.get(kind) for row in ours], [row.gain.get(kind) for row in theirs], seed),
        )
    pairs = ((own.share_gain, other.share_gain) for own, other in zip(ours, theirs, strict=True))
    leads = [None if own is None or other is None else own - other for own, other in pairs]
    yield "share_score", mean_difference(leads, seed)
    yield "skill", gap_closed(leads, [row.teacher_share_gain for row in ours], seed)
    firsts = ([row.first_correct for row in side] for side in (ours, theirs))
    yield "first_answer_accuracy", proportion_difference(next(firsts), next(firsts), seed)
    named = ([row.runner_up_named for row in side] for side in (ours, theirs))
    yield "runner_up_named", proportion_difference(next(named), next(named), seed)
    yield "total_variation", negated(difference(lambda row: row.check.total_variation if row.check else None))
    yield "named_mass", difference(lambda row: row.check.named_mass if row.check else None)
    yield "accuracy", proportion_difference([row.correct for row in ours], [row.correct for row in theirs], seed)


def negated(estimate: Estimate) -> Estimate:
    value, low, high = (None if end is None else -end for end in (estimate.value, estimate.high, estimate.low))
    return replace(estimate, value=value, low=low, high=high)


def compared(estimate: Estimate, **where: Any) -> Comparison:
    said: Literal["better", "worse", "cannot be told apart"] = "cannot be told apart"
    if estimate.low is not None and estimate.low > 0:
        said = "better"
    elif estimate.high is not None and estimate.high < 0:
        said = "worse"
    return Comparison(**where, **asdict(estimate), verdict=said)


Named = tuple[str, str | None, Estimate]  # metric, confidence method, estimate
RISK, DELTA = 0.2, 0.05  # of `coverage_at_risk` and `error_at_risk`
_NOT_PLOTTED = ("eagle_argmax", "last_layer", "base_rate")


def confidence_figures(columns: Columns, correct: Sequence[bool], seed: int) -> Iterator[Named]:
    """Yield each method's calibration metrics."""
    for method, column in columns.items():
        found = calibration(column, correct, seed)
        yield from ((metric, method, getattr(found, metric)) for metric in ("ece", "auroc", "brier", "prr"))
        yield "ece_floor", method, Estimate(found.ece_floor, None, None, found.n)
        yield "coverage", method, proportion([value is not None for value in column], seed)


def at_risk(
    method: str, dev: Confidences, dev_correct: Sequence[bool], test: Confidences, correct: Sequence[bool], seed: int
) -> Iterator[Named]:
    """Yield the share of test questions that a development threshold answers, and the share of those that are wrong."""
    rule = fit_abstention(dev, dev_correct if dev else [], RISK, DELTA)
    answered = [not rule.abstains(value) for value in test]
    yield "coverage_at_risk", method, proportion(answered, seed)
    yield "error_at_risk", method, proportion([not y for y, kept in zip(correct, answered, strict=True) if kept], seed)


def method_differences(
    columns: Columns, correct: Sequence[bool], seed: int
) -> Iterator[tuple[str, str, str, Estimate]]:
    """Yield each pair of methods, a metric, and their paired difference: above 0 where the first is better."""
    for method, rival in combinations(_compared(columns), 2):
        found = paired_calibration(columns[method], columns[rival], correct, seed)
        if found.n:
            yield method, rival, "auroc", found.auroc
            yield method, rival, "brier", negated(found.brier)


def model_differences(
    ours: Columns, correct: Sequence[bool], theirs: Columns, their_correct: Sequence[bool], seed: int
) -> Iterator[Named]:
    """Yield each method's paired differences between two models, above 0 where ours is better."""
    for method in (method for method in _compared(ours) if method in theirs and method != "base_rate"):
        found = paired_calibration(ours[method], theirs[method], correct, seed, b_correct=their_correct)
        if found.n:
            yield "auroc", method, found.auroc
            yield "brier", method, negated(found.brier)


def _compared(columns: Columns) -> list[str]:
    """Each method once, after its map where it has one. EAGLE leads, and the pick comes next."""
    methods = [method for method in columns if f"{method}_calibrated" not in columns]
    return sorted(methods, key=lambda method: (method != "eagle_calibrated", method != "combined"))


def curves(
    name: str, system: str, columns: Columns, evidence: Sequence[Evidence], correct: Sequence[bool], seed: int
) -> Curves:
    """Return what the calibration plots are drawn from."""
    depth = max((len(one.layers or ()) for one in evidence), default=0)
    by_layer = ([one.layers[layer] if one.layers else None for one in evidence] for layer in range(depth))
    plotted = [method for method in columns if method.removesuffix("_calibrated") not in _NOT_PLOTTED]
    return Curves(
        set=name,
        system=system,
        reliability={method: reliability(columns[method], correct) for method in plotted},
        risk={method: _thinned(risk_coverage(columns[method], correct)) for method in plotted},
        auroc_by_layer=[auroc(column, correct, seed) for column in by_layer],
    )


def _thinned(points: list[RiskPoint]) -> list[RiskPoint]:
    return points[:: -max(1, len(points) // 100)][::-1]  # a plot needs no more, and the last point stays


@dataclass(frozen=True)
class _Graded:
    """One system's graded answers to some questions."""

    questions: list[Question]
    evidence: list[Evidence]
    correct: list[bool]

    def rows(self, rows: list[int]) -> "_Graded":
        questions, evidence = [self.questions[row] for row in rows], [self.evidence[row] for row in rows]
        return _Graded(questions, evidence, [self.correct[row] for row in rows])

    def columns(self, calibrator: Calibrator) -> Columns:
        return as_columns([calibrator.confidences(one) for one in self.evidence])

    def fit(self, run: Run) -> Calibrator:
        """The pick is among built-ins alone, so that `ask` can apply it without running a user's code."""
        return fit_calibrator(self.evidence, self.correct, conditions_of(run), ESTIMATORS.names)


def add_confidence_results(run: Run, results: Results, measured: Measurements, sets: dict[str, list[Question]]) -> None:
    """Add the calibrators, and each set's metrics. This also writes calibrated confidences into the outcomes."""
    overall = {system: _graded(measured, system, measured.questions, "dev").fit(run) for system in measured.evidence}
    for name, questions in sets.items():
        tested: dict[str, tuple[_Graded, Columns]] = {}
        for system in measured.evidence:
            dev, test = (_graded(measured, system, questions, split) for split in ("dev", "test"))
            # Across sets one map serves all, or knowing the set would pass for knowing the answer.
            own = overall[system] if name == results.overall else dev.fit(run)
            calibrator = own if own.platt else overall[system]
            if calibrator.platt and not own.platt:
                results.warnings.append(
                    f"{name} has too few development questions that {system} gets right and wrong for a fit of its "
                    "own. Its calibrated rows and its base_rate come from all sets, so beating base_rate shows little."
                )
            if not test.questions:
                continue  # on the development split the fits have seen the answers, so only test is reported
            columns = test.columns(calibrator)
            tested[system] = test, columns
            for row, question in enumerate(test.questions):  # the question's own set comes last, and stays
                measured.outcomes[system][question].confidence = {key: one[row] for key, one in columns.items()}
            if name == results.overall:
                worse = worse_than_constant(own, columns, test.correct)
                own.uninformative = list(dict.fromkeys([*own.uninformative, *worse]))
            _add_metrics(run, results, {"set": name, "split": "test", "system": system}, dev, test, columns)
        _add_model_differences(results, name, tested, run.recipe.seed)
    results.warnings += _uninformative(overall)
    results.calibrators = {system: calibrator.without_plugins() for system, calibrator in overall.items()}


def drop_unusable_calibrators(run: Run, results: Results, found: CheckpointSelection) -> None:
    """Keep only the calibrators that were fitted under the prompt that `ask` uses."""
    for checkpoint in found.checkpoints:
        if asked_otherwise(run, checkpoint) and checkpoint.name in results.calibrators:
            del results.calibrators[checkpoint.name]
            results.warnings.append(
                f"The calibration of {checkpoint.name} is not saved, since `ask` uses another answer prompt."
            )


def _add_metrics(
    run: Run, results: Results, where: dict[str, Any], dev: _Graded, test: _Graded, columns: Columns
) -> None:
    seed, correct = run.recipe.seed, test.correct
    named = list(confidence_figures(columns, correct, seed))
    if "eagle" in columns:
        named.append(("digit_mass", None, mean([one.digit_mass for one in test.evidence], seed)))
    # A threshold is tested on rows that nothing was fitted on. So what needs fitting is fitted again, on a part.
    fitted_on, held_out = map(dev.rows, split_rows(len(dev.questions), seed))
    partial = fitted_on.fit(run)
    plain, held, tested = (
        as_columns([one.raw for one in dev.evidence]),
        held_out.columns(partial),
        test.columns(partial),
    )
    for method in columns:
        if method in ("combined", *test.evidence[0].features):
            labelled, column = (held.get(method, []), held_out.correct), tested.get(method, [None] * len(correct))
        elif not method.endswith("_calibrated") and method != "base_rate":
            labelled, column = (plain.get(method, []), dev.correct), columns[method]
        else:
            continue
        named += at_risk(method, *labelled, column, correct, seed)
    results.figures += [
        MetricValue(**where, metric=metric, method=method, **asdict(one)) for metric, method, one in named
    ]
    if where["system"] in ("base", results.best):
        results.curves.append(curves(where["set"], where["system"], columns, test.evidence, correct, seed))
        for method, rival, metric, estimate in method_differences(columns, correct, seed):
            results.comparisons.append(compared(estimate, **where, method=method, against=rival, metric=metric))


def _add_model_differences(results: Results, name: str, tested: dict[str, tuple[_Graded, Columns]], seed: int) -> None:
    """Compare each checkpoint with the base, and the best with the runner-up, each on its own answers."""
    pairs = [(system, "base") for system in tested if system != "base"] + [
        (results.best or "", results.runner_up or "")
    ]
    for system, rival in (pair for pair in pairs if set(pair) <= set(tested)):
        both = set(tested[system][0].questions) & set(tested[rival][0].questions)
        sides = []
        for graded, columns in (tested[system], tested[rival]):
            rows = [row for row, question in enumerate(graded.questions) if question in both]
            sides.append(({key: [one[row] for row in rows] for key, one in columns.items()}, graded.rows(rows).correct))
        where = {"set": name, "split": "test", "system": system, "against": rival}
        for metric, method, estimate in model_differences(*sides[0], *sides[1], seed):
            results.comparisons.append(compared(estimate, **where, method=method, metric=metric))


def _uninformative(calibrators: dict[str, Calibrator]) -> list[str]:
    systems: dict[str, list[str]] = {}
    for system, calibrator in calibrators.items():
        if maps := [
            name for name in calibrator.uninformative if name in (*ESTIMATORS.names, "combined") or ":" in name
        ]:
            systems.setdefault(", ".join(maps), []).append(system)
    return [
        f"Do not read these confidences of {', '.join(names)} as probabilities: {maps}. Once fitted, they are "
        "no better than a constant; raise questions.dev_share, or try other sweep.confidences."
        for maps, names in systems.items()
    ]


def _graded(measured: Measurements, system: str, questions: list[Question], split: str) -> _Graded:
    """In the order of their keys, so that the order of a file's rows changes no fold."""
    outcomes = measured.outcomes[system]
    graded = sorted((one for one in questions if one.split == split and outcomes[one].correct is not None), key=key_of)
    evidence = [measured.evidence[system][one] for one in graded]
    return _Graded(graded, evidence, [bool(outcomes[one].correct) for one in graded])
