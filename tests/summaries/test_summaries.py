"""The format of shares, grouping, the summaries by rule, and the figures derived from them."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import spearmanr

from reflectune.data.question import Question
from reflectune.inference.generation import Completion
from reflectune.scoring.judging import neutral_text
from reflectune.settings.models import Wording
from reflectune.stats.intervals import gap_closed, spearman_within
from reflectune.summaries import baselines as corruptions
from reflectune.summaries.grouping import Grouper
from reflectune.summaries.shares import (
    Share,
    check_shares,
    fixed_width,
    leading_answer,
    name_of,
    read_shares,
    single_answer_shares,
    write_summary,
)
from reflectune.summaries.teachers import tally

QUESTION = Question("What is the capital of Australia?")
TRUE = [Share("Canberra", 60), Share("Sydney", 30), Share("Perth", 10)]
tricky = st.lists(
    st.sampled_from(["or ", ", or ", "(5%)", "(", "%)", "something else", ".", "\n"]) | st.text(max_size=3)
)


def samples(*answers):
    return [Completion(answer, "stop") for answer in answers]


def lines(shares, count=10):
    return [line.partition(". ")[2] for line in neutral_text(shares, "Q", count, Wording()).split("\n")]


@given(st.lists(tricky.map("".join).map(name_of).filter(bool), min_size=1, max_size=5, unique=True), st.integers(1, 20))
def test_any_answers_are_read_back_as_written(names, percent):
    shares = [Share(name, percent) for name in names]
    assert read_shares(write_summary(shares)) == shares


@pytest.mark.parametrize(
    "text",
    ["Canberra", "", "(70%)", "Canberra (70%), or Sydney", "A (70%), or B (70%).", "A (70%). But note that", "A (0%)."],
)
def test_what_is_not_a_whole_list_of_shares_is_unreadable(text):
    assert read_shares(text) is None


def test_an_answer_named_twice_is_one_answer_and_the_rest_is_no_answer():
    assert read_shares("A (30%), A (30%); something else (40%)") == [Share("A", 60)]


def test_the_neutral_text_holds_the_renormalized_shares_and_every_answer():
    assert sorted(lines(TRUE)) == ["Canberra"] * 6 + ["Perth"] + ["Sydney"] * 3
    assert lines([Share(share.answer, share.percent / 2) for share in TRUE[::-1]]) == lines(TRUE)
    assert sorted(lines([Share("A", 99), Share("B", 1)], 4)) == ["A", "A", "A", "B"]
    assert lines(single_answer_shares("Canberra")) == lines([Share("Canberra", 35)]) == ["Canberra"] * 10


def test_a_tally_groups_names_by_the_commonest_wording_and_counts_cut_off_samples():
    teacher = [*samples("the beatles", "Beatles", "Beatles", "3.5", "35"), *[Completion("The Rolling", "length")] * 5]
    shares = tally(QUESTION, teacher, Grouper(), most=2)
    assert write_summary(shares) == "Beatles (30%), or 3.5 (10%), or something else."


@given(st.lists(st.sampled_from("bcdefghj"), min_size=1, max_size=30), st.sampled_from([1, 2, 5, 10]))
def test_a_rounded_tally_is_readable_and_close(answers, step):
    shares = tally(QUESTION, samples(*answers), Grouper(), most=8, round_to=step)
    assert read_shares(write_summary(shares)) == shares
    assert all(abs(share.percent - 100 * answers.count(share.answer) / len(answers)) <= step for share in shares)


def test_closed_answers_group_by_what_they_choose():
    choice = Question("Pick", choices=("Rome", "Oslo"), format="choice")
    assert len(set(Grouper().labels(choice, ["B", "B. Oslo", "The answer is (B)", "Oslo"]))) == 1
    assert len(set(Grouper().labels(Question("Sum?", format="number"), ["1,000", "It is 1000.", "100"]))) == 2


def test_sentences_group_only_where_each_entails_the_other():
    def entails(pairs):  # a text entails another that has no word of its own
        return [float(set(b.split()) <= set(a.split())) for a, b in pairs]

    labels = Grouper("auto", entails).labels(Question("Q", format="long"), ["x y", "y x", "x", "x y z", ""])
    assert labels[0] == labels[1]
    assert len(set(labels)) == 4


def test_the_worse_summaries_differ_as_named():
    assert corruptions.dropped(TRUE) == [Share("Canberra", 90), Share("Perth", 10)]
    assert corruptions.swapped(TRUE) == [Share("Perth", 60), Share("Sydney", 30), Share("Canberra", 10)]
    assert corruptions.invented(TRUE, "Oz") == [Share("Canberra", 36), Share("Sydney", 30), Share("Oz", 24), TRUE[2]]
    assert corruptions.borrowed("Sydney", TRUE) == [Share("Sydney", 90), Share("Perth", 10)]
    assert corruptions.not_among(QUESTION, TRUE, ["canberra.", "Sydney"], Grouper()) == [TRUE[2]]


def test_judge_free_checks_match_hand_arithmetic():
    check = check_shares(["a", "b"], [70, 20], ["a"] * 5 + ["b"] * 3 + ["c"] * 2)
    assert (check.total_variation, check.named_mass) == pytest.approx((0.2, 0.8))
    assert (check.stated_top, check.sampled_top) == (0.7, 0.5)
    nonsense = check_shares(["zzz"], [1], ["a"] * 10)
    assert (nonsense.total_variation, nonsense.named_mass) == pytest.approx((0.01, 0))


def test_one_constant_for_each_set_does_not_correlate():
    rng = random.Random(0)
    sampled = [rng.random() / 2 + half for half in [0] * 30 + [0.5] * 30]
    sets = ["open"] * 30 + ["choice"] * 30
    assert spearman_within([0.2] * 30 + [0.8] * 30, sampled, sets).value == 0
    stated = [round(value + rng.random() / 3, 1) for value in sampled]
    expected = (spearmanr(stated[:30], sampled[:30])[0] + spearmanr(stated[30:], sampled[30:])[0]) / 2
    found = spearman_within(stated, sampled, sets)
    assert found.value == pytest.approx(expected)
    assert 0 < found.low < found.value < found.high < 1


def test_the_gap_is_undefined_unless_the_teacher_beats_greedy():
    assert gap_closed([1, 2] * 10, [4, 2] * 10).value == pytest.approx(0.5)
    assert gap_closed([1, 2] * 10, [4, -3.9] * 10).value is None


def test_a_top_share_that_would_round_to_nothing_is_written_finer():
    teacher = samples("Canberra", "Canberra", *(f"town {number}" for number in range(48)))
    assert tally(QUESTION, teacher, Grouper(), most=3, round_to=10) == [Share("Canberra", 4)]


@given(st.floats(0, 100))
def test_a_fixed_width_share_has_two_whole_digits_is_never_zero_and_reads_back(percent):
    assert len(fixed_width(percent).partition(".")[0]) == 2
    (share,) = read_shares(write_summary([Share("A", percent)], fixed=True))
    assert share.percent > 0
    assert abs(share.percent - percent) <= (0.1 if percent < 0.95 else 0.5 if percent < 99.5 else 1)


def test_under_one_percent_is_read():
    assert read_shares("A (<1%), or something else.") == [Share("A", 0.5)]


@pytest.mark.parametrize(
    ("reply", "first"),
    [
        ("Nitrogen (78%) and oxygen", None),
        ("The largest part (78%) is nitrogen.", None),
        ("Oxygen (21%), which we breathe", None),
        ("Paris (70%), or Lyon (20%), or something else.", "Paris"),
        ("Paris (70%), or Ly", "Paris"),
        ("Paris (70%), Lyon (20%)", "Paris"),
        ("Paris (70%).", "Paris"),
        ("Most likely: Paris. Possibly: Lyon.", "Paris."),
    ],
)
def test_only_a_summary_is_cut_at_its_first_share(reply, first):
    assert leading_answer(reply) == (first or reply)
