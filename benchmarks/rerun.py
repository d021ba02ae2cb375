"""Time a rerun that has nothing to do against the first run, on a large file of which the recipe takes a few questions.

python benchmarks/rerun.py [--json] [--questions 200000]

Each is `reflectune run` in a new process, in CPU seconds, so imports count. The models are tiny, which makes the first
run as short as it can be. Lower is better.
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path

import torch
from harness import report

sys.path.append(str(Path(__file__).parents[1]))
from tests.runs import exact_recipe

_TAKEN = 32
_WORK = ("samples", "scores", "data", "adapters")  # the folders that hold what models made


def seconds_of(recipe: str) -> float:
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    command = [sys.executable, "-m", "reflectune", "run", "--config", recipe]
    subprocess.run(command, stdout=sys.stderr, env=os.environ | {"OMP_NUM_THREADS": "1"}, check=True)
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


def contents(run: Path) -> dict[Path, bytes]:
    return {path: path.read_bytes() for name in _WORK for path in (run / name).rglob("*") if path.is_file()}


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("--json", action="store_true", help="print one JSON object")
    arguments.add_argument("--questions", type=int, default=200_000, help="in the file")
    arguments.set_defaults(device="cpu", model="tiny random", dtype="float32")
    options = arguments.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch, redirect_stdout(sys.stderr):  # DeepSpeed logs there
        folder, stages = Path(scratch), ["sample", "summarize", "sft", "pairs", "dpo", "sweep", "report"]
        recipe = exact_recipe(folder, options.questions, stages=stages, questions={"limit": _TAKEN})
        first, made = seconds_of(recipe), contents(folder / "run")
        again = seconds_of(recipe)
        agrees = bool(made) and contents(folder / "run") == made
    report(options, {"ratio": again / first, "agrees": agrees, "first_seconds": first, "rerun_seconds": again})
    if not agrees:
        sys.exit("The rerun changed what the first run had made.")


if __name__ == "__main__":
    main()
