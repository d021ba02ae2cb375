"""The work of a sweep, on all processes: find its checkpoints, and see what every system does on every question."""

import glob
import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path
from statistics import fmean

from reflectune.common import UserError
from reflectune.data.question import Question
from reflectune.data_gen.sample import draw_planned, draw_samples, swept_strategies
from reflectune.data_gen.summaries import Truths, Written, own_summaries, write_baselines
from reflectune.eval.confidences import Evidences, Outcomes, measure_confidences
from reflectune.inference.manager import ModelManager
from reflectune.scoring.grading import grade, grader_name
from reflectune.settings.training import TRAINERS
from reflectune.stats.intervals import paired_difference
from reflectune.store.calls import Scores, explain_questions, grade_answers
from reflectune.store.checkpoints import Checkpoint, group_by_seed, holds_adapter, locate, trainer_of
from reflectune.store.files import read_json
from reflectune.store.records import Outcome, QuestionResult, key_of, write_output
from reflectune.store.run import Run
from reflectune.store.table import Record, from_all, is_main
from reflectune.summaries.grouping import group_answers
from reflectune.summaries.shares import (
    UNREADABLE,
    Share,
    ShareCheck,
    check_fractions,
    check_shares,
    listed_shares,
    name_of,
)
from reflectune.summaries.strategies import Summary, tally

log = logging.getLogger(__name__)

RIVAL_CONTROLS = ("hedged_greedy", "length", "borrowed", "repeated_greedy")
_STATE_NO_PERCENTAGES = ("repeated_greedy", "no_answer", "concatenate")
_SHOWN_ANSWERS = 8
_RUNNER_UP_PERCENT = 5


@dataclass
class CheckpointSelection:
    """The checkpoints to evaluate, the base first, with what the reader of the results must know about them."""

    checkpoints: list[Checkpoint]
    skipped: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)


def find_checkpoints(run: Run, models: ModelManager) -> CheckpointSelection:
    """Resolve `sweep.checkpoints`. Every process tries each new one, and all skip what failed on any."""
    found, named = CheckpointSelection([run.base]), run.recipe.sweep.checkpoints
    # A trainer may add a snapshot between two processes' looks, so the main one's list counts.
    names = from_all([name for pattern in named for name in _expand(run, pattern)] if named else _adapters_of(run))[0]
    opened: dict[str, tuple[Checkpoint, list[str]]] = {}
    for name in dict.fromkeys(name for name in names if name != "base"):
        try:
            checkpoint = _open(run, name)
            tables = (run.one_pass(checkpoint), run.samples("greedy", checkpoint))
            if not any(table.path.exists() for table in tables):
                models.model(checkpoint.model, checkpoint.adapter)
            opened[name] = checkpoint, _doubts(run, checkpoint)
        except UserError as error:
            found.skipped[name] = str(error)
    # A process that went on alone with a checkpoint would wait for the others for ever.
    found.skipped = {name: why for own in from_all(found.skipped) for name, why in own.items()}
    for name, (checkpoint, doubts) in opened.items():
        if name not in found.skipped:
            found.checkpoints.append(checkpoint)
            found.warnings += doubts
    for name, why in found.skipped.items() if is_main() else ():
        log.warning("Skipping %s: %s", name, why)
    if named and found.skipped and len(found.checkpoints) == 1:
        raise UserError(f"No checkpoint can be evaluated. {next(iter(found.skipped.values()))}")
    return found


def series_and_step(checkpoint: Checkpoint) -> tuple[str, int | None]:
    """Return the training that a checkpoint belongs to, and its step where its name or usage file tells."""
    if numbered := re.fullmatch(r"(.+)/(?:step|checkpoint)-(\d+)/?", checkpoint.name):
        return numbered[1], int(numbered[2])
    return checkpoint.name.removesuffix("/final"), checkpoint.usage.step if checkpoint.usage else None


def seed_groups(run: Run, checkpoints: Sequence[Checkpoint]) -> dict[str, list[str]]:
    """Name the sets of two or more checkpoints that differ only in their trainers' seeds.

    `main/sft-seed0` and `main/sft-seed1` make `main/sft-seeds`, and their snapshots `main/sft-seeds/step-20`.
    """
    groups: dict[str, list[str]] = {}
    for members in group_by_seed(run.folder, checkpoints):
        folder = Path(str(members[0].adapter)).resolve()
        name = f"{folder.parent.parent.name}/{trainer_of(folder.parent)}-seeds/{folder.name}".removesuffix("/final")
        while name in groups:  # one variant can hold seeds of two settings
            name += "+"
        groups[name] = [member.name for member in members]
    return groups


def _adapters_of(run: Run) -> list[str]:
    """List the built-in trainers' adapters in the registry's order, then those of plug-ins."""
    root, names = run.folder / "adapters", []
    order = {name: place for place, name in enumerate(TRAINERS.names)}
    trainings = sorted((path for path in root.glob("*/*") if path.is_dir()), key=_natural_order)
    for training in sorted(trainings, key=lambda path: order.get(trainer_of(path), len(order))):
        if trainer_of(training) in order or (training / "settings.json").is_file():
            snapshots = training.glob("step-*") if run.recipe.sweep.snapshots else ()
            folders = sorted(snapshots, key=_natural_order) + [training] * (training / "final").exists()
            names += [folder.relative_to(root).as_posix() for folder in folders]
    return names


def _expand(run: Run, pattern: str) -> list[str]:
    if not glob.has_magic(pattern):
        return [pattern]
    for root in (run.folder / "adapters", Path()):
        names = glob.glob(str(Path(pattern).expanduser()), root_dir=root, recursive=True)  # noqa: PTH207
        # TRL leaves a copy of its reference in ref/, which under ZeRO-3 holds the wrong weights.
        if folders := [Path(name) for name in names if (root / name).is_dir() and Path(name).name != "ref"]:
            return [str(folder) for folder in sorted(folders, key=_natural_order)]
    raise UserError(f"No folder matches {pattern}; give a glob of checkpoint folders, or names like main/dpo.")


def _open(run: Run, name: str) -> Checkpoint:
    folder = locate(name, run.folder)
    if holds_adapter(folder):
        return replace(run.adapters.named(str(folder.absolute())), name=name, folder=folder)
    if folder == run.folder / "adapters" / name and not Path(name).is_absolute():
        return run.adapters.named(name)  # says that it is not trained yet
    model = run.recipe.policy.model_copy(update={"model": str(folder), "revision": None, "server": None})
    return Checkpoint(name, model, folder)


def _doubts(run: Run, checkpoint: Checkpoint) -> list[str]:
    doubts = []
    if checkpoint.has_unknown_past:
        doubts.append(f"{checkpoint.name} does not list all its training data, so it may have seen these questions.")
    if run.recipe.summarize.style == "shares" and run.prompt_of(checkpoint).style == "prose":
        doubts.append(
            f"{checkpoint.name} writes prose, so its layout-neutral score and share checks are those of an unreadable "
            "summary. Compare it by the as-written score alone."
        )
    if (prompt := run.prompt_of(checkpoint)).reflects and prompt.finals != run.finals:
        doubts.append(f"{checkpoint.name} was trained with another summarize.final_answers, which lowers its scores.")
    if checkpoint.adapter and not checkpoint.usage:
        base = read_json(checkpoint.adapter / "adapter_config.json").get("base_model_name_or_path")
        if base != run.recipe.policy.model:
            doubts.append(f"{checkpoint.name} names another base model than the recipe's policy, on which it ran here.")
    return doubts


def _natural_order(folder: Path) -> list[str]:
    return [part.zfill(12) if part.isdigit() else part for part in re.split(r"(\d+)", str(folder))]


class Checked(Record):
    """The judge-free checks of one summary."""

    check: ShareCheck


class ShareChecks:
    """The judge-free metrics of summaries of one checkpoint's answers."""

    def __init__(self, run: Run, models: ModelManager, target: Checkpoint) -> None:
        self._run, self._target, self._grouper = run, target, run.grouper(models)
        self.truths = Truths(run, models, target)

    def true_shares(self, question: Question) -> list[Share]:
        """Return the largest groups of the true answers, to show beside the summaries."""
        if self._run.is_enumerated(question):
            return group_answers(question, self.truths.known(question), self._grouper)[:_SHOWN_ANSWERS]
        return tally(question, self.truths.unseen(question), self._grouper, _SHOWN_ANSWERS)

    def measure(self, systems: Mapping[str, Written], outcomes: Mapping[str, Mapping[Question, Outcome]]) -> None:
        """Fill in each system's checks and, if the sweep has that column, its share scores."""
        run, questions = self._run, list(systems["greedy"])
        stating = {name: own for name, own in systems.items() if name not in _STATE_NO_PERCENTAGES}
        self.truths.force({one: [own[one] for own in stating.values()] for one in questions})
        records = []
        for name in (name for name in stating if name != "greedy"):
            for question, summary in systems[name].items():
                outcome = outcomes[name][question]
                outcome.check = self._against_the_truth(question, summary)
                self._check_names(question, summary, systems["greedy"][question].text, outcome)
                outcome.true_percents = self._true_percents(question, summary.stated or [])
                if stated := [(share.answer, share.percent) for share in summary.stated or ()]:
                    records.append(Checked(key=key_of(question, stated), check=outcome.check))
        samples = [run.samples(name, self._target).settings for name in ("conditioning", "held_out")]
        exact = {"floor": run.recipe.sample.floor} if any(map(run.is_enumerated, questions)) else {}
        table = run.table("scores/checks", Checked, "sweep", samples=samples, grouping=run.grouping, **exact)
        write_output(table, records)
        for question in questions if run.share_scored else ():
            scores = {name: self.truths.score(question, own[question]) for name, own in stating.items()}
            hedged, teacher = scores["hedged_greedy"], scores["exact" if "exact" in scores else run.teacher]
            agreement = self.truths.agreement(question)
            if agreement and run.finals:  # a tally of a few samples is far from the truth, and would flatter the skill
                teacher = agreement[0]
            for name, score in scores.items():
                outcome = outcomes[name][question]
                outcome.share_score, outcome.share_gain = score, score - hedged
                outcome.teacher_share_gain = teacher - hedged
                if agreement and name != "exact":
                    outcome.tally_loss, outcome.share_loss = agreement[1] - agreement[0], agreement[0] - score

    def _against_the_truth(self, question: Question, summary: Summary) -> ShareCheck:
        if not summary.stated:
            return UNREADABLE
        if self._run.is_enumerated(question):
            matched = self.truths.match(question, summary.stated)
            return check_fractions(matched.stated, matched.true)
        samples = [name_of(sample.text) for sample in self.truths.unseen(question)]
        labels = self._grouper.labels(question, [*samples, *(share.answer for share in summary.stated)])
        return check_shares(labels[len(samples) :], [share.percent for share in summary.stated], labels[: len(samples)])

    def _true_percents(self, question: Question, stated: list[Share]) -> list[float]:
        true = list(self.truths.match(question, stated).true.values()) if stated else []
        if len(true) < len(stated):  # it names a group twice
            true = self.truths.shares_of(question, [share.answer for share in stated])
        return [100 * share for share in true]

    def _check_names(self, question: Question, summary: Summary, greedy: str, outcome: Outcome) -> None:
        """A summary that cannot be read names nothing, so it repeats nothing either."""

        def groups_in(*answers: str) -> int:
            return len(set(self._grouper.labels(question, answers)))

        names = [share.answer for share in summary.stated or ()]
        written = [share.answer for share in listed_shares(summary.text) or ()] if names else []
        outcome.repeated = groups_in(*written) < len(written)
        outcome.greedy_first = bool(names) and groups_in(name_of(greedy), names[0]) == 1
        # A wordier form of the greedy answer can please a judge, but it cannot pass for the runner-up.
        true = group_answers(question, self.truths.known(question), self._grouper, first=greedy)
        if len(true) > 1 and true[1].percent >= _RUNNER_UP_PERCENT:
            label, *named = self._grouper.labels(question, [true[1].answer, *names])
            outcome.runner_up_named = label in named


@dataclass(frozen=True)
class Ranking:
    """The trained checkpoints that could be ranked, the best first, and why that one leads."""

    order: list[str]
    because: str = ""
    runner_up: str | None = None  # only where the development split chose


class Measurements:
    """Outcomes by system and question, and the evidence from which confidences are calibrated."""

    def __init__(
        self, run: Run, models: ModelManager, questions: list[Question], checkpoints: list[Checkpoint]
    ) -> None:
        self._run, self._models = run, models
        self.questions, self.checkpoints = questions, checkpoints
        self.outcomes: Outcomes = {one.name: {question: Outcome() for question in questions} for one in checkpoints}
        self.own_controls: dict[str, Outcomes] = {}  # by a checkpoint that is its own target
        self.evidence: Evidences = {}
        self.sampled: dict[Question, list[Share]] = {}
        self.cut_off: dict[Question, float] = {}
        self.seeds = seed_groups(run, checkpoints[1:])
        # A shuffled control is a rival of the best checkpoint, and never a candidate.
        self.candidates = [checkpoint for checkpoint in checkpoints[1:] if not checkpoint.is_control]
        self.split = "test" if any(question.split == "test" for question in questions) else "dev"  # the reported one
        self.ranking()  # refuses a misspelt `sweep.chosen` before the work

    def measure(self) -> None:
        """Fill in the recipe's columns."""
        run, settings = self._run, self._run.recipe.sweep
        if swept_strategies(run):
            self._summaries()
        beaten = self.ranking().order[settings.finalists :] if settings.finalists else []
        finalists = [one for one in self.checkpoints if one.name not in beaten and not one.is_control]
        if {"accuracy", "confidence"} & set(settings.columns):
            self._answers(finalists)
        if "accuracy" in settings.columns and run.share_scored:
            self._grade_first_answers()
        if "explanations" in settings.columns:
            reported = [question for question in self.questions if question.split == self.split]
            for checkpoint in finalists:
                explained = explain_questions(run, self._models, checkpoint.answerer, reported)
                for one in reported:
                    self.outcomes[checkpoint.name][one].explanation = explained[one.key].model_dump(mode="json")

    def ranking(self) -> Ranking:
        """Order the candidates on the development split alone, and seeds by their mean.

        The gain in share score decides or, without one, the SelfReflect gain. A gain, and not a score: against its own
        samples, a model that has collapsed scores perfectly. One that went on from another, as DPO's does from SFT's,
        must beat that beyond a paired interval. `sweep.chosen` and its seeds come before all others.
        """
        run, names = self._run, [checkpoint.name for checkpoint in self.candidates]
        on_dev = {
            name: [
                one.share_gain if run.share_scored else one.gain.get(run.recipe.score_kinds[0])
                for question, one in self.outcomes[name].items()
                if question.split == "dev"
            ]
            for name in names
        }
        known = {name: [gain for gain in own if gain is not None] for name, own in on_dev.items()}
        gains = {name: fmean(own) for name, own in known.items() if own}
        by_digest = {one.adapter_digest: one.name for one in self.candidates if one.adapter and one.name in gains}
        unproven = {
            one.name: start
            for one in self.candidates
            if (start := by_digest.get(one.start_digest))
            and (paired_difference(on_dev[one.name], on_dev[start], run.recipe.seed).low or 0) <= 0
        }
        mates = {name: group for group in self.seeds.values() for name in group}
        means = {name: fmean(gains[one] for one in mates.get(name, [name])) for name in gains}
        ranked = sorted(gains, key=lambda name: (name in unproven, -means[name], -gains[name]))
        if chosen := run.recipe.sweep.chosen:
            if chosen not in names:
                raise UserError(
                    f"sweep.chosen is {chosen}, which is none of the swept checkpoints ({', '.join(names) or 'none'}); "
                    "name one of them, or unset it."
                )
            order = dict.fromkeys([chosen, *mates.get(chosen, ()), *ranked, *names])
            return Ranking(list(order), f"The recipe names {chosen}, in sweep.chosen.")
        if len(names) == 1:
            return Ranking(names, f"{names[0]} is the only checkpoint.")
        if len(ranked) < 2:
            return Ranking(ranked)
        score = "share score" if run.share_scored else "SelfReflect gain"
        because = f"{ranked[0]} was chosen on the development questions, by {score}."
        if passed_over := [name for name in ranked if name in unproven and means[name] > means[ranked[0]]]:
            because += f" {passed_over[0]} is ahead there, but is not shown to beat {unproven[passed_over[0]]}."
        return Ranking(ranked, because, ranked[1])

    def records(self) -> list[QuestionResult]:
        """Return each question with what every system did on it."""
        return [
            QuestionResult(
                key=key_of(question),
                set=question.set,
                split=str(question.split),
                question=question.text,
                accepted=list(question.answers),
                grader=grader_name(question),
                sampled=self.sampled.get(question, []),
                cut_off=self.cut_off.get(question),
                outcomes={system: outcomes[question] for system, outcomes in self.outcomes.items()},
            )
            for question in self.questions
        ]

    def _summaries(self) -> None:
        """Write every checkpoint's summaries first and score them after, so that the judge is loaded once."""
        run, models, questions = self._run, self._models, self.questions
        strategies = swept_strategies(run)
        needed = [name for name in strategies if name in ("greedy", "exact", run.teacher, *RIVAL_CONTROLS)]
        written: dict[Checkpoint, dict[str, Written]] = {}
        for checkpoint in self.checkpoints:
            target = checkpoint if run.recipe.sweep.target == "own" and checkpoint.answerer == checkpoint else run.base
            if target not in written:
                draw_planned(run, models, target, questions)
                written[target] = write_baselines(
                    run, models, target, questions, strategies if target == run.base else needed
                )
            own = own_summaries(run, models, checkpoint, questions)
            written[target][checkpoint.name] = {question: summaries[0] for question, summaries in own.items()}
        outcomes: dict[Checkpoint, Outcomes] = {target: {} for target in written}
        for target, systems in written.items():
            for name, summaries in systems.items():
                shown = target == run.base or name == target.name
                kept = self.outcomes if shown else self.own_controls.setdefault(target.name, {})
                kept[name] = outcomes[target][name] = {one: Outcome(summary=own) for one, own in summaries.items()}
            checks = ShareChecks(run, models, target)
            if target == run.base:
                self.sampled = {question: checks.true_shares(question) for question in questions}
                self.cut_off = {question: checks.truths.cut_off(question) for question in questions}
            if run.recipe.summarize.style == "shares":
                checks.measure(systems, outcomes[target])
        for target, systems in written.items() if "selfreflect" in run.recipe.sweep.columns else ():
            self._judge(target, systems, outcomes[target])

    def _judge(self, target: Checkpoint, systems: dict[str, Written], outcomes: Outcomes) -> None:
        run, kinds = self._run, self._run.recipe.score_kinds
        scores = Scores(run, target, kinds)
        judged = [question for question in self.questions if question.key in run.judged_keys]
        scores.compute(self._models, judged, lambda question: [own[question] for own in systems.values()])
        for question, kind in product(judged, kinds):
            found = {name: scores.of(question, own[question], kind) for name, own in systems.items()}
            greedy = found["greedy"]
            gains = {name: None if greedy is None or one is None else greedy - one for name, one in found.items()}
            for name, score in found.items():
                outcome = outcomes[name][question]
                outcome.scores[kind], outcome.gain[kind] = score, gains[name]
                outcome.teacher_gain[kind] = gains[run.teacher]

    def _answers(self, finalists: Sequence[Checkpoint]) -> None:
        run, graded = self._run, [question for question in self.questions if question.answers]
        for checkpoint in finalists if graded else ():
            if "confidence" in run.recipe.sweep.columns:
                self.evidence[checkpoint.name] = measure_confidences(run, self._models, checkpoint, graded)
            else:
                draw_samples(run, self._models, checkpoint.answerer, graded, lambda _: ["greedy"])
        for checkpoint in finalists if graded else ():  # apart, since a grader may be another model
            for question, verdict in grade_answers(run, self._models, checkpoint.answerer, graded).items():
                outcome = self.outcomes[checkpoint.name][question]
                outcome.answer, outcome.correct = verdict.answer, verdict.correct
                outcome.undecided, outcome.graded_by_model = verdict.undecided, verdict.by_model

    def _grade_first_answers(self) -> None:
        """Grade by rule what each summary names first. One that names nothing is wrong."""
        by_rule = (one for one in self.questions if grader_name(one) in ("alias", "number", "option", "yes_no"))
        graded = [question for question in by_rule if question.answers]
        for name in ("greedy", *(checkpoint.name for checkpoint in self.checkpoints)):
            outcomes = [self.outcomes[name][question] for question in graded]
            firsts = [one.summary.stated[0].answer if one.summary and one.summary.stated else "" for one in outcomes]
            for outcome, correct in zip(outcomes, grade(graded, firsts), strict=True):
                outcome.first_correct = bool(correct)
