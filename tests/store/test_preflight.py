"""What is said before any work, and a run folder used from another directory."""

import shutil
from pathlib import Path

import pytest

from reflectune.store.manifest import load_recipe
from reflectune.store.records import last_sweep, read_results
from tests.runs import brief_recipe, cli, exact_recipe

EVALUATING = ["sample", "summarize", "sweep"]


@pytest.mark.parametrize(
    ("options", "said", "advice"),
    [
        (
            {"questions.test_share": 0.99, "questions.dev_share": 0},
            "sft has no training q",
            "lower questions.test_share",
        ),
        (
            {"questions.test_share": 0, "questions.dev_share": 0},
            "no questions to evaluate",
            "raise questions.test_share",
        ),
        ({"questions.test_share": 0, "sweep.splits": "[test]"}, "no questions to evaluate", "set sweep.splits"),
        ({"questions": "{sets: [{source: q.jsonl, use: eval}]}"}, "sft has no training q", "a set with use: train"),
        ({"questions": "{sets: [{source: q.jsonl, use: train}]}"}, "no questions to evaluate", "a set with use: eval"),
    ],
)
def test_a_split_without_questions_is_said_before_any_work(tmp_path, monkeypatch, options, said, advice):
    monkeypatch.chdir(tmp_path)
    error = cli("run", "--config", brief_recipe(tmp_path, 8), *(f"--{key}={value}" for key, value in options.items()))
    assert said in error and advice in error
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("name", ["nowhere.py:f", "mine.py:absent", "broken.py:f"])
@pytest.mark.parametrize(
    "option",
    [
        "--sweep.confidences=[eagle, '{}']",
        "--summarize.baselines=['{}']",
        "--summarize.teacher={}",
        "--questions.grader={}",
        "--sft.loss={}",
        "--stages=[sample, summarize, '{}']",
    ],
)
def test_a_plugin_that_does_not_load_is_said_before_any_work(tmp_path, monkeypatch, option, name):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text("")
    Path("broken.py").write_text("def f(:")
    Path("q.jsonl").write_text("".join(f'{{"question": "Item {number}?"}}\n' for number in range(40)))
    assert name.partition(":")[0] in cli("run", "--questions.source=q.jsonl", "--run_dir=run", option.format(name))
    assert not Path("run").exists()


def test_a_judge_is_needed_only_where_it_judges(tmp_path):
    recipe = exact_recipe(tmp_path, 8, judge={"model": "./nowhere"}, stages=EVALUATING)
    assert "nowhere" in cli("run", "--dry-run", "--config", recipe)
    assert cli("run", "--dry-run", "--no-trial", "--config", recipe, "--sweep.columns=[shares, accuracy]") is None
    assert "nowhere" in cli(
        "run", "--dry-run", "--config", recipe, "--sweep.columns=[accuracy]", "--questions.grader=model"
    )


def test_a_run_folder_finds_its_files_from_another_directory_and_a_copy_finds_its_own(tmp_path, monkeypatch):
    project = tmp_path / "project"
    recipe = brief_recipe(project, 8, stages=EVALUATING, sweep={"columns": ["shares", "accuracy"]})
    monkeypatch.chdir(project)
    Path("mine.py").write_text("def right(question, answer, accepted):\n    return True\n")
    relative = ["--questions.source=q.jsonl", "--policy.model=policy", "--questions.grader=mine.py:right"]
    assert cli("run", "--config", recipe, "--run_dir=run", *relative) is None
    assert load_recipe("run").questions.source == "q.jsonl"
    copy = shutil.copytree(project, tmp_path / "copy")
    (copy / "mine.py").write_text("def right(question, answer, accepted):\n    return False\n")
    moved = shutil.copytree(project / "run", tmp_path / "far" / "away")

    monkeypatch.chdir(tmp_path)
    Path("q.jsonl").write_text('{"question": "Another project\'s?"}\n')
    for folder, accuracy in ((project / "run", 1), (copy / "run", 0), (moved, 1)):
        assert cli("sweep", folder.relative_to(tmp_path)) is None
        assert read_results(last_sweep(folder)).figure("base", "accuracy").value == accuracy
