"""The `sweep` stage: evaluate checkpoints beside the baselines and controls, choose the best, and write the results."""

import logging
import math
import multiprocessing
import os
import shutil
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from reflectune.common import UserError, digest
from reflectune.data.question import Question
from reflectune.data.tables import write_csv
from reflectune.data_gen.sample import asked_questions, draw_planned, draw_samples, sample_plan, swept_strategies
from reflectune.eval.confidences import save_calibrations
from reflectune.eval.measure import CheckpointSelection, Measurements, find_checkpoints, unseen_questions
from reflectune.eval.results import build_results
from reflectune.inference.manager import ModelManager
from reflectune.report.tables import latex, markdown, markdown_text, result_tables
from reflectune.store.files import replacing, sole_writer, write_json, write_text
from reflectune.store.records import MetricValue, Results, key_of
from reflectune.store.run import Run
from reflectune.store.table import main_first

log = logging.getLogger(__name__)


def write_outputs(run: Run, results: Results, measured: Measurements) -> Path:
    """Write into a folder named by the results themselves, so that no other sweep's are overwritten."""
    stored = results.model_dump(mode="json")
    folder = run.folder / "sweeps" / digest(stored)
    tables = result_tables(results)
    with sole_writer(folder):
        with replacing(folder / "questions.jsonl") as file:
            file.writelines(record.model_dump_json().encode() + b"\n" for record in measured.records())
        blank = {"against": None, "verdict": None}
        write_csv(folder / "figures.csv", [{**row, **blank} for row in stored["figures"]] + stored["comparisons"])
        opening = [markdown_text(line) for line in (results.verdict, *results.warnings)]
        write_text(folder / "tables.md", "\n\n".join([*opening, *map(markdown, tables)]) + "\n")
        write_text(folder / "tables.tex", "\n\n".join(map(latex, tables)) + "\n")
        write_json(folder / "headline.json", _headline(results))
        write_json(folder / "calibration.json", _calibration(results))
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

    def lead(metric: str | None, rivals: Sequence[str]) -> MetricValue | None:
        """Of several rivals, the lead that is least sure."""
        wanted = (system, results.overall, metric, None)
        own = [one for one in results.comparisons if (one.system, one.set, one.metric, one.method) == wanted]
        return min(
            (one for one in own if one.against in rivals),
            key=lambda one: -math.inf if one.low is None else one.low,
            default=None,
        )

    metrics = (
        "runner_up_named",
        "share_spearman",
        "accuracy",
        "first_answer_accuracy",
        "greedy_first",
        "unreadable",
        "repeated",
    )
    return {
        "checkpoint": results.best or "base",
        "subject": system,
        "split": results.split,
        "score": kind,
        "verdict": results.verdict,
        "warnings": results.warnings,
        "questions": max(one.n if one else 0 for one in (gain, skill)),
        **_entry("gain_over_greedy", gain),
        **_entry("gain_over_borrowed", lead(kind, ["borrowed"])),
        **_entry("gain_over_shuffled", lead(kind, shuffled)),
        **_entry("gap_closed", results.figure(system, f"{kind}_gap_closed")),
        **_entry("skill", skill),
        **_entry("skill_over_length", lead("skill", ["length"])),
        **_entry("skill_over_shuffled", lead("skill", shuffled)),
        **{key: value for metric in metrics for key, value in _entry(metric, results.figure(system, metric)).items()},
    }


def _calibration(results: Results) -> dict[str, Any]:
    """The best checkpoint's calibration figures, or the base model's, by set, method and figure."""
    nested: dict[str, Any] = {}
    for figure in results.figures:
        if figure.system == (results.best or "base") and figure.method:
            entry = nested.setdefault(figure.set, {}).setdefault(figure.method, {"n": figure.n})
            entry |= _entry(figure.metric, figure)
    return nested


def _entry(name: str, figure: MetricValue | None) -> dict[str, Any]:
    known = figure is not None and figure.low is not None
    return {name: figure and figure.value, f"{name}_interval": [figure.low, figure.high] if figure and known else None}


Series = dict[str, list[tuple[int, dict[str, float]]]]  # by training: each step with its figures


def track(run: Run, results: Results) -> None:
    """Log one tracker run for each training, such as `sweep-main-dpo`."""
    wanted = run.recipe.report_to
    trackers = [name for name in ([wanted] if isinstance(wanted, str) else wanted) if name != "none"]
    series: Series = {}
    for system in results.systems if trackers else ():
        if system.series and system.step is not None:
            values = {
                "/".join(filter(None, (one.split, one.set, one.method, one.metric))): one.value
                for one in results.figures
                if one.system == system.name and one.value is not None
            }
            series.setdefault(f"sweep-{system.series.strip('/').replace('/', '-')}", []).append((system.step, values))
    if series:
        # accelerate's trackers need its process state, which here would wait for the launch's other processes.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as apart:
            apart.submit(_log, trackers, series, str(run.folder / "logs")).result()


def _log(trackers: list[str], series: Series, folder: str) -> None:
    for name in [name for name in os.environ if name.startswith("ACCELERATE_") or name.endswith(("RANK", "_SIZE"))]:
        del os.environ[name]
    from accelerate import Accelerator
    from accelerate.tracking import get_available_trackers

    if missing := set(trackers) - set(map(str, get_available_trackers())):
        raise UserError(f"The results are saved, but {min(missing)} is not installed; install it, or change report_to.")
    for title, steps in series.items():
        accelerator = Accelerator(cpu=True, log_with=trackers, project_dir=folder)
        accelerator.init_trackers(title)
        for step, values in sorted(steps, key=lambda logged: logged[0]):
            accelerator.log(values, step=step)
        accelerator.end_training()


def sweep(run: Run) -> dict[str, Any]:
    """Evaluate what is new, and write the results."""
    if not run.evaluation_questions:
        raise UserError("The recipe has no questions to evaluate on; add some, or raise questions.test_share.")
    _require_samples(run)
    models = ModelManager(run.recipe.nli)
    found = find_checkpoints(run, models)
    questions = _asked(run, models, found)
    measurements = Measurements(run, models, questions, found.checkpoints)
    measurements.measure()
    outcome: dict[str, Any] = {"checkpoints": len(found.checkpoints), "skipped": list(found.skipped)}
    with main_first() as main:
        if main:
            results = build_results(run, found, measurements)
            folder = write_outputs(run, results, measurements)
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


def _asked(run: Run, models: ModelManager, found: CheckpointSelection) -> list[Question]:
    """Return the unseen questions that fit the base model's context length. The others were never put to it."""
    unseen = unseen_questions(run, found)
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
