"""The work of a sweep, on all processes: find its checkpoints, and see what every system does on every question."""

import glob
import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean

from reflectune.common import UserError
from reflectune.confidence.estimator import Evidence
from reflectune.data.question import Question
from reflectune.data_gen.sample import draw_planned, draw_samples, swept_strategies
from reflectune.data_gen.summaries import Truths, Written, own_summaries, write_baselines
from reflectune.eval.confidences import Confidences, sample_sets
from reflectune.inference.manager import ModelManager
from reflectune.scoring.grading import grade, grader_name
from reflectune.settings.stages import ScoreKind
from reflectune.settings.training import TRAINERS
from reflectune.stats.intervals import paired_difference
from reflectune.store.calls import Scores, explain_questions, grade_answers
from reflectune.store.checkpoints import Checkpoint, group_by_seed, holds_adapter, locate, trainer_of
from reflectune.store.files import read_json
from reflectune.store.records import Outcome, QuestionResult, SampleSet, key_of, write_output
from reflectune.store.run import Run
from reflectune.store.table import Record, from_all, from_main, is_main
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
from reflectune.summaries.strategies import Summary
from reflectune.summaries.teachers import tally

log = logging.getLogger(__name__)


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
    names = from_main([name for pattern in named for name in _expand(run, pattern)] if named else _adapters_of(run))
    opened: dict[str, tuple[Checkpoint, list[str]]] = {}
    for name in dict.fromkeys(name for name in names if name != "base"):
        try:
            checkpoint = _open(run, name)
            if not any(
                table.path.exists() for table in (run.one_pass("basic", checkpoint), run.samples("greedy", checkpoint))
            ):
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


def unseen_questions(run: Run, found: CheckpointSelection) -> list[Question]:
    """Return the evaluation questions that none of the checkpoints is known to have been trained on."""
    trained = set().union(*(checkpoint.trained_on() or () for checkpoint in found.checkpoints))
    questions = [question for question in run.evaluation_questions if question.text_key not in trained]
    if not questions:
        raise UserError("The checkpoints were trained on every evaluation question; name another question set.")
    if seen := len(run.evaluation_questions) - len(questions):
        found.warnings.append(f"{seen} evaluation questions are left out, because a checkpoint was trained on them.")
    return questions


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
    if checkpoint.adapter and not checkpoint.usage:
        base = read_json(checkpoint.adapter / "adapter_config.json").get("base_model_name_or_path")
        if base != run.recipe.policy.model:
            doubts.append(f"{checkpoint.name} names another base model than the recipe's policy, on which it ran here.")
    return doubts


def _natural_order(folder: Path) -> list[str]:
    return [part.zfill(12) if part.isdigit() else part for part in re.split(r"(\d+)", str(folder))]


_STATE_NO_PERCENTAGES = ("greedy", "repeated_greedy", "no_answer", "concatenate")
_SHOWN_ANSWERS = 8
_RUNNER_UP_PERCENT = 5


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
        stating = {name: own for name, own in systems.items() if name not in _STATE_NO_PERCENTAGES[1:]}
        self.truths.force({one: [own[one] for own in stating.values()] for one in questions})
        records = []
        for name in (name for name in stating if name != "greedy"):
            for question, summary in systems[name].items():
                check = outcomes[name][question].check = self._check(question, summary)
                outcomes[name][question].repeated = self._repeats(question, summary)
                greedy = systems["greedy"][question].text
                outcomes[name][question].greedy_first = self._opens_with(question, summary, greedy)
                outcomes[name][question].runner_up_named = self._names_runner_up(question, summary, greedy)
                stated = [(share.answer, share.percent) for share in summary.stated or ()]
                records += [Checked(key=key_of(question, stated), check=check)] * bool(stated)
        samples = [run.samples(name, self._target).settings for name in ("conditioning", "held_out")]
        exact = {"floor": run.recipe.sample.floor} if any(map(run.is_enumerated, questions)) else {}
        write_output(
            run.table("scores/checks", Checked, "sweep", samples=samples, grouping=run.grouping, **exact), records
        )
        for question in questions if run.share_scored else ():
            scores = {name: self.truths.score(question, own[question]) for name, own in stating.items()}
            hedged, teacher = scores["hedged_greedy"], scores["exact" if "exact" in scores else run.teacher]
            for name, score in scores.items():
                outcome = outcomes[name][question]
                outcome.share_score, outcome.share_gain = score, score - hedged
                outcome.teacher_share_gain = teacher - hedged

    def _check(self, question: Question, summary: Summary) -> ShareCheck:
        if not summary.stated:
            return UNREADABLE
        if self._run.is_enumerated(question):
            matched = self.truths.match(question, summary.stated)
            return check_fractions(matched.stated, matched.true)
        samples = [name_of(sample.text) for sample in self.truths.unseen(question)]
        labels = self._grouper.labels(question, [*samples, *(share.answer for share in summary.stated)])
        return check_shares(labels[len(samples) :], [share.percent for share in summary.stated], labels[: len(samples)])

    def _opens_with(self, question: Question, summary: Summary, answer: str) -> bool:
        names = [share.answer for share in summary.stated or ()][:1]
        return bool(names) and len(set(self._grouper.labels(question, [name_of(answer), *names]))) == 1

    def _names_runner_up(self, question: Question, summary: Summary, greedy: str) -> bool | None:
        """A wordier form of the greedy answer can please a judge, but it cannot pass this."""
        groups = group_answers(question, self.truths.known(question), self._grouper, first=greedy)
        if len(groups) < 2 or groups[1].percent < _RUNNER_UP_PERCENT:
            return None
        label, *named = self._grouper.labels(question, [one.answer for one in (groups[1], *(summary.stated or ()))])
        return label in named

    def _repeats(self, question: Question, summary: Summary) -> bool:
        """A summary that cannot be read is counted as that, and not here too."""
        names = [share.answer for share in listed_shares(summary.text) or ()] if summary.stated else []
        return len(names) > 1 and len(set(self._grouper.labels(question, names))) < len(names)


RIVAL_CONTROLS = ("hedged_greedy", "length", "borrowed", "repeated_greedy")

Outcomes = dict[str, dict[Question, Outcome]]  # by system


class Measurements:
    """Outcomes by system and question, and the evidence from which confidences are calibrated."""

    def __init__(
        self, run: Run, models: ModelManager, questions: list[Question], checkpoints: list[Checkpoint]
    ) -> None:
        self._run, self._models = run, models
        self.questions, self.checkpoints = questions, checkpoints
        self.outcomes: Outcomes = {one.name: {question: Outcome() for question in questions} for one in checkpoints}
        self.own_controls: dict[str, Outcomes] = {}  # by a checkpoint that is its own target
        self.evidence: dict[str, dict[Question, Evidence]] = {}
        self.sampled: dict[Question, list[Share]] = {}
        self.cut_off: dict[Question, float] = {}
        self.seeds: dict[str, list[str]] = seed_groups(run, checkpoints[1:])
        names = [checkpoint.name for checkpoint in self.candidates]
        if (chosen := run.recipe.sweep.chosen) and chosen not in names:
            raise UserError(
                f"sweep.chosen is {chosen}, which is none of the swept checkpoints ({', '.join(names) or 'none'}); "
                "name one of them, or unset it."
            )

    def measure(self) -> None:
        """Fill in the recipe's columns."""
        run, settings = self._run, self._run.recipe.sweep
        if swept_strategies(run):
            self._summaries()
        beaten = self.ranking()[settings.finalists :] if settings.finalists else []
        finalists = [one for one in self.checkpoints if one.name not in beaten and not one.is_control]
        if {"accuracy", "confidence"} & set(settings.columns):
            self._answers(finalists)
        if "accuracy" in settings.columns and run.share_scored:
            self._grade_first_answers()
        if "explanations" in settings.columns:
            reported = [question for question in self.questions if question.split == self.reported_split]
            for checkpoint in finalists:
                explained = explain_questions(run, self._models, checkpoint.answerer, reported)
                for question in reported:
                    self.outcomes[checkpoint.name][question].explanation = explained[question.key].model_dump(
                        mode="json"
                    )

    @property
    def reported_split(self) -> str:
        """The test split, unless the sweep has none."""
        return "test" if any(question.split == "test" for question in self.questions) else "dev"

    @property
    def candidates(self) -> list[Checkpoint]:
        """The checkpoints that can be called best: all but the base and shuffled controls."""
        return [checkpoint for checkpoint in self.checkpoints[1:] if not checkpoint.is_control]

    def ranking(self) -> list[str]:
        """Order the trained checkpoints on the development split alone, the best first, and seeds by their mean.

        The gain in share score decides or, without one, the SelfReflect gain. A gain, and not a score: against its own
        samples, a model that has collapsed scores perfectly. One that went on from another, as DPO's does from SFT's,
        must beat that beyond a paired interval. `sweep.chosen` and its seeds come before all others.
        """
        run, kind = self._run, self._run.recipe.score_kinds[0]
        on_dev = {
            checkpoint.name: [
                one.share_gain if run.share_scored else one.gain.get(kind)
                for question, one in self.outcomes[checkpoint.name].items()
                if question.split == "dev"
            ]
            for checkpoint in self.candidates
        }
        known = {name: [gain for gain in own if gain is not None] for name, own in on_dev.items()}
        gains = {name: fmean(own) for name, own in known.items() if own}
        by_digest = {one.adapter_digest: one.name for one in self.candidates if one.adapter and one.name in gains}
        unproven = {
            one.name
            for one in self.candidates
            if (start := by_digest.get(one.start_digest))
            and (paired_difference(on_dev[one.name], on_dev[start], run.recipe.seed).low or 0) <= 0
        }
        mates = {name: names for names in self.seeds.values() for name in names}
        means = {name: fmean(gains[one] for one in mates.get(name, [name])) for name in gains}
        ranked = sorted(gains, key=lambda name: (name in unproven, -means[name], -gains[name]))
        if chosen := run.recipe.sweep.chosen:
            return list(dict.fromkeys([chosen, *mates.get(chosen, ()), *ranked, *(c.name for c in self.candidates)]))
        return ranked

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
        outcomes = {target: self._outcomes_of(target, systems) for target, systems in written.items()}
        for target, systems in written.items():
            checks = ShareChecks(run, models, target)
            if target == run.base:
                self.sampled = {question: checks.true_shares(question) for question in questions}
                self.cut_off = {question: checks.truths.cut_off(question) for question in questions}
            if run.recipe.summarize.style == "shares":
                checks.measure(systems, outcomes[target])
        for target, systems in written.items() if "selfreflect" in run.recipe.sweep.columns else ():
            self._judge(target, systems, outcomes[target])

    def _outcomes_of(self, target: Checkpoint, systems: dict[str, Written]) -> Outcomes:
        outcomes = {
            name: {one: Outcome(summary=summary) for one, summary in own.items()} for name, own in systems.items()
        }
        for name, own in outcomes.items():
            shown = target == self._run.base or name == target.name
            (self.outcomes if shown else self.own_controls.setdefault(target.name, {}))[name] = own
        return outcomes

    def _judge(self, target: Checkpoint, systems: dict[str, Written], outcomes: Outcomes) -> None:
        run, kinds = self._run, self._run.recipe.score_kinds
        scores = Scores(run, target, kinds)
        judged = [question for question in self.questions if question.key in run.judged_keys]
        scores.compute(self._models, judged, lambda question: [own[question] for own in systems.values()])
        for question in judged:
            found = {
                name: {kind: scores.of(question, own[question], kind) for kind in kinds}
                for name, own in systems.items()
            }
            for name, own in found.items():
                outcome = outcomes[name][question]
                outcome.scores, outcome.gain = own, _gain(found["greedy"], own)
                outcome.teacher_gain = _gain(found["greedy"], found[run.teacher])

    def _answers(self, finalists: Sequence[Checkpoint]) -> None:
        run = self._run
        graded = [question for question in self.questions if question.answers]
        confident = "confidence" in run.recipe.sweep.columns
        sets: Sequence[SampleSet] = sample_sets(run) if confident else ["greedy"]
        for checkpoint in finalists if graded else ():
            draw_samples(run, self._models, checkpoint.answerer, graded, lambda _: sets)
            if confident:
                confidences = Confidences(run, self._models, checkpoint, graded)
                confidences.measure()
                self.evidence[checkpoint.name] = confidences.evidence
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


def _gain(greedy: dict[ScoreKind, float | None], other: dict[ScoreKind, float | None]) -> dict[ScoreKind, float | None]:
    pairs = ((kind, greedy[kind], other[kind]) for kind in greedy)
    return {kind: None if before is None or after is None else before - after for kind, before, after in pairs}
