"""The package as a user installs it, outside the checkout: a new CSV becomes a published adapter."""

import json
import os
import shutil
import subprocess
import sys
from importlib.util import find_spec

import pytest

from tests.launching import ENVIRONMENT, ROOT, as_options
from tests.runs import exact_recipe

pytestmark = pytest.mark.slow
# All commands in one process, since the libraries' imports are most of the time.
COMMANDS = """
import json, sys
from importlib.metadata import entry_points
import reflectune

assert reflectune.__file__.startswith(sys.argv[1]), reflectune.__file__
for words in json.loads(sys.argv[2]):
    entry_points(group="console_scripts")["reflectune"].load()(words)
"""


def call(*words, **options):
    done = subprocess.run([*map(str, words)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("source", "training", "adapter"),
    [
        ("wheel", ["dpo", "--launcher", "zero2"], "dpo"),
        ("git", ["run", "--sweep.columns", "[shares]", "--stages", "[sft, sweep]"], "sft"),
    ],
)
def test_a_new_csv_becomes_a_published_adapter(tmp_path, source, training, adapter):
    clone, site, home = (tmp_path / name for name in ("clone", "site", "home"))
    for name in ("src", "configs", "accelerate_configs"):
        shutil.copytree(ROOT / name, clone / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, clone)
    pip, alone = (
        [sys.executable, "-m", "pip"],
        ["--no-deps", *(["--no-build-isolation"] if find_spec("hatchling") else [])],
    )
    if source == "wheel":
        call(*pip, "wheel", *alone, "--wheel-dir", tmp_path, clone)
        (package,) = tmp_path.glob("*.whl")
    else:
        for words in (["init"], ["add", "."], ["-c", "user.name=test", "-c", "user.email=", "commit", "-m", "Test"]):
            call("git", *words, cwd=clone, env={"PATH": os.environ["PATH"]})
        package = f"git+{clone.as_uri()}"
    call(*pip, "install", *alone, "--no-compile", "--target", site, package)
    shutil.rmtree(clone)

    once = {"max_steps": 1}
    tiny = exact_recipe(home, questions={"source": "my.csv"}, sample={"max_new_tokens": 4}, sft=once, dpo=once)
    (home / "my.csv").write_text("question,answer\n" + "".join(f"What is item {number}?,b\n" for number in range(12)))
    commands = [
        ["init", "my.csv", "--config", "7b-ours"],
        [*training, *as_options(tiny), "--run_dir", "runs/mine"],
        ["publish", "runs/mine", *(["--checkpoint", "main/dpo"] if adapter == "dpo" else [])],
    ]
    environment = os.environ | ENVIRONMENT | {"PYTHONPATH": str(site), "CUDA_VISIBLE_DEVICES": ""}
    call(sys.executable, "-c", COMMANDS, site, json.dumps(commands), cwd=home, env=environment)

    assert "Qwen" in (home / "my.yaml").read_text()
    result = json.loads((home / f"runs/mine/adapters/main/{adapter}/result.json").read_text())
    assert (result["start"], result["zero_stage"]) == (("main/sft", 2) if adapter == "dpo" else ("base", 0))
    exported = {path.name for path in (home / f"runs/mine/export/main-{adapter}").iterdir()}
    assert {"README.md", "adapter_config.json", "adapter_model.safetensors"} <= exported
