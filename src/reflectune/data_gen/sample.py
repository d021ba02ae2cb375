"""The `sample` stage: each question's greedy answer, its exact answers and its independent sample sets."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from statistics import fmean
from typing import Any

from reflectune.common import UserError, seed_of
from reflectune.data.answers.finals import is_sentence
from reflectune.data.question import Question
from reflectune.inference.engine.sampler import enumerate_answers
from reflectune.inference.generation import Request
from reflectune.inference.manager import ModelManager
from reflectune.store.calls import CachedGenerator
from reflectune.store.checkpoints import Checkpoint
from reflectune.store.records import Likely, Samples, SampleSet, key_of
from reflectune.store.run import Run
from reflectune.store.table import is_main, run_sharded
from reflectune.summaries.grouping import Grouper
from reflectune.summaries.prompts import answer_messages, answer_request
from reflectune.summaries.strategies import load_strategy

log = logging.getLogger(__name__)

_ENOUGH_TO_TELL = 32  # questions, before a stage gives up on a token limit
_ENOUGH_CUT_OFF = 5  # answers, before a warning
_PER_SAMPLED = 8  # a question has a few prefixes where it would have 50 samples, so a batch takes more questions
_READINGS = 512  # in a batch
ALL_SETS: tuple[SampleSet, ...] = ("greedy", "teacher", "conditioning", "held_out")
JUDGE_SETS: tuple[SampleSet, ...] = ("conditioning", "held_out")  # which no summary ever sees


def swept_strategies(run: Run) -> list[str]:
    """Return the teachers, baselines and controls that the sweep's columns call for."""
    judged = "selfreflect" in run.recipe.sweep.columns
    if not judged and not run.share_scored:
        return []
    wanted = {
        run.teacher: True,
        # The true shares set a skill of 100%, whichever teacher wrote the targets.
        "exact": run.teacher == "exact" or (run.share_scored and any(map(run.is_enumerated, run.evaluation_questions))),
        "tally": run.teacher == "tally" or (judged and run.teacher != "exact"),
    }
    names = [name for name in wanted if wanted[name]] + [*run.recipe.summarize.baselines, "greedy", "hedged_greedy"]
    controls = {"length": run.share_scored, "borrowed": True, "no_answer": judged}
    return list(dict.fromkeys(names + [name for name in controls if controls[name]]))


def sample_plan(run: Run) -> Callable[[Question], Sequence[SampleSet]]:
    """Return the function that gives a question's sample sets. `Run.is_enumerated` says which are enumerated too."""
    recipe, exact = run.recipe, run.teacher == "exact"
    ranking = not (exact or run.finals) or {"pairs", "grpo"} & set(recipe.stages)
    ranked = {question.key for question in run.ranked_questions} if ranking else set()
    sampled = any("samples" in load_strategy(name, recipe.plugins).needs for name in swept_strategies(run))
    unseen = recipe.sample.conditioning + recipe.sample.held_out
    if run.share_scored and not unseen and not all(map(run.is_enumerated, run.evaluation_questions)):
        raise UserError("The share score of these answers needs samples; set sample.held_out above 0.")

    def sets_of(question: Question) -> Sequence[SampleSet]:
        evaluated, enumerated = question.split != "train", exact and run.is_enumerated(question)
        teacher = not enumerated or (evaluated and sampled)
        judge = (question.key in run.judged_keys or not enumerated) if evaluated else question.key in ranked
        return [name for name, wanted in zip(ALL_SETS, (True, teacher, judge, judge), strict=True) if wanted]

    return sets_of


class CutOffWatch:
    """Says after the first batch, and not after all of them, that the token limit cuts the base model's answers off."""

    def __init__(self, run: Run, checkpoint: Checkpoint) -> None:
        self._run, self._silent = run, checkpoint != run.base or not is_main()
        self.finishes: Counter[str] = Counter()
        self.questions = 0

    def see(self, finishes: Iterable[str], questions: int) -> None:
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
        if "too_long" in reasons:
            too_long.append(question)
    if too_long and len(too_long) == len(questions):
        raise UserError("Every prompt exceeds the policy's window; shorten the passages or sample.max_new_tokens.")
    if too_long and is_main():
        message = "%d prompts exceed the policy's window and have no answers, such as %.80r."
        log.warning(message, len(too_long), too_long[0].question)
    if strict:
        _stop_if_mostly_cut_off(finishes, run)
    elif finishes["length"] > finishes["stop"] and is_main():
        log.warning("Most answers of %s were cut off; sample.max_new_tokens limits them.", checkpoint.name)
    read_replies(run, models, checkpoint, questions)
    return finishes


def read_replies(run: Run, models: ModelManager, checkpoint: Checkpoint, questions: Sequence[Question]) -> None:
    """Have these questions' stored sentences read for their final answers, if any. Every process must call this."""
    if run.finals:
        reads = partial(
            run.read, lambda: CachedGenerator(run, models, run.reader, "samples/readings", "sample", _READINGS)
        )
        tables = [run.samples(name, checkpoint) for name in ALL_SETS]
        stored = ((one, table[key_of(one)]) for one in questions for table in tables if key_of(one) in table)
        Grouper(reads=reads).read((question, reply) for question, record in stored for reply in record.answers)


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


def enumerate_likely(run: Run, models: ModelManager, checkpoint: Checkpoint, questions: Sequence[Question]) -> None:
    """Enumerate those of the questions that the run calls for. Their greedy answers come with it."""
    settings, likely, greedy = run.recipe.sample, run.likely(checkpoint), run.samples("greedy", checkpoint)
    wanted, watch = [question for question in questions if run.is_enumerated(question)], CutOffWatch(run, checkpoint)

    def work(batch: Sequence[Question]) -> None:
        lm = models.model(checkpoint.model, checkpoint.adapter)
        found = enumerate_answers(lm, [answer_request(one, settings) for one in batch], settings.floor, run.rivals)
        records = [
            Likely(key=key_of(one), question=one.text, unexplored=own.unexplored, **vars(own))
            for one, own in zip(batch, found, strict=True)
        ]
        greedy.add(
            Samples(key=one.key, question=one.question, answers=[one.greedy.text], finish=[one.greedy.finish])
            for one in records
            if one.key not in greedy
        )
        likely.add(records)
        watch.see([own.greedy.finish for own in found], len(batch))

    def unfinished() -> list[Question]:
        return [question for question in wanted if key_of(question) not in likely]

    if wanted:
        label = f"likely answers of {checkpoint.name}"
        run_sharded(label, [likely, greedy], unfinished, work, _PER_SAMPLED * settings.batch_size)
        if checkpoint == run.base and run.recipe.summarize.final_answers is None and run.teacher == "exact":
            _stop_if_mostly_sentences({question: likely[key_of(question)].greedy.text for question in wanted})


def _stop_if_mostly_sentences(answers: dict[Question, str]) -> None:
    """Each wording of a sentence is rare, so their exact probabilities say little of how sure the model is."""
    count = sum(is_sentence(*pair) for pair in answers.items())
    if len(answers) >= _ENOUGH_TO_TELL and count > 0.75 * len(answers):
        raise UserError(
            f"{count} of {len(answers)} answers are sentences; set summarize.final_answers to true to summarize what "
            "they say, or to false to summarize their wordings."
        )


def sample(run: Run) -> dict[str, Any]:
    """Draw what is missing, and return the counts."""
    pool = run.questions
    questions = [*pool.train, *run.evaluation_questions]
    finishes = draw_planned(run, ModelManager(run.recipe.nli), run.base, questions)
    log.info("%d answers, of which %d were cut off.", finishes.total(), finishes["length"])
    splits = {"train": len(pool.train), "dev": len(pool.dev), "test": len(pool.test)}
    counts = {"questions": splits, "repeats": pool.repeats, "overlap": pool.overlap, "finish": dict(finishes)}
    table = run.likely()
    if records := [table[key_of(question)] for question in questions if run.is_enumerated(question)]:
        mass = {name: round(fmean(getattr(one, name) for one in records), 4) for name in ("unexplored", "cut_off")}
        message = "Of the enumerated probability, %.0f%% lies below sample.floor and %.0f%% was cut off."
        log.info(message, 100 * mass["unexplored"], 100 * mass["cut_off"])
        return counts | {"mass": mass}
    return counts


def draw_planned(run: Run, models: ModelManager, checkpoint: Checkpoint, questions: Sequence[Question]) -> Counter[str]:
    """Enumerate and sample what the recipe needs of these questions, and count the finish reasons."""
    plan = sample_plan(run)
    enumerate_likely(run, models, checkpoint, questions)
    return draw_samples(run, models, checkpoint, questions, plan)


def require_planned(run: Run, questions: Sequence[Question]) -> None:
    """Stop, and name the settings that differ, unless the run has what its strategies read of these questions."""
    plan = sample_plan(run)
    run.samples("teacher").require(key_of(question) for question in questions if "teacher" in plan(question))
    run.samples("greedy").require(map(key_of, questions))
    run.likely().require(key_of(question) for question in questions if run.is_enumerated(question))
