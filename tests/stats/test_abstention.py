"""The promise of `abstention_threshold`, in worlds whose true error rates are known."""

import math

import numpy as np
import pytest
from scipy import stats

from reflectune.api import abstention_threshold
from reflectune.common import UserError

GRID = (np.arange(20_000) + 0.5) / 20_000
# Each world gives an answer's confidence and its chance of being right, from a uniform number.
WORLDS = {
    "calibrated": lambda u: (u, u),
    "tied": lambda u: (np.ceil(5 * u) / 5, 0.55 + 0.4 * u),
    "one value": lambda u: (0 * u + 0.7, 0 * u + 0.795),
    "useless, just past the risk": lambda u: (u, 0 * u + 0.795),
    "wrong where surest": lambda u: (u, np.where(u > 0.97, 0.3, np.where(u > 0.4, 0.97, 0.4))),
    "near the risk throughout": lambda u: (0.5 + u / 1000, 0.7 + 0.16 * u),
}


def trials(world, n, risk, count):
    """Yield each trial's true coverage and true error rate."""
    rng, (confidences, chances) = np.random.default_rng(0), WORLDS[world](GRID)
    for _ in range(count):
        confidence, chance = WORLDS[world](rng.random(n))
        threshold = abstention_threshold(confidence.tolist(), (rng.random(n) < chance).tolist(), risk)
        accepted = confidences >= (2 if threshold is None else threshold)
        yield accepted.mean(), 1 - chances[accepted].mean() if accepted.any() else 0


@pytest.mark.parametrize("world", WORLDS)
@pytest.mark.parametrize("n", [40, 500])
def test_the_risk_is_exceeded_in_at_most_delta_of_the_trials(world, n):
    broken = sum(error > 0.2 for _, error in trials(world, n, 0.2, 200))
    assert broken <= stats.binom(200, 0.05).ppf(0.95)


def test_with_5000_labels_it_answers_most_of_what_an_oracle_would():
    coverage = np.array([share for share, _ in trials("calibrated", 5000, 0.1, 30)])
    assert coverage.mean() >= 0.7 * 0.2  # an oracle accepts from 0.8 up, where the mean error is 0.1


def test_a_start_that_fails_does_not_end_the_search():
    assert np.mean([share > 0.55 for share, _ in trials("wrong where surest", 2000, 0.2, 20)]) > 0.9


def test_it_answers_at_least_as_much_as_mapie_on_the_same_labels():
    from mapie.risk_control import BinaryClassificationController

    rng, ours, theirs = np.random.default_rng(0), [], []
    for _ in range(8):
        confidence = rng.random(2000)
        correct = rng.random(2000) < confidence
        controller = BinaryClassificationController(lambda x: np.hstack([1 - x, x]), "precision", 0.8, 0.95)
        theirs.append(min(controller.calibrate(confidence[:, None], correct.astype(int)).valid_predict_params))
        ours.append(abstention_threshold(confidence.tolist(), correct.tolist(), 0.2))
    assert 0.6 < np.mean(ours) <= np.mean(theirs) < np.mean(ours) + 0.08


def test_it_takes_29_right_answers_to_vouch_for_a_tenth():
    assert 0.9**29 < 0.05 < 0.9**28
    confidence = [number / 40 for number in range(1, 30)]
    assert abstention_threshold(confidence, [True] * 29) == 1 / 40
    assert abstention_threshold([None, *confidence[1:]], [True] * 29) is None
    assert abstention_threshold([], []) is abstention_threshold(confidence, [False] * 29) is None


def test_tied_answers_are_accepted_together_whatever_their_order():
    confidence, correct = [0.9] * 200 + [0.5] * 200, [True] * 300 + [False] * 100
    assert abstention_threshold(confidence, correct) == abstention_threshold(confidence[::-1], correct[::-1]) == 0.9
    assert abstention_threshold(np.array(confidence), np.array(correct)) == 0.9


@pytest.mark.parametrize("options", [{"risk": 0}, {"risk": 10}, {"delta": 1}, {"delta": math.nan}, {"risk": "low"}])
def test_a_risk_or_delta_that_is_no_probability_is_refused(options):
    with pytest.raises(UserError, match="between 0 and 1"):
        abstention_threshold([0.5], [True], **options)
