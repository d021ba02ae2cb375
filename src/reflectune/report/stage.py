"""The report stage: the last sweep as one HTML page that opens offline, with its plots as files beside it."""

import base64
import hashlib
import json
from importlib.resources import files
from pathlib import Path
from typing import Any

from jinja2 import Environment, StrictUndefined

from reflectune.report.conclusion import conclude
from reflectune.report.next_steps import next_steps
from reflectune.report.overview import checkpoint_in_focus, examples, overview_table, warnings_in_order
from reflectune.report.pictures import pictures_of, save
from reflectune.report.questions import question_list
from reflectune.report.tables import tables_by_set
from reflectune.store.atomic import write_text
from reflectune.store.processes import is_main
from reflectune.store.results import last_sweep, read_question_results, read_results
from reflectune.store.run import Run
from reflectune.summaries.shares import format_percent


def report(run: Run) -> dict[str, Any]:
    """Write `report/index.html` and `report/plots/` in the run folder."""
    sweep, page = last_sweep(run.folder), run.folder / "report" / "index.html"
    if is_main():
        write_report(sweep, page, run.folder)
    return {"page": str(page)}


def write_report(sweep: Path, page: Path, folder: Path) -> None:
    """Write a sweep's page, and its plots into `plots/` beside it. Its commands are about the run in `folder`."""
    results, questions = read_results(sweep), list(read_question_results(sweep))
    focus, conclusion = checkpoint_in_focus(results), conclude(results, questions)
    pictures = pictures_of(sweep)
    save(pictures, page.parent / "plots")
    script = _resource("page.js")
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    html = environment.from_string(_resource("page.html")).render(
        title=folder.resolve().name,
        results=results,
        focus=focus,
        conclusion=conclusion,
        steps=next_steps(results, conclusion, folder),
        warnings=warnings_in_order(results, focus),
        examples=examples(results, questions, focus),
        overview=overview_table(results),
        percent=format_percent,
        pictures=pictures,
        tables=tables_by_set(results),
        questions=question_list(results, questions, focus),
        provenance=json.dumps(results.provenance, indent=2, ensure_ascii=False),
        style=_resource("page.css"),
        script=script,
        script_digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    write_text(page, html)


def _resource(name: str) -> str:
    return files("reflectune.report").joinpath(name).read_text(encoding="utf-8")
