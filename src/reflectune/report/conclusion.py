"""A sweep's conclusion and its warnings. Each claims only what an interval supports, and comes with its advice."""

import math
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean, median
from typing import Literal

from reflectune.confidence.eagle import LOW_DIGIT_MASS
from reflectune.data.question import Question
from reflectune.report.tables import (
    KIND_NAMES,
    METRICS,
    counted,
    lead_over,
    leading_confidence,
    metric_of_lead,
    own_confidences,
    subject_of,
    value_of,
    why_unscored,
)
from reflectune.stats.intervals import Estimate, paired_difference, proportion
from reflectune.store.checkpoints import trainer_of
from reflectune.store.records import Comparison, Outcome, QuestionResult, Results, Summary

FEWEST = 30  # questions. Below this a bootstrap has not seen the rare large losses, so nothing is concluded.
WORTHWHILE = 0.1  # of the way from style to the teacher: a lead that is surely smaller counts as none
_POWER = (1.96 + 0.84) / 1.96  # a lead of this many half intervals is found four times in five
_JUDGE_HAD_ITS_CHANCE = 100  # questions
_ENOUGH_TO_TELL = 10  # questions, for a warning or a collapse
_FEW = 0.02  # of the answers or summaries: so many faulty ones get no warning
_MANY_CUT_OFF = 0.2
_FEW_OTHER_ANSWERS = 0.25  # of the summaries
_PLAIN_NAMES = {"hedged_greedy": "hedged", "repeated_greedy": "repeated-answer"}
_TRAIN_MORE = "Train for longer, or on more questions."

Kind = Literal["ship", "style", "too_few", "seeds", "judge", "collapsed", "control", "untrained", "unscored"]
Outcomes = Mapping[Question, Outcome]  # of one system


@dataclass(frozen=True)
class Conclusion:
    """A finding in a few words, the evidence for it, and what to do. `next_steps` turns that into commands."""

    kind: Kind
    headline: str
    evidence: str
    advice: str
    needed: int | None = None  # test questions, where there were too few
    sweep_with: tuple[str, str] | None = None  # a recipe key and its value, where another sweep would settle it

    @property
    def sentence(self) -> str:
        """What `Results.verdict` holds."""
        return f"{self.headline} {self.evidence}".strip()


def conclude(results: Results, questions: Sequence[QuestionResult] = ()) -> Conclusion:
    """Conclude by skill where the sweep has the share score, and else by the judge. Collapse needs `questions`."""
    best, (metric, _) = results.best, rule_of(results)
    if best is None or metric is None:
        return _without_a_checkpoint(results, scored=metric is not None)
    found = _by_skill(results, best) if metric == "skill" else _by_judge(results, questions, best)
    if found.kind != "ship" or metric != "skill":  # one summary for all cannot beat the controls' share score
        if (unreadable := results.figure(best, "unreadable")) and (unreadable.low or 0) > 0.5:
            said = f"{METRICS['unreadable'].phrase(unreadable)} of its summaries cannot be read."
            advice = f"To mend that, {_cures(results)['unreadable']}."
            return Conclusion("style", f"Do not ship {best}: it has not yet learned even the style.", said, advice)
        if alike := _collapse_of(results, questions, best):
            gentler = "Lower its learning rate; if the SFT checkpoint's summaries are alike too, train that for longer."
            advice = gentler if training_of(best)[1] in ("dpo", "grpo") else _TRAIN_MORE
            return Conclusion("collapsed", f"Do not ship {best}: its summaries have collapsed to one.", alike, advice)
    beside = [*_of_the_gain(results), *_of_later_trainers(results, best)]
    return replace(found, evidence=" ".join([found.evidence, *beside]))


def rule_of(results: Results) -> tuple[str | None, list[str]]:
    """Return the metric that decides, and the controls over which a checkpoint's lead must lie above 0."""
    swept = {one.name for one in results.systems}
    if any(one.metric == "share_score" for one in results.figures):
        controls = [name for name in ("hedged_greedy", "length", "borrowed") if name in swept]
        return "skill", controls + shuffled_controls(results)
    kind = results.kinds[0] if results.kinds else None
    layout = ["repeated_greedy"] if kind == "as_written" and "repeated_greedy" in swept else []
    return kind, ["greedy", "hedged_greedy", "borrowed", *layout, *shuffled_controls(results)]


def shuffled_controls(results: Results) -> list[str]:
    """Return the controls that are trained adapters. One with several seeds counts once, as their mean."""
    averaged = {name for one in results.systems for name in one.seeds}
    return [one.name for one in results.systems if one.kind == "control" and one.folder and one.name not in averaged]


def training_of(name: str) -> tuple[str, str]:
    """Return the variant and the trainer of a checkpoint, such as `main` and `sft` for `main/sft-seed1/step-20`."""
    series = Path(re.sub(r"/((step|checkpoint)-\d+|final)/?$", "", name))
    return series.parent.as_posix(), trainer_of(series)


def questions_needed(lead: Comparison, smallest: float) -> int:
    """Estimate how many questions would put a lead of the size seen above 0, or else below `smallest`."""
    seen = lead.value or 0
    needed = lead.n * (_POWER * _width(lead) / 2 / max(seen, smallest - seen)) ** 2
    needed = max(needed, 2 * lead.n, 50)  # an estimate from few questions is rough, so never advise a small step
    step = 10 ** int(math.log10(needed)) / 2
    return int(math.ceil(needed / step) * step)


def _by_skill(results: Results, best: str) -> Conclusion:
    skill = results.figure(subject_of(results), "skill")
    if skill is None or skill.value is None:
        said = f"On {counted(results)} even the true shares do not beat the hedged control, so skill is undefined."
        return _too_few(results, best, said)
    said = f"On {counted(results)} its skill{_over_seeds(results)} is {METRICS['skill'].phrase(skill)}"
    return _against_the_controls(results, best, ("skill", "share_score"), WORTHWHILE, said)


def _by_judge(results: Results, questions: Sequence[QuestionResult], best: str) -> Conclusion:
    kind = results.kinds[0]
    shown = METRICS[f"{kind}_gain"]
    teacher, gain = (results.figure(one, f"{kind}_gain") for one in (results.teacher, subject_of(results)))
    headline = f"The judge cannot tell whether {best} worked."
    advice = "Ship nothing yet. Check the judge, and if it fails, set judge.model to a larger one."
    if teacher is None or teacher.value is None or gain is None or gain.value is None:
        return Conclusion("judge", headline, "No question has a SelfReflect score.", advice)
    scored = f"On {counted(results, gain.n)}"
    said = f"{scored} its SelfReflect gain{_over_seeds(results)} is {shown.phrase(gain)}"
    if gain.n < FEWEST or teacher.low is None or teacher.high is None:
        return _too_few(results, best, f"{said}.")
    if ahead := _controls_that_beat_the_teacher(results, questions):
        said = f"{scored} it prefers a control ({ahead[0]}) to the teacher's faithful summary."
        return Conclusion("judge", headline, said, advice)
    if teacher.low <= 0:
        said = f"{scored} even the teacher gains only {shown.phrase(teacher)} over the greedy answer."
        if teacher.high <= 0 or teacher.n >= _JUDGE_HAD_ITS_CHANCE:
            return Conclusion("judge", headline, said, advice)
        return _too_few(results, best, said)
    found = _against_the_controls(results, best, (kind,), WORTHWHILE * teacher.value, said)
    if found.kind == "ship" and kind == "neutral":  # the judge reads which answers are named, and hardly their shares
        advice = "Ship nothing yet. Sweep with shares in sweep.columns, which tests them without a judge."
        return Conclusion("judge", headline, f"{said}, but a gain can be style alone.", advice, None, _columns(results))
    if found.kind == "ship" and "repeated_greedy" not in rule_of(results)[1]:
        advice = "Ship nothing yet. Sweep with repeated_greedy in summarize.baselines, which shows what layout earns."
        needs = ("summarize.baselines", "[repeated_greedy]")
        return Conclusion("judge", headline, f"{said}, but that may be layout alone.", advice, None, needs)
    return found


def _against_the_controls(
    results: Results, best: str, metrics: tuple[str, ...], smallest: float, said: str
) -> Conclusion:
    """Ship what beats every control. Call it style only where a worthwhile lead over one is ruled out."""
    leads = [lead_over(results, name, metrics[0]) for name in rule_of(results)[1]]
    known = [one for one in leads if one and one.low is not None and one.high is not None]
    if len(known) < len(leads):
        return _too_few(results, best, f"{said}, and it could not be compared with every control.")

    def beaten(lead: Comparison) -> bool:
        every = (lead_over(results, lead.against, metric) for metric in metrics)
        return all(one and one.verdict == "better" for one in every)

    unbeaten = [one for one in known if not beaten(one)]
    closest = min(unbeaten or known, key=lambda one: (one.high if unbeaten else one.low) or 0)
    shown = metric_of_lead(metrics[0])
    said += f", and its lead over {_plainly(results, closest.against)} is {shown.phrase(closest, difference=True)}."
    undecided = unbeaten and (closest.high or 0) >= smallest
    one_seed = lead_over(results, closest.against, closest.metric, best)
    # Where most of the variance comes from the seeds, more questions would not lessen it.
    if undecided and one_seed and 0 < 2 * _width(one_seed) ** 2 < _width(closest) ** 2:
        advice = "Ship nothing yet. The seeds disagree, so train more of them."
        return Conclusion("seeds", f"Too few seeds to tell whether {best} worked.", said, advice)
    if undecided or closest.n < FEWEST:
        return _too_few(results, best, said, max(questions_needed(one, smallest) for one in unbeaten or known))
    if unbeaten:
        # "Only the style" would be unfair to shares that rank questions better than any control's.
        own = results.figure(subject_of(results), "share_spearman")
        controls = (value_of(results, one.name, "share_spearman") for one in results.systems if one.kind == "control")
        ranks = own and (own.low or 0) > max([0, *filter(None, controls)])
        why = "it does not beat a control" if ranks else "it learned only the style"
        return Conclusion("style", f"Do not ship {best}: {why}.", said, _TRAIN_MORE)
    if results.split == "dev":
        headline = f"{best} beats every control, but only on the questions that chose it."
        return replace(_too_few(results, best, said), headline=headline, advice="Ship it if test questions agree.")
    if shuffled_controls(results):
        advice = "It beats every control, the shuffled one included. Try it, then publish it."
        return Conclusion("ship", f"Ship {best}: the training worked.", said, advice)
    advice = "Try it and publish it. Train the shuffled control before you claim that the model looks inward."
    return Conclusion("ship", f"Ship {best}: the training worked.", f"{said} No shuffled control was run.", advice)


def _too_few(results: Results, best: str, said: str, needed: int | None = None) -> Conclusion:
    opening, needed = ("It would take about", needed) if needed else ("Try", max(4 * results.count(), 200))
    headline = f"Too few questions to tell whether {best} worked."
    advice = f"Ship nothing yet. {opening} {needed:,} test questions."
    return Conclusion("too_few", headline, said, advice, needed, _both_splits(results, "test"))


def _of_the_gain(results: Results) -> Iterator[str]:
    """Wordiness can earn a gain but cannot name the runner-up, so that rate follows every gain."""
    for kind in results.kinds[:1]:
        leads = [one for rival in ("greedy", "borrowed") if (one := lead_over(results, rival, kind)) and one.n]
        words = {"better": "above 0", "worse": "below 0", "cannot be told apart": "not shown to be above 0"}
        parts = [f"{words[one.verdict]} over {one.against}, at {METRICS[f'{kind}_gain'].phrase(one)}" for one in leads]
        if parts:
            yield f"On {leads[0].n:,} judged questions its SelfReflect gain is {', and '.join(parts)}."
        if (named := results.figure(subject_of(results), "runner_up_named")) and named.value is not None:
            yield f"It names the runner-up in {named.value:.0%} of {named.n:,} cases."


def _of_later_trainers(results: Results, best: str) -> Iterator[str]:
    """Say what DPO or GRPO changed after SFT, whichever of the two was chosen."""
    variant, own = training_of(best)
    trained = [one.name for one in results.systems if one.kind in ("checkpoint", "seeds")]
    compared = {one.against for one in results.comparisons if one.system == subject_of(results)}
    metrics = ["skill", *results.kinds[:1]]
    for later in ("dpo", "grpo") if own == "sft" else (own,):
        other = (variant, later if own == "sft" else "sft")
        rivals = [name for name in trained if training_of(name) == other and name in compared]
        leads = [one for name in rivals[-1:] for metric in metrics if (one := lead_over(results, name, metric))]
        changes = []
        for one in (one for one in leads if one.verdict != "cannot be told apart"):
            shown, raised = metric_of_lead(one.metric), (one.verdict == "better") == (own != "sft")
            size = replace(shown, digits=1).cell(Estimate(abs(one.value or 0), None, None, one.n), difference=True)
            changes.append(f"{'raised' if raised else 'lowered'} the {shown.label} by {size}")
        if any(one.value is not None for one in leads):
            yield f"{later.upper()} {' and '.join(changes) or 'made no measurable difference'}."


def _without_a_checkpoint(results: Results, *, scored: bool) -> Conclusion:
    trained = [one.name for one in results.systems if one.kind == "checkpoint"]
    if scored and trained:
        said = "Choosing among several takes development questions."
        needs = _both_splits(results, "dev") or ("sweep.chosen", trained[-1])
        return Conclusion("unscored", "No checkpoint was chosen.", said, "Sweep on some, or name one.", None, needs)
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
        said = f"On {counted(results)} the accuracy of {name} is {METRICS['accuracy'].phrase(accuracy)}."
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
    if why := why_unscored(results, system):
        return f" {'The base model' if system == 'base' else system} {why}."
    for metric in ("skill", *(f"{kind}_gain" for kind in results.kinds)):
        if (figure := results.figure(system, metric)) and figure.value is not None:
            return f" {whose} {METRICS[metric].label} is {METRICS[metric].phrase(figure)}."
    return ""


def _columns(results: Results) -> tuple[str, str]:
    recipe = results.provenance["recipe"]
    added = "shares" if recipe["summarize"]["style"] == "shares" else "selfreflect"
    return "sweep.columns", f"[{','.join(dict.fromkeys([added, *recipe['sweep']['columns']]))}]"


def _both_splits(results: Results, lacking: str) -> tuple[str, str] | None:
    return None if lacking in results.provenance["recipe"]["sweep"]["splits"] else ("sweep.splits", "[dev,test]")


def _width(lead: Comparison) -> float:
    return (lead.high or 0) - (lead.low or 0)


def _plainly(results: Results, control: str) -> str:
    if control == "greedy":
        return "the greedy answer"
    name = "shuffled" if control in shuffled_controls(results) else _PLAIN_NAMES.get(control, control)
    return f"the {name} control"


def _over_seeds(results: Results) -> str:
    seeds = next(one.seeds for one in results.systems if one.name == subject_of(results))
    return f", averaged over {len(seeds)} seeds," if seeds else ""


def _controls_that_beat_the_teacher(results: Results, questions: Sequence[QuestionResult]) -> list[str]:
    """Return the controls that the judge prefers to the teacher beyond a paired interval, by the deciding score."""
    reported = [one.outcomes for one in questions if one.split == results.split]

    def gains(system: str) -> list[float | None]:
        return [one[system].gain.get(results.kinds[0]) if system in one else None for one in reported]

    # Pasted samples hold all that the teacher does, so a sound judge may prefer them.
    controls = [one.name for one in results.systems if one.kind == "control" and one.name != "concatenate"]
    leads = {name: paired_difference(gains(name), gains(results.teacher)) for name in controls if results.kinds}
    return [name for name, lead in leads.items() if lead.low is not None and lead.low > 0]


def _collapse_of(results: Results, questions: Sequence[QuestionResult], system: str) -> str | None:
    """Say how a system's summaries are all alike, where the teacher's are not: in their text, or in their shares."""

    def commonest(name: str, part: Callable[[Summary], Hashable]) -> tuple[int, int]:
        outcomes = (one.outcomes.get(name) for one in questions if one.split == results.split)
        parts = [part(one.summary) for one in outcomes if one and one.summary]
        return max(Counter(filter(None, parts)).values(), default=0), len(parts)

    tests: list[tuple[str, float, Callable[[Summary], Hashable]]] = [
        ("are one and the same text", 0.5, lambda summary: summary.text),
        ("state the very same shares", 0.8, lambda summary: tuple(s.percent for s in summary.stated or ())),
    ]
    for alike, most, part in tests:
        (same, total), (teachers, taught) = commonest(system, part), commonest(results.teacher, part)
        if total >= _ENOUGH_TO_TELL and same > most * total:
            low = proportion([index < same for index in range(total)]).low or 0
            if not taught or low > teachers / taught:
                return f"{same} of its {total} summaries {alike}."
    return None


def cautions(results: Results, questions: Sequence[QuestionResult] = ()) -> list[str]:
    """Return the warnings that the results give, the gravest first. A screen has room for only a few."""
    return [*_of_summaries(results, questions), *_of_the_judge(results, questions), *_of_confidences(results)]


def _cures(results: Results) -> dict[str, str]:
    """A reflection's layout is forced, so only the base model's answer can make it unreadable."""
    if any(one.reflects for one in results.systems if one.name == results.best):
        return {
            "unreadable": "change sample.instruction if the base model's answers are empty, or shorten the prompts",
            "repeated": "raise sft.num_train_epochs, or lower summarize.alternatives",
        }
    return {
        "unreadable": "raise summarize.max_new_tokens if they are cut off, else sft.num_train_epochs",
        "repeated": "raise sft.num_train_epochs, or lower summarize.max_answers",
    }


def _of_summaries(results: Results, questions: Sequence[QuestionResult]) -> Iterator[str]:
    if results.split == "dev" and results.runner_up:
        yield "These are the development questions, which chose the best checkpoint, and flatter it; see sweep.splits."
    cut_off = [one.cut_off for one in questions if one.cut_off is not None]
    if cut_off and fmean(cut_off) >= _MANY_CUT_OFF:
        yield f"{fmean(cut_off):.0%} of the base model's answers were cut off; raise sample.max_new_tokens."
    for metric, fault in {"unreadable": "cannot be read", "repeated": "name an answer twice"}.items():
        if results.best and (figure := results.figure(results.best, metric)) and (figure.low or 0) > _FEW:
            yield f"{figure.value:.0%} of the summaries of {results.best} {fault}; {_cures(results)[metric]}."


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
    if ahead := _controls_that_beat_the_teacher(results, questions):
        yield (
            f"By the {name} score a control beats the teacher beyond its interval ({', '.join(ahead)}); "
            "distrust SelfReflect here, or set judge.model to a larger one."
        )
    elif lead and lead.verdict == "worse":
        yield (
            f"The judge prefers the greedy answer alone to the summaries of {results.best or 'base'}; "
            "read some in the report, and try a larger judge.model."
        )
    # Sets without a gap shrink the overall one, so that closing it looks like more than it is.
    wanted = (results.teacher, f"{kind}_gap_closed", results.split)
    without = [
        one.set for one in results.figures if (one.system, one.metric, one.split) == wanted and one.value is None
    ]
    if without and results.overall not in without:
        yield (
            f"The teacher does not beat greedy on {', '.join(without)}, so the gap closed over all sets can flatter; "
            "read each set's own table, or leave those out of questions.sets."
        )


def _of_confidences(results: Results) -> Iterator[str]:
    """An adapter whose answers are the base model's is not warned of again for the base's confidences."""
    answering = [one.name for one in results.systems if not one.answers_from_base]
    masses = {name: value_of(results, name, "digit_mass") for name in answering}
    if low := {name: mass for name, mass in masses.items() if mass is not None and mass < LOW_DIGIT_MASS}:
        name = results.best if results.best in low else next(iter(low))
        others = f", and so do {len(low) - 1} more" if len(low) > 1 else ""
        yield (
            f"{name} rates with a digit only {low[name]:.0%} of the time{others}, so EAGLE may be noise; "
            "reword confidence.eagle.system, or put likelihood in sweep.confidences."
        )
    if unfitted := [name for name, calibrator in results.calibrators.items() if not calibrator.platt]:
        yield (
            f"Nothing is calibrated for {', '.join(unfitted)}: that takes 10 graded development answers, "
            "some right and some wrong; raise questions.dev_share."
        )


def uninformative(results: Results, system: str, maps: Sequence[str]) -> list[str]:
    """Name a system's own confidences among `maps`, which are no better than a constant once they are fitted."""
    own = [name for name in own_confidences(results, system) if name in maps and name != "self_eval"]
    caution = (
        f"Do not read these confidences of {system} as probabilities: {', '.join(own)}. Once calibrated, they are "
        "no better than a constant; raise questions.dev_share, or try other sweep.confidences."
    )
    return [caution] if own else []


def ungraded(system: str, outcomes: Outcomes) -> list[str]:
    """Count the answers that have no grade, and those that are wrong only because the rules could not decide."""
    answered = [one for one in outcomes.values() if one.answer is not None]
    said = []
    if count := sum(one.correct is None for one in answered):
        said.append(
            f"The grader gave no verdict on {count} answers of {system}, so its accuracy and calibration leave them "
            "out; check questions.grader."
        )
    count = sum(one.undecided and not one.graded_by_model for one in answered)
    if count > _FEW * len(answered):  # accuracy can be too low by as much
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
        "add to questions.sets, or raise sft.num_train_epochs."
    )
    return [caution] if alike else []
