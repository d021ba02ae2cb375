"""Time the ranking of a question's candidates against the first release's way, with the same scorer.

That release judged every distinct candidate and both fallbacks. Now the share score draws up a shortlist first.
"""

import argparse
from dataclasses import dataclass
from typing import Any

from harness import Cost

from reflectune.data.questions.question import Question
from reflectune.data_gen.answers import draw_samples
from reflectune.data_gen.candidates import write_candidates
from reflectune.data_gen.plan import JUDGE_SETS
from reflectune.inference.manager import ModelManager
from reflectune.scoring.judging import JudgeInput, score_or_worse
from reflectune.scoring.ranking import Candidate, choose_pairs, shortlist
from reflectune.scoring.selfreflect import ScoreTask, selfreflect
from reflectune.store.records import key_of
from reflectune.store.run import Run


@dataclass
class Side:
    """The candidates that one side ranks, and the distinct texts that it has the judge read for them."""

    candidates: list[Candidate]
    texts: list[str]


class Case:
    """One question, as each side sees it."""

    def __init__(self, run: Run, question: Question, candidates: list[Candidate]) -> None:
        recipe, self._pairs = run.recipe, run.recipe.pairs
        self._input = JudgeInput(recipe.rank_by, question.text, recipe.sample.conditioning, recipe.judge.wording)
        self._fallbacks = self._input.fallbacks(run.samples("greedy")[key_of(question)].answers[0])
        listed, _ = shortlist(candidates, recipe.pairs, self._text)
        unreadable = any(self._text(one) is None for one in listed)
        self.sides = {"ours": self._side(listed, unreadable), "baseline": self._side(candidates, True)}

    def _text(self, candidate: Candidate) -> str | None:
        return self._input.text(candidate.text, candidate.stated)

    def _side(self, candidates: list[Candidate], fallbacks: bool) -> Side:
        texts = [*map(self._text, candidates), *self._fallbacks * fallbacks]
        return Side(candidates, [text for text in dict.fromkeys(texts) if text is not None])

    def pairs(self, side: str, scores: dict[str, Any]) -> list[tuple[str, str]]:
        """Return the pairs that today's rules make of a side's scores."""
        fallbacks, ranked = [scores.get(text) for text in self._fallbacks], []
        for one in self.sides[side].candidates:
            text = self._text(one)
            if (score := score_or_worse(None, fallbacks) if text is None else scores[text]) is not None:
                ranked.append(one.model_copy(update={"score": score}))
        return [(chosen.text, rejected.text) for chosen, rejected in choose_pairs(ranked, self._pairs)[0]]


def run(trained: Run, options: argparse.Namespace) -> dict[str, Any]:
    """Both sides agree if a text has the same score on each. Their pairs may differ, and that is counted."""
    recipe, models = trained.recipe, ModelManager(trained.recipe.nli)
    found = write_candidates(trained, models, trained.ranked_questions)
    cases = {question: Case(trained, question, candidates) for question, candidates in found.items()}
    # A question with an empty shortlist makes no pair and costs us nothing, which would flatter the ratio.
    timed = [question for question, case in cases.items() if case.sides["ours"].texts][: 4 if options.quick else 8]
    draw_samples(trained, models, trained.base, timed, lambda _: JUDGE_SETS)
    judge, costs = models.model(recipe.judge), {side: Cost(options.device) for side in ("ours", "baseline")}
    differences, other_pairs = [], 0
    for question in timed:
        case, scores = cases[question], {}
        conditioning, held_out = (trained.samples(name)[key_of(question)].answers for name in JUDGE_SETS)
        for side, cost in costs.items():
            task = ScoreTask(question.text, conditioning, held_out, case.sides[side].texts)
            with cost.measuring():
                [result] = selfreflect(judge, [task], recipe.judge)
            scores[side] = dict(zip(task.summaries, result.scores, strict=True))
        differences += [abs(own - scores["baseline"][text]) for text, own in scores["ours"].items() if own is not None]
        other_pairs += case.pairs("ours", scores["ours"]) != case.pairs("baseline", scores["baseline"])
    tolerance = 1e-4 if judge.model.dtype.itemsize == 4 else 3e-3
    return {
        "ratio": costs["baseline"].seconds / costs["ours"].seconds,
        "agrees": bool(differences) and max(differences) <= tolerance,
        "largest_difference": max(differences, default=None),
        "questions": len(timed),
        "questions_with_other_pairs": other_pairs,
        "texts_of_all_questions": {side: sum(len(case.sides[side].texts) for case in cases.values()) for side in costs},
        "all_questions": len(cases),
        **costs,
    }
