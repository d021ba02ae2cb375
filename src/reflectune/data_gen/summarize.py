"""The `summarize` stage: SFT targets for the training questions, and baselines and controls for the others."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from reflectune.data.questions.question import Question
from reflectune.data_gen.rows import RowWriter
from reflectune.data_gen.summaries import write_baselines, write_one_pass, write_sample_summaries, write_tallies
from reflectune.errors import UserError
from reflectune.inference.manager import ModelManager
from reflectune.store.processes import main_first
from reflectune.store.records import SftRow, Summaries, key_of
from reflectune.store.run import Run
from reflectune.store.table import Table
from reflectune.summaries import strategies
from reflectune.summaries.shares import write_summary

log = logging.getLogger(__name__)
_STRONGER = "name a stronger summarize.summarizer.model, or set summarize.teacher to tally"
_CURES = {
    "too_long": "lower sample.teacher or shorten the passages, so that the summarizer's prompt fits its window",
    "cut_off": "raise summarize.max_new_tokens",
    "empty": "raise sample.max_new_tokens if the answers were cut off, or name a stronger summarize.summarizer.model",
    "unreadable": _STRONGER,
    "invented": _STRONGER,
}


def summarize(run: Run) -> dict[str, Any]:
    """Write what is missing, and return how many targets were kept and why the others were not."""
    recipe, train, evaluated = run.recipe, run.questions.train, run.evaluation_questions
    for table in (run.samples("teacher"), run.samples("greedy")):
        table.require(map(key_of, [*train, *evaluated]))
    models = ModelManager(recipe.nli)
    counts = _write_targets(run, models) if train else {}
    if "selfreflect" in recipe.sweep.columns:
        write_baselines(run, models, run.base, evaluated)
        write_one_pass(run, models, run.base, evaluated)
    return counts


def _write_targets(run: Run, models: ModelManager) -> dict[str, Any]:
    teacher, train = run.recipe.summarize.teacher, run.questions.train
    write_tallies(run, models, run.base, train)  # for `hedged_greedy`
    targets = write_tallies(run, models, run.base, train, rounded=True)  # `pairs` needs these under either teacher
    if teacher == "sample_and_summarize":
        targets = write_sample_summaries(run, models, run.base, train)
    problems = {question.key: targets[key_of(question)].summaries[0].problem for question in train}
    left_out = Counter(problem for problem in problems.values() if problem)
    reasons = ", ".join(f"{count} {problem.replace('_', ' ')}" for problem, count in left_out.most_common()) or "none"
    if left_out.total() > len(train) / 2:
        cure = _CURES[left_out.most_common(1)[0][0]]
        raise UserError(f"Most of the {len(train)} {teacher} summaries cannot be targets ({reasons}); {cure}.")

    data = run.sft_data()
    with main_first() as main:
        if main and not data.path.exists():
            rows, sound = RowWriter(run), [question for question in train if not problems[question.key]]
            data.write_whole(
                SftRow(**rows.prompt_fields(question), completion=rows.reply(text))
                for question, text in zip(sound, _target_texts(run, targets, sound), strict=True)
            )
    log.info("%d %s targets in %s; left out: %s.", len(train) - left_out.total(), teacher, data.path, reasons)
    return {"targets": len(train) - left_out.total(), "left_out": dict(left_out)}


def _target_texts(run: Run, targets: Table[Summaries], questions: Sequence[Question]) -> Iterator[str]:
    """Yield the teacher's summaries or, for the shuffled control, each with another question's shares."""
    options = run.recipe.summarize
    donors = strategies.donor_questions(questions) if options.shuffle_shares else {}
    for question in questions:
        own = targets[key_of(question)].summaries[0]
        if options.shuffle_shares:
            other = targets[key_of(donors[question])].summaries[0]
            yield write_summary(strategies.with_shares_of(own.stated or [], other.stated or []), options.style)
        else:
            yield own.text
