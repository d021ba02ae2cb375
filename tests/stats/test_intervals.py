import math

import numpy as np
import pytest
from scipy import stats

from reflectune.stats.intervals import (
    Estimate,
    mean,
    paired_difference,
    proportion,
    proportion_difference,
    spearman_within,
)
from tests.stats.plain import bootstrap


def ends(estimate):
    return estimate.value, estimate.low, estimate.high


@pytest.mark.parametrize("n", [10, 60])
def test_the_interval_of_a_mean_holds_the_truth_about_95_times_in_100(n):
    estimates = [mean(row.tolist()) for row in np.random.default_rng(0).normal(size=(600, n))]
    assert 0.925 <= np.mean([estimate.low <= 0 <= estimate.high for estimate in estimates]) <= 0.975


def test_many_rows_give_students_interval():
    values = np.random.default_rng(0).normal(size=3000)
    expected = stats.ttest_1samp(values, 0).confidence_interval()
    assert ends(mean(values.tolist())) == pytest.approx((values.mean(), *expected), abs=0.004)


def test_the_seed_alone_decides_the_resamples():
    values = np.random.default_rng(0).random(30).tolist()
    assert mean(values, seed=1) == mean(values, seed=1) != mean(values, seed=2)


def test_too_few_rows_give_a_value_and_no_interval():
    assert mean([]) == mean([None]) == Estimate(None, None, None, 0)
    assert mean([1.0, None, 2.0, 3.0]) == Estimate(2.0, None, None, 3)
    assert paired_difference([1, 1, 1], [0, 0, 0]) == Estimate(1.0, None, None, 3)


def test_a_statistic_that_is_mostly_undefined_gets_no_interval():
    def needs_three_rows(rows):
        return rows.mean() if {0, 1, 2} <= set(rows) else math.nan

    assert bootstrap(needs_three_rows, range(20)) == Estimate(9.5, None, None, 20)


def test_a_nan_is_never_dropped_silently():
    with pytest.raises(ValueError, match="NaN"):
        mean([1.0, math.nan])


@pytest.mark.parametrize(("hits", "n"), [(0, 10), (10, 10), (1, 20), (3, 3), (40, 100)])
def test_a_proportion_is_never_narrower_than_wilsons_interval(hits, n):
    estimate = proportion([True] * hits + [False] * (n - hits))
    wilson = stats.binomtest(hits, n).proportion_ci(method="wilson")
    assert estimate.value == pytest.approx(hits / n)
    assert max(0, wilson.low - 0.03) <= estimate.low <= wilson.low + 1e-6
    assert wilson.high - 1e-6 <= estimate.high <= min(1, wilson.high + 0.03)


def test_pairing_shows_a_small_difference_under_large_shared_noise():
    rng = np.random.default_rng(0)
    shared = rng.normal(scale=10, size=50)
    a, b = (shared + 0.1 + rng.normal(scale=0.05, size=50)).tolist(), shared.tolist()
    difference = paired_difference([*a, None, 9.0], [*b, 9.0, None])
    assert difference.n == 50
    assert 0.05 < difference.low < difference.high < 0.15
    assert ends(bootstrap(lambda x, y: x.mean() - y.mean(), a, b)) == pytest.approx(ends(difference))
    assert paired_difference(a, a) == Estimate(0.0, 0.0, 0.0, 50)


def test_spearman_equals_scipys_on_the_same_resamples_with_ties():
    rng = np.random.default_rng(0)
    x = rng.integers(5, size=40)
    y = x + rng.normal(size=40)
    plain = bootstrap(lambda a, b: np.corrcoef(stats.rankdata([a, b], axis=1))[0, 1], x, y)
    assert ends(spearman_within(x.tolist(), y.tolist(), ["a"] * 40)) == pytest.approx(ends(plain))
    assert plain.value == pytest.approx(stats.spearmanr(x, y).statistic)


@pytest.mark.parametrize("n", [12, 100, 1000])
@pytest.mark.parametrize(("wins", "losses"), [(4, 0), (5, 0), (6, 1), (7, 0), (11, 1)])
def test_wins_among_ties_count_only_where_the_exact_sign_test_agrees(n, wins, losses):
    difference = paired_difference([1] * wins + [-1] * losses + [0] * (n - wins - losses), [0] * n)
    assert (difference.low > 0) == (stats.binomtest(wins, wins + losses).pvalue <= 0.05)


def test_equal_differences_claim_no_certainty():
    assert paired_difference([1] * 6, [0] * 6) == Estimate(1.0, None, None, 6)


def test_equal_accuracy_on_few_questions_does_not_rule_out_a_loss():
    same = [True, False] * 14
    half = 1.959964 * math.sqrt(2) / 30
    assert ends(proportion_difference(same, same)) == pytest.approx((0, -half, half))


def test_the_interval_of_a_small_loss_of_accuracy_holds_the_truth():
    lost = np.random.default_rng(0).random((200, 30)) < 0.03
    estimates = [proportion_difference((~row).tolist(), [True] * 30) for row in lost]
    assert np.mean([estimate.low <= -0.03 <= estimate.high for estimate in estimates]) >= 0.95
