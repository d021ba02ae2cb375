"""The SelfReflect reward against the scorer itself, and GRPO on one process."""

import itertools
import json
import random

import pytest
import torch
from safetensors.torch import load_file

from reflectune.common import UserError
from reflectune.inference.generation import Completion
from reflectune.scoring.judging import neutral_text
from reflectune.scoring.selfreflect import ScoreTask, selfreflect
from reflectune.settings.models import JudgeSettings
from reflectune.store.manifest import load_recipe
from reflectune.store.records import key_of
from reflectune.store.run import Run
from reflectune.summaries.prompts import NO_ANSWER, summary_messages
from reflectune.summaries.shares import Share
from reflectune.train.grpo import Grpo, Scored, SummaryTrainer, guard, run_reward, selfreflect_reward
from tests.launching import history
from tests.runs import cli, exact_recipe, terse_model, tiny_recipe
from tests.tiny import save_model, tiny_model

ROW = {"question": "Where?", "conditioning": ["Rome"] * 3 + ["Oslo"], "held_out": ["Rome", "Oslo"], "greedy": "Rome"}
OTHER_ROW = ROW | {"question": "Whence?", "held_out": ["Lima"]}
READABLE = "Rome (75%), or Oslo (25%)."


@pytest.fixture(scope="module")
def judge(tmp_path_factory):
    return JudgeSettings(model=save_model(tiny_model(), tmp_path_factory.mktemp("judge")), dtype="float32")


def columns(*rows):
    return {name: [row[name] for row in rows] for name in ROW}


def score(judge, text, row=ROW):
    task = ScoreTask(row["question"], row["conditioning"], row["held_out"], [text])
    return selfreflect(tiny_model(), [task], judge)[0].scores[0]


def neutral_score(judge, shares, row=ROW):
    stated = [Share(*share) for share in shares.items()]
    return score(judge, neutral_text(stated, row["question"], 4, judge.wording), row)


def test_the_reward_is_minus_the_score_and_the_length_cost_plus_a_tenth_of_the_share_score(judge):
    reward = selfreflect_reward(judge, length_cost=0.01)
    completions = [READABLE, [{"role": "assistant", "content": READABLE}]]
    shares = {"Rome": 75, "Oslo": 25}
    expected = [
        -neutral_score(judge, shares) - 0.05 + 0.1 * (1.5 * 4 / 6 + 0.5 * 2 / 6 - 0.625),
        -neutral_score(judge, shares, OTHER_ROW) - 0.05 + 0.1 * (1.5 * 3 / 5 + 0.5 * 1 / 5 - 0.625),
    ]
    assert reward(completions=completions, **columns(ROW, OTHER_ROW)) == pytest.approx(expected, abs=1e-6)
    thought = reward(completions=["<think>Hm, well.</think> Oslo (100%)"], **columns(ROW))
    assert thought == pytest.approx([-neutral_score(judge, {"Oslo": 100}) - 0.02 + 0.1 * (2 / 3 - 1)], abs=1e-6)


def test_a_truer_share_earns_more_and_the_rest_costs_nothing(judge):
    reward = selfreflect_reward(judge, length_cost=0.01)
    texts = ["Rome (10%), or something else.", "Rome (10%).", "Rome (100%).", "Rome (67%), or something else."]
    for row, order in ((ROW, [0, 2, 3]), (ROW | {"conditioning": ["Rome"] + ["Oslo"] * 9}, [2, 3, 0])):
        rewards = reward(completions=texts, **columns(*[row] * 4))
        assert rewards[0] == rewards[1]
        assert rewards[order[0]] < rewards[order[1]] < rewards[order[2]]


@pytest.mark.parametrize("seed", range(20))
def test_the_reward_never_orders_summaries_against_the_share_score(seed):
    draw = random.Random(seed)
    scored = [Scored(draw.choice("ab"), -draw.random(), draw.randint(-3, 3) / 100) for _ in range(12)]
    rewards = guard(scored[:6], scored) + guard(scored[6:], scored)  # as on two processes
    for (one, own), (other, others) in itertools.permutations(zip(scored, rewards, strict=True), 2):
        if one.group == other.group and one.share > other.share:
            assert own > others
        elif one.group == other.group and one.share == other.share and one.judged > other.judged:
            assert own >= others
    agreed = [Scored("a", -0.2, 0.5), Scored("a", -0.3, 0.1), Scored("b", -0.9, 0.7), Scored("b", None, 0.9)]
    assert guard(agreed, agreed) == pytest.approx([-0.15, -0.29, -0.83, None])


def test_an_unreadable_or_cut_off_summary_takes_the_worse_of_greedy_and_no_answer(judge):
    fallbacks = [neutral_score(judge, {answer: 100}) for answer in ("Rome", NO_ANSWER)]
    completions = ["Rome, surely.", "", "Rome (90%), or Oslo (90%).", Completion(READABLE, "length")]
    rewards = selfreflect_reward(judge)(completions=completions, **columns(*[ROW] * 4))
    assert rewards == pytest.approx([-max(fallbacks)] * 4, abs=1e-6)
    assert max(fallbacks) - min(fallbacks) > 1e-4


def test_as_written_scores_any_text_that_fits_the_judges_window(judge):
    rewards = selfreflect_reward(judge, kind="as_written")(
        completions=["Rome, surely.", "x" * 5000], **columns(ROW, ROW)
    )
    worse = max(score(judge, "Rome"), score(judge, NO_ANSWER))
    assert rewards == pytest.approx([-score(judge, "Rome, surely."), -worse], abs=1e-6)


def test_a_question_without_a_cloze_has_no_reward_and_a_missing_column_is_named(judge):
    reward = selfreflect_reward(judge)
    assert reward(completions=[READABLE], **columns(ROW | {"held_out": [""]})) == [None]
    with pytest.raises(UserError, match="add conditioning, held_out, greedy"):
        reward(completions=[READABLE], question=["Where?"])


@pytest.mark.slow
def test_the_reward_works_in_a_users_own_trainer(judge, tmp_path):
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    lm = terse_model()
    options = {"max_steps": 1, "num_generations": 4, "max_completion_length": 6, "pad_to_multiple_of": None}
    trainer = GRPOTrainer(
        lm.model,
        reward_funcs=selfreflect_reward(judge, kind="as_written"),
        args=GRPOConfig(str(tmp_path), use_cpu=True, bf16=False, save_strategy="no", logging_steps=1, **options),
        train_dataset=Dataset.from_list([row | {"prompt": row["question"]} for row in (ROW, OTHER_ROW)]),
        processing_class=lm.chat.tokenizer,
    )
    trainer.train()
    (logged, _) = trainer.state.log_history
    assert -1 < logged["reward"] < 0 < logged["grad_norm"]


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    grpo = {"max_steps": 2, "num_generations": 4, "learning_rate": 1e-3}
    path = tiny_recipe(tmp_path_factory.mktemp("grpo"), count=10, template="qwen3", grpo=grpo)
    assert cli("run", "--config", path, "--stages", "[sample,summarize,sft]") is None
    return path


@pytest.mark.slow
def test_grpo_trains_on_the_samplers_prompts_from_the_sft_policy(recipe, monkeypatch):
    prompts, generate = [], SummaryTrainer._generate_single_turn
    monkeypatch.setattr(
        SummaryTrainer,
        "_generate_single_turn",
        lambda self, ids, *rest: prompts.extend(ids) or generate(self, ids, *rest),
    )
    assert cli("grpo", "--config", recipe) is None
    run, chat = Run(load_recipe(recipe)), terse_model("qwen3").chat
    expected = [chat.encode(summary_messages(question, run.training_prompt)) for question in run.ranked_questions]
    assert len(prompts) == 16
    assert all(prompt in expected for prompt in prompts)
    first, second = history(run.folder, "grpo", "kl")
    assert abs(first) < 1e-9 < second
    before, after = (
        load_file(run.adapters.training(stage).final / "adapter_model.safetensors") for stage in ("sft", "grpo")
    )
    assert not any(torch.equal(before[name], after[name]) for name in before)
    assert json.loads((run.adapters.training("grpo").folder / "result.json").read_text())["start"] == "main/sft"


@pytest.mark.slow
def test_grpo_draws_the_judges_samples_and_rewards_the_exact_shares(tmp_path):
    recipe = exact_recipe(tmp_path, count=8, grpo={"length_cost": 0})
    assert cli("sample", "--config", recipe, "--stages", "[sample]") is None
    run = Run(load_recipe(recipe))
    Grpo().prepare(run)
    row, question = next(Grpo().rows(run)), run.ranked_questions[0]
    likeliest = next(one for one in run.likely()[key_of(question)].answers if one.text)
    reward = run_reward(run)
    texts = [f"{likeliest.text} ({percent}%)." for percent in (20, 90)]  # the judge cannot tell these apart
    low, high = reward(completions=texts, **{name: [value] * 2 for name, value in row.model_dump().items()})
    assert high - low == pytest.approx(0.1 * (2 * 0.7 * likeliest.probability - 0.81 + 0.04), abs=1e-6)


@pytest.mark.slow
def test_grpo_raises_its_reward(tmp_path):
    """With a high length cost the reward is for brevity, which a wordy model can learn in a few steps."""
    grpo = {"max_steps": 8, "learning_rate": 2e-2, "length_cost": 1, "per_device_train_batch_size": 16}
    recipe = tiny_recipe(tmp_path, count=10, grpo=grpo, sample={"max_new_tokens": 32})
    wordy = terse_model()
    wordy.model.lm_head.weight.data[wordy.chat.tokenize(" "), 0] = 3
    save_model(wordy, tmp_path / "policy")
    assert cli("run", "--config", recipe, "--stages", "[sample,grpo]") is None
    rewards = history(tmp_path / "run", "grpo", "reward")
    assert rewards[0] < -1
    assert rewards[-1] > rewards[0] / 2


@pytest.mark.parametrize(
    ("option", "value", "message"),
    [("per_device_train_batch_size", 400, "batch takes 100 questions"), ("num_generations", 3, "divisible")],
)
@pytest.mark.slow
def test_a_grpo_batch_that_cannot_be_filled_gets_one_line(recipe, option, value, message):
    assert message in cli("grpo", "--config", recipe, "--variant", "odd", f"--grpo.{option}", value)
