"""The sweep: what it measures, how it chooses, and the ways in which a number could flatter us."""

import csv
import json
import shutil
from statistics import fmean

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from sklearn.metrics import brier_score_loss, roc_auc_score

from reflectune.inference.loading import load_model
from reflectune.inference.manager import ModelManager
from reflectune.report.tables import TextTable, latex, markdown, print_tables
from reflectune.scoring.selfreflect import ScoreTask, selfreflect
from reflectune.store.manifest import load_recipe
from reflectune.store.records import key_of, last_sweep, read_question_results, read_results
from reflectune.store.run import Run
from tests.runs import cli, terse_model, tiny_recipe
from tests.swept import swept_run
from tests.tiny import save_model

pytestmark = [pytest.mark.sweep, pytest.mark.slow]
METHODS = ["eagle", "self_consistency", "p_true", "likelihood", "csl", "stated"]


def save_adapter(folder, seed, **options):
    """An adapter trained elsewhere, as far as the sweep can tell."""
    model = terse_model().model
    torch.manual_seed(seed)
    config = LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False, **options)
    wrapped = get_peft_model(model, config)
    for name, weight in wrapped.named_parameters():
        if "modules_to_save" in name:
            weight.data.mul_(-1)
    wrapped.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def place(tmp_path_factory):
    """Two question sets with a grader that finds half of the answers right, and two adapters."""
    folder = tmp_path_factory.mktemp("sweep")
    (folder / "grader.py").write_text("def even(question, answer, accepted):\n    return int(question[1:]) % 2 == 0\n")
    sets = []
    for name, count in (("a", 36), ("b", 8)):
        rows = "".join(json.dumps({"question": f"{name}{number}", "answer": "c"}) + "\n" for number in range(count))
        (folder / f"{name}.jsonl").write_text(rows)
        sets.append({"source": str(folder / f"{name}.jsonl"), "use": "eval", "grader": f"{folder}/grader.py:even"})
    tiny_recipe(folder, questions={"source": None, "sets": sets}, sweep={"confidences": METHODS})
    for step in (1, 2):
        save_adapter(folder / "elsewhere" / f"checkpoint-{step}", step)
    return folder


def sweep(place, *words):
    return cli("sweep", *words, "--config", place / "recipe.yaml")


def latest(place):
    folder = last_sweep(place / "run")
    return read_results(folder), list(read_question_results(folder)), folder


@pytest.fixture(scope="module")
def swept(place):
    assert sweep(place, place / "elsewhere" / "checkpoint-*") is None
    return latest(place)


def test_scores_are_those_of_a_fresh_judge_on_the_stored_samples(place, swept):
    results, records, _ = swept
    run = Run(load_recipe(place / "recipe.yaml"))
    question, systems = run.questions.test[0], ["greedy", "tally", results.best]
    outcomes = next(record.outcomes for record in records if record.key == key_of(question))
    drawn = [run.samples(name)[key_of(question)].answers for name in ("conditioning", "held_out")]
    task = ScoreTask(question.text, *drawn, [outcomes[name].summary.text for name in systems])
    (fresh,) = selfreflect(load_model(run.recipe.judge), [task], run.recipe.judge)
    assert [outcomes[name].scores["as_written"] for name in systems] == pytest.approx(fresh.scores, abs=1e-5)


def test_layout_earns_nothing_and_an_unreadable_summary_takes_the_worse_score(swept):
    results, records, _ = swept
    for record in records:
        neutral = {name: outcome.scores["neutral"] for name, outcome in record.outcomes.items()}
        assert neutral["hedged_greedy"] == neutral["repeated_greedy"] == neutral["greedy"]
        assert record.outcomes["base"].summary.stated is None
        assert neutral["greedy"] is None or neutral["base"] == max(neutral["greedy"], neutral["no_answer"])
    assert results.figure("base", "unreadable").value == 1
    assert results.figure("base", "neutral").n == results.figure("tally", "neutral").n
    assert results.figure("base", "named_mass").value == 0


def test_the_best_is_chosen_on_the_development_split_alone(place, swept):
    assert (
        sweep(place, place / "elsewhere" / "checkpoint-*", "--summarize.style", "prose", "--sweep.finalists", 1) is None
    )
    results, records, _ = latest(place)
    assert results.kinds == ["as_written"]

    def dev_score(name):
        scores = (record.outcomes[name].scores["as_written"] for record in records if record.split == "dev")
        return fmean(score for score in scores if score is not None)

    assert dev_score(results.best) < dev_score(results.runner_up)
    assert {one.against for one in results.comparisons} >= {"greedy", "base", results.runner_up}
    assert {one.split for one in results.comparisons} == {"test"}
    assert results.figure(results.best, "accuracy")
    assert results.figure(results.runner_up, "accuracy") is None


def test_calibration_agrees_with_scikit_learn_and_is_fitted_on_development_questions(swept):
    results, records, folder = swept
    tested = [record.outcomes["base"] for record in records if (record.set, record.split) == ("a", "test")]
    correct = [outcome.correct for outcome in tested]
    for method in ("eagle", "eagle_calibrated", "self_eval", "p_true", "combined", "base_rate"):
        confidence = [outcome.confidence[method] for outcome in tested]
        assert results.figure("base", "auroc", method, "a").value == pytest.approx(roc_auc_score(correct, confidence))
        assert results.figure("base", "brier", method, "a").value == pytest.approx(
            brier_score_loss(correct, confidence)
        )
    dev = [record.outcomes["base"].correct for record in records if (record.set, record.split) == ("a", "dev")]
    assert tested[0].confidence["base_rate"] == pytest.approx(fmean(dev))
    assert results.figure("base", "auroc", "base_rate", "all").value == 0.5  # knowing the set earns nothing
    assert results.figure("base", "coverage", "stated").value == 0
    assert not [figure for figure in results.figures if figure.method and figure.split == "dev"]
    exported = json.loads((folder / "calibration.json").read_text())
    assert exported["a"]["csl"]["auroc"] == results.figure(results.best, "auroc", "csl", "a").value


def test_a_set_that_is_too_small_for_its_own_fit_is_named(swept):
    results, records, _ = swept
    named = {
        warning.split()[0] for warning in results.warnings if "questions that base gets right and wrong" in warning
    }
    assert named == {"b"}
    tested = next(record.outcomes["base"] for record in records if (record.set, record.split) == ("b", "test"))
    dev = [record.outcomes["base"].correct for record in records if record.split == "dev"]
    assert tested.confidence["base_rate"] == pytest.approx(fmean(dev))


def test_the_csv_holds_every_figure(swept):
    results, _, folder = swept
    with (folder / "figures.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == len(results.figures) + len(results.comparisons)
    assert float(rows[0]["value"]) == results.figures[0].value
    assert (folder / "tables.md").read_text().startswith("Do not ship")


def test_running_again_loads_no_model(place, swept, monkeypatch):
    monkeypatch.setattr(ModelManager, "model", lambda *_, **__: pytest.fail("a model was loaded"))
    assert sweep(place, place / "elsewhere" / "checkpoint-*") is None
    assert latest(place)[2] == swept[2]


def test_a_copy_is_not_called_better_than_its_original(place, swept):
    original = place / "elsewhere" / "checkpoint-1"
    assert sweep(place, original, shutil.copytree(original, place / "copy")) is None
    results = latest(place)[0]
    against = [one for one in results.comparisons if one.against == results.runner_up]
    assert against
    # Skill is undefined where the teacher gains nothing, and AUROC where a set's answers are all wrong.
    assert {one.metric for one in against if one.value is None} <= {"skill", "auroc"}
    assert {(one.value or 0, one.verdict) for one in against} == {(0, "cannot be told apart")}


@pytest.mark.parametrize("fault", ["torn", "nan", "missing_key", "absent", "usage"])
def test_a_broken_checkpoint_is_named_and_skipped_and_the_status_says_so(place, swept, tmp_path, fault):
    good = place / "elsewhere" / "checkpoint-1"
    broken = shutil.copytree(good, tmp_path / "broken") / "adapter_model.safetensors"
    weights = {name: tensor.clone() for name, tensor in load_file(broken).items()}
    if fault == "nan":
        weights[min(weights)][0, 0] = float("nan")
    elif fault == "missing_key":
        del weights[min(weights)]
    save_file(weights, broken)
    if fault == "torn":
        broken.write_bytes(broken.read_bytes()[:-20])
    elif fault == "absent":
        broken.unlink()
    elif fault == "usage":
        broken.with_name("reflectune.json").write_text("{}")
    assert f"Skipped as broken: {broken.parent}" in sweep(place, broken.parent, good, "--sweep.columns", "[accuracy]")
    results = latest(place)[0]
    assert (list(results.skipped), results.best) == ([str(broken.parent)], str(good))


def test_questions_that_a_checkpoint_was_trained_on_are_left_out(place, swept, tmp_path):
    adapter = shutil.copytree(place / "elsewhere" / "checkpoint-1", tmp_path / "leaky")
    seen = Run(load_recipe(place / "recipe.yaml")).questions.test[:3]
    (adapter / "trained_on.json").write_text(json.dumps([question.text_key for question in seen]))
    assert sweep(place, adapter, "--sweep.columns", "[accuracy]") is None
    results, records, _ = latest(place)
    assert not {record.key for record in records} & set(map(key_of, seen))
    assert any("3 evaluation questions are left out" in warning for warning in results.warnings)


def test_own_targets_use_each_checkpoints_own_samples_also_for_a_full_model(place, swept):
    full = save_model(terse_model(seed=3), place / "full")
    assert sweep(place, full, "--sweep.target", "own", "--sweep.columns", "[selfreflect]") is None
    results, records, _ = latest(place)
    assert (results.target, results.best) == ("own", full)
    assert any(record.outcomes[full].teacher_gain != record.outcomes["base"].teacher_gain for record in records)
    assert results.figure("base", "as_written") == swept[0].figure("base", "as_written")
    metric = "total_variation"
    against = {one.against: one.value for one in results.comparisons if (one.set, one.metric) == ("all", metric)}
    of_the_base = results.figure("hedged_greedy", metric).value - results.figure(full, metric).value
    assert against["hedged_greedy"] != pytest.approx(of_the_base)


def test_answers_without_a_verdict_are_counted_above_the_tables(place, swept):
    (place / "unsure.py").write_text("def never(question, answer, accepted):\n    return None\n")
    sets = json.dumps([{"source": str(place / "b.jsonl"), "use": "eval", "grader": f"{place}/unsure.py:never"}])
    assert sweep(place, "--questions.sets", sets, "--sweep.columns", "[accuracy]") is None
    assert any("no verdict on 8 answers of base" in warning for warning in latest(place)[0].warnings)


def test_a_model_that_grades_is_named_above_the_tables(place, swept, monkeypatch):
    monkeypatch.setattr("reflectune.scoring.grading.words", lambda _: ["yes"])  # a random model writes no verdict
    sets = json.dumps([{"source": str(place / "b.jsonl"), "use": "eval", "grader": "model"}])
    assert sweep(place, "--questions.sets", sets, "--sweep.columns", "[accuracy]") is None
    assert any("graded 8 questions" in warning for warning in latest(place)[0].warnings)
    assert not any("small grader" in warning for warning in swept[0].warnings)


def test_a_one_off_sweep_changes_neither_the_recipe_nor_what_ask_uses(tmp_path_factory):
    run = swept_run(tmp_path_factory)
    recipe, saved = load_recipe(run), run / "adapters/main/sft/final/calibration.json"
    before = saved.read_bytes()
    options = ["--sample.instruction", "Shout.", "--sweep.columns", "[confidence]", "--sweep.confidences", "[eagle]"]
    assert cli("sweep", run, "main/sft", *options) is None
    assert load_recipe(run) == recipe
    assert saved.read_bytes() == before
    assert list(read_results(last_sweep(run)).calibrators) == ["base"]


@pytest.mark.parametrize("options", [{}, {"modules_to_save": ["lm_head"]}], ids=["lora", "replaces_the_head"])
def test_an_adapter_changes_the_policy_and_never_a_judge_on_the_same_weights(place, tmp_path, options):
    recipe, tokens = load_recipe(place / "recipe.yaml"), torch.tensor([[5, 6, 7]])
    models = ModelManager(recipe.nli)
    adapters = [None, save_adapter(tmp_path / "one", 1, **options), save_adapter(tmp_path / "two", 2), None]
    base, one, two, after = (models.model(recipe.policy, adapter).model(tokens).logits for adapter in adapters)
    assert not torch.allclose(base, one)
    assert not torch.allclose(one, two)
    assert torch.equal(base, after)
    assert torch.equal(two, ModelManager(recipe.nli).model(recipe.policy, adapters[2]).model(tokens).logits)


def test_figures_reach_tensorboard_by_step_without_waiting_for_other_processes(place, swept, monkeypatch):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    monkeypatch.setattr("accelerate.PartialState._shared_state", {})
    monkeypatch.setattr("accelerate.PartialState.__init__", lambda *_, **__: pytest.fail("a launch would hang here"))
    assert sweep(place, place / "elsewhere" / "checkpoint-*", "--report_to", "tensorboard") is None
    (logs,) = (place / "run" / "logs").iterdir()
    logged = EventAccumulator(str(logs)).Reload().Scalars("dev/all/as_written")
    expected = [swept[0].figure(f"{place}/elsewhere/checkpoint-{step}", "as_written", split="dev") for step in (1, 2)]
    assert [event.step for event in logged] == [1, 2]
    assert [event.value for event in logged] == pytest.approx([figure.value for figure in expected])


def test_names_stay_text_in_every_table(capsys):
    table = TextTable("t", ["a|b"], [["[bold]x[/] \x1b[2J <b> 5% \\input{x}"]])
    print_tables([table])
    assert "[bold]x[/] \\x1b[2J" in capsys.readouterr().out
    assert "a\\|b" in markdown(table)
    assert "<b>" not in markdown(table)
    assert r"5\% \textbackslash{}input\{x\}" in latex(table)
