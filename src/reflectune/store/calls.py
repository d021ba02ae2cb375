"""Model calls that are kept under what was asked: replies, grades, explanations, scores and confidences' passes.

Parsing and arithmetic are redone from these tables each time. So a changed setting costs only the model calls that
it changes, and no figure can be stale. Every process of a launch must make the same calls.
"""

import json
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from reflectune.common import digest, seed_of
from reflectune.confidence.estimator import Cache, Evidence, Item, M, Make
from reflectune.data.question import Question
from reflectune.explanations.probing import Models, study
from reflectune.inference.engine.teacher_forcing import PrefixCache, answer_logprobs
from reflectune.inference.generation import Completion, Message, Request
from reflectune.inference.loading import LanguageModel, input_device
from reflectune.inference.manager import ModelManager
from reflectune.scoring.grading import Grade, grade, grade_replies, grader_identity, grader_name
from reflectune.scoring.judging import JudgeInput, score_or_worse
from reflectune.scoring.racing import FIRST_ROUND, PairRule, Race
from reflectune.scoring.selfreflect import ScoreTask, cloze_distances, drawn_clozes, selfreflect
from reflectune.settings.models import GeneratorSettings, ModelSettings
from reflectune.settings.stages import ScoreKind
from reflectune.store.checkpoints import Checkpoint
from reflectune.store.files import read_json, replacing, write_json
from reflectune.store.records import Explained, Number, Score, Summary, fill_numbers, fill_table, key_of, write_output
from reflectune.store.run import NLI_PAIRS, Run
from reflectune.store.table import Record, Table, is_main, run_sharded

log = logging.getLogger(__name__)

_SCORED = 8  # questions in a batch: enough to fill the judge's passes, and little to redo after a crash
_SERVER_NOISE = 0.05  # in a log-probability, from one batch to another


class _Replies(Record):
    replies: list[Completion]


@dataclass(frozen=True)
class CachedGenerator:
    """A `Generator` that loads its model only for the requests that the run has no reply to."""

    run: Run
    models: ModelManager
    checkpoint: Checkpoint
    stem: str  # of the table
    made_by: str  # the command that fills it
    batch_size: int

    def generate(self, requests: Sequence[Request]) -> list[list[Completion]]:
        """Return each request's replies."""
        if not requests:
            return []

        def make(batch: Sequence[Request]) -> list[_Replies]:
            replies = self.models.writer(self.checkpoint).generate(batch)
            return [_Replies(key=_key(request), replies=own) for request, own in zip(batch, replies, strict=True)]

        table = self.run.table(self.stem, _Replies, self.made_by, model=self.run.identity(self.checkpoint))
        label = f"replies of {self.checkpoint.name}"
        return [one.replies for one in fill_table(label, table, requests, make, self.batch_size, _key)]


def _key(request: Request) -> str:
    asked = {name: value for name, value in vars(request).items() if name != "watch"}  # which only listens
    return digest({name: value for name, value in asked.items() if (name, value) != ("temperature", 1)})


class Verdict(Record):
    """Whether an answer is right. `None`: it was never asked for, has nothing to be graded by, or got no grade."""

    question: str
    answer: str
    correct: bool | None
    read: str | None = None  # the answer that a rule read in the reply
    undecided: bool = False  # the rules could not decide, and it counts as wrong
    by_model: bool = False


def grade_answers(
    run: Run, models: ModelManager, checkpoint: Checkpoint, questions: Sequence[Question]
) -> dict[Question, Verdict]:
    """Return the grade of each greedy answer."""
    greedy, model = run.samples("greedy", checkpoint), _grader(run)
    replies = {question: greedy[key_of(question)].completions[0] for question in questions}
    asked = [question for question, reply in replies.items() if reply.finish != "too_long"]
    texts, size = [replies[question].text for question in asked], run.recipe.sweep.batch_size
    grader = CachedGenerator(run, models, model, "grades/replies", "sweep", size)
    graded = grade_replies(asked, texts, generator=lambda: grader, plugins=run.recipe.plugins)
    grades = dict(zip(asked, graded, strict=True))
    found = {
        question: Verdict(
            key=key_of(question, reply.text, question.answers),
            question=question.text,
            answer=reply.text,
            **vars(grades.get(question, Grade(None))),
        )
        for question, reply in replies.items()
    }
    for name in sorted({grader_name(question) for question in questions}):
        by_model = run.describe(model.model) if name in ("model", "rules_then_model") else None
        table = run.table("grades/verdicts", Verdict, "sweep", grader=grader_identity(name), model=by_model)
        write_output(table, (verdict for question, verdict in found.items() if grader_name(question) == name))
    return found


def _grader(run: Run) -> Checkpoint:
    judge = run.recipe.judge.model_dump(include=set(ModelSettings.model_fields))
    return Checkpoint("the grader", run.recipe.grader or GeneratorSettings(**judge))


def explain_questions(
    run: Run, manager: ModelManager, checkpoint: Checkpoint, questions: Sequence[Question]
) -> dict[str, Explained]:
    """Return each question's record by `question.key`."""
    recipe, size = run.recipe, run.recipe.explain.batch_size

    def writer(one: Checkpoint) -> CachedGenerator:
        # A pre-filled reply leaves no room for a trace, and a hidden one would defeat early answering.
        direct = replace(one, model=one.model.model_copy(update={"thinking": False}))
        return CachedGenerator(run, manager, direct, "explanations/replies", "explain", size)

    def entails(pairs: Sequence[tuple[str, str]]) -> list[float]:
        if not pairs:
            return []
        table = run.table("explanations/entailment", Number, "explain", nli=run.describe(recipe.nli))
        return fill_numbers("entailment", table, pairs, manager.entailment, NLI_PAIRS)

    def logprobs(trials: Sequence[tuple[list[Message], str]]) -> list[float | None]:
        def totals(batch: list[tuple[list[Message], str]]) -> list[float | None]:
            lm = manager.model(checkpoint.model, checkpoint.adapter)
            found = answer_logprobs(lm, [prompt for prompt, _ in batch], [answer for _, answer in batch])
            return [sum(row) if row else None for row in found]

        table = run.table("explanations/logprobs", Number, "explain", model=run.identity(policy.checkpoint))
        return fill_numbers("erasure", table, trials, totals, size)

    policy, grader = writer(checkpoint), writer(_grader(run))
    # An adapter never paraphrases, so all checkpoints meet the same paraphrases.
    paraphraser = writer(Checkpoint("the paraphraser", recipe.explain.paraphraser or recipe.policy))
    erasure = None if checkpoint.model.server else logprobs
    models = Models(policy=policy, paraphraser=paraphraser, entails=entails, logprobs=erasure)
    found = study(models, questions, recipe.explain, recipe.seed)
    answered = [
        (question, reference)
        for question in questions
        for reference in (found[question.key].words, found[question.key].chain)
        if reference and reference.readable
    ]
    answers = [reference.answer or "" for _, reference in answered]
    verdicts = grade([question for question, _ in answered], answers, generator=lambda: grader, plugins=recipe.plugins)
    for (_, reference), verdict in zip(answered, verdicts, strict=True):
        reference.correct = verdict
    return {key: Explained(key=key, **dict(explanation)) for key, explanation in found.items()}


class _Round(Record):
    """One text's distances on the clozes of one round of a race, and their words' tokens. None: it is too long."""

    distances: list[float] | None
    tokens: list[int]


class Scores:
    """SelfReflect scores against one checkpoint's samples."""

    def __init__(self, run: Run, target: Checkpoint, kinds: Sequence[ScoreKind]) -> None:
        self._run, self._target, self._kinds, self._table = run, target, kinds, run.scores(target)
        self._sample_digests: dict[Question, str] = {}

    def compute(
        self, models: ModelManager, questions: Sequence[Question], summaries_of: Callable[[Question], Sequence[Summary]]
    ) -> None:
        """Score all of a question's new texts together, so that its reference is computed once."""
        recipe = self._run.recipe

        def new_texts(question: Question) -> list[str]:
            texts = self._texts(question, summaries_of(question))
            return [text for text in texts if self._key(question, text) not in self._table]

        def work(batch: Sequence[Question]) -> None:
            tasks, judge = [self._task(one, new_texts(one)) for one in batch], models.model(recipe.judge)
            results = selfreflect(judge, tasks, recipe.judge, seed=recipe.seed)
            self._table.add(
                Score(
                    key=self._key(question, text),
                    text=text,
                    score=score,
                    dtype=str(judge.model.dtype).removeprefix("torch."),
                    clozes=result.clozes,
                    clozes_scored=result.clozes_scored,
                    too_long=score is None and result.clozes > 0,
                )
                for question, task, result in zip(batch, tasks, results, strict=True)
                for text, score in zip(task.summaries, result.scores, strict=True)
            )

        def is_too_long(question: Question) -> bool:
            return any(self._score(question, text).too_long for text in self._texts(question, summaries_of(question)))

        for _ in range(2):  # the first round may find a summary too long, which then needs the fallbacks
            run_sharded("scores", [self._table], lambda: [*filter(new_texts, questions)], work, _SCORED)
        if is_main() and (too_long := [*filter(is_too_long, questions)]):
            message = "%d questions have a context past the judge's window, which is not scored, such as %.80r."
            log.warning(message, len(too_long), too_long[0].question)

    def race(
        self, models: ModelManager, entries: Mapping[Question, tuple[Sequence[str], PairRule]]
    ) -> dict[Question, Race]:
        """Judge each question's texts only until the pairs of its rule are decided, and return the finished races.

        Left to `compute` are questions with few clozes, with a text that is too long, or with full scores already.
        """
        recipe, races = self._run.recipe, dict[Question, Race]()
        table = self._run.table("scores/clozes", _Round, "pairs", **self._table.settings, first_round=FIRST_ROUND)
        for question, (texts, rule) in entries.items():
            clozes, _ = drawn_clozes(self._task(question, texts), recipe.judge, recipe.seed)
            scored = all(self._key(question, text) in self._table for text in texts)
            raced = all(self._key(question, text, 0) in table for text in texts)
            if texts and len(clozes) > FIRST_ROUND and (raced or not scored):
                races[question] = Race(clozes, texts, rule, seed_of(recipe.seed, question.key))

        def lacking(question: Question, new: Mapping[str, _Round]) -> list[str]:
            """Run a race on through the rounds that are known, and return the texts that its next one lacks."""
            while (race := races.get(question)) and race.running:
                keys = {text: self._key(question, text, race.read) for text in race.running}
                if missing := [text for text, key in keys.items() if key not in new and key not in table]:
                    return missing
                rounds = {text: new.get(key) or table[key] for text, key in keys.items()}
                distances = {text: one.distances for text, one in rounds.items() if one.distances}
                if len(distances) < len(rounds):
                    del races[question]
                else:
                    race.add(distances, rounds[race.running[0]].tokens)
            return []

        def run_together(judge: LanguageModel, questions: Sequence[Question], new: dict[str, _Round]) -> None:
            cache = PrefixCache(judge.model)
            while asked := {one: texts for one in questions if (texts := lacking(one, new))}:
                tasks = [self._task(one, texts) for one, texts in asked.items()]
                found = cloze_distances(judge, tasks, [races[one].next_clozes for one in asked], recipe.judge, cache)
                for (question, texts), own in zip(asked.items(), found, strict=True):
                    for text in texts:
                        key = self._key(question, text, races[question].read)
                        new[key] = _Round(key=key, distances=own.summaries.get(text), tokens=own.tokens)

        def work(batch: Sequence[Question]) -> None:
            judge, new = models.model(recipe.judge), dict[str, _Round]()
            # A GPU wants large passes. A CPU gains nothing by them, and one question's contexts take less memory.
            for questions in [[one] for one in batch] if input_device(judge.model).type == "cpu" else [batch]:
                run_together(judge, questions, new)
            table.add(new.values())

        def unfinished() -> list[Question]:
            return [question for question in entries if lacking(question, {})]

        run_sharded("scores", [table], unfinished, work, _SCORED)
        unfinished()  # takes in the other processes' rounds
        return races

    def of(self, question: Question, summary: Summary, kind: ScoreKind) -> float | None:
        """Return a computed score, or `None` where the question has none for any summary."""
        text = self.judged_text(question, summary, kind)
        if text is not None and (own := self._score(question, text).score) is not None:
            return own
        return score_or_worse(None, [self._score(question, text).score for text in self._fallbacks(question, kind)])

    def judged_text(self, question: Question, summary: Summary, kind: ScoreKind) -> str | None:
        """Return what the judge is shown of a summary, or `None` where that takes shares and it states none."""
        return self._input(question, kind).text(summary.text, summary.stated)

    def standing_for(self, question: Question, summary: Summary, kind: ScoreKind) -> list[str]:
        """Return the texts whose worst score is that of a summary which fits the judge's window."""
        text = self.judged_text(question, summary, kind)
        return self._fallbacks(question, kind) if text is None else [text]

    def _texts(self, question: Question, summaries: Sequence[Summary]) -> list[str]:
        """Return what is to be scored. The fallbacks are, only where a summary has no score of its own."""
        judged = [(kind, self.judged_text(question, one, kind)) for kind in self._kinds for one in summaries]
        own = [text for _, text in judged if text is not None]
        failed = any(
            self._table[key].score is None for text in own if (key := self._key(question, text)) in self._table
        )
        lacking = dict.fromkeys(kind for kind, text in judged if text is None or failed)
        return list(dict.fromkeys(own + [text for kind in lacking for text in self._fallbacks(question, kind)]))

    def _fallbacks(self, question: Question, kind: ScoreKind) -> list[str]:
        return self._input(question, kind).fallbacks(self._run.answers(question, "greedy", self._target)[0].text)

    def _input(self, question: Question, kind: ScoreKind) -> JudgeInput:
        recipe = self._run.recipe
        return JudgeInput(kind, question.text, recipe.sample.conditioning, recipe.judge.wording)

    def _task(self, question: Question, texts: Sequence[str]) -> ScoreTask:
        conditioning, held_out = self._samples(question)
        return ScoreTask(question.text, conditioning, held_out, texts)

    def _samples(self, question: Question) -> list[list[str]]:
        sets = (self._run.answers(question, name, self._target) for name in ("conditioning", "held_out"))
        return [[one.text for one in own] for own in sets]

    def _score(self, question: Question, text: str) -> Score:
        return self._table[self._key(question, text)]

    def _key(self, question: Question, text: str, *first_cloze: int) -> str:
        """Key a score by the content of the samples too, so that a redrawn sample reaches it."""
        if question not in self._sample_digests:
            self._sample_digests[question] = digest(self._samples(question))
        return key_of(question, text, self._sample_digests[question], *first_cloze)


@dataclass(frozen=True)
class TableCache(Cache):
    """A `Cache` that resumes, shows progress, and shares the work among the processes of a launch."""

    table_of: Callable[..., Table[Any]]  # takes a pass's name, its record type and its settings
    batch_size: int
    label: str = ""

    def __call__(self, name: str, record: type[M], items: Sequence[Item], make: Make[M], /, **settings: Any) -> list[M]:
        stored = _with_key(record)
        table = self.table_of(name, stored, **settings)

        def records(batch: Sequence[Item]) -> list[Any]:
            return [stored(key=key_of(*item), **dict(one)) for item, one in zip(batch, make(batch), strict=True)]

        return list(fill_table(name + self.label, table, items, records, self.batch_size, lambda item: key_of(*item)))


@cache
def _with_key(record: type) -> Any:
    return type(record.__name__, (record, Record), {"__module__": __name__})


def folder_of(output: Path) -> Path:
    """Return the folder beside a rated log, which keeps its passes."""
    return output.with_name(f"{output.name}.cache")


def server_mark(output: Path, logprob: float) -> float:
    """Know a server's weights by one log-probability: return the one that was seen before, if it is near this."""
    path = folder_of(output) / "servers.json"
    seen: list[float] = read_json(path) if path.is_file() else []
    mark = next((one for one in seen if abs(one - logprob) < _SERVER_NOISE), logprob)
    write_json(path, sorted({*seen, mark}))
    return mark


def write_ratings(output: Path, rows: Sequence[dict[str, Any]], evidence: Sequence[Evidence]) -> None:
    """Write the rows, and beside them what `calibrate` needs to fit CSL's heads and the probe again."""
    folder = folder_of(output)
    for name in evidence[0].features:
        pairs = ((_feature_key(row, name), one.features[name]) for row, one in zip(rows, evidence, strict=True))
        known = {key: features for key, features in pairs if features is not None}
        with replacing(folder / f"{name}.npz") as file:
            np.savez(file, keys=np.array(list(known), str), features=np.array(list(known.values())))
    with replacing(output) as file:
        file.writelines(json.dumps(row, ensure_ascii=False).encode() + b"\n" for row in rows)


def read_features(output: Path, name: str, rows: Sequence[dict[str, Any]]) -> list[np.ndarray | None] | None:
    """Return the features behind each row's value, however the rows have been sorted or cut. None: some are lost."""
    try:
        with np.load(folder_of(output) / f"{name}.npz") as stored:
            known = dict(zip(stored["keys"].tolist(), stored["features"], strict=True))
        return [None if row.get(name) is None else known[_feature_key(row, name)] for row in rows]
    except (OSError, ValueError, KeyError):
        return None


def _feature_key(row: dict[str, Any], name: str) -> str:
    value = row[name]
    return f"{row.get('id')} {None if value is None else float(value)}"
