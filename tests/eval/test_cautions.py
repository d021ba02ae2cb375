"""The warnings for figures that look better than the adapter is."""

import pytest

from reflectune.data.questions.question import Question
from reflectune.eval.sweep.outcome_cautions import longer_answers, one_summary_for_most
from reflectune.eval.sweep.verdict import cautions
from reflectune.store.records import Summary
from reflectune.store.results import MetricValue, Outcome, Results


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
    results = Results.model_construct(**given, figures=figures, systems=[], calibrators={})
    assert any("does not beat greedy on open, so" in one for one in cautions(results)) == warned
