"""The `sweep` stage: evaluate checkpoints beside the baselines and controls, and choose the best."""

import logging
from typing import Any

from reflectune.data.questions.question import Question
from reflectune.data_gen.answers import asked_questions, draw_samples
from reflectune.data_gen.plan import sample_plan, swept_strategies
from reflectune.data_gen.sample import draw_planned
from reflectune.errors import UserError
from reflectune.eval.sweep.checkpoints import CheckpointSelection, find_checkpoints, unseen_questions
from reflectune.eval.sweep.measure import Measurements
from reflectune.eval.sweep.outputs import write_outputs
from reflectune.eval.sweep.results import build_results
from reflectune.eval.sweep.tracking import track
from reflectune.inference.manager import ModelManager
from reflectune.store.processes import main_first
from reflectune.store.records import key_of
from reflectune.store.run import Run

log = logging.getLogger(__name__)


def sweep(run: Run) -> dict[str, Any]:
    """Evaluate what is new, and write the results."""
    if not run.evaluation_questions:
        raise UserError("The recipe has no questions to evaluate on; add some, or raise questions.test_share.")
    _require_samples(run)
    models = ModelManager(run.recipe.nli)
    found = find_checkpoints(run, models)
    questions = _asked(run, models, found)
    measurements = Measurements(run, models, questions, found.checkpoints)
    measurements.measure()
    outcome: dict[str, Any] = {"checkpoints": len(found.checkpoints), "skipped": list(found.skipped)}
    with main_first() as main:
        if main:
            results = build_results(run, found, measurements)
            folder = write_outputs(run, results, measurements)
            log.info("Results are in %s", folder)
            track(run, results)
            outcome |= {"best": results.best, "sweep": folder.name}
    return outcome


def _require_samples(run: Run) -> None:
    """A sweep draws the samples of new questions itself. But with no checkpoint named and no samples of these
    settings at all, the recipe is not the one that made the run, and an hour of sampling would be the wrong answer.
    """
    plan, questions = sample_plan(run), run.evaluation_questions
    # With the exact teacher, a column that is added later draws its own sample sets.
    planned = dict.fromkeys(name for one in questions for name in plan(one)[: 1 if run.teacher == "exact" else None])
    for name in () if run.recipe.sweep.checkpoints else planned:
        if (name == "greedy" or getattr(run.recipe.sample, name)) and not len(table := run.samples(name)):
            table.require(map(key_of, questions))


def _asked(run: Run, models: ModelManager, found: CheckpointSelection) -> list[Question]:
    """Return the unseen questions that fit the base model's context length. The others were never put to it."""
    unseen = unseen_questions(run, found)
    if swept_strategies(run):
        draw_planned(run, models, run.base, unseen)
    else:
        draw_samples(run, models, run.base, unseen, lambda _: ["greedy"])
    asked = asked_questions(run, unseen)
    if count := len(unseen) - len(asked):
        found.warnings.append(
            f"{count} questions exceed the policy's context length and are left out; shorten their passages, "
            "or lower sample.max_new_tokens."
        )
    return asked
