"""Measure how far bfloat16, and the cap on clozes, move scores and the order of a question's summaries.

Also counts the samples that rounding changes when a question is sampled alone and not in a batch.

python benchmarks/drift.py [--json] [--device cuda]
"""

import argparse
from dataclasses import replace
from itertools import combinations
from typing import Any

import numpy as np
from harness import judge_settings, load, note, parser, report
from workloads import QUESTIONS, SENTENCES, SHORT, TEXTS, request, score_tasks

from reflectune.inference.engine.sampler import Sampler
from reflectune.inference.loading import LanguageModel
from reflectune.scoring.selfreflect import TaskScores, selfreflect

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


def changed_by_batch(lm: LanguageModel, options: argparse.Namespace) -> str:
    requests = [request(options, SHORT, q, "batch", options.samples) for q in QUESTIONS[: min(8, options.questions)]]
    together, alone = Sampler(lm).generate(requests), [Sampler(lm).generate([one])[0] for one in requests]
    changed = np.array(together) != np.array(alone)
    return f"{changed.sum()} of {changed.size}"


def main() -> None:
    arguments = parser(__doc__, questions=30)
    arguments.add_argument("--samples", type=int, default=8, help="conditioning answers a question")
    arguments.add_argument("--held-out", type=int, default=3, help="held-out answers a question")
    arguments.add_argument("--max-clozes", type=int, default=8)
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
    changed = changed_by_batch(lm, options)
    del lm
    note("Scoring short answers in both precisions")
    exact, rounded = (selfreflect(in_dtype(dtype), short, judge_settings()) for dtype in ("float32", "bfloat16"))
    cap = {"max_clozes": options.max_clozes, "mean_clozes": float(np.mean([task.clozes for task in every]))}
    sizes = {"samples": options.samples, "held_out": options.held_out, "samples_changed_by_batch": changed}
    report(options, sizes | {"bfloat16": compare(exact, rounded), "cap": cap | compare(every, capped)})


if __name__ == "__main__":
    main()
