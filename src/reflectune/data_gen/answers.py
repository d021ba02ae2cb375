"""Draw a checkpoint's answers."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from reflectune.data.questions.question import Question
from reflectune.data_gen.plan import ALL_SETS
from reflectune.errors import UserError
from reflectune.hashing import seed_of
from reflectune.inference.generation import Request
from reflectune.inference.manager import ModelManager
from reflectune.store.checkpoints import Checkpoint
from reflectune.store.processes import is_main, run_sharded
from reflectune.store.records import Samples, SampleSet, key_of
from reflectune.store.run import Run
from reflectune.summaries.prompts import answer_messages

log = logging.getLogger(__name__)
_ENOUGH_TO_TELL = 32  # questions, before a stage gives up on a token limit
_ENOUGH_CUT_OFF = 5  # answers, before a warning


class CutOffWatch:
    """Says after the first batch, and not after all of them, that the token limit cuts the base model's answers off."""

    def __init__(self, run: Run, checkpoint: Checkpoint) -> None:
        self._run, self._silent = run, checkpoint != run.base or not is_main()
        self.finishes: Counter[str] = Counter()
        self.questions = 0

    def see(self, finishes: Iterable[str], questions: int) -> None:
        """Count a batch, and warn once."""
        self.finishes.update(finishes)
        self.questions += questions
        cut, total = self.finishes["length"], self.finishes.total()
        if not self._silent and cut >= _ENOUGH_CUT_OFF and 3 * cut >= total:
            self._silent = True
            message = "%d of the first %d answers were cut off at %d tokens; raise sample.max_new_tokens."
            log.warning(message, cut, total, self._run.recipe.sample.max_new_tokens)


def draw_samples(
    run: Run,
    models: ModelManager,
    checkpoint: Checkpoint,
    questions: Sequence[Question],
    sets_of: Callable[[Question], Sequence[SampleSet]],
) -> Counter[str]:
    """Draw the sets that each question lacks, all from one encoding of its prompt, and count the finish reasons."""
    settings = run.recipe.sample
    tables = {name: run.samples(name, checkpoint) for name in ALL_SETS if name == "greedy" or getattr(settings, name)}

    def wanted(question: Question) -> list[SampleSet]:
        return [name for name in sets_of(question) if name in tables]

    def lacking(question: Question) -> list[SampleSet]:
        return [name for name in wanted(question) if key_of(question) not in tables[name]]

    def seeds(question: Question, name: SampleSet) -> list[int | None]:
        if name == "greedy":
            return [None]
        return [seed_of(run.recipe.seed, question.key, name, index) for index in range(getattr(settings, name))]

    watch = CutOffWatch(run, checkpoint)
    # A trained checkpoint that rambles is a finding and not a wrong setting; and greedy answers alone are too few.
    strict = checkpoint == run.base and any(len(wanted(one)) > 1 or one.split == "train" for one in questions)

    def work(batch: Sequence[Question]) -> None:
        requests = [
            Request(
                answer_messages(question, settings),
                [seed for name in lacking(question) for seed in seeds(question, name)],
                settings.max_new_tokens,
                sets=[name for name in lacking(question) for _ in seeds(question, name)],
                temperature=settings.temperature,
            )
            for question in batch
        ]
        records: dict[SampleSet, list[Samples]] = {name: [] for name in tables}
        written = models.writer(checkpoint).generate(requests)
        watch.see([reply.finish for replies in written for reply in replies], len(batch))
        for question, replies in zip(batch, written, strict=True):
            for name in lacking(question):
                count = len(seeds(question, name))
                drawn, replies = replies[:count], replies[count:]
                answers, finish = [reply.text for reply in drawn], [reply.finish for reply in drawn]
                records[name].append(
                    Samples(key=key_of(question), question=question.text, answers=answers, finish=finish)
                )
        for name, table in tables.items():
            table.add(records[name])
        if strict and watch.questions >= _ENOUGH_TO_TELL:
            _stop_if_mostly_cut_off(watch.finishes, run)

    used = [table for name, table in tables.items() if any(name in sets_of(question) for question in questions)]
    label = f"answers of {checkpoint.name}"
    run_sharded(label, used, lambda: [one for one in questions if lacking(one)], work, settings.batch_size)

    finishes: Counter[str] = Counter()
    too_long = []
    for question in questions:
        reasons = [reason for name in wanted(question) for reason in tables[name][key_of(question)].finish]
        finishes.update(reasons)
        too_long += [question] * ("too_long" in reasons)
    if too_long and len(too_long) == len(questions):
        raise UserError("Every prompt exceeds the policy's window; shorten the passages or sample.max_new_tokens.")
    if too_long and is_main():
        log.warning(
            "%d prompts exceed the policy's window and have no answers, such as %.80r.",
            len(too_long),
            too_long[0].question,
        )
    if strict:
        _stop_if_mostly_cut_off(finishes, run)
    elif finishes["length"] > finishes["stop"] and is_main():
        log.warning("Most answers of %s were cut off; sample.max_new_tokens limits them.", checkpoint.name)
    return finishes


def asked_questions(run: Run, questions: Sequence[Question]) -> list[Question]:
    """Return the questions that fit the base model's context length. The others were never put to it."""
    greedy = run.samples("greedy")
    return [question for question in questions if greedy[key_of(question)].finish != ["too_long"]]


def _stop_if_mostly_cut_off(finishes: Counter[str], run: Run) -> None:
    if finishes["length"] > finishes["stop"]:
        also = " or policy.thinking_tokens" if run.recipe.policy.thinking else ""
        raise UserError(
            f"{finishes['length']} of {finishes['length'] + finishes['stop']} answers were cut off at "
            f"{run.recipe.sample.max_new_tokens} tokens; raise sample.max_new_tokens{also}."
        )
