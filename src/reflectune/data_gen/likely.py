"""Enumerate a checkpoint's likely answers into the run folder."""

from collections.abc import Sequence

from reflectune.data.questions.question import Question
from reflectune.data_gen.answers import CutOffWatch
from reflectune.inference.manager import ModelManager
from reflectune.store.checkpoints import Checkpoint
from reflectune.store.processes import run_sharded
from reflectune.store.records import Likely, Samples, key_of
from reflectune.store.run import Run
from reflectune.summaries.prompts import answer_request

_PER_SAMPLED = 8  # a question has a few prefixes where it would have 50 samples, so a batch takes more questions


def enumerate_likely(run: Run, models: ModelManager, checkpoint: Checkpoint, questions: Sequence[Question]) -> None:
    """Enumerate those of the questions that the run calls for. Their greedy answers come with it."""
    settings, likely, greedy = run.recipe.sample, run.likely(checkpoint), run.samples("greedy", checkpoint)
    wanted, watch = [question for question in questions if run.is_enumerated(question)], CutOffWatch(run, checkpoint)

    def work(batch: Sequence[Question]) -> None:
        from reflectune.inference.enumeration import enumerate_answers

        requests = [answer_request(one, settings) for one in batch]
        found = enumerate_answers(
            models.model(checkpoint.model, checkpoint.adapter), requests, settings.floor, run.rivals
        )
        keyed = [({"key": key_of(one), "question": one.text}, own) for one, own in zip(batch, found, strict=True)]
        greedy.add(
            Samples(**about, answers=[own.greedy.text], finish=[own.greedy.finish])
            for about, own in keyed
            if about["key"] not in greedy
        )
        likely.add(
            Likely(
                **about,
                answers=own.answers,
                greedy=own.greedy,
                cut_off=own.cut_off,
                unexplored=own.unexplored,
                leaves=own.leaves,
            )
            for about, own in keyed
        )
        watch.see([own.greedy.finish for own in found], len(batch))

    def unfinished() -> list[Question]:
        return [question for question in wanted if key_of(question) not in likely]

    if wanted:
        label = f"likely answers of {checkpoint.name}"
        run_sharded(label, [likely, greedy], unfinished, work, _PER_SAMPLED * settings.batch_size)
