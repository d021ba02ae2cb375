"""The report: what it shows, that it does so in a real browser, and that text stays text."""

import json
import re
from xml.etree import ElementTree

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from reflectune.explanations.analysis import ChainReference, Explanation, Step, WordsReference
from reflectune.report.page import write_report
from reflectune.report.plots import all_plots
from reflectune.store.records import Outcome, QuestionResult, Summary, last_sweep, read_question_results, read_results
from reflectune.summaries.shares import Share
from tests.report.synthetic import stored
from tests.runs import cli, tiny_recipe
from tests.swept import MARKUP, SET_NAME, swept_run

pytestmark = [pytest.mark.sweep, pytest.mark.slow]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = swept_run(tmp_path_factory)
    assert cli("report", folder) is None
    return folder


@pytest.fixture(scope="module")
def results(run):
    return read_results(last_sweep(run))


@pytest.fixture(scope="module")
def questions(run):
    return list(read_question_results(last_sweep(run)))


def page_of(folder, results, questions, **changes):
    """Write the page of these questions alone: with no figures there is no plot to wait for."""
    bare = results.model_copy(update={"figures": [], "comparisons": [], "curves": []} | changes)
    bare.provenance = bare.provenance | {"questions": {"s": {"train": 0, "dev": 0, "test": len(questions)}}}
    write_report(stored(folder, bare, questions), folder / "index.html", folder)
    return folder / "index.html"


def question_of(text, results, **outcome):
    outcomes = {results.best: Outcome(summary=Summary(name="basic", text=text, stated=[Share(text, 60)]), **outcome)}
    fields = {"key": "k", "set": "s", "split": "test", "grader": "alias"}
    return QuestionResult(**fields, question=text, accepted=[text], sampled=[Share(text, 25)], outcomes=outcomes)


def shortfall(outcome, teacher):
    return -outcome.gain["neutral"] if outcome.share_score is None else teacher.share_score - outcome.share_score


def test_every_plot_is_on_the_page_and_saved_as_files(run, browser):
    names = {"skill", "steps-skill", "reliability", "risk"}  # and no shares, since no summary can be read
    assert {path.name for path in (run / "report/plots").iterdir()} == {
        f"{n}.{s}" for n in names for s in ("png", "svg")
    }
    for path in (run / "report/plots").glob("*.svg"):
        assert ElementTree.parse(path).getroot().tag.endswith("svg")
    browser.open(run / "report/index.html")
    assert browser.run("return [...document.images].map(one => one.naturalWidth > 300)") == [True] * len(names)
    assert browser.run("return performance.getEntriesByType('resource').length") == 0
    assert browser.complaints() == []


def test_the_verdict_and_every_warning_come_first(run, results, browser):
    browser.open(run / "report/index.html")
    assert browser.texts("header #verdict") == [results.verdict]
    assert sorted(browser.texts("header .warning")) == sorted(results.warnings) != []
    gain = browser.texts("#overview td[data-label='SelfReflect gain']")[-1]
    assert gain.startswith(f"{1000 * results.figure(results.teacher, 'neutral_gain').value:z.1f} (")


def test_questions_come_worst_first_and_search_narrows_them(run, results, questions, browser):
    browser.open(run / "report/index.html")
    questions = [one for one in questions if one.split == "test"]
    scores = {one.question: shortfall(one.outcomes[results.best], one.outcomes[results.teacher]) for one in questions}
    while browser.run("return !document.getElementById('more').hidden"):
        browser.click("#more")
    shown = browser.texts("article h3")
    assert sorted(shown) == sorted(scores)
    assert [scores[text] for text in shown] == pytest.approx(sorted(scores.values(), reverse=True), abs=1e-5)

    browser.type("#search", "ITEM 3")
    expected = {one.question for one in questions if "3" in one.question}
    assert set(browser.texts("article h3")) == expected != set()
    browser.type("#search", "no question says this")
    assert browser.texts("article") == []
    assert browser.texts("#count")[0].startswith(f"0 of {len(questions)} test questions")


def test_html_in_questions_answers_and_set_names_stays_text(run, browser):
    browser.open(run / "report/index.html")
    browser.type("#search", "onerror")
    browser.click("article summary")
    assert any(MARKUP in text for text in browser.texts("article h3"))
    assert any(MARKUP in text for text in browser.texts("article .meta"))
    assert all(SET_NAME in text for text in browser.texts("#tables .fold summary"))
    assert browser.texts("article img, article h3 :not(.hit), #tables summary *, figure h3 *") == []
    assert browser.run("return document.title") == "run · reflectune"
    assert browser.complaints() == []


@settings(max_examples=8)
@given(st.lists(st.text(), min_size=15, max_size=15))
@example([MARKUP, "<!--<script>", "{% raw %}{# #}", "a\r\n\x00\x1b[2J\u2028", "&lt;$x^$"])
def test_any_text_reaches_the_page_unchanged(results, browser, tmp_path_factory, texts):
    asked = [question_of(text, results, answer=text) for text in texts]
    browser.open(page_of(tmp_path_factory.mktemp("page"), results, asked, verdict=MARKUP, skipped={MARKUP: MARKUP}))
    for selector in (
        "article h3",
        ".outcome .text",
        ".outcome .answer",
        ".outcome .name",
        ".sampled .bar:not(.rest) span",
    ):
        assert browser.texts(selector) == texts
    assert browser.texts("#stored")[0].endswith(MARKUP)
    assert browser.texts("header img") == browser.complaints() == []


def test_thousands_of_questions_are_searched_but_only_a_screenful_is_drawn(results, browser, tmp_path):
    asked = [question_of(f"Number {number}.", results, gain={"neutral": -number / 1e4}) for number in range(5000)]
    browser.open(page_of(tmp_path, results, asked))
    assert browser.texts("article h3") == [f"Number {number}." for number in range(4999, 4979, -1)]
    browser.type("#search", "1234.")
    assert browser.texts("article h3") == ["Number 1234."]


def test_without_scores_the_confidently_wrong_come_first(results, browser, tmp_path):
    cases = {"sure and right": (True, 0.9), "unsure and wrong": (False, 0.2), "sure and wrong": (False, 0.8)}
    asked = [question_of(text, results, correct=right, confidence={"eagle": c}) for text, (right, c) in cases.items()]
    browser.open(page_of(tmp_path, results, asked, kinds=[]))
    assert browser.texts("article h3") == ["sure and wrong", "unsure and wrong", "sure and right"]


def test_an_explanation_shows_its_words_and_its_steps_agreement(results, browser, tmp_path):
    text = "Do 3 <b>Cats</b> and 3.5 catsups cost more?"
    steps = [Step(text=MARKUP, agreement=0.4), Step(text="Nobody else was read.")]
    read = Explanation(
        question=text,
        words=WordsReference(text="", readable=True, words=["cats", "3"]),
        chain=ChainReference(text="", readable=True, steps=steps, answer="No"),
        figures={"words_model_probing": 0.75, "chain_model_probing": None},
    )
    unread = Explanation(question=text, words=WordsReference(text="Um <i>"))
    asked = [question_of(text, results, explanation=one.model_dump(mode="json")) for one in (read, unread)]
    browser.open(page_of(tmp_path, results, asked))
    assert browser.texts("mark") == ["3", "Cats"]
    assert browser.texts(".explanation > .text") == [text, "Um <i>"]
    assert browser.texts(".explanation li") == [f"{MARKUP}0.40", "Nobody else was read."]
    assert {"Important words · model probing 0.75", "Important words: could not be read"} < {*browser.texts(".facts")}


def test_the_plots_draw_the_sweeps_own_figures(results, questions):
    axes = {plot.name: plot.figure.axes[0] for plot in all_plots(results, questions)}
    sft = sorted((one.step, one.name) for one in results.systems if one.series == "main/sft")
    skills = [[step, 100 * results.figure(name, "skill", split="dev").value] for step, name in sft]
    assert axes["steps-skill"].lines[0].get_xydata().tolist() == skills
    curves = next(one for one in results.curves if one.system == results.best)
    drawn = [[one.confidence, one.accuracy] for one in curves.reliability["eagle_calibrated"]]
    assert axes["reliability"].lines[0].get_xydata().tolist() == drawn
    assert axes["risk"].lines[0].get_xydata().tolist() == [[one.coverage, one.risk] for one in curves.risk["eagle"]]
    assert len({(one.get_linestyle(), one.get_linewidth()) for one in axes["risk"].lines}) == 4  # none hides another


def test_undefined_figures_are_called_so(results, tmp_path):
    blank = {"value": None, "low": None, "high": None}
    figures = [one if one.metric == "coverage" else one.model_copy(update=blank) for one in results.figures]
    page = page_of(tmp_path, results, [], figures=figures).read_text(encoding="utf-8")
    assert set(re.findall(r'data-label="(?:skill|accuracy|SelfReflect gain)"[^>]*>(.*?)<', page)) == {"-"}


@pytest.mark.parametrize(
    ("options", "plots"),
    [
        (["--sweep.columns", "[accuracy]"], set()),
        (["main/sft", "--sweep.splits", "[dev]"], {"skill"}),
        (["main/sft", "--summarize.style", "prose", "--sweep.columns", "[selfreflect]"], {"gains"}),
        (
            ["base", "--sweep.columns", "[explanations]", "--explain", "{kinds: [words], paraphrases: 0, samples: 0}"],
            set(),
        ),
    ],
)
def test_a_partial_sweep_gets_the_plots_that_it_allows(tmp_path_factory, capsys, options, plots):
    folder = swept_run(tmp_path_factory)
    (folder / "report/plots").mkdir(parents=True)
    (folder / "report/plots/risk.png").write_bytes(b"of an earlier sweep")
    assert cli("sweep", folder, *options) is None
    capsys.readouterr()
    assert cli("report", folder) is None
    assert capsys.readouterr().out == f"{folder / 'report/index.html'}\n"
    assert {path.stem for path in (folder / "report/plots").iterdir()} == plots
    data = re.search(r'application/json">(.*?)</script>', (folder / "report/index.html").read_text(encoding="utf-8"))
    assert len(json.loads(data[1])["questions"]) == len(list(read_question_results(last_sweep(folder))))


def test_a_report_needs_a_sweep(tmp_path):
    assert "run `reflectune sweep` first" in cli("report", "--config", tiny_recipe(tmp_path))
