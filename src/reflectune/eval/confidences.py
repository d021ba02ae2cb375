"""How sure a checkpoint is of its greedy answers: measure that, fit it on the development split, and report on test.

The model's passes are stored, and the rest is recomputed.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path
from typing import Any

from reflectune.confidence.calibrator import (
    Calibrator,
    Columns,
    Conditions,
    as_columns,
    fit_abstention,
    fit_calibrator,
    known_systems,
    split_rows,
    system_digest,
    worse_than_constant,
)
from reflectune.confidence.estimator import BACKEND_NEEDS, Evidence, Passes, gather_evidence, load_estimator, needs_of
from reflectune.data.question import Question
from reflectune.data_gen.sample import draw_samples
from reflectune.data_gen.summaries import own_summaries
from reflectune.inference.manager import ModelManager
from reflectune.report.conclusion import uninformative
from reflectune.report.tables import ABLATIONS, RISK
from reflectune.settings.stages import ESTIMATORS, SamplingSettings
from reflectune.stats.calibration import auroc, calibration, paired_calibration, reliability, risk_coverage
from reflectune.stats.intervals import Estimate, mean, proportion
from reflectune.store.calls import TableCache
from reflectune.store.checkpoints import CALIBRATION_FILE, Checkpoint
from reflectune.store.files import write_json
from reflectune.store.records import Curves, Outcome, Results, SampleSet, key_of, write_output
from reflectune.store.run import Run
from reflectune.store.table import Record, Table

_DELTA = 0.05  # the chance that a threshold lets more than `RISK` through

Outcomes = dict[str, dict[Question, Outcome]]  # by system
Evidences = dict[str, dict[Question, Evidence]]  # by checkpoint


class AgreementRecord(Record):
    """The share of the teacher samples, or of the model's own summary, that goes to the greedy answer."""

    share: float | None


def conditions_of(run: Run) -> Conditions:
    """Return how the sweep measures confidences, so that `ask` can do the same. It names no local path."""
    recipe = run.recipe
    nli = None if Path(recipe.nli.model).exists() else recipe.nli.model
    sampling = SamplingSettings(
        samples=recipe.sample.teacher,
        seed=recipe.seed,
        grouping=run.grouping_mode,
        nli=nli,
        reader=recipe.summarize.reader,
    )
    return Conditions(settings=recipe.confidence, sampling=sampling, finals=run.finals)


def measure_confidences(
    run: Run, models: ModelManager, checkpoint: Checkpoint, questions: Sequence[Question]
) -> dict[Question, Evidence]:
    """Apply the methods of `sweep.confidences`. All but the checkpoint's own summary comes from its `answerer`."""
    recipe, answerer = run.recipe, checkpoint.answerer
    estimators = [load_estimator(name, recipe.plugins) for name in dict.fromkeys(recipe.sweep.confidences)]
    needs, greedy = needs_of(estimators), run.samples("greedy", answerer)
    sets: list[SampleSet] = ["greedy", "teacher"] if "samples" in needs else ["greedy"]
    draw_samples(run, models, answerer, questions, lambda _: sets)
    backend = models.backend(answerer, needs & BACKEND_NEEDS)
    through_server = {} if "states" in backend.supports else {"through_server": True}

    def table_of(name: str, record: Any, **settings: Any) -> Table[Any]:
        return run.table(f"confidence/{name}", record, "sweep", answers=greedy.settings, **through_server, **settings)

    cached = TableCache(table_of, recipe.sweep.batch_size, f" of {answerer.name}")
    sampling = conditions_of(run).sampling
    grouper = run.grouper(models, whole_replies=True)
    passes = Passes(backend, run.answer_prompt, recipe.confidence, sampling, grouper, needs, cached)
    sources = {}
    if "samples" in needs:
        teacher = run.samples("teacher", answerer)
        sources["self_consistency"] = teacher.settings
        passes.drawn = {question: teacher[key_of(question)].completions for question in questions}
    if "enumeration" in needs and recipe.sample.floor == recipe.confidence.answer_floor:
        likely = run.likely(answerer)
        found = {one: likely[key_of(one)].answers for one in questions if key_of(one) in likely}
        passes.enumerated = {one: [(part.text, part.probability) for part in row] for one, row in found.items()}
    if "summary" in needs and run.prompt_of(checkpoint).style == "shares":
        sources["stated"] = run.one_pass(checkpoint).settings
        passes.stated = {one: own[0].stated for one, own in own_summaries(run, models, checkpoint, questions).items()}
    else:
        estimators = [one for one in estimators if "summary" not in one.needs]
    passes.reflecting = checkpoint.reflecting(models)
    estimators = [one for one in estimators if passes.reflecting or "reflecting" not in one.needs]
    items = [(question, greedy[key_of(question)].answers[0]) for question in questions]
    evidence = dict(zip(questions, gather_evidence(estimators, items, passes), strict=True))
    for name in sources.keys() & set(recipe.sweep.confidences):
        settings = {"answers": greedy.settings, "of": sources[name], "grouping": run.grouping}
        shares = (AgreementRecord(key=key_of(one), share=evidence[one].raw[name]) for one in questions)
        write_output(run.table(f"confidence/{name}", AgreementRecord, "sweep", **settings), shares)
    return evidence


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
        calibrator = fit_calibrator(self.evidence, self.correct, conditions_of(run), ESTIMATORS.names)
        calibrator.systems = known_systems([system_digest(question) for question in self.questions])
        return calibrator


def add_confidence_results(
    run: Run, results: Results, outcomes: Outcomes, evidence: Evidences, sets: dict[str, list[Question]]
) -> None:
    """Add the calibrators, and each set's metrics. This also writes calibrated confidences into the outcomes."""

    def graded(system: str, questions: list[Question], split: str) -> _Graded:
        """In the order of their keys, so that the order of a file's rows changes no fold."""
        own = outcomes[system]
        kept = sorted((one for one in questions if one.split == split and own[one].correct is not None), key=key_of)
        return _Graded(kept, [evidence[system][one] for one in kept], [bool(own[one].correct) for one in kept])

    overall = {system: graded(system, sets[results.overall], "dev").fit(run) for system in evidence}
    answering = {one.name for one in results.systems if not one.answers_from_base}
    for name, questions in sets.items():
        tested: dict[str, tuple[_Graded, Calibrator]] = {}
        for system in evidence:
            dev, test = graded(system, questions, "dev"), graded(system, questions, "test")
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
                outcomes[system][question].confidence = {key: one[row] for key, one in columns.items()}
            if name == results.overall:
                worse = worse_than_constant(own, columns, test.correct)
                own.uninformative = list(dict.fromkeys([*own.uninformative, *worse]))
            where: dict[str, Any] = {"set": name, "split": "test", "system": system}
            for metric, method, found in _confidence_figures(run, dev, test, columns):
                results.add(found, **where, metric=metric, method=method)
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
        results.add(paired.auroc, **where, metric="auroc")
        results.add(-paired.brier, **where, metric="brier")


def _each_once(columns: Columns) -> list[str]:
    """Each method, after its map where it has one. EAGLE leads, and the pick comes next."""
    methods = [method for method in columns if f"{method}_calibrated" not in columns]
    return sorted(methods, key=lambda method: (method != "eagle_calibrated", method != "combined"))


def save_calibrations(run: Run, results: Results, checkpoints: Sequence[Checkpoint]) -> None:
    """Write each adapter's calibration. Where this sweep could have fitted one and did not, an older one is stale."""
    settings = run.recipe.sweep
    if "confidence" not in settings.columns or "dev" not in settings.splits:
        return
    for checkpoint in checkpoints:
        folder, calibrator = checkpoint.adapter, results.calibrators.get(checkpoint.name)
        if not folder or not folder.resolve().is_relative_to(run.folder.resolve()) or asked_otherwise(run, checkpoint):
            continue
        if calibrator and calibrator.platt:
            write_json(folder / CALIBRATION_FILE, calibrator.model_dump(mode="json"))
        else:
            (folder / CALIBRATION_FILE).unlink(missing_ok=True)


def asked_otherwise(run: Run, checkpoint: Checkpoint) -> bool:
    """Tell whether `ask` would get this checkpoint's answers under another prompt than the sweep did."""
    usage = checkpoint.usage
    return usage is not None and (usage.answer, usage.thinking) != (run.answer_prompt, run.recipe.policy.thinking)
