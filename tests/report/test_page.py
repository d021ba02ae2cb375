"""The page of made-up runs in Chromium: its opening, a phone's width, search, Back and printing."""

import base64
import re
from pathlib import Path

import pytest

from reflectune.report.overview import screen
from reflectune.report.page import write_report
from reflectune.report.plots import shares_plot, skill_by_questions_plot, styled
from tests.report.synthetic import concluded, stored, synthetic

pytestmark = [pytest.mark.sweep, pytest.mark.slow]
SIZES = {"few/sft": 250, "main/sft": 1000}
RUN = Path("runs/mine")


@pytest.fixture(scope="module")
def swept():
    results, questions = synthetic(60, {"few/sft": 0.4, "main/sft": 0.8}, sets=["trivia", "maps"], sizes=SIZES)
    questions[7].outcomes["borrowed"].summary.text = "Ångström's\nlast word"
    return concluded(results, questions)


@pytest.fixture(scope="module")
def page(swept, tmp_path_factory):
    folder = stored(tmp_path_factory.mktemp("page"), *swept)
    write_report(folder, folder / "index.html", RUN, folder / "cache")
    return folder / "index.html"


@pytest.fixture
def opened(browser, page):
    browser.call("/url", {"url": "about:blank"})  # to open the same address again would keep its history entry
    browser.open(page)
    return browser


def test_the_page_opens_as_the_terminal_ends(opened, swept):
    text = " ".join(" ".join(line.plain for line in screen(*swept, RUN, "")).split())
    shown = opened.texts("#verdict, #advice, #next code, #examples .text, #overview td")
    assert len(shown) > 20
    assert [one for one in shown if one not in text] == []
    assert opened.texts("#stored") == opened.texts("details[open]") == opened.complaints() == []


def test_nothing_is_wider_than_a_phone_and_each_number_stands_by_its_name(opened):
    opened.resize(390)
    opened.run("document.querySelectorAll('details').forEach(one => one.open = true)")
    wide = "return [...document.querySelectorAll('html, .scroll')].filter(one => one.scrollWidth > one.clientWidth)"
    assert opened.run(wide) == []
    assert opened.run("return getComputedStyle(document.querySelector('td + td'), ':before').content") == '"Skill"'
    scales = opened.run("return [...document.images].map(one => one.width / one.naturalWidth)")
    assert min(scales) * 200 * 10 / 72 > 10  # text of 10 points at 200 dots an inch, in pixels
    opened.resize(1280)


def test_the_bars_add_up_to_the_whole(opened):
    shares = "[...one.querySelectorAll('.bar')].map(bar => parseFloat(bar.style.getPropertyValue('--share')))"
    drawn = opened.run(f"return [...document.querySelectorAll('.sampled')].map(one => {shares})")
    assert [sum(one) for one in drawn] == pytest.approx([100] * 20, abs=0.7)
    assert opened.texts(".sampled .bar:last-child span") == ["cut off"] * 20


def test_search_finds_every_visible_line_without_accents_and_inside_the_fold(opened, swept):
    lines = opened.run("return document.querySelector('article').innerText").split("\n")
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


def test_the_plots_of_shares_and_of_training_size_draw_the_sweeps_own_numbers(swept, page):
    results, questions = swept
    with styled():
        dots = shares_plot(results, questions, "main/sft").figure.axes[0].collections[0]
        line = skill_by_questions_plot(results).figure.axes[0].lines[0]
    checks = [one.outcomes["main/sft"].check for one in questions]
    assert dots.get_offsets().tolist() == [[one.stated_top, one.sampled_top] for one in checks]
    assert line.get_xydata().tolist() == [[size, results.figure(name, "skill").value] for name, size in SIZES.items()]
    assert {"skill.svg", "shares.png", "skill-by-questions.svg"} < {one.name for one in page.parent.glob("plots/*")}
    assert skill_by_questions_plot(synthetic(8, judge=None, confidence=False)[0]) is None


def test_an_adapter_that_writes_prose_is_no_point_on_the_curve_of_skill(swept):
    results, smallest = swept[0].model_copy(deep=True), min(SIZES, key=SIZES.get)
    next(one for one in results.systems if one.name == smallest).prose = True
    assert skill_by_questions_plot(results) is None  # one size is left
