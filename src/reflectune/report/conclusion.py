"""A sweep's conclusion and its warnings. Each claims only what an interval supports, and comes with its advice."""

import math
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, median
from typing import Literal

from reflectune.confidence.eagle import LOW_DIGIT_MASS
from reflectune.data.question import Question
from reflectune.report.tables import KIND_NAMES, METRICS, SPLIT_NAMES, leading_confidence
from reflectune.stats.intervals import paired_difference, proportion
from reflectune.store.checkpoints import trainer_of
from reflectune.store.records import Comparison, Outcome, QuestionResult, Results, Summary

ENOUGH_FOR_COLLAPSE = 10  # questions
_POWER = (1.96 + 0.84) / 1.96  # a lead of this many half intervals is found four times in five
_FOUR_IN_FIVE = 0.8


def subject_of(results: Results) -> str:
    """Return the system that the conclusion is about: the mean over seeds, else the best checkpoint."""
    return results.subject or results.best or "base"


def shuffled_controls(results: Results) -> list[str]:
    """Return the controls that are trained adapters. One with several seeds counts once, as their mean."""
    averaged = {name for one in results.systems for name in one.seeds}
    return [one.name for one in results.systems if one.kind == "control" and one.folder and one.name not in averaged]


def training_of(name: str) -> tuple[str, str]:
    """Return the variant and the trainer of a checkpoint, such as `main` and `sft` for `main/sft-seed1/step-20`."""
    series = Path(re.sub(r"/((step|checkpoint)-\d+|final)/?$", "", name))
    return series.parent.as_posix(), trainer_of(series)


def value_of(results: Results, system: str, metric: str) -> float | None:
    """Return a metric of all sets on the reported split."""
    figure = results.figure(system, metric)
    return figure.value if figure else None


def lead_over(results: Results, baseline: str, metric: str, system: str | None = None) -> Comparison | None:
    """Return a paired difference from a baseline over all sets, by default the subject's."""
    wanted = (results.overall, system or subject_of(results), baseline, metric)
    return next((one for one in results.comparisons if (one.set, one.system, one.against, one.metric) == wanted), None)


def questions_needed(lead: Comparison, smallest: float) -> int | None:
    """Estimate how many questions would put a lead of the size seen above 0, or else below `smallest`."""
    if lead.value is None or lead.low is None or lead.high is None:
        return None
    needed = lead.n * (_POWER * (lead.high - lead.low) / 2 / max(lead.value, smallest - lead.value)) ** 2
    needed = max(needed, 2 * lead.n, 50)  # an estimate from few questions is rough, so never advise a small step
    step = 10 ** int(math.log10(needed)) / 2
    return int(math.ceil(needed / step) * step)


def seeds_disagree(results: Results, lead: Comparison) -> bool:
    """Tell whether most of a lead's uncertainty comes from the seeds, which more questions would not lessen."""
    own = lead_over(results, lead.against, lead.metric, results.best)
    if own is None or own.low is None or own.high is None or lead.low is None or lead.high is None:
        return False
    return (lead.high - lead.low) ** 2 > 2 * (own.high - own.low) ** 2


def controls_that_beat_the_teacher(results: Results, questions: Sequence[QuestionResult]) -> list[str]:
    """Return the controls that the judge prefers to the teacher beyond a paired interval, by the deciding score."""
    reported = [one.outcomes for one in questions if one.split == results.split]

    def gains(system: str) -> list[float | None]:
        return [one[system].gain.get(results.kinds[0]) if system in one else None for one in reported]

    # Pasted samples hold all that the teacher does, so a sound judge may prefer them.
    controls = [one.name for one in results.systems if one.kind == "control" and one.name != "concatenate"]
    leads = {name: paired_difference(gains(name), gains(results.teacher)) for name in controls if results.kinds}
    return [name for name, lead in leads.items() if lead.low is not None and lead.low > 0]


def collapse_of(results: Results, questions: Sequence[QuestionResult], system: str) -> str | None:
    """Say how a system's summaries are all alike, where the teacher's are not: in their text, or in their shares."""

    def commonest(name: str, part: Callable[[Summary], Hashable]) -> tuple[int, int]:
        outcomes = (one.outcomes.get(name) for one in questions if one.split == results.split)
        parts = [part(one.summary) for one in outcomes if one and one.summary]
        return max(Counter(filter(None, parts)).values(), default=0), len(parts)

    tests: list[tuple[str, float, Callable[[Summary], Hashable]]] = [
        ("are one and the same text", 0.5, lambda summary: summary.text),
        ("state the very same shares", _FOUR_IN_FIVE, lambda summary: tuple(s.percent for s in summary.stated or ())),
    ]
    for alike, most, part in tests:
        (same, total), (teachers, taught) = commonest(system, part), commonest(results.teacher, part)
        if total >= ENOUGH_FOR_COLLAPSE and same > most * total:
            low = proportion([index < same for index in range(total)]).low or 0
            if not taught or low > teachers / taught:
                return f"{same} of its {total} summaries {alike}"
    return None


Kind = Literal["ship", "style", "too_few", "judge", "collapsed", "control", "untrained", "unscored"]

FEWEST = 30  # questions. Below this a bootstrap has not seen the rare large losses, so nothing is concluded.
WORTHWHILE = 0.1  # of the way from style to the teacher: a lead that is surely smaller counts as none
_JUDGE_HAD_ITS_CHANCE = 100  # questions
_PLAIN_NAMES = {"hedged_greedy": "hedged", "repeated_greedy": "repeated-answer"}
_TRAIN_MORE = "Train on more questions (questions.source, questions.limit) or longer (sft.num_train_epochs)."


@dataclass(frozen=True)
class Conclusion:
    """A finding in a few words, the evidence for it, and what to do."""

    kind: Kind
    headline: str
    evidence: str
    advice: str
    needed: int | None = None  # questions, where there were too few
    sweep_with: tuple[str, str] | None = None  # a recipe key and its value, where another sweep would settle it

    @property
    def sentence(self) -> str:
        """What `Results.verdict` holds."""
        return f"{self.headline} {self.evidence}".strip()


def conclude(results: Results, questions: Sequence[QuestionResult] = ()) -> Conclusion:
    """Conclude by skill where the sweep has the share score, and else by the judge. Collapse needs `questions`."""
    best = results.best
    by_skill = any(one.metric == "share_score" for one in results.figures)
    if best is None or not (by_skill or results.kinds):
        return _without_a_checkpoint(results, scored=by_skill or bool(results.kinds))
    found = _by_skill(results, best) if by_skill else _by_judge(results, questions, best)
    if found.kind == "ship" and by_skill:  # one summary for all cannot beat the controls' share score
        return found
    unreadable = results.figure(best, "unreadable")
    if unreadable and unreadable.low is not None and unreadable.low > 0.5:
        said = f"{METRICS['unreadable'].phrase(unreadable)} of its summaries cannot be read."
        advice = f"{_TRAIN_MORE} If they are cut off, raise summarize.max_new_tokens."
        return Conclusion("style", f"Do not ship {best}: it has not yet learned even the style.", said, advice)
    if alike := collapse_of(results, questions, best):
        _, trainer = training_of(best)
        advice = f"Lower {trainer}.learning_rate; if the SFT checkpoint's are alike too, raise sft.num_train_epochs."
        advice = advice if trainer in ("dpo", "grpo") else _TRAIN_MORE
        return Conclusion("collapsed", f"Do not ship {best}: its summaries have collapsed to one.", f"{alike}.", advice)
    return found


def _by_skill(results: Results, best: str) -> Conclusion:
    skill = results.figure(subject_of(results), "skill")
    if skill is None or skill.value is None:
        said = f"On {_questions(results)} even the teacher does not beat the hedged control, so skill is undefined."
        return _too_few(results, best, said, None)
    swept = [one.name for one in results.systems if one.name in ("hedged_greedy", "length", "borrowed")]
    controls = [*swept, *shuffled_controls(results)]
    said = f"On {_questions(results)} its skill{_over_seeds(results)} is {METRICS['skill'].phrase(skill)}"
    return _against(results, best, controls, ("skill", "share_score"), WORTHWHILE, said)


def _by_judge(results: Results, questions: Sequence[QuestionResult], best: str) -> Conclusion:
    kind = results.kinds[0]
    shown = METRICS[f"{kind}_gain"]
    teacher, gain = (results.figure(one, f"{kind}_gain") for one in (results.teacher, subject_of(results)))
    headline = f"The judge cannot tell whether {best} worked."
    advice = "Ship nothing yet. Check the judge, and if it fails, set judge.model to a larger one."
    if teacher is None or teacher.value is None or gain is None or gain.value is None:
        return Conclusion("judge", headline, "No question has a SelfReflect score.", advice)
    scored = f"On {gain.n:,} {SPLIT_NAMES[results.split]} questions"
    said = f"{scored} its SelfReflect gain{_over_seeds(results)} is {shown.phrase(gain)}"
    if gain.n < FEWEST or teacher.low is None or teacher.high is None:
        return _too_few(results, best, f"{said}.", None)
    if ahead := controls_that_beat_the_teacher(results, questions):
        said = f"{scored} it prefers a control ({ahead[0]}) to the teacher's faithful summary."
        return Conclusion("judge", headline, said, advice)
    if teacher.low <= 0:
        said = f"{scored} even the teacher gains only {shown.phrase(teacher)} over the greedy answer."
        if teacher.high <= 0 or teacher.n >= _JUDGE_HAD_ITS_CHANCE:
            return Conclusion("judge", headline, said, advice)
        return _too_few(results, best, said, None)
    layout = ["repeated_greedy"] * (kind == "as_written" and "repeated_greedy" in {s.name for s in results.systems})
    controls = ["greedy", "hedged_greedy", "borrowed", *layout, *shuffled_controls(results)]
    found = _against(results, best, controls, (kind,), WORTHWHILE * teacher.value, said)
    if found.kind == "ship" and kind == "neutral":  # the judge reads which answers are named, and hardly their shares
        advice = "Ship nothing yet. Sweep with shares in sweep.columns, which tests them without a judge."
        return Conclusion("judge", headline, f"{said}, but a gain can be style alone.", advice, None, _columns(results))
    if found.kind == "ship" and not layout:
        advice = "Ship nothing yet. Sweep with repeated_greedy in summarize.baselines, which shows what layout earns."
        needs = ("summarize.baselines", "[repeated_greedy]")
        return Conclusion("judge", headline, f"{said}, but that may be layout alone.", advice, None, needs)
    return found


def _against(
    results: Results, best: str, controls: list[str], metrics: tuple[str, ...], smallest: float, said: str
) -> Conclusion:
    """Ship what beats every control. Call it style only where a worthwhile lead over one is ruled out."""
    leads = {name: lead_over(results, name, metrics[0]) for name in controls}
    known = [one for one in leads.values() if one and one.low is not None and one.high is not None]
    if len(known) < len(controls):
        return _too_few(results, best, f"{said}, and it could not be compared with every control.", None)

    def beaten(lead: Comparison) -> bool:
        every = (lead_over(results, lead.against, metric) for metric in metrics)
        return all(one and one.verdict == "better" for one in every)

    unbeaten = [one for one in known if not beaten(one)]
    closest = min(unbeaten or known, key=lambda one: (one.high if unbeaten else one.low) or 0)
    shown = METRICS.get(f"{metrics[0]}_gain") or METRICS[metrics[0]]
    lead = f"its lead over {_plainly(results, closest.against)} is {shown.phrase(closest, difference=True)}"
    said = f"{said}, and {lead}."
    undecided = unbeaten and (closest.high or 0) >= smallest
    if undecided and seeds_disagree(results, closest):
        advice = f"Ship nothing yet. The seeds disagree, so add some to {training_of(best)[1]}.seeds."
        return Conclusion("too_few", f"Too few seeds to tell whether {best} worked.", said, advice)
    if undecided or closest.n < FEWEST:
        needed = [questions_needed(one, smallest) or 0 for one in unbeaten or known]
        return _too_few(results, best, said, max(needed))
    if unbeaten:
        why = "it does not beat a control" if _follows_the_truth(results) else "it learned only the style"
        return Conclusion("style", f"Do not ship {best}: {why}.", said, _TRAIN_MORE)
    if results.split == "dev":
        headline = f"{best} beats every control, but only on the questions that chose it."
        advice = "Ship it if the test questions agree: put test in sweep.splits, and keep questions.test_share above 0."
        return Conclusion("too_few", headline, said, advice, None, ("sweep.splits", "[dev,test]"))
    if shuffled_controls(results):
        advice = "It beats every control, the shuffled one included. Try it, then publish it."
        return Conclusion("ship", f"Ship {best}: the training worked.", said, advice)
    advice = "Try it and publish it. Train the shuffled control before you claim that the model looks inward."
    return Conclusion("ship", f"Ship {best}: the training worked.", f"{said} No shuffled control was run.", advice)


def _follows_the_truth(results: Results) -> bool:
    """Tell whether the shares rank questions better than any control's, so that "only the style" would be unfair."""
    own = results.figure(subject_of(results), "share_spearman")
    controls = (value_of(results, s.name, "share_spearman") for s in results.systems if s.kind == "control")
    return own is not None and own.low is not None and own.low > max([0, *filter(None, controls)])


def _too_few(results: Results, best: str, said: str, needed: int | None) -> Conclusion:
    opening, needed = ("It would take about", needed) if needed else ("Try", max(4 * results.count(), 200))
    about = f"{opening} {needed:,} {SPLIT_NAMES[results.split]} questions"
    advice = f"Ship nothing yet. {about}: raise questions.limit, or add to questions.sets."
    return Conclusion("too_few", f"Too few questions to tell whether {best} worked.", said, advice, needed)


def _without_a_checkpoint(results: Results, *, scored: bool) -> Conclusion:
    trained = any(one.kind == "checkpoint" for one in results.systems)
    if scored and trained:
        advice = "Put dev in sweep.splits and keep questions.dev_share above 0, or name one in sweep.checkpoints."
        said = "Choosing among several takes development questions."
        return Conclusion("unscored", "No checkpoint was chosen.", said, advice, None, ("sweep.splits", "[dev,test]"))
    if scored and (shuffled := shuffled_controls(results)):
        said = "It was trained on other questions' shares, and shows what that earns." + _score(results, shuffled[0])
        advice = "Train the real adapter beside it, with summarize.shuffle_shares off."
        return Conclusion("control", f"Do not ship {shuffled[0]}: it is a control for style alone.", said, advice)
    if scored:
        said = _score(results, "base", "The base model's") + _score(results, results.teacher, "The teacher's")
        advice = "Train an adapter to bring the base model's summaries nearer to the teacher's."
        return Conclusion("untrained", "No adapter was evaluated, so there is nothing to ship.", said.strip(), advice)
    system = results.best or "base"
    name, accuracy = results.best or "the base model", results.figure(system, "accuracy")
    headline, said = "No summary was scored and no answer was graded.", ""
    if accuracy and accuracy.value is not None:
        headline = "No summary was scored."
        said = f"On {_questions(results)} the accuracy of {name} is {METRICS['accuracy'].phrase(accuracy)}."
    method = leading_confidence(results)
    if method and (auroc := results.figure(system, "auroc", method)) and auroc.value is not None:
        tells = "tells" if auroc.low is not None and auroc.low > 0.5 else "is not shown to tell"
        headline = f"The {method} confidence of {name} {tells} right answers from wrong."
        said = f"{said} The confidence's AUROC is {METRICS['auroc'].phrase(auroc)}, where 0.5 is chance.".strip()
    if not trained:
        return Conclusion("unscored", headline, said, "No adapter was evaluated, so there is nothing to ship.")
    needs = _columns(results)
    advice = f"That does not say whether to ship: sweep with sweep.columns set to {needs[1]}."
    return Conclusion("unscored", headline, said, advice, None, needs)


def _score(results: Results, system: str, whose: str = "Its") -> str:
    for metric in ("skill", *(f"{kind}_gain" for kind in results.kinds)):
        if (figure := results.figure(system, metric)) and figure.value is not None:
            return f" {whose} {METRICS[metric].label} is {METRICS[metric].phrase(figure)}."
    return ""


def _columns(results: Results) -> tuple[str, str]:
    recipe = results.provenance["recipe"]
    added = "shares" if recipe["summarize"]["style"] == "shares" else "selfreflect"
    return "sweep.columns", f"[{','.join(dict.fromkeys([added, *recipe['sweep']['columns']]))}]"


def _plainly(results: Results, control: str) -> str:
    if control == "greedy":
        return "the greedy answer"
    name = "shuffled" if control in shuffled_controls(results) else _PLAIN_NAMES.get(control, control)
    return f"the {name} control"


def _questions(results: Results) -> str:
    return f"{results.count():,} {SPLIT_NAMES[results.split]} questions"


def _over_seeds(results: Results) -> str:
    seeds = next(one.seeds for one in results.systems if one.name == subject_of(results))
    return f", averaged over {len(seeds)} seeds," if seeds else ""


Outcomes = Mapping[Question, Outcome]  # of one system

_ENOUGH_TO_TELL = 10  # questions
_FEW_UNDECIDED = 0.02  # of the answers: accuracy cannot be too low by more than this
_FEW_OTHER_ANSWERS = 0.25  # of the summaries


def ungraded(system: str, outcomes: Outcomes) -> list[str]:
    """Count the answers that have no grade, and those that are wrong only because the rules could not decide."""
    answered = [one for one in outcomes.values() if one.answer is not None]
    said = []
    if count := sum(one.correct is None for one in answered):
        said.append(
            f"The grader gave no verdict on {count} answers of {system}, so its accuracy and calibration leave them "
            "out; check questions.grader."
        )
    if (count := sum(bool(one.undecided) and not one.graded_by_model for one in answered)) > _FEW_UNDECIDED * len(
        answered
    ):
        said.append(
            f"The rules could not decide {count} of the {len(answered)} answers of {system}, which count as wrong; "
            "set questions.grader to rules_then_model to have a model grade them."
        )
    return said


def graded_by_model(grader: str, outcomes: Outcomes) -> list[str]:
    """Name a model that graded."""
    count = sum(bool(one.graded_by_model) and one.correct is not None for one in outcomes.values())
    caution = (
        f"{grader} graded {count} questions, and a small grader accepts wrong answers: "
        "read some grades in the report, or set grader.model to a larger one."
    )
    return [caution] if count else []


def longer_answers(system: str, outcomes: Outcomes, base: Outcomes) -> list[str]:
    """Warn when plain answers have grown: one that lists several guesses is graded right if any of them is."""
    ours, theirs = ([len(one.answer.split()) for one in side.values() if one.answer] for side in (outcomes, base))
    if min(len(ours), len(theirs)) < _ENOUGH_TO_TELL or median(ours) < 2 * median(theirs):
        return []
    return [
        f"The plain answers of {system} have grown from a median of {median(theirs):g} to {median(ours):g} words. "
        "One that lists several guesses can be graded right: read some, or lower sft.learning_rate."
    ]


def other_first_answers(system: str, outcomes: Outcomes, split: str) -> list[str]:
    """Warn where readable summaries often leave the greedy answer. A rare answer's share is easy to rank."""
    reported = (one for question, one in outcomes.items() if question.split == split)
    kept = [bool(one.greedy_first) for one in reported if one.summary and one.summary.stated]
    if len(kept) < _ENOUGH_TO_TELL or kept.count(False) <= _FEW_OTHER_ANSWERS * len(kept):
        return []
    return [
        f"{kept.count(False)} of {len(kept)} readable summaries of {system} open with another answer than the greedy "
        "one. A rare answer with a tiny share raises the share Spearman, so compare by skill."
    ]


def one_summary_for_most(system: str, outcomes: Outcomes, split: str) -> list[str]:
    """Name the question sets in which most questions get the very same summary."""
    texts: dict[str, Counter[str]] = {}
    for question, one in outcomes.items():
        if question.split == split and one.summary:
            texts.setdefault(question.set, Counter())[one.summary.text] += 1
    alike = [
        f"{max(counts.values())} of {counts.total()} in {name}"
        for name, counts in texts.items()
        if counts.total() >= _ENOUGH_TO_TELL and 2 * max(counts.values()) > counts.total()
    ]
    caution = (
        f"{system} gives most questions one and the same summary ({', '.join(alike)}), so a gain there is style; "
        "train on more questions (questions.limit), or raise sft.num_train_epochs."
    )
    return [caution] if alike else []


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
    lead = lead_over(results, "greedy", kind)
    if ahead := controls_that_beat_the_teacher(results, questions):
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
