"""Measure how the scorer's time and peak memory grow with ten times the held-out answers.

python benchmarks/held_out.py [--json] [--device cuda]
"""

import argparse
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context

from harness import Cost, judge_settings, load, note, parser, report
from workloads import SHORT, TEXTS, score_tasks

from reflectune.scoring.selfreflect import ScoreTask, selfreflect


def sample(options: argparse.Namespace) -> list[ScoreTask]:
    return score_tasks(load(options, TEXTS), options, SHORT, 10 * SHORT.samples)


def score(options: argparse.Namespace, tasks: list[ScoreTask]) -> tuple[Cost, int]:
    lm = load(options, TEXTS)
    with Cost(options.device).measuring() as cost:
        results = selfreflect(lm, tasks, judge_settings())
    return cost, sum(result.clozes for result in results)


def main() -> None:
    options = parser(__doc__, questions=1).parse_args()
    # Each step gets a fresh process, so that no peak holds memory that an earlier step left with the allocator.
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        note("Sampling the workload")
        tasks = pool.submit(sample, options).result()
        note("Scoring")
        tenths = [replace(task, held_out=task.held_out[: SHORT.samples]) for task in tasks]
        small, few = pool.submit(score, options, tenths).result()
        large, many = pool.submit(score, options, tasks).result()
    ratios = {"time_ratio": large.seconds / small.seconds, "memory_ratio": large.peak_memory_mb / small.peak_memory_mb}
    report(options, ratios | {"clozes": [few, many], "50 answers": small, "500 answers": large})


if __name__ == "__main__":
    main()
