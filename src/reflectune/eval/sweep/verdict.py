"""Say in words what a sweep found, and what should make its reader careful. Each warning names the key to change."""

from collections.abc import Iterator, Sequence
from statistics import fmean

from reflectune.confidence.eagle import LOW_DIGIT_MASS
from reflectune.report import evidence
from reflectune.report.conclusion import conclude
from reflectune.report.tables import KIND_NAMES
from reflectune.store.results import QuestionResult, Results

_MANY_CUT_OFF = 0.2
_FEW_FAULTY = 0.02  # of the summaries


def verdict(results: Results, questions: Sequence[QuestionResult] = ()) -> str:
    """Return the conclusion and its evidence."""
    return conclude(results, questions).sentence


def cautions(results: Results, questions: Sequence[QuestionResult] = ()) -> list[str]:
    """Return the warnings, the gravest first. A screen has room for only a few."""
    return [*_of_summaries(results, questions), *_of_the_judge(results, questions), *_of_confidences(results)]


def _of_summaries(results: Results, questions: Sequence[QuestionResult]) -> Iterator[str]:
    if results.split == "dev" and results.runner_up:
        yield "These are the development questions, which chose the best checkpoint, and flatter it; see sweep.splits."
    cut_off = [one.cut_off for one in questions if one.cut_off is not None]
    if cut_off and fmean(cut_off) >= _MANY_CUT_OFF:
        yield f"{fmean(cut_off):.0%} of the base model's answers were cut off; raise sample.max_new_tokens."
    faults = {
        "unreadable": "cannot be read; raise summarize.max_new_tokens if they are cut off, else sft.num_train_epochs",
        "repeated": "name an answer twice; raise sft.num_train_epochs, or lower summarize.max_answers",
    }
    for metric, fault in faults.items():
        figure = results.figure(results.best, metric) if results.best else None
        if figure and figure.low is not None and figure.low > _FEW_FAULTY:
            yield f"{figure.value:.0%} of the summaries of {results.best} {fault}."


def _of_the_judge(results: Results, questions: Sequence[QuestionResult]) -> Iterator[str]:
    if not results.kinds:
        return
    kind, name = results.kinds[0], KIND_NAMES[results.kinds[0]]
    teacher = results.figure(results.teacher, kind)
    limit = results.provenance.get("recipe", {}).get("sweep", {}).get("judge_limit")
    judged = min(results.count(), limit or results.count())
    if (missing := judged - (teacher.n if teacher else 0)) > 0:
        yield (
            f"{missing} of {judged} questions have no {name} score: they have no word to hide, or are too "
            "long for the judge; raise sample.held_out, or lower sample.conditioning."
        )
    lead = evidence.lead_over(results, "greedy", kind)
    if ahead := evidence.controls_that_beat_the_teacher(results, questions):
        yield (
            f"By the {name} score a control beats the teacher beyond its interval ({', '.join(ahead)}); "
            "distrust SelfReflect here, or set judge.model to a larger one."
        )
    elif lead and lead.verdict == "worse":
        yield (
            f"The judge prefers the greedy answer alone to the summaries of {results.best or 'base'}; "
            "read some in the report, and try a larger judge.model."
        )
    yield from _weak_teacher(results)


def _weak_teacher(results: Results) -> Iterator[str]:
    """Sets without a gap shrink the overall one, so that closing it looks like more than it is."""
    wanted = (results.teacher, f"{results.kinds[0]}_gap_closed", results.split)
    gaps = {one.set: one.value for one in results.figures if (one.system, one.metric, one.split) == wanted}
    without = [name for name, value in gaps.items() if value is None]
    if without and results.overall not in without:
        yield (
            f"The teacher does not beat greedy on {', '.join(without)}, so the gap closed over all sets can flatter; "
            "read each set's own table, or leave those out of questions.sets."
        )


def _of_confidences(results: Results) -> Iterator[str]:
    masses = {
        one.system: one.value
        for one in results.figures
        if (one.metric, one.set) == ("digit_mass", results.overall) and one.value is not None
    }
    if low := {name: mass for name, mass in masses.items() if mass < LOW_DIGIT_MASS}:
        name = results.best if results.best in low else next(iter(low))
        others = f", and so do {len(low) - 1} more" * (len(low) > 1)
        yield (
            f"{name} rates with a digit only {low[name]:.0%} of the time{others}, so EAGLE may be noise; "
            "reword confidence.eagle.system, or put likelihood in sweep.confidences."
        )
    if unfitted := [name for name, calibrator in results.calibrators.items() if not calibrator.platt]:
        yield (
            f"Nothing is calibrated for {', '.join(unfitted)}: that takes 10 graded development answers, "
            "some right and some wrong; raise questions.dev_share."
        )
