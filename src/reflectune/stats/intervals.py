"""95% intervals from a seeded bootstrap over rows, and the measures of how far two explanations agree.

A resample is a row of weights, the number of times that each row was drawn, so a statistic sees many resamples at once.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import pairwise
from statistics import fmean, stdev

import numpy as np
from scipy.special import ndtr, stdtrit
from scipy.stats import binomtest

RESAMPLES = 1000
# Even the whole range of five values misses their median 6% of the time, so no resampling of them gives 95%.
MIN_ROWS = 6
_FEW_DIFFER = 50
_CHUNK = 500_000  # weights held at once
_Z = 1.959964
MANY_ROWS = 20_000  # past this, a few resamples give a standard error, where percentiles would take a thousand
_FEWEST_RESAMPLES = 40
ENTAILED = 0.5  # the least probability that counts as entailment


@dataclass(frozen=True)
class Estimate:
    """A figure from `n` rows and its 95% interval. Each is None where the rows cannot give it."""

    value: float | None
    low: float | None
    high: float | None
    n: int

    def __neg__(self) -> "Estimate":
        value, low, high = (None if end is None else -end for end in (self.value, self.high, self.low))
        return Estimate(value, low, high, self.n)


def weighted_bootstrap(
    statistic: Callable[[np.ndarray], np.ndarray], n: int, *, seed: int = 0, constant: bool = False
) -> Estimate:
    """Estimate a statistic that maps weights [resamples, n] to values [resamples], nan where undefined.

    Resamples that all agree, as under a perfect ranking, say nothing of the spread and give no interval, unless the
    caller knows the figure to be `constant`. Nor is there one where the undefined resamples could fill a tail: the
    figure then rests on about three rows or fewer, and the resamples that happen to hold them agree too well.
    """
    with np.errstate(divide="ignore", invalid="ignore"):
        value = float(statistic(np.ones((1, n)))[0]) if n else math.nan
        if not math.isfinite(value):
            return Estimate(None, None, None, n)
        if n < MIN_ROWS:
            return Estimate(value, None, None, n)
        if constant:
            return Estimate(value, value, value, n)
        step = max(1, _CHUNK // n)
        count = RESAMPLES if n <= MANY_ROWS else max(_FEWEST_RESAMPLES, RESAMPLES * MANY_ROWS // n)
        chunks = (_weights(n, seed, start, min(step, count - start)) for start in range(0, count, step))
        draws = np.concatenate([statistic(chunk.astype(float)) for chunk in chunks])
    draws = draws[np.isfinite(draws)]
    if len(draws) < 0.975 * count or np.ptp(draws) <= 1e-12 * abs(value):
        return Estimate(value, None, None, n)
    if n > MANY_ROWS:
        half = float(stdtrit(len(draws) - 1, 0.975) * draws.std(ddof=1))
        return Estimate(value, value - half, value + half, n)
    # Plain percentiles cover about 90% at 10 rows. Hesterberg's expansion widens them as Student's t widens the normal.
    tail = ndtr(math.sqrt(n / (n - 1)) * stdtrit(n - 1, 0.025))
    low, high = np.quantile(draws, [tail, 1 - tail])
    return Estimate(value, min(float(low), value), max(float(high), value), n)


@lru_cache(maxsize=64)  # 32 MB up to 500,000 rows; a sweep asks for the same few sizes thousands of times
def _weights(n: int, seed: int, start: int, count: int) -> np.ndarray:
    drawn = np.random.default_rng([seed, start]).integers(n, size=(count, n)) + n * np.arange(count)[:, None]
    return np.bincount(drawn.ravel(), minlength=count * n).reshape(count, n).astype(np.uint8)


def mean(values: Sequence[float | None], seed: int = 0) -> Estimate:
    """Estimate the mean of the values that are not None."""
    (column,) = complete_rows(values)
    n = len(column)
    return weighted_bootstrap(lambda weights: weights @ column / n, n, seed=seed, constant=not column.any())


def proportion(flags: Sequence[bool | None], seed: int = 0) -> Estimate:
    """Estimate the share of true flags. Near 0 and 1 a bootstrap collapses, so it is widened to Wilson's interval."""
    estimate = mean(flags, seed)
    share, n = estimate.value, estimate.n
    if share is None or n < 2:
        return estimate
    wilson = binomtest(round(share * n), n).proportion_ci(method="wilson")
    ends = [float(end) for end in (*wilson, share, estimate.low, estimate.high) if end is not None]
    return replace(estimate, low=max(0.0, min(ends)), high=min(1.0, max(ends)))


def mean_difference(differences: Sequence[float | None], seed: int = 0) -> Estimate:
    """Estimate the mean of paired differences, most of which may be ties.

    Four wins among ties already put a bootstrap's interval above 0, though a coin does as well one time in eight. So
    where few rows differ, the interval reaches 0 unless random signs seldom give so large a sum.
    """
    estimate, (column,) = mean(differences, seed), complete_rows(differences)
    differing = column[column != 0]
    if estimate.low is None or estimate.high is None or len(differing) > _FEW_DIFFER:
        return estimate
    signs = np.random.default_rng(seed).choice([-1, 1], size=(4 * RESAMPLES, len(differing)))
    if np.mean(np.abs(signs @ differing) >= abs(differing.sum()) * (1 - 1e-9)) <= 0.05:
        return estimate
    return replace(estimate, low=min(estimate.low, 0.0), high=max(estimate.high, 0.0))


def paired_difference(a: Sequence[float | None], b: Sequence[float | None], seed: int = 0) -> Estimate:
    """Estimate the mean of `a - b` over the rows that have both."""
    first, second = complete_rows(a, b)
    return mean_difference((first - second).tolist(), seed)


def proportion_difference(a: Sequence[bool | None], b: Sequence[bool | None], seed: int = 0) -> Estimate:
    """Estimate the paired difference of two shares of true flags.

    A bootstrap cannot imagine a loss that it has not seen, so with no row lost it would rule out any. It is widened to
    Bonett and Price's interval, which adds one won and one lost row.
    """
    estimate, (first, second) = paired_difference(a, b, seed), complete_rows(a, b)
    if estimate.low is None or estimate.high is None:
        return estimate
    size = estimate.n + 2
    won, lost = ((int(rows.sum()) + 1) / size for rows in (first > second, first < second))
    half = _Z * math.sqrt((won + lost - (won - lost) ** 2) / size)
    low, high = min(estimate.low, won - lost - half), max(estimate.high, won - lost + half)
    return replace(estimate, low=max(-1.0, low), high=min(1.0, high))


def over_seeds(estimates: Sequence[Estimate]) -> Estimate:
    """Return the seeds' mean. Its interval holds the doubt about the questions and, by Student's t, about the seeds."""

    def margin(values: list[float], ends: Sequence[float]) -> float:
        count = len(values)
        by_seed = float(stdtrit(count - 1, 0.975)) * stdev(values) / math.sqrt(count) if count > 1 else 0
        return math.hypot(fmean(values) - fmean(ends), by_seed)

    return _mean_of(estimates, min(one.n for one in estimates), margin)


def mean_of_sets(estimates: Sequence[Estimate]) -> Estimate:
    """Return the mean of independent estimates, whose margins add in squares."""
    n = sum(one.n for one in estimates)
    return _mean_of(estimates, n, lambda values, ends: math.dist(values, ends) / len(values))


def _mean_of(estimates: Sequence[Estimate], n: int, margin: Callable[..., float]) -> Estimate:
    """The mean is undefined where one value is, and so is its interval. `margin` gets the ends of one side."""
    values = [one.value for one in estimates if one.value is not None]
    if len(values) < len(estimates):
        return Estimate(None, None, None, n)
    centre, ends = fmean(values), [(one.low, one.high) for one in estimates]
    if any(None in own for own in ends):
        return Estimate(centre, None, None, n)
    below, above = (margin(values, side) for side in zip(*ends, strict=True))
    return Estimate(centre, centre - below, centre + above, n)


def complete_rows(*columns: Sequence[float | None]) -> list[np.ndarray]:
    """Return the columns as arrays, without the rows that hold a None. A NaN is a fault, never a missing value."""
    if len({len(column) for column in columns}) > 1:
        raise ValueError("the columns must be of one length")
    known = np.array([[value is not None for value in column] for column in columns], bool).all(axis=0)
    table = np.array(columns, dtype=float).compress(known, axis=1)
    if not np.isfinite(table).all():
        raise ValueError("a value is NaN or infinite; a missing one must be None")
    return list(table)


def resampled_ranks(column: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """Return a map from weights [resamples, n] to each row's rank less the mean rank. Ties share their mean rank."""
    order = np.argsort(column)
    _, starts = np.unique(column[order], return_index=True)
    level = np.searchsorted(column[order][starts], column)

    def ranks(weights: np.ndarray) -> np.ndarray:
        tied = weights.take(order, axis=1)
        if len(starts) < len(column):
            tied = np.add.reduceat(tied, starts, axis=1)
        return (tied.cumsum(axis=1) - (tied + weights.sum(axis=1, keepdims=True)) / 2).take(level, axis=1)

    return ranks


def gap_closed(gains: Sequence[float | None], teacher_gains: Sequence[float | None], seed: int = 0) -> Estimate:
    """Estimate the mean gain over greedy as a share of the teacher's: 0 is greedy, 1 is sampling.

    Undefined unless the teacher beats greedy beyond its interval; a ratio to noise can be any number.
    """
    own, teacher = complete_rows(gains, teacher_gains)
    low = mean_difference(teacher.tolist(), seed).low
    if low is None or low <= 0:
        return Estimate(None, None, None, len(own))
    constant = not own.any() or bool((own == teacher).all())
    return weighted_bootstrap(lambda w: (w @ own) / (w @ teacher), len(own), seed=seed, constant=constant)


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
