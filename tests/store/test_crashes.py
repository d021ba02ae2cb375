"""Stop real processes in mid-run, start the same command again, and get the unbroken run's results."""

import json
import os
import re
import shutil
import signal

import pytest
import torch
from safetensors.torch import load_file

from tests.launching import Forked, Trap, history, records, wait_for
from tests.runs import brief_recipe, cli, exact_recipe

pytestmark = pytest.mark.slow
STAGES = ["sample", "summarize", "sft", "pairs", "dpo", "grpo", "sweep"]
BATCH = r"/pending/\w+\.jsonl$"


class Unbroken:
    """A run that nothing disturbed, with a copy of its folder before and after each stage."""

    def __init__(self, folder):
        self.folder = folder
        self.recipe = brief_recipe(
            folder,
            summarize={"batch_size": 4},
            lora={"lora_dropout": 0.1},  # so that a resumed run needs its random state too
            sft={"num_train_epochs": 2, "save_steps": 2},
            dpo={"max_steps": 6, "save_steps": 2},
            grpo={"max_steps": 4, "save_steps": 2, "num_generations": 4, "learning_rate": 1e-3},
            # Exact probabilities differ by rounding from batch to batch, so they have a test of their own.
            sweep={"snapshots": False, "columns": ["selfreflect", "accuracy", "confidence"]},
        )
        self.batches = {}
        (folder / "run").mkdir()
        for stage in STAGES:
            shutil.copytree(folder / "run", folder / f"before-{stage}")
            command = Forked(stage, "--config", self.recipe)
            command.succeed()
            self.batches[stage] = batches(command)
            shutil.copytree(folder / "run", self.after(stage))

    def after(self, stage):
        return self.folder / f"after-{stage}"

    def redo(self, stage, run):
        """Set `run` up as it was before a stage, and return the command that does the stage there."""
        shutil.copytree(self.folder / f"before-{stage}", run)
        return [stage, "--config", self.recipe, "--run_dir", run]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return Unbroken(tmp_path_factory.mktemp("unbroken"))


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


def batches(command):
    return sum(bool(re.search(BATCH, path)) for path in command.renamed)


def adapters(run):
    """Every file of every adapter, and nothing may be left of the checkpoints."""
    assert not list(run.glob("adapters/*/*/resume"))
    return {path.relative_to(run): path.read_bytes() for path in run.glob("adapters/*/*/*/*")}


def figures(run):
    return [json.loads(path.read_text())["figures"] for path in run.glob("**/results.json")]


def kill(words, trap, **options):
    command = Forked(*words, trap=trap, **options)
    command.wait_until_trapped()
    assert command.wait().code != 0
    return command


@pytest.mark.parametrize(
    ("stage", "trap"),
    [
        ("sample", Trap(BATCH, 11)),  # between the tables of one batch
        ("sample", Trap(r"records\.jsonl", 2)),  # one table merged, three not
        ("sample", Trap(r"settings\.json")),
        ("summarize", Trap(BATCH, 3)),
        ("summarize", Trap(r"data/sft.*records\.jsonl")),
        ("pairs", Trap(r"scores/.*" + BATCH, 2)),
        ("pairs", Trap(r"manifest\.json")),
        ("sweep", Trap(BATCH, 6)),
        ("sweep", Trap(r"results\.json")),
    ],
    ids=str,
)
def test_a_killed_data_stage_redoes_at_most_one_batch(unbroken, run, stage, trap):
    words = unbroken.redo(stage, run)
    killed = kill(words, trap)
    again = Forked(*words)
    again.succeed()
    assert records(run) == records(unbroken.after(stage))
    assert figures(run) == figures(unbroken.after(stage))
    assert bool(figures(run)) == (stage == "sweep")
    assert batches(killed) + batches(again) == unbroken.batches[stage]


@pytest.mark.distributed
@pytest.mark.parametrize(
    ("stage", "before", "after"),
    [("sample", 2, 1), ("sample", 1, 2), ("summarize", 1, 2), ("pairs", 2, 1), ("sweep", 2, 1), ("sweep", 1, 2)],
)
def test_a_data_stage_carries_on_with_another_number_of_processes(unbroken, run, stage, before, after):
    words = unbroken.redo(stage, run)
    killed = kill(words, Trap(BATCH, 5 if stage == "sample" else 2, rank=before - 1), processes=before)
    again = Forked(*words, processes=after)
    again.succeed()
    assert records(run) == records(unbroken.after(stage))
    # A rename is noted just before it happens, so the process that is ended from outside may have noted one too many.
    assert batches(killed) and batches(again)
    assert batches(killed) + batches(again) - unbroken.batches[stage] in range(before)


@pytest.mark.parametrize(
    ("stage", "trap", "resumed"),
    [
        ("sft", Trap(r"checkpoint-2/adapter_config"), None),  # no whole checkpoint yet
        ("sft", Trap(r"checkpoint-8/adapter_config"), 6),  # in the second epoch, with a half-written checkpoint
        ("sft", Trap(r"sft/step-4$"), 2),
        ("sft", Trap(r"checkpoint-4/whole"), 2),  # its snapshot is there already
        ("sft", Trap(r"sft/final$"), 8),
        ("dpo", Trap(r"checkpoint-4/whole"), 2),  # the reference must still be the SFT policy
        ("grpo", Trap(r"grpo/final$"), 2),
    ],
    ids=str,
)
def test_a_killed_trainer_ends_with_the_unbroken_adapter(unbroken, run, stage, trap, resumed):
    words = unbroken.redo(stage, run)
    kill(words, trap)
    assert not (run / "adapters/main" / stage / "final").exists()
    log = Forked(*words).succeed().err
    assert re.findall(r"Carrying on from checkpoint-(\d+)", log) == ([str(resumed)] if resumed else [])
    assert history(run, stage) == history(unbroken.after(stage), stage)
    assert adapters(run) == adapters(unbroken.after(stage))


def test_every_snapshot_and_two_optimizer_states_are_kept(unbroken, run):
    kill(unbroken.redo("sft", run), Trap(r"sft/final$"))
    folder = run / "adapters/main/sft"
    assert sorted(path.name for path in folder.glob("step-*")) == ["step-2", "step-4", "step-6", "step-8"]
    assert sorted(path.parent.name for path in folder.rglob("optimizer.pt")) == ["checkpoint-6", "checkpoint-8"]


@pytest.mark.distributed
@pytest.mark.parametrize("zero", [None, 2, 3])
def test_dpo_killed_on_two_processes_ends_with_their_unbroken_adapter(unbroken, run, tmp_path, zero):
    launch = {"processes": 2, "zero": zero}
    shorter = ["--dpo.max_steps", 4, "--dpo.per_device_train_batch_size", 1]
    Forked(*unbroken.redo("dpo", tmp_path / "whole"), *shorter, **launch).succeed()
    words = [*unbroken.redo("dpo", run), *shorter]
    kill(words, Trap(r"dpo/final$"), **launch)

    checkpoint = run / "adapters/main/dpo/resume/checkpoint-2"
    assert all("lora_" in name for name in load_file(checkpoint / "adapter_model.safetensors"))
    assert not (checkpoint / "ref").exists()
    states = list(checkpoint.rglob("*model_states.pt"))
    assert bool(states) == bool(zero)
    for path in states:  # DeepSpeed's own files must not hold the frozen base either
        state = torch.load(path, weights_only=False)
        assert not state["frozen_param_fragments"]
        assert all("lora_" in name for name in state["module"])

    refusal = Forked(*words).wait()
    assert re.search(r"error: .* began on 2 processes.* cannot carry on with 1 process; launch it as", refusal.err)
    assert "Carrying on from checkpoint-2" in Forked(*words, **launch).succeed().err
    assert history(run, "dpo") == history(tmp_path / "whole", "dpo")
    assert adapters(run) == adapters(tmp_path / "whole")


@pytest.mark.distributed
@pytest.mark.parametrize("zero", [2, 3])
def test_bfloat16_trains_under_zero(unbroken, run, zero):
    stages = ["run", "--stages", "[sample,summarize,sft,pairs,dpo]", "--policy.dtype", "bfloat16"]
    shorter = ["--sft.max_steps", 2, "--dpo.max_steps", 2, "--pairs.limit", 8, "--dpo.gradient_checkpointing", "true"]
    Forked(*stages, *unbroken.redo("sample", run)[1:], *shorter, processes=2, zero=zero).succeed()
    # Under ZeRO-3 the reference's log-probabilities of about -265 differ from the policy's by rounding, 1 in 10,000.
    assert history(run, "dpo")[0] == pytest.approx(0.6931, abs=3e-3 if zero == 3 else 1e-3)
    sft, dpo = (load_file(run / f"adapters/main/{stage}/final/adapter_model.safetensors") for stage in ("sft", "dpo"))
    assert not any(torch.equal(sft[name], dpo[name]) for name in sft)


@pytest.mark.parametrize(
    ("stage", "trap"), [("sample", Trap(BATCH, 9, "SIGINT")), ("sft", Trap("step-4$", 1, "SIGINT"))]
)
def test_ctrl_c_says_how_to_go_on(unbroken, run, stage, trap):
    words = unbroken.redo(stage, run)
    stopped = Forked(*words, trap=trap).wait()
    assert stopped.code == 130
    assert "run the same command again" in stopped.err.splitlines()[-1]
    assert "Traceback" not in stopped.err
    Forked(*words).succeed()
    assert records(run) == records(unbroken.after(stage))
    assert adapters(run) == adapters(unbroken.after(stage))


@pytest.mark.parametrize(
    ("stage", "largest_file"),
    # In turn these stop: a merge, the tokenized rows, the adapter's weights, the optimizer's state.
    [("sample", 4_000), ("sft", 8_000), ("sft", 19_000), ("sft", 30_000)],
)
def test_a_full_disk_gets_one_line_and_harms_nothing(unbroken, run, stage, largest_file):
    words = unbroken.redo(stage, run)
    full = Forked(*words, largest_file=largest_file).wait()
    assert full.code == 1
    assert re.match("error: .*disk is full.*free some space", full.err.splitlines()[-1])
    assert "Traceback" not in full.err
    Forked(*words).succeed()
    assert records(run) == records(unbroken.after(stage))
    assert adapters(run) == adapters(unbroken.after(stage))


@pytest.mark.parametrize(("stage", "pattern"), [("sample", BATCH), ("sft", "checkpoint-4/whole")])
def test_a_second_writer_is_refused_and_harms_nothing(unbroken, run, stage, pattern):
    words = unbroken.redo(stage, run)
    first = Forked(*words, trap=Trap(pattern, action="SIGSTOP"))
    first.wait_until_trapped()
    try:
        second = Forked(*words).wait()
    finally:
        os.kill(first.children[0].pid, signal.SIGCONT)
    first.succeed()
    assert second.code == 1
    assert second.err.splitlines()[-1].startswith("error: Another process is writing")
    assert records(run) == records(unbroken.after(stage))
    assert adapters(run) == adapters(unbroken.after(stage))


@pytest.mark.distributed
def test_the_others_wait_for_a_slow_process(unbroken, run):
    command = Forked(*unbroken.redo("sample", run), processes=2, trap=Trap(BATCH, action="SIGSTOP", rank=1))
    command.wait_until_trapped()
    try:
        wait_for(lambda: batches(command) == unbroken.batches["sample"] // 2)  # the first has done all of its share
        assert not list(run.glob("**/records.jsonl"))
    finally:
        os.kill(command.children[1].pid, signal.SIGCONT)
    command.succeed()
    assert records(run) == records(unbroken.after("sample"))


@pytest.mark.distributed
@pytest.mark.parametrize("batch_size", [32, 7])
def test_each_question_is_done_once_where_a_process_gets_none_or_fewer(unbroken, run, batch_size):
    Forked(*unbroken.redo("sample", run), "--sample.batch_size", batch_size, processes=3).succeed()
    assert records(run) == records(unbroken.after("sample"))


def test_more_questions_reuse_those_that_are_done(unbroken, run):
    words = unbroken.redo("sample", run)
    fewer = run.with_name("fewer.jsonl")
    fewer.write_text("".join((unbroken.folder / "q.jsonl").read_text().splitlines(keepends=True)[:28]))
    Forked(*words, "--questions.source", fewer).succeed()
    more = Forked(*words)
    assert "4 of 4" in more.succeed().err
    assert records(run) == records(unbroken.after("sample"))


@pytest.mark.distributed
def test_enumeration_resumes_on_two_processes_and_agrees_with_one(tmp_path, run):
    recipe = exact_recipe(tmp_path, sample={"batch_size": 1}, stages=["sample"], sweep={"columns": ["shares"]})
    assert cli("sample", "--config", recipe, "--run_dir", tmp_path / "alone") is None
    kill(["sample", "--config", recipe], Trap(BATCH, 3))
    Forked("sample", "--config", recipe, processes=2).succeed()

    def probabilities(folder):
        (table,) = (table for name, table in records(folder).items() if name.startswith("samples/likely"))
        return {(key, one["text"]): one["probability"] for key, own in table.items() for one in own["answers"]}

    assert len({key for key, _ in probabilities(run)}) == 32
    assert probabilities(run) == pytest.approx(probabilities(tmp_path / "alone"), abs=1e-6)
