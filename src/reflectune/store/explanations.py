"""Explain questions with a checkpoint, storing every reply, NLI verdict and probability under what was asked.

Parsing and arithmetic are redone from these tables each time. So a changed setting costs only the model calls that
it changes, and no figure can be stale.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from reflectune.data.questions.question import Question
from reflectune.explanations.study import Models, study
from reflectune.hashing import digest
from reflectune.inference.generation import Message
from reflectune.inference.manager import ModelManager
from reflectune.scoring.grading import grade
from reflectune.settings.models import GeneratorSettings, ModelSettings
from reflectune.store.checkpoints import Checkpoint
from reflectune.store.explained import Explained
from reflectune.store.fill import fill_table
from reflectune.store.replies import CachedGenerator
from reflectune.store.run import Run
from reflectune.store.table import Record

_PAIRS = 1024  # NLI pairs in a batch: enough to sort by length, and under a minute of a CPU to redo after a crash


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
        policy=_writer(run, manager, checkpoint),
        paraphraser=_writer(run, manager, paraphraser),
        entails=partial(_entailment, run, manager),
        logprobs=None if checkpoint.model.server else partial(_logprobs, run, manager, _without_thinking(checkpoint)),
    )
    found = study(models, questions, recipe.explain, recipe.seed)

    judge = GeneratorSettings(**recipe.judge.model_dump(include=set(ModelSettings.model_fields)))
    grader = _writer(run, manager, Checkpoint("the grader", recipe.grader or judge))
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


def _writer(run: Run, manager: ModelManager, checkpoint: Checkpoint) -> CachedGenerator:
    size = run.recipe.explain.batch_size
    return CachedGenerator(run, manager, _without_thinking(checkpoint), "explanations/replies", "explain", size)


def _entailment(run: Run, manager: ModelManager, pairs: Sequence[tuple[str, str]]) -> list[float]:
    if not pairs:
        return []
    table = run.table("explanations/entailment", _Number, "explain", nli=run.describe(run.recipe.nli))

    def make(batch: Sequence[tuple[str, str]]) -> list[_Number]:
        values = manager.entailment(list(batch))
        return [_Number(key=_key(pair), value=value) for pair, value in zip(batch, values, strict=True)]

    fill_table("entailment", table, pairs, make, _PAIRS, _key)
    return [value for pair in pairs if (value := table[_key(pair)].value) is not None]


def _logprobs(
    run: Run, manager: ModelManager, checkpoint: Checkpoint, trials: Sequence[tuple[list[Message], str]]
) -> list[float | None]:
    table = run.table("explanations/logprobs", _Number, "explain", model=run.identity(checkpoint))

    def make(batch: Sequence[tuple[list[Message], str]]) -> list[_Number]:
        from reflectune.inference.logprobs import answer_logprobs

        lm = manager.model(checkpoint.model, checkpoint.adapter)
        found = answer_logprobs(lm, [prompt for prompt, _ in batch], [answer for _, answer in batch])
        return [_Number(key=_key(one), value=sum(own) if own else None) for one, own in zip(batch, found, strict=True)]

    fill_table("erasure", table, trials, make, run.recipe.explain.batch_size, _key)
    return [table[_key(trial)].value for trial in trials]


def _key(parts: Sequence[object]) -> str:
    return digest(*parts)


def _without_thinking(checkpoint: Checkpoint) -> Checkpoint:
    """A pre-filled reply leaves no room for a trace, and a hidden one would defeat early answering."""
    return replace(checkpoint, model=checkpoint.model.model_copy(update={"thinking": False}))
