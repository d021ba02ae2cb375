"""The `pairs` stage: candidate summaries of each training question, ranked by SelfReflect into DPO pairs."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from reflectune.data.questions.question import Question
from reflectune.data_gen.answers import asked_questions, draw_samples
from reflectune.data_gen.candidates import write_candidates
from reflectune.data_gen.plan import JUDGE_SETS
from reflectune.data_gen.rows import RowWriter, write_training_set
from reflectune.data_gen.sample import require_planned
from reflectune.errors import UserError
from reflectune.inference.manager import ModelManager
from reflectune.inference.reflection import reflection_text
from reflectune.scoring.ranking import Pair, choose_pairs, pair_reflections, shortlist
from reflectune.store.records import DpoRow
from reflectune.store.run import Run
from reflectune.store.scores import Scores

log = logging.getLogger(__name__)
_RULES = {
    "within_margin": "the judge's scores lay within pairs.margin and the share scores were level",
    "share_score_disagrees": "the share score contradicted the judge",
    "corruption_preferred": "the judge preferred a corruption",
    "invalid_preferred": "the judge preferred a summary that is unreadable or too long",
}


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
    scores.compute(models, questions, lambda question: listed[question][0])

    chosen: dict[Question, list[Pair]] = {}
    dropped = Counter(dict.fromkeys(_RULES, 0))
    for question, (candidates, _) in sorted(listed.items(), key=lambda item: item[0].key):
        judged = ((one, scores.of(question, one, recipe.rank_by)) for one in candidates)
        ranked = [one.model_copy(update={"score": score}) for one, score in judged if score is not None]
        chosen[question], own = (pair_reflections if run.reflects else choose_pairs)(ranked, recipe.pairs)
        dropped.update(own)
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
                chosen_score=winner.score,
                rejected_score=loser.score,
                chosen_share_score=winner.share_score,
                rejected_share_score=loser.share_score,
            )


def _counts(kept: Sequence[Pair]) -> dict[str, Any]:
    counts: dict[str, Any] = {"pairs": len(kept), "words": {}}
    for side, summaries in zip(("chosen", "rejected"), zip(*kept, strict=True), strict=True):
        counts[side] = dict(Counter(summary.name for summary in summaries).most_common())
        counts["words"][side] = round(sum(len(summary.text.split()) for summary in summaries) / len(kept), 1)
        listed = ", ".join(f"{name} {count}" for name, count in counts[side].items())
        log.info("  %s: %.1f words on average; %s", side, counts["words"][side], listed)
    return counts
