"""The sweep's confidences: plug-ins, the pick and its threshold, and passes that are never stale."""

import json
import shutil
from pathlib import Path

import pytest
from sklearn.metrics import roc_auc_score

from reflectune.confidence import eagle
from reflectune.inference.manager import LocalBackend
from reflectune.report.tables import is_uninformative
from reflectune.store.checkpoints import read_calibration
from reflectune.store.manifest import load_recipe
from reflectune.store.records import last_sweep, read_question_results, read_results
from tests.runs import brief_recipe, cli
from tests.swept import swept_run

pytestmark = [pytest.mark.sweep, pytest.mark.slow]
PLUGINS = """
def below_40(question, answer, accepted):
    return int(question) % 100 < 40

def knows(question, answer):
    return 1 - int(question) % 100 / 100
"""
SHORT = {"eagle": {"examples": [], "system": "Rate."}, "p_true_system": "So?"}


def recipe_in(folder, count, confidences):
    """Two fifths of the answers are right, and the plug-in knows which."""
    (folder / "mine.py").write_text(PLUGINS)
    (folder / "n.jsonl").write_text(
        "".join(json.dumps({"question": str(7 * n), "answer": "c"}) + "\n" for n in range(count))
    )
    sets = [{"source": str(folder / "n.jsonl"), "use": "eval", "grader": f"{folder}/mine.py:below_40"}]
    return brief_recipe(
        folder,
        stages=["sample", "sweep"],
        questions={"source": None, "sets": sets},
        sample={"conditioning": 0, "held_out": 0, "teacher": 2, "batch_size": 64},
        sweep={"columns": ["confidence"], "confidences": confidences, "batch_size": 64},
        confidence=SHORT,
    )


def swept(recipe, *options):
    """Return the results, and the base model's confidences of each test question."""
    assert cli("run", "--config", recipe, *options) is None
    folder = last_sweep(Path(recipe).parent / "run")
    tested = [record for record in read_question_results(folder) if record.split == "test"]
    return read_results(folder), {record.question: record.outcomes["base"].confidence for record in tested}


def fresh(recipe, *options, keep=()):
    run = Path(recipe).parent / "run"
    for part in (part for part in ("confidence", "sweeps") if part not in keep):
        shutil.rmtree(run / part)
    return swept(recipe, *options)


def forbid_passes(monkeypatch):
    for owner, name in ((eagle, "rate"), (LocalBackend, "logprobs"), (LocalBackend, "option_logprobs")):
        monkeypatch.setattr(owner, name, None)


def test_a_plugin_gets_all_that_a_built_in_gets_and_its_source_redoes_its_results_alone(tmp_path, monkeypatch):
    name = f"{tmp_path}/mine.py:knows"
    recipe = recipe_in(tmp_path, 200, ["eagle", name])
    results, rows = swept(recipe)
    correct = [int(question) % 100 < 40 for question in rows]
    assert results.figure("base", "auroc", name).value == results.figure("base", "prr", name).value == pytest.approx(1)
    assert results.figure("base", "brier", f"{name}_calibrated").high < results.figure("base", "brier", name).low
    assert {name, f"{name}_calibrated"} <= set(results.curves[0].reliability)
    (gap,) = (
        one
        for one in results.comparisons
        if (one.method, one.against, one.metric) == ("eagle_calibrated", f"{name}_calibrated", "auroc")
    )
    assert gap.value == pytest.approx(roc_auc_score(correct, [row["eagle_calibrated"] for row in rows.values()]) - 1)
    assert gap.verdict == "worse"

    coverage, error = (results.figure("base", metric, name) for metric in ("coverage_at_risk", "error_at_risk"))
    assert 0.3 < coverage.value < 0.55
    assert error.n == round(coverage.value * len(rows))
    assert error.value == pytest.approx(max(0, 1 - sum(correct) / error.n))
    assert results.figure("base", "coverage_at_risk", "combined").value == 0
    calibrator = results.calibrators["base"]
    assert "mine.py" not in calibrator.model_dump_json()
    assert "combined" in calibrator.uninformative
    assert not is_uninformative(results, "base", name)
    assert any("no better than a constant" in warning and "combined" in warning for warning in results.warnings)

    forbid_passes(monkeypatch)
    (tmp_path / "mine.py").write_text(PLUGINS.replace("return 1 - ", "return "))
    edited, again = swept(recipe)
    assert edited.figure("base", "auroc", name).value == 0
    assert [row["combined"] for row in again.values()] == [row["combined"] for row in rows.values()]

    (tmp_path / "mine.py").write_text(PLUGINS.replace("1 - int(question) % 100 / 100", "0.5"))
    constant, _ = swept(recipe)
    assert is_uninformative(constant, "base", name)
    assert "mine.py" not in constant.calibrators["base"].model_dump_json()


def test_passes_follow_the_answer_and_the_template_and_rules_follow_the_samples(tmp_path):
    recipe = recipe_in(tmp_path, 8, ["eagle", "likelihood", "p_true", "self_consistency", "semantic_entropy"])
    _, before = swept(recipe)
    for path in (tmp_path / "run/samples").glob("[gt]*/records.jsonl"):
        records = [json.loads(line) for line in path.read_text().splitlines()]
        changed = (
            {"answers": ["dcba"] * len(one["answers"]), "finish": ["stop"] * len(one["answers"])} for one in records
        )
        path.write_text("".join(json.dumps(one | new) + "\n" for one, new in zip(records, changed, strict=True)))
    _, after = swept(recipe)
    assert all(after[one][name] != before[one][name] for one in before for name in ("eagle", "likelihood", "p_true"))
    assert all(row["self_consistency"] == row["semantic_entropy"] == 1 for row in after.values())
    swapped = ("--confidence.eagle.user", json.dumps("Question: {answer}\nProposed answer: {question}"))
    assert swept(recipe, *swapped)[1] == fresh(recipe, *swapped)[1]
    assert after == fresh(recipe)[1]


def test_models_are_compared_and_a_calibration_goes_when_nothing_can_be_fitted(tmp_path_factory, tmp_path):
    run = swept_run(tmp_path_factory)
    results, saved = read_results(last_sweep(run)), run / "adapters/main/sft/final/calibration.json"
    assert read_calibration(saved) == results.calibrators["main/sft"]
    for metric, sign in (("auroc", 1), ("brier", -1)):
        where = ("main/sft", "base", "combined", metric)
        (gap,) = (one for one in results.comparisons if (one.system, one.against, one.method, one.metric) == where)
        ours, theirs = (results.figure(system, metric, "combined").value for system in ("main/sft", "base"))
        assert gap.value == pytest.approx(sign * (ours - theirs))
    (tmp_path / "grader.py").write_text("def wrong(question, answer, accepted):\n    return False\n")
    (only,) = load_recipe(run).questions.sets
    sets = json.dumps([{"source": only.source, "name": only.name, "grader": f"{tmp_path}/grader.py:wrong"}])
    assert cli("sweep", run, "main/sft", "--questions.sets", sets, "--sweep.columns", "[confidence]") is None
    assert not saved.exists()
