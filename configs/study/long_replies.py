"""What a sweep of long replies does not tell: each method's tokens, a fairer tally, and where the adapter loses.

python configs/study/long_replies.py RUN
"""

import sys
from collections import Counter, defaultdict
from pathlib import Path
from statistics import fmean

from reflectune.confidence.eagle import judging_chat
from reflectune.data_gen.sample import read_replies
from reflectune.data_gen.summaries import Truths
from reflectune.inference.engine.reflection import NEXT, reflection_text
from reflectune.inference.loading import load_chat
from reflectune.inference.manager import ModelManager
from reflectune.store.manifest import load_recipe
from reflectune.store.records import key_of, last_sweep, read_question_results, read_results
from reflectune.store.run import Run
from reflectune.summaries.grouping import group_answers, weigh_samples
from reflectune.summaries.prompts import answer_messages
from reflectune.summaries.shares import Share, name_of
from reflectune.summaries.strategies import Summary

folder = Path(sys.argv[1])
run = Run(load_recipe(folder))
models, chat, eagle = ModelManager(run.recipe.nli), load_chat(run.recipe.policy), run.recipe.confidence.eagle
truths, questions = Truths(run, models, run.base), run.questions.test
read_replies(run, models, run.base, questions)
sweep = last_sweep(folder)
outcomes = {record.key: record.outcomes for record in read_question_results(sweep)}
own = {question: outcomes[key_of(question)][read_results(sweep).best] for question in questions}

tokens = defaultdict(list)
for question, outcome in own.items():
    reply, samples = (run.samples(name)[key_of(question)].answers for name in ("greedy", "teacher"))
    tokens["prompt"].append(len(chat.encode(answer_messages(question, run.answer_prompt))))
    tokens["greedy reply"].append(len(chat.tokenize(reply[0])) + 1)
    tokens["reflection"].append(len(chat.tokenize(NEXT + reflection_text(outcome.summary.listed))))
    tokens[f"{len(samples)} samples"].append(sum(len(chat.tokenize(one)) + 1 for one in samples))
    rating = judging_chat(eagle.system, eagle, (question.text, reply[0]), "9", "0")
    tokens["EAGLE's prompt"].append(len(chat.encode(rating)))
print("Mean tokens:", ", ".join(f"{name} {fmean(counts):.0f}" for name, counts in tokens.items()))

hedged = fmean(one.share_score - one.share_gain for one in own.values())
reach = fmean(one.teacher_share_gain for one in own.values())


def show(name, score):
    print(f"Skill of {name}: {(score - hedged) / reach:.0%}")


show("the adapter", fmean(one.share_score for one in own.values()))
# A tally that states, for each count, the mean true share of answers that came so often. It is fitted here.
for size in range(1, run.recipe.sample.teacher + 1):
    by_count = defaultdict(list)
    for question in questions:
        groups = group_answers(question, weigh_samples(run.answers(question, "teacher")[:size]), run.grouper(models))
        for group, true in zip(groups, truths.shares_of(question, [one.answer for one in groups]), strict=True):
            by_count[round(group.percent * size / 100)].append(true)
    show(f"a calibrated tally of {size}", sum(len(true) * fmean(true) ** 2 for true in by_count.values()) / len(own))

# With its own names at their true shares, less the noise that a count of samples adds to a square.
count, named = run.recipe.sample.held_out + run.recipe.sample.conditioning, Counter()
for question, outcome in own.items():
    for place, share in enumerate(truths.match(question, outcome.summary.stated).true.values()):
        named[place > 0] += share * (count * share - 1) / (count - 1) / len(own)
show("its first name alone, at the true share", named[False])
show("all its names, at the true shares", named.total())

# Is it the first name or the first share? The reader's own name for the reply takes that name's place.
stated = {question: outcome.summary.stated or [Share("?", 0)] for question, outcome in own.items()}
firsts = {one: Share(name_of(run.answers(one, "greedy")[0].text), stated[one][0].percent) for one in own}
for name, shares in (("its first name", {one: stated[one][0] for one in own}), ("the reader's name", firsts)):
    scores = (truths.score(question, Summary(text="", stated=[share])) for question, share in shares.items())
    show(f"{name} alone, at its first share", fmean(scores))
