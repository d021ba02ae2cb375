"""What the study adds: rounded targets, and the shuffled control."""

import json
import shutil

import pytest

from reflectune.data_gen.summaries import write_baselines
from reflectune.inference.manager import ModelManager
from reflectune.store.manifest import load_recipe
from reflectune.store.records import last_sweep, read_results
from reflectune.store.run import Run
from reflectune.summaries.shares import read_shares
from tests.runs import brief_recipe, cli


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    path = brief_recipe(tmp_path_factory.mktemp("study"), sweep={"snapshots": False, "columns": ["selfreflect"]})
    assert cli("run", "--config", path, "--stages", "[sample,summarize,sft]") is None
    control = ["--variant", "shuffled", "--summarize.shuffle_shares", "true"]
    assert cli("run", "--config", path, "--stages", "[summarize,sft]", *control) is None
    return path


def targets(recipe, **form):
    run = Run(load_recipe(recipe, {f"summarize.{key}": value for key, value in form.items()}))
    return {row.key: read_shares(row.completion[0]["content"]) for row in run.sft_data()}


@pytest.mark.slow
def test_the_shuffled_control_keeps_each_questions_answers_and_takes_anothers_shares(recipe):
    own, shuffled = targets(recipe), targets(recipe, shuffle_shares=True)
    assert own.keys() == shuffled.keys()
    for key, shares in shuffled.items():
        assert [one.answer for one in shares] == [one.answer for one in own[key]][: len(shares)]
    tops = [[shares[0].percent for shares in side.values()] for side in (own, shuffled)]
    assert tops[0] != tops[1]
    assert sorted(tops[0]) == sorted(tops[1])


@pytest.mark.slow
def test_rounding_changes_the_targets_and_never_the_teacher_or_the_controls(recipe):
    written = {}
    for step in (1, 10):
        assert cli("summarize", "--config", recipe, "--variant", f"by-{step}", "--summarize.round_to", step) is None
        run = Run(load_recipe(recipe, {"summarize.round_to": step}))
        percents = {share.percent for shares in targets(recipe, round_to=step).values() for share in shares}
        assert all(percent % 10 == 0 for percent in percents) == (step == 10)
        written[step] = write_baselines(run, ModelManager(run.recipe.nli), run.base, run.evaluation_questions)
    assert written[1] == written[10]
    assert any(share.percent % 10 for tally in written[10]["tally"].values() for share in tally.stated or [])


@pytest.mark.slow
@pytest.mark.sweep
def test_a_shuffled_control_is_a_rival_and_never_the_best_even_under_another_name(recipe, tmp_path):
    folder = Run(load_recipe(recipe)).folder
    assert cli("run", "--config", recipe, "--stages", "[sweep,report]") is None
    results = read_results(last_sweep(folder))
    assert (results.best, results.runner_up) == ("main/sft", None)
    assert {one.name: one.kind for one in results.systems}["shuffled/sft"] == "control"
    assert ("shuffled/sft", "neutral") in {(one.against, one.metric) for one in results.comparisons}

    shutil.copytree(folder / "adapters" / "shuffled" / "sft" / "final", tmp_path / "renamed")
    assert cli("sweep", tmp_path / "renamed", "--config", recipe) is None
    assert read_results(last_sweep(folder)).best is None


@pytest.mark.slow
@pytest.mark.sweep
def test_a_prose_adapter_among_shares_is_not_left_to_look_beaten(recipe, tmp_path):
    folder, prose = Run(load_recipe(recipe)).folder, tmp_path / "prose"
    shutil.copytree(folder / "adapters" / "main" / "sft" / "final", prose)
    usage = json.loads((prose / "reflectune.json").read_text())
    usage["summary"]["style"] = "prose"
    (prose / "reflectune.json").write_text(json.dumps(usage))
    assert cli("sweep", "main/sft", prose, "--config", recipe) is None
    warned = [one.partition(" writes prose")[0] for one in read_results(last_sweep(folder)).warnings if "prose" in one]
    assert warned == [str(prose)]
    assert [one.name for one in read_results(last_sweep(folder)).systems if one.prose] == [str(prose)]
