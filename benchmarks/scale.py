"""Measure how the time and peak memory of a whole run grow with ten times the questions.

python benchmarks/scale.py [--json] [--questions 1000]

The models are tiny, so that what grows is our own bookkeeping. Start-up would hide that, and is not timed.
"""

import argparse
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from multiprocessing import get_context
from pathlib import Path
from typing import Any

from harness import Cost, note, report

from reflectune.pipeline import run_stages
from reflectune.store.manifest import load_recipe

sys.path.append(str(Path(__file__).parents[1]))
from tests.runs import brief_recipe

_WARM_UP = 60  # questions of a first run, which does the imports
_SECTIONS = {
    "stages": ["sample", "summarize", "sft", "pairs", "dpo", "sweep", "report"],
    "questions": {"dev_share": 0.1, "test_share": 0.1},
    "judge": {"max_clozes": 2, "wording": {"system": "J", "reference_cloze": "{masked}", "summary_cloze": "{masked}"}},
    "sample": {"batch_size": 64, "instruction": "Answer."},
    "sft": {"per_device_train_batch_size": 32, "learning_rate": 1e-4},
    "pairs": {"per_question": 1, "attempts": 1},
    "dpo": {"per_device_train_batch_size": 32, "learning_rate": 1e-5},
    "sweep": {"snapshots": False, "batch_size": 64},
}


def stage_costs(count: int) -> dict[str, Cost]:
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
        recipe = load_recipe(brief_recipe(Path(folder), count, **_SECTIONS))
        costs = {stage: Cost("cpu") for stage in recipe.stages}
        for stage, cost in costs.items():
            with cost.measuring():
                run_stages(recipe, [stage])
            note(f"{count} questions: {stage} took {cost.seconds:.1f} s and {cost.peak_memory_mb:.0f} MB")
    return costs


def measure(count: int) -> dict[str, Any]:
    stage_costs(_WARM_UP)
    costs = stage_costs(count)
    return {
        "questions": count,
        "seconds": sum(cost.seconds for cost in costs.values()),
        "peak_memory_mb": max(cost.peak_memory_mb for cost in costs.values()),
        "stages": costs,
    }


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("--json", action="store_true", help="print one JSON object")
    arguments.add_argument("--questions", type=int, default=1000, help="of the smaller run")
    arguments.set_defaults(device="cpu", model="tiny random", dtype="float32")
    options = arguments.parse_args()
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        small, large = pool.map(measure, (options.questions, 10 * options.questions))
    ratios = {
        "time_ratio": large["seconds"] / small["seconds"],
        "memory_ratio": large["peak_memory_mb"] / small["peak_memory_mb"],
    }
    report(options, ratios | {"small": small, "large": large})


if __name__ == "__main__":
    main()
