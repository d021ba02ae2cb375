"""The `explain` stage: how far a checkpoint's explanations can be trusted, for each question set and overall."""

from dataclasses import asdict
from typing import Any

from reflectune.common import UserError, digest
from reflectune.explanations.analysis import analyse
from reflectune.inference.manager import ModelManager
from reflectune.report.tables import explanation_tables, markdown, markdown_text
from reflectune.scoring.grading import GRADERS, MODEL_GRADERS, grader_identity, grader_name
from reflectune.store.calls import explain_questions
from reflectune.store.files import write_json, write_text
from reflectune.store.migrate import FORMAT
from reflectune.store.run import Run
from reflectune.store.table import main_first

_LOW_COVERAGE = 0.8


def explain(run: Run) -> dict[str, Any]:
    """Write `results.json`, `questions.jsonl` and `tables.md`, and return where they lie and the coverage."""
    recipe, settings = run.recipe, run.recipe.explain
    questions = [question for split in settings.splits for question in getattr(run.questions, split)]
    if not questions:
        raise UserError(f"There are no {' or '.join(settings.splits)} questions; add some, or change explain.splits.")
    graders = sorted({grader_name(question) for question in questions})
    for grader in graders:
        GRADERS.load(grader)
    checkpoint = run.base if settings.checkpoint == "base" else run.adapters.named(settings.checkpoint)
    provenance = {
        "model": run.identity(checkpoint),
        "paraphraser": run.describe(settings.paraphraser or recipe.policy),
        "nli": run.describe(recipe.nli),
        "graders": [grader_identity(grader) for grader in graders],
        "grading_model": run.describe(recipe.grader or recipe.judge) if {*graders} & {*MODEL_GRADERS} else None,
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
            tables = map(markdown, explanation_tables(sets, overall))
            write_text(folder / "tables.md", "\n\n".join([*tables, *map(markdown_text, notes)]) + "\n")
    return {"results": folder.relative_to(run.folder).as_posix(), "questions": len(records), "readable": readable}
