"""The `sample` stage: each question's greedy answer, its exact answers and its independent sample sets."""

import logging
from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from reflectune.data.questions.question import Question
from reflectune.data_gen.answers import draw_samples
from reflectune.data_gen.likely import enumerate_likely
from reflectune.data_gen.plan import sample_plan
from reflectune.inference.manager import ModelManager
from reflectune.store.checkpoints import Checkpoint
from reflectune.store.records import key_of
from reflectune.store.run import Run

log = logging.getLogger(__name__)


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
