"""Fit a sweep's confidences on the development split, and report them on the test split."""

from dataclasses import asdict, dataclass
from typing import Any

from reflectune.confidence.calibrator import Calibrator
from reflectune.confidence.estimator import Evidence
from reflectune.confidence.selection import Columns, as_columns, fit_calibrator, split_rows, worse_than_constant
from reflectune.data.questions.question import Question
from reflectune.eval.sweep import confidence_figures
from reflectune.eval.sweep.checkpoints import CheckpointSelection
from reflectune.eval.sweep.confidence_files import asked_otherwise
from reflectune.eval.sweep.confidences import conditions_of
from reflectune.eval.sweep.figures import compared
from reflectune.eval.sweep.measure import Measurements
from reflectune.settings.confidence import ESTIMATORS
from reflectune.stats.intervals import mean
from reflectune.store.records import key_of
from reflectune.store.results import MetricValue, Results
from reflectune.store.run import Run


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
    named = list(confidence_figures.confidence_figures(columns, correct, seed))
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
        named += confidence_figures.at_risk(method, *labelled, column, correct, seed)
    results.figures += [
        MetricValue(**where, metric=metric, method=method, **asdict(one)) for metric, method, one in named
    ]
    if where["system"] in ("base", results.best):
        results.curves.append(
            confidence_figures.curves(where["set"], where["system"], columns, test.evidence, correct, seed)
        )
        for method, rival, metric, estimate in confidence_figures.method_differences(columns, correct, seed):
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
        for metric, method, estimate in confidence_figures.model_differences(*sides[0], *sides[1], seed):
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
