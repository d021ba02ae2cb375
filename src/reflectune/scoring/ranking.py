"""Turn candidate summaries into preference pairs. SelfReflect ranks them, and the share score decides its ties.

The layout-neutral score cannot tell `Paris (10%)` from `Paris (90%)`, so alone it would reward false certainty. Among
whole summaries the share score therefore has a veto too. Reflections need none, since DPO leaves their digits alone.
"""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from itertools import combinations

from reflectune.settings.summaries import PairsSettings
from reflectune.summaries.corruptions import CORRUPTIONS
from reflectune.summaries.strategies import Summary

# A candidate can be chosen only within this part of the best share score. The greedy answer's "(100%)" then needs a
# true share of 82%.
_TOLERANCE = 0.05
_SHARE_MARGIN = 0.0025  # of the share score, to decide a tie: what naming an answer of 5% earns


class Candidate(Summary):
    """A summary with the judge's score, once it has one, and its share score, unless the style is prose."""

    score: float = math.inf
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
    return [one for one in valid if _truth(one) >= best - _TOLERANCE * abs(best) and not _false_certainty(one)]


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


def _false_certainty(candidate: Candidate) -> bool:
    """Where no teacher's summary is valid, the greedy answer would be the truest by default."""
    return candidate.name == "greedy" and _truth(candidate) < 0


def _rejected_first(candidate: Candidate) -> tuple[bool, float, float]:
    return candidate.name != "attempt", _truth(candidate), -candidate.score
