import math
from dataclasses import astuple
from itertools import permutations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import TypeAdapter
from scipy import stats
from sklearn.metrics import brier_score_loss, roc_auc_score

from reflectune.common import UserError
from reflectune.stats import intervals
from reflectune.stats.calibration import (
    LogisticMap,
    auroc,
    calibration,
    fit_logistic,
    paired_calibration,
    reliability,
    risk_coverage,
)
from reflectune.stats.intervals import Estimate
from tests.stats.plain import bootstrap


def calibrated(n, seed=0):
    rng = np.random.default_rng(seed)
    confidence = rng.random(n)
    return confidence.tolist(), (rng.random(n) < confidence).tolist()


def plain_ece(confidence, correct):
    gaps = [0.0] * 10
    for c, y in zip(confidence, correct, strict=True):
        gaps[min(math.floor(10 * c), 9)] += y - c
    return sum(map(abs, gaps)) / len(correct)


def test_the_figures_agree_with_hand_arithmetic():
    confidence, correct = [0.0, 0.25, 0.25, 0.9, 1.0, None], [False, True, False, True, False, True]
    result = calibration(confidence, correct)
    assert result.ece.value == pytest.approx((0 + 2 * 0.25 + 2 * 0.45) / 5)
    assert result.auroc.value == pytest.approx((1.5 + 2) / 6)
    assert result.brier.value == pytest.approx((0.5625 + 0.0625 + 0.01 + 1) / 5)
    assert (result.n, result.coverage) == (5, 5 / 6)
    assert [astuple(bar) for bar in reliability(confidence, correct)] == [(0, 0, 1), (0.25, 0.5, 2), (0.95, 0.5, 2)]


@given(st.lists(st.tuples(st.floats(0, 1) | st.sampled_from([0, 0.3, 0.7, 1]), st.booleans()), min_size=1, max_size=30))
def test_the_figures_agree_with_scikit_learn(rows):
    confidence, correct = zip(*rows, strict=True)
    result = calibration(confidence, correct)
    assert result.ece.value == pytest.approx(plain_ece(confidence, correct))
    assert result.brier.value == pytest.approx(brier_score_loss(correct, confidence, pos_label=True))
    expected = pytest.approx(roc_auc_score(correct, confidence)) if len(set(correct)) == 2 else None
    assert result.auroc.value == expected
    assert auroc(confidence, correct).value == expected


def test_the_intervals_equal_those_of_one_plain_computation_a_resample():
    confidence, correct = calibrated(40)
    confidence = np.round(confidence, 1).tolist()
    result = calibration(confidence, correct)

    def plain_auroc(c, y):
        return (np.sign(c[y][:, None] - c[~y]).mean() + 1) / 2

    assert astuple(result.ece) == pytest.approx(astuple(bootstrap(plain_ece, confidence, correct)))
    assert astuple(result.auroc) == pytest.approx(astuple(bootstrap(plain_auroc, confidence, correct)))


def plain_prr(confidence, correct):
    """As lm-polygraph: the mean accuracy of the k most confident, between that of chance and of an oracle."""

    def area(order_by):
        kept = np.asarray(correct)[np.argsort(-np.asarray(order_by, float), kind="stable")]
        return np.mean(np.cumsum(kept) / np.arange(1, len(kept) + 1))

    return (area(confidence) - np.mean(correct)) / (area(correct) - np.mean(correct))


def test_the_rejection_ratio_is_the_plain_one_and_averages_over_the_orders_of_ties():
    confidence, correct = calibrated(40)
    assert astuple(calibration(confidence, correct).prr) == pytest.approx(
        astuple(bootstrap(plain_prr, confidence, correct))
    )
    rows = [(0.9, False), (0.5, True), (0.5, False), (0.5, True), (0.1, False)]
    expected = np.mean([plain_prr(*zip(*order, strict=True)) for order in permutations(rows)])
    assert calibration(*zip(*rows, strict=True)).prr.value == pytest.approx(expected)
    assert calibration([0.3] * 40, correct).prr.value == pytest.approx(0)
    assert calibration(confidence, [True] * 40).prr.value is None


def test_the_intervals_of_many_rows_hold_the_truth_about_95_times_in_100(monkeypatch):
    """At the fewest resamples. Confidence is uniform, and the chance of being right is its square."""
    monkeypatch.setattr(intervals, "MANY_ROWS", 10)
    # Of the top share s, 1 - s + s^2 / 3 are right, which integrates to 11 / 18. An oracle's area is (1 + ln 3) / 3.
    truth = {"ece": 1 / 6, "auroc": 7 / 8, "brier": 1 / 6, "prr": (11 / 18 - 1 / 3) / (math.log(3) / 3)}
    rng, held = np.random.default_rng(0), []
    monkeypatch.setattr("reflectune.stats.calibration._FLOOR_DRAWS", 10)
    for seed in range(200):
        confidence = rng.random(400)
        found = calibration(confidence.tolist(), (rng.random(400) < confidence**2).tolist(), seed)
        held.append([getattr(found, name).low <= value <= getattr(found, name).high for name, value in truth.items()])
    assert np.mean(held, axis=0) == pytest.approx([0.95] * 4, abs=0.04)


def test_two_models_are_compared_each_on_its_own_outcomes():
    (ours, correct), (theirs, their_correct) = calibrated(50), calibrated(50, seed=1)
    found = paired_calibration(ours, theirs, correct, b_correct=their_correct)
    assert found.auroc.value == pytest.approx(roc_auc_score(correct, ours) - roc_auc_score(their_correct, theirs))
    assert found.brier.value == pytest.approx(brier_score_loss(correct, ours) - brier_score_loss(their_correct, theirs))


def test_a_perfect_ranking_claims_no_certainty():
    assert calibration([0.1] * 5 + [0.9] * 5, [False] * 5 + [True] * 5).auroc == Estimate(1.0, None, None, 10)


def test_no_confidence_at_all_gives_no_figures():
    result = calibration([None, None], [True, False])
    assert (result.ece.value, result.auroc.value, result.ece_floor, result.coverage) == (None, None, None, 0)
    assert reliability([], []) == risk_coverage([], []) == []
    assert auroc([], []).value is None


def test_the_floor_is_the_ece_of_outcomes_drawn_from_the_confidences():
    expected = stats.binom(100, 0.5).expect(lambda hits: abs(hits / 100 - 0.5))
    assert calibration([0.5] * 100, [True] * 100).ece_floor == pytest.approx(expected, abs=0.003)


@pytest.mark.parametrize("value", [1.01, -0.1, math.nan, 80])
def test_a_confidence_outside_0_to_1_is_refused(value):
    with pytest.raises(UserError, match="Confidence 2"):
        calibration([0.5, value], [True, False])


def test_paired_differences_tell_a_better_method_and_not_a_copy():
    confidence, correct = calibrated(200)
    better = paired_calibration(confidence, [None] + [0.5] * 199, correct)
    assert better.n == 199
    assert better.auroc.value == pytest.approx(roc_auc_score(correct[1:], confidence[1:]) - 0.5)
    assert better.brier.high < 0 < better.auroc.low
    copy = paired_calibration(confidence, confidence, correct)
    assert copy.auroc == copy.brier == Estimate(0, 0, 0, 200)


def test_tied_confidences_enter_the_risk_curve_together():
    for tied in ([True, False], [False, True]):
        curve = risk_coverage([0.5, 0.5, 0.9, 0.1], [*tied, True, False])
        assert [astuple(point) for point in curve] == [(0.25, 0, 0.9), (0.75, 1 / 3, 0.5), (1, 0.5, 0.1)]


@pytest.mark.parametrize("width", [1, 1e-4])
def test_a_platt_map_recovers_the_truth_however_narrow_the_confidences(width):
    rng = np.random.default_rng(0)
    x = rng.uniform(-0.5, 0.5, 4000)
    truth = 1 / (1 + np.exp(-6 * x - 1))
    features = (0.5 + width * x)[:, None].tolist()
    platt = fit_logistic(features, (rng.random(4000) < truth).tolist())
    assert [platt(row) for row in features] == pytest.approx(truth, abs=0.04)


def test_separable_rows_give_a_rising_map_short_of_certainty():
    platt = fit_logistic([[i / 20] for i in range(20)], [i >= 10 for i in range(20)])
    assert 0.005 < platt([0.0]) < 0.2 < 0.8 < platt([0.95]) < 0.995


def test_a_combined_map_ignores_a_constant_and_survives_json():
    confidence, correct = calibrated(100)
    fitted = fit_logistic([[c, 0.1] for c in confidence] + [[None, 0.9]], [*correct, True])
    assert fitted([0.7, 0.9]) == pytest.approx(fit_logistic([[c] for c in confidence], correct)([0.7]))
    assert fitted([None, 0.1]) is None
    stored = TypeAdapter(LogisticMap)
    assert stored.validate_json(stored.dump_json(fitted)) == fitted


def test_one_class_or_too_few_rows_give_no_map():
    assert fit_logistic([[i] for i in range(20)], [True] * 20) is None
    assert fit_logistic([[0.1], [0.9]] + [[None]] * 18, [False, True] * 10) is None
    assert fit_logistic([], []) is None
