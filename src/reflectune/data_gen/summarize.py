"""The `summarize` stage: SFT targets for the training questions, and baselines and controls for the others."""

import logging
from collections import Counter
from collections.abc import Iterator
from typing import Any

from reflectune.data_gen.answers import asked_questions
from reflectune.data_gen.inputs import RunInputs
from reflectune.data_gen.plan import swept_strategies
from reflectune.data_gen.reflections import reflection_target, with_shares
from reflectune.data_gen.rows import RowWriter, write_training_set
from reflectune.data_gen.sample import require_planned
from reflectune.data_gen.summaries import Written, own_summaries, write_baselines, write_targets
from reflectune.data_gen.teacher_check import check_teacher
from reflectune.errors import UserError
from reflectune.inference.loading import load_chat
from reflectune.inference.manager import ModelManager
from reflectune.inference.reflection import Layout, reflection_text
from reflectune.inference.replies import StopRules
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
        own_summaries(run, models, run.base, asked)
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

    data = run.sft_data()
    write_training_set(data, (_reflection_rows if run.reflects else _summary_rows)(run, models, targets))
    log.info("%d %s targets in %s; left out: %s.", len(targets), teacher, data.path, reasons)
    counts: dict[str, Any] = {"targets": len(targets), "left_out": dict(left_out)}
    if run.recipe.summarize.style == "shares":
        counts["teacher_check"] = check_teacher(run, models, targets)
        for warning in counts["teacher_check"]["warnings"] if is_main() else ():
            log.warning("%s", warning)
    return counts


def _reflection_rows(run: Run, models: ModelManager, targets: Written) -> Iterator[SftRow]:
    """Yield each question's reflection or, for the shuffled control, the same with another question's shares."""
    writer, donors = RowWriter(run), donor_questions(targets)
    inputs, layout = RunInputs(run, models, run.base), Layout(StopRules(load_chat(run.recipe.policy), None))
    for question in targets:
        listed = reflection_target(question, inputs, layout)
        if run.recipe.summarize.shuffle_shares:
            lent = reflection_target(donors[question], inputs, layout)
            listed = with_shares(question, listed, [one.share for one in lent])
        yield SftRow(**writer.prompt_fields(question), completion=writer.reply(reflection_text(listed)), listed=listed)


def _summary_rows(run: Run, models: ModelManager, targets: Written) -> Iterator[SftRow]:
    """Yield the teacher's summaries or, for the shuffled control, each with another question's shares."""
    options, writer, donors = run.recipe.summarize, RowWriter(run), donor_questions(targets)
    for question, target in targets.items():
        text = target.text
        if options.shuffle_shares:
            if not (shares := with_shares_of(target.stated or [], targets[donors[question]].stated or [])):
                raise UserError(
                    f"The teacher {run.teacher} states no shares to shuffle; unset summarize.shuffle_shares."
                )
            text = write_summary(shares, options.style, fixed=run.teacher == "exact")
        yield SftRow(**writer.prompt_fields(question), completion=writer.reply(text))
