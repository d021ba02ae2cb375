"""A dry run's counts, against the records that a real run then leaves in its folder."""

import json
import re
import shutil
from collections import Counter

import pytest
import torch

import reflectune
from reflectune.cli import trial
from reflectune.cli.dry_run import dry_run
from reflectune.store.manifest import load_recipe
from tests.runs import brief_recipe, cli, exact_recipe

EVERY_CONFIDENCE = ["eagle", "adapter_eagle", "self_consistency", "p_true", "likelihood", "csl", "stated", "probe"]
SHORT = {"sample": {"max_new_tokens": 4}, "sft": {"max_steps": 2, "save_steps": 1}, "dpo": {"max_steps": 1}}
RECIPES = {
    "reflections": (
        exact_recipe,
        {
            **SHORT,
            "summarize": {"baselines": ["cot", "few_shot"]},
            "pairs": {"limit": 4, "all_clozes": True},
            "sweep": {"confidences": [*EVERY_CONFIDENCE, "answer_entropy"], "finalists": 2, "judge_limit": 2},
        },
    ),
    "summaries of their own answers": (
        brief_recipe,
        {
            **SHORT,
            "stages": ["sample", "summarize", "sft", "sweep"],
            "summarize": {"baselines": ["sample_and_summarize"]},
            "sweep": {"target": "own", "snapshots": False, "confidences": ["self_consistency", "csl"]},
        },
    ),
    "confidences alone": (
        exact_recipe,
        {"stages": ["sample", "sweep"], "sweep": {"columns": ["confidence"], "confidences": EVERY_CONFIDENCE}},
    ),
    "whole replies": (
        exact_recipe,
        {
            "stages": ["sample", "summarize", "sft", "sweep"],
            "summarize": {"final_answers": True},
            "sweep": {"columns": ["shares", "confidence"], "snapshots": False, "confidences": ["adapter_eagle"]},
        },
    ),
}


def counted(printed):
    """Return the sums over the stages, and the kinds that are only bounded."""
    counts, bounded = Counter(), set()
    calls = printed.partition("Model calls\n")[2].partition("\n\n")[0]
    for bound, count, kind in re.findall(r"(at most |about )?(\d[\d,]*) ([a-z ]+)", calls):
        counts[kind] += int(count.replace(",", ""))
        bounded |= {kind} if bound else set()
    return counts, bounded


def made(run):
    def records(*patterns):
        files = (path for pattern in patterns for path in run.glob(f"{pattern}-*/records.jsonl"))
        return [json.loads(line) for path in files for line in path.read_text().splitlines()]

    sets = (f"samples/{name}" for name in ("greedy", "teacher", "conditioning", "held_out"))
    derived = records("confidence/self_consistency", "confidence/stated")
    own = sum(len(one["summaries"]) for one in records("summaries/basic"))
    return Counter(
        {
            "answers": sum(len(one["answers"]) for one in records(*sets)),
            "enumerations": len(records("samples/likely")),
            "readings": len(records("samples/readings")),
            "summaries": own + len(records("summaries/prompted")),
            "rare answers": len(records("samples/forced")),
            "scores": len(scores := records("scores/selfreflect")),
            "judged questions": len({one["key"].partition("-")[0] for one in scores}),
            "ratings": len(records("confidence/*")) - len(derived),
            "steps": sum(json.loads(path.read_text())["steps"] for path in run.glob("adapters/*/*/result.json")),
        }
    )


def check_counts(printed, run):
    (counts, bounded), real = counted(printed), made(run)
    assert not bounded & {"answers", "enumerations", "summaries", "ratings", "judged questions"}
    exact = {*counts, *real} - bounded
    assert {kind: counts[kind] for kind in exact} == {kind: real[kind] for kind in exact}
    assert [kind for kind in bounded if real[kind] > counts[kind]] == []


@pytest.mark.parametrize("name", RECIPES)
def test_the_counts_are_those_of_the_real_run(tmp_path, monkeypatch, capsys, name):
    monkeypatch.setattr("reflectune.stats.intervals.RESAMPLES", 20)
    make, sections = RECIPES[name]
    recipe = make(tmp_path, 10, **sections)
    assert cli("run", "--config", recipe, "--dry-run") is None
    printed = capsys.readouterr().out
    assert not (tmp_path / "run").exists()
    for stage in load_recipe(recipe).stages:
        assert re.search(rf"^  {stage}: (\d+ \w+, \d+\.\d GB|no calls)$", printed, re.MULTILINE), printed

    assert cli("run", "--config", recipe) is None
    check_counts(printed, tmp_path / "run")
    again, _ = counted(
        dry_run(load_recipe(recipe), ["sample", "sft"] if "  sft: " in printed else ["sample"], trial=False)
    )
    assert not again


@pytest.mark.parametrize("name", ["selfreflect-paper", "eagle-paper"])
def test_the_counts_of_a_papers_recipe_are_those_of_all_its_models(tmp_path, monkeypatch, name):
    monkeypatch.setattr("reflectune.stats.intervals.RESAMPLES", 20)
    monkeypatch.setattr("reflectune.report.plots.all_plots", lambda *_: [])
    brief_recipe(tmp_path, 6)
    models = [str(tmp_path / "policy"), str(shutil.copytree(tmp_path / "policy", tmp_path / "twin"))]
    small = {
        "run_dir": str(tmp_path / "run"),
        "models": models,
        "judge.model": str(tmp_path / "judge"),
        "questions.sets": [{"source": str(tmp_path / "q.jsonl"), "use": "test"}],
        "sample": {"teacher": 3, "conditioning": 2, "held_out": 2, "max_new_tokens": 8, "examples": False},
        "summarize.max_new_tokens": 4,
    }
    printed = dry_run(load_recipe(name, small), trial=False).split("Plan for")[1:]
    reflectune.run(name, small)
    folders = [tmp_path / "run/models" / re.match(r" \S+/models/(\S+):", one)[1] for one in printed]
    assert len(folders) == 2
    for text, folder in zip(printed, folders, strict=True):
        check_counts(text, folder)


@pytest.mark.parametrize("stage", ["dpo", "grpo", "explain"])
def test_a_stage_has_a_dry_run_of_itself_and_of_what_it_lacks(tmp_path, capsys, stage):
    explain = {"words_tokens": 4, "chain_tokens": 4}
    recipe = exact_recipe(tmp_path, 10, nli={"model": str(tmp_path / "judge")}, explain=explain)
    assert cli(stage, "--config", recipe, "--dry-run") is None
    timed = re.findall(r"^  (\w+): .* GB$", capsys.readouterr().out, re.MULTILINE)
    assert timed[-1] == stage and ("sft" in timed) == (stage != "explain")
    assert not (tmp_path / "run").exists()


def test_no_trial_downloads_weights_or_calls_a_server_and_one_that_runs_out_of_memory_says_so(tmp_path, monkeypatch):
    recipe = brief_recipe(tmp_path, 8, stages=["sample", "summarize", "sft"])

    def too_large(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(trial.Trial, "train", too_large)
    assert "sft: out of memory" in dry_run(load_recipe(recipe))
    served = load_recipe(recipe, {"policy.server.url": "http://127.0.0.1:1/v1"})
    monkeypatch.setattr("reflectune.inference.manager.Server", lambda *_: pytest.fail("the server was called"))
    assert dry_run(served).endswith("is behind a server.")
    (tmp_path / "policy/model.safetensors").unlink()
    assert "is not here yet" in dry_run(load_recipe(recipe))
