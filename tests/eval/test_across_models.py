"""A recipe with a list of models: a run for each, and one table across them."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from reflectune.eval.across_models import MEAN, each_model, write_comparison
from reflectune.stats.intervals import Estimate, mean, mean_of_sets
from reflectune.store.manifest import load_recipe
from reflectune.store.records import last_sweep, read_question_results
from tests.report.synthetic import stored, synthetic
from tests.runs import brief_model, cli, terse_model, tiny_recipe
from tests.tiny import save_model

EAGLE = Path(__file__).parents[2] / "configs" / "eagle-paper.yaml"


def test_one_command_runs_each_model_and_averages_over_the_sets(tmp_path, capsys):
    models = [save_model(brief_model(), tmp_path / "first"), save_model(terse_model(), tmp_path / "second")]
    sets = []
    for name, count in (("easy", 14), ("hard", 10)):
        rows = [{"question": f"Is {name} {number} odd?", "answer": "b"} for number in range(count)]
        (tmp_path / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        sets.append({"source": str(tmp_path / f"{name}.jsonl"), "use": "test", "grader": f"{__file__}:odd"})
    sweep = {"columns": ["selfreflect", "confidence"], "confidences": ["eagle", "p_true"], "judge_limit": 12}
    sections = {"questions": {"source": None, "sets": sets}, "summarize": {"style": "prose"}, "sweep": sweep}
    recipe = tiny_recipe(tmp_path, models=models, stages=["sample", "sweep"], **sections)

    assert "missing" in cli("run", "--config", recipe, "--models", json.dumps([models[0], str(tmp_path / "missing")]))
    assert not (tmp_path / "run").exists()  # said before the first model's work
    assert cli("run", "--config", recipe) is None

    with (tmp_path / "run" / "figures.csv").open(encoding="utf-8-sig") as file:
        figures = {(row["model"], row["set"], row["method"], row["metric"]): row for row in csv.DictReader(file)}
    printed, found = capsys.readouterr().out.partition(f"Summaries: {MEAN}")[2], []
    for model, own in zip(["first", "second"], each_model(load_recipe(recipe)), strict=True):
        questions = list(read_question_results(last_sweep(tmp_path / own.run_dir)))
        by_set = [[one.outcomes["base"] for one in questions if one.set == name] for name in ("easy", "hard")]

        def auroc(method, by_set=by_set):
            rated = [[(one.correct, one.confidence[method]) for one in rows if one.answer] for rows in by_set]
            return np.mean([roc_auc_score(*zip(*rows, strict=True)) for rows in rated])

        def value(method, metric, model=model):
            return float(figures[model, MEAN, method, metric]["value"])

        assert value("eagle", "auroc") == pytest.approx(auroc("eagle"))
        assert value("p_true", "auroc_lead") == pytest.approx(auroc("eagle") - auroc("p_true"))
        assert value("self_eval", "ece_lead") == pytest.approx(value("self_eval", "ece") - value("eagle", "ece"))
        assert value("layer 2", "layer_auroc") == pytest.approx(auroc("last_layer"))
        scores = [[score for one in rows if (score := one.scores.get("as_written")) is not None] for rows in by_set]
        assert value("basic", "as_written") == pytest.approx(np.mean([np.mean(own) for own in scores]))
        assert f"{auroc('eagle'):.3f}" in printed
        found.append(auroc("eagle"))
    assert found[0] != found[1]
    assert (tmp_path / "run" / "auroc_by_layer.png").is_file()


def odd(question, answer, accepted):
    return int(question.split()[2]) % 2 == 1


def test_the_interval_of_a_mean_over_sets_is_that_of_resampling_each_set():
    draw = np.random.default_rng(0)
    sets = [draw.normal(centre, spread, size) for centre, spread, size in ((0, 1, 200), (5, 3, 80), (9, 1, 400))]
    resampled = np.mean([draw.choice(one, (4000, len(one))).mean(axis=1) for one in sets], axis=0)
    found = mean_of_sets([mean(one.tolist()) for one in sets])
    assert [found.low, found.high] == pytest.approx(np.quantile(resampled, [0.025, 0.975]), abs=0.03)
    assert mean_of_sets([found, Estimate(None, None, None, 5)]).value is None


def test_one_judge_scores_all_models_and_a_named_policy_replaces_the_list():
    recipe = load_recipe(EAGLE, {"models": ["org/a", "org/b"]})
    assert [(one.policy.model, one.judge.model) for one in each_model(recipe)] == [("org/a",) * 2, ("org/b", "org/a")]
    recipe = load_recipe(EAGLE, {"policy.model": "org/c"})
    assert [one.policy.model for one in each_model(recipe)] == ["org/c"]


def test_a_set_that_one_model_lacks_leaves_its_mean_undefined_and_the_plot_says_so(tmp_path, monkeypatch):
    recipe = load_recipe(
        EAGLE, {"models": ["org/a", "org/b"], "run_dir": str(tmp_path), "sweep.confidences": ["eagle"]}
    )
    for own, sets in zip(each_model(recipe), (["easy", "hard", "long"], ["easy", "hard"]), strict=True):
        results, questions = synthetic(24, {}, sets=sets)
        for one in results.curves:
            one.auroc_by_layer = [Estimate(0.7, 0.6, 0.8, 8)] * 2
        for one in results.figures:
            one.n //= 2 if one.metric == "neutral_gain" else 1
        stored(Path(own.run_dir, "sweeps", "one"), results, questions)
        Path(own.run_dir, "sweeps", "latest.json").write_text('{"sweep": "one"}')
    drawn = []
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda figure, *_, **__: drawn.append(figure))
    write_comparison(recipe)

    with (tmp_path / "figures.csv").open(encoding="utf-8-sig") as file:
        means = {
            row["model"]: row["value"] for row in csv.DictReader(file) if (row["set"], row["metric"]) == (MEAN, "auroc")
        }
    assert means["a"] and not means["b"]
    tables = (tmp_path / "tables.md").read_text()
    assert "Summaries: long, 8 questions" in tables
    assert "The judge scored 12 of the questions." in tables
    notes = {axes.get_title(): [one.get_text().split(":")[0] for one in axes.texts] for axes in drawn[0].axes}
    assert notes == {MEAN: ["No line for b"], "easy": [], "hard": [], "long": ["No line for b"]}
