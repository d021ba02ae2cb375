"""SFT and DPO on one process, against losses computed by hand from plain forward passes."""

import json
import logging
import math
import subprocess
import sys

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file

from reflectune.common import UserError
from reflectune.store.manifest import load_recipe
from reflectune.store.records import DpoRow, SftRow
from reflectune.store.run import Run
from reflectune.train.dpo import encode_pair
from reflectune.train.setup import Encoder
from reflectune.train.sft import encode_row
from tests.launching import history
from tests.runs import cli, terse_model, tiny_recipe
from tests.tiny import TEMPLATES, tiny_model
from tests.train.conftest import dpo, sft

WHOLE_BATCH = {"per_device_train_batch_size": 64, "num_train_epochs": 2, "save_steps": 1}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """Two steps of each trainer, each on all rows."""
    folder = tmp_path_factory.mktemp("training")
    recipe = tiny_recipe(folder, count=12, sft=WHOLE_BATCH, dpo=WHOLE_BATCH | {"beta": 0.2, "loss_type": ["sigmoid"]})
    assert cli("run", "--config", recipe, "--stages", "[sample,summarize,sft,pairs,dpo]") is None
    return Run(load_recipe(recipe))


def log_probabilities(rows, side, adapter=None):
    """For each row, the log-probability of each token of its completion and of the stop token."""
    lm = terse_model()
    model = PeftModel.from_pretrained(lm.model, adapter) if adapter else lm.model
    result = []
    for row in rows:
        prompt = lm.chat.encode(row.prompt)
        reply = lm.chat.tokenize(getattr(row, side)[0]["content"] + "<|im_end|>")
        with torch.no_grad():
            logits = model(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1]
        result.append(logits.log_softmax(-1)[range(len(reply)), reply])
    return result


def sft_loss(rows, adapter=None):
    return -torch.cat(log_probabilities(rows, "completion", adapter)).mean().item()


def weights(folder):
    return load_file(folder / "adapter_model.safetensors")


@pytest.mark.parametrize("template", TEMPLATES)
@pytest.mark.parametrize("thinking", [False, True])
def test_a_row_is_the_samplers_prompt_the_completion_and_one_stop_token(template, thinking):
    chat = tiny_model(template=template, thinking=thinking).chat
    stop = TEMPLATES[template][1]
    messages = [{"role": "system", "content": "Sum up."}, {"role": "user", "content": f"Why {stop}?"}]
    shared = {"key": "k", "text_key": "t", "prompt": chat.prepare(messages), "chat_template_kwargs": {}}
    reply = [{"role": "assistant", "content": f"a {stop} (70%)."}]
    columns = encode_row(Encoder(chat), SftRow(**shared, completion=reply))
    prompt = chat.encode(messages)
    trained = columns["input_ids"][len(prompt) :]
    assert columns["input_ids"][: len(prompt)] == prompt
    assert columns["labels"] == [-100] * len(prompt) + trained
    assert chat.tokenizer.decode(trained).replace("\u200b", "") == f"a {stop} (70%).{stop}"
    assert trained.index(chat.tokenizer.convert_tokens_to_ids(stop)) == len(trained) - 1

    sources = {"chosen_source": "", "rejected_source": "", "chosen_score": 0, "rejected_score": 1}
    pair = DpoRow(**shared, **sources, chosen=reply, rejected=[{"role": "assistant", "content": ""}])
    expected = {"prompt_ids": prompt, "chosen_ids": trained, "rejected_ids": trained[-1:]}
    assert encode_pair(Encoder(chat), pair) == expected | {"length": len(prompt + trained)}


def test_the_stop_token_is_the_templates_where_the_tokenizer_ends_text_with_another():
    chat = tiny_model(template="llama3").chat
    chat.tokenizer.eos_token = "<|begin_of_text|>"
    assert chat.tokenizer.decode([Encoder(chat).stop]) == "<|eot_id|>"


def test_the_sft_loss_is_that_of_the_completion_and_its_stop_token_alone(finished):
    rows, training = list(finished.sft_data()), finished.adapters.training("sft")
    by_hand = [sft_loss(rows), sft_loss(rows, training.snapshot(1))]
    assert history(finished.folder, "sft") == pytest.approx(by_hand, abs=1e-4)
    assert by_hand[1] < by_hand[0]


def test_dpo_starts_at_ln_2_and_keeps_the_sft_policy_as_its_reference(finished):
    rows = list(finished.dpo_data())

    def margins(adapter):
        chosen, rejected = (log_probabilities(rows, side, adapter) for side in ("chosen", "rejected"))
        return torch.stack([one.sum() - other.sum() for one, other in zip(chosen, rejected, strict=True)])

    gains = margins(finished.adapters.training("dpo").snapshot(1)) - margins(finished.adapters.training("sft").final)
    second = -torch.nn.functional.logsigmoid(0.2 * gains).mean().item()
    assert history(finished.folder, "dpo") == pytest.approx([math.log(2), second], abs=1e-4)
    assert second < math.log(2) - 0.01


@pytest.mark.slow
def test_dpo_can_start_from_the_base_model(again):
    run = again(variant="cold", dpo__start="base")
    assert cli("pairs", run.folder, "--variant", "cold", "--dpo.start", "base") is None
    result = dpo(run)
    assert (result["start"], result["first_loss"]) == ("base", pytest.approx(math.log(2)))
    assert result["last_loss"] < result["first_loss"]


def test_an_adapter_folder_holds_the_adapter_its_usage_and_its_questions(finished):
    keys = sorted({row.text_key for row in finished.sft_data()})
    for stage in ("sft", "dpo"):
        training = finished.adapters.training(stage)
        for folder, step in ((training.snapshot(1), 1), (training.final, 2)):
            names = ["adapter_config.json", "adapter_model.safetensors", "reflectune.json", "trained_on.json"]
            assert sorted(path.name for path in folder.iterdir()) == names
            assert finished.adapters.named(str(folder)).usage == finished.adapters.metadata(step)
            assert json.loads((folder / "trained_on.json").read_text()) == keys
            assert all("lora_" in name and tensor.dtype == torch.float32 for name, tensor in weights(folder).items())


@pytest.mark.slow
def test_an_adapter_inherits_the_questions_of_its_start(again):
    run = again("dpo")
    (run.adapters.training("sft").final / "trained_on.json").write_text('["from the start"]')
    dpo(run)
    assert run.adapters.named("main/dpo").trained_on() == {"from the start", *(row.text_key for row in run.dpo_data())}


@pytest.mark.slow
def test_training_moves_the_adapter_and_not_the_judge(tmp_path):
    """Here the judge is the policy's own model. Its scores after training are those of a run that trained nothing."""
    recipe = tiny_recipe(tmp_path, count=8, judge={"model": str(tmp_path / "policy")}, pairs={"attempts": 0})
    for name, stages in (("trained", "[sample,summarize,sft,pairs]"), ("untrained", "[sample,summarize,pairs]")):
        assert cli("run", "--config", recipe, "--run_dir", tmp_path / name, "--stages", stages) is None
    trained, untrained = (Run(load_recipe(tmp_path / name)) for name in ("trained", "untrained"))
    assert list(trained.scores()) == list(untrained.scores()) != []
    assert all(tensor.any() for tensor in weights(trained.adapters.training("sft").final).values())


@pytest.mark.slow
def test_the_final_adapter_loads_on_the_plain_base_in_a_fresh_process(finished):
    row, final = next(iter(finished.dpo_data())), finished.adapters.training("dpo").final
    code = """
import json, sys, torch, warnings
from peft import PeftConfig, PeftModel
from transformers import AutoModelForCausalLM
base = AutoModelForCausalLM.from_pretrained(PeftConfig.from_pretrained(sys.argv[1]).base_model_name_or_path)
warnings.filterwarnings("error", ".*missing adapter keys")
logits = PeftModel.from_pretrained(base, sys.argv[1])(torch.tensor([json.loads(sys.argv[2])])).logits
print(json.dumps(logits[0, -1].log_softmax(-1).tolist()))
"""
    chat = terse_model().chat
    printed = subprocess.check_output([sys.executable, "-c", code, final, json.dumps(chat.encode(row.prompt))])
    fresh = json.loads(printed.splitlines()[-1])[chat.tokenize(row.chosen[0]["content"])[0]]
    of_dpo, of_sft = (
        log_probabilities([row], "chosen", one)[0][0] for one in (final, finished.adapters.training("sft").final)
    )
    assert fresh == pytest.approx(of_dpo.item(), abs=1e-5)
    assert fresh != pytest.approx(of_sft.item(), abs=1e-4)


def test_an_adapter_inherits_the_unknown_past_of_its_start(finished, again):
    run = again("dpo")
    (run.adapters.training("sft").final / "trained_on.json").unlink()
    dpo(run)
    assert run.adapters.named("main/dpo").has_unknown_past
    assert not finished.adapters.named("main/dpo").has_unknown_past


def test_an_option_set_to_null_is_another_setting(again):
    with pytest.raises(UserError, match="pad_to_multiple_of was 'unset', is now None"):
        sft(again(sft__pad_to_multiple_of=None))


@pytest.mark.parametrize(
    ("then", "environment", "warned"),
    [
        (64, {"WORLD_SIZE": "8"}, True),
        (64, {"WORLD_SIZE": "8", "REFLECTUNE_SHARED_BATCH": "8"}, False),
        (512, {}, True),
    ],
)
def test_an_adapter_of_another_global_batch_is_noticed(again, monkeypatch, caplog, then, environment, warned):
    run = again(variant="other")
    result = run.adapters.training("sft").folder / "result.json"
    result.write_text(json.dumps(json.loads(result.read_text()) | {"global_batch_size": then}))
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    sft(run)
    assert (f"at a global batch of {then}" in caplog.text) == warned


def test_a_training_resumes_only_at_its_own_global_batch(again, monkeypatch):
    run = again("adapters")
    with monkeypatch.context() as patch:
        patch.setattr("reflectune.train.setup.TrainJob.finish", lambda *_: sys.exit())
        with pytest.raises(SystemExit):
            sft(run)
    monkeypatch.setenv("REFLECTUNE_SHARED_BATCH", "2")
    with pytest.raises(UserError, match=r"began on 1 process \(global batch 64, now 32\)"):
        sft(run)


def test_a_finished_trainer_is_skipped_whatever_it_logs(finished, again):
    run = again(sft__logging_steps=5, sft__save_steps=100)
    written = {path: path.stat().st_mtime_ns for path in run.folder.rglob("*")}
    assert sft(run) == sft(finished)
    assert {path: path.stat().st_mtime_ns for path in run.folder.rglob("*")} == written


def test_another_beta_is_refused_in_place_and_trains_as_a_variant(finished, again):
    with pytest.raises(UserError, match=r"dpo.beta was 0.2, is now 0.5\); add --variant"):
        dpo(again(dpo__beta=0.5))
    run = again(dpo__beta=0.5, variant="strong")
    assert dpo(run)["adapter"] == "adapters/strong/dpo/final"
    assert run.dpo_data().folder.name == finished.dpo_data().folder.name
    digests = [one.adapters.named(name).adapter_digest for one, name in ((finished, "main/dpo"), (run, "main/dpo"))]
    assert digests[0] == digests[1] != run.adapters.named("strong/dpo").adapter_digest


def test_long_rows_are_dropped_and_counted_never_cut(finished, again, caplog):
    rows, chat = list(finished.sft_data()), terse_model().chat
    lengths = [len(chat.encode(row.prompt)) + len(row.completion[0]["content"].encode()) + 1 for row in rows]
    limit = max(lengths) - 1
    kept = [row for row, length in zip(rows, lengths, strict=True) if length <= limit]
    run = again("adapters", sft__max_length=limit)
    with caplog.at_level(logging.WARNING):
        result = sft(run)
    assert (result["rows"], result["dropped_too_long"]) == (len(kept), len(rows) - len(kept))
    assert result["first_loss"] == pytest.approx(sft_loss(kept), abs=1e-4)
    assert run.adapters.named("main/sft").trained_on() == {row.text_key for row in kept}
    assert f"Dropped {len(rows) - len(kept)} of {len(rows)} rows" in caplog.text


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"sft__max_length": 5}, "longer than 5 tokens; raise sft.max_length"),
        ({"sft__lr_scheduler_type": "wavy"}, "TRL refuses the sft settings: wavy is not a valid"),
        ({"sft__max_steps": 1, "sft__warmup_steps": 1}, "left the adapter all zero"),
        ({"sft__learning_rate": 1e37, "sft__save_steps": 100, "sft__max_steps": 3}, "loss is nan.*lower sft.learning"),
    ],
)
@pytest.mark.slow
def test_a_failed_training_gets_one_line_and_leaves_room_for_the_cure(again, overrides, message):
    run = again("adapters", **overrides)
    with pytest.raises(UserError, match=message) as raised:
        sft(run)
    assert "\n" not in str(raised.value)
    assert not run.adapters.training("sft").final.exists()
    assert sft(again(sft__max_steps=1))["steps"] == 1


def test_a_librarys_error_is_not_blamed_on_the_recipe(again, monkeypatch):
    monkeypatch.setattr("trl.SFTTrainer.compute_loss", lambda *_, **__: int("a bug"))
    with pytest.raises(ValueError, match="a bug"):
        sft(again("adapters"))


@pytest.mark.parametrize("damage", ["missing", "nan", "empty"])
@pytest.mark.slow
def test_a_broken_adapter_never_becomes_final(again, monkeypatch, damage):
    save = PeftModel.save_pretrained

    def save_badly(model, folder, **options):
        save(model, folder, **options)
        tensors = weights(folder)
        name, tensor = tensors.popitem()
        replaced = {"missing": {}, "nan": {name: tensor * math.nan}, "empty": {name: torch.empty(0)}}[damage]
        save_file(tensors | replaced, folder / "adapter_model.safetensors")

    monkeypatch.setattr(PeftModel, "save_pretrained", save_badly)
    run = again("adapters", sft__max_steps=1)
    with pytest.raises(UserError, match="is broken"):
        sft(run)
    assert not run.adapters.training("sft").final.exists()


def test_the_lm_head_sees_only_trained_positions(finished, again, monkeypatch):
    from trl.trainer.utils import _ChunkedLogProbFunction as head

    seen, apply = [], head.apply
    monkeypatch.setattr(head, "apply", lambda states, *rest: seen.append(len(states)) or apply(states, *rest))
    sft(again("adapters", sft__max_steps=1))
    assert seen == [sum(len(row.completion[0]["content"].encode()) + 1 for row in finished.sft_data())]


@pytest.mark.parametrize("option", ["gradient_checkpointing", "precompute_ref_log_probs"])
@pytest.mark.slow
def test_options_that_save_memory_keep_the_losses(finished, again, option):
    run = again("dpo", **{f"dpo__{option}": True})
    dpo(run)
    assert history(run.folder, "dpo") == pytest.approx(history(finished.folder, "dpo"), abs=1e-4)


@pytest.mark.slow
def test_packed_rows_do_not_see_each_other(finished, again):
    result = sft(again("adapters", sft__packing=True, sft__max_length=400, sft__max_steps=1))
    assert result["first_loss"] == pytest.approx(history(finished.folder, "sft")[0], abs=1e-4)


@pytest.mark.slow
def test_the_tracker_logs_under_the_run_and_nothing_is_printed_or_sent(again, capfd, monkeypatch):
    sent = []
    monkeypatch.delenv("CI", raising=False)
    monkeypatch.setattr("trl.trainer.base_trainer.send_telemetry", lambda **ping: sent.append(ping))
    run = again("adapters", report_to="tensorboard", sft__max_steps=1)
    sft(run)
    assert list(run.folder.glob("adapters/main/sft/logs/events.out.tfevents.*"))
    assert (capfd.readouterr().out, sent) == ("", [])


@pytest.mark.parametrize("policy", [{"dtype": "bfloat16"}, {"dtype": "bfloat16", "load_in_4bit": True}], ids=str)
@pytest.mark.slow
def test_a_smaller_base_trains_too(tmp_path, policy):
    recipe = tiny_recipe(tmp_path, count=8, template="qwen3", policy=policy, sft=WHOLE_BATCH, dpo=WHOLE_BATCH)
    assert cli("run", "--config", recipe, "--stages", "[sample,summarize,sft,pairs,dpo]") is None
    assert history(tmp_path / "run", "dpo")[0] == pytest.approx(math.log(2), abs=1e-4)
    for stage in ("sft", "dpo"):
        first, last = history(tmp_path / "run", stage)
        assert last < first
