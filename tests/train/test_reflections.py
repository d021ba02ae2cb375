"""SFT, DPO and GRPO on reflections, against hand arithmetic and plain forward passes."""

import json
import math

import pytest
import torch
from peft import PeftModel
from tokenizers.processors import TemplateProcessing
from trl import GRPOTrainer

from reflectune.common import UserError
from reflectune.inference.engine.reflection import DIGIT_SHARES
from reflectune.store.manifest import load_recipe
from reflectune.store.run import Run
from reflectune.train.losses import ShareLoss
from tests.launching import history
from tests.runs import brief_model, cli, exact_recipe
from tests.train.conftest import dpo, grpo, sft

WHOLE_BATCH = {"per_device_train_batch_size": 64, "max_steps": 2, "save_steps": 1}
CHAT = brief_model().chat
DIGITS = CHAT.tokenize("0123456789")


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """Two steps of SFT and of DPO, each on all rows. The tokenizer adds a first token where it is let, as Llama's."""
    folder = tmp_path_factory.mktemp("reflections")
    plain = WHOLE_BATCH | {"beta": 0.2, "loss_type": ["sigmoid"]}
    sections = {"questions": {"dev_share": 0, "test_share": 0}, "sample": {"max_new_tokens": 4}}
    recipe = exact_recipe(folder, 4, sft=WHOLE_BATCH, dpo=plain, pairs={"per_question": 2}, **sections)
    tokenizer, first = brief_model().chat.tokenizer, "<|im_start|>"
    special = [(first, tokenizer.convert_tokens_to_ids(first))]
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(single=f"{first} $A", special_tokens=special)
    tokenizer.save_pretrained(folder / "policy")
    assert cli("run", "--config", recipe, "--stages", "[sample,summarize,sft,pairs,dpo]") is None
    return Run(load_recipe(recipe))


def policy(adapter=None):
    model = brief_model().model
    return PeftModel.from_pretrained(model, adapter, is_trainable=True) if adapter else model


def read(model, prompt, listed):
    """Write a reflection out, and return (kind, token, answer, log-probabilities) for each token after the answer."""
    parts = []
    for place, one in enumerate(listed):
        parts += [("name", token, one) for token in one.tokens]
        parts += [("name" if place else "mark", *CHAT.tokenize(" "), one), ("mark", *CHAT.tokenize("("), one)]
        parts.append(("digit", DIGITS[one.digit], one))
        parts += [("mark", token, one) for token in CHAT.tokenize(")<|im_end|>" if place == 2 else ")\nassistant\n")]
    answered = CHAT.encode(prompt, listed[0].answer)
    logits = model(torch.tensor([answered + [token for _, token, _ in parts]])).logits[0, len(answered) - 1 : -1]
    return [(*part, logprobs) for part, logprobs in zip(parts, logits.log_softmax(-1), strict=True)]


def digit_loss(logprobs, share):
    upper = next((digit for digit in range(1, 10) if DIGIT_SHARES[digit] >= share), 9)
    low, high = DIGIT_SHARES[upper - 1 : upper + 1]
    weight = min(1, (share - low) / (high - low))
    mean = logprobs[DIGITS].softmax(-1) @ torch.tensor(DIGIT_SHARES)
    return -(1 - weight) * logprobs[DIGITS[upper - 1]] - weight * logprobs[DIGITS[upper]] + 30 * (mean - share) ** 2


def norm_of_gradient(loss, model):
    gradients = torch.autograd.grad(loss, [one for one in model.parameters() if one.requires_grad])
    return torch.cat([one.flatten() for one in gradients]).norm().item()


def test_sft_takes_the_soft_labels_and_the_true_shares(finished):
    def loss(model):
        each = []
        for row in finished.sft_data():
            soft = iter(labels for one in row.listed for labels in one.soft_labels)
            for kind, token, one, logprobs in read(model, row.prompt, row.listed):
                labels = next(soft) if kind == "name" else {token: 1}
                naming = -sum(weight * logprobs[other] for other, weight in labels.items())
                each.append(digit_loss(logprobs, one.share) if kind == "digit" else naming)
        return torch.stack(each).mean()

    model = policy(finished.adapters.training("sft").snapshot(1))
    assert any(len(labels) > 1 for row in finished.sft_data() for one in row.listed for labels in one.soft_labels)
    assert history(finished.folder, "sft") == pytest.approx([loss(policy()).item(), loss(model).item()], abs=1e-4)
    assert history(finished.folder, "sft", "grad_norm")[1] == pytest.approx(norm_of_gradient(loss(model), model), 1e-3)


def test_dpo_chooses_the_alternatives_and_the_share_loss_holds_the_digits(finished):
    start = finished.adapters.training("sft").final
    reference = policy(start)

    def loss(model):
        margins, digits = [], []
        for row in finished.dpo_data():
            gains = []
            for listed in (row.chosen_listed, row.rejected_listed):
                now, then = (read(one, row.prompt, listed) for one in (model, reference))
                named = [sum(own[token] for kind, token, _, own in steps if kind == "name") for steps in (now, then)]
                gains.append(named[0] - named[1].detach())
                digits += [digit_loss(own, one.share) for kind, _, one, own in now if kind == "digit"]
            margins.append(gains[0] - gains[1])
        return -torch.nn.functional.logsigmoid(0.2 * torch.stack(margins)).mean() + 0.1 * torch.stack(digits).mean()

    for step, adapter in enumerate((start, finished.adapters.training("dpo").snapshot(1))):
        by_hand = loss(model := policy(adapter))
        assert history(finished.folder, "dpo")[step] == pytest.approx(by_hand.item(), abs=1e-4)
        assert history(finished.folder, "dpo", "grad_norm")[step] == pytest.approx(
            norm_of_gradient(by_hand, model), 1e-3
        )
    assert history(finished.folder, "dpo", "rewards/margins")[1] > 0


@pytest.mark.parametrize("option", ["gradient_checkpointing", "precompute_ref_log_probs"])
def test_options_that_save_memory_keep_dpos_losses(finished, again, option):
    run = again("dpo")
    assert cli("dpo", run.folder, f"--dpo.{option}", True) is None
    for figure in ("loss", "grad_norm"):
        assert history(run.folder, "dpo", figure) == pytest.approx(history(finished.folder, "dpo", figure), abs=1e-4)


def test_grpo_continues_the_base_models_answer_and_rewards_the_written_digits(again, monkeypatch):
    """A random model writes no reflection, so the replies are put in its mouth."""
    run, prompts = again(), []
    replies = [f" ({digit})\nassistant\nzz (0)\nassistant\nyy (0)<|im_end|>" for digit in (1, 9)]
    replies += ["no reflection<|im_end|>", " (1)"]  # unreadable, and cut off

    def generate(_trainer, ids, *_):
        prompts.extend(ids)
        return [CHAT.tokenize(reply) for reply in replies], None, None

    rewards, calculate = [], GRPOTrainer._calculate_rewards
    monkeypatch.setattr(GRPOTrainer, "_generate_single_turn", generate)
    monkeypatch.setattr(GRPOTrainer, "_calculate_rewards", lambda *all: rewards.append(calculate(*all)) or rewards[-1])
    options = {"max_steps": 1, "num_generations": 4, "per_device_train_batch_size": 4, "length_cost": 0}
    assert cli("grpo", run.folder, "--grpo", json.dumps(options)) is None
    shares = {tuple(CHAT.encode(row.prompt, row.listed[0].answer)): row.listed[0].share for row in run.sft_data()}
    assert tuple(prompts[0]) in shares
    true, (low, high, unreadable, cut_off) = shares[tuple(prompts[0])], rewards[0].flatten().tolist()
    assert high - low == pytest.approx(0.1 * (2 * 0.85 * true - 0.95**2 + 0.1**2), abs=1e-5)
    assert unreadable == cut_off < low
    assert math.isfinite(history(run.folder, "grpo", "grad_norm")[0])


@pytest.mark.parametrize(
    ("owner", "name", "value"), [(ShareLoss, "VERSION", 3), (ShareLoss.__init__, "__defaults__", (9,))]
)
def test_an_edited_loss_or_default_leaves_no_adapter_finished(again, monkeypatch, owner, name, value):
    run = again(dpo__start="main/sft")
    assert all(run.adapters.training(stage).is_finished for stage in ("sft", "dpo"))
    monkeypatch.setattr(owner, name, value)
    for train in (sft, dpo):
        with pytest.raises(UserError, match=r"other settings \(loss_options.(version|distance) was"):
            train(run)


def test_grpo_trains_on_its_own_samples_and_an_edited_reward_leaves_it_unfinished(again, monkeypatch):
    run = again(grpo={"max_steps": 1, "num_generations": 2, "per_device_train_batch_size": 2})
    assert grpo(run)["start"] == "main/sft"
    assert -1 < history(run.folder, "grpo", "reward")[0] < 0.1
    monkeypatch.setattr("reflectune.train.grpo.REWARD_VERSION", 2)
    with pytest.raises(UserError, match="reward_version was 1"):
        grpo(run)


def test_dpos_seeds_take_the_questions_in_other_orders(again):
    run = again("dpo", dpo__seeds=[0, 1], dpo__per_device_train_batch_size=2, dpo__save_steps=100)
    dpo(run)
    assert history(run.folder, "dpo-seed0") != history(run.folder, "dpo-seed1")


@pytest.mark.parametrize(
    ("sections", "said"),
    [
        ({"sft": {"loss": "share"}, "summarize": {"reflect": False}}, "unset sft.loss"),
        ({"plugins": {"share": {"anchor": 10}}}, "no option plugins.share.anchor"),
        ({"plugins": {"share": {"anchor": 10}}, "summarize": {"reflect": False}}, "no option plugins.share.anchor"),
        ({"plugins": {"share": {"anchor": 10}}, "stages": ["sample", "dpo"]}, "no option plugins.share.anchor"),
        ({"plugins": {"share": {"distance": "far"}}}, "plugins.share.distance must be a number"),
    ],
)
def test_a_share_loss_that_cannot_be_had_is_refused_before_any_work(tmp_path, sections, said):
    assert said in cli(
        "run",
        "--config",
        exact_recipe(
            tmp_path,
            4,
            **{"stages": ["sample", "summarize", "sft"], "questions": {"dev_share": 0, "test_share": 0}} | sections,
        ),
    )
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_reflections_train_in_bfloat16(again):
    run = again("adapters", policy__dtype="bfloat16")
    assert cli("run", run.folder, "--policy.dtype", "bfloat16") is None
    for stage in ("sft", "dpo"):
        first, last = history(run.folder, stage)
        assert last < first


def test_grpo_needs_a_start_that_can_reflect(again):
    with pytest.raises(UserError, match="run `reflectune sft` first"):
        grpo(again(grpo={"start": "base"}))
