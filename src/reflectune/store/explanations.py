"""Explain questions with a checkpoint, storing every reply, NLI verdict and probability under what was asked.

Parsing and arithmetic are redone from these tables each time. So a changed setting costs only the model calls that
it changes, and no figure can be stale.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

from reflectune.data.questions.question import Question
from reflectune.explanations.study import Models, study
from reflectune.hashing import digest
from reflectune.inference.generation import Completion, Message, Request
from reflectune.inference.manager import ModelManager
from reflectune.scoring.grading import grade
from reflectune.settings.models import GeneratorSettings, ModelSettings
from reflectune.store.checkpoints import Checkpoint
from reflectune.store.explained import Explained
from reflectune.store.processes import run_sharded
from reflectune.store.run import Run
from reflectune.store.table import R, Record, Table

T = TypeVar("T")
_PAIRS = 1024  # NLI pairs in a batch: enough to sort by length, and under a minute of a CPU to redo after a crash


class _Replies(Record):
    replies: list[Completion]


class _Number(Record):
    value: float | None


def explain_questions(
    run: Run, manager: ModelManager, checkpoint: Checkpoint, questions: Sequence[Question]
) -> dict[str, Explained]:
    """Return each question's record by `question.key`. Every process of a launch must make the same call."""
    recipe = run.recipe
    # An adapter never paraphrases, so all checkpoints meet the same paraphrases.
    paraphraser = Checkpoint("the paraphraser", recipe.explain.paraphraser or recipe.policy)
    models = Models(
        policy=_StoredWriter(run, manager, _without_thinking(checkpoint)),
        paraphraser=_StoredWriter(run, manager, _without_thinking(paraphraser)),
        entails=partial(_entailment, run, manager),
        logprobs=None if checkpoint.model.server else partial(_logprobs, run, manager, _without_thinking(checkpoint)),
    )
    found = study(models, questions, recipe.explain, recipe.seed)

    judge = GeneratorSettings(**recipe.judge.model_dump(include=set(ModelSettings.model_fields)))
    grader = _StoredWriter(run, manager, _without_thinking(Checkpoint("the grader", recipe.grader or judge)))
    answered = [
        (question, reference)
        for question in questions
        for reference in (found[question.key].words, found[question.key].chain)
        if reference and reference.readable
    ]
    answers = [reference.answer or "" for _, reference in answered]
    verdicts = grade([question for question, _ in answered], answers, generator=lambda: grader)
    for (_, reference), verdict in zip(answered, verdicts, strict=True):
        reference.correct = verdict
    return {key: Explained(key=key, **dict(explanation)) for key, explanation in found.items()}


@dataclass(frozen=True)
class _StoredWriter:
    """A `Generator` that loads its model only for the requests that the run has no reply to."""

    run: Run
    manager: ModelManager
    checkpoint: Checkpoint

    def generate(self, requests: Sequence[Request]) -> list[list[Completion]]:
        if not requests:
            return []
        table = self.run.table("explanations/replies", _Replies, "explain", model=self.run.identity(self.checkpoint))

        def make(keys: Sequence[str], batch: Sequence[Request]) -> list[_Replies]:
            replies = self.manager.writer(self.checkpoint).generate(batch)
            return [_Replies(key=key, replies=own) for key, own in zip(keys, replies, strict=True)]

        label, keys = f"replies of {self.checkpoint.name}", [digest(vars(request)) for request in requests]
        records = _stored(label, table, keys, requests, make, self.run.recipe.explain.batch_size)
        return [record.replies for record in records]


def _entailment(run: Run, manager: ModelManager, pairs: Sequence[tuple[str, str]]) -> list[float]:
    if not pairs:
        return []
    table = run.table("explanations/entailment", _Number, "explain", nli=run.describe(run.recipe.nli))

    def make(keys: Sequence[str], batch: Sequence[tuple[str, str]]) -> list[_Number]:
        return [_Number(key=key, value=value) for key, value in zip(keys, manager.entailment(list(batch)), strict=True)]

    records = _stored("entailment", table, [digest(*pair) for pair in pairs], pairs, make, _PAIRS)
    return [record.value for record in records if record.value is not None]


def _logprobs(
    run: Run, manager: ModelManager, checkpoint: Checkpoint, trials: Sequence[tuple[list[Message], str]]
) -> list[float | None]:
    table = run.table("explanations/logprobs", _Number, "explain", model=run.identity(checkpoint))

    def make(keys: Sequence[str], batch: Sequence[tuple[list[Message], str]]) -> list[_Number]:
        from reflectune.inference.logprobs import answer_logprobs

        lm = manager.model(checkpoint.model, checkpoint.adapter)
        found = answer_logprobs(lm, [prompt for prompt, _ in batch], [answer for _, answer in batch])
        return [_Number(key=key, value=sum(own) if own else None) for key, own in zip(keys, found, strict=True)]

    keys = [digest(*trial) for trial in trials]
    return [record.value for record in _stored("erasure", table, keys, trials, make, run.recipe.explain.batch_size)]


def _stored(
    label: str,
    table: Table[R],
    keys: Sequence[str],
    items: Sequence[T],
    make: Callable[[Sequence[str], Sequence[T]], Sequence[R]],
    batch_size: int,
) -> list[R]:
    """Return each item's record. Those that the table lacks are made once, shared among the processes."""
    by_key = dict(zip(keys, items, strict=True))
    run_sharded(
        label,
        [table],
        lambda: [key for key in by_key if key not in table],
        lambda batch: table.add(make(batch, [by_key[key] for key in batch])),
        batch_size,
    )
    return [table[key] for key in keys]


def _without_thinking(checkpoint: Checkpoint) -> Checkpoint:
    """A pre-filled reply leaves no room for a trace, and a hidden one would defeat early answering."""
    return replace(checkpoint, model=checkpoint.model.model_copy(update={"thinking": False}))
