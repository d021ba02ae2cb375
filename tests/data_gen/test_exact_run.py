"""A new run folder, with the exact teacher, from its questions to its sweep."""

import json
from statistics import fmean

import pytest

import reflectune
from reflectune.data_gen.summaries import write_baselines
from reflectune.data_gen.summarize import soft_labels
from reflectune.eval.check_judge import _cases_of
from reflectune.eval.measure import ShareChecks
from reflectune.inference.engine.decoding import StopRules
from reflectune.inference.engine.reflection import Layout
from reflectune.inference.generation import Completion, Leaf
from reflectune.inference.manager import ModelManager
from reflectune.store.manifest import load_recipe, read_manifest
from reflectune.store.records import Outcome, key_of, last_sweep, read_question_results, read_results
from reflectune.store.run import Run
from reflectune.summaries.prompts import answer_messages
from reflectune.summaries.strategies import summary_of
from tests.runs import cli, exact_recipe
from tests.tiny import tiny_model


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    sweep = {"snapshots": False, "judge_limit": 3, "confidences": ["likelihood", "stated"]}
    path = exact_recipe(
        tmp_path_factory.mktemp("exact"),
        summarize={"baselines": ["probe"]},
        pairs={"limit": 8},
        sweep=sweep,
    )
    assert cli("run", "--config", path) is None
    return path


@pytest.fixture(scope="module")
def run(recipe):
    return Run(load_recipe(recipe))


def test_targets_follow_the_answering_prompt_and_state_the_greedy_answers_probability(run):
    assert run.teacher == "exact"
    assert not len(run.samples("teacher"))
    question = run.questions.train[0]
    row, messages = run.sft_data()[key_of(question)], answer_messages(question, run.answer_prompt)
    assert row.prompt == messages
    likely = reflectune.likely_answers(messages, run.recipe.policy.model, dtype="float32", max_new_tokens=12)
    first, *alternatives = row.listed
    assert first.answer == run.samples("greedy")[key_of(question)].answers[0]
    assert first.share == pytest.approx(
        next(one["probability"] for one in likely if one["text"] == first.answer), abs=1e-5
    )
    assert len({one.answer[0] for one in row.listed}) == 3
    for one in alternatives:
        assert [sum(labels.values()) for labels in one.soft_labels] == pytest.approx(
            [1] * (len(one.tokens) + 1), abs=1e-3
        )


def test_the_shuffled_control_keeps_the_alternatives_and_takes_other_shares(recipe, run):
    assert cli("summarize", "--config", recipe, "--variant", "shuffled", "--summarize.shuffle_shares", "true") is None
    shuffled = Run(load_recipe(recipe, {"summarize.shuffle_shares": True})).sft_data()
    own, other = ([row.listed for row in data] for data in (run.sft_data(), shuffled))
    assert [[one.tokens for one in row] for row in own] == [[one.tokens for one in row] for row in other]
    tops = [[row[0].share for row in side] for side in (own, other)]
    assert tops[0] != tops[1] and sorted(tops[0]) == sorted(tops[1])


def test_soft_labels_by_hand_where_every_way_to_end_adds_to_the_bracket():
    chat = tiny_model().chat
    layout, (b, c, d, newline) = Layout(StopRules(chat, None)), chat.tokenize("bcd\n")
    leaves = [
        Leaf([b], 0.2, "b"),
        Leaf([b, c], 0.1, "bc"),
        Leaf([b, newline], 0.1),
        Leaf([c], 0.1, "c"),
        Leaf([d], 0.1),
    ]
    first, last = soft_labels([b], leaves, layout)
    assert first == pytest.approx({b: 0.33 / 0.46, c: 0.1 / 0.46, d: 0.03 / 0.46}, abs=1e-3)
    assert last == pytest.approx({layout.open[0]: 0.23 / 0.33, c: 0.1 / 0.33}, abs=1e-3)


def test_likely_answers_takes_many_chats_and_refuses_what_is_no_chat(run):
    model, chats = run.recipe.policy.model, [[{"role": "user", "content": text}] for text in ("Who?", "What?")]
    both = reflectune.likely_answers(chats, model, floor=0.03, dtype="float32")
    alone = reflectune.likely_answers(chats[1], model, floor=0.03, dtype="float32")
    assert [one["text"] for one in both[1]] == [one["text"] for one in alone]
    assert min(one["probability"] for one in alone) >= 0.03
    assert reflectune.likely_answers(chats[0], model, floor=1) == []
    for bad in ("Who?", [], [{"role": "assistant", "content": "b"}]):
        with pytest.raises(reflectune.UserError):
            reflectune.likely_answers(bad, model)


def test_pairs_are_the_sft_adapters_own_lists_with_their_true_shares(run):
    for row in run.dpo_data():
        assert row.chosen_source == row.rejected_source == "attempt"
        assert row.chosen_score < row.rejected_score or row.chosen_share_score > row.rejected_share_score
        target = run.sft_data()[row.key.rpartition("-")[0]].listed[0]
        for first, *alternatives in (row.chosen_listed, row.rejected_listed):
            assert (first.answer, first.share, len(alternatives)) == (target.answer, pytest.approx(target.share), 2)
    counts = read_manifest(run.folder)["variants"]["main"]["stages"]["pairs"]
    assert counts["pairs"] == len(run.dpo_data()) > 0


def test_share_scores_match_hand_arithmetic_and_the_judge_keeps_to_its_limit(run):
    results = read_results(last_sweep(run.folder))
    tested = [one for one in read_question_results(last_sweep(run.folder)) if one.split == "test"]
    for one in tested:
        true = {share.answer: share.percent / 100 for share in one.sampled}
        (hedge,), teacher = (one.outcomes[name].summary.stated for name in ("hedged_greedy", "exact"))
        assert one.outcomes["exact"].share_score == pytest.approx(sum(true[own.answer] ** 2 for own in teacher))
        stated = hedge.percent / 100
        assert one.outcomes["hedged_greedy"].share_score == pytest.approx(2 * stated * true[hedge.answer] - stated**2)

    def mean(name):
        return fmean(one.outcomes[name].share_score for one in tested)

    for name in ("main/sft", "length", "probe"):
        skill = (mean(name) - mean("hedged_greedy")) / (mean("exact") - mean("hedged_greedy"))
        assert results.figure(name, "skill").value == pytest.approx(skill)
    assert results.figure("exact", "neutral").n == 3 < len(tested)
    headline = json.loads((last_sweep(run.folder) / "headline.json").read_text())
    assert headline["skill"] == results.figure(results.best, "skill").value
    assert headline["skill_over_length"] == pytest.approx(headline["skill"] - results.figure("length", "skill").value)


def test_the_teacher_is_checked_before_training(run):
    check = read_manifest(run.folder)["variants"]["main"]["stages"]["summarize"]["teacher_check"]
    assert check["gain_over"]["length"]["n"] == len(run.questions.train)


def test_a_run_on_shares_alone_needs_no_judge_and_no_samples_and_says_when_shares_are_flat(tmp_path, capsys):
    sections = {"sweep": {"columns": ["shares"]}, "summarize": {"baselines": []}}
    recipe = exact_recipe(tmp_path, 60, stages=["sample", "summarize", "sweep"], **sections)
    (tmp_path / "judge" / "model.safetensors").write_text("not weights")
    assert cli("run", "--config", recipe) is None
    assert "hardly vary" in capsys.readouterr().err
    assert {path.name.partition("-")[0] for path in tmp_path.glob("run/samples/*")} <= {"greedy", "likely", "forced"}
    assert read_results(last_sweep(tmp_path / "run")).figure("exact", "skill").value == 1


def test_the_exact_teacher_is_refused_where_nothing_can_be_enumerated(tmp_path):
    recipe = exact_recipe(tmp_path, 8, policy={"thinking": True})
    assert Run(load_recipe(recipe)).teacher == "tally"
    assert "needs short answers" in cli("sample", "--config", recipe, "--summarize.teacher", "exact")


def test_a_judge_can_be_checked_on_a_run_that_drew_no_teacher_samples(run, monkeypatch):
    # A tiny model has few answers.
    monkeypatch.setattr("reflectune.eval.check_judge.not_among", lambda _, shares, *__: shares)
    cases = list(_cases_of(run))
    assert cases
    assert all(len(case.shares) == 2 and len(case.conditioning) == 4 for case in cases)


def test_a_summary_is_greedy_first_by_its_first_answer_in_any_wording(run):
    question = run.questions.test[0]
    greedy = run.samples("greedy")[key_of(question)].answers[0]
    texts = {
        "same": f"{greedy.upper()} (40%), or dcb (10%).",
        "second": f"dcb (40%), or {greedy} (10%).",
        "unreadable": greedy,
    }
    systems = write_baselines(run, models := ModelManager(run.recipe.nli), run.base, run.evaluation_questions)
    systems = {name: {question: systems[name][question]} for name in ("greedy", "hedged_greedy", "exact")}
    systems |= {name: {question: summary_of(Completion(text, "stop"), "shares")} for name, text in texts.items()}
    outcomes = {name: {question: Outcome()} for name in systems}
    ShareChecks(run, models, run.base).measure(systems, outcomes)
    assert [outcomes[name][question].greedy_first for name in texts] == [True, False, False]
    assert read_results(last_sweep(run.folder)).figure("length", "greedy_first").value == 1
