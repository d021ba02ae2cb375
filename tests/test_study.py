"""What the study adds: the targets' forms, the weight of shares in the loss, and the shuffled control."""

import re
import shutil

import pytest
import torch

from reflectune.models.generation import Completion
from reflectune.questions.question import Question
from reflectune.recipe import load_recipe
from reflectune.runs.records import key_of
from reflectune.runs.results import last_sweep, read_results
from reflectune.runs.run import Run
from reflectune.summaries import strategies
from reflectune.summaries.grouping import Grouper
from reflectune.summaries.shares import Share, read_shares
from reflectune.train.share_weights import ShareWeights
from tests.launching import history
from tests.runs import brief_recipe, cli, terse_model, tiny_recipe
from tests.test_training import log_probabilities


def test_a_tally_opens_with_the_greedy_answer_only_where_a_sample_holds_it():
    samples = [Completion(text, "stop") for text in ["Oslo"] * 6 + ["Bern"] * 3 + ["Rome"]]

    def tally(first):
        return strategies.tally(Question("Where?"), samples, Grouper(), 2, first=first)

    assert tally(None) == [Share("Oslo", 60), Share("Bern", 30)]
    assert tally("rome.") == [Share("Rome", 10), Share("Oslo", 59)]  # one sample in ten stands alone: 6 - 0.1
    assert tally("Riga") == tally("") == [Share("Oslo", 59), Share("Bern", 29)]


def test_answers_that_were_all_drawn_once_get_the_least_share_beside_the_greedy_one():
    samples = [Completion(f"Town {letter}", "stop") for letter in "bcdefghijk"]
    shares = strategies.tally(Question("Where?"), samples, Grouper(), 3, first="Town k")
    assert shares == [Share("Town k", 10), Share("Town b", 1), Share("Town c", 1)]


def test_only_percentages_are_weighted():
    chat = terse_model().chat
    tokens = chat.tokenize("1989 (100%), or 5 % (5%).")
    weights = ShareWeights(chat.tokenizer, 4)(torch.tensor([tokens]))[0].tolist()
    assert set(weights) == {1, 4}
    assert (
        chat.tokenizer.decode([token for token, weight in zip(tokens, weights, strict=True) if weight == 4]) == "100%5%"
    )


def test_the_weighted_loss_is_the_hand_computed_one_across_accumulation(tmp_path):
    sft = {"share_weight": 3, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 8}
    recipe = tiny_recipe(tmp_path, count=12, sft=sft)
    assert cli("run", "--config", recipe, "--stages", "[sample,summarize,sft]") is None
    run = Run(load_recipe(recipe))
    rows, tokenize = list(run.sft_data()), terse_model().chat.tokenize
    weighted = count = 0
    for row, logs in zip(rows, log_probabilities(rows, "completion"), strict=True):
        parts = re.split(r"(\d+%)", row.completion[0]["content"] + "<|im_end|>")
        weights = [3 if index % 2 else 1 for index, part in enumerate(parts) for _ in tokenize(part)]
        weighted, count = weighted - (logs * torch.tensor(weights)).sum().item(), count + len(weights)
    assert history(run.folder, "sft")[0] == pytest.approx(weighted / count, abs=1e-4)


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    path = brief_recipe(tmp_path_factory.mktemp("study"), sweep={"snapshots": False, "columns": ["selfreflect"]})
    assert cli("run", "--config", path, "--stages", "[sample,summarize,sft]") is None
    control = ["--variant", "shuffled", "--summarize.shuffle_shares", "true"]
    assert cli("run", "--config", path, "--stages", "[summarize,sft]", *control) is None
    return path


def targets(recipe, **form):
    run = Run(load_recipe(recipe, {f"summarize.{key}": value for key, value in form.items()}))
    return {row.key: read_shares(row.completion[0]["content"]) for row in run.sft_data()}


@pytest.mark.slow
def test_the_shuffled_control_keeps_each_questions_answers_and_takes_anothers_shares(recipe):
    own, shuffled = targets(recipe), targets(recipe, shuffle_shares=True)
    assert own.keys() == shuffled.keys()
    for key, shares in shuffled.items():
        assert [one.answer for one in shares] == [one.answer for one in own[key]][: len(shares)]
    tops = [[shares[0].percent for shares in side.values()] for side in (own, shuffled)]
    assert tops[0] != tops[1]
    assert sorted(tops[0]) == sorted(tops[1])


@pytest.mark.slow
def test_greedy_first_changes_the_targets_and_not_the_teacher(recipe):
    assert cli("summarize", "--config", recipe, "--variant", "first", "--summarize.greedy_first", "true") is None
    run, changed = Run(load_recipe(recipe)), Run(load_recipe(recipe, {"summarize.greedy_first": True}))
    assert changed.sample_based("tally").path == run.sample_based("tally").path
    written = targets(recipe, greedy_first=True)
    assert written != targets(recipe)
    for key in map(key_of, run.questions.train):
        greedy, teacher = run.samples("greedy")[key].answers[0], run.samples("teacher")[key].answers
        if greedy and greedy in teacher:
            assert written[key][0].answer == greedy


@pytest.mark.slow
@pytest.mark.sweep
def test_a_shuffled_control_is_a_rival_and_never_the_best_even_under_another_name(recipe, tmp_path):
    folder = Run(load_recipe(recipe)).folder
    assert cli("run", "--config", recipe, "--stages", "[sweep,report]") is None
    results = read_results(last_sweep(folder))
    assert (results.best, results.runner_up) == ("main/sft", None)
    assert {one.name: one.kind for one in results.systems}["shuffled/sft"] == "control"
    assert ("shuffled/sft", "neutral") in {(one.against, one.metric) for one in results.comparisons}

    shutil.copytree(folder / "adapters" / "shuffled" / "sft" / "final", tmp_path / "renamed")
    assert cli("sweep", tmp_path / "renamed", "--config", recipe) is None
    assert read_results(last_sweep(folder)).best is None
