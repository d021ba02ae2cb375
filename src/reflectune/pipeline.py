"""Run stages in order, and note each in the manifest."""

import gc
import importlib
import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import Any

from reflectune.errors import UserError
from reflectune.inference.gpus import log_idle_gpus
from reflectune.preflight import check_inputs, check_stages
from reflectune.settings.recipe import Recipe
from reflectune.store.manifest import library_versions, record_stage
from reflectune.store.processes import is_main, main_first
from reflectune.store.run import Run

log = logging.getLogger(__name__)

# Each module has a function of the stage's name, which takes the run and returns what the manifest keeps.
# Any other stage is a trainer.
_MODULES = {
    "sample": "data_gen.sample",
    "summarize": "data_gen.summarize",
    "pairs": "data_gen.pairs",
    "explain": "eval.explanations",
    "sweep": "eval.sweep",
    "report": "report.stage",
}


def run_stages(recipe: Recipe, stages: Sequence[str] | None = None) -> dict[str, dict[str, Any]]:
    """Run the given stages, or all of the recipe's, and return what each reported.

    A stage that skipped broken inputs lists them under `skipped`. The later stages still run, and the error comes last.
    """
    run = Run(recipe)
    if stages is None:
        check_inputs(run)
    elif set(stages) != {"report"}:  # a report reads no question file
        check_stages(run, stages)
    outcomes = {}
    for stage in recipe.stages if stages is None else stages:
        log.info("== %s", stage)
        start = time.monotonic()
        with _collecting():
            outcomes[stage] = _run_stage(run, stage)
        seconds = round(time.monotonic() - start, 1)
        entry = {
            "finished": datetime.now(UTC).isoformat(timespec="seconds"),
            "seconds": seconds,
            "models": dict(run.revisions),
            "libraries": library_versions(),
            **outcomes[stage],
        }
        with main_first() as main:
            if main and stage != "report":  # a report changes nothing, and must not change the stored recipe
                record_stage(run.folder, recipe.variant, recipe.model_dump(mode="json"), stage, entry, run.auto_dtype)
        log.info("%s took %.0f s.", stage, seconds)
    if is_main() and {"sweep", "report", "explain"} & outcomes.keys():
        from reflectune.report.terminal import print_ending

        print_ending(run.folder, outcomes)
    if skipped := [name for outcome in outcomes.values() for name in outcome.get("skipped", ())]:
        raise UserError(
            f"Skipped as broken: {', '.join(skipped)}. The other results are complete; see the log for why."
        )
    return outcomes


@contextmanager
def _collecting() -> Iterator[None]:
    """Free a stage's models before the next one loads its own.

    What was there before is frozen meanwhile: a look at all of the libraries' objects takes half a second.
    """
    ours = gc.get_freeze_count() == 0  # else the calling program manages this
    if ours:
        gc.freeze()
    try:
        yield
        gc.collect()
    finally:
        if ours:
            gc.unfreeze()


def _run_stage(run: Run, stage: str) -> Any:
    if stage in _MODULES:
        return getattr(importlib.import_module(f"reflectune.{_MODULES[stage]}"), stage)(run)
    from reflectune.train.stage import train

    if run.recipe.policy.device_map is None:
        log_idle_gpus()
    return train(run, stage)
