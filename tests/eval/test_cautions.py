"""The warnings for figures that look better than the adapter is."""

import functools
import re

import pytest

from reflectune.confidence.calibrator import Calibrator
from reflectune.data.question import Question
from reflectune.report.conclusion import (
    cautions,
    graded_by_model,
    longer_answers,
    one_summary_for_most,
    other_first_answers,
    ungraded,
)
from reflectune.settings.recipe import Recipe
from reflectune.store.records import MetricValue, Outcome, Results, Summary
from reflectune.summaries.shares import Share
from tests.report.synthetic import SOUND_JUDGE, synthetic


def summarized(texts, **where):
    return {
        Question(question=f"{where} {number}?", **where): Outcome(summary=Summary(name="basic", text=text))
        for number, text in enumerate(texts)
    }


def answered(texts):
    return {Question(question=f"Item {number}?"): Outcome(answer=text) for number, text in enumerate(texts)}


def test_only_the_sets_in_which_most_reported_summaries_are_alike_are_named():
    outcomes = {
        **summarized(["B (40%)."] * 7 + list("vwxyz"), set="most", split="test"),
        **summarized(["B (40%)."] * 6 + list("uvwxyz"), set="half", split="test"),
        **summarized(["B (40%)."] * 20, set="half", split="dev"),
        **summarized(["B (40%)."] * 9, set="few", split="test"),
    }
    [caution] = one_summary_for_most("main/sft", outcomes, "test")
    assert "(7 of 12 in most)" in caution
    assert one_summary_for_most("main/sft", summarized("abcdefghijkl", set="apart", split="test"), "test") == []


@pytest.mark.parametrize(
    ("answers", "warned"),
    [
        (["Ohio (1), Utah (1), Iowa"] * 12, True),
        (["New York City"] * 12, False),
        (["New York"] * 11 + ["word " * 100], False),
        (["Ohio (1), Utah (1), Iowa"] * 9, False),
        ([None] * 12, False),
    ],
)
def test_plain_answers_that_grew_into_lists_cast_doubt_on_accuracy(answers, warned):
    said = longer_answers("main/sft", answered(answers), answered(["New York"] * 12))
    assert ["from a median of 2 to 5 words" in one for one in said] == [True] * warned


@pytest.mark.parametrize(
    ("gaps", "warned"),
    [
        ({"all": 1, "open": None, "choice": 1}, True),
        ({"all": 1, "open": 1, "choice": 1}, False),
        ({"all": None, "open": None, "choice": 1}, False),
    ],
)
def test_a_gap_closed_that_spans_sets_without_a_gap_is_doubted(gaps, warned):
    figures = [
        MetricValue(set=name, split="test", system="tally", metric="neutral_gap_closed", value=value, n=100)
        for name, value in gaps.items()
    ]
    given = {"split": "test", "overall": "all", "kinds": ["neutral"], "teacher": "tally", "best": None}
    given["provenance"] = {"questions": {"open": {"test": 100}, "choice": {"test": 100}}}
    results = Results.model_construct(**given, figures=figures, systems=[], calibrators={}, comparisons=[])
    assert any("does not beat greedy on open, so" in one for one in cautions(results)) == warned


@pytest.mark.parametrize(("ahead", "warned"), [(0.3, False), (5, True)])
def test_a_control_beats_the_teacher_only_beyond_a_paired_interval(ahead, warned):
    results, questions = synthetic(60, {}, confidence=False)
    for number, question in enumerate(questions):
        teacher = question.outcomes["exact"].gain["neutral"]
        question.outcomes["borrowed"].gain["neutral"] = teacher + (ahead + (8 if number % 2 else -8)) / 1000
    assert any("a control beats the teacher" in one for one in cautions(results, questions)) == warned


def test_a_sound_run_has_no_warning_and_each_of_a_faulty_one_names_a_recipe_key():
    assert cautions(*synthetic(60)) == []
    results, questions = synthetic(60, split="dev", judge=SOUND_JUDGE | {"borrowed": 20})
    for question in questions:
        question.cut_off = 0.35
    unreadable = results.figure(results.best, "unreadable")
    unreadable.value, unreadable.low = 0.2, 0.1
    results.figure("exact", "neutral").n = 50
    results.figures.append(unreadable.model_copy(update={"metric": "digit_mass", "value": 0.01}))
    results.calibrators = {"base": Calibrator.model_construct(platt={})}
    said = cautions(results, questions)
    assert len(said) == 7
    for warning in said:
        keys = re.findall(r"\b[a-z]+(?:\.[a-z_]+)+", warning)
        assert keys, warning
        for key in keys:
            functools.reduce(getattr, key.split("."), Recipe())


@pytest.mark.parametrize(("undecided", "by_model", "warned"), [(2, False, False), (9, False, True), (9, True, False)])
def test_answers_that_the_rules_could_not_decide_are_counted_where_they_matter(undecided, by_model, warned):
    outcomes = answered(["Lima"] * 100)
    for number, one in enumerate(outcomes.values()):
        one.correct, one.undecided, one.graded_by_model = False, number < undecided, by_model and number < undecided
    assert ["decide 9 of the 100" in one for one in ungraded("base", outcomes)] == [True] * warned
    assert ["graded 9 questions" in one for one in graded_by_model("grader", outcomes)] == [True] * by_model


@pytest.mark.parametrize(("kept", "others", "warned"), [(8, 4, True), (9, 3, False), (0, 9, False)])
def test_summaries_that_leave_the_greedy_answer_cast_doubt_on_spearman(kept, others, warned):
    outcomes = summarized(["Rome (40%)."] * (kept + others) + ["?"] * 20, split="test")
    for number, outcome in enumerate(list(outcomes.values())[: kept + others]):
        outcome.summary.stated, outcome.greedy_first = [Share("Rome", 40)], number < kept
    said = other_first_answers("main/sft", outcomes, "test")
    assert [one.startswith("4 of 12 readable") for one in said] == [True] * warned
    assert other_first_answers("main/sft", outcomes, "dev") == []
