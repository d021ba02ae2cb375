"""The `explain` stage: how far a checkpoint's explanations can be trusted, for each question set and overall."""

import logging
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from reflectune.console import printable
from reflectune.errors import UserError
from reflectune.explanations.analysis import Analysis, KindAnalysis, analyse
from reflectune.hashing import digest
from reflectune.inference.manager import ModelManager
from reflectune.scoring.grading import check_grader, grader_identity, grader_name
from reflectune.stats.intervals import Estimate
from reflectune.store.atomic import write_json, write_text
from reflectune.store.explanations import explain_questions
from reflectune.store.manifest import FORMAT
from reflectune.store.processes import main_first
from reflectune.store.run import Run

log = logging.getLogger(__name__)
_TITLES = {"words": "Token importance", "chain": "Chain of thought"}
_LOW_COVERAGE = 0.8


def explain(run: Run) -> dict[str, Any]:
    """Write `results.json` and `questions.jsonl`, print the tables, and return where they lie and the coverage."""
    recipe, settings = run.recipe, run.recipe.explain
    questions = [question for split in dict.fromkeys(settings.splits) for question in getattr(run.questions, split)]
    if not questions:
        raise UserError(f"There are no {' or '.join(settings.splits)} questions; add some, or change explain.splits.")
    graders = sorted({grader_name(question) for question in questions})
    for grader in graders:
        check_grader(grader)
    checkpoint = run.base if settings.checkpoint == "base" else run.adapters.named(settings.checkpoint)
    provenance = {
        "model": run.identity(checkpoint),
        "paraphraser": run.describe(settings.paraphraser or recipe.policy),
        "nli": run.describe(recipe.nli),
        "graders": [grader_identity(grader) for grader in graders],
        "grading_model": run.describe(recipe.grader or recipe.judge) if "model" in graders else None,
        "explain": settings.model_dump(mode="json", exclude={"checkpoint", "paraphraser", "batch_size"}),
        "seed": recipe.seed,
        "questions": digest([asdict(question) for question in questions]),
    }
    records = list(explain_questions(run, ModelManager(recipe.nli), checkpoint, questions).values())

    overall = analyse(records, settings.kinds, recipe.seed)
    readable = {kind: found.readable.value or 0.0 for kind, found in overall.kinds.items()}
    notes = [
        f"Only {share:.0%} of the {kind} references could be read, and the figures describe those alone; "
        f"raise explain.{kind}_tokens if they were cut off."
        for kind, share in readable.items()
        if share < _LOW_COVERAGE
    ]
    if checkpoint.model.server and "words" in settings.kinds:
        notes.append("The erasure check needs local weights, so it is absent for a model behind a server.")
    folder = run.folder / "explanations" / f"results-{digest(provenance)}"
    with main_first() as main:
        if main:
            sets = {
                name: analyse([record for record in records if record.set == name], settings.kinds, recipe.seed)
                for name in dict.fromkeys(record.set for record in records)
            }
            results = {
                "format": FORMAT,
                "checkpoint": checkpoint.name,
                "notes": notes,
                "overall": asdict(overall),
                "sets": {name: asdict(analysis) for name, analysis in sets.items()},
                "provenance": provenance,
            }
            write_text(folder / "questions.jsonl", "".join(f"{record.model_dump_json()}\n" for record in records))
            write_json(folder / "results.json", results)
            shown = [*sets.items(), *([("All sets, compared within each", overall)] if len(sets) > 1 else [])]
            print(printable("\n\n".join([*(_section(*pair) for pair in shown), *notes])))
            log.info("The figures and each question's explanations are in %s.", folder)
    return {"results": folder.relative_to(run.folder).as_posix(), "questions": len(records), "readable": readable}


def _section(title: str, analysis: Analysis) -> str:
    dropped = ", ".join(f"{cause} {count}" for cause, count in analysis.paraphrases_dropped.items()) or "none"
    parts = [
        f"## {title}: {analysis.questions} questions",
        f"Paraphrases kept: {analysis.paraphrases_kept}. Dropped: {dropped}.",
    ]
    for kind, found in analysis.kinds.items():
        parts += [f"{_TITLES[kind]}: {_coverage(found)}", _markdown(_rows(found))]
    return "\n\n".join(parts)


def _coverage(found: KindAnalysis) -> str:
    samples, paraphrased = (f"{count['read']} of {count['asked']}" for count in (found.samples, found.paraphrased))
    return (
        f"readable {_cell(found.readable)}; accuracy {_cell(found.accuracy)}.\n"
        f"Read {samples} samples, and {paraphrased} explanations of paraphrases."
    )


def _rows(found: KindAnalysis) -> list[list[str]]:
    """Lay out the figures that rest on rank agreement. Their twins by feature agreement are in the JSON."""
    measures = [name for name in found.faithfulness if not name.endswith("_feature")]
    rows = [["Figure", "Mean", *(f"Spearman with {name}" for name in measures), "AUROC for correctness"]]
    for name, one in found.confidences.items():
        if not name.endswith("_feature"):
            rows.append([name, *map(_cell, [one.mean, *(one.spearman[measure] for measure in measures), one.auroc])])
    return rows + [[name, _cell(found.faithfulness[name]), *[""] * (len(measures) + 1)] for name in measures]


def _cell(estimate: Estimate) -> str:
    value = "undefined" if estimate.value is None else f"{estimate.value:.2f}"
    interval = "" if estimate.low is None else f" ({estimate.low:.2f}, {estimate.high:.2f})"
    return f"{value}{interval} n={estimate.n}"


def _markdown(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
