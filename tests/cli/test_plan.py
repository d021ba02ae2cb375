"""A stage runs what it lacks, and what would fail late is refused before any work."""

import json
import os
import shutil
import sysconfig

import pytest
import torch

from reflectune import pipeline
from reflectune.common import UserError
from reflectune.store.manifest import load_recipe, read_manifest
from reflectune.store.run import Run
from tests.runs import brief_recipe, cli, exact_recipe

ONCE = {"max_steps": 1}


def plan(recipe, *stages, **overrides):
    run = Run(load_recipe(recipe, {key.replace("__", "."): value for key, value in overrides.items()}))
    return " ".join(pipeline.planned_stages(run, stages or None))


@pytest.fixture(scope="module")
def empty(tmp_path_factory):
    return exact_recipe(tmp_path_factory.mktemp("empty"), 12)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    assert cli("dpo", "--config", exact_recipe(folder, 12, sample={"max_new_tokens": 4}, sft=ONCE, dpo=ONCE)) is None
    return folder / "run"


@pytest.mark.parametrize(
    ("stage", "overrides", "expected"),
    [
        ("sample", {}, "sample"),
        ("sft", {}, "sample summarize sft"),
        ("pairs", {}, "sample summarize sft pairs"),
        ("dpo", {}, "sample summarize sft pairs dpo"),
        ("grpo", {}, "sample summarize sft grpo"),
        ("sweep", {}, "sample sweep"),
        ("dpo", {"stages": ["sample"]}, "sample summarize sft pairs dpo"),
        ("dpo", {"dpo__start": "main/sft"}, "sample summarize sft pairs dpo"),
        ("dpo", {"dpo__start": "base"}, "sample summarize pairs dpo"),
        ("dpo", {"stages": ["sample", "summarize", "pairs", "dpo"]}, "sample summarize pairs dpo"),
        (None, {"stages": ["pairs", "dpo"]}, "sample summarize sft pairs dpo"),
        (None, {"stages": ["sft", "dpo"]}, "sample summarize sft pairs dpo"),
        (None, {"stages": ["sample", "grpo"]}, "sample grpo"),
    ],
)
def test_the_plan_for_an_empty_folder(empty, stage, overrides, expected):
    assert plan(empty, *filter(None, [stage]), **overrides) == expected


def test_dpo_on_an_empty_folder_starts_from_sft_and_a_change_redoes_only_what_it_touches(trained):
    assert list(read_manifest(trained)["variants"]["main"]["stages"]) == ["sample", "summarize", "sft", "pairs", "dpo"]
    assert json.loads((trained / "adapters/main/dpo/result.json").read_text())["start"] == "main/sft"
    assert plan(trained, "dpo") == plan(trained, "dpo", variant="b", dpo__beta=0.5) == "dpo"
    assert plan(trained, "dpo", variant="b", pairs__margin=1e-4) == "pairs dpo"
    assert plan(trained, "dpo", variant="b", sft__learning_rate=0.1) == "sft pairs dpo"
    assert plan(trained, "sft", variant="b", summarize__shuffle_shares=True) == "summarize sft"
    assert plan(trained, "report") == "sweep report"


def test_a_plan_says_which_setting_differs(trained):
    run = Run(load_recipe(trained, {"sample.floor": 0.1}))
    assert "floor was 0.02, is now 0.1" in pipeline.plan_text(run, pipeline.planned_stages(run, ["summarize"]))


def test_an_adapter_in_the_way_is_said_before_any_sampling(trained):
    before = set(trained.rglob("*"))
    assert "main/sft was trained with other settings" in cli("dpo", trained, "--sample.temperature", 0.5)
    assert set(trained.rglob("*")) == before


def test_a_dpo_that_began_from_the_base_gets_no_sft_afterwards(tmp_path):
    recipe = brief_recipe(tmp_path, 8, dpo=ONCE)
    assert cli("dpo", "--config", recipe, "--dpo.start", "base") is None
    assert plan(recipe, "dpo") == "dpo"
    shutil.rmtree(tmp_path / "run/adapters/main/dpo/final")
    assert plan(recipe, "dpo") == "dpo"


@pytest.mark.parametrize(("absent", "said"), [("compiler", "a C compiler"), ("headers", "Python's headers")])
def test_a_gpu_without_what_triton_needs_is_refused_at_once(empty, trained, tmp_path, monkeypatch, absent, said):
    runs = [Run(load_recipe(*one)) for one in ([empty], [empty, {"sft.loss": "cross_entropy"}], [trained])]
    assert pipeline.planned_stages(runs[0], ["dpo"])  # a CPU needs neither
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(pipeline, "find_spec", lambda name: name == "triton")
    monkeypatch.setenv("CC", str(tmp_path / "cc") if absent == "compiler" else shutil.which("sh"))
    monkeypatch.setattr(sysconfig, "get_path", lambda *_: str(tmp_path))
    if absent != "headers":
        (tmp_path / "Python.h").touch()
    for run, stage in zip(runs, ("dpo", "sft"), strict=False):
        with pytest.raises(UserError, match=f"{stage} needs {said}"):
            pipeline.planned_stages(run, [stage])
    assert pipeline.planned_stages(runs[0], ["sft"])  # the share loss does without Triton
    assert pipeline.planned_stages(runs[2], ["dpo"])  # which is finished


@pytest.mark.parametrize(
    ("words", "environment", "said"),
    [
        ([], {"ACCELERATE_USE_FSDP": "true"}, "FSDP is not supported"),
        (["--launcher", "zero9"], {}, "one of ddp, multi_node"),
        (["--launcher", "multi_node"], {}, "accelerate launch --config_file"),
        (["--launcher", "zero2"], {"WORLD_SIZE": "1"}, "leave --launcher out"),
    ],
)
def test_a_launch_that_cannot_train_is_refused_at_once(empty, monkeypatch, words, environment, said):
    monkeypatch.setattr(os, "environ", os.environ | environment)
    assert said in cli("dpo", "--config", empty, *words)
