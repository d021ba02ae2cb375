"""The page of made-up runs in Chromium: its opening, a phone's width, search, Back and printing."""

import base64
import re
from pathlib import Path
from typing import get_args

import pytest

from reflectune.report.conclusion import Kind, conclude
from reflectune.report.overview import screen
from reflectune.report.page import write_report
from reflectune.report.plots import all_plots
from tests.report.synthetic import concluded, stored, synthetic
from tests.report.test_conclusion import run_of, seeds_that_disagree

pytestmark = [pytest.mark.sweep, pytest.mark.slow]
SIZES = {"few/sft": 250, "main/sft": 1000}
RUN = Path("runs/mine")
OF_EACH_KIND = {
    "ship": "prose",
    "style": "like length",
    "too_few": "no interval",
    "judge": "judge likes lists",
    "collapsed": "collapsed",
    "control": "a control",
    "untrained": "untrained",
    "unscored": "confidences",
}
TOO_WIDE = "return [...document.querySelectorAll('html, .scroll')].filter(one => one.scrollWidth > one.clientWidth)"


@pytest.fixture(scope="module")
def swept():
    results, questions = synthetic(60, {"few/sft": 0.4, "main/sft": 0.8}, sets=["trivia", "maps"], sizes=SIZES)
    questions[7].outcomes["borrowed"].summary.text = "Ångström's\nlast word"
    return concluded(results, questions)


@pytest.fixture(scope="module")
def page(swept, tmp_path_factory):
    folder = stored(tmp_path_factory.mktemp("page"), *swept)
    write_report(folder, folder / "index.html", RUN)
    return folder / "index.html"


@pytest.fixture
def opened(browser, page):
    browser.call("/url", {"url": "about:blank"})  # to open the same address again would keep its history entry
    browser.open(page)
    return browser


@pytest.mark.parametrize("kind", get_args(Kind))
def test_the_page_of_each_kind_of_verdict_opens_as_the_terminal_ends_and_fits_a_phone(browser, tmp_path, kind):
    swept = seeds_that_disagree() if kind == "seeds" else run_of(OF_EACH_KIND[kind])
    assert conclude(*swept).kind == kind
    write_report(stored(tmp_path, *swept), tmp_path / "index.html", RUN)
    browser.resize(320)
    browser.open(tmp_path / "index.html")
    text = " ".join(" ".join(line.plain.rstrip("\\") for line in screen(*swept, RUN, RUN)).split())
    shown = browser.texts("#verdict, #advice, #next code, .example:first-child .text, #overview td")
    assert len(shown) > 8
    assert [one for one in shown if one.strip() not in text] == []
    assert browser.texts("#stored") == browser.texts("details[open]") == []
    assert len(browser.texts("article .key")) == min(20, len(swept[1]))
    browser.run("document.querySelectorAll('details').forEach(one => one.open = true)")
    assert browser.run(TOO_WIDE) == browser.complaints() == []
    browser.resize(1280)


def test_on_a_phone_each_number_stands_by_its_name_and_plots_can_be_read(opened):
    opened.resize(320)
    assert opened.run("return getComputedStyle(document.querySelector('td + td'), ':before').content") == '"skill"'
    scales = opened.run("return [...document.images].map(one => one.width / one.naturalWidth)")
    assert min(scales) * 220 * 10 / 72 > 9  # text of 10 points at 220 dots an inch, in pixels
    opened.resize(1280)


def test_show_more_moves_the_focus_to_the_first_new_card(opened):
    opened.run("document.getElementById('more').focus()")
    opened.press("\ue007")  # Enter
    assert opened.run("return [...document.querySelectorAll('article')].indexOf(document.activeElement)") == 20


def test_the_bars_add_up_to_the_whole(opened):
    shares = "[...one.querySelectorAll('.bar')].map(bar => parseFloat(bar.style.getPropertyValue('--share')))"
    drawn = opened.run(f"return [...document.querySelectorAll('.sampled')].map(one => {shares})")
    assert [sum(one) for one in drawn] == [100] * 20
    assert "cut off" in opened.texts(".sampled .bar:last-child span")


def test_search_finds_every_visible_line_without_accents_and_inside_the_fold(opened, swept):
    lines = opened.run("return document.querySelector('article').innerText").split("\n")
    lines.remove(opened.texts(".key")[0])  # which belongs to the order, and not to the question
    question = lines[0]
    enter = "const box = document.getElementById('search'); box.value = arguments[0];"
    for line in filter(None, lines):
        opened.run(f"{enter} box.dispatchEvent(new Event('input'))", line)
        assert opened.texts("article h3")[:1] == [question], line
    opened.type("#search", "TROMSO")
    plain = opened.texts("#count")
    opened.type("#search", "Tromsø")
    assert opened.texts("#count") == plain
    assert not plain[0].startswith(("0 ", "60 "))
    opened.type("#search", "angstrom's last")
    assert opened.texts("article h3") == [swept[1][7].question]
    assert "Ångström's\nlast word" in opened.texts("article details[open] .text")


@pytest.mark.parametrize("away", ["a link within the page", "another page", "a reload"])
def test_after_back_the_list_is_that_of_the_controls(opened, away):
    opened.click("#set option[value=maps]")
    opened.type("#search", "treaty of 151")
    if away == "a link within the page":
        opened.click("nav a[href='#questions']")
        opened.click("#set option[value=trivia]")
    elif away == "another page":
        opened.call("/url", {"url": "about:blank"})
    opened.call("/refresh" if away == "a reload" else "/back", {})
    chosen, phrase = opened.run("return ['set', 'search'].map(id => document.getElementById(id).value)")
    assert (chosen, phrase) == ("trivia" if away == "a link within the page" else "maps", "treaty of 151")
    assert [one.split(" · ")[0] for one in opened.texts("article .meta")] == [chosen] * 5


def test_printing_has_every_question_and_table_and_leaves_the_page_as_it_was(opened):
    count = "window.printed = ['article', '.fold:not([open])'].map(one => document.querySelectorAll(one).length)"
    opened.run(f"addEventListener('beforeprint', () => {count})")
    pdf = base64.b64decode(opened.call("/print", {}))
    assert opened.run("return window.printed") == [60, 0]
    assert len(re.findall(rb"/Type /Page\b", pdf)) > 15
    assert (len(opened.texts("article")), opened.texts("details[open]")) == (20, [])


def test_the_plots_draw_the_sweeps_own_numbers(swept, page):
    results, questions = swept
    axes = {plot.name: plot.figure.axes[0] for plot in all_plots(results, questions)}
    checks = [one.outcomes["main/sft"].check for one in questions]
    assert axes["shares"].collections[0].get_offsets().tolist() == [[one.stated_top, one.sampled_top] for one in checks]
    skills = [[size, 100 * results.figure(name, "skill").value] for name, size in SIZES.items()]
    assert axes["skill-by-questions"].lines[0].get_xydata().tolist() == skills
    leads = [one for one in results.comparisons if (one.set, one.metric) == ("all", "skill") and "/" not in one.against]
    assert [one.get_text() for one in axes["skill"].get_yticklabels()] == [one.against for one in leads]
    assert [list(one.get_xdata()) for one in axes["skill"].lines[1::2]] == [[100 * a.low, 100 * a.high] for a in leads]
    assert {"skill.svg", "shares.png", "skill-by-questions.svg"} < {one.name for one in page.parent.glob("plots/*")}


def test_an_adapter_that_writes_prose_is_no_point_on_the_curve_of_skill(swept):
    results, smallest = swept[0].model_copy(deep=True), min(SIZES, key=SIZES.get)
    next(one for one in results.systems if one.name == smallest).prose = True
    assert "skill-by-questions" not in [plot.name for plot in all_plots(results, swept[1])]  # one size is left
