"""The speed benchmarks run, on a machine with only torch and transformers, and their checks can fail."""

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
from tests.runs import brief_model
from tests.tiny import save_model, tiny_model

FOLDER = Path(__file__).parents[1] / "benchmarks"
ABSENT = ["pydantic", "rich", "trl", "datasets", "peft", "deepspeed", "accelerate", "scipy", "sklearn"]
BARE = f"""
import runpy, sys
sys.modules.update(dict.fromkeys({ABSENT}))
sys.path.insert(0, {str(FOLDER)!r})
runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""


def run_bare(script, *options):
    command = [sys.executable, "-c", BARE, FOLDER / script, "--json", "--model", "random-tiny"]
    done = subprocess.run([*command, *options], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.slow
@pytest.mark.parametrize(("script", "figures"), [("scoring.py", {"of_limit"}), ("sampling.py", set())])
def test_a_benchmark_agrees_with_its_baseline_on_a_bare_machine(script, figures):
    result = run_bare(script, "--questions", "1", "--quick", "--samples", "4", "--dtype", "float32")
    assert set(result) >= figures | {"speedup", "peak_memory_mb", "versions", "hardware", "threads"}
    assert [workload["agrees"] for workload in result["workloads"].values()] == [True, True]


@pytest.mark.slow
def test_the_gpu_check_runs_on_a_bare_machine_and_says_what_it_skips():
    parts = run_bare("gpu_check.py", "--device", "cpu", "--parts", "enumeration", "steps")["parts"]
    assert parts["enumeration"]["agrees"] and "pydantic" in parts["steps"]["skipped"]


@pytest.mark.slow
def test_the_sampling_check_catches_a_narrowed_distribution(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    import sampling

    lm, requests = tiny_model(), [Request(chat_messages("", [], "?"), range(200), 1)]
    lm.model.lm_head.weight.data[94:] = 0  # only printable bytes survive decoding, so make the rest unlikely
    lm.model.lm_head.weight.data *= 2
    ours = [[reply.text for reply in replies] for replies in Sampler(lm).generate(requests)]
    torch.manual_seed(0)
    same, narrowed = (sampling.generate(lm, requests, 200, top_k) for top_k in (0, 3))
    assert abs(sampling.z_scores(lm, requests, ours, same)["surprisal"]) < 4
    assert sampling.z_scores(lm, requests, ours, narrowed)["surprisal"] > 4


@pytest.fixture
def gpu_check(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    import gpu_check

    return gpu_check


@pytest.mark.slow
def test_the_gpu_check_passes_on_a_cpu(gpu_check, tmp_path, capsys):
    gpu_check.main(["--device", "cpu", "--output", str(tmp_path / "found.json")])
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
        gpu_check.main(["--device", "cpu", "--parts", "steps", "agreement"])
    found = json.loads(capsys.readouterr().out)
    assert found["failed"] == [
        "steps",
        *(f"agreement/{name}" for name in ("logits", "scores", "samples", "enumeration")),
    ]
    assert "ZeroDivisionError" in found["parts"]["steps"]["error"]


@pytest.mark.slow
@needs_llama_server
def test_the_whole_benchmark_runs_and_its_sides_agree(monkeypatch, tmp_path, capsys):
    monkeypatch.syspath_prepend(FOLDER)
    import run

    model = save_model(brief_model(), tmp_path / "model")
    run.main(["--quick", "--json", "--model", model, "--dtype", "float32", "--questions", "2"])
    found = json.loads(capsys.readouterr().out.splitlines()[-1])  # saving the model above makes DeepSpeed print
    assert all(found[part]["ratio"] > 0 for part in ("sampling", "enumeration", "training", "ask"))
    assert found["ask"]["readable"] == 1 and found["ask"]["likelihood_error"] < 1e-3


def test_a_profile_counts_the_operations_of_dense_layers(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    from harness import Cost

    monkeypatch.setattr(Cost, "profiling", True)
    cost = Cost("cpu")
    for bias in (True, False):
        with cost.measuring():
            torch.nn.Linear(30, 50, bias=bias)(torch.ones(1, 7, 30)).softmax(-1)
    assert cost.profile["dense_gflop"] == pytest.approx(2 * (2 * 7 * 30 * 50) / 1e9)
    assert 0 < cost.profile["dense_seconds"] < cost.profile["seconds"]
