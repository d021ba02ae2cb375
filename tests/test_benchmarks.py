"""The benchmarks run, the GPU check also on a machine with only torch and transformers, and their checks can fail."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from reflectune.inference.engine import attention as trie
from reflectune.inference.engine.sampler import Sampler
from reflectune.inference.generation import Request, chat_messages
from tests.llama import needs_llama_server
from tests.runs import brief_model, cli, exact_recipe
from tests.tiny import save_model, tiny_model

FOLDER = Path(__file__).parents[1] / "benchmarks"
ABSENT = ["pydantic", "rich", "trl", "datasets", "peft", "deepspeed", "accelerate", "scipy", "sklearn"]
BARE = f"""
import runpy, sys
sys.modules.update(dict.fromkeys({ABSENT}))
sys.path.insert(0, {str(FOLDER)!r})
runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""


@pytest.fixture
def gpu_check(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    import gpu_check

    return gpu_check


@pytest.mark.slow
def test_the_gpu_check_runs_on_a_bare_machine_and_says_what_it_skips():
    command = [sys.executable, "-c", BARE, FOLDER / "gpu_check.py", "--parts", "enumeration", "scoring", "steps"]
    done = subprocess.run([*command, "--model", "random-tiny"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    parts = json.loads(done.stdout)["parts"]
    assert parts["enumeration"]["agrees"] and "pydantic" in parts["steps"]["skipped"]


@pytest.mark.slow
def test_the_sampling_check_catches_a_narrowed_distribution(gpu_check):
    lm, requests = tiny_model(), [Request(chat_messages("", [], "?"), range(200), 1)]
    lm.model.lm_head.weight.data[94:] = 0  # only printable bytes survive decoding, so make the rest unlikely
    lm.model.lm_head.weight.data *= 2
    ours = [[reply.text for reply in replies] for replies in Sampler(lm).generate(requests)]
    torch.manual_seed(0)
    same, narrowed = (gpu_check.generate(lm, requests, 1, top_k) for top_k in (0, 3))
    assert abs(gpu_check.z_scores(lm, requests, ours, same)["surprisal"]) < 4
    assert gpu_check.z_scores(lm, requests, ours, narrowed)["surprisal"] > 4


@pytest.mark.slow
def test_the_gpu_check_passes_on_a_cpu(gpu_check, tmp_path, capsys):
    gpu_check.main(["--model", "random-tiny", "--output", str(tmp_path / "found.json")])
    found = json.loads(capsys.readouterr().out)
    assert found == json.loads((tmp_path / "found.json").read_text())
    assert {name.split("/")[0] for name in found["parts"]} == set(gpu_check.PARTS)
    assert all(part["agrees"] for name, part in found["parts"].items() if name != "cudnn")


@pytest.mark.slow
def test_the_gpu_check_records_wrong_attention_and_a_crash_and_goes_on(gpu_check, monkeypatch, capsys):
    attend = trie._attend
    monkeypatch.setattr(trie, "_attend", lambda q, k, v, bias, rule: attend(q * 0.8, k, v, bias, rule))
    monkeypatch.setattr(gpu_check.Parts, "steps", lambda _: 1 / 0)
    with pytest.raises(SystemExit, match="Failed"):
        gpu_check.main(["--model", "random-tiny", "--parts", "steps", "agreement"])
    found = json.loads(capsys.readouterr().out)
    assert found["failed"] == [
        "steps",
        *(f"agreement/{name}" for name in ("logits", "scores", "samples", "enumeration")),
    ]
    assert "ZeroDivisionError" in found["parts"]["steps"]["error"]


@pytest.mark.slow
@needs_llama_server
def test_the_parts_run_beside_the_release(monkeypatch, tmp_path, capsys):
    if subprocess.run(["git", "cat-file", "-e", "f312573"], cwd=FOLDER, capture_output=True).returncode:
        pytest.skip("this copy has no git history")
    monkeypatch.syspath_prepend(FOLDER)
    import run
    import speed

    monkeypatch.setattr(speed, "_PEER_CHANGES", speed._PEER_CHANGES[:1])
    assert cli("run", "--config", exact_recipe(tmp_path, 12), "--stages", "[sample,summarize,sft]") is None
    rated = {
        "question": "Who?",
        "answer": ["Al"],
        "def_correct_predictions": ["Al", "Bo"],
        "def_incorrect_predictions": ["Cy"],
    }
    (tmp_path / "rated.jsonl").write_text(2 * (json.dumps(rated) + "\n"))
    options = ["--model", save_model(brief_model(), tmp_path / "model"), "--questions", "2"]
    options += ["--run", str(tmp_path / "run"), "--file", str(tmp_path / "rated.jsonl")]
    capsys.readouterr()
    run.main(["sampling", "ranking", "second_seed", "drift", "grading", *options])
    found = json.loads(capsys.readouterr().out)
    assert found["sampling"]["ratios"].keys() == {"release", "llama_server"}
    assert found["sampling"]["tokens"]["ours"] == found["sampling"]["tokens"]["release"]
    assert found["ranking"]["same_share"] > 0.5
    assert [one["disk_mb"] > 0 for one in found["second_seed"].values()] == [False, True]
    assert 0 < found["drift"]["bfloat16"]["largest_change"] < 0.05
    assert [one["rate"] for one in found["grading"]["held_out"].values()] == [0.5, 0]


def test_the_peak_counts_tensors_that_are_alive_together(gpu_check):
    def allocate():
        for _ in range(3):
            torch.ones(10**6, device="cuda" if torch.cuda.is_available() else "cpu").exp()

    assert gpu_check.peak_mb(allocate) == pytest.approx(8, abs=0.1)
