"""The report: what it shows, that it does so in a real browser, and that text stays text."""

import json
import re
from xml.etree import ElementTree

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from reflectune.explanations.analysis import ChainReference, Explanation, Step, WordsReference
from reflectune.report.page import write_report
from reflectune.report.plots import all_plots, confidence_plots, styled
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
    write_report(stored(folder, bare, questions), folder / "index.html", folder, folder / "cache")
    return folder / "index.html"


def question_of(text, results, **outcome):
    outcomes = {results.best: Outcome(summary=Summary(name="basic", text=text, stated=[Share(text, 60)]), **outcome)}
    fields = {"key": "k", "set": "s", "split": "test", "grader": "alias"}
    return QuestionResult(**fields, question=text, accepted=[text], sampled=[Share(text, 25)], outcomes=outcomes)


def shortfall(outcome, teacher):
    return -outcome.gain["neutral"] if outcome.share_score is None else teacher.share_score - outcome.share_score


def test_every_plot_is_on_the_page_and_saved_as_files(run, browser):
    names = {
        "skill",
        "steps-skill",
        "gains",
        "gains-as_written",
        "steps-neutral",
        "steps-as_written",
        "shares",
        "reliability",
        "risk",
        "layers",
    }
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
    gain = browser.texts("#overview td[data-label='SelfReflect gain']")[0]
    assert gain.startswith(f"{1000 * results.figure('base', 'neutral_gain').value:z.1f} (")


def test_questions_come_worst_first_and_search_narrows_them(run, results, questions, browser):
    browser.open(run / "report/index.html")
    scores = {one.question: shortfall(one.outcomes[results.best], one.outcomes[results.teacher]) for one in questions}
    while browser.run("return !document.getElementById('more').hidden"):
        browser.click("#more")
    shown = browser.texts("article h3")
    assert sorted(shown) == sorted(scores)
    assert [scores[text] for text in shown] == sorted(scores.values(), reverse=True)

    browser.type("#search", "ITEM 3")
    expected = {one.question for one in questions if one.question.startswith("Item 3")}
    assert set(browser.texts("article h3")) == expected != set()
    browser.type("#search", "no question says this")
    assert browser.texts("article") == []
    assert browser.texts("#count")[0].startswith(f"0 of {len(questions)} questions")


def test_html_in_questions_answers_and_set_names_stays_text(run, browser):
    browser.open(run / "report/index.html")
    browser.type("#search", "onerror")
    browser.click("article summary")
    assert any(MARKUP in text for text in browser.texts("article h3"))
    assert any(MARKUP in text for text in browser.texts("article .meta"))
    assert all(SET_NAME in text for text in browser.texts("#tables .fold summary"))
    assert browser.texts("article img, article h3 *, #tables summary *, figure h3 *") == []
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
        ".outcome .bar:not(.rest) span",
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
    with styled():
        plots = {plot.name: plot.figure for plot in all_plots(results, questions, results.best)}
    lines = {line.get_label(): line for line in plots["steps-neutral"].axes[0].lines}
    gain = "neutral_gain"
    sft = sorted((one.step, one.name) for one in results.systems if one.series == "main/sft")
    assert lines["main/sft"].get_xydata().tolist() == [[s, 1000 * results.figure(n, gain).value] for s, n in sft]
    assert lines[f"{results.teacher} (teacher)"].get_ydata()[0] == 1000 * results.figure(results.teacher, gain).value
    curves = next(one for one in results.curves if one.system == results.best)
    raw = next(line for line in plots["reliability"].axes[0].lines if line.get_label() == "raw")
    assert raw.get_xydata().tolist() == [[one.confidence, one.accuracy] for one in curves.reliability["eagle"]]


def test_each_sets_plots_get_a_harmless_file_name(results):
    curves = [results.curves[0].model_copy(update={"set": name}) for name in (results.overall, "nq", "../a", "../b")]
    with styled():
        names = [plot.name for plot in confidence_plots(results.model_copy(update={"curves": curves}), "base")]
    assert len(set(names)) == len(names) == 12
    assert all(re.fullmatch(r"[\w-]+", name) for name in names)


def test_undefined_figures_are_called_so(results, tmp_path):
    blank = {"value": None, "low": None, "high": None}
    figures = [one if one.metric == "coverage" else one.model_copy(update=blank) for one in results.figures]
    page = page_of(tmp_path, results, [], figures=figures).read_text(encoding="utf-8")
    assert set(re.findall(r'data-label="(?:AUROC|accuracy|layout-neutral gain)"[^>]*>(.*?)<', page)) == {"-"}


@pytest.mark.parametrize(
    ("options", "plots"),
    [
        (["--sweep.columns", "[accuracy]"], set()),
        (
            ["--sweep.splits", "[dev]", "--sweep.checkpoints", "[base]"],
            {"skill", "gains", "gains-as_written", "shares"},
        ),
        (["base", "--summarize.style", "prose", "--sweep.columns", "[selfreflect]"], {"gains"}),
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
