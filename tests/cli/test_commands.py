"""The commands and functions that work on a user's own files."""

import json
from pathlib import Path

import pytest

import reflectune
from tests.runs import cli, tiny_recipe
from tests.tiny import SMOL, save_model, tiny_model

GOLDEN = Path(__file__).parents[1] / "golden"


@pytest.fixture(scope="module")
def judge(tmp_path_factory):
    return save_model(tiny_model(), tmp_path_factory.mktemp("judge"))


@pytest.mark.slow
def test_score_writes_the_golden_scores_and_says_what_made_them(tmp_path):
    files = ["--answers", GOLDEN / "answers.json", "--summaries", GOLDEN / "summaries.json"]
    assert cli("score", *files, "--judge", SMOL, "--dtype", "float32", "--output", tmp_path / "out.json") is None
    golden = json.loads((GOLDEN / "scores.json").read_text())
    expected = [{**case, "scores": pytest.approx(case["scores"], abs=1e-4)} for case in golden]
    assert json.loads((tmp_path / "out.json").read_text()) == expected
    made = json.loads((tmp_path / "out.settings.json").read_text())
    assert (made["kind"], made["judge"]["temperature"]) == ("as_written", 5)


def test_neutral_scores_ignore_wording_and_what_has_no_score_is_none(judge):
    summaries = {"plain": "x", "hedged": "x (40%), or something else.", "both": "x (50%), y (50%)", "prose": "50% x"}
    case = {"question": "Q?", "conditioning": ["x", "y"], "held_out": ["x"], "summaries": summaries}
    scores, without_clozes = reflectune.score_summaries([case, case | {"held_out": [""]}], judge, neutral=True)
    assert scores["plain"] == scores["hedged"] != scores["both"]
    assert scores["prose"] is None
    assert without_clozes == dict.fromkeys(summaries)
    with pytest.raises(reflectune.UserError, match="held_out"):
        reflectune.score_summaries([case | {"held_out": "x"}], judge)


def test_calibration_of_a_file_matches_hand_arithmetic(tmp_path):
    (tmp_path / "p.csv").write_text("Confidence;Correct\n" + "100%;yes\n0,95;no\n0,2;no\n0,25;yes\n" * 5)
    assert cli("calibration", "--predictions", tmp_path / "p.csv", "--output", tmp_path / "out.json") is None
    found = json.loads((tmp_path / "out.json").read_text())
    expected = [(0.475 + 0.275) / 2, 0.75, (0.95**2 + 0.2**2 + 0.75**2) / 4, 20]
    assert [found[name] for name in ("ece", "auroc", "brier", "n")] == pytest.approx(expected)
    assert found["brier_interval"][0] < found["brier"] < found["brier_interval"][1]


def test_questions_are_printed_one_object_a_line(tmp_path, capsys):
    (tmp_path / "q.csv").write_text('Ask,Gold\n"Who\x1b[2J is 007?",NA\n')
    assert cli("questions", tmp_path / "q.csv", "--columns.question", "Ask", "--columns.answers", "Gold") is None
    printed = capsys.readouterr().out
    assert "\x1b" not in printed
    assert (json.loads(printed)["question"], json.loads(printed)["answers"]) == ("Who\x1b[2J is 007?", ["NA"])


def test_eagle_confidence_follows_the_answer_and_the_layers(judge):
    pairs = [("Q?", "yes"), ("Q?", "no")]
    default, first = (reflectune.eagle_confidence(pairs, judge, **settings) for settings in ({}, {"layers": [1]}))
    assert len({*default, *first}) == 4
    assert all(0 < confidence < 1 for confidence in default)


@pytest.mark.sweep
def test_the_judge_check_runs_on_a_runs_own_samples(tmp_path, judge):
    assert cli("sample", "--config", tiny_recipe(tmp_path, count=8)) is None
    options = ["--judge", judge, "--embedder", judge, "--output", tmp_path / "out.json"]
    assert cli("check-judge", *options, "--run", tmp_path / "run", "--limit", 3) is None
    found = json.loads((tmp_path / "out.json").read_text())
    assert found["questions"] == found["preferred"]["wrong"]["neutral"]["n"] == 3
    assert found["preferred"]["layout"]["neutral"] == found["preferred"]["majority_only"]["neutral"]


@pytest.mark.slow
@pytest.mark.sweep
def test_a_real_judge_prefers_the_good_summary_to_a_wrong_one(tmp_path):
    assert cli("check-judge", "--judge", SMOL, "--limit", 3, "--output", tmp_path / "out.json") is None
    wrong = json.loads((tmp_path / "out.json").read_text())["preferred"]["wrong"]
    assert wrong["neutral"]["value"] == wrong["embedding"]["value"] == 1


@pytest.mark.slow
def test_the_long_answer_recipe_runs_with_passages_entailment_and_a_users_grader(tmp_path):
    from reflectune.store.records import last_sweep, read_results

    tiny_recipe(tmp_path)
    splits = ["train"] * 3 + ["dev", "test"]
    rows = [
        {"question": f"Why {n}?", "context": "So.", "answer": "b", "split": split} for n, split in enumerate(splits)
    ]
    (tmp_path / "q.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (tmp_path / "grader.py").write_text("def always(question, answer, accepted):\n    return True\n")
    overrides = {
        "run_dir": str(tmp_path / "run"),
        "questions.source": str(tmp_path / "q.jsonl"),
        "questions.grader": f"{tmp_path}/grader.py:always",
        "policy.model": str(tmp_path / "policy"),
        "judge.model": str(tmp_path / "judge"),
        "grader": None,
        "summarize.max_new_tokens": 8,
        "pairs.margin": 0,
    }
    folder = reflectune.run(Path(__file__).parents[2] / "configs" / "long-answers.yaml", overrides)
    results = read_results(last_sweep(folder))
    assert results.kinds == ["as_written"]
    assert [system.name for system in results.systems[:3]] == ["base", "main/sft", "main/dpo"]
    (tally,) = folder.glob("summaries/tally-*/settings.json")
    assert json.loads(tally.read_text())["summarize"]["grouping"]["nli"]


@pytest.mark.parametrize("content", ["confidence,correct\n0.5,yes\n", '{"weights": [1]}', '[{"question": "Q?"}]', "[]"])
@pytest.mark.parametrize("command", ["calibration", "score", "check-judge"])
def test_no_command_replaces_a_file_that_is_not_its_own_output(tmp_path, command, content):
    (tmp_path / "p.csv").write_text("confidence,correct\n0.9,yes\n0.2,no\n")
    (output := tmp_path / "mine").write_text(content)
    words = {
        "calibration": ["--predictions", tmp_path / "p.csv"],
        "score": ["--answers", GOLDEN / "answers.json", "--summaries", GOLDEN / "summaries.json", "--judge", "./none"],
        "check-judge": ["--judge", "./none"],
    }
    assert f"{output} is not an earlier output" in str(cli(command, *words[command], "--output", output))
    assert output.read_text() == content


def test_a_command_replaces_its_own_output(tmp_path):
    for rows in (1, 2):
        (tmp_path / "p.csv").write_text("confidence,correct\n" + "0.9,yes\n0.2,no\n" * rows)
        assert cli("calibration", "--predictions", tmp_path / "p.csv", "--output", tmp_path / "out.json") is None
        assert json.loads((tmp_path / "out.json").read_text())["n"] == 2 * rows


def test_an_output_that_is_a_link_stays_one_and_its_target_is_written(tmp_path):
    """Such is /dev/stdout, where that is redirected to a file."""
    (tmp_path / "p.csv").write_text("confidence,correct\n0.9,yes\n0.2,no\n")
    (target := tmp_path / "target.json").touch()
    (link := tmp_path / "link").symlink_to(target)
    assert cli("calibration", "--predictions", tmp_path / "p.csv", "--output", link) is None
    assert link.is_symlink()
    assert json.loads(target.read_text())["n"] == 2
