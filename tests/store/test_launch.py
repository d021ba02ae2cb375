"""`reflectune run` starts itself on every visible GPU. CPU processes stand in for those."""

import json
import logging
import os
import subprocess
import sys

import pytest
import torch

from reflectune import pipeline as launch
from reflectune.common import UserError
from reflectune.inference import loading as gpus
from reflectune.store.manifest import load_recipe
from tests.launching import ENVIRONMENT, history
from tests.runs import cli, exact_recipe


@pytest.fixture(autouse=True)
def unlaunched(monkeypatch):
    for name in ("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ACCELERATE_MIXED_PRECISION"):
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize(
    ("visible", "asked", "environment", "overrides", "expected"),
    [
        (0, None, {}, {}, 1),
        (1, None, {}, {}, 1),
        (8, None, {}, {}, 8),
        (8, 1, {}, {}, 1),
        (8, 4, {}, {}, 4),
        (0, 2, {}, {}, 2),
        (8, 4, {"WORLD_SIZE": "4"}, {}, 1),
        (8, None, {"ACCELERATE_MIXED_PRECISION": "no"}, {}, 1),
        (8, None, {}, {"judge.device_map": "auto"}, 1),
        (8, None, {}, {"policy.server.url": "http://127.0.0.1:1/v1"}, 1),
        (8, 2, {}, {"policy.server.url": "http://127.0.0.1:1/v1"}, 2),
    ],
)
def test_the_number_of_processes(monkeypatch, visible, asked, environment, overrides, expected):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: visible)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert launch.process_count(load_recipe(None, overrides), asked) == expected


@pytest.mark.parametrize("asked", [0, 3])
def test_an_impossible_number_is_refused(monkeypatch, asked):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with pytest.raises(UserError, match="--processes"):
        launch.process_count(load_recipe(), asked)


@pytest.mark.parametrize(("processes", "lines"), [(1, ["7 of 8"]), (6, ["2 of 8"]), (8, [])])
def test_idle_gpus_are_logged_once(monkeypatch, caplog, processes, lines):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(processes))
    gpus.log_idle_gpus.cache_clear()
    with caplog.at_level(logging.INFO, "reflectune"):
        gpus.log_idle_gpus()
        gpus.log_idle_gpus()
    assert [message[:6] for message in caplog.messages] == lines


@pytest.mark.parametrize(
    ("stage", "given", "processes", "each"),
    [
        ("sft", (16, 1), 8, (2, 1)),
        ("sft", (4, 2), 1, (4, 2)),
        ("dpo", (4, 6), 2, (4, 3)),
        ("dpo", (4, 5), 2, (2, 5)),  # never more at a time than the recipe allows
        ("sft", (8, 1), 3, (3, 1)),  # the next multiple
        ("sft", (1, 1), 8, (1, 1)),
        ("grpo", (8, 1), 3, (8, 1)),  # which must hold whole groups of 8 summaries
    ],
)
def test_the_processes_that_run_starts_share_the_recipes_batch(stage, given, processes, each):
    keys = ("per_device_train_batch_size", "gradient_accumulation_steps")
    recipe = load_recipe(None, {stage: dict(zip(keys, given, strict=True))})
    shared = getattr(recipe, stage).shared_among(processes)
    assert tuple(getattr(shared, key) for key in keys) == each


def test_a_dry_run_counts_the_same_steps_on_any_number_of_processes(tmp_path, capsys):
    recipe = exact_recipe(tmp_path, stages=["sample", "summarize", "sft"])
    for processes in (1, 4):
        assert cli("run", "--config", recipe, "--dry-run", "--no-trial", "--processes", processes) is None
        assert "sft: at most 5 steps\n" in capsys.readouterr().out  # 17 rows, 4 at a time


@pytest.mark.slow
@pytest.mark.distributed
def test_two_processes_take_the_steps_of_one_and_their_failure_is_the_commands_own(tmp_path):
    """DPO's start does not exist, so the launch samples and trains, and then fails."""
    sections = {"questions": {"dev_share": 0, "test_share": 0}, "sample": {"max_new_tokens": 4}}
    sections["dpo"] = {"start": "main/absent"}
    recipe = exact_recipe(tmp_path, 8, stages=["sample", "summarize", "sft", "pairs"], **sections)
    environment = os.environ | ENVIRONMENT | {"CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", "reflectune", "run", "--config", recipe, "--processes", "2"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 1 and "Starting 2 processes" in done.stderr, done.stderr
    assert "no adapter main/absent" in done.stderr and "Traceback" not in done.stderr, done.stderr

    assert "no adapter main/absent" in cli("run", "--config", recipe, "--run_dir", tmp_path / "alone")
    two, one = (
        {p.parent.name: p.read_text() for p in tmp_path.glob(f"{name}/samples/greedy-*/records.jsonl")}
        for name in ("run", "alone")
    )
    assert len(two) == 1 and two == one
    result = json.loads((tmp_path / "run/adapters/main/sft/result.json").read_text())
    assert (result["processes"], result["global_batch_size"], result["steps"]) == (2, 4, 2)
    assert history(tmp_path / "run", "sft") == pytest.approx(history(tmp_path / "alone", "sft"), abs=1e-3)
