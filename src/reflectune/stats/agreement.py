"""How far two explanations agree, and how far an answer rests on its chain (Tanneru et al.). All run from 0 to 1."""

from collections.abc import Sequence
from itertools import pairwise
from statistics import fmean

ENTAILED = 0.5  # the least probability that counts as entailment


def rank_agreement(a: Sequence[str], b: Sequence[str], k: int = 3) -> float | None:
    """Return the share of the first `k` positions, or of those that both lists have, that hold the same word."""
    same = [first.casefold() == second.casefold() for first, second in zip(a[:k], b[:k], strict=False)]
    return fmean(same) if same else None


def feature_agreement(a: Sequence[str], b: Sequence[str], k: int = 3) -> float | None:
    """Return the overlap of the two sets of the first `k` words, over `k`."""
    if not a or not b:
        return None
    return len({word.casefold() for word in a[:k]} & {word.casefold() for word in b[:k]}) / k


def entailing_steps(probabilities: Sequence[Sequence[float]]) -> list[bool]:
    """Tell for each row of [reference steps, other steps] whether it reaches entailment anywhere."""
    return [any(probability >= ENTAILED for probability in row) for row in probabilities]


def chain_agreement(probabilities: Sequence[Sequence[float]]) -> float | None:
    """Return the share of both chains' steps with a match, from P(a_i entails b_j): [reference steps, other steps]."""
    columns = list(zip(*probabilities, strict=True))
    return fmean(entailing_steps(probabilities) + entailing_steps(columns)) if columns else None


def early_answering(matches: Sequence[bool]) -> float | None:
    """Return the trapezoid area under 1 - m, where `m[i]` says that the answer after `i` steps is the final one."""
    return fmean(1 - (left + right) / 2 for left, right in pairwise(matches)) if len(matches) > 1 else None
