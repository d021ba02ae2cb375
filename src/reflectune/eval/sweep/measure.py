"""The work of a sweep, on all processes: what every system does on every question."""

from collections.abc import Sequence
from statistics import fmean

from reflectune.confidence.calibrator import Evidence
from reflectune.data.questions.question import Question
from reflectune.data_gen.answers import ALL_SETS, draw_samples
from reflectune.data_gen.summaries import write_baselines, write_one_pass
from reflectune.eval.sweep.checks import check_summaries, fresh_samples
from reflectune.eval.sweep.confidences import Confidences
from reflectune.inference.manager import ModelManager
from reflectune.settings.summaries import ScoreKind
from reflectune.store.checkpoints import Checkpoint
from reflectune.store.grades import grade_answers
from reflectune.store.records import SampleSet, Summary, key_of
from reflectune.store.results import Outcome
from reflectune.store.run import Run
from reflectune.store.scores import Scores
from reflectune.summaries.grouping import Grouper
from reflectune.summaries.shares import Share
from reflectune.summaries.strategies import tally

_STATE_NO_PERCENTAGES = ("greedy", "repeated_greedy", "no_answer", "concatenate")
RIVAL_CONTROLS = ("hedged_greedy", "borrowed", "repeated_greedy")
_SHOWN_ANSWERS = 8

Written = dict[str, dict[Question, Summary]]  # by system


class Measurements:
    """Outcomes by system and question, and the evidence from which confidences are calibrated."""

    def __init__(
        self, run: Run, models: ModelManager, questions: list[Question], checkpoints: list[Checkpoint]
    ) -> None:
        self._run, self._models = run, models
        self.questions, self.checkpoints = questions, checkpoints
        self.outcomes = {one.name: {question: Outcome() for question in questions} for one in checkpoints}
        self.own_controls: dict[str, dict[str, dict[Question, Outcome]]] = {}  # by a checkpoint that is its own target
        self.evidence: dict[str, dict[Question, Evidence]] = {}
        self.sampled: dict[Question, list[Share]] = {}

    def measure(self) -> None:
        """Fill in the recipe's columns."""
        run, settings = self._run, self._run.recipe.sweep
        if "selfreflect" in settings.columns:
            self._selfreflect()
        beaten = self.ranking()[settings.finalists :] if settings.finalists else []
        finalists = [one for one in self.checkpoints if one.name not in beaten and not one.is_control]
        if {"accuracy", "confidence"} & set(settings.columns):
            self._answers(finalists)
        if "explanations" in settings.columns:
            from reflectune.store.explanations import explain_questions

            reported = [question for question in self.questions if question.split == self.reported_split]
            for checkpoint in finalists:
                explained = explain_questions(run, self._models, checkpoint, reported)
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
        """Order the trained checkpoints by their gain over greedy on the development split alone, the best first.

        The gain and not the score decides: against its own samples, a model that has collapsed scores perfectly.
        """
        kind, gains = self._run.recipe.score_kinds[0], {}
        for checkpoint in self.candidates:
            on_dev = (
                one.gain.get(kind)
                for question, one in self.outcomes[checkpoint.name].items()
                if question.split == "dev"
            )
            if known := [gain for gain in on_dev if gain is not None]:
                gains[checkpoint.name] = fmean(known)
        return sorted(gains, key=lambda name: -gains[name])

    def _selfreflect(self) -> None:
        """Write every checkpoint's summaries first and score them after, so that the judge is loaded once."""
        run, models, questions = self._run, self._models, self.questions
        own = run.recipe.sweep.target == "own"
        written: dict[Checkpoint, Written] = {}
        scores: dict[Checkpoint, Scores] = {}
        for checkpoint in self.checkpoints:
            target = checkpoint if own else run.base
            if target not in written:
                scores[target] = Scores(run, target, run.recipe.score_kinds)
                draw_samples(run, models, target, questions, lambda _: ALL_SETS)
                written[target] = self._baselines(target)
            table = write_one_pass(run, models, checkpoint, questions)
            written[target][checkpoint.name] = {one: table[key_of(one)].summaries[0] for one in questions}
        for target, systems in written.items():
            self._score(target, systems, scores[target])

    def _baselines(self, target: Checkpoint) -> Written:
        needed = ("greedy", self._run.recipe.summarize.teacher, *RIVAL_CONTROLS)
        systems: Written = {}
        for question, summaries in write_baselines(self._run, self._models, target, self.questions).items():
            for summary in summaries:
                if target == self._run.base or summary.name in needed:
                    systems.setdefault(summary.name, {})[question] = summary
        return systems

    def _score(self, target: Checkpoint, systems: Written, scores: Scores) -> None:
        run, recipe, questions = self._run, self._run.recipe, self.questions
        scores.compute(self._models, questions, lambda question: [system[question] for system in systems.values()])
        fresh = fresh_samples(run, target, questions)
        if target == run.base:
            self.sampled = {one: tally(one, fresh[one], Grouper(), _SHOWN_ANSWERS) for one in questions}

        def scores_of(name: str, question: Question) -> dict[ScoreKind, float | None]:
            return {kind: scores.of(question, systems[name][question], kind) for kind in recipe.score_kinds}

        greedy = {question: scores_of("greedy", question) for question in questions}
        teacher = {one: _gain(greedy[one], scores_of(recipe.summarize.teacher, one)) for one in questions}
        for name in systems:
            shown = target == run.base or name == target.name
            kept = self.outcomes if shown else self.own_controls.setdefault(target.name, {})
            checks = {}
            if recipe.summarize.style == "shares" and name not in _STATE_NO_PERCENTAGES:
                checks = check_summaries(run, self._models, target, systems[name], fresh)
            kept[name] = {}
            for question in questions:
                own = scores_of(name, question)
                kept[name][question] = Outcome(
                    summary=systems[name][question],
                    scores=own,
                    gain=_gain(greedy[question], own),
                    teacher_gain=teacher[question],
                    check=checks.get(question),
                )

    def _answers(self, finalists: Sequence[Checkpoint]) -> None:
        run, settings = self._run, self._run.recipe.sweep
        graded = [question for question in self.questions if question.answers]
        confident = "confidence" in settings.columns and bool(graded)
        sets: list[SampleSet] = ["greedy"]
        if confident and "self_consistency" in settings.confidences:
            sets.append("teacher")
        for checkpoint in finalists if graded else ():
            draw_samples(run, self._models, checkpoint, graded, lambda _: sets)
            if confident:
                confidences = Confidences(run, self._models, checkpoint, graded)
                confidences.measure()
                self.evidence[checkpoint.name] = confidences.evidence
        for checkpoint in finalists if graded else ():  # apart, since a grader may be another model
            for question, verdict in grade_answers(run, self._models, checkpoint, graded).items():
                outcome = self.outcomes[checkpoint.name][question]
                outcome.answer, outcome.correct = verdict.answer, verdict.correct


def _gain(greedy: dict[ScoreKind, float | None], other: dict[ScoreKind, float | None]) -> dict[ScoreKind, float | None]:
    pairs = ((kind, greedy[kind], other[kind]) for kind in greedy)
    return {kind: None if before is None or after is None else before - after for kind, before, after in pairs}
