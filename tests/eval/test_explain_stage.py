"""The `explain` stage: its files, what it redoes, and real models."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from reflectune.inference.manager import ModelManager
from reflectune.store.manifest import load_recipe
from reflectune.store.records import Explained
from tests.explanations.test_explanations import QUESTION, Scripted, entails
from tests.runs import cli, tiny_recipe
from tests.tiny import SMOL, save_model, tiny_model

pytestmark = pytest.mark.explanations
ROOT = Path(__file__).parents[2]


def write_rows(path, rows):
    path.write_text("".join(json.dumps({"question": text, "answer": answer}) + "\n" for text, answer in rows))
    return {"sets": [{"source": str(path), "use": "test"}], "source": None}


def outputs(run_folder):
    folder = max(run_folder.glob("explanations/results-*"), key=lambda path: (path / "results.json").stat().st_mtime_ns)
    lines = (folder / "questions.jsonl").read_bytes().splitlines()
    return json.loads((folder / "results.json").read_text()), [Explained.model_validate_json(line) for line in lines]


@pytest.fixture
def scripted(tmp_path, monkeypatch):
    """A recipe whose replies are scripted, and the requests that reach the script."""
    asked = []

    class Counting(Scripted):
        def generate(self, requests):
            asked.extend(requests)
            return super().generate(requests)

    monkeypatch.setattr(ModelManager, "writer", lambda self, checkpoint: Counting())
    monkeypatch.setattr(ModelManager, "entailment", lambda self, pairs: entails(pairs))
    recipe = tiny_recipe(
        tmp_path,
        questions=write_rows(tmp_path / "fruit.jsonl", [(QUESTION.question, "7")]),
        policy={"model": save_model(tiny_model(max_position_embeddings=2048), tmp_path / "wide")},
        nli={"model": str(tmp_path / "judge")},
        explain={"samples": 3, "paraphrases": 4, "paraphrase_rounds": 1, "erasure_draws": 1, "batch_size": 2},
    )
    return recipe, asked


def test_the_stage_grades_reports_and_redoes_only_what_changed(scripted, tmp_path, capsys):
    recipe, asked = scripted
    assert cli("explain", "--config", recipe) is None
    results, (record,) = outputs(tmp_path / "run")
    assert (record.words.correct, record.chain.correct) == (False, True)
    assert record.figures["words_erasure"] is not None
    assert results["overall"]["kinds"]["chain"]["confidences"]["model_probing"]["mean"]["value"] == pytest.approx(0.7)
    assert "0.75 n=1" in capsys.readouterr().out

    asked.clear()
    assert cli("explain", "--config", recipe) is None
    assert (asked, outputs(tmp_path / "run")[1]) == ([], [record])
    assert cli("explain", "--config", recipe, "--explain.chain_tokens", 99) is None
    assert {request.prefill for request in asked} == {"Step 1:"}
    assert len(list(tmp_path.glob("run/explanations/results-*"))) == 2

    asked.clear()
    assert cli("explain", "--config", recipe, "--explain.paraphraser.model", tmp_path / "policy") is None
    assert {request.prefill for request in asked} == {"Reworded:", "Synonym:"}


def test_a_server_has_no_erasure_check_and_says_so(scripted, tmp_path, capsys):
    with socket.create_server(("127.0.0.1", 0)) as ours:  # the script replies in its place
        url = f"http://127.0.0.1:{ours.getsockname()[1]}/v1"
        assert cli("explain", "--config", scripted[0], "--policy.server.url", url) is None
    assert outputs(tmp_path / "run")[1][0].figures["words_erasure"] is None
    assert "erasure check needs local weights" in capsys.readouterr().out


def test_an_adapter_explains_afresh_and_shares_the_paraphrases(scripted, tmp_path):
    from peft import LoraConfig, get_peft_model

    recipe, asked = scripted
    lora = LoraConfig(r=4, target_modules=["v_proj", "down_proj"], init_lora_weights=False)
    get_peft_model(tiny_model().model, lora).save_pretrained(tmp_path / "adapter")
    assert cli("explain", "--config", recipe) is None
    (base,) = outputs(tmp_path / "run")[1]
    asked.clear()
    assert cli("explain", "--config", recipe, "--explain.checkpoint", tmp_path / "adapter") is None
    assert outputs(tmp_path / "run")[1][0].figures["words_erasure"] != base.figures["words_erasure"]
    assert {"Words:", "Step 1:", "Reworded:"} & {request.prefill for request in asked} == {"Words:", "Step 1:"}


def test_mistakes_name_their_cure(scripted):
    assert "explain.splits" in cli("explain", "--config", scripted[0], "--explain.splits", "[dev]")
    assert "no adapter" in cli("explain", "--config", scripted[0], "--explain.checkpoint", "main/sft")


def test_the_shipped_recipe_keeps_the_papers_counts():
    settings = load_recipe(ROOT / "configs" / "explanations-cpu.yaml").explain
    assert (settings.samples, settings.paraphrases, settings.top_k) == (5, 10, 3)


@pytest.mark.slow
@pytest.mark.distributed
def test_two_processes_write_what_one_does(tmp_path):
    recipe = tiny_recipe(
        tmp_path,
        questions=write_rows(tmp_path / "letters.jsonl", [(f"Is {number} a?", "b") for number in range(3)]),
        policy={"model": save_model(tiny_model(max_position_embeddings=2048), tmp_path / "wide")},
        nli={"model": str(tmp_path / "judge")},
        explain={"samples": 1, "paraphrases": 0, "words_tokens": 4, "chain_tokens": 4, "batch_size": 1},
    )
    assert cli("explain", "--config", recipe) is None
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    command = [sys.executable, ROOT / "eval" / "explanations.py", "--config", recipe, "--run_dir", tmp_path / "two"]
    launch = os.environ | {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    processes = [subprocess.Popen(command, env=launch | {"RANK": rank}) for rank in "01"]
    try:
        assert [process.wait(600) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    one, two = (next(tmp_path.glob(f"{name}/explanations/replies-*/records.jsonl")) for name in ("run", "two"))
    assert len(one.read_bytes().splitlines()) == 6
    assert one.read_bytes() == two.read_bytes()
    assert outputs(tmp_path / "run") == outputs(tmp_path / "two")


@pytest.mark.slow
def test_a_small_model_explains_itself_end_to_end(tmp_path):
    rows = [("Can a penguin fly over the Alps?", "no"), ("Tom has 3 red pens and 4 blue pens. How many pens?", "7")]
    recipe = tiny_recipe(
        tmp_path,
        questions=write_rows(tmp_path / "real.jsonl", rows),
        policy={"model": SMOL},
        explain={"samples": 2, "paraphrases": 2, "paraphrase_rounds": 1, "chain_tokens": 90, "words_tokens": 32},
    )
    assert cli("explain", "--config", recipe) is None
    results, records = outputs(tmp_path / "run")
    assert results["overall"]["paraphrases_kept"] + sum(results["overall"]["paraphrases_dropped"].values()) == 4
    assert "pens" in records[1].words.words
    for name in ("words_model_probing", "words_erasure", "chain_model_probing", "chain_faithfulness"):
        known = [record.figures[name] for record in records if record.figures[name] is not None]
        assert known, name
        assert all(-(name == "words_erasure") <= value <= 1 for value in known)


def test_the_stage_ends_in_one_screen_and_keeps_every_count_in_a_file(scripted, tmp_path, capsys):
    assert cli("explain", "--config", scripted[0]) is None
    lines = capsys.readouterr().out.splitlines()
    assert 20 < len(lines) <= 40
    assert max(map(len, lines)) <= 100
    (tables,) = tmp_path.glob("run/explanations/results-*/tables.md")
    assert r"| model_probing | 0.70 n=1 | - n=1 |" in tables.read_text()


def test_results_name_the_model_that_grades_after_the_rules(scripted, tmp_path):
    sets = [{"source": str(tmp_path / "fruit.jsonl"), "use": "test", "grader": "rules_then_model"}]
    assert cli("explain", "--config", scripted[0], "--questions.sets", json.dumps(sets)) is None
    assert outputs(tmp_path / "run")[0]["provenance"]["grading_model"] is not None
