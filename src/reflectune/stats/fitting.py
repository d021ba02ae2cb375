"""Logistic maps from confidences to the chance of being right. With one confidence, this is Platt's map."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from reflectune.stats.intervals import complete_rows

MIN_ROWS = 10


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
    if len(outcomes) < MIN_ROWS or outcomes.min() == outcomes.max():
        return None
    from sklearn.linear_model import LogisticRegression

    table = np.column_stack(columns)
    centre, spread = table.mean(axis=0), table.std(axis=0)
    spread[spread < 1e-9] = np.inf  # a constant, give or take rounding, gets no weight
    # The penalty keeps separable rows from giving certainty. It acts on standardized features, or it would flatten
    # EAGLE, whose values can all lie within a few hundredths.
    fit = LogisticRegression(C=1.0, tol=1e-8, max_iter=1000).fit((table - centre) / spread, outcomes)
    weights = fit.coef_[0] / spread
    return LogisticMap(tuple(weights.tolist()), float(fit.intercept_[0] - weights @ centre))
