"""Time the work that users wait for, each part beside its baseline in the same run.

python benchmarks/run.py [--quick] [--json] [--profile] [--parts sampling enumeration training ask]

A `ratio` is the baseline's time over ours; for `ask` it is ours over the baseline's, so there lower is better. The
`sampling` part needs `llama-server` on the PATH, and a model of the Llama family.
"""

import argparse
import json
import sys
import tempfile
from contextlib import redirect_stdout
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

import enumerating
import peer
import torch
from harness import SHAPES, Cost, load, model_name, note, parser, report
from workloads import QUESTIONS, SHORT, TEXTS, request

from reflectune.inference.engine.sampler import Sampler

TARGETS = {"sampling": 4, "enumeration": 4, "ask": 2, "training": 3}
Result = dict[str, Any]


class Parts:
    """The benchmarks, and the work that they share. Trainers are imported late, after sampling's peak of memory."""

    def __init__(self, options: argparse.Namespace, folder: Path) -> None:
        self.options, self.folder, self.lm = options, folder, load(options, TEXTS)
        Sampler(self.lm).generate([request(options, SHORT, QUESTIONS[-1], "warm-up", 2)])

    @cached_property
    def sampled(self) -> enumerating.Sampled:
        return enumerating.timed_samples(self.lm, self.options)

    @cached_property
    def trained(self) -> Any:
        from trained import trained_run

        return trained_run(self.options, self.folder)

    def sampling(self) -> Result:
        return peer.missing() or peer.run(self.lm, self.options, self.sampled, self.folder)

    def enumeration(self) -> Result:
        return enumerating.run(self.lm, self.options, self.sampled)

    def ask(self) -> Result:
        import asking

        return asking.run(self.lm, self.trained, self.options)

    def training(self) -> Result:
        import training

        return training.run(self.lm, self.options)

    def memory(self) -> Result:
        """Sampling comes first, so its peak is its own. `scoring.py` gives the scorer's."""
        weights = sum(weight.nbytes for weight in self.lm.model.parameters()) / 2**20
        peak, bound = self.sampled[2].peak_memory_mb, 1.5 * weights + 1024
        return {"sampling_peak_mb": peak, "bound_mb": bound, "within_bound": peak <= bound}


def main(argv: list[str] | None = None) -> None:
    arguments = parser(__doc__, questions=16)
    arguments.add_argument("--quick", action="store_true", help="tune the peer less")
    arguments.add_argument("--parts", nargs="+", choices=TARGETS, default=list(TARGETS))
    arguments.add_argument("--threads", type=int, default=1, help="on a CPU; one is timed in CPU seconds")
    arguments.add_argument("--profile", action="store_true", help="on a CPU, count matrix products; slows our sides")
    options = arguments.parse_args(argv)
    Cost.profiling = options.profile
    if model_name(options) in SHAPES:
        raise SystemExit("These parts need a model that was trained; name one with --model, or run gpu_check.py.")
    torch.set_num_threads(options.threads)
    results: dict[str, Result] = {}
    with tempfile.TemporaryDirectory() as scratch, redirect_stdout(sys.stderr):  # DeepSpeed logs there
        folder = options.cache or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        parts = Parts(options, folder)
        memory = {"memory": parts.memory()} if {"sampling", "enumeration"} & set(options.parts) else {}
        for name in (name for name in TARGETS if name in options.parts):
            results[name] = getattr(parts, name)() | {"target": TARGETS[name]}
            note(f"{name}: {json.dumps(results[name], default=asdict)}")
    report(options, results | memory)
    if wrong := [name for name, result in results.items() if not result.get("agrees", True)]:
        sys.exit(f"The two sides did not do the same work in: {', '.join(wrong)}.")


if __name__ == "__main__":
    main()
