"""Where the study's adapters lose their skill, and ten of their summaries, from the run's last sweep.

python configs/study/causes.py [RUN_FOLDER]
"""

import random
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from reflectune.data_gen.summaries import Truths
from reflectune.inference.engine.reflection import DIGIT_SHARES
from reflectune.inference.generation import Listed
from reflectune.inference.manager import ModelManager
from reflectune.report.tables import METRICS
from reflectune.stats.intervals import gap_closed
from reflectune.store.manifest import load_recipe
from reflectune.store.records import key_of, last_sweep, read_question_results, read_results
from reflectune.store.run import Run
from reflectune.summaries.one_pass import summary_of_reflection


def main(folder: Path) -> None:
    run, sweep = Run(load_recipe(folder)), last_sweep(folder)
    results, truths = read_results(sweep), Truths(run, ModelManager(run.recipe.nli), run.base)
    records = {one.key: one for one in read_question_results(sweep) if one.split == "test"}
    questions = sorted((one for one in run.questions.test if key_of(one) in records), key=key_of)
    outcomes = {question: records[key_of(question)].outcomes for question in questions}
    seeds = next(one.seeds for one in results.systems if one.name == results.subject)

    def show(label: str, lists: dict, shares: dict) -> None:
        """Print the skill of these lists under other shares. An answer below the floor counts as never given."""
        gains = []
        for question in questions:
            listed: Sequence[Listed] = [
                replace(a, share=b) for a, b in zip(lists[question], shares[question], strict=True)
            ]
            score = truths.score(question, summary_of_reflection(listed), forced=False)
            gains.append(score - outcomes[question]["hedged_greedy"].share_score)
        skill = gap_closed(gains, [outcomes[question]["exact"].share_gain for question in questions], 0)
        print(f"{label}: {METRICS['skill'].cell(skill)}")

    for seed in seeds:
        lists = {question: outcomes[question][seed].summary.listed for question in questions}
        stated = {question: [one.share for one in own] for question, own in lists.items()}
        true = {question: truths.shares_of(question, [one.answer for one in own]) for question, own in lists.items()}
        # The best that a shuffled control could do: these very alternatives, at each set's mean share for each place.
        by_set = {one.set: [true[other] for other in questions if other.set == one.set] for one in questions}
        means = {name: [*map(fmean, zip(*rows, strict=True))] for name, rows in by_set.items()}
        changes = {
            "as stated": stated,
            "by the written digits alone": {one: [DIGIT_SHARES[part.digit] for part in lists[one]] for one in lists},
            "with no alternative": {one: [own[0], *[0] * len(own[1:])] for one, own in stated.items()},
            "with the true first share": {one: true[one][:1] + stated[one][1:] for one in questions},
            "with all shares true": true,
            "with each set's mean shares": {one: means[one.set] for one in questions},
        }
        for label, shares in changes.items():
            show(f"{seed}, {label}", lists, shares)
    for question in random.Random(0).sample(questions, 10):
        print(question.text, *(outcomes[question][one].summary.text for one in (seeds[0], "exact")), sep="\n  ")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "runs/study"))
