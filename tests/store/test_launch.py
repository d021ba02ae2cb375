"""`reflectune run` starts itself on every visible GPU. CPU processes stand in for those."""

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
from tests.launching import ENVIRONMENT
from tests.runs import brief_recipe, cli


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
    monkeypatch.setattr(gpus, "visible_gpus", lambda: 8)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(processes))
    gpus.log_idle_gpus.cache_clear()
    with caplog.at_level(logging.INFO, "reflectune"):
        gpus.log_idle_gpus()
        gpus.log_idle_gpus()
    assert [message[:6] for message in caplog.messages] == lines


@pytest.mark.slow
@pytest.mark.distributed
def test_two_gpus_get_two_processes_whose_failure_is_the_commands_own(tmp_path):
    """The `dpo` stage has no pairs, so the launch samples, and then fails."""
    recipe = brief_recipe(tmp_path, 12, stages=["sample", "dpo"], dpo={"start": "base"})
    code = "from reflectune import cli; cli.main()"
    environment = os.environ | ENVIRONMENT | {"CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-c", code, "run", "--config", recipe, "--processes", "2"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 1 and "Starting 2 processes" in done.stderr, done.stderr
    assert "reflectune pairs" in done.stderr and "Traceback" not in done.stderr, done.stderr

    assert cli("sample", "--config", recipe, "--run_dir", tmp_path / "alone") is None
    two, one = (
        {p.parent.name: p.read_text() for p in tmp_path.glob(f"{name}/samples/*/records.jsonl")}
        for name in ("run", "alone")
    )
    assert len(two) >= 4 and two == one
