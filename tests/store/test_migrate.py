"""A run folder and an export made by each release's own code are reported on, asked and resumed by today's."""

import itertools
import json
import os
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

import reflectune
from reflectune.inference.identity import model_revision
from reflectune.settings.models import ModelSettings
from reflectune.store.manifest import load_recipe, read_manifest
from reflectune.store.records import last_sweep, read_results
from reflectune.store.run import Run
from reflectune.summaries.shares import with_whole_percents
from tests.runs import cli

pytestmark = pytest.mark.slow
COSTLY = ("samples/[!f]*/records.jsonl", "adapters/main/*/*/adapter_model.safetensors")


@pytest.fixture(scope="module", params=["781b985", "f312573"])
def released(request, tmp_path_factory):
    """The folder that holds `swept/run`, `swept/recipe.yaml`, `export` and `replies.json`, and a copy of the run."""
    tree, folder = tmp_path_factory.mktemp("release"), tmp_path_factory.mktemp("released")
    archive = ["git", "archive", "--output", tree / "code.tar", request.param, "src", "tests"]
    if (
        not shutil.which("git")
        or subprocess.run(archive, cwd=Path(__file__).parents[2], capture_output=True).returncode
    ):
        pytest.skip(f"this checkout lacks commit {request.param}")
    shutil.unpack_archive(tree / "code.tar", tree, filter="data")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tree / "src"), str(tree)])}
    command = [sys.executable, Path(__file__).with_name("released_run.py"), folder]
    done = subprocess.run(command, cwd=tree, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    shutil.copytree(folder / "swept/run", folder / "untouched")
    return folder


@pytest.fixture
def run(released, monkeypatch):
    monkeypatch.setattr("reflectune.inference.loading.auto_dtype", lambda: "bfloat16")  # stored scores say otherwise
    shutil.rmtree(released / "swept/run")
    return shutil.copytree(released / "untouched", released / "swept/run")


def costly_files(run):
    """By inode, since an upgrade renames tables."""
    return {path.stat().st_ino: path.read_bytes() for pattern in COSTLY for path in run.glob(pattern)}


def contents(run):
    files = (path for path in run.rglob("*") if path.is_file() and not path.name.endswith(".lock"))
    return {path.relative_to(run): path.read_bytes() for path in files}


def test_its_sweep_is_reported_and_its_adapter_published(run, tmp_path):
    assert cli("report", run) is None
    assert "main/dpo" in (run / "report/index.html").read_text()
    assert cli("publish", run, "--output", tmp_path / "export") is None
    assert (tmp_path / "export/adapter_model.safetensors").is_file()


@pytest.mark.parametrize("adapter", ["export", "untouched/adapters/main/dpo"])
def test_its_adapters_reply_as_they_did(released, adapter):
    reflector = reflectune.load(released / adapter, base=released / "swept/policy", dtype="float32")
    for then in json.loads((released / "replies.json").read_text()):
        now = reflector.ask(then["question"])
        said = (with_whole_percents(then["summary"]), then["answer"], then.get("calibrated", True))
        assert (now.summary, now.answer, now.calibrated) == said
        for name in ("confidence", "eagle", "combined"):
            assert getattr(now, name) == pytest.approx(then[name], abs=1e-4)


@pytest.mark.parametrize("config", ["recipe.yaml", "run"])
def test_its_run_resumes_without_redoing_a_sample_or_an_adapter(run, config):
    before, then = costly_files(run), read_results(last_sweep(run))
    assert len(before) > 6
    assert cli("run", "--config", run.parent / config) is None
    assert costly_files(run) == before
    assert (run / "adapters/main/dpo/training_set.jsonl").stat().st_size
    now = read_results(last_sweep(run))
    for system in ("main/sft", "main/dpo"):
        for figure in (("accuracy",), ("as_written_gain",), ("auroc", "eagle")):
            assert now.figure(system, *figure).value == pytest.approx(then.figure(system, *figure).value, abs=1e-5)


def test_its_unfinished_run_goes_on_from_its_samples_and_its_sft_adapter(run):
    for folder in (run / "adapters/main/dpo", run / "sweeps", *run.glob("data/dpo-*")):
        shutil.rmtree(folder)
    before = costly_files(run)
    for stage in ("pairs", "dpo"):
        assert cli(stage, run) is None
    assert before.items() <= costly_files(run).items()
    assert (run / "adapters/main/dpo/final/adapter_model.safetensors").is_file()


def test_an_upgrade_that_is_killed_at_any_write_ends_the_same_and_a_second_changes_nothing(run, tmp_path, monkeypatch):
    def upgrade(folder, killed_at=None):
        writes = itertools.count()

        def mortal(move):
            def moving(path, target):
                if next(writes) == killed_at:
                    raise KeyboardInterrupt
                return move(path, target)

            return moving

        with monkeypatch.context() as patch, suppress(KeyboardInterrupt):
            patch.setattr(Path, "replace", mortal(Path.replace))
            patch.setattr(Path, "rename", mortal(Path.rename))
            read_manifest(folder)
        return next(writes)

    whole = shutil.copytree(run, tmp_path / "whole")
    writes, expected = upgrade(whole), contents(whole)
    assert writes > 5 and upgrade(whole) == 0
    for point in range(0, writes, 3):
        folder = shutil.copytree(run, tmp_path / str(point))
        upgrade(folder, point)
        assert json.loads((folder / "manifest.json").read_text())["format"] < 3
        upgrade(folder)
        assert contents(folder) == expected


def test_it_keeps_its_defaults_and_its_recipe_where_none_is_named(run):
    for recipe in (load_recipe(run.parent / "recipe.yaml"), load_recipe(None, {"run_dir": str(run)})):
        assert (recipe.summarize.reflect, recipe.pairs.per_question) == (False, 2)
        assert recipe.policy.model == str(run.parent / "policy")


def test_a_servers_password_and_default_key_go_and_its_samples_stay(run):
    manifest, secret = json.loads((run / "manifest.json").read_text()), "http://bob:PASS@127.0.0.1:1/v1"
    server = {"url": secret, "kind": "vllm", "model": None, "api_key_env": "OPENAI_API_KEY"}
    manifest["variants"]["main"]["recipe"]["policy"]["server"] = server
    (run / "manifest.json").write_text(json.dumps(manifest))
    for path in run.glob("samples/greedy-*/settings.json"):
        path.write_text(path.read_text().replace('"server": null', '"server": ["vllm", null]'))
    for path in run.glob("sweeps/*/results.json"):
        path.write_text(path.read_text().replace('"server": null', f'"server": {json.dumps(server)}'))
    recipe = load_recipe(run)
    assert (recipe.policy.server.url, recipe.policy.server.api_key_env) == ("http://127.0.0.1:1/v1", None)
    assert not any(b"bob:PASS" in content for content in contents(run).values())
    assert len(Run(recipe).samples("greedy")) == 64


@pytest.mark.parametrize("dated", ["policy", "judge"])
def test_replies_from_before_a_template_was_amended_are_kept_apart_from_new_ones(run, tmp_path, dated):
    manifest = json.loads((run / "manifest.json").read_text())
    section = manifest["variants"]["main"]["recipe"][dated]
    model = shutil.copytree(section["model"], tmp_path / "dated")
    then = model_revision(ModelSettings(model=str(model)))
    (model / "chat_template.jinja").write_text("{{ strftime_now('%B') }}" + (model / "chat_template.jinja").read_text())
    for path in run.rglob("settings.json"):  # as if the release had run with that template
        path.write_text(path.read_text().replace(then, model_revision(ModelSettings(model=str(model)))))
    section["model"] = str(model)
    (run / "manifest.json").write_text(json.dumps(manifest))
    before, amended_since = costly_files(run), manifest["format"] == 1
    upgraded = Run(load_recipe(run))
    assert len(upgraded.samples("greedy")) == (0 if amended_since and dated == "policy" else 64)
    assert bool(list(run.glob("scores/selfreflect-*"))) != amended_since
    assert upgraded.adapters.training("sft").is_finished
    assert before.items() <= costly_files(run).items()
