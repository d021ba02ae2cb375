"""The `sweep` stage: evaluate checkpoints beside the baselines and controls, choose the best, and write the results."""

import logging
import math
import shutil
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import Any

from accelerate import tracking

from reflectune.common import UserError, digest
from reflectune.data.question import Question
from reflectune.data.tables import write_csv
from reflectune.data_gen.sample import asked_questions, draw_planned, draw_samples, sample_plan, swept_strategies
from reflectune.eval.confidences import save_calibrations
from reflectune.eval.measure import CheckpointSelection, Measurements, find_checkpoints
from reflectune.eval.results import build_results
from reflectune.inference.manager import ModelManager
from reflectune.report.tables import each_set, latex, lead_over, markdown, markdown_text, result_tables
from reflectune.store.files import replacing, sole_writer, write_json, write_text
from reflectune.store.records import MetricValue, Results, key_of
from reflectune.store.run import Run
from reflectune.store.table import main_first

log = logging.getLogger(__name__)

_QUOTED = (
    "skill worth_samples runner_up_named share_spearman accuracy first_answer_accuracy greedy_first unreadable repeated"
)


def sweep(run: Run) -> dict[str, Any]:
    """Evaluate what is new, and write the results."""
    if not run.evaluation_questions:
        raise UserError("The recipe has no questions to evaluate on; add some, or raise questions.test_share.")
    _require_samples(run)
    models = ModelManager(run.recipe.nli)
    found = find_checkpoints(run, models)
    measured = Measurements(run, models, _questions(run, models, found), found.checkpoints)
    measured.measure()
    outcome: dict[str, Any] = {"checkpoints": len(found.checkpoints), "skipped": list(found.skipped)}
    with main_first() as main:
        if main:
            results = build_results(run, found, measured)
            folder = write_outputs(run, results, measured)
            log.info("Results are in %s", folder)
            track(run, results)
            outcome |= {"best": results.best, "sweep": folder.name}
    return outcome


def _require_samples(run: Run) -> None:
    """A sweep draws the samples of new questions itself. But with no checkpoint named and no samples of these
    settings at all, the recipe is not the one that made the run, and an hour of sampling would be the wrong answer.
    """
    plan, questions = sample_plan(run), run.evaluation_questions
    # With the exact teacher, a column that is added later draws its own sample sets.
    planned = dict.fromkeys(name for one in questions for name in plan(one)[: 1 if run.teacher == "exact" else None])
    for name in () if run.recipe.sweep.checkpoints else planned:
        if (name == "greedy" or getattr(run.recipe.sample, name)) and not len(table := run.samples(name)):
            table.require(map(key_of, questions))


def _questions(run: Run, models: ModelManager, found: CheckpointSelection) -> list[Question]:
    """Return the evaluation questions that no checkpoint is known to have seen, and that fit the base's context."""
    trained = set().union(*(checkpoint.trained_on() or () for checkpoint in found.checkpoints))
    unseen = [question for question in run.evaluation_questions if question.text_key not in trained]
    if not unseen:
        raise UserError("The checkpoints were trained on every evaluation question; name another question set.")
    if seen := len(run.evaluation_questions) - len(unseen):
        found.warnings.append(f"{seen} evaluation questions are left out, because a checkpoint was trained on them.")
    if swept_strategies(run):
        draw_planned(run, models, run.base, unseen)
    else:
        draw_samples(run, models, run.base, unseen, lambda _: ["greedy"])
    asked = asked_questions(run, unseen)
    if count := len(unseen) - len(asked):
        found.warnings.append(
            f"{count} questions exceed the policy's context length and are left out; shorten their passages, "
            "or lower sample.max_new_tokens."
        )
    return asked


def write_outputs(run: Run, results: Results, measured: Measurements) -> Path:
    """Write into a folder named by the results themselves, so that no other sweep's are overwritten."""
    stored = results.model_dump(mode="json")
    tables = [table for part in (results, *each_set(results)) for table in result_tables(part)]
    folder = run.folder / "sweeps" / digest(stored)
    calibration: dict[str, Any] = {}  # the best checkpoint's or the base model's, by set, method and metric
    for one in results.figures:
        if one.system == (results.best or "base") and one.method:
            calibration.setdefault(one.set, {}).setdefault(one.method, {"n": one.n}).update(_entry(one.metric, one))
    with sole_writer(folder):
        with replacing(folder / "questions.jsonl") as file:
            file.writelines(record.model_dump_json().encode() + b"\n" for record in measured.records())
        blank = {"against": None, "verdict": None}
        write_csv(folder / "figures.csv", [{**row, **blank} for row in stored["figures"]] + stored["comparisons"])
        opening = [markdown_text(line) for line in (results.verdict, *results.warnings)]
        write_text(folder / "tables.md", "\n\n".join([*opening, *map(markdown, tables)]) + "\n")
        write_text(folder / "tables.tex", "\n\n".join(map(latex, tables)) + "\n")
        write_json(folder / "headline.json", _headline(results))
        write_json(folder / "calibration.json", calibration)
        write_json(folder / "results.json", stored)
    save_calibrations(run, results, measured.checkpoints)
    write_json(folder.parent / "latest.json", {"sweep": folder.name})
    for name, destination in run.recipe.sweep.copies.items():
        with (folder / name).open("rb") as original, replacing(Path(destination).expanduser()) as copy:
            shutil.copyfileobj(original, copy)
    return folder


def _headline(results: Results) -> dict[str, Any]:
    """The few metrics that a README would quote, for the best checkpoint or the mean of its seeds."""
    system, kind = results.subject or "base", results.kinds[0] if results.kinds else None
    gain, skill = results.figure(system, f"{kind}_gain"), results.figure(system, "skill")
    shuffled = [one.name for one in results.systems if one.kind == "control" and one.folder]

    def least_sure_lead(metric: str | None, rivals: Sequence[str]) -> MetricValue | None:
        leads = filter(None, (lead_over(results, rival, str(metric)) for rival in rivals))
        return min(leads, key=lambda one: -math.inf if one.low is None else one.low, default=None)

    return {
        "checkpoint": results.best or "base",
        "subject": system,
        "split": results.split,
        "score": kind,
        "verdict": results.verdict,
        "warnings": results.warnings,
        "questions": max(one.n if one else 0 for one in (gain, skill)),
        **_entry("gain_over_greedy", gain),
        **_entry("gain_over_borrowed", least_sure_lead(kind, ["borrowed"])),
        **_entry("gain_over_shuffled", least_sure_lead(kind, shuffled)),
        **_entry("gap_closed", results.figure(system, f"{kind}_gap_closed")),
        **_entry("skill_over_length", least_sure_lead("skill", ["length"])),
        **_entry("skill_over_shuffled", least_sure_lead("skill", shuffled)),
        **_entry("worth_samples_of_length", results.figure("length", "worth_samples")),
        **{key: one for name in _QUOTED.split() for key, one in _entry(name, results.figure(system, name)).items()},
    }


def _entry(name: str, figure: MetricValue | None) -> dict[str, Any]:
    interval = [figure.low, figure.high] if figure and figure.low is not None else None
    return {name: figure and figure.value, f"{name}_interval": interval}


def track(run: Run, results: Results) -> None:
    """Log one tracker run for each training, such as `sweep-main-dpo`.

    The main process is here alone, and accelerate's process state would wait for the others. Its trackers ask for
    that state only to skip other processes and to write debug lines, so both are turned off.
    """
    wanted = run.recipe.report_to
    trackers = [name for name in ([wanted] if isinstance(wanted, str) else wanted) if name != "none"]
    stepped = sorted((one for one in results.systems if one.step is not None), key=lambda one: one.step or 0)
    for name, series in product(trackers, dict.fromkeys(one.series for one in stepped if one.series)):
        if name not in map(str, tracking.get_available_trackers()):
            raise UserError(f"The results are saved, but {name} is not installed; install it, or change report_to.")
        tracking.logger = logging.getLogger(tracking.__name__)
        kind: Any = type(name, (tracking.LOGGER_TYPE_TO_CLASS[name],), {"main_process_only": False})
        title = f"sweep-{series.strip('/').replace('/', '-')}"
        tracker = kind(title, str(run.folder / "logs")) if kind.requires_logging_directory else kind(title)
        tracker.start()
        for system in (one for one in stepped if one.series == series):
            own = (one for one in results.figures if one.system == system.name and one.value is not None)
            values = {"/".join(filter(None, (one.split, one.set, one.method, one.metric))): one.value for one in own}
            tracker.log(values, step=system.step)
        tracker.finish()
