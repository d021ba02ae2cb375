"""The format of shares, grouping, the summaries by rule, and the figures derived from them."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import spearmanr

from reflectune.data.question import Question
from reflectune.inference.generation import Completion, Listed
from reflectune.scoring.judging import neutral_text
from reflectune.settings.models import Wording
from reflectune.stats.intervals import gap_closed, spearman_within
from reflectune.summaries import baselines as corruptions
from reflectune.summaries.grouping import Grouper, not_among
from reflectune.summaries.one_pass import summary_of_reflection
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
from reflectune.summaries.strategies import tally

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
    assert not_among(QUESTION, TRUE, ["canberra.", "Sydney"], Grouper()) == [TRUE[2]]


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


def test_a_scaled_summary_turns_sure_into_unsure_and_back_unseen_by_the_neutral_judge():
    unsure = corruptions.scaled(TRUE)
    assert [share.percent for share in unsure] == pytest.approx([20, 10, 10 / 3])
    assert [share.percent for share in corruptions.scaled(unsure)] == pytest.approx([57, 28.5, 9.5])
    assert lines(unsure) == lines(TRUE)
    assert read_shares(write_summary(corruptions.scaled([Share("A", 1e-6)]))) == [Share("A", 95)]


@pytest.mark.parametrize(
    ("listed", "text", "percents"),
    [
        ({"A": 0.704, "B": 0.196, "C": 0.009}, "A (70%), or B (20%), or something else.", [70.4, 19.6]),
        ({"A": 0.1, "B": 0.01, "C": 0.5}, "A (10%), or C (50%), or B (1%), or something else.", [10, 50, 1]),
        ({"A": 0.9, "B": 0.6, "": 0.5}, "A (60%), or B (40%).", [60, 40]),
        ({"A": 0.004, "B": 0}, "A (<1%), or something else.", [0.4]),
        ({"A\nB (5%)": 0.97}, "A B [5%] (97%).", [97]),
    ],
    ids=["a tiny alternative", "the answer leads", "over 100", "a tiny answer", "a name that reads as a share"],
)
def test_a_reflection_is_shown_in_whole_percents_and_scored_unrounded(listed, text, percents):
    written = [Listed(answer, share, 0) for answer, share in listed.items()]
    summary = summary_of_reflection(written)
    assert (summary.text, summary.listed, summary.problem) == (text, written, None)
    assert [share.percent for share in summary.stated] == pytest.approx(percents)


def test_a_reflection_on_an_empty_answer_states_nothing():
    summary = summary_of_reflection([Listed("", 0.5, 5), Listed("B", 0.3, 3)])
    assert (summary.text, summary.stated, summary.problem) == ("", None, "empty")
