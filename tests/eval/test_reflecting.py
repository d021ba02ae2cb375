"""A sweep of adapters that reflect: the runner-up, EAGLE for each checkpoint, and when DPO's adapter is chosen."""

import json
from statistics import fmean

import pytest
from sklearn.metrics import roc_auc_score

from reflectune.eval.measure import Measurements, ShareChecks, find_checkpoints
from reflectune.inference.manager import ModelManager
from reflectune.store.manifest import load_recipe
from reflectune.store.records import Outcome, key_of, last_sweep, read_question_results, read_results
from reflectune.store.run import Run
from reflectune.summaries.shares import read_shares
from reflectune.summaries.strategies import Summary
from tests.eval.reflecting import JUDGED, reflecting_run
from tests.runs import cli

pytestmark = [pytest.mark.sweep, pytest.mark.slow]
ADAPTERS = ("main/sft", "main/dpo")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return Run(load_recipe(reflecting_run(tmp_path_factory)))


@pytest.fixture(scope="module")
def results(run):
    return read_results(last_sweep(run.folder))


@pytest.fixture(scope="module")
def tested(run):
    return [one for one in read_question_results(last_sweep(run.folder)) if one.split == "test"]


def true_answers(run, key):
    """Return the greedy answer, and every enumerated one with its probability. No two of them are one group."""
    row = run.likely()[key]
    return row.greedy.text, {one.text: one.probability for one in row.answers if one.text}


def test_the_rate_of_named_runners_up_is_that_of_the_enumerated_answers(run, results, tested):
    rates = {}
    for system in (*ADAPTERS, "exact", "length"):
        named = []
        for record in tested:
            greedy, true = true_answers(run, record.key)
            second = max(true.keys() - {greedy}, key=true.get)
            if true[second] >= 0.05:
                named.append(second in [share.answer for share in record.outcomes[system].summary.stated])
        figure = results.figure(system, "runner_up_named")
        assert (figure.value, figure.n) == (pytest.approx(fmean(named)), len(named))
        rates[system] = figure.value
    assert (rates["exact"], rates["length"]) == (1, 0)


def test_a_wordier_greedy_answer_is_no_runner_up_and_each_named_answer_has_its_true_share(run):
    question = run.questions.test[0]
    greedy, true = true_answers(run, key_of(question))
    second, third = sorted(true.keys() - {greedy}, key=true.get, reverse=True)[:2]
    others = {"second": second, "third": third, "wordier": f"{greedy.upper()}!"}
    texts = {"greedy": greedy, "hedged_greedy": f"{greedy} (30%).", "exact": f"{greedy} (20%)."}
    texts |= {name: f"{greedy} (40%), or {other} (20%)." for name, other in others.items()}
    systems = {name: {question: Summary(text=text, stated=read_shares(text))} for name, text in texts.items()}
    outcomes = {name: {question: Outcome()} for name in texts}
    ShareChecks(run, ModelManager(run.recipe.nli), run.base).measure(systems, outcomes)
    found = {name: outcomes[name][question] for name in others}
    assert [one.runner_up_named for one in found.values()] == [True, False, False]
    assert found["third"].true_percents == pytest.approx([100 * true[greedy], 100 * true[third]])
    assert found["wordier"].true_percents == pytest.approx([100 * true[greedy]] * 2)


def test_the_headline_has_the_gain_over_borrowed_and_the_runner_up(run, results, tested):
    headline = json.loads((last_sweep(run.folder) / "headline.json").read_text())
    judged = [one.outcomes for one in tested if one.outcomes["borrowed"].scores]
    leads = [one["borrowed"].scores["neutral"] - one[results.best].scores["neutral"] for one in judged]
    low, high = headline["gain_over_borrowed_interval"]
    assert len(leads) == JUDGED
    assert low <= headline["gain_over_borrowed"] == pytest.approx(fmean(leads))
    assert fmean(leads) <= high
    assert headline["runner_up_named"] == fmean(one.outcomes[results.best].runner_up_named for one in tested)


def test_each_adapter_has_an_eagle_of_its_own_and_the_bases_is_the_same_for_all(results, tested):
    def column(system, method):
        return [one.outcomes[system].confidence.get(method) for one in tested]

    assert column("main/sft", "adapter_eagle") != column("main/dpo", "adapter_eagle")
    assert column("main/sft", "eagle") == column("main/dpo", "eagle") == column("base", "eagle")
    assert set(column("base", "adapter_eagle")) == {None}
    for system in ADAPTERS:
        expected = roc_auc_score([one.outcomes[system].correct for one in tested], column(system, "adapter_eagle"))
        assert results.figure(system, "auroc", "adapter_eagle").value == pytest.approx(expected)


def test_the_terminal_and_the_tables_show_one_signal_a_column_and_the_bases_once(run, results, capsys):
    assert cli("sweep", run.folder) is None
    lines = capsys.readouterr().out.splitlines()
    start = next(index for index, line in enumerate(lines) if "adapter_eagle" in line)
    stored = (last_sweep(run.folder) / "tables.md").read_text().partition("**Confidence by checkpoint")[2]
    for header, *rows in (lines[start : start + 4], [one for one in stored.split("\n")[2:7] if "---" not in one]):
        assert header.replace("|", "").split()[-3:] == ["adapter_eagle", "eagle", "likelihood"]
        assert [row.count(" / ") for row in rows] == [2, 1, 1]
        for row, system, method in zip(rows, ("base", *ADAPTERS), ("eagle", *["adapter_eagle"] * 2), strict=True):
            auroc, ece = results.figure(system, "auroc", method), results.figure(system, "ece", f"{method}_calibrated")
            assert f"{auroc.value:.2f} ({auroc.low:.2f}, {auroc.high:.2f}) / {ece.value:.0%}" in row
    assert not any(system in one and "rates with a digit" in one for one in results.warnings for system in ADAPTERS)


@pytest.mark.parametrize(
    ("leads", "best", "why"),
    [
        ([0.02, 0.03], "main/dpo", "main/dpo was chosen on the development questions, by share score."),
        ([0.32, -0.3], "main/sft", "main/dpo is ahead there, but is not shown to beat main/sft."),
        ([-0.02, -0.03], "main/sft", "main/sft was chosen on the development questions, by share score."),
    ],
)
def test_dpo_is_chosen_only_where_it_beats_its_start_on_dev_beyond_a_paired_interval(run, leads, best, why):
    models = ModelManager(run.recipe.nli)
    measured = Measurements(run, models, run.evaluation_questions, find_checkpoints(run, models).checkpoints)
    dev = run.questions.dev[: len(run.questions.dev) // 2 * 2]
    for number, question in enumerate(dev):
        start = measured.outcomes["main/sft"][question].share_gain = number / 10  # far wider than any lead
        measured.outcomes["main/dpo"][question].share_gain = start + leads[number % 2]
    for question in run.questions.test:  # which would choose the other
        for name in ADAPTERS:
            measured.outcomes[name][question].share_gain = float(name != best) * 9
    ranking = measured.ranking()
    assert (ranking.order[0], {ranking.order[0], ranking.runner_up}) == (best, set(ADAPTERS))
    assert ranking.because.endswith(why)
