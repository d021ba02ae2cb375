"""Seeds, the digest of the rows, and a user's trainer."""

import json
import math
import shutil

import pytest
import torch
from safetensors.torch import load_file

from reflectune.common import UserError
from reflectune.eval.measure import find_checkpoints, seed_groups
from reflectune.inference.manager import ModelManager
from reflectune.store.checkpoints import locate
from reflectune.train.trainers import train
from tests.runs import cli
from tests.train.conftest import dpo, grpo, sft

PLUGIN = """
from trl import DPOConfig, DPOTrainer

class Reversed:
    trainer_class, config_class = DPOTrainer, DPOConfig

    def rows(self, run):
        for pair in run.dpo_data():
            yield {"text_key": pair.text_key, "prompt": pair.prompt, "chosen": pair.rejected, "rejected": pair.chosen}

class Keyless(Reversed):
    def rows(self, run):
        yield {"prompt": "Where?"}

class Failing(Reversed):
    def rows(self, run):
        return 1 / 0

def function(run):
    pass
"""


def found(run):
    return find_checkpoints(run, ModelManager(run.recipe.nli))


def weights(run, name):
    return load_file(run.adapters.named(name).adapter / "adapter_model.safetensors")


def with_other_target(run):
    first, *others = run.sft_data()
    run.sft_data().write_whole(
        [first.model_copy(update={"completion": [{"role": "assistant", "content": "x"}]}), *others]
    )


def test_one_command_trains_each_seed_from_the_same_seeds_sft_and_the_sweep_groups_them(finished, again):
    run = again("adapters", sft__seeds=[0, 1], dpo__seeds=[0, 1], sft__save_steps=1)
    data = {path: path.read_bytes() for path in run.folder.glob("*/*/records.jsonl")}
    assert sft(run)["seeds"]["1"]["adapter"] == "adapters/main/sft-seed1/final"
    assert [one["start"] for one in dpo(run)["seeds"].values()] == ["main/sft-seed0", "main/sft-seed1"]
    assert {path: path.read_bytes() for path in run.folder.glob("*/*/records.jsonl")} == data
    first, second = weights(run, "main/sft-seed0"), weights(run, "main/sft-seed1")
    torch.testing.assert_close(first, weights(finished, "main/sft"))
    assert not any(torch.allclose(first[name], second[name]) for name in first)

    assert sft(again(variant="alone", sft__seeds=[], sft__seed=1))["adapter"] == "adapters/main/sft-seed1/final"
    sft(again(variant="hot", sft__seed=2, sft__learning_rate=0.05))
    assert seed_groups(run, found(run).checkpoints) == {
        "main/sft-seeds/step-1": ["main/sft-seed0/step-1", "main/sft-seed1/step-1"],
        "main/sft-seeds": ["main/sft-seed0", "main/sft-seed1"],
        "main/dpo-seeds": ["main/dpo-seed0", "main/dpo-seed1"],
    }
    assert seed_groups(run, [run.adapters.named(name) for name in ("main/sft-seed0", "main/sft-seed0/final")]) == {}
    second_round = again(variant="next", dpo__start="main/dpo", dpo__seeds=[1, 0])
    assert second_round.adapters.start_of("dpo").name == "main/dpo-seed1"


@pytest.mark.parametrize(("values", "message"), [({"seeds": [1, 1]}, "twice"), ({"seed": 1, "seeds": [2]}, "both set")])
def test_unclear_seeds_are_refused(again, values, message):
    with pytest.raises(UserError, match=message):
        again(**{f"sft__{key}": value for key, value in values.items()})


def test_an_adapter_of_other_rows_is_refused_and_never_lent_to_a_variant(again):
    with_other_target(run := again())
    with pytest.raises(UserError, match=r"trained on other rows.*--variant"):
        sft(run)
    assert again(variant="new").adapters.training("sft").folder == run.folder / "adapters/new/sft"


def test_an_adapter_without_a_digest_is_accepted(finished, again):
    with_other_target(run := again("rows.json"))
    assert sft(run) == sft(again(variant="new")) == sft(finished)


def test_the_order_of_rows_and_the_scores_of_pairs_change_nothing(finished, again):
    run = again("adapters")
    run.sft_data().write_whole(list(run.sft_data())[::-1])
    sft(run)
    assert run.adapters.named("main/sft").adapter_digest == finished.adapters.named("main/sft").adapter_digest
    run.dpo_data().write_whole([row.model_copy(update={"chosen_score": 9}) for row in run.dpo_data()][::-1])
    assert run.adapters.rows_digest("dpo") == finished.adapters.rows_digest("dpo") != run.adapters.rows_digest("sft")


@pytest.mark.parametrize(("stage", "maker"), [("sft", "summarize"), ("dpo", "pairs")])
def test_a_training_set_that_was_cut_is_refused(again, stage, maker):
    run = again()
    path = getattr(run, f"{stage}_data")().path
    shutil.rmtree(run.folder / "adapters/main" / stage)
    path.write_text("".join(path.read_text().splitlines(keepends=True)[:-1]))
    assert f"cut or edited after it was written; run `reflectune {maker}`" in cli(stage, run.folder)


@pytest.mark.parametrize("trainer", [dpo, grpo])
def test_a_shuffled_control_is_no_start(again, trainer):
    run = again("dpo")
    usage = run.adapters.training("sft").final / "reflectune.json"
    usage.write_text(json.dumps(json.loads(usage.read_text()) | {"shuffled": True}))
    with pytest.raises(UserError, match="main/sft is a shuffled control"):
        trainer(run)


def test_a_users_trainer_gets_snapshots_a_start_and_a_place_in_the_sweep(again, tmp_path):
    (tmp_path / "mine.py").write_text(PLUGIN)
    options = {"max_steps": 2, "save_steps": 1, "beta": 0.3, "learning_rate": 1e-3, "per_device_train_batch_size": 64}
    stage = f"{tmp_path}/mine.py:Reversed"
    run = again(stages=[stage], plugins={"Reversed": options})
    result = train(run, stage)
    assert (result["adapter"], result["start"]) == ("adapters/main/Reversed/final", "main/sft")
    assert result["last_loss"] < result["first_loss"] == pytest.approx(math.log(2))
    assert [one.name for one in found(run).checkpoints][-3:] == ["main/dpo", "main/Reversed/step-1", "main/Reversed"]
    assert run.adapters.named("main/Reversed").trained_on() >= {row.text_key for row in run.dpo_data()}
    with pytest.raises(UserError, match=r"Unknown recipe key plugins\.Reversed\.bta"):
        train(again(variant="typo", stages=[stage], plugins={"Reversed": {"bta": 1}}), stage)
    (tmp_path / "mine.py").write_text(PLUGIN + "# edited")
    with pytest.raises(UserError, match=r"other settings \(trainer was"):
        train(run, stage)


@pytest.mark.parametrize(
    ("name", "message"),
    [("Keyless", "text_key"), ("Failing", "ZeroDivisionError"), ("function", "no trainer"), ("sft", "name of its own")],
)
def test_a_faulty_trainer_gets_one_line(finished, tmp_path, name, message):
    (tmp_path / "mine.py").write_text(PLUGIN)
    with pytest.raises(UserError, match=message):
        train(finished, f"{tmp_path}/mine.py:{name}")


def test_a_checkpoint_that_failed_on_another_process_is_skipped_here_too(finished, monkeypatch):
    monkeypatch.setattr("reflectune.eval.measure.from_all", lambda own: [own, {"main/sft": "unreadable"}])
    selection = found(finished)
    assert [one.name for one in selection.checkpoints] == ["base", "main/dpo"]
    assert selection.skipped == {"main/sft": "unreadable"}


def test_every_way_to_name_an_adapter_leads_to_its_folder(finished):
    final = finished.folder / "adapters/main/sft/final"
    assert {locate(name, finished.folder) for name in ("main/sft", "main/sft/final", str(final.parent))} == {final}
    assert locate(finished.recipe.policy.model).name == "policy"
    with pytest.raises(UserError, match="no adapter main/grpo"):
        finished.adapters.named("main/grpo")
