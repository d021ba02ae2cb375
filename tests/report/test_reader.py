"""What misled a new reader of the report, on the page of a real run of the default method."""

import json
import re
import shlex
import shutil
import socket
from pathlib import Path

import pytest

from reflectune.report.page import write_report
from reflectune.store.records import last_sweep, read_question_results, read_results
from reflectune.summaries.shares import Share
from tests.eval.reflecting import JUDGED, reflecting_run
from tests.report.synthetic import stored
from tests.runs import cli

pytestmark = [pytest.mark.sweep, pytest.mark.slow]
OLD_SUMMARY = "Havana (08%), or Lima (00.1%), or something else."


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return reflecting_run(tmp_path_factory)


@pytest.fixture(scope="module")
def swept(run):
    """The run's sweep, with a few questions of kinds that tiny models do not give."""
    results, questions = read_results(last_sweep(run)), list(read_question_results(last_sweep(run)))
    cuba, thirds, rare, *_ = (one for one in questions if one.split == "test")
    cuba.question, cuba.outcomes[results.best].summary.text = "What is the Capital of Cúba?", OLD_SUMMARY
    cuba.outcomes[results.best].gain["neutral"] = -1e-6
    thirds.sampled, thirds.cut_off = [Share("x", 33.6), Share("y", 33.6), Share("z", 32.8)], 0
    rare.question, rare.sampled = "Which rare thing?", []
    results.warnings = [f"Do not trust {name}: it is odd." for name in ("base", results.runner_up)]
    results.warnings += ["Some of the base model's answers are odd.", f"Do not trust {results.best}."]
    return results, questions


@pytest.fixture(scope="module")
def page(run, swept):
    folder = stored(run / "edited", *swept)
    write_report(folder, folder / "index.html", run)
    return folder / "index.html"


@pytest.fixture
def opened(browser, page):
    browser.call("/url", {"url": "about:blank"})
    browser.resize(1280)
    browser.open(page)
    return browser


def table(browser, number):
    cells = "[...row.cells].map(cell => cell.textContent)"
    return browser.run(f"return [...document.querySelectorAll('#overview table')[{number}].rows].map(row => {cells})")


def test_a_column_is_one_signal_and_the_page_defines_each(opened):
    header, *rows = table(opened, 1)
    assert header == ["AUROC / calibrated ECE", "adapter_eagle", "eagle", "likelihood"]
    assert [[cell != "-" for cell in row[1:]] for row in rows] == [[False, True, True], *[[True, False, False]] * 2]
    terms = {"adapter_eagle", "eagle", "likelihood", "stated", "combined", "base_rate", "borrowed", "length"}
    assert terms <= set(opened.texts("#terms dt"))


def test_the_checkpoint_is_called_chosen_and_the_verdict_says_what_dpo_and_the_judge_found(opened, swept):
    header, *rows = table(opened, 0)
    assert header[-2:] == ["SelfReflect gain", "runner-up named"]
    assert {f"{swept[0].best} (chosen on dev)", "length (control)", "borrowed (control)"} <= {row[0] for row in rows}
    (verdict,) = opened.texts("#verdict")
    assert re.search(
        rf"On {JUDGED} judged questions its SelfReflect gain is .* 0 over greedy.* 0 over borrowed", verdict
    )
    assert re.search(r"It names the runner-up in .*\. DPO (made no measurable difference|lowered|raised)", verdict)
    assert opened.texts("#chosen")[0].startswith(f"{swept[0].best} was chosen on the development questions")


def test_a_base_that_wrote_nothing_readable_has_no_skill(opened):
    assert table(opened, 0)[1] == ["base", "wrote no readable summary", "", ""]


def test_every_plot_has_content_and_gives_its_count(opened, swept, page):
    assert {one.stem for one in page.parent.glob("plots/*")} == {"skill", "shares", "reliability", "risk"}
    captions = opened.texts("figcaption")
    assert all(f"{swept[0].count()} test questions" in one for one in captions)
    assert "ships only if every line lies wholly to the right of 0" in captions[0]
    assert len(opened.texts("table")) <= 8


def test_search_takes_words_in_any_order_and_marks_them(opened):
    opened.type("#search", "cuba capital")
    assert opened.texts("article h3") == ["What is the Capital of Cúba?"]
    assert opened.texts("article mark") == ["Capital", "Cúba"]


def test_search_tells_of_matches_in_the_other_split(opened, swept):
    longest = max((one.question for one in swept[1] if one.split == "dev"), key=len)
    opened.type("#search", longest)
    assert opened.texts("#count")[0].endswith("Matches among the development questions: 1.")
    opened.click("#split option[value=dev]")
    assert opened.texts("article h3") == [longest]


def test_the_chosen_checkpoints_warning_is_first_and_those_of_other_models_are_folded(opened, swept):
    assert opened.texts("header > .warning") == [swept[0].warnings[3], swept[0].warnings[2]]
    assert opened.texts("header details .warning") == swept[0].warnings[:2]


def test_a_card_without_likely_answers_has_the_true_share_of_each_named_one(opened, swept):
    opened.type("#search", "rare thing")
    outcome = next(one for one in swept[1] if not one.sampled).outcomes[swept[0].best]
    assert opened.texts("article .name") == [share.answer for share in outcome.summary.stated]
    assert opened.texts("article .true") == ["<1%" if one < 1 else f"{one:.0f}%" for one in outcome.true_percents]


def test_an_order_shows_its_figure_on_the_reported_split_and_counts_what_it_cannot_rank(opened, swept):
    results, tested = swept[0], [one.outcomes for one in swept[1] if one.split == "test"]
    short = sorted((one["exact"].share_score - one[results.best].share_score for one in tested), reverse=True)
    assert [one.split()[2] for one in opened.texts(".key")] == [f"{abs(one):.3f}" for one in short][:20]
    opened.click("#order option:nth-child(3)")
    gains = sorted(one[results.best].gain["neutral"] for one in tested if one[results.best].gain)
    unranked = len(tested) - len(gains)
    keys = [f"SelfReflect gain {1000 * one:z.1f}" for one in gains] + ["Not ranked: not judged"] * unranked
    assert opened.texts(".key") == keys[:20]
    assert f"Not ranked, and so last: {unranked} (not judged)." in opened.texts("#count")[0]


def test_numbers_are_written_as_a_person_would(opened):
    bars = "[...one.querySelectorAll('.bar i')].map(cell => parseInt(cell.textContent) || 0)"
    drawn = opened.run(f"return [...document.querySelectorAll('.sampled, .example')].map(one => {bars})")
    assert {sum(one) for one in drawn} == {100}
    opened.type("#search", "cuba")
    assert opened.texts("article .text") == ["Havana (8%), or Lima (<1%), or something else."]
    assert opened.texts("article .outcome .facts")[0] == "SelfReflect gain 0.0"


def test_the_model_is_named_and_the_navigation_fits_a_small_phone(opened):
    assert opened.texts("h1") == ["run · policy, judged by judge"]
    opened.resize(320)
    assert opened.run("return [...document.querySelectorAll('html, nav div')].some(e => e.scrollWidth > 320)") is False


@pytest.mark.parametrize("started_in", ["its parent", "elsewhere"])
def test_the_page_has_no_local_path_and_its_commands_run(tmp_path_factory, browser, monkeypatch, started_in):
    run, root = reflecting_run(tmp_path_factory), tmp_path_factory.getbasetemp()
    other = shutil.copytree(run / "adapters/main/sft/final", root / f"bob's {started_in}" / "checkpoint-1")
    (other.parent / "mine.py").write_text("def mine(question, answer):\n    return len(question) / 100\n")
    monkeypatch.chdir(run.parent if started_in == "its parent" else tmp_path_factory.mktemp("elsewhere"))
    monkeypatch.setattr("reflectune.report.plots.all_plots", lambda *_: [])
    options = ["--sweep.confidences", json.dumps([f"{other.parent}/mine.py:mine"]), "--sweep.splits", "[dev]"]
    assert "Skipped as broken" in cli("sweep", run, other, other.parent, *options)
    assert cli("report", run) is None
    text = (run / "report/index.html").read_text()
    assert re.search(r"local(-\d)?/checkpoint-1", text)
    assert str(root) not in text
    browser.open(run / "report/index.html")
    assert "bob" not in browser.run("document.getElementById('next').remove(); return document.body.textContent")
    browser.call("/refresh", {})
    assert ("Next, in the run's folder" in browser.texts("header h3")) == (started_in == "elsewhere")
    monkeypatch.chdir(run if started_in == "elsewhere" else Path.cwd())
    again, ask = (shlex.split(one)[1:] for one in browser.texts("#next code"))
    assert "The other results are complete" in cli(*again)
    assert read_results(last_sweep(run)).split == "test"
    assert cli(*ask) is None


@pytest.fixture
def address():
    """A port that this test holds."""
    with socket.create_server(("127.0.0.1", 0)) as held:
        yield f"127.0.0.1:{held.getsockname()[1]}"


def test_a_secret_is_neither_in_the_results_nor_on_the_page_of_earlier_ones(tmp_path_factory, monkeypatch, address):
    run, server = reflecting_run(tmp_path_factory), {"url": f"http://{address}/hunter2/v1"}
    monkeypatch.setattr("reflectune.report.plots.all_plots", lambda *_: [])
    assert cli("sweep", run, "--explain.paraphraser", json.dumps({"server": server})) is None  # which is never called
    assert not any("hunter2" in path.read_text() for path in last_sweep(run).glob("*.*"))
    earlier = json.loads((last_sweep(run) / "results.json").read_text())
    earlier["provenance"]["recipe"]["policy"]["server"] = {"url": f"http://bob:hunter2@{address}/v1"}
    (last_sweep(run) / "results.json").write_text(json.dumps(earlier))
    assert cli("report", run) is None
    assert "hunter2" not in (run / "report/index.html").read_text()
