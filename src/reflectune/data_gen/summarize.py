"""The `summarize` stage: SFT targets for the training questions, and baselines and controls for the others."""

import logging
from collections import Counter
from collections.abc import Iterator
from typing import Any

from reflectune.data_gen.answers import asked_questions
from reflectune.data_gen.plan import swept_strategies
from reflectune.data_gen.rows import RowWriter, write_training_set
from reflectune.data_gen.sample import require_planned
from reflectune.data_gen.summaries import Written, write_baselines, write_one_pass, write_targets
from reflectune.data_gen.teacher_check import check_teacher
from reflectune.errors import UserError
from reflectune.inference.manager import ModelManager
from reflectune.store.processes import is_main
from reflectune.store.records import SftRow
from reflectune.store.run import Run
from reflectune.summaries.corruptions import donor_questions, with_shares_of
from reflectune.summaries.shares import write_summary

log = logging.getLogger(__name__)
_STRONGER = "name a stronger summarize.summarizer.model, or set summarize.teacher to tally"
_FIXES = {
    "too_long": "lower sample.teacher or shorten the passages, so that the summarizer's prompt fits its window",
    "cut_off": "raise summarize.max_new_tokens",
    "empty": "raise sample.max_new_tokens if the answers were cut off, or name a stronger summarize.summarizer.model",
    "unreadable": _STRONGER,
    "invented": _STRONGER,
}


def summarize(run: Run) -> dict[str, Any]:
    """Write the targets and baselines, and return how many targets were kept and why the others were not."""
    train, evaluated = run.questions.train, run.evaluation_questions
    require_planned(run, [*train, *evaluated])
    models = ModelManager(run.recipe.nli)
    counts = _write_training_set(run, models) if train else {}
    if swept_strategies(run) and (asked := asked_questions(run, evaluated)):
        write_baselines(run, models, run.base, asked)
        write_one_pass(run, models, run.base, asked)
    return counts


def _write_training_set(run: Run, models: ModelManager) -> dict[str, Any]:
    teacher, train = run.teacher, sorted(run.questions.train, key=lambda question: question.key)
    written = write_targets(run, models, train)
    left_out = Counter(target.problem for target in written.values() if target.problem)
    reasons = ", ".join(f"{count} {problem.replace('_', ' ')}" for problem, count in left_out.most_common()) or "none"
    if left_out.total() > len(train) / 2:
        fix = _FIXES[left_out.most_common(1)[0][0]]
        raise UserError(f"Most of the {len(train)} {teacher} summaries cannot be targets ({reasons}); {fix}.")
    targets = {question: target for question, target in written.items() if not target.problem}

    def rows() -> Iterator[SftRow]:
        writer = RowWriter(run)
        for question, text in zip(targets, _target_texts(run, targets), strict=True):
            yield SftRow(**writer.prompt_fields(question), completion=writer.reply(text))

    data = run.sft_data()
    write_training_set(run, "sft", data, rows())
    log.info("%d %s targets in %s; left out: %s.", len(targets), teacher, data.path, reasons)
    counts: dict[str, Any] = {"targets": len(targets), "left_out": dict(left_out)}
    if run.recipe.summarize.style == "shares":
        counts["teacher_check"] = check_teacher(run, models, targets)
        for warning in counts["teacher_check"]["warnings"] if is_main() else ():
            log.warning("%s", warning)
    return counts


def _target_texts(run: Run, targets: Written) -> Iterator[str]:
    """Yield the teacher's summaries or, for the shuffled control, each with another question's shares."""
    options = run.recipe.summarize
    if not options.shuffle_shares:
        yield from (target.text for target in targets.values())
        return
    donors = donor_questions(targets)
    for question, target in targets.items():
        if not (shares := with_shares_of(target.stated or [], targets[donors[question]].stated or [])):
            raise UserError(f"The teacher {run.teacher} states no shares to shuffle; unset summarize.shuffle_shares.")
        yield write_summary(shares, options.style, fixed=run.teacher == "exact")
