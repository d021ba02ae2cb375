"""Made-up runs whose quality is known: the conclusion that each gets, and the screen that ends it."""

import functools
import re
import subprocess
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reflectune.report.conclusion import cautions, conclude, questions_needed
from reflectune.report.overview import answer_bars, examples, next_steps, overview_tables, screen
from reflectune.report.tables import METRICS, lead_over
from reflectune.stats.intervals import Estimate
from reflectune.store.records import System
from reflectune.summaries.shares import Share
from tests.report.synthetic import SOUND_JUDGE, WORKED, concluded, synthetic

NO_JUDGE = {"judge": None, "confidence": False}
PROSE = {"shares": False, "prose": True, "confidence": False}
RUNS = {  # the arguments of a made-up run, and how its conclusion must open
    "worked": ({}, "Ship main/dpo"),
    "beats shuffled": ({"adapters": WORKED | {"shuffled/sft": 0.1}, **NO_JUDGE}, "Ship main/dpo"),
    "like shuffled": ({"adapters": {"main/sft": 0.6, "shuffled/sft": 0.6}, **NO_JUDGE}, "Do not ship main/sft: it le"),
    "like length": ({"adapters": {"main/sft": 0.2}, **NO_JUDGE}, "Do not ship main/sft: it learned only the style"),
    "a control": ({"adapters": {"shuffled/sft": 0.1}, **NO_JUDGE}, "Do not ship shuffled/sft: it is a control"),
    "small": ({"n": 40, "adapters": {"main/sft": 0.35}, "noise": 0.12, **NO_JUDGE}, "Too few questions"),
    "tiny": ({"n": 12, "adapters": {"main/sft": 0.9}, "noise": 0.02, **NO_JUDGE}, "Too few questions"),
    "no interval": ({"n": 4}, "Too few questions"),
    "chosen here": ({"split": "dev", **NO_JUDGE}, "main/dpo beats every control, but only on"),
    "collapsed": ({"adapters": {"main/dpo": 0}, "noise": 0, **NO_JUDGE}, "Do not ship main/dpo: its summaries have"),
    "prose": (PROSE, "Ship main/dpo"),
    "prose, style": ({**PROSE, "judge": SOUND_JUDGE | {"borrowed": 6.5}}, "Do not ship main/dpo"),
    "judge likes lists": ({**PROSE, "judge": SOUND_JUDGE | {"repeated_greedy": 14}}, "The judge cannot tell"),
    "judge sees nothing": ({**PROSE, "judge": dict.fromkeys(SOUND_JUDGE, -0.5)}, "The judge cannot tell"),
    "judge alone": ({"shares": False, "confidence": False}, "The judge cannot tell"),
    "blind judge, true shares": ({"judge": SOUND_JUDGE | {"borrowed": 14}, "confidence": False}, "Ship main/dpo"),
    "untrained": ({"adapters": {}, **NO_JUDGE}, "No adapter was evaluated"),
    "confidences": ({"adapters": {}, "shares": False, "judge": None}, "The eagle confidence of the base model tells"),
}


@functools.cache
def run_of(name):
    return concluded(*synthetic(**{"n": 300} | RUNS[name][0]))


def text_of(results, questions, folder=Path("runs/mine")):
    lines = screen(results, questions, folder, folder / "report/index.html")
    assert len(lines) <= 40
    assert max(line.cell_len for line in lines) <= 100
    text = "\n".join(line.plain for line in lines)
    assert len(text.split("\n")) == len(lines)
    return text


@pytest.mark.parametrize("name", RUNS)
def test_each_run_gets_its_conclusion_examples_and_commands(name):
    results, questions = run_of(name)
    text = text_of(results, questions)
    assert results.verdict.startswith(RUNS[name][1])
    assert text.startswith(RUNS[name][1])
    assert text.count("In which city") >= (2 if results.kinds else 3)
    assert "…" not in text
    assert text.partition("\nNext:\n")[2].count("reflectune ") in (2, 3)
    assert ("reflectune publish" in text) == text.startswith("Ship")


def test_a_missing_shuffled_control_is_named_with_its_command():
    for name, missing in (("worked", True), ("beats shuffled", False)):
        results, questions = run_of(name)
        assert ("No shuffled control was run" in results.verdict) == missing
        assert ("--shuffled-control" in text_of(results, questions)) == missing


@pytest.mark.parametrize("control", ["hedged_greedy", "length", "shuffled/sft"])
def test_nothing_ships_unless_it_is_shown_to_beat_every_control(control):
    unsure, absent = (run_of("beats shuffled")[0].model_copy(deep=True) for _ in range(2))
    lead = lead_over(unsure, control, "skill")
    lead.low, lead.verdict = -0.01, "cannot be told apart"
    absent.comparisons = [one for one in absent.comparisons if one.against != control]
    assert conclude(unsure).kind == conclude(absent).kind == "too_few"


def test_a_prose_win_that_layout_could_explain_does_not_ship():
    results = run_of("prose")[0].model_copy(deep=True)
    results.systems = [one for one in results.systems if one.name != "repeated_greedy"]
    assert "layout alone" in conclude(results).evidence


def test_several_seeds_decide_and_not_the_best_of_them():
    results = synthetic(100, **NO_JUDGE)[0]
    poor = run_of("like length")[0]
    results.systems.append(System(name="mean", kind="seeds", seeds=["main/dpo", "b/dpo"]))
    results.subject = "mean"
    for own, others in ((results.figures, poor.figures), (results.comparisons, poor.comparisons)):
        own += [one.model_copy(update={"system": "mean"}) for one in others if one.system == "main/sft"]
    assert conclude(results).kind == "style"
    assert "averaged over 2 seeds" in conclude(results).evidence


def seeds_that_disagree():
    results, questions = run_of("worked")
    results = results.model_copy(deep=True)
    results.systems.append(System(name="main/dpo-seeds", kind="seeds", seeds=["main/dpo", "main/dpo-seed1"]))
    results.subject = "main/dpo-seeds"
    wide = {"system": results.subject, "low": -0.2, "high": 0.8, "verdict": "cannot be told apart"}
    for own in (results.figures, results.comparisons):
        own += [one.model_copy(update=wide) for one in own if one.system == "main/dpo"]
    return concluded(results, questions)


def test_seeds_that_disagree_call_for_more_seeds_and_not_for_more_questions():
    text = text_of(*seeds_that_disagree())
    assert text.startswith("Too few seeds")
    assert "--dpo.seeds '[0,1,2,3]'" in text


@pytest.mark.parametrize(
    ("adapters", "said"),
    [
        ({"main/sft": 0.5, "main/dpo": 0.9}, r"raised the skill by \d\d\.\d points and raised the Self.* by"),
        ({"main/sft": 0.9, "main/dpo": 0.5}, r"lowered the skill by \d\d\.\d points and lowered the Self.* by"),
        ({"main/sft": 0.7, "main/dpo": 0.701}, "made no measurable difference"),
    ],
)
def test_the_verdict_says_what_dpo_changed_whichever_was_chosen(adapters, said):
    assert re.search(rf"DPO {said}[ \d.]*\.$", conclude(*synthetic(200, adapters, confidence=False)).evidence)


def test_the_verdict_says_whether_the_gain_lies_above_zero_over_greedy_and_over_borrowed():
    assert "is above 0 over greedy, at " in run_of("worked")[0].verdict
    assert "and above 0 over borrowed" in run_of("worked")[0].verdict
    assert "and below 0 over borrowed" in run_of("blind judge, true shares")[0].verdict
    assert "is not shown to be above 0 over greedy" in run_of("no interval")[0].verdict


def test_skill_on_readable_summaries_is_shown_only_where_it_differs():
    results = run_of("worked")[0].model_copy(deep=True)
    skill = results.figure(results.best, "skill")
    results.figures.append(skill.model_copy(update={"metric": "skill_readable"}))
    assert "skill where readable" not in overview_tables(results)[0].header
    results.figures[-1].value += 0.1
    assert "skill where readable" in overview_tables(results)[0].header


def test_worth_in_samples_stands_beside_that_of_the_constant_hedge():
    results, questions = run_of("worked")
    results = results.model_copy(deep=True)
    assert "hedged_greedy (control)" not in [row[0] for row in overview_tables(results)[0].rows]
    results.teacher = "tally"
    skills = [one for one in results.figures if one.metric == "skill"]
    results.figures += [one.model_copy(update={"metric": "worth_samples"}) for one in skills]
    text = " ".join(text_of(results, questions).split())
    assert "hedged_greedy (control)" in text
    assert "even a control can be worth several" in text
    assert "In brackets: 95% intervals." in text


@pytest.mark.parametrize("reflects", [True, False])
def test_advice_on_faulty_summaries_fits_the_kind_of_adapter(reflects):
    results = run_of("like length")[0].model_copy(deep=True)
    next(one for one in results.systems if one.name == results.best).reflects = reflects
    unreadable = results.figure(results.best, "unreadable")
    unreadable.value, unreadable.low = 0.8, 0.7
    results.figures.append(unreadable.model_copy(update={"metric": "repeated"}))
    said = " ".join([*cautions(results), conclude(results).advice])
    assert ("summarize.alternatives" in said, "summarize.max_" in said) == (reflects, not reflects)


def test_the_questions_that_are_asked_for_would_settle_a_lead_of_the_size_seen():
    needed = conclude(*run_of("small")).needed
    lead = run_of("small")[0].comparisons[0].model_copy(update={"n": 40, "value": 0.08, "low": -0.12, "high": 0.28})
    assert questions_needed(lead, 0.1) == 550  # 40 * (2.8 / 1.96 * 0.2 / 0.08) ** 2 is 510
    seen = lead_over(run_of("small")[0], "length", "skill").value
    larger = lead_over(synthetic(**RUNS["small"][0] | {"n": needed})[0], "length", "skill")
    assert (larger.high - larger.low) / 2 == pytest.approx(max(seen, 0.1 - seen) * 1.96 / 2.8, rel=0.3)


def test_summaries_are_not_called_collapsed_where_the_teachers_are_as_alike():
    results, questions = synthetic(**RUNS["collapsed"][0], n=40)
    for question in questions:
        question.outcomes["exact"].summary = question.outcomes["main/dpo"].summary
    assert conclude(results, questions).kind == "style"


def test_examples_do_not_depend_on_how_well_the_checkpoint_did():
    results, questions = run_of("worked")
    good, poor = ([one.question for one in examples(results, questions, name)] for name in ("main/dpo", "base"))
    assert good == poor


def test_bars_add_up_to_the_whole_with_what_was_cut_off():
    assert answer_bars([Share("Lima", 30)], 0.5) == ([("Lima", 30)], [("other answers", 20), ("cut off", 50)])
    assert answer_bars([Share("Lima", 30)], None) == ([("Lima", 30)], [("other or cut off", 70)])
    assert answer_bars([], 1.0) == ([], [("cut off", 100)])


@given(st.lists(st.floats(0.001, 1), min_size=3, max_size=10), st.booleans())
def test_whole_percents_add_up_to_100_and_stay_near_the_truth(weights, with_rest):
    *named, cut_off = (100 * one / sum(weights) for one in weights[with_rest:])
    bars, rest = answer_bars([Share("a", one) for one in named], cut_off / 100)
    assert sum(share for _, share in bars + rest) == 100
    assert [share for _, share in bars] == pytest.approx(named, abs=1)


def test_one_point_is_singular_and_zero_has_no_sign():
    assert METRICS["skill"].phrase(Estimate(0.011, -0.001, 0.03, 9), difference=True) == "1 point (0 to 3)"


@settings(max_examples=8)
@given(st.text(min_size=1), st.integers(1, 40), st.integers(0, 12))
def test_the_screen_holds_any_text_and_counts_the_warnings_that_do_not_fit(text, repeats, warnings):
    results, questions = run_of("no interval")
    results, questions = results.model_copy(deep=True), [one.model_copy(deep=True) for one in questions]
    text = f"[/]東京\x1b[2J\n{text}" * repeats
    results.warnings = [text] * warnings
    for question in questions:
        question.question = question.outcomes["main/dpo"].summary.text = text
        question.sampled = [Share(text, 10)] * 8
    shown = text_of(results, questions)
    assert "\x1b" not in shown
    counted = [int(line.split()[-3][:-1]) for line in shown.split("\n") if line.startswith("Warnings that did not")]
    assert ("\nWarning:" in shown) == bool(warnings)
    assert shown.count("\nWarning:") + sum(counted) == warnings


@pytest.mark.parametrize("folder", ["runs/mine", "-my run's $HOME", "/data/" + "a long folder/" * 9 + "run"])
def test_a_shell_reads_the_printed_commands_as_they_are_meant(folder):
    results, questions = run_of("worked")
    printed = text_of(results, questions, Path(folder)).partition("\nNext:\n")[2]
    script = f"reflectune() {{ printf '%s\\n' \"$@\" ''; }}\n{printed}"
    read = subprocess.run(["sh", "-c", script], capture_output=True, text=True, check=True).stdout
    steps = next_steps(results, conclude(results), Path(folder))
    words = [one.split("\n") for one in read.strip().split("\n\n")]
    assert words == [one.typed_in(Path.cwd()) for one in steps]
    assert Path(words[1][1]) == Path(folder)
    assert not words[1][1].startswith("-")
