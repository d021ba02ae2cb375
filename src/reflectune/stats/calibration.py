"""Confidences against outcomes: their metrics, the maps that calibrate them, and a threshold to abstain under."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import compress, zip_longest
from numbers import Real
from typing import Any

import numpy as np
from scipy.special import bdtr, expit, log_expit, logit
from sklearn.linear_model import LogisticRegression

from reflectune.common import UserError
from reflectune.stats.intervals import MANY_ROWS, Estimate, complete_rows, resampled_ranks, weighted_bootstrap

log = logging.getLogger(__name__)

BINS = 10
_FLOOR_DRAWS = 1000
MIN_ROWS = 10  # to fit a map
FOLDS = 5
# Standard errors. Cross-validated gains of a useless map lie below 0, so this lets about one in 500 through.
_CLEAR_GAIN = 1.28
_LOG_ODDS_GAIN = 1  # of log-likelihood, without which a confidence is mapped as it is
_MOST_STARTS = 5
_STEP = 1.04  # each candidate accepts this many times the rows of the one before

Confidences = Sequence[float | None]
Limits = tuple[float, float] | None  # of a confidence's log-odds; None where it is mapped as it is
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
    ece: Estimate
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
    c, y = _checked(correct, confidence)
    n, graded = len(c), sum(flag is not None for flag in correct)
    if n > MANY_ROWS:  # in order, the ranks of a resample are read from memory in one sweep
        order = np.lexsort((y, -c))
        c, y = c[order], y[order]

    def estimate(name: str, metric: Callable[[np.ndarray, np.ndarray], _Statistic], *, ranks: bool = False) -> Estimate:
        if n > MANY_ROWS:
            log.info("Resampling %d rows for the interval of %s.", n, name)
        found = weighted_bootstrap(metric(c, y), n, seed=seed, constant=ranks and len(set(c)) == 1)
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
    first, second, z, y = _checked(correct, a, b, correct if b_correct is None else b_correct)

    def difference(metric: Callable[[np.ndarray, np.ndarray], _Statistic]) -> Estimate:
        of_a, of_b = metric(first, y), metric(second, z)
        # A rising map, such as Platt's, keeps the ranks and so the AUROC of every resample.
        u, v = (np.unique(c, return_inverse=True)[1] if metric is _auroc else c for c in (first, second))
        same = np.array_equal(u, v) and np.array_equal(y, z)
        return weighted_bootstrap(lambda w: of_a(w) - of_b(w), len(y), seed=seed, constant=same)

    return CalibrationDifference(difference(_auroc), difference(_brier), difference(_ece), len(y))


def auroc(confidence: Confidences, correct: Sequence[bool], seed: int = 0) -> Estimate:
    """Estimate the chance that a right answer has more confidence than a wrong one, ties counting half."""
    c, y = _checked(correct, confidence)
    return weighted_bootstrap(_auroc(c, y), len(c), seed=seed, constant=len(set(c)) == 1)


def reliability(confidence: Confidences, correct: Sequence[bool]) -> list[Bin]:
    """Return the bins of ECE that hold a question, from low confidence to high."""
    c, y = _checked(correct, confidence)
    return [Bin(float(c[rows].mean()), float(y[rows].mean()), int(rows.sum())) for rows in _bins(c).T if rows.any()]


def risk_coverage(confidence: Confidences, correct: Sequence[bool]) -> list[RiskPoint]:
    """Return a point for each distinct confidence, from the highest. Tied questions enter together."""
    c, y = _checked(correct, confidence)
    levels, level = np.unique(-c, return_inverse=True)
    answered, wrong = np.bincount(level).cumsum(), np.bincount(level, 1 - y).cumsum()
    points = zip(answered, wrong, levels, strict=True)
    return [RiskPoint(float(count / len(c)), float(errors / count), float(-low)) for count, errors, low in points]


def _checked(correct: Sequence[bool], *confidences: Confidences) -> list[np.ndarray]:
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


@dataclass(frozen=True)
class LogisticMap:
    """`sigmoid(weights . features + bias)`."""

    weights: tuple[float, ...]
    bias: float
    log_odds: tuple[Limits, ...] = ()  # for each feature; empty where all are mapped as they are

    def __call__(self, features: Sequence[float | None]) -> float | None:
        """Return the calibrated confidence, or None where a feature is missing."""
        return None if None in features else float(self.of_columns(features))

    def of_columns(self, columns: Any) -> Any:
        """Map [features] or [features, rows]."""
        scaled = [_scaled(column, limits) for column, limits in zip_longest(columns, self.log_odds)]
        return expit(sum(weight * column for weight, column in zip(self.weights, scaled, strict=True)) + self.bias)


def fit_logistic(features: Sequence[Sequence[float | None]], correct: Sequence[bool]) -> LogisticMap | None:
    """Fit on the rows that have every confidence. None where they are too few, or all right, or all wrong."""
    if len(features) < MIN_ROWS:
        return None
    *columns, outcomes = complete_rows(*zip(*features, strict=True), correct)
    log_odds = tuple(_scale_of(column.tobytes(), outcomes.tobytes()) for column in columns)
    fitted = fit_table(np.column_stack([*map(_scaled, columns, log_odds)]), outcomes)
    return replace(fitted, log_odds=log_odds) if fitted and any(log_odds) else fitted


@lru_cache(maxsize=256)  # every combination of confidences asks again, fold by fold
def _scale_of(confidences: bytes, outcomes: bytes) -> Limits:
    """Choose log-odds where they fit clearly better. As they are, 1e-12 and 1e-6 cannot be told apart."""
    c, y = np.frombuffer(confidences), np.frombuffer(outcomes)
    if not len(finite := logit(c[(c > 0) & (c < 1)])):
        return None
    # The limits keep 0, 1 and a few outliers from flattening the map of the rest.
    low, high = np.quantile(finite, [0.05, 0.95])
    limits = float(2 * low - high - 1), float(2 * high - low + 1)

    def log_likelihood(x: np.ndarray) -> float:
        fitted = fit_table(x[:, None], y)
        return log_expit((2 * y - 1) * (fitted.weights[0] * x + fitted.bias)).sum() if fitted else 0

    return limits if log_likelihood(_scaled(c, limits)) > log_likelihood(c) + _LOG_ODDS_GAIN else None


def _scaled(confidence: Any, limits: Limits) -> Any:
    if limits is None:
        return confidence
    odds = logit(confidence).clip(-750, 37)  # just past those of any float between 0 and 1
    return odds.clip(*limits) + 1e-6 * odds  # still rising outside the limits, so that a map keeps the ranks


def fit_table(table: np.ndarray, outcomes: np.ndarray, variance: float = 1.0) -> LogisticMap | None:
    """Fit on [rows, features], under a normal prior of this variance on each standardized feature's weight."""
    if len(outcomes) < MIN_ROWS or outcomes.min() == outcomes.max():
        return None
    centre, spread = table.mean(axis=0), table.std(axis=0)
    spread[spread < 1e-9] = np.inf  # a constant, give or take rounding, gets no weight
    # The penalty keeps separable rows from giving certainty. It acts on standardized features, or it would flatten
    # EAGLE, whose values can all lie within a few hundredths.
    fit = LogisticRegression(C=variance, tol=1e-8, max_iter=1000).fit((table - centre) / spread, outcomes)
    weights = fit.coef_[0] / spread
    return LogisticMap(tuple(weights.tolist()), float(fit.intercept_[0] - weights @ centre))


def stratified_folds(correct: Sequence[bool]) -> np.ndarray:
    """Deal out the right and the wrong rows in turn. Unlike `StratifiedKFold`, this takes any number of either."""
    folds = np.empty(len(correct), int)
    folds[np.argsort(np.array(correct, bool), kind="stable")] = np.arange(len(correct)) % FOLDS
    return folds


@lru_cache(maxsize=256)  # the pick asks again, and so do checkpoints that share their answers
def cross_validated_errors(columns: tuple[tuple[float | None, ...], ...], correct: tuple[bool, ...]) -> np.ndarray:
    """Return each row's squared error under a map of the other folds; where it has none, under their accuracy."""
    outcomes, folds = np.array(correct, float), stratified_folds(correct)
    rows, predicted = list(zip(*columns, strict=True)), np.zeros(len(correct))
    for fold in range(FOLDS):
        own = folds == fold
        predicted[own] = outcomes[~own].sum() / max(1, (~own).sum())
        if fitted := fit_logistic([*compress(rows, ~own)], [*compress(correct, ~own)]):
            mapped = fitted.of_columns(np.array(columns, float)[:, own])  # NaN where a confidence is None
            predicted[own] = np.where(np.isnan(mapped), predicted[own], mapped)
    return (predicted - outcomes) ** 2


def beats(errors: np.ndarray, others: np.ndarray) -> bool:
    """Tell whether cross-validated errors are clearly lower than others on the same rows."""
    gains = others - errors
    return len(gains) > 1 and bool(gains.mean() > max(1e-9, _CLEAR_GAIN * gains.std(ddof=1) / np.sqrt(len(gains))))


def fewest_labels(risk: float, delta: float) -> int:
    """Return how many accepted answers, all of them right, it takes to vouch for a risk."""
    for name, value in (("risk", risk), ("delta", delta)):
        if not isinstance(value, Real) or not 0 < value < 1:
            raise UserError(f"{name} is {value!r}; give a number between 0 and 1, such as 0.1.")
    return math.ceil(math.log(delta) / math.log1p(-risk))


def lowest_safe_threshold(confidence: Confidences, correct: Sequence[bool], risk: float, delta: float) -> float | None:
    """Return the lowest confidence that passes its test, or None. A row without a confidence is never accepted.

    Each candidate gets an exact binomial test of "more than `risk` of what it accepts is wrong". They are tested from
    the strictest down by the fallback procedure (Wiens 2003): `delta` is shared among a few starting points, a test
    that passes hands its share on, and one that fails loses it. Candidates come from ranks, never from the labels.
    """
    fewest = fewest_labels(risk, delta)
    c, y = _checked(correct, confidence)
    n = len(c)
    if n < fewest:
        return None
    order = np.argsort(-c)
    falling, wrong = c[order], np.cumsum(1 - y[order]).astype(int)
    count = min(_MOST_STARTS, 1 + int(math.log2(n / fewest)))
    first = min(n, fewest_labels(risk, delta / count)) if count > 1 else n
    starts = np.geomspace(first, n, count).round().astype(int).tolist()
    steps = np.geomspace(first, n, 2 + int(math.log(n / first, _STEP))).round().astype(int).tolist()

    threshold, level, tested = None, 0.0, 0
    for rank in sorted({*starts, *steps}):
        level += starts.count(rank) * delta / count
        # Tied rows are accepted together or not at all: these are the rows above the first that the rank leaves out.
        size = n if rank == n else int(np.searchsorted(-falling, -falling[rank]))
        if size == tested or size < first:
            continue  # no new test, or one that no labels could pass: the share is kept for the next
        tested = size
        if bdtr(wrong[size - 1], size, risk) <= level:
            threshold = float(falling[size - 1])
        else:
            level = 0.0
    return threshold
