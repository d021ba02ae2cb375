"""Measure how far bfloat16, and the cap on clozes, move scores and the order of a question's summaries.

python benchmarks/drift.py [--json] [--device cuda]
"""

import argparse
from dataclasses import replace
from itertools import combinations
from typing import Any

import numpy as np
from harness import judge_settings, load, note, parser, report
from workloads import SENTENCES, SHORT, TEXTS, score_tasks

from reflectune.metrics.selfreflect import TaskScores, selfreflect

_MARGINS = (0, 0.002, 0.005)


def compare(exact: list[TaskScores], moved: list[TaskScores]) -> dict[str, Any]:
    """Describe the changes of scores, and count the pairs that swap among those further apart than each margin."""
    before, after = (np.array([task.scores for task in side if task.clozes]) for side in (exact, moved))
    first, second = np.transpose(list(combinations(range(before.shape[1]), 2)))
    gaps, moved_gaps = (scores[:, first] - scores[:, second] for scores in (before, after))
    swapped = np.sign(gaps) != np.sign(moved_gaps)
    return {
        "questions": len(before),
        "mean_score": before.mean(),
        "mean_change": (after - before).mean(),
        "mean_absolute_change": np.abs(after - before).mean(),
        "largest_change": np.abs(after - before).max(),
        "swapped_pairs": {
            f"gap over {margin}": f"{swapped[np.abs(gaps) > margin].sum()} of {(np.abs(gaps) > margin).sum()}"
            for margin in _MARGINS
        },
    }


def main() -> None:
    arguments = parser(__doc__, questions=30)
    arguments.add_argument("--samples", type=int, default=12, help="conditioning answers a question")
    arguments.add_argument("--held-out", type=int, default=6, help="held-out answers a question")
    arguments.add_argument("--max-clozes", type=int, default=16)
    options = arguments.parse_args()

    def in_dtype(dtype: str) -> Any:
        return load(argparse.Namespace(**vars(options) | {"dtype": dtype}), TEXTS)

    lm = load(options, TEXTS)
    note("Sampling the workloads")
    short, sentences = (
        score_tasks(lm, options, replace(style, samples=options.samples), options.held_out)
        for style in (SHORT, SENTENCES)
    )
    note("Scoring sentences with and without the cap")
    every, capped = (selfreflect(lm, sentences, judge_settings(cap)) for cap in (None, options.max_clozes))
    del lm
    note("Scoring short answers in both precisions")
    exact, rounded = (selfreflect(in_dtype(dtype), short, judge_settings()) for dtype in ("float32", "bfloat16"))
    cap = {"max_clozes": options.max_clozes, "mean_clozes": float(np.mean([task.clozes for task in every]))}
    sizes = {"samples": options.samples, "held_out": options.held_out}
    report(options, sizes | {"bfloat16": compare(exact, rounded), "cap": cap | compare(every, capped)})


if __name__ == "__main__":
    main()
