"""Made-up runs whose quality is known: the conclusion that each gets, and the screen that ends it."""

import functools
import shlex
import subprocess
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reflectune.report.conclusion import conclude, lead_over, questions_needed
from reflectune.report.overview import answer_bars, examples, next_steps, screen
from reflectune.report.tables import result_tables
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
    lines = screen(results, questions, folder, str(folder / "report/index.html"))
    assert len(lines) <= 40
    assert max(line.cell_len for line in lines) <= 100
    text = "\n".join(line.plain for line in lines)
    assert len(text.split("\n")) == len(lines)
    return text


@pytest.mark.parametrize("name", RUNS)
def test_each_run_gets_its_conclusion_three_examples_and_commands(name):
    results, questions = run_of(name)
    text = text_of(results, questions)
    assert results.verdict.startswith(RUNS[name][1])
    assert text.startswith(RUNS[name][1])
    assert text.count("In which city") == 3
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
    results = run_of("worked")[0].model_copy(deep=True)
    poor = run_of("like length")[0]
    results.systems.append(System(name="mean", kind="seeds", seeds=["main/dpo", "b/dpo"]))
    results.subject = "mean"
    for own, others in ((results.figures, poor.figures), (results.comparisons, poor.comparisons)):
        own += [one.model_copy(update={"system": "mean"}) for one in others if one.system == "main/sft"]
    assert conclude(results).kind == "style"
    assert "averaged over 2 seeds" in conclude(results).evidence


def test_seeds_that_disagree_call_for_more_seeds_and_not_for_more_questions():
    results = run_of("worked")[0].model_copy(deep=True)
    results.systems.append(System(name="main/dpo-seeds", kind="seeds", seeds=["main/dpo", "main/dpo-seed1"]))
    results.subject = "main/dpo-seeds"
    wide = {"system": results.subject, "low": -0.2, "high": 0.8, "verdict": "cannot be told apart"}
    for own in (results.figures, results.comparisons):
        own += [one.model_copy(update=wide) for one in own if one.system == "main/dpo"]
    assert conclude(results).headline.startswith("Too few seeds")
    assert "dpo.seeds" in conclude(results).advice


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
    question = run_of("tiny")[1][0].model_copy(update={"sampled": [Share("Lima", 30)], "cut_off": 0.5})
    assert answer_bars(question) == [("Lima", 30), ("other answers", 20), ("cut off", 50)]
    assert answer_bars(question.model_copy(update={"cut_off": None})) == [("Lima", 30), ("other or cut off", 70)]
    assert answer_bars(question.model_copy(update={"sampled": [], "cut_off": 1.0})) == [("cut off", 100)]


def test_a_difference_keeps_its_metrics_own_sign_and_unit():
    results = run_of("worked")[0].model_copy(deep=True)
    closer = {"metric": "total_variation", "value": 0.2, "low": 0.1, "high": 0.25, "verdict": "better"}
    results.comparisons = [results.comparisons[0].model_copy(update=closer)]
    (table,) = (one for one in result_tables(results) if one.title.startswith("Paired"))
    assert table.rows[0][1:] == ["total variation", "-20 points (-25, -10)", "better"]


def test_a_pair_of_confidences_reads_the_same_whichever_was_stored_first():
    results = run_of("worked")[0].model_copy(deep=True)
    stored = {"metric": "brier", "value": 0.02, "low": 0.01, "high": 0.04, "verdict": "better"}
    pairs = ({"method": "eagle_calibrated", "against": "first"}, {"method": "second", "against": "eagle_calibrated"})
    results.comparisons = [results.comparisons[0].model_copy(update=stored | pair) for pair in pairs]
    (table,) = (one for one in result_tables(results) if "against others" in one.title)
    assert table.rows == [
        ["first", "Brier", "-0.020 (-0.040, -0.010)", "better"],
        ["second", "Brier", "0.020 (0.010, 0.040)", "worse"],
    ]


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
    counted = [int(line.split()[0]) for line in shown.split("\n") if line.endswith(": see Details.")]
    assert shown.count("\nWarning:") + sum(counted) == warnings


@pytest.mark.parametrize("folder", ["runs/mine", "-my run's $HOME", "/data/" + "a long folder/" * 9 + "run"])
def test_a_shell_reads_the_printed_commands_as_they_are_meant(folder):
    results, questions = run_of("worked")
    printed = text_of(results, questions, Path(folder)).partition("\nNext:\n")[2]
    script = f"reflectune() {{ printf '%s\\n' \"$@\" ''; }}\n{printed}"
    read = subprocess.run(["sh", "-c", script], capture_output=True, text=True, check=True).stdout
    steps = next_steps(results, conclude(results), Path(folder))
    assert [one.split("\n") for one in read.strip().split("\n\n")] == [shlex.split(one.command)[1:] for one in steps]
    assert Path(steps[1].words[1]) == Path(folder)
    assert not steps[1].words[1].startswith("-")
