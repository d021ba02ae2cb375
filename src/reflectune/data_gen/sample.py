"""The `sample` stage: each question's greedy answer and its three independent sample sets."""

import logging
from typing import Any

from reflectune.data_gen.answers import ALL_SETS, draw_samples
from reflectune.inference.manager import ModelManager
from reflectune.store.run import Run

log = logging.getLogger(__name__)


def sample(run: Run) -> dict[str, Any]:
    """Draw what is missing, and return the counts."""
    pool = run.questions
    judged = {question.key for question in (*run.ranked_questions, *run.evaluation_questions)}
    finishes = draw_samples(
        run,
        ModelManager(run.recipe.nli),
        run.base,
        [*pool.train, *run.evaluation_questions],
        lambda question: ALL_SETS if question.key in judged else ("greedy", "teacher"),
    )
    log.info("%d answers, of which %d were cut off.", finishes.total(), finishes["length"])
    splits = {"train": len(pool.train), "dev": len(pool.dev), "test": len(pool.test)}
    return {"questions": splits, "repeats": pool.repeats, "overlap": pool.overlap, "finish": dict(finishes)}
