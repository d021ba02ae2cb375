"""The work of a sweep, on all processes: what every system does on every question."""

from collections.abc import Sequence
from statistics import fmean

from reflectune.confidence.estimator import Evidence
from reflectune.data.questions.question import Question
from reflectune.data_gen.answers import draw_samples
from reflectune.data_gen.plan import swept_strategies
from reflectune.data_gen.sample import draw_planned
from reflectune.data_gen.summaries import Written, own_summaries, write_baselines
from reflectune.errors import UserError
from reflectune.eval.sweep.checkpoints import seed_groups
from reflectune.eval.sweep.checks import ShareChecks
from reflectune.eval.sweep.confidences import Confidences, sample_sets
from reflectune.inference.manager import ModelManager
from reflectune.scoring.grading import grade, grader_name
from reflectune.settings.summaries import ScoreKind
from reflectune.stats.intervals import paired_difference
from reflectune.store.checkpoints import Checkpoint
from reflectune.store.grades import grade_answers
from reflectune.store.records import SampleSet, key_of
from reflectune.store.results import Outcome, QuestionResult
from reflectune.store.run import Run
from reflectune.store.scores import Scores
from reflectune.summaries.shares import Share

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
            from reflectune.store.explanations import explain_questions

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
