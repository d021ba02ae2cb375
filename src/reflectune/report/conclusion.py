"""Choose a sweep's conclusion. Each claims only what an interval supports, and comes with its advice."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from reflectune.report import evidence
from reflectune.report.confidence_tables import leading_confidence
from reflectune.report.metrics import METRICS
from reflectune.report.tables import SPLIT_NAMES
from reflectune.store.results import Comparison, QuestionResult, Results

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
    if alike := evidence.collapse_of(results, questions, best):
        _, trainer = evidence.training_of(best)
        advice = f"Lower {trainer}.learning_rate; if the SFT checkpoint's are alike too, raise sft.num_train_epochs."
        advice = advice if trainer in ("dpo", "grpo") else _TRAIN_MORE
        return Conclusion("collapsed", f"Do not ship {best}: its summaries have collapsed to one.", f"{alike}.", advice)
    return found


def _by_skill(results: Results, best: str) -> Conclusion:
    skill = results.figure(evidence.subject_of(results), "skill")
    if skill is None or skill.value is None:
        said = f"On {_questions(results)} even the teacher does not beat the hedged control, so skill is undefined."
        return _too_few(results, best, said, None)
    swept = [one.name for one in results.systems if one.name in ("hedged_greedy", "length", "borrowed")]
    controls = [*swept, *evidence.shuffled_controls(results)]
    said = f"On {_questions(results)} its skill{_over_seeds(results)} is {METRICS['skill'].phrase(skill)}"
    return _against(results, best, controls, ("skill", "share_score"), WORTHWHILE, said)


def _by_judge(results: Results, questions: Sequence[QuestionResult], best: str) -> Conclusion:
    kind = results.kinds[0]
    shown = METRICS[f"{kind}_gain"]
    teacher, gain = (results.figure(one, f"{kind}_gain") for one in (results.teacher, evidence.subject_of(results)))
    headline = f"The judge cannot tell whether {best} worked."
    advice = "Ship nothing yet. Check the judge, and if it fails, set judge.model to a larger one."
    if teacher is None or teacher.value is None or gain is None or gain.value is None:
        return Conclusion("judge", headline, "No question has a SelfReflect score.", advice)
    scored = f"On {gain.n:,} {SPLIT_NAMES[results.split]} questions"
    said = f"{scored} its SelfReflect gain{_over_seeds(results)} is {shown.phrase(gain)}"
    if gain.n < FEWEST or teacher.low is None or teacher.high is None:
        return _too_few(results, best, f"{said}.", None)
    if ahead := evidence.controls_that_beat_the_teacher(results, questions):
        said = f"{scored} it prefers a control ({ahead[0]}) to the teacher's faithful summary."
        return Conclusion("judge", headline, said, advice)
    if teacher.low <= 0:
        said = f"{scored} even the teacher gains only {shown.phrase(teacher)} over the greedy answer."
        if teacher.high <= 0 or teacher.n >= _JUDGE_HAD_ITS_CHANCE:
            return Conclusion("judge", headline, said, advice)
        return _too_few(results, best, said, None)
    layout = ["repeated_greedy"] * (kind == "as_written" and "repeated_greedy" in {s.name for s in results.systems})
    controls = ["greedy", "hedged_greedy", "borrowed", *layout, *evidence.shuffled_controls(results)]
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
    leads = {name: evidence.lead_over(results, name, metrics[0]) for name in controls}
    known = [one for one in leads.values() if one and one.low is not None and one.high is not None]
    if len(known) < len(controls):
        return _too_few(results, best, f"{said}, and it could not be compared with every control.", None)

    def beaten(lead: Comparison) -> bool:
        every = (evidence.lead_over(results, lead.against, metric) for metric in metrics)
        return all(one and one.verdict == "better" for one in every)

    unbeaten = [one for one in known if not beaten(one)]
    closest = min(unbeaten or known, key=lambda one: (one.high if unbeaten else one.low) or 0)
    shown = METRICS.get(f"{metrics[0]}_gain") or METRICS[metrics[0]]
    lead = f"its lead over {_plainly(results, closest.against)} is {shown.phrase(closest, difference=True)}"
    said = f"{said}, and {lead}."
    undecided = unbeaten and (closest.high or 0) >= smallest
    if undecided and evidence.seeds_disagree(results, closest):
        advice = f"Ship nothing yet. The seeds disagree, so add some to {evidence.training_of(best)[1]}.seeds."
        return Conclusion("too_few", f"Too few seeds to tell whether {best} worked.", said, advice)
    if undecided or closest.n < FEWEST:
        needed = [evidence.questions_needed(one, smallest) or 0 for one in unbeaten or known]
        return _too_few(results, best, said, max(needed))
    if unbeaten:
        why = "it does not beat a control" if _follows_the_truth(results) else "it learned only the style"
        return Conclusion("style", f"Do not ship {best}: {why}.", said, _TRAIN_MORE)
    if results.split == "dev":
        headline = f"{best} beats every control, but only on the questions that chose it."
        advice = "Ship it if the test questions agree: put test in sweep.splits, and keep questions.test_share above 0."
        return Conclusion("too_few", headline, said, advice, None, ("sweep.splits", "[dev,test]"))
    if evidence.shuffled_controls(results):
        advice = "It beats every control, the shuffled one included. Try it, then publish it."
        return Conclusion("ship", f"Ship {best}: the training worked.", said, advice)
    advice = "Try it and publish it. Train the shuffled control before you claim that the model looks inward."
    return Conclusion("ship", f"Ship {best}: the training worked.", f"{said} No shuffled control was run.", advice)


def _follows_the_truth(results: Results) -> bool:
    """Tell whether the shares rank questions better than any control's, so that "only the style" would be unfair."""
    own = results.figure(evidence.subject_of(results), "share_spearman")
    controls = (evidence.value_of(results, s.name, "share_spearman") for s in results.systems if s.kind == "control")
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
    if scored and (shuffled := evidence.shuffled_controls(results)):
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
    name = "shuffled" if control in evidence.shuffled_controls(results) else _PLAIN_NAMES.get(control, control)
    return f"the {name} control"


def _questions(results: Results) -> str:
    return f"{results.count():,} {SPLIT_NAMES[results.split]} questions"


def _over_seeds(results: Results) -> str:
    seeds = next(one.seeds for one in results.systems if one.name == evidence.subject_of(results))
    return f", averaged over {len(seeds)} seeds," if seeds else ""
