"""Where the study's SFT adapters lose their skill, and ten of their summaries, from a run's last sweep.

python configs/study-exact/causes.py [RUN_FOLDER]
"""

import random
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import fmean

from reflectune.eval.results import over_seeds
from reflectune.report.tables import METRICS
from reflectune.stats.intervals import Estimate, gap_closed, spearman_within
from reflectune.store.records import Outcome, QuestionResult, last_sweep, read_question_results, read_results


def share_error(outcome: Outcome) -> float:
    """What the share score loses by the top answer's share, against stating that share exactly."""
    check = outcome.check
    return (check.stated_top - check.sampled_top) ** 2 if check.stated_top is not None else 0


def as_skill(questions: Sequence[QuestionResult], system: str, part: Callable[[Outcome], float]) -> Estimate:
    outcomes = [question.outcomes[system] for question in questions]
    return gap_closed([*map(part, outcomes)], [one.teacher_share_gain for one in outcomes], 0)


def spearman_where_greedy(questions: Sequence[QuestionResult], seed: str, system: str) -> Estimate:
    """Leave out the questions where a seed chose another first answer, whose tiny share is easy to rank."""
    kept = [question for question in questions if question.outcomes[seed].greedy_first]
    checks = [question.outcomes[system].check for question in kept]
    stated, true = [one.stated_top for one in checks], [one.sampled_top for one in checks]
    return spearman_within(stated, true, [question.set for question in kept], 0)


def main(folder: Path) -> None:
    sweep = last_sweep(folder)
    results = read_results(sweep)
    questions = sorted((one for one in read_question_results(sweep) if one.split == "test"), key=lambda one: one.key)
    seeds = next(one.seeds for one in results.systems if one.name == results.subject) or [results.subject]

    def show(label: str, metric: str, estimates: list[Estimate]) -> None:
        print(f"{label}: {METRICS[metric].cell(over_seeds(estimates))}")

    parts = {
        "lost by the top answer's share": share_error,
        "lost by unreadable summaries": lambda one: (
            (one.teacher_share_gain - one.share_gain) * (not one.summary.stated)
        ),
        "lost by answers left out, and later shares": lambda one: (
            (one.teacher_share_gain - one.share_gain - share_error(one)) * bool(one.summary.stated)
        ),
        "skill, were the top share exact": lambda one: one.share_gain + share_error(one),
    }
    for name, systems in {"SFT": seeds, "probe": ["probe"], "length": ["length"]}.items():
        for label, part in parts.items():
            show(f"{name}, {label}", "skill", [as_skill(questions, system, part) for system in systems])
        estimates = [spearman_where_greedy(questions, seed, seed if name == "SFT" else name) for seed in seeds]
        show(f"{name}, Spearman where SFT opens with the greedy answer", "share_spearman", estimates)
    for system in (*seeds, results.teacher):
        several = fmean(len(one.outcomes[system].summary.stated or ()) > 1 for one in questions)
        print(f"{system} names several answers in {several:.0%} of its summaries")
    for question in random.Random(0).sample(questions, 10):
        print(question.question, *(question.outcomes[one].summary.text for one in (seeds[0], "exact")), sep="\n  ")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "runs/study-exact"))
