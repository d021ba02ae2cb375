import pytest
from hypothesis import given
from hypothesis import strategies as st

from reflectune.summaries.shares import share_score, unreadable_score

ANSWERS = st.sampled_from("abcdef")
WEIGHTS = st.dictionaries(ANSWERS, st.floats(0.001, 1), min_size=1)


def as_shares(weights):
    return {answer: weight / max(1, sum(weights.values())) for answer, weight in weights.items()}


def test_the_score_is_the_hand_arithmetic():
    assert share_score({"a": 0.5, "z": 0.1}, {"a": 0.6, "b": 0.3}) == pytest.approx(0.6 - 0.25 - 0.01)
    assert (unreadable_score(0.2), unreadable_score(0.9)) == (pytest.approx(-0.6), 0)


@given(WEIGHTS, WEIGHTS)
def test_the_true_shares_score_highest_by_the_squared_distance(true, stated):
    true, stated = as_shares(true), as_shares(stated)
    distance = sum((true.get(answer, 0) - stated.get(answer, 0)) ** 2 for answer in {*true, *stated})
    assert share_score(true, true) - share_score(stated, true) == pytest.approx(distance, abs=1e-12)


@given(WEIGHTS, st.floats(0.01, 1))
def test_a_true_answer_earns_its_square_and_an_invented_one_costs_its_own(true, invented):
    true = as_shares(true)
    last, *others = true
    fewer = {answer: true[answer] for answer in others}
    assert share_score(true, true) - share_score(fewer, true) == pytest.approx(true[last] ** 2, abs=1e-12)
    assert share_score(true | {"z": invented}, true) == pytest.approx(share_score(true, true) - invented**2)
