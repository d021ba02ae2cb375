"""Check on a new GPU that the fast paths are right and that training runs, and time them at the shape of a 7B model.

PYTHONPATH=src python benchmarks/gpu_check.py [--parts agreement sampling] [--output found.json]

The weights are random, so nothing is downloaded. Each part's result goes to standard error as it ends, and one JSON
object to standard output. A part that fails is recorded, and the others still run. Without a GPU the shape is tiny.
"""

import argparse
import gc
import json
import math
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from dataclasses import asdict, replace
from functools import cached_property, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import agreement
import enumerating
import sampling
import scoring
import torch
import training
from harness import Cost, judge_settings, load, note, setting, short_answers
from workloads import QUESTIONS, SHORT, TEXTS, request, score_tasks

from reflectune.inference.engine import attention as trie
from reflectune.inference.engine.sampler import Sampler
from reflectune.inference.loading import LanguageModel
from reflectune.scoring.selfreflect import selfreflect

PARTS = ("agreement", "cudnn", "sampling", "enumeration", "scoring", "steps", "training")
Result = dict[str, Any]


class Parts:
    """The checks, and the two models that they share."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.on_gpu = options, options.device.startswith("cuda")
        self.style = replace(SHORT, samples=SHORT.samples if self.on_gpu else 8)

    def _with(self, **changes: Any) -> argparse.Namespace:
        return argparse.Namespace(**vars(self.options) | changes)

    @cached_property
    def small(self) -> LanguageModel:
        return load(self._with(model="random-small" if self.on_gpu else "random-tiny"), TEXTS)

    @cached_property
    def large(self) -> LanguageModel:
        lm = load(self.options, TEXTS)
        Sampler(lm).generate([request(self.options, SHORT, QUESTIONS[-1], "warm-up", 4)])
        return lm

    def chosen(self) -> Iterator[tuple[str, Callable[[], Result]]]:
        for name in self.options.parts:
            if name == "agreement":
                yield from ((f"{name}/{check.__name__}", partial(self.agreement, check)) for check in agreement.CHECKS)
            else:
                yield name, getattr(self, name)

    def agreement(self, check: agreement.Check) -> Result:
        return agreement.agreement(check, self.small, self.options)

    def cudnn(self) -> Result:
        """cuDNN plans its attention anew for each shape, and ours keep changing: so time new shapes, and known ones."""
        before, kernels, found = torch.backends.cuda.cudnn_sdp_enabled(), trie.KERNELS, {}
        lm, style = self.large, replace(self.style, samples=self.style.samples // 2)
        requests = [request(self.options, style, question, "cudnn", style.samples) for question in QUESTIONS[-8:]]
        try:
            torch.backends.cuda.enable_cudnn_sdp(False)
            tasks = score_tasks(lm, self._with(questions=1), style, style.samples)
            work = {
                "sampling": lambda: Sampler(lm).generate(requests),
                "scoring": lambda: selfreflect(lm, tasks, judge_settings()),
            }
            for call in work.values():
                call()
            for side in ("without", "with"):
                torch.backends.cuda.enable_cudnn_sdp(side == "with")
                trie.KERNELS = [*kernels, torch.nn.attention.SDPBackend.CUDNN_ATTENTION] if side == "with" else kernels
                found[side] = {f"{name}_seconds": [self._seconds(call) for _ in "12"] for name, call in work.items()}
                with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
                    Sampler(lm).generate([replace(requests[0], max_new_tokens=1)])
                found[side]["kernels"] = sorted({one.name for one in profile.events() if "::_scaled_dot" in one.name})
        finally:
            torch.backends.cuda.enable_cudnn_sdp(before)
            trie.KERNELS = kernels
        return {"on_in_the_baselines": before, **found}

    def _seconds(self, call: Callable[[], object]) -> float:
        with Cost(self.options.device).measuring() as cost:
            call()
        return cost.seconds

    def sampling(self) -> Result:
        return sampling.run(self.large, self._with(questions=16 if self.on_gpu else 1), self.style)

    def enumeration(self) -> Result:
        with short_answers(self.large):
            return enumerating.run(self.large, self._with(questions=16 if self.on_gpu else 2))

    def scoring(self) -> Result:
        return scoring.run(self.large, self._with(questions=2 if self.on_gpu else 1), self.style)

    def steps(self) -> Result:
        """Run a tiny recipe in bfloat16, with one step of SFT and one of DPO."""
        if skipped := _without_trl():
            return skipped
        sys.path.append(str(Path(__file__).parents[1]))
        from reflectune.pipeline import run_stages
        from reflectune.store.manifest import load_recipe
        from tests.runs import brief_recipe

        rounded, once = {"dtype": "bfloat16"}, {"max_steps": 1}
        with tempfile.TemporaryDirectory() as folder:
            recipe = brief_recipe(Path(folder), 12, policy=rounded, judge=rounded, sft=once, dpo=once)
            done = run_stages(load_recipe(recipe), ["sample", "summarize", "sft", "pairs", "dpo"])
        losses = {f"{stage}_loss": done[stage]["first_loss"] for stage in ("sft", "dpo")}
        # DPO starts from its reference, where its loss is ln 2.
        return {"agrees": losses["sft_loss"] > 0 and abs(losses["dpo_loss"] - math.log(2)) < 0.05, **losses}

    def training(self) -> Result:
        return _without_trl() or training.run(self.large, self._with(questions=training.BATCH if self.on_gpu else 2))


def _without_trl() -> Result | None:
    lacking = [name for name in ("trl", "peft", "datasets", "pydantic") if find_spec(name) is None]
    return {"skipped": f"not installed: {', '.join(lacking)}"} if lacking else None


def attempt(part: Callable[[], Result]) -> Result:
    start = time.monotonic()
    try:
        with redirect_stdout(sys.stderr):
            result = part()
    except Exception as error:
        result = {
            "error": f"{type(error).__name__}: {error}"[:500],
            "where": traceback.format_tb(error.__traceback__)[-4:],
        }
    gc.collect()
    return result | {"took_seconds": round(time.monotonic() - start, 1)}


def main(argv: list[str] | None = None) -> None:
    arguments = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    arguments.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS, help="in the order to run them")
    arguments.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments.add_argument("--model", choices=["random-7b", "random-small", "random-tiny"], help="the timed shape")
    arguments.add_argument("--no-cudnn", action="store_true", help="switch off cuDNN attention in the baselines too")
    arguments.add_argument("--seconds", type=float, default=400, help="start no part after this long")
    arguments.add_argument("--output", type=Path, help="also write the object here, after each part")
    arguments.add_argument(
        "--json", action="store_true", help="as in the other benchmarks; this one always prints JSON"
    )
    arguments.set_defaults(dtype="bfloat16", cache=None)
    options = arguments.parse_args(argv)
    options.model = options.model or ("random-tiny" if options.device == "cpu" else "random-7b")
    if options.no_cudnn:
        torch.backends.cuda.enable_cudnn_sdp(False)

    found: Result = {"failed": [], "parts": {}, **setting(options)}
    deadline = time.monotonic() + options.seconds
    for name, part in Parts(options).chosen():
        result = found["parts"][name] = attempt(part) if time.monotonic() < deadline else {"skipped": "out of time"}
        if "error" in result or not result.get("agrees", True):
            found["failed"].append(name)
        note(f"{name}: {json.dumps(result, default=asdict)}")
        if options.output:
            options.output.write_text(json.dumps(found, default=asdict, indent=1) + "\n")
    print(json.dumps(found, default=asdict))
    if found["failed"]:
        raise SystemExit(f"Failed: {', '.join(found['failed'])}.")


if __name__ == "__main__":
    main()
