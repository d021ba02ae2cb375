"""The format of shares, grouping, the summaries by rule, and the figures derived from them."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import spearmanr

from reflectune.data.questions.question import Question
from reflectune.data_gen.pairs import choose_pairs
from reflectune.inference.generation import Completion
from reflectune.scoring.judging import neutral_text
from reflectune.scoring.share_checks import check_shares
from reflectune.settings.judge import Wording
from reflectune.settings.summaries import PairsSettings
from reflectune.stats.derived import gap_closed, spearman_within
from reflectune.store.records import Candidate
from reflectune.summaries import strategies
from reflectune.summaries.grouping import Grouper
from reflectune.summaries.shares import Share, name_of, read_shares, single_answer_shares, write_summary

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
    shares = strategies.tally(QUESTION, teacher, Grouper(), most=2)
    assert write_summary(shares) == "Beatles (30%), or 3.5 (10%), or something else."


@given(st.lists(st.sampled_from("bcdefghj"), min_size=1, max_size=30), st.sampled_from([1, 2, 5, 10]))
def test_a_rounded_tally_is_readable_and_close(answers, step):
    shares = strategies.tally(QUESTION, samples(*answers), Grouper(), most=8, round_to=step)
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
    assert strategies.dropped(TRUE) == [Share("Canberra", 90), Share("Perth", 10)]
    assert strategies.swapped(TRUE) == [Share("Perth", 60), Share("Sydney", 30), Share("Canberra", 10)]
    assert strategies.invented(TRUE, "Oz") == [Share("Canberra", 36), Share("Sydney", 30), Share("Oz", 24), TRUE[2]]
    assert strategies.borrowed("Sydney", TRUE) == [Share("Sydney", 90), Share("Perth", 10)]
    assert strategies.not_among(QUESTION, TRUE, ["canberra.", "Sydney"], Grouper()) == [TRUE[2]]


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


def test_a_pair_needs_the_margin_and_a_long_or_unreadable_summary_is_never_chosen():
    candidates = [
        Candidate(name="attempt", text="word " * 9, score=0.01),
        Candidate(name="attempt", text="junk", score=0.02, problem="unreadable"),
        Candidate(name="teacher", text="good", score=0.03),
        Candidate(name="dropped", text="close", score=0.031),
        Candidate(name="greedy", text="worst", score=0.09),
        Candidate(name="attempt", text="own", score=0.05),
    ]
    pairs = choose_pairs(candidates, PairsSettings(margin=0.005, max_words=8, per_question=5))
    assert [(chosen.text, rejected.text) for chosen, rejected in pairs] == [("good", "own"), ("good", "worst")]
