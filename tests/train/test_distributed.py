"""Two real processes, through the shipped scripts and launcher configs, against one process, on reflections.

Where a machine has two GPUs these tests use them, in bfloat16 too: `pytest -m distributed` checks a cluster's node.
"""

import json
import os
import re
import shutil
import subprocess

import pytest
import torch
import yaml
from accelerate.commands.launch import launch_command, launch_command_parser
from safetensors.torch import load_file
from torch.distributed.run import determine_local_world_size

from reflectune.inference.manager import attach
from tests.launching import ROOT, Launch, as_options, free_port, has_gpus, history, records
from tests.runs import brief_model, cli, exact_recipe

pytestmark = [pytest.mark.slow, pytest.mark.distributed]
# One process takes 4 rows a step; two take 1 row each, twice.
SAME_GLOBAL_BATCH = [
    f"--{stage}.{option}"
    for stage in ("sft", "dpo")
    for option in ("per_device_train_batch_size=1", "gradient_accumulation_steps=2")
]
ONE_SIDED_LOSS = """
import os
from reflectune.train.losses import ShareLoss

def loss(batch):
    if os.environ["RANK"] == "1":
        assert batch.base_logits().shape == batch.logits.shape
    return ShareLoss()(batch)
"""


class Alone:
    """A run on reflections on one process, which the launches must match."""

    def __init__(self, folder, dtype):
        self.run, self.exact = folder / "run", dtype == "float32"
        (folder / "my.csv").write_text("question,answer\n" + "".join(f"What is item {n}?,b\n" for n in range(32)))
        self.recipe = exact_recipe(
            folder,
            32,  # 17 rows fill every batch; several processes would fill a short one with repeats
            questions={"source": str(folder / "my.csv")},
            policy={"dtype": dtype},
            sample={"max_new_tokens": 4},
            pairs={"per_question": 2},
            lora={"layers": 0.5},
            sft={"max_steps": 3, "save_steps": 2},
            dpo={"max_steps": 3, "save_steps": 2},
            grpo={"max_steps": 2, "num_generations": 4, "per_device_train_batch_size": 2, "learning_rate": 1e-3},
            sweep={"snapshots": False},
        )
        assert cli("run", "--config", self.recipe, "--stages", "[sample,summarize,sft,pairs,dpo]") is None

    def options(self, run):
        """Return the options that repeat the training in `run`. DPO gets this run's very start, and so its pairs."""
        shutil.copytree(self.run, run, ignore=shutil.ignore_patterns("adapters"))
        start = self.run / "adapters/main/sft/final"
        return ["--config", self.recipe, "--run_dir", run, "--dpo.start", start, *SAME_GLOBAL_BATCH]

    def check(self, run, stage, zero):
        result = json.loads((run / "adapters/main" / stage / "result.json").read_text())
        assert (result["processes"], result["zero_stage"], result["global_batch_size"]) == (2, zero, 4)
        for figure in ("loss", "grad_norm"):
            tolerance = {"abs": 1e-3} if self.exact else {"rel": 0.2}
            assert history(run, stage, figure) == pytest.approx(history(self.run, stage, figure), **tolerance)
        for name in ("step-2", "final"):
            ours, theirs = (folder / "adapters/main" / stage / name for folder in (self.run, run))
            check_adapter(theirs)
            if self.exact:
                expected, found = (load_file(folder / "adapter_model.safetensors") for folder in (ours, theirs))
                torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)


def other_paths(folder):
    """Options that must leave the training as it is: checkpointing, and the share loss as a plug-in."""
    (folder / "mine.py").write_text(ONE_SIDED_LOSS)
    checkpointing = [f"--{stage}.gradient_checkpointing=true" for stage in ("sft", "dpo")]
    return ["--sft.loss", f"{folder}/mine.py:loss", *checkpointing]


def check_adapter(folder):
    """It loads on the plain base, and changes its logits."""
    model, tokens = brief_model().model, torch.arange(20)[None]
    before = model(tokens).logits
    assert not torch.allclose(attach(model, folder)(tokens).logits, before, atol=1e-3)
    assert not (folder / "ref").exists()


@pytest.fixture(scope="module", params=["float32", "bfloat16"] if has_gpus() else ["float32"])
def alone(request, tmp_path_factory):
    return Alone(tmp_path_factory.mktemp("alone"), request.param)


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.mark.parametrize(("config", "zero"), [("ddp", 0), ("zero2", 2), ("zero3", 3)])
def test_the_dpo_script_makes_all_that_an_empty_folder_lacks_and_matches_one_process(alone, run, config, zero):
    """No recipe is named, so the stages are the starter's. `pairs` loads whole models after SFT has sharded its own."""
    more = [*SAME_GLOBAL_BATCH, *(other_paths(run.parent) if zero != 2 else ())]
    ended = Launch(config, "train/dpo.py", *as_options(alone.recipe), "--run_dir", run, *more).succeed()
    assert "find_unused_parameters" not in ended.err and (zero or ended.out == "")  # DeepSpeed's launcher prints
    assert ended.err.count(": sample, summarize, sft, pairs, dpo\n") == 1
    assert json.loads((run / "adapters/main/dpo/result.json").read_text())["start"] == "main/sft"
    if not has_gpus():  # there rounding may tip a sample, and the training data with it
        expected = records(alone.run)
        for name in ("samples/greedy-*", "samples/held_out-*"):
            for table, made in records(run, name).items():
                assert made.items() <= expected[table].items()
        alone.check(run, "sft", zero)
        alone.check(run, "dpo", zero)
    check_adapter(run / "adapters/main/dpo/final")


def test_every_trainer_and_a_sweep_run_in_one_launch_with_offloading(alone, run):
    """GRPO's judge and the sweep load whole models after a trainer has sharded its own."""
    stages = "[sft,dpo,grpo,sweep]"
    Launch("zero3_offload", "-m", "reflectune", "run", "--stages", stages, *alone.options(run)).succeed()
    alone.check(run, "sft", zero=3)
    alone.check(run, "dpo", zero=3)
    check_adapter(run / "adapters/main/grpo/final")
    assert history(run, "grpo", "kl")[0] == pytest.approx(0, abs=1e-3)
    assert all(-1 < reward < 0.1 for reward in history(run, "grpo", "reward"))
    (results,) = run.glob("**/results.json")
    assert {"main/sft", "main/dpo", "main/grpo"} <= {one["name"] for one in json.loads(results.read_text())["systems"]}


def test_two_nodes_on_loopback_match_one_process(alone, run):
    options, port = alone.options(run), free_port()
    shutil.rmtree(run / "data")
    command = ["-m", "reflectune", "run", "--stages", "[summarize,sft]", *options]
    nodes = [
        Launch("multi_node", "--machine_rank", node, *(["--gpu_ids", node] * has_gpus()), *command, port=port)
        for node in (0, 1)
    ]
    try:
        for node in nodes:
            node.succeed()
    finally:
        nodes[1].stop()
    alone.check(run, "sft", zero=3)


def test_a_process_that_fails_ends_the_launch_with_its_message(alone, run):
    """Only the first process tokenizes, so it fails alone while the second waits for it."""
    ended = Launch("ddp", "train/sft.py", *alone.options(run), "--sft.max_length", 5).wait()
    assert ended.code == 1
    assert len(re.findall(r"^error: All \d+ sft rows are longer than 5 tokens", ended.err, re.MULTILINE)) == 1


def test_the_single_process_config_runs_the_grpo_script(alone, run):
    options = [*alone.options(run), "--grpo.per_device_train_batch_size", 4, "--summarize.reflect", "false"]
    options += ["--grpo.start", "base"]
    assert Launch("single", "train/grpo.py", *options, processes=1).succeed().out == ""
    check_adapter(run / "adapters/main/grpo/final")


def test_no_launcher_config_sets_what_the_recipe_does():
    for path in (ROOT / "accelerate_configs").glob("*.yaml"):
        config = yaml.safe_load(path.read_text())
        assert config["mixed_precision"] == "no"
        for name in ("gradient_accumulation_steps", "gradient_clipping"):
            assert config.get("deepspeed_config", {name: "auto"})[name] == "auto"


@pytest.mark.parametrize("config", ["ddp", "zero2", "zero3", "zero3_offload"])
@pytest.mark.parametrize("gpus", [1, 3])
def test_a_launcher_config_starts_a_process_for_each_gpu(monkeypatch, config, gpus):
    started = []
    monkeypatch.setattr("torch.distributed.run.run", started.append)
    monkeypatch.setattr("accelerate.commands.launch.check_cuda_p2p_ib_support", lambda: True)
    words = ["--config_file", str(ROOT / f"accelerate_configs/{config}.yaml"), "--main_process_port=0", "train/dpo.py"]
    launch_command(launch_command_parser().parse_args(words))
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: gpus)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("cuda"))
    assert determine_local_world_size(started[0].nproc_per_node) == gpus


def test_the_slurm_example_gives_each_node_its_rank(tmp_path):
    """With stand-ins for Slurm's two commands and for the launcher, which prints its arguments."""
    stand_ins = {
        "scontrol": "printf 'node-a\\nnode-b\\n'",
        "srun": 'shift; for node in 0 1; do SLURM_NODEID=$node "$@"; done',
        "accelerate": "printf '%s|' \"$@\"; echo",
    }
    for name, body in stand_ins.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{body}\n")
        (tmp_path / name).chmod(0o755)
    slurm = {"SLURM_JOB_NODELIST": "node-[a-b]", "SLURM_NNODES": "2", "SLURM_GPUS_ON_NODE": "8"}
    command = ["bash", ROOT / "accelerate_configs/slurm.sh", "train/dpo.py", "--config", "my recipe.yaml"]
    printed = subprocess.check_output(command, env=slurm | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}, text=True)
    assert printed.splitlines() == [
        f"launch|--machine_rank|{node}|--config_file|accelerate_configs/multi_node.yaml|--num_machines|2|"
        "--num_processes|16|--main_process_ip|node-a|train/dpo.py|--config|my recipe.yaml|"
        for node in (0, 1)
    ]
