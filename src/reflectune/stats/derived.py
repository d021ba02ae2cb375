"""Figures that are derived from a set's scores and checks."""

from collections.abc import Sequence

import numpy as np

from reflectune.stats.intervals import Estimate, complete_rows, mean_difference, resampled_ranks, weighted_bootstrap


def gap_closed(gains: Sequence[float | None], teacher_gains: Sequence[float | None], seed: int = 0) -> Estimate:
    """Estimate the mean gain over greedy as a share of the teacher's: 0 is greedy, 1 is sampling.

    Undefined unless the teacher beats greedy beyond its interval; a ratio to noise can be any number.
    """
    own, teacher = complete_rows(gains, teacher_gains)
    low = mean_difference(teacher.tolist(), seed).low
    if low is None or low <= 0:
        return Estimate(None, None, None, len(own))
    constant = not own.any() or bool((own == teacher).all())
    return weighted_bootstrap(
        lambda weights: (weights @ own) / (weights @ teacher), len(own), seed=seed, constant=constant
    )


def spearman_within(
    x: Sequence[float | None], y: Sequence[float | None], sets: Sequence[str], seed: int = 0
) -> Estimate:
    """Estimate the mean over sets of the rank correlation within each; one constant a set would correlate across them.

    A set in which a column is constant counts as 0, since leaving it out would flatter the mean.
    """
    numbers = {name: number for number, name in enumerate(dict.fromkeys(sets))}
    first, second, member = complete_rows(x, y, [numbers[name] for name in sets])

    def mean_correlation(weights: np.ndarray) -> np.ndarray:
        total = np.zeros(len(weights))
        for number in np.unique(member):
            rows = member == number
            inside = weights[:, rows]
            a, b = resampled_ranks(first[rows])(inside), resampled_ranks(second[rows])(inside)
            ab, aa, bb = ((inside * u * v).sum(axis=1) for u, v in ((a, b), (a, a), (b, b)))
            total += np.nan_to_num(ab / np.sqrt(aa * bb))
        return total / len(numbers)

    return weighted_bootstrap(mean_correlation, len(first), seed=seed)
