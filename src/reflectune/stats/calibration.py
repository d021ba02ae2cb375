"""How well confidences predict correctness: ECE and Brier (lower is better), AUROC and PRR (higher is better)."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from reflectune.errors import UserError
from reflectune.stats.intervals import (
    MANY_ROWS,
    Estimate,
    complete_rows,
    is_constant,
    resampled_ranks,
    weighted_bootstrap,
)

log = logging.getLogger(__name__)

BINS = 10
_FLOOR_DRAWS = 1000

Confidences = Sequence[float | None]
_Statistic = Callable[[np.ndarray], np.ndarray]  # weights [resamples, n] to values [resamples]


@dataclass(frozen=True)
class Calibration:
    """One method's figures, over the `n` questions for which it gave a confidence."""

    ece: Estimate
    auroc: Estimate
    brier: Estimate
    prr: Estimate  # the prediction rejection ratio: 0 is rejecting at random, 1 is rejecting the wrong answers first
    ece_floor: float | None  # the mean ECE that these confidences would get if they were perfectly calibrated
    n: int
    coverage: float  # n, as a share of the graded questions


@dataclass(frozen=True)
class CalibrationDifference:
    """One method's figures less another's, over the `n` questions for which both gave a confidence."""

    auroc: Estimate
    brier: Estimate
    n: int


@dataclass(frozen=True)
class Bin:
    """A bar of a reliability diagram."""

    confidence: float
    accuracy: float
    count: int


@dataclass(frozen=True)
class RiskPoint:
    """The error rate (`risk`) among the share of questions (`coverage`) with a confidence of `threshold` or more."""

    coverage: float
    risk: float
    threshold: float


def calibration(confidence: Confidences, correct: Sequence[bool], seed: int = 0) -> Calibration:
    """Measure confidences against outcomes. A None confidence is missing, and lowers the coverage."""
    c, y = checked(correct, confidence)
    n, graded = len(c), sum(flag is not None for flag in correct)
    if n > MANY_ROWS:  # in order, the ranks of a resample are read from memory in one sweep
        order = np.lexsort((y, -c))
        c, y = c[order], y[order]

    def estimate(name: str, metric: Callable[[np.ndarray, np.ndarray], _Statistic], *, ranks: bool = False) -> Estimate:
        if n > MANY_ROWS:
            log.info("Resampling %d rows for the interval of %s.", n, name)
        found = weighted_bootstrap(metric(c, y), n, seed=seed, constant=ranks and is_constant(c))
        if found.low is None or found.high is None:
            return found
        return replace(found, low=found.low if metric is _prr else max(found.low, 0.0), high=min(found.high, 1.0))

    return Calibration(
        ece=estimate("ECE", _ece),
        auroc=estimate("AUROC", _auroc, ranks=True),
        brier=estimate("the Brier score", _brier),
        prr=estimate("the rejection ratio", _prr, ranks=True),
        ece_floor=_ece_floor(c, seed) if n else None,
        n=n,
        coverage=n / graded if graded else 0.0,
    )


def paired_calibration(
    a: Confidences, b: Confidences, correct: Sequence[bool], seed: int = 0, *, b_correct: Sequence[bool] | None = None
) -> CalibrationDifference:
    """Measure `a` less `b`, both on the same resamples. `b_correct` holds the outcomes of another model's answers."""
    first, second, z, y = checked(correct, a, b, correct if b_correct is None else b_correct)

    def difference(metric: Callable[[np.ndarray, np.ndarray], _Statistic]) -> Estimate:
        of_a, of_b = metric(first, y), metric(second, z)
        # A rising map, such as Platt's, keeps the ranks and so the AUROC of every resample.
        u, v = (np.unique(c, return_inverse=True)[1] if metric is _auroc else c for c in (first, second))
        same = np.array_equal(u, v) and np.array_equal(y, z)
        return weighted_bootstrap(lambda w: of_a(w) - of_b(w), len(y), seed=seed, constant=same)

    return CalibrationDifference(difference(_auroc), difference(_brier), len(y))


def auroc(confidence: Confidences, correct: Sequence[bool], seed: int = 0) -> Estimate:
    """Estimate the chance that a right answer has more confidence than a wrong one, ties counting half."""
    c, y = checked(correct, confidence)
    return weighted_bootstrap(_auroc(c, y), len(c), seed=seed, constant=is_constant(c))


def reliability(confidence: Confidences, correct: Sequence[bool]) -> list[Bin]:
    """Return the bins of ECE that hold a question, from low confidence to high."""
    c, y = checked(correct, confidence)
    return [Bin(float(c[rows].mean()), float(y[rows].mean()), int(rows.sum())) for rows in _bins(c).T if rows.any()]


def risk_coverage(confidence: Confidences, correct: Sequence[bool]) -> list[RiskPoint]:
    """Return a point for each distinct confidence, from the highest. Tied questions enter together."""
    c, y = checked(correct, confidence)
    levels, level = np.unique(-c, return_inverse=True)
    answered, wrong = np.bincount(level).cumsum(), np.bincount(level, 1 - y).cumsum()
    points = zip(answered, wrong, levels, strict=True)
    return [RiskPoint(float(count / len(c)), float(errors / count), float(-low)) for count, errors, low in points]


def checked(correct: Sequence[bool], *confidences: Confidences) -> list[np.ndarray]:
    """Return each column of confidences and then the outcomes, over the rows that have them all."""
    for column in confidences:
        if len(column) != len(correct):
            raise UserError(f"Got {len(column)} confidences for {len(correct)} outcomes; give one for each.")
        for row, value in enumerate(column, 1):
            if value is not None and not 0 <= value <= 1:
                raise UserError(f"Confidence {row} is {value}; give a number from 0 to 1, or None for a missing one.")
    for row, flag in enumerate(correct, 1):
        if flag not in (0, 1, None):
            raise UserError(f"Outcome {row} is {flag!r}; give true or false.")
    return complete_rows(*confidences, correct)


def _bins(c: np.ndarray) -> np.ndarray:
    """Return which bin holds each question: [n, BINS]."""
    return np.minimum(np.floor(BINS * c), BINS - 1)[:, None] == np.arange(BINS)


def _ece(c: np.ndarray, y: np.ndarray) -> _Statistic:
    gaps = _bins(c) * (y - c)[:, None]
    return lambda weights: np.abs(weights @ gaps).sum(axis=1) / len(c)


def _brier(c: np.ndarray, y: np.ndarray) -> _Statistic:
    return lambda weights: weights @ (c - y) ** 2 / len(c)


def _auroc(c: np.ndarray, y: np.ndarray) -> _Statistic:
    ranks = resampled_ranks(c)

    def area(weights: np.ndarray) -> np.ndarray:
        right = weights @ y
        # Mann and Whitney's rank sum. With one class it is exactly 0 / 0.
        return 0.5 + (weights * ranks(weights)) @ y / (right * (len(c) - right))

    return area


def _prr(c: np.ndarray, y: np.ndarray) -> _Statistic:
    """The area under accuracy as the least confident are rejected one by one, between chance's and an oracle's.

    Tied rows count as the mean over their orders, for which the harmonic numbers give the sum in closed form.
    """
    order = np.argsort(-c)
    starts, outcomes = np.unique(-c[order], return_index=True)[1], y[order]
    harmonic = np.concatenate([[0], np.cumsum(1 / np.arange(1, len(c) + 1))])

    def ratio(weights: np.ndarray) -> np.ndarray:
        tied = weights.take(order, axis=1)
        right = tied * outcomes
        if len(starts) < len(c):
            tied, right = (np.add.reduceat(rows, starts, axis=1) for rows in (tied, right))
        kept, kept_right = tied.cumsum(axis=1), right.cumsum(axis=1)
        steps = np.diff(harmonic[kept.astype(int)], axis=1, prepend=0)
        gain = ((kept_right - kept * right / tied.clip(min=1)) * steps).sum(axis=1)
        total = kept_right[:, -1]
        return np.round(gain / (total * (harmonic[-1] - harmonic[total.astype(int)])), 12)  # or a perfect one passes 1

    return ratio


def _ece_floor(c: np.ndarray, seed: int) -> float:
    rng, bins = np.random.default_rng(seed), _bins(c).astype(float)
    draws = max(10, min(_FLOOR_DRAWS, 1_000_000 // len(c)))  # many questions need few draws
    return float(np.abs(((rng.random((draws, len(c))) < c) - c) @ bins).sum(axis=1).mean() / len(c))
