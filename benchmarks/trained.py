"""A small real run, whose adapter writes the summaries that `ask` is timed on."""

import argparse
import json
from pathlib import Path

from harness import model_name
from workloads import QUESTIONS

from reflectune.pipeline import run_stages
from reflectune.settings.recipe import Recipe
from reflectune.store.run import Run


def trained_run(options: argparse.Namespace, folder: Path) -> Run:
    """Train an adapter to reflect on the first questions, briefly: it is timed, and not scored."""
    source, model = folder / "questions.jsonl", {"model": model_name(options), "dtype": options.dtype}
    source.write_text("".join(json.dumps({"question": text}) + "\n" for text in QUESTIONS[: options.questions]))
    recipe = {
        "run_dir": str(folder / "run"),
        "stages": ["sample", "summarize", "sft"],
        "questions": {"sets": [{"source": str(source), "use": "train"}]},
        "policy": model,
        "judge": model,
        "sample": {"max_new_tokens": 16},
        "sft": {"max_steps": 24, "per_device_train_batch_size": 4, "learning_rate": 2e-3, "save_steps": 100},
    }
    run = Run(Recipe.model_validate(recipe))
    run_stages(run.recipe)
    return run
