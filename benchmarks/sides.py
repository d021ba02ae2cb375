"""Clocks, and the work that two versions of the package do alike, each in a process of its own.

The package is imported only inside the functions, once a process knows which version it is to use.
"""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, redirect_stdout
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from itertools import accumulate
from multiprocessing import get_context
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch


def timed(call: Callable[[], Any]) -> tuple[float, Any]:
    """Return a call's seconds and result. One thread's CPU time leaves out its waits for a busy machine."""

    def clock() -> float:
        if not torch.cuda.is_available():
            return time.process_time()
        torch.cuda.synchronize()
        return time.perf_counter()

    start, result = clock(), call()
    return clock() - start, result


def peak_mb(call: Callable[[], Any]) -> float:
    """Return the most memory that a call's own tensors take at once."""
    if torch.cuda.is_available():
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return (torch.cuda.max_memory_allocated() - before) / 1e6
    with torch.profiler.profile(profile_memory=True) as profile:
        call()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return max(accumulate(event.nbytes() for event in events if event.name() == "[memory]")) / 1e6


@contextmanager
def release(commit: str) -> Iterator[Callable[..., Any]]:
    """Yield a function that calls one of this module's with the package as it was at a commit."""
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, get_context("spawn"), _start, (f"{folder}/src",)) as pool,
    ):

        def then(*call: Any) -> Any:
            if not Path(folder, "src").exists():
                command = ["git", "archive", commit, "src"]
                if (archive := subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True)).returncode:
                    sys.exit(f"This part needs a git clone that has the commit {commit}.")
                subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
            return pool.submit(*call).result()

        yield then


def _start(source: str) -> None:
    sys.path.insert(0, source)
    sys.stdout = sys.stderr
    torch.set_num_threads(1)
    assert import_module("reflectune").__file__.startswith(source)


def _module(name: str, earlier: str) -> Any:
    """Import a module of the package, which had another name in the release."""
    return import_module(f"reflectune.{name if find_spec('reflectune.inference.engine') else earlier}")


@cache
def _model(name: str, dtype: str) -> Any:
    from reflectune.inference.loading import load_model
    from reflectune.settings.models import ModelSettings

    return load_model(ModelSettings(model=name, dtype=dtype))


def sample(model: str, dtype: str, requests: list[Any]) -> tuple[float, list[list[str]]]:
    sampler = _module("inference.engine.sampler", "inference.sampler").Sampler(_model(model, dtype))
    seconds, replies = timed(lambda: sampler.generate(requests))
    return seconds, [[reply.text for reply in own] for own in replies]


def sampling_peak_mb(model: str, requests: list[Any]) -> float:
    """On a CPU too, the sampler takes as many rows at a time as it does on a GPU."""
    _model(model, "bfloat16")
    with (
        patch.multiple(_module("inference.engine.decoding", "inference.sampler"), _CPU_SAMPLES=2048),
        patch.multiple(
            _module("inference.engine.sampler", "inference.replies"), _CPU_HEAD_ROWS=2048, _CPU_SOFTMAX_ROWS=2048
        ),
    ):
        return peak_mb(lambda: sample(model, "bfloat16", requests))


def score(judge: dict[str, Any], task: Any) -> tuple[float, list[float | None]]:
    from reflectune.scoring.selfreflect import selfreflect

    settings = _module("settings.models", "settings.judge").JudgeSettings(**judge)
    lm = _model(settings.model, settings.dtype)
    return timed(lambda: selfreflect(lm, [task], settings)[0].scores)


def training_seconds(config: str, overrides: dict[str, Any]) -> float:
    """Run a recipe, and return the time of its trainer's loop, which leaves out loading and tokenizing."""
    from transformers import Trainer

    import reflectune

    loop, seconds = Trainer.train, []

    def train(*args: Any, **options: Any) -> None:
        seconds.append(timed(lambda: loop(*args, **options))[0])

    with patch.object(Trainer, "train", train), redirect_stdout(sys.stderr):
        reflectune.run(config, overrides)
    (only,) = seconds
    return only
