"""The `sweep` stage: evaluate checkpoints beside the baselines and controls, and choose the best."""

import logging
from typing import Any

from reflectune.data_gen.answers import ALL_SETS
from reflectune.errors import UserError
from reflectune.eval.sweep.checkpoints import find_checkpoints, unseen_questions
from reflectune.eval.sweep.measure import Measurements
from reflectune.eval.sweep.outputs import write_outputs
from reflectune.eval.sweep.results import build_results
from reflectune.eval.sweep.tracking import track
from reflectune.inference.manager import ModelManager
from reflectune.report.tables import print_results
from reflectune.store.processes import main_first
from reflectune.store.records import key_of
from reflectune.store.run import Run

log = logging.getLogger(__name__)


def sweep(run: Run) -> dict[str, Any]:
    """Evaluate what is new, write the results, and print their tables."""
    if not run.evaluation_questions:
        raise UserError("The recipe has no questions to evaluate on; add some, or raise questions.test_share.")
    _require_samples(run)
    models = ModelManager(run.recipe.nli)
    found = find_checkpoints(run, models)
    questions = unseen_questions(run, found)
    measurements = Measurements(run, models, questions, found.checkpoints)
    measurements.measure()
    outcome: dict[str, Any] = {"checkpoints": len(found.checkpoints), "skipped": list(found.skipped)}
    with main_first() as main:
        if main:
            results = build_results(run, found, measurements)
            folder = write_outputs(run, results, measurements)
            print_results(results)
            log.info("Results are in %s", folder)
            track(run, results)
            outcome |= {"best": results.best, "sweep": folder.name}
    return outcome


def _require_samples(run: Run) -> None:
    """A sweep draws the samples of new questions itself. But with no checkpoint named and no samples of these
    settings at all, the recipe is not the one that made the run, and an hour of sampling would be the wrong answer.
    """
    recipe = run.recipe
    drawn = [name for name in ALL_SETS if name == "greedy" or getattr(recipe.sample, name)]
    for table in map(run.samples, [] if recipe.sweep.checkpoints else drawn):
        if not len(table):
            table.require(map(key_of, run.evaluation_questions))
