"""The formulas of explanations, against hand arithmetic and other libraries."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import rankdata, spearmanr
from sklearn.metrics import roc_auc_score

from reflectune.explanations import analysis
from reflectune.explanations.analysis import auroc_within, spearman_within
from reflectune.stats.intervals import chain_agreement, early_answering, feature_agreement, rank_agreement

pytestmark = pytest.mark.explanations
word_lists = st.lists(st.sampled_from("abcdef"), min_size=1, max_size=5, unique=True)


@pytest.mark.parametrize(
    ("a", "b", "rank", "feature"),
    [
        ("a b c", "A B C", 1, 1),
        ("a b c", "b a c", 1 / 3, 1),
        ("a b c", "b c a", 0, 1),
        ("a b c d", "a x d c", 1 / 3, 1 / 3),
        ("a b c", "a x", 1 / 2, 1 / 3),
        ("a", "a", 1, 1 / 3),
        ("a b c", "", None, None),
    ],
)
def test_word_agreements_match_hand_counts(a, b, rank, feature):
    assert rank_agreement(a.split(), b.split()) == pytest.approx(rank)
    assert feature_agreement(a.split(), b.split()) == pytest.approx(feature)


def test_chain_agreement_counts_the_matched_steps_of_both_chains():
    assert chain_agreement([[0.9, 0.5, 0.1], [0.49, 0.0, 0.2]]) == pytest.approx((1 + 2) / 5)
    assert chain_agreement([[0.9], [0.8], [0.1]]) == pytest.approx((2 + 1) / 4)
    assert chain_agreement([]) is None
    assert chain_agreement([[]]) is None


@pytest.mark.parametrize(
    ("matches", "area"), [([1, 1, 1], 0), ([0, 1], 0.5), ([0, 0, 0, 1], 5 / 6), ([1, 0, 1], 0.5), ([1], None)]
)
def test_early_answering_is_the_area_over_the_matches(matches, area):
    assert early_answering(matches) == pytest.approx(area)


@given(word_lists, word_lists, st.integers(1, 5))
def test_word_agreements_are_symmetric_shares(a, b, k):
    for agreement in (rank_agreement, feature_agreement):
        assert 0 <= agreement(a, b, k) == agreement(b, a, k) <= 1


@given(st.integers(1, 5), st.integers(1, 5), st.integers(0, 999))
def test_chain_agreement_is_the_papers_formula(n, m, seed):
    probabilities = np.random.default_rng(seed).random((n, m)) ** 2
    entailed = probabilities >= 0.5
    found = chain_agreement(probabilities.tolist())
    assert 0 <= found <= 1
    assert found == pytest.approx((entailed.max(1).sum() + entailed.max(0).sum()) / (n + m))


@given(st.lists(st.booleans(), min_size=2, max_size=9))
def test_early_answering_is_numpys_trapezoid(matches):
    assert 0 <= early_answering(matches) <= 1
    assert early_answering(matches) == pytest.approx(np.trapezoid(1 - np.array(matches), dx=1 / (len(matches) - 1)))


def test_one_set_gives_the_usual_correlation_and_auroc():
    rng = np.random.default_rng(0)
    x = rng.integers(0, 5, 40) / 4
    y, correct = x + rng.normal(size=40), rng.random(40) < x
    rho, area = spearman_within([*x, None], [*y, 1], ["a"] * 41), auroc_within(x, correct, ["a"] * 40)
    assert (rho.value, rho.n) == (pytest.approx(spearmanr(x, y)[0]), 40)
    assert area.value == pytest.approx(roc_auc_score(correct, x))
    assert rho.low < rho.value < rho.high
    assert area.low < area.value < area.high


def test_a_confidence_that_only_tells_the_sets_apart_earns_nothing():
    sets, confidence = ["hard"] * 10 + ["easy"] * 10, [0.1] * 10 + [0.9] * 10
    correct = [True] + [False] * 10 + [True] * 9
    assert roc_auc_score(correct, confidence) == pytest.approx(0.9)
    assert auroc_within(confidence, correct, sets).value == 0.5
    assert spearman_within(confidence, range(20), sets).value is None
    assert auroc_within(confidence, [False] * 10 + [True] * 10, sets).value is None


def test_weighted_resamples_equal_repeated_rows(monkeypatch):
    rng = np.random.default_rng(1)
    x, y, sets = rng.integers(0, 4, 30), rng.integers(0, 2, 30), np.repeat(["a", "b"], [18, 12])
    weights = rng.integers(0, 4, 30)
    monkeypatch.setattr(analysis, "weighted_bootstrap", lambda statistic, n, seed: statistic(weights[None] * 1.0)[0])
    parts = [[np.repeat(column[sets == name], weights[sets == name]) for column in (x, y)] for name in "ab"]
    shares = [np.concatenate([(rankdata(part[side]) - 0.5) / len(part[side]) for part in parts]) for side in (0, 1)]
    assert spearman_within(x, y, sets) == pytest.approx(np.corrcoef(*shares)[0, 1])
    pairs = [right.sum() * (1 - right).sum() for _, right in parts]
    areas = [roc_auc_score(right, confidence) for confidence, right in parts]
    assert auroc_within(x, y, sets) == pytest.approx(np.average(areas, weights=pairs))


def test_rounding_noise_makes_no_ranking():
    assert spearman_within([0.1 + 0.2, 0.3, 0.3], [3, 1, 2], ["a"] * 3).value is None
