"""The report stage: the last sweep as one HTML page that opens offline, with its plots as files beside it."""

import base64
import hashlib
import json
import re
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

from jinja2 import Environment, StrictUndefined

from reflectune.explanations.analysis import Explanation
from reflectune.report.conclusion import conclude
from reflectune.report.overview import (
    answer_bars,
    checkpoint_in_focus,
    confidence_of,
    examples,
    next_steps,
    overview_table,
    warnings_in_order,
)
from reflectune.report.plots import pictures_of, save
from reflectune.report.tables import fitted_name, is_uninformative, leading_confidence, tables_by_set
from reflectune.settings.stages import ScoreKind
from reflectune.store.files import write_text
from reflectune.store.records import Outcome, QuestionResult, Results, last_sweep, read_question_results, read_results
from reflectune.store.run import Run
from reflectune.store.table import is_main
from reflectune.summaries.shares import Share, format_percent

_DIGITS = 5  # more than the page shows, and a third of the bytes of a full float


def question_list(results: Results, questions: Sequence[QuestionResult], focus: str) -> dict[str, Any]:
    """Return the questions, worst first for `focus`.

    By how far its share score falls below the teacher's, else by its gain, else by confidence in a wrong answer.
    """
    kind, method = results.kinds[0] if results.kinds else "as_written", leading_confidence(results)

    def badness(question: QuestionResult) -> tuple[float, float, bool, float]:
        outcome, teacher = (question.outcomes.get(name, Outcome()) for name in (focus, results.teacher))
        shortfall = -2 if outcome.share_score is None else (teacher.share_score or 0) - outcome.share_score
        gain, confidence, wrong = outcome.gain.get(kind), confidence_of(outcome, method) or 0, outcome.correct is False
        return shortfall, -2 if gain is None else -gain, wrong, confidence if wrong else -confidence

    kinds = {one.name: one.kind for one in results.systems if not one.seeds}
    leading = [name for name in dict.fromkeys([focus, results.teacher]) if name in kinds]
    order = [*leading, *(name for name in kinds if name not in leading)]
    fits = {name: "uninformative" if is_uninformative(results, name, method) else "calibrated" for name in order}
    return {
        "systems": [{"name": name, "kind": kinds[name]} for name in order],
        "leading": len(leading),
        "method": method or "eagle",
        "questions": [
            {
                "question": one.question,
                "set": one.set,
                "split": one.split,
                "accepted": one.accepted,
                "sampled": _bars(one.sampled),
                "unnamed": [(name, round(percent, 1)) for name, percent in answer_bars(one)[len(one.sampled) :]],
                "outcomes": [
                    _outcome(one.outcomes.get(name), kind, method, fits[name], one.question) for name in order
                ],
            }
            for one in sorted(questions, key=badness, reverse=True)
        ],
    }


def _outcome(
    outcome: Outcome | None, kind: ScoreKind, method: str | None, fit: str, question: str
) -> dict[str, Any] | None:
    if outcome is None:
        return None
    summary = outcome.summary
    values = {
        "text": summary and summary.text,
        "stated": _bars(summary.stated) if summary and summary.stated else None,
        "problem": summary and summary.problem,
        "shares": outcome.share_score,
        "gain": outcome.gain.get(kind),
        "answer": outcome.answer,
        "correct": outcome.correct,
        "confidence": confidence_of(outcome, method),
        "fit": None if outcome.confidence.get(fitted_name(method or "eagle")) is None else fit,
        "explanation": outcome.explanation and _explanation(Explanation.model_validate(outcome.explanation), question),
    }
    return {
        name: round(one, _DIGITS) if isinstance(one, float) else one for name, one in values.items() if one is not None
    }


def _explanation(explanation: Explanation, question: str) -> dict[str, Any]:
    """Return each kind that was asked for. One that could not be read has its text alone."""
    shown: dict[str, Any] = {}
    for kind, reference in (("words", explanation.words), ("chain", explanation.chain)):
        if reference:
            names = ("model_probing", "sample_probing", "verbalized", "faithfulness")
            figures = {name.replace("_", " "): explanation.figures.get(f"{kind}_{name}") for name in names}
            shown[kind] = {"figures": figures} if reference.readable else {"unread": reference.text}
    if explanation.words and explanation.words.readable:
        shown["words"] |= {"named": explanation.words.words, "pieces": _highlighted(question, explanation.words.words)}
    if explanation.chain and explanation.chain.readable:
        steps = [(step.text, step.agreement) for step in explanation.chain.steps]
        shown["chain"] |= {"steps": steps, "answer": explanation.chain.answer}
    return shown


def _highlighted(question: str, words: Sequence[str]) -> list[str]:
    """Cut the question into pieces that join to it again. Every second piece is an important word."""
    named = "|".join(re.escape(word) for word in sorted(filter(None, words), key=len, reverse=True)) or "(?!)"
    return re.split(rf"(?<!\w)(?<!\d[.,])({named})(?!\w|[.,]\d)", question, flags=re.IGNORECASE)


def _bars(shares: Sequence[Share]) -> list[tuple[str, float]]:
    return [(share.answer, round(share.percent, 1)) for share in shares]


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
