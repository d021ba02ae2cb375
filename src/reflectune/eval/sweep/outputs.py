"""Write a sweep's files."""

import math
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from reflectune.data.files.spreadsheet import write_csv
from reflectune.eval.sweep.confidence_files import save_calibrations
from reflectune.eval.sweep.measure import Measurements
from reflectune.hashing import digest
from reflectune.report.tables import latex, markdown, markdown_text, result_tables
from reflectune.store.atomic import replacing, sole_writer, write_json, write_text
from reflectune.store.results import MetricValue, Results
from reflectune.store.run import Run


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
