"""Confidence from the probability that a model gives to its answer's own tokens."""

import math
from collections.abc import Sequence
from statistics import fmean


def likelihood(logprobs: Sequence[float] | None) -> float | None:
    """Return the geometric mean of an answer's token probabilities."""
    return math.exp(fmean(logprobs)) if logprobs else None
