"""The cards' commands on a real vLLM, where one is on PATH. It needs an environment of its own, so CI has none."""

import json
import os
import runpy
import shutil
import signal
import subprocess
from contextlib import contextmanager, suppress

import pytest
from peft import LoraConfig, get_peft_model

from reflectune.publish.card import EXAMPLE_QUESTION
from reflectune.serving.asking import load
from reflectune.store.files import write_json
from reflectune.store.manifest import load_recipe
from reflectune.store.run import Run
from tests.llama import free_port, wait_until_healthy
from tests.publish.cards import commands, output_of
from tests.runs import cli, exact_recipe
from tests.tiny import save_model, tiny_model

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("vllm"), reason="vllm is not on PATH")]
# Nothing leaves this machine, and a CPU build takes little memory.
QUIET = {"VLLM_NO_USAGE_STATS": "1", "HF_HUB_OFFLINE": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
SMALL = {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}


@contextmanager
def vllm_server(folder, base):
    """Start the card's server in the export's folder, and yield its address and the card's next command."""
    (words, ask), port, log = commands(folder, "vllm"), free_port(), folder.with_suffix(".log")
    words = [str(base) if word == "BASE_FOLDER" else word for word in words]
    words += ["--host", "127.0.0.1", "--port", str(port), "--enforce-eager", "--dtype", "float32"]
    with log.open("w") as output:
        options = {"cwd": folder, "env": os.environ | QUIET | SMALL, "stdout": output, "stderr": output}
        process = subprocess.Popen(words, start_new_session=True, **options)
    try:
        yield wait_until_healthy(process, f"http://127.0.0.1:{port}", log), ask
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def exported(folder, reflects, *options):
    """Export a random adapter on a model whose heads are wide enough for vLLM. Returns what `ask` loads."""
    summarize = {} if reflects else {"teacher": "tally", "instruction": "Sum up."}
    recipe = exact_recipe(folder, 4, stages=["sample"], summarize=summarize)
    assert cli("run", "--config", recipe) is None
    lm = tiny_model(template="qwen3", hidden_size=128, head_dim=32, vocab_size=320, initializer_range=0.1)
    lm.model.lm_head.weight.data[[not lm.chat.tokenizer.decode(token).isalnum() for token in range(320)]] = 0
    save_model(lm, folder / "policy")
    lora = LoraConfig(r=4, lora_alpha=4, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM")
    get_peft_model(lm.model, lora).save_pretrained(folder / "lora")
    write_json(folder / "lora/reflectune.json", Run(load_recipe(recipe)).adapters.metadata().model_dump(mode="json"))
    assert cli("publish", folder / "run", "--checkpoint", folder / "lora", "--output", folder / "out", *options) is None
    return load(folder / "lora", dtype="float32")


@pytest.mark.parametrize("options", [[], ["--merge"]])
def test_a_reflection_is_that_of_ask(tmp_path, monkeypatch, options):
    expected = exported(tmp_path, True, *options).ask(EXAMPLE_QUESTION)
    script = runpy.run_path(str(tmp_path / "out/reflect.py"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with vllm_server(tmp_path / "out", tmp_path / "policy") as (url, ask):
        assert output_of(ask, tmp_path / "out", url) == f"{expected.summary}\n"
        _, listed = script["reflect"](script["Server"]("vllm", url), EXAMPLE_QUESTION)
    assert len(expected.shares) == 3
    assert script["shares"](listed) == [(one.answer, pytest.approx(one.percent, abs=0.2)) for one in expected.shares]


def test_a_whole_summary_is_that_of_ask_even_without_the_flag_for_text_contents(tmp_path):
    expected = exported(tmp_path, False).ask(EXAMPLE_QUESTION).summary
    card = tmp_path / "out/README.md"  # without the flag, vLLM hands the template parts
    card.write_text(card.read_text().replace(" --chat-template-content-format string", ""))
    with vllm_server(tmp_path / "out", tmp_path / "policy") as (url, curl):
        reply = json.loads(output_of(curl, tmp_path / "out", url))
    assert reply["choices"][0]["message"]["content"].strip() == expected != ""
