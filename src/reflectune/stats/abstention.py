"""A confidence threshold with a guaranteed error rate, by Learn then Test (Angelopoulos et al., arXiv 2110.01052).

Each candidate threshold gets an exact binomial test of "more than `risk` of what it accepts is wrong". They are tested
from the strictest down by the fallback procedure (Wiens 2003): `delta` is shared among a few starting points, a test
that passes hands its share on, and one that fails loses it. Candidates come from the confidences' ranks, never from
the labels.
"""

import math
from collections.abc import Sequence
from numbers import Real

import numpy as np
from scipy.special import bdtr

from reflectune.errors import UserError
from reflectune.stats.calibration import Confidences, checked

_MOST_STARTS = 5
_STEP = 1.04  # each candidate accepts this many times the rows of the one before


def fewest_labels(risk: float, delta: float) -> int:
    """Return how many accepted answers, all of them right, it takes to vouch for a risk."""
    for name, value in (("risk", risk), ("delta", delta)):
        if not isinstance(value, Real) or not 0 < value < 1:
            raise UserError(f"{name} is {value!r}; give a number between 0 and 1, such as 0.1.")
    return math.ceil(math.log(delta) / math.log1p(-risk))


def lowest_safe_threshold(confidence: Confidences, correct: Sequence[bool], risk: float, delta: float) -> float | None:
    """Return the lowest confidence that passes its test, or None. A row without a confidence is never accepted."""
    fewest = fewest_labels(risk, delta)
    c, y = checked(correct, confidence)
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
