"""A new run folder, with the exact teacher, from its questions to its sweep."""

import json
import re
from statistics import fmean

import pytest

import reflectune
from reflectune.data_gen.summaries import write_baselines
from reflectune.eval.check_judge import _cases_of
from reflectune.eval.measure import ShareChecks
from reflectune.inference.generation import Completion
from reflectune.inference.manager import ModelManager
from reflectune.store.manifest import load_recipe, read_manifest
from reflectune.store.records import Outcome, key_of, last_sweep, read_question_results, read_results
from reflectune.store.run import Run
from reflectune.summaries import baselines as corruptions
from reflectune.summaries.baselines import CORRUPTIONS
from reflectune.summaries.prompts import answer_messages
from reflectune.summaries.strategies import summary_of
from tests.runs import cli, exact_recipe


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    sweep = {"snapshots": False, "judge_limit": 3, "confidences": ["likelihood", "stated"]}
    path = exact_recipe(
        tmp_path_factory.mktemp("exact"),
        summarize={"baselines": ["probe"]},
        sft={"loss": "share"},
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
    answer, percent = re.match(r"(.+?) \((\d\d)%\)", row.completion[0]["content"]).groups()
    assert answer == run.samples("greedy")[key_of(question)].answers[0]
    assert int(percent) == round(100 * next(one["probability"] for one in likely if one["text"] == answer))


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


def test_both_scores_agree_on_every_pair_and_the_dropped_ones_are_counted(run):
    for row in run.dpo_data():
        assert row.chosen_source not in CORRUPTIONS
        assert row.chosen_score < row.rejected_score
        assert row.chosen_share_score >= row.rejected_share_score
    counts = read_manifest(run.folder)["variants"]["main"]["stages"]["pairs"]
    assert counts["pairs"] == len(run.dpo_data()) > 0
    assert {"within_margin", "share_score_disagrees", "corruption_preferred"} <= set(counts["dropped"])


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
    monkeypatch.setattr(corruptions, "not_among", lambda _, shares, *__: shares)  # a tiny model has few answers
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
