"""Recipes, overrides and the command line's answers to mistakes."""

import subprocess
import sys
from pathlib import Path

import pytest

from reflectune.common import UserError
from reflectune.settings.models import Settings
from reflectune.settings.recipe import Recipe
from reflectune.store.manifest import DEMO, STARTER, load_recipe
from reflectune.store.run import Run
from tests.runs import cli

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("path", [DEMO, STARTER, *sorted(ROOT.glob("configs/**/*.yaml"))], ids=lambda path: path.stem)
def test_every_shipped_recipe_parses_and_survives_being_stored(path):
    recipe = load_recipe(path)
    assert Recipe.model_validate(recipe.model_dump(mode="json")) == recipe


def test_the_docs_name_every_recipe_key():
    def keys(settings):
        for name, value in settings:
            yield name
            if isinstance(value, Settings):
                yield from keys(value)

    docs = "".join(page.read_text() for page in ROOT.glob("docs/*.md"))
    assert [key for key in keys(Recipe()) if f"{key}`" not in docs] == []


def test_overrides_replace_one_key_and_keep_its_neighbours():
    recipe = load_recipe(None, {"dpo.beta": 0.05, "judge.wording.system": "Hm."})
    assert (recipe.dpo.beta, recipe.judge.wording.system) == (0.05, "Hm.")
    assert recipe.judge.max_clozes == load_recipe().judge.max_clozes


@pytest.mark.parametrize(
    ("overrides", "said"),
    [
        ({"sample.teachers": 3}, "sample.teachers; did you mean teacher"),
        ({"smaple.teacher": 3}, "did you mean sample"),
        ({"policy.server": {"url": "x", "timout": 3}}, "did you mean timeout"),
        ({"sample.teacher": 0}, "sample.teacher"),
        ({"variant": "../up"}, "variant"),
        ({"summarize.style": "prose", "pairs.rank_by": "neutral"}, "as_written"),
    ],
)
def test_a_wrong_key_or_value_is_named_in_one_line(overrides, said):
    with pytest.raises(UserError, match=said) as raised:
        load_recipe(None, overrides)
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["run", "--config", "missing.yaml"], "missing.yaml"),
        (["run", "recipe.yaml"], "--config"),
        (["sample", "--sample.teacher"], "needs a value"),
        (["sample", "--questions.source", "missing.jsonl"], "missing.jsonl"),
        (["sample", "--policy.model", "./nowhere"], "nowhere"),
        (["calibration", "--predictions", "missing.csv"], "missing.csv"),
        (["calibration", "--predictions", "p.csv", "--bins", "5"], "--bins"),
        (["report"], "reflectune sweep"),
    ],
)
def test_a_mistake_ends_in_one_line_and_writes_nothing(words, said, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    message = cli(*words)
    assert message.startswith("error: ")
    assert said in message
    assert "\n" not in message
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("words", [["--help"], ["run", "--sample.teachers", "1"]])
def test_help_and_recipe_errors_import_no_heavy_library(words):
    ran = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "reflectune", *words], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in ran.stderr.splitlines()}
    assert "argparse" in imported
    assert not imported & {"torch", "transformers", "trl", "datasets", "scipy", "sklearn", "pandas"}


def test_a_recipe_extends_another_key_by_key_and_has_its_own_run_folder_unless_one_is_named(tmp_path):
    (tmp_path / "arms").mkdir()
    (tmp_path / "first.yaml").write_text("seed: 3\nstages: [sample, sweep]\njudge: {max_clozes: 4, temperature: 2}\n")
    (tmp_path / "arms" / "arm.yaml").write_text("extends: ../first.yaml\nstages: [sft]\njudge: {max_clozes: 9}\n")
    recipe = load_recipe(tmp_path / "arms" / "arm.yaml")
    assert (recipe.seed, recipe.stages, recipe.judge.max_clozes, recipe.judge.temperature) == (3, ("sft",), 9, 2)
    assert recipe.run_dir == "runs/arm"


@pytest.mark.parametrize(("parent", "said"), [("arm.yaml", "itself"), ("gone.yaml", "gone.yaml"), ("[a, b]", "one")])
def test_a_recipe_that_extends_no_other_is_refused(tmp_path, parent, said):
    (tmp_path / "arm.yaml").write_text(f"extends: {parent}\n")
    with pytest.raises(UserError, match=said):
        load_recipe(tmp_path / "arm.yaml")


def test_a_shipped_recipe_goes_by_its_name_unless_the_user_has_one_of_that_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("7b-ours").mkdir()  # which is no run folder
    Path("arm.yaml").write_text("extends: 7b-ours\n")
    assert load_recipe("7b-ours") == load_recipe("arm.yaml") == load_recipe(ROOT / "configs/7b-ours.yaml")
    Path("study").write_text("seed: 7\n")
    assert load_recipe("study").seed == 7
    with pytest.raises(UserError, match=r"no recipe 7b; .*7b-ours"):
        load_recipe("7b")


def test_init_writes_a_recipe_and_replaces_none(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("my.csv").write_text("Ask,answer\nWho?,b\n")
    assert cli("init", "my.csv", "--sample.teachers", 1).startswith("error: Unknown recipe key")
    words = ["init", "my.csv", "--model", "maker/model", "--questions.columns.question", "Ask"]
    assert cli(*words) is None
    own = {"questions.source": "my.csv", "questions.columns.question": "Ask", "policy.model": "maker/model"}
    assert load_recipe("my.yaml") == load_recipe(None, own | {"run_dir": "runs/my"})
    assert "my.yaml exists" in cli(*words)
    assert cli(*words, "--config", "7b-ours", "--output", "large.yaml") is None
    large = load_recipe("large.yaml")
    assert ([one.source for one in large.questions.all_sets], large.run_dir) == (["my.csv"], "runs/large")
    assert large.pairs == load_recipe("7b-ours").pairs


def test_a_policy_on_the_command_line_replaces_a_recipes_models():
    assert load_recipe("eagle-paper", {"policy.model": "maker/model"}).models == ("maker/model",)


def test_own_questions_do_not_inherit_the_demos_limits(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("my.csv").write_text("question,answer\n" + "".join(f"What is item {number}?,b\n" for number in range(3610)))
    runs = []
    monkeypatch.setattr("reflectune.pipeline.run_stages", lambda recipe, *_: runs.append(Run(recipe)))
    assert cli("run", "--questions.source", "my.csv", "--processes", 1) is None
    pool, recipe = runs[0].questions, runs[0].recipe
    assert len(pool.train) + len(pool.dev) + len(pool.test) == 3610
    assert (recipe.sample, recipe.sft, recipe.pairs) == (Recipe().sample, Recipe().sft, Recipe().pairs)


@pytest.mark.parametrize(
    ("section", "key", "name"),
    [("sweep", "splits", "test"), ("sweep", "confidences", "csl"), ("explain", "splits", "dev")],
)
def test_what_is_listed_twice_counts_once(section, key, name):
    assert getattr(getattr(load_recipe(None, {f"{section}.{key}": [name, name]}), section), key) == (name,)
