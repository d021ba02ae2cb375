"""Logistic maps from confidences to the chance of being right. With one confidence, this is Platt's map."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from scipy.special import expit

from reflectune.stats.intervals import complete_rows

MIN_ROWS = 10
FOLDS = 5
# Standard errors. Cross-validated gains of a useless map lie below 0, so this lets about one in 500 through.
_CLEAR_GAIN = 1.28


@dataclass(frozen=True)
class LogisticMap:
    """`sigmoid(weights . features + bias)`. `dataclasses.asdict` stores it, and `LogisticMap(**stored)` restores it."""

    weights: tuple[float, ...]
    bias: float

    def __post_init__(self) -> None:
        object.__setattr__(self, "weights", tuple(self.weights))  # JSON gives back a list

    def __call__(self, features: Sequence[float | None]) -> float | None:
        """Return the calibrated confidence, or None where a feature is missing."""
        terms = [weight * value for weight, value in zip(self.weights, features, strict=True) if value is not None]
        return float(expit(sum(terms) + self.bias)) if len(terms) == len(features) else None


def fit_logistic(features: Sequence[Sequence[float | None]], correct: Sequence[bool]) -> LogisticMap | None:
    """Fit on the rows that have every feature. None where they are too few, or all right, or all wrong."""
    if len(features) < MIN_ROWS:
        return None
    *columns, outcomes = complete_rows(*zip(*features, strict=True), correct)
    return fit_table(np.column_stack(columns), outcomes)


def fit_table(table: np.ndarray, outcomes: np.ndarray, variance: float = 1.0) -> LogisticMap | None:
    """Fit on [rows, features], under a normal prior of this variance on each standardized feature's weight."""
    if len(outcomes) < MIN_ROWS or outcomes.min() == outcomes.max():
        return None
    from sklearn.linear_model import LogisticRegression

    centre, spread = table.mean(axis=0), table.std(axis=0)
    spread[spread < 1e-9] = np.inf  # a constant, give or take rounding, gets no weight
    # The penalty keeps separable rows from giving certainty. It acts on standardized features, or it would flatten
    # EAGLE, whose values can all lie within a few hundredths.
    fit = LogisticRegression(C=variance, tol=1e-8, max_iter=1000).fit((table - centre) / spread, outcomes)
    weights = fit.coef_[0] / spread
    return LogisticMap(tuple(weights.tolist()), float(fit.intercept_[0] - weights @ centre))


def stratified_folds(correct: Sequence[bool]) -> np.ndarray:
    """Return each row's fold: the right and the wrong rows are each dealt out in turn."""
    folds = np.empty(len(correct), int)
    folds[np.argsort(np.array(correct, bool), kind="stable")] = np.arange(len(correct)) % FOLDS
    return folds


def cross_validated_errors(columns: Sequence[Sequence[float | None]], correct: Sequence[bool]) -> np.ndarray:
    """Return each row's squared error under a map of the other folds; where it has none, under their accuracy."""
    return _errors(tuple(map(tuple, columns)), tuple(correct))


@lru_cache(maxsize=256)  # checkpoints that share their answers ask for the same
def _errors(columns: tuple[tuple[float | None, ...], ...], correct: tuple[bool, ...]) -> np.ndarray:
    outcomes, folds = np.array(correct, float), stratified_folds(correct)
    table = np.array(columns, float).reshape(len(columns), len(correct)).T  # None becomes NaN
    whole, predicted = ~np.isnan(table).any(axis=1), np.zeros(len(correct))
    for fold in range(FOLDS):
        own = folds == fold
        predicted[own] = outcomes[~own].sum() / max(1, (~own).sum())
        if columns and (fitted := fit_table(table[whole & ~own], outcomes[whole & ~own])):
            predicted[whole & own] = expit(table[whole & own] @ fitted.weights + fitted.bias)
    return (predicted - outcomes) ** 2


def beats(errors: np.ndarray, others: np.ndarray) -> bool:
    """Tell whether cross-validated errors are clearly lower than others on the same rows."""
    gains = others - errors
    return len(gains) > 1 and bool(gains.mean() > max(1e-9, _CLEAR_GAIN * gains.std(ddof=1) / np.sqrt(len(gains))))
