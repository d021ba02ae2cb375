"""A system's figures on a set of questions: of its summaries, and of its confidences, which are fitted on dev."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from itertools import combinations
from typing import Any

from reflectune.confidence.calibrator import (
    Calibrator,
    Columns,
    as_columns,
    fit_abstention,
    fit_calibrator,
    known_systems,
    split_rows,
    system_digest,
    worse_than_constant,
)
from reflectune.confidence.estimator import Evidence
from reflectune.data.question import Question
from reflectune.eval.confidences import conditions_of
from reflectune.eval.measure import Measurements
from reflectune.report.conclusion import uninformative
from reflectune.report.tables import ABLATIONS, RISK
from reflectune.settings.stages import ESTIMATORS, ScoreKind
from reflectune.stats.calibration import auroc, calibration, paired_calibration, reliability, risk_coverage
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

_DELTA = 0.05  # the chance that a threshold lets more than `RISK` through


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


def outcome_differences(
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
    yield "total_variation", _negated(paired_difference(*both(lambda row: row.check and row.check.total_variation)))
    yield "named_mass", paired_difference(*both(lambda row: row.check and row.check.named_mass))
    yield "accuracy", proportion_difference(*both(lambda row: row.correct))


def _negated(estimate: Estimate) -> Estimate:
    value, low, high = (None if end is None else -end for end in (estimate.value, estimate.high, estimate.low))
    return Estimate(value, low, high, estimate.n)


def compared(estimate: Estimate, **where: Any) -> Comparison:
    """Give a paired difference its verdict."""
    if (estimate.low or 0) > 0:
        return Comparison(**where, **asdict(estimate), verdict="better")
    worse = (estimate.high or 0) < 0
    return Comparison(**where, **asdict(estimate), verdict="worse" if worse else "cannot be told apart")


@dataclass(frozen=True)
class _Graded:
    """One system's graded answers to some questions."""

    questions: list[Question]
    evidence: list[Evidence]
    correct: list[bool]

    @classmethod
    def of(cls, measured: Measurements, system: str, questions: list[Question], split: str) -> "_Graded":
        """In the order of their keys, so that the order of a file's rows changes no fold."""
        outcomes, evidence = measured.outcomes[system], measured.evidence[system]
        kept = sorted((q for q in questions if q.split == split and outcomes[q].correct is not None), key=key_of)
        return cls(kept, [evidence[one] for one in kept], [bool(outcomes[one].correct) for one in kept])

    def rows(self, rows: list[int]) -> "_Graded":
        questions, evidence = [self.questions[row] for row in rows], [self.evidence[row] for row in rows]
        return _Graded(questions, evidence, [self.correct[row] for row in rows])

    def columns(self, calibrator: Calibrator) -> Columns:
        return as_columns([calibrator.confidences(one) for one in self.evidence])

    def fit(self, run: Run) -> Calibrator:
        """The pick is among built-ins alone, so that `ask` can apply it without running a user's code."""
        calibrator = fit_calibrator(self.evidence, self.correct, conditions_of(run), ESTIMATORS.names)
        calibrator.systems = known_systems([system_digest(question) for question in self.questions])
        return calibrator


def add_confidence_results(run: Run, results: Results, measured: Measurements, sets: dict[str, list[Question]]) -> None:
    """Add the calibrators, and each set's metrics. This also writes calibrated confidences into the outcomes."""
    overall = {system: _Graded.of(measured, system, measured.questions, "dev").fit(run) for system in measured.evidence}
    answering = {one.name for one in results.systems if not one.answers_from_base}
    for name, questions in sets.items():
        tested: dict[str, tuple[_Graded, Calibrator]] = {}
        for system in measured.evidence:
            dev, test = (_Graded.of(measured, system, questions, split) for split in ("dev", "test"))
            # Across sets one map serves all, or knowing the set would pass for knowing the answer.
            own = overall[system] if name == results.overall else dev.fit(run)
            calibrator = own if own.platt else overall[system]
            if calibrator.platt and not own.platt and system in answering:
                results.warnings.append(
                    f"{name} has too few development questions that {system} gets right and wrong for a fit of its "
                    "own, so that set's figures rest on the calibration of all sets; raise questions.dev_share."
                )
            if not test.questions:
                continue  # on the development split the fits have seen the answers, so only test is reported
            tested[system], columns = (test, calibrator), test.columns(calibrator)
            for row, question in enumerate(test.questions):  # the question's own set comes last, and stays
                measured.outcomes[system][question].confidence = {key: one[row] for key, one in columns.items()}
            if name == results.overall:
                worse = worse_than_constant(own, columns, test.correct)
                own.uninformative = list(dict.fromkeys([*own.uninformative, *worse]))
            where: dict[str, Any] = {"set": name, "split": "test", "system": system}
            for metric, method, found in _confidence_figures(run, dev, test, columns):
                results.figures.append(MetricValue(**where, metric=metric, method=method, **asdict(found)))
            if system in ("base", results.best):
                results.curves.append(_curves(name, system, test, columns, run.recipe.seed))
                for method, rival in combinations(_each_once(columns), 2):
                    paired = paired_calibration(columns[method], columns[rival], test.correct, run.recipe.seed)
                    _compare(results, paired, **where, method=method, against=rival)
        _compare_models(results, name, tested, run.recipe.seed)
    for system, calibrator in overall.items():
        results.warnings += uninformative(results, system, calibrator.uninformative)
    results.calibrators = {system: calibrator.without_plugins() for system, calibrator in overall.items()}


def _confidence_figures(
    run: Run, dev: _Graded, test: _Graded, columns: Columns
) -> Iterator[tuple[str, str | None, Estimate]]:
    """Yield a metric, its method and its estimate: of calibration, and of a threshold that was set on `dev`."""
    seed = run.recipe.seed
    for method, column in columns.items():
        found = calibration(column, test.correct, seed)
        yield from ((metric, method, getattr(found, metric)) for metric in ("ece", "auroc", "brier", "prr"))
        yield "ece_floor", method, Estimate(found.ece_floor, None, None, found.n)
        yield "coverage", method, proportion([value is not None for value in column], seed)
    if "eagle" in columns:
        yield "digit_mass", None, mean([one.digit_mass for one in test.evidence], seed)
    # A threshold is tested on rows that nothing was fitted on. So what needs fitting is fitted again, on a part.
    fitted_on, held_out = map(dev.rows, split_rows(len(dev.questions), seed))
    refitted, raw = fitted_on.fit(run), as_columns([one.raw for one in dev.evidence])
    held, tested = held_out.columns(refitted), test.columns(refitted)
    for method, column in columns.items():
        if method.endswith("_calibrated") or method == "base_rate":
            continue
        values, labels = raw.get(method, []), dev.correct
        if method in ("combined", *test.evidence[0].features):
            values, labels, column = held.get(method, []), held_out.correct, tested.get(method, [None] * len(column))
        rule = fit_abstention(values, labels if values else [], RISK, _DELTA)
        errors = [not right for right, value in zip(test.correct, column, strict=True) if not rule.abstains(value)]
        yield "coverage_at_risk", method, proportion([not rule.abstains(value) for value in column], seed)
        yield "error_at_risk", method, proportion(errors, seed)


def _curves(name: str, system: str, test: _Graded, columns: Columns, seed: int) -> Curves:
    depth = max(len(one.layers or ()) for one in test.evidence)
    by_layer = ([one.layers[layer] if one.layers else None for one in test.evidence] for layer in range(depth))
    plotted = [method for method in columns if method.removesuffix("_calibrated") not in (*ABLATIONS, "base_rate")]
    risks = {method: risk_coverage(columns[method], test.correct) for method in plotted}
    return Curves(
        set=name,
        system=system,
        reliability={method: reliability(columns[method], test.correct) for method in plotted},
        # A plot needs about 100 points, and the last one stays.
        risk={method: points[:: -max(1, len(points) // 100)][::-1] for method, points in risks.items()},
        auroc_by_layer=[auroc(column, test.correct, seed) for column in by_layer],
    )


def _compare_models(results: Results, name: str, tested: dict[str, tuple[_Graded, Calibrator]], seed: int) -> None:
    """Compare each checkpoint with the base, and the best with the runner-up, each on its own answers."""
    pairs = [(system, "base") for system in tested if system != "base"]
    for system, rival in [*pairs, (results.best or "", results.runner_up or "")]:
        if system not in tested or rival not in tested:
            continue
        both, sides = set(tested[system][0].questions) & set(tested[rival][0].questions), []
        for graded, calibrator in (tested[system], tested[rival]):
            shared = graded.rows([row for row, question in enumerate(graded.questions) if question in both])
            sides.append((shared.columns(calibrator), shared.correct))
        (ours, correct), (theirs, their_correct) = sides
        for method in _each_once(ours):
            if method in theirs and method != "base_rate":
                paired = paired_calibration(ours[method], theirs[method], correct, seed, b_correct=their_correct)
                _compare(results, paired, set=name, split="test", system=system, method=method, against=rival)


def _compare(results: Results, paired: Any, **where: Any) -> None:
    if paired.n:
        results.comparisons.append(compared(paired.auroc, **where, metric="auroc"))
        results.comparisons.append(compared(_negated(paired.brier), **where, metric="brier"))


def _each_once(columns: Columns) -> list[str]:
    """Each method, after its map where it has one. EAGLE leads, and the pick comes next."""
    methods = [method for method in columns if f"{method}_calibrated" not in columns]
    return sorted(methods, key=lambda method: (method != "eagle_calibrated", method != "combined"))
