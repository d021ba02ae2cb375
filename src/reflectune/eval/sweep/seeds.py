"""Combine the estimates of trainings that differ only in their seed."""

import math
from collections.abc import Sequence
from statistics import fmean, stdev

from scipy.special import stdtrit

from reflectune.stats.intervals import Estimate


def over_seeds(estimates: Sequence[Estimate]) -> Estimate:
    """Return the seeds' mean. Its interval holds the doubt about the questions and, by Student's t, about the seeds."""
    values, n = [one.value for one in estimates if one.value is not None], min(one.n for one in estimates)
    if len(values) < len(estimates):
        return Estimate(None, None, None, n)
    lows, highs = (
        [one.low for one in estimates if one.low is not None],
        [one.high for one in estimates if one.high is not None],
    )
    mean = fmean(values)
    if len(lows) < len(estimates):
        return Estimate(mean, None, None, n)
    by_seed = float(stdtrit(len(values) - 1, 0.975)) * stdev(values) / math.sqrt(len(values)) if len(values) > 1 else 0
    return Estimate(
        mean, mean - math.hypot(mean - fmean(lows), by_seed), mean + math.hypot(fmean(highs) - mean, by_seed), n
    )


def spread(estimates: Sequence[Estimate]) -> Estimate:
    """Return the standard deviation over seeds. Its `n` counts them."""
    values = [one.value for one in estimates if one.value is not None]
    return Estimate(stdev(values) if len(values) > 1 else None, None, None, len(values))
