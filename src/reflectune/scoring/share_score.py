"""The share score: the quadratic (Brier) score of stated shares, with unnamed answers at 0. Higher is better.

It needs no judge, and it is proper: a summary scores highest by stating each answer's true probability.
"""

from collections.abc import Mapping


def share_score(stated: Mapping[str, float], true: Mapping[str, float]) -> float:
    """Return the sum of `2 s p - s s` over the named answers. Both mappings give fractions, by group."""
    return sum(2 * share * true.get(label, 0) - share * share for label, share in stated.items())


def unreadable_score(greedy_probability: float) -> float:
    """Return the lower of 0 and the greedy answer's score, so that writing what cannot be read never pays."""
    return min(0.0, 2 * greedy_probability - 1)
