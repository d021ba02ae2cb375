"""A recipe with a list of models: a run for each, and one table across them."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from reflectune.eval.across_models import MEAN, each_model
from reflectune.stats.intervals import Estimate, mean, mean_of_sets
from reflectune.store.manifest import load_recipe
from reflectune.store.records import last_sweep, read_question_results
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
