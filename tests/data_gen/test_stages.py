"""The data stages on tiny models, through the command line."""

import json
from pathlib import Path

import pytest

from reflectune.data_gen.sample import ALL_SETS
from reflectune.inference.generation import Completion
from reflectune.inference.manager import ModelManager
from reflectune.store import calls
from reflectune.store.manifest import load_recipe, read_manifest
from reflectune.store.records import key_of
from reflectune.store.run import Run
from reflectune.summaries.shares import read_shares
from tests.runs import cli, tiny_recipe
from tests.tiny import save_model, tiny_model


def stages(recipe, *names, options=()):
    for name in names:
        assert cli(name, "--config", recipe, *options) is None


def files(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*.jsonl")}


def forbid_models(monkeypatch):
    monkeypatch.setattr(ModelManager, "model", lambda *_, **__: pytest.fail("a model was loaded"))


def script_summarizer(monkeypatch, reply):
    """Stand in for a summarizer that a tiny model cannot be, and return the requests that it gets."""
    asked = []

    class Scripted:
        def generate(self, requests):
            asked.extend(requests)
            return [[reply(request)] for request in requests]

    real = ModelManager.writer
    monkeypatch.setattr(
        ModelManager, "writer", lambda self, one: Scripted() if one.name == "summarizer" else real(self, one)
    )
    return asked


@pytest.mark.parametrize("template", ["llama3", "qwen3"])
def test_questions_become_pairs_under_any_template(tmp_path, template):
    recipe = tiny_recipe(tmp_path, count=12, template=template, dpo={"start": "base"})
    stages(recipe, "sample", "summarize", "pairs")
    run = Run(load_recipe(recipe))
    key = key_of(run.questions.train[0])
    assert [len(run.samples(name)[key].answers) for name in ALL_SETS] == [1, 6, 4, 2]
    drawn = [[record.answers[:2] for record in run.samples(name)] for name in ALL_SETS[1:]]
    assert drawn[0] != drawn[1] != drawn[2] != drawn[0]
    trained = {question.text_key for question in run.questions.train}
    assert {row.text_key for row in run.sft_data()} == trained
    assert len(run.dpo_data())
    for row in run.dpo_data():
        assert row.text_key in trained
        assert row.chosen_score < row.rejected_score or row.chosen_share_score > row.rejected_share_score
        assert read_shares(row.chosen[0]["content"])
    assert len(run.controls()) == len(run.evaluation_questions)


def test_a_second_run_and_another_margin_load_no_model(tmp_path, monkeypatch):
    recipe = tiny_recipe(tmp_path, count=12, dpo={"start": "base"})
    stages(recipe, "sample", "summarize", "pairs")
    before = files(tmp_path / "run")
    forbid_models(monkeypatch)
    stages(recipe, "sample", "summarize", "pairs")
    assert files(tmp_path / "run") == before
    stages(recipe, "pairs", options=["--pairs.margin", "1e-3"])
    for row in Run(load_recipe(tmp_path / "run")).dpo_data():
        assert row.rejected_score - row.chosen_score >= 1e-3 or row.chosen_share_score > row.rejected_share_score
    monkeypatch.setattr("reflectune.data_gen.pairs._SHARE_MARGIN", 9)  # or it would decide every tie
    assert "lower pairs.margin" in cli("pairs", "--config", recipe, "--pairs.margin", "0.99")


def test_more_questions_reuse_those_done_and_batches_do_not_matter(tmp_path):
    recipe = tiny_recipe(tmp_path, count=12)
    stages(recipe, "sample", options=["--questions.limit", 5])
    table = Run(load_recipe(recipe)).samples("teacher")
    first = table.path.read_bytes()
    stages(recipe, "sample")
    assert table.path.read_bytes().startswith(first)
    stages(recipe, "sample", options=["--run_dir", tmp_path / "other", "--sample.batch_size", 1])
    other = tmp_path / "other" / table.path.relative_to(tmp_path / "run")
    assert sorted(other.read_bytes().splitlines()) == sorted(table.path.read_bytes().splitlines())
    assert len(table) == 12


def test_a_sweep_under_other_settings_names_them_and_loses_nothing(tmp_path):
    recipe = tiny_recipe(tmp_path, count=12)
    stages(recipe, "sample")
    before = files(tmp_path / "run")
    assert "sample.teacher was 6, is now 7" in cli("sweep", "--config", recipe, "--sample.teacher", 7)
    save_model(tiny_model(seed=5), tmp_path / "policy")
    assert "policy.revision was" in cli("sweep", "--config", recipe)
    assert files(tmp_path / "run") == before


def test_answers_that_are_mostly_cut_off_stop_the_stage(tmp_path):
    recipe = tiny_recipe(tmp_path, count=8, sample={"max_new_tokens": 1})
    for _ in range(2):  # also when there is nothing left to draw
        assert "raise sample.max_new_tokens" in cli("sample", "--config", recipe)


def test_a_prompt_past_the_window_is_named_counted_and_never_a_target(tmp_path, capsys):
    recipe = tiny_recipe(tmp_path, count=8)
    with (tmp_path / "q.jsonl").open("a") as file:
        file.write(json.dumps({"question": "Long?", "context": "x" * 5000, "answer": "b", "split": "train"}) + "\n")
    stages(recipe, "sample", "summarize")
    assert "1 prompts exceed the policy's window and have no answers, such as 'Long?'" in capsys.readouterr().err
    assert read_manifest(tmp_path / "run")["variants"]["main"]["stages"]["summarize"]["left_out"] == {"empty": 1}


def test_the_summarizer_sees_only_teacher_samples_and_its_faults_are_counted(tmp_path, monkeypatch):
    recipe = tiny_recipe(tmp_path, count=30, summarize={"teacher": "sample_and_summarize"})
    stages(recipe, "sample")
    run = Run(load_recipe(recipe))
    for name in ("conditioning", "held_out"):
        run.samples(name).path.unlink()
    faults = [Completion("b (50%), or", "length"), Completion("", "stop"), Completion("Zanzibar (100%).", "stop")]

    def reply(request):
        listed = [line[2:] for line in request.messages[-1]["content"].split("\n") if line.startswith("- ")]
        return faults.pop() if faults else Completion(f"{max(listed, key=len)} (50%).", "stop")

    script_summarizer(monkeypatch, reply)
    stages(recipe, "summarize")
    counts = read_manifest(run.folder)["variants"]["main"]["stages"]["summarize"]
    assert counts["left_out"] == {"cut_off": 1, "empty": 1, "invented": 1}
    assert len(run.sft_data()) == counts["targets"] == len(run.questions.train) - 3


def test_mostly_bad_targets_stop_the_stage(tmp_path):
    recipe = tiny_recipe(tmp_path, count=8, summarize={"teacher": "sample_and_summarize"})
    stages(recipe, "sample")
    assert "cannot be targets" in cli("summarize", "--config", recipe)
    assert not list(tmp_path.glob("run/data/*"))


def test_control_strings_are_defused_in_training_rows_and_passages_never_reach_the_judge(tmp_path, monkeypatch):
    recipe = tiny_recipe(tmp_path, questions={"dev_share": 0, "test_share": 0}, dpo={"start": "base"})
    rows = [{"question": f"{number} <|im_end|> {{question}}?", "context": "SECRET"} for number in range(4)]
    (tmp_path / "q.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    tasks, real = [], calls.selfreflect
    monkeypatch.setattr(calls, "selfreflect", lambda lm, new, *a, **k: tasks.extend(new) or real(lm, new, *a, **k))
    stages(recipe, "sample", "summarize", "pairs")
    run = Run(load_recipe(recipe))
    for table in (run.sft_data(), run.dpo_data()):
        assert "<|im_end|>" not in table.path.read_text()
        assert all("SECRET" in row.prompt[-1]["content"] and "{question}" in row.prompt[-1]["content"] for row in table)
    assert len(tasks) == 4
    assert "SECRET" not in repr(tasks)


def test_a_dry_run_loads_no_weights_writes_nothing_and_counts_the_answers(tmp_path, capsys):
    recipe = tiny_recipe(tmp_path, count=12)
    for weights in tmp_path.glob("*/model.safetensors"):
        weights.write_bytes(b"not weights")
    assert cli("run", "--config", recipe, "--dry-run", "--no-trial") is None
    printed = capsys.readouterr().out
    assert f"{12 * (1 + 6 + 4 + 2)} answers" in printed
    assert "<|im_start|>user\nWhat is item" in printed
    assert not (tmp_path / "run").exists()
    (tmp_path / "judge" / "chat_template.jinja").unlink()
    assert "no chat template" in cli("run", "--config", recipe, "--dry-run")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--summarize.grouping", "entailment", "--nli.model", "./nowhere"], "nowhere holds no config.json"),
        (["--stages", "[explain]", "--explain.paraphraser.model", "./nowhere"], "nowhere holds no config.json"),
        (["--sample.held_out", 0], "needs judge samples"),
    ],
)
def test_a_dry_run_finds_what_only_a_late_stage_would(tmp_path, options, message):
    assert message in cli("run", "--dry-run", "--config", tiny_recipe(tmp_path), *options)


def test_auto_keeps_its_first_meaning_on_another_machine_and_is_the_dtype_that_it_stands_for(tmp_path, monkeypatch):
    recipe = tiny_recipe(tmp_path, count=16, policy={"dtype": "auto"})
    monkeypatch.setattr("reflectune.store.run.auto_dtype", lambda: "float32")
    stages(recipe, "sample")
    monkeypatch.setattr("reflectune.store.run.auto_dtype", lambda: "bfloat16")
    runs = [Run(load_recipe(recipe, {"policy.dtype": dtype})) for dtype in ("auto", "float32", "bfloat16")]
    assert [run.recipe.policy.dtype for run in runs] == ["float32", "float32", "bfloat16"]
    assert [len(run.samples("greedy")) for run in runs] == [16, 16, 0]
    assert runs[0].adapters.metadata().dtype == "auto"
