"""Why DPO learns little: how often the judge prefers a pair's chosen side once its samples are drawn again.

python configs/study/pair_noise.py RUN_FOLDER
"""

import sys
from collections import defaultdict
from statistics import fmean

from reflectune.common import seed_of
from reflectune.data_gen.pairs import write_candidates
from reflectune.inference.manager import ModelManager
from reflectune.report.tables import interval
from reflectune.scoring.judging import neutral_text
from reflectune.scoring.selfreflect import ScoreTask, selfreflect
from reflectune.stats.intervals import mean
from reflectune.store.manifest import load_recipe
from reflectune.store.run import Run
from reflectune.summaries.prompts import answer_request

run = Run(load_recipe(sys.argv[1]))
recipe, models, pairs = run.recipe, ModelManager(run.recipe.nli), defaultdict(list)
for row in run.dpo_data():
    pairs[row.text_key].append([tuple(one.answer for one in side) for side in (row.chosen_listed, row.rejected_listed)])
questions = [question for question in run.ranked_questions if question.text_key in pairs][:60]
candidates, lines = write_candidates(run, models, run.ranked_questions), recipe.sample.conditioning

seeds = {one: [seed_of("again", one.key, n) for n in range(lines + recipe.sample.held_out)] for one in questions}
drawn = models.writer(run.base).generate([answer_request(one, run.answer_prompt, seeds[one]) for one in questions])
kept, leads = [], []
for question, samples in zip(questions, drawn, strict=True):
    stated = {tuple(part.answer for part in one.listed): one.stated for one in candidates[question]}
    texts = [neutral_text(shares, question.text, lines, recipe.judge.wording) for shares in stated.values()]
    answers = [sample.text for sample in samples]
    task = ScoreTask(question.text, answers[:lines], answers[lines:], texts)
    (judged,) = selfreflect(models.model(recipe.judge), [task], recipe.judge, seed=recipe.seed)
    if None not in judged.scores:
        score = dict(zip(stated, judged.scores, strict=True))
        own = [score[rejected] - score[chosen] for chosen, rejected in pairs[question.text_key]]
        kept.append(fmean(0.5 if lead == 0 else lead > 0 for lead in own))
        leads.append(fmean(own))
print(f"On {len(kept)} questions, the chosen side wins {interval(mean(kept), 100, 0, '%')} of pairs again,")
print(f"and leads by {interval(mean(leads), 1000)}.")
