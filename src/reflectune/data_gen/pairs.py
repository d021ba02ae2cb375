"""The `pairs` stage: candidate summaries of each training question, ranked by SelfReflect into DPO pairs.

The layout-neutral score cannot tell `Paris (10%)` from `Paris (90%)`, so alone it would reward false certainty. Among
whole summaries the share score therefore has a veto too. Reflections need none, since DPO leaves their digits alone.
"""

import logging
import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, combinations
from typing import Any

from reflectune.common import UserError
from reflectune.data.question import Question
from reflectune.data_gen.sample import JUDGE_SETS, asked_questions, draw_samples, require_planned
from reflectune.data_gen.summaries import RunInputs, Truths, apply_strategy, named, own_summaries, summaries_record
from reflectune.data_gen.summarize import RowWriter, write_training_set
from reflectune.inference.engine.reflection import reflection_text
from reflectune.inference.manager import ModelManager
from reflectune.settings.stages import PairsSettings
from reflectune.store.calls import Scores
from reflectune.store.records import DpoRow, Summaries, write_output
from reflectune.store.run import Run
from reflectune.summaries.baselines import CORRUPTIONS, donor_questions, dropped, invented, scaled, swapped
from reflectune.summaries.grouping import not_among
from reflectune.summaries.shares import Share, single_answer_shares, write_summary
from reflectune.summaries.strategies import Summary, summary_of

log = logging.getLogger(__name__)

_DONORS = 4  # other questions of the set that are tried for an answer to invent
_RULES = {
    "within_margin": "the judge's scores lay within pairs.margin and the share scores were level",
    "share_score_disagrees": "the share score contradicted the judge",
    "corruption_preferred": "the judge preferred a corruption",
    "invalid_preferred": "the judge preferred a summary that is unreadable or too long",
}
# A candidate can be chosen only within this part of the best share score. The greedy answer's "(100%)" then needs a
# true share of 82%.
_TOLERANCE = 0.05
_SHARE_MARGIN = 0.0025  # of the share score, to decide a tie: what naming an answer of 5% earns


class Candidate(Summary):
    """A summary with the judge's score, once it has one, and its share score, unless the style is prose."""

    score: float = math.inf
    is_estimate: bool = False  # the judge stopped early, so the score ranks it and is never written out
    share_score: float | None = None


Pair = tuple[Candidate, Candidate]  # chosen, rejected


def choosable(candidates: Sequence[Candidate], settings: PairsSettings) -> list[Candidate]:
    """Return the candidates that may be chosen: valid, no corruption, and nearly as true as the truest."""
    valid = [
        one
        for one in candidates
        if one.problem is None and one.name not in CORRUPTIONS and len(one.text.split()) <= settings.max_words
    ]
    best = max((_truth(one) for one in valid), default=0)
    # Where no teacher's summary is valid, the greedy answer would be the truest by default.
    valid = [one for one in valid if one.name != "greedy" or _truth(one) >= 0]
    return [one for one in valid if _truth(one) >= best - _TOLERANCE * abs(best)]


def shortlist(
    candidates: Sequence[Candidate], settings: PairsSettings, judged_as: Callable[[Candidate], Hashable]
) -> tuple[list[Candidate], int]:
    """Return the candidates that are worth the judge's time, and how many the share score has ruled out.

    Those are the ones that may be chosen and, to reject, one more than a question has pairs: the model's own
    attempts first, then the least true. Candidates that are `judged_as` the same text cost nothing more.
    """
    kept = choosable(candidates, settings)
    if not kept or candidates[0].share_score is None:
        return list(candidates) if kept else [], 0
    texts = {judged_as(one) for one in kept}
    most = len(texts) + settings.per_question + 1
    for other in sorted((one for one in candidates if one not in kept), key=_rejected_first):
        if judged_as(other) in texts or len(texts) < most:
            texts.add(judged_as(other))
            kept.append(other)
    return kept, sum(one not in kept for one in candidates)


def choose_pairs(candidates: Sequence[Candidate], settings: PairsSettings) -> tuple[list[Pair], Counter[str]]:
    """Pair the judge's favourite with those that it beats by the margin. Also count the pairs that each rule drops."""
    dropped: Counter[str] = Counter()
    if not (allowed := choosable(candidates, settings)):
        return [], dropped
    chosen = min(allowed, key=lambda one: (one.score, -_truth(one)))
    others = {one.text: one for one in sorted(candidates, key=_rejected_first)[::-1] if one.text != chosen.text}
    pairs = []
    for other in sorted(others.values(), key=_rejected_first):
        lead = other.score - chosen.score
        if lead == 0 or abs(lead) < settings.margin:
            if _truth(chosen) - _truth(other) >= _SHARE_MARGIN:
                pairs.append((chosen, other))
            else:
                dropped["within_margin"] += 1
        elif lead < 0 and other.name in CORRUPTIONS:
            dropped["corruption_preferred"] += 1
        elif lead < 0 and _truth(other) >= _truth(chosen):
            dropped["invalid_preferred"] += 1
        elif lead < 0 or _truth(other) > _truth(chosen):
            dropped["share_score_disagrees"] += 1
        else:
            pairs.append((chosen, other))
    return pairs[: settings.per_question], dropped


def pair_reflections(candidates: Sequence[Candidate], settings: PairsSettings) -> tuple[list[Pair], Counter[str]]:
    """Pair every two lists that name other answers, those that the judge finds furthest apart first."""
    distinct = {tuple(one.answer for one in candidate.listed): candidate for candidate in candidates}
    pairs, dropped = [], Counter[str]()
    for better, worse in combinations(sorted(distinct.values(), key=lambda one: one.score), 2):
        if worse.score > better.score and worse.score - better.score >= settings.margin:
            pairs.append((better, worse))
        elif abs(_truth(better) - _truth(worse)) >= _SHARE_MARGIN:
            pairs.append((better, worse) if _truth(better) > _truth(worse) else (worse, better))
        else:
            dropped["within_margin"] += 1
    return sorted(pairs, key=lambda pair: pair[0].score - pair[1].score)[: settings.per_question], dropped


def _truth(candidate: Candidate) -> float:
    return candidate.share_score or 0


def _rejected_first(candidate: Candidate) -> tuple[bool, float, float]:
    return candidate.name != "attempt", _truth(candidate), -candidate.score


@dataclass
class Contest:
    """One question's candidates, each with the texts that the judge sees of it, and the rule that pairs them."""

    candidates: Sequence[Candidate]
    texts: Sequence[Sequence[str]]
    pair: Callable[[Sequence[Candidate]], tuple[list[Pair], Counter[str]]]

    def scored(self, scores: Mapping[str, float]) -> Sequence[Candidate]:
        for candidate, texts in zip(self.candidates, self.texts, strict=True):
            candidate.score = max(scores[text] for text in texts)
        return self.candidates

    def rule(self, scores: Mapping[str, float]) -> dict[object, list[str]]:
        """The `PairRule` of its race."""
        texts = {one.text: own for one, own in zip(self.candidates, self.texts, strict=True)}
        pairs = [(chosen.text, rejected.text) for chosen, rejected in self.pair(self.scored(scores))[0]]
        return {pair: [*texts[pair[0]], *texts[pair[1]]] for pair in pairs}


def rank(
    run: Run, models: ModelManager, listed: Mapping[Question, Sequence[Candidate]]
) -> dict[Question, tuple[list[Pair], Counter[str]]]:
    """Judge the candidates, and return each question's pairs with how many each rule dropped."""
    settings, kind = run.recipe.pairs, run.recipe.rank_by
    scores = Scores(run, run.base, [kind])
    pair = partial(pair_reflections if run.reflects else choose_pairs, settings=settings)
    contests = {
        question: Contest(own, [scores.standing_for(question, one, kind) for one in own], pair)
        for question, own in ({} if settings.all_clozes else listed).items()
    }
    races = scores.race(models, {key: (sorted({*chain(*one.texts)}), one.rule) for key, one in contests.items()})
    scores.compute(models, [question for question in listed if question not in races], listed.__getitem__)

    def judged(question: Question) -> list[Candidate]:
        if race := races.get(question):
            own = contests[question].scored(race.scores)
            return [one.model_copy(update={"is_estimate": not race.is_complete}) for one in own]
        full = ((one, scores.of(question, one, kind)) for one in listed[question])
        return [one.model_copy(update={"score": score}) for one, score in full if score is not None]

    return {question: pair(judged(question)) for question in sorted(listed, key=lambda question: question.key)}


def write_candidates(run: Run, models: ModelManager, questions: Sequence[Question]) -> dict[Question, list[Candidate]]:
    """Return each question's candidates, with their share scores unless the style is prose."""
    summaries = (_reflections if run.reflects else _whole_summaries)(run, models, questions)
    table = run.table("summaries/candidates", Summaries, "pairs", **run.dpo_data().settings)
    write_output(table, (summaries_record(*item) for item in summaries.items()))
    if run.recipe.summarize.style == "prose":
        return {question: [Candidate(**dict(one)) for one in own] for question, own in summaries.items()}
    truths = Truths(run, models, run.base)
    truths.force(summaries)

    def candidate(question: Question, summary: Summary) -> Candidate:
        true = truths.shares_of(question, [one.answer for one in summary.listed])
        listed = [replace(one, share=round(share, 6)) for one, share in zip(summary.listed, true, strict=True)]
        return Candidate(**dict(summary) | {"listed": listed}, share_score=truths.score(question, summary))

    return {question: [candidate(question, one) for one in own] for question, own in summaries.items()}


def _reflections(run: Run, models: ModelManager, questions: Sequence[Question]) -> dict[Question, list[Summary]]:
    """Return the lists that DPO's start writes itself: its greedy one, and sampled ones."""
    start = replace(run.adapters.start_of("dpo"), prompt=run.training_prompt)
    if not run.prompt_of(start).reflects:
        raise UserError(f"{start.name} writes whole summaries; set summarize.reflect to false, or change dpo.start.")
    attempts = own_summaries(run, models, start, questions, max(2, run.recipe.pairs.attempts))
    return {question: [named("attempt", one) for one in own if one.listed] for question, own in attempts.items()}


def _whole_summaries(run: Run, models: ModelManager, questions: Sequence[Question]) -> dict[Question, list[Summary]]:
    """Return the teacher's summary, the greedy answer, the model's own attempts, and corruptions."""
    recipe, exact = run.recipe, run.teacher == "exact"
    inputs, style = RunInputs(run, models, run.base, for_training=True), recipe.summarize.style
    teachers = apply_strategy(run, run.teacher, inputs, questions)
    by_rule = teachers if exact else apply_strategy(run, "tally", inputs, questions)
    start, count = run.adapters.start_of("dpo"), recipe.pairs.attempts
    attempts = own_summaries(run, models, start, questions, count) if count else {}
    donors = donor_questions(questions)

    def unsampled_answer(question: Question) -> str | None:
        lent, donor = [], question
        for _ in range(_DONORS):
            donor = donors[donor]
            lent += (by_rule[donor].stated or [])[:1]
        own = [inputs.greedy(question).text, *(text for text, _ in inputs.weighted(question))]
        return next((share.answer for share in not_among(question, lent, own, inputs.grouper)), None)

    def written(name: str, shares: list[Share]) -> Summary:
        return Summary(name=name, text=write_summary(shares, style, fixed=exact), stated=shares)

    def candidates(question: Question) -> list[Summary]:
        teacher, answer = teachers[question], inputs.greedy(question)
        # Where shares are wanted, a chosen bare answer would teach the model to write what cannot be read.
        certain = written("greedy", single_answer_shares(answer.text))
        certain.text = certain.text if style == "shares" else answer.text
        certain.problem = summary_of(answer, "prose").problem
        found = [named("teacher", teacher), certain]
        found += [named("attempt", attempt) for attempt in attempts.get(question, ())]
        if shares := (None if teacher.problem else teacher.stated) or by_rule[question].stated:
            extra = unsampled_answer(question)
            changed = {
                "dropped": dropped(shares),
                "invented": invented(shares, extra) if extra else None,
                "swapped": swapped(shares),
                "scaled": scaled(shares),
            }
            found += [written(name, altered) for name, altered in changed.items() if altered]
        return found

    return {question: candidates(question) for question in questions}


def pairs(run: Run) -> dict[str, Any]:
    """Score what is missing, write the pairs, and return which sources won and what each rule dropped."""
    recipe = run.recipe
    if not run.ranked_questions:
        raise UserError("The recipe has no training questions; add some, or lower questions.test_share.")
    scores, models = Scores(run, run.base, [recipe.rank_by]), ModelManager(recipe.nli)
    require_planned(run, run.ranked_questions)
    if not run.sft_data().path.exists():
        run.sft_data().require()
    draw_samples(run, models, run.base, run.ranked_questions, lambda _: JUDGE_SETS)
    questions = asked_questions(run, run.ranked_questions)
    listed = {question: (own, 0) for question, own in write_candidates(run, models, questions).items()}
    if not run.reflects:
        judged_as = partial(scores.judged_text, kind=recipe.rank_by)
        listed = {one: shortlist(own, recipe.pairs, partial(judged_as, one)) for one, (own, _) in listed.items()}
    chosen: dict[Question, list[Pair]] = {}
    dropped = Counter(dict.fromkeys(_RULES, 0))
    for question, (own, lost) in rank(run, models, {one: own for one, (own, _) in listed.items()}).items():
        chosen[question] = own
        dropped.update(lost)
    reasons = "; ".join(f"{count} where {_RULES[rule]}" for rule, count in dropped.items() if count) or "none"
    if not (kept := [pair for own in chosen.values() for pair in own]):
        raise UserError(
            f"No candidate of at most {recipe.pairs.max_words} words beats another by {recipe.pairs.margin} (pairs "
            f"dropped: {reasons}); lower pairs.margin or raise pairs.max_words. The scores are kept."
        )
    data = run.dpo_data()
    write_training_set(data, _rows(run, chosen))
    log.info("%d pairs in %s. Dropped: %s.", len(kept), data.path, reasons)
    return _counts(kept) | {"dropped": dict(dropped), "not_judged": sum(count for _, count in listed.values())}


def _rows(run: Run, chosen: dict[Question, list[Pair]]) -> Iterator[DpoRow]:
    writer = RowWriter(run)
    for question, own in chosen.items():
        for winner, loser in own:
            texts = [reflection_text(one.listed) or one.text for one in (winner, loser)]
            yield DpoRow(
                **writer.prompt_fields(question, *texts),
                chosen=writer.reply(texts[0]),
                rejected=writer.reply(texts[1]),
                chosen_listed=winner.listed,
                rejected_listed=loser.listed,
                chosen_source=winner.name,
                rejected_source=loser.name,
                chosen_score=None if winner.is_estimate else winner.score,
                rejected_score=None if loser.is_estimate else loser.score,
                chosen_share_score=winner.share_score,
                rejected_share_score=loser.share_score,
            )


def _counts(kept: Sequence[Pair]) -> dict[str, Any]:
    counts: dict[str, Any] = {"pairs": len(kept), "decided_early": sum(one.is_estimate for one, _ in kept), "words": {}}
    for side, summaries in zip(("chosen", "rejected"), zip(*kept, strict=True), strict=True):
        counts[side] = dict(Counter(summary.name for summary in summaries).most_common())
        counts["words"][side] = round(sum(len(summary.text.split()) for summary in summaries) / len(kept), 1)
        listed = ", ".join(f"{name} {count}" for name, count in counts[side].items())
        log.info("  %s: %.1f words on average; %s", side, counts["words"][side], listed)
    return counts
