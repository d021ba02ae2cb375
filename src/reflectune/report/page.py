"""The report stage: the last sweep as one HTML page that opens offline, with its plots as files beside it.

People pass the page on, so it holds no secret and no absolute path of the machine that made it.
"""

import base64
import hashlib
import json
import os
import re
import shlex
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

from jinja2 import Environment, StrictUndefined

from reflectune.explanations.analysis import Explanation
from reflectune.report import overview, tables
from reflectune.report.conclusion import conclude
from reflectune.report.plots import draw_plots
from reflectune.store.checkpoints import scrubbed
from reflectune.store.files import write_text
from reflectune.store.records import Outcome, QuestionResult, Results, last_sweep, read_question_results, read_results
from reflectune.store.run import Run
from reflectune.store.table import is_main
from reflectune.summaries.shares import format_percent, with_whole_percents

_DIGITS = 5  # more than the page shows, and a third of the bytes of a full float
_FOLDERS = re.compile(r"(?<![\w.:/])/(?:[^\s/]+/)+")  # all of an absolute path but its last part


def report(run: Run) -> dict[str, Any]:
    """Write `report/index.html` and `report/plots/` in the run folder."""
    sweep, page = last_sweep(run.folder), run.folder / "report" / "index.html"
    if is_main():
        write_report(sweep, page, run.folder)
    return {"page": str(page)}


def write_report(sweep: Path, page: Path, folder: Path) -> None:
    """Write a sweep's page, and its plots into `plots/` beside it. Its commands are about the run in `folder`."""
    results, questions = read_results(sweep), list(read_question_results(sweep))
    # Commands are typed where the run was started if that holds its folder, and else in the folder itself.
    here = Path.cwd() if folder.absolute().is_relative_to(Path.cwd()) and Path.cwd().name else folder.absolute()
    steps = [
        (step.purpose, shlex.join(["reflectune", *step.typed_in(here, relative=True)]))
        for step in overview.next_steps(results, conclude(results, questions), folder)
        if not any(_is_absolute(word, here) for word in step.words)
    ]
    results = _without_local_paths(results, questions, folder)
    focus, script = tables.checkpoint_in_focus(results), _resource("page.js")
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    html = environment.from_string(_resource("page.html")).render(
        title=folder.resolve().name,
        results=results,
        focus=focus,
        conclusion=conclude(results, questions),
        steps=steps,
        in_the_run_folder=here == folder.absolute(),
        warnings=overview.warnings_in_order(results),
        examples=overview.examples(results, questions, focus),
        overview=overview.overview_tables(results),
        percent=format_percent,
        plots=draw_plots(results, questions, page.parent / "plots"),
        tables=tables.result_tables(results),
        confidences=tables.CONFIDENCES,
        questions=_question_list(results, questions, focus),
        provenance=json.dumps(results.provenance, indent=2, ensure_ascii=False),
        style=_resource("page.css"),
        script=script,
        script_digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    write_text(page, html)


def _is_absolute(word: str | Path, here: Path) -> bool:
    """A way from `here` that leads through the root folder spells out an absolute path too."""
    if isinstance(word, Path):
        return not Path(os.path.commonpath([word.absolute(), here])).name
    return _FOLDERS.search(word) is not None


def _resource(name: str) -> str:
    return files("reflectune.report").joinpath(name).read_text(encoding="utf-8")


def _without_local_paths(results: Results, questions: Sequence[QuestionResult], folder: Path) -> Results:
    """Checkpoints from elsewhere and plug-ins are named by paths. Call their folders `local`, in `questions` too."""
    names = {*results.skipped, *(one.name for one in results.systems), *(one.method or "" for one in results.figures)}
    parents = sorted({str(Path(name).parent) for name in names if Path(name).is_absolute()} - {"/"})
    labels = {parent: f"local-{number}" if number > 1 else "local" for number, parent in enumerate(parents, 1)}
    labels[str(folder.resolve())] = folder.resolve().name

    def hidden(value: Any) -> Any:
        if isinstance(value, dict):
            return {hidden(key): hidden(one) for key, one in value.items()}
        if isinstance(value, list):
            return [hidden(one) for one in value]
        for path in sorted(labels, key=len, reverse=True) if isinstance(value, str) and "/" in value else ():
            value = re.sub(rf"(?<![\w.]){re.escape(path)}(?![\w.-])", labels[path], value)
        return value

    for question in questions if parents else ():
        question.outcomes = {hidden(name): one for name, one in question.outcomes.items()}
        for outcome in question.outcomes.values():
            outcome.confidence = hidden(outcome.confidence)
    public = Results.model_validate(
        hidden(results.model_dump(mode="json", exclude={"provenance"})) | {"provenance": {}}
    )
    public.provenance = scrubbed(results.provenance) | {"questions": results.provenance["questions"]}
    public.skipped = {name: _FOLDERS.sub("", cause) for name, cause in public.skipped.items()}
    return public


def _question_list(results: Results, questions: Sequence[QuestionResult], focus: str) -> dict[str, Any]:
    """Return what page.js draws the list from. The checkpoint in focus is the first system."""
    kind, method = results.kinds[0] if results.kinds else "as_written", tables.leading_confidence(results) or "eagle"
    kinds = {one.name: one.kind for one in results.systems if not one.seeds}
    order = list(dict.fromkeys([focus, *kinds]))

    def shown(question: QuestionResult, system: str) -> dict[str, Any]:
        outcome, teacher = (question.outcomes.get(name, Outcome()) for name in (system, results.teacher))
        fit = "uninformative" if tables.is_uninformative(results, system, method) else "calibrated"
        scored = outcome.share_score is not None and teacher.share_score is not None and outcome is not teacher
        named = overview.named_answers(question, outcome)
        values = {
            "text": outcome.summary and with_whole_percents(outcome.summary.text),
            "named": [(name, round(said, 2), true and round(true, 2)) for name, said, true in named] or None,
            "problem": outcome.summary and outcome.summary.problem,
            "shortfall": (teacher.share_score or 0) - (outcome.share_score or 0) if scored else None,
            "gain": None if system == "greedy" else outcome.gain.get(kind),
            "answer": outcome.answer,
            "correct": outcome.correct,
            "confidence": overview.confidence_of(outcome, method),
            "fit": None if outcome.confidence.get(tables.fitted_name(method)) is None else fit,
            "explanation": outcome.explanation and _explanation(outcome.explanation, question.question),
        }
        return {
            key: round(one, _DIGITS) if type(one) is float else one for key, one in values.items() if one is not None
        }

    rows = [
        one.model_dump(include={"question", "set", "split", "accepted"})
        | {"bars": overview.answer_bars(one.sampled, one.cut_off), "outcomes": [shown(one, name) for name in order]}
        for one in questions
    ]
    systems = [{"name": name, "kind": kinds[name]} for name in order]
    return {"systems": systems, "method": method, "split": results.split, "questions": rows}


def _explanation(stored: dict[str, Any], question: str) -> dict[str, Any]:
    """Return each kind that was asked for. One that could not be read has its text alone."""
    explanation = Explanation.model_validate(stored)
    shown: dict[str, Any] = {}
    for kind, reference in (("words", explanation.words), ("chain", explanation.chain)):
        if reference:
            names = ("model_probing", "sample_probing", "verbalized", "faithfulness")
            figures = {name.replace("_", " "): explanation.figures.get(f"{kind}_{name}") for name in names}
            shown[kind] = {"figures": figures} if reference.readable else {"unread": reference.text}
    if explanation.words and explanation.words.readable:
        named = "|".join(map(re.escape, sorted(filter(None, explanation.words.words), key=len, reverse=True))) or "(?!)"
        # The pieces join to the question again, and every second one is an important word.
        pieces = re.split(rf"(?<!\w)(?<!\d[.,])({named})(?!\w|[.,]\d)", question, flags=re.IGNORECASE)
        shown["words"] |= {"named": explanation.words.words, "pieces": pieces}
    if explanation.chain and explanation.chain.readable:
        steps = [(step.text, step.agreement) for step in explanation.chain.steps]
        shown["chain"] |= {"steps": steps, "answer": explanation.chain.answer}
    return shown
