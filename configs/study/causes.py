"""Where the study's adapters lose their skill and their SelfReflect gain, and ten summaries, from the last sweep.

python configs/study/causes.py [RUN_FOLDER]
"""

import random
import sys
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from reflectune.data_gen.summaries import Truths
from reflectune.inference.engine.reflection import DIGIT_SHARES
from reflectune.inference.manager import ModelManager
from reflectune.report.tables import METRICS
from reflectune.stats.intervals import gap_closed, paired_difference, proportion
from reflectune.store.calls import Scores
from reflectune.store.manifest import load_recipe
from reflectune.store.records import key_of, last_sweep, read_question_results, read_results
from reflectune.store.run import Run
from reflectune.summaries.grouping import group_answers
from reflectune.summaries.one_pass import summary_of_reflection

JUDGED = ("as stated", "alternatives that it gives 5%", "each set's mean shares", "all shares true")
folder = Path(sys.argv[1] if len(sys.argv) > 1 else "runs/study")
results = read_results(last_sweep(folder))
run = Run(load_recipe(folder, {"sweep.splits": [results.split]}))
models = ModelManager(run.recipe.nli)
truths, scores = Truths(run, models, run.base), Scores(run, run.base, ["neutral"])
records = {one.key: one.outcomes for one in read_question_results(last_sweep(folder)) if one.split == results.split}
outcomes = {one: records[key_of(one)] for one in sorted(run.evaluation_questions, key=key_of) if key_of(one) in records}
judged = [question for question, own in outcomes.items() if own["greedy"].scores.get("neutral") is not None]


def names_runner_up(question, summary):
    greedy, grouper = outcomes[question]["greedy"].summary.text, run.grouper(models)
    true = group_answers(question, truths.known(question), grouper, first=greedy)
    if len(true) < 2 or true[1].percent < 5:
        return None
    label, *named = grouper.labels(question, [true[1].answer, *(one.answer for one in summary.stated or ())])
    return label in named


def changed_summaries(system):
    """Return a system's lists under other shares, where 0 leaves an alternative out. Rare answers count as 0 too."""
    lists = {question: own[system].summary.listed for question, own in outcomes.items()}
    stated = {question: [one.share for one in own] for question, own in lists.items()}
    true = {question: truths.shares_of(question, [one.answer for one in own]) for question, own in lists.items()}
    # The best that a shuffled control could do: these very alternatives, at each set's mean share for each place.
    by_set = {name: [true[one] for one in lists if one.set == name] for name in {one.set for one in lists}}
    means = {name: [*map(fmean, zip(*rows, strict=True))] for name, rows in by_set.items()}
    changes = {
        "as stated": lambda one: stated[one],
        "its first two alternatives": lambda one: stated[one][:3],
        "alternatives that it gives 5%": lambda one: [
            stated[one][0],
            *(s if s >= 0.05 else 0 for s in stated[one][1:]),
        ],
        "by the written digits": lambda one: [DIGIT_SHARES[part.digit] for part in lists[one]],
        "each set's mean shares": lambda one: means[one.set],
        "the true first share": lambda one: true[one][:1] + stated[one][1:],
        "all shares true": lambda one: true[one],
    }
    return {
        label: {
            question: summary_of_reflection([replace(a, share=b) for a, b in zip(own, shares(question), strict=False)])
            for question, own in lists.items()
        }
        for label, shares in changes.items()
    }


def show(system):
    changed = changed_summaries(system)
    with_judge = {label: changed[label] for label in JUDGED} if system == results.best else {}
    if with_judge:
        scores.compute(models, judged, lambda question: [own[question] for own in with_judge.values()])
    for label, own in changed.items():
        gains = [truths.score(one, own[one], forced=False) - outcomes[one]["hedged_greedy"].share_score for one in own]
        figures = {
            "skill": gap_closed(gains, [outcomes[one]["exact"].share_gain for one in own]),
            "runner_up_named": proportion([names_runner_up(*item) for item in own.items()]),
        }
        if label in with_judge:
            greedy = [outcomes[one]["greedy"].scores["neutral"] for one in judged]
            figures["neutral_gain"] = paired_difference(greedy, [scores.of(one, own[one], "neutral") for one in judged])
        print(
            f"{system}, {label}:",
            *(f"{METRICS[name].label} {METRICS[name].cell(one)};" for name, one in figures.items()),
        )


for system in next(one.seeds for one in results.systems if one.name == results.subject) or [results.best]:
    show(system)
for question in random.Random(0).sample(list(outcomes), 10):
    print(question.text, *(outcomes[question][one].summary.text for one in (results.best, "exact")), sep="\n  ")
