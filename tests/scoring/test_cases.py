"""Model-labelled replies of every kind that graders misread, through the graders, the grouper and the command."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import date
from fractions import Fraction
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reflectune.cli import main
from reflectune.common import UserError
from reflectune.data.answers import normal_form, read_number, read_option
from reflectune.data.question import Question
from reflectune.inference.generation import Completion, finish_reply
from reflectune.scoring.grading import Grade, grade, grade_replies
from reflectune.summaries.grouping import Grouper

FILES = [Path(__file__).parent.parent / "cases" / name for name in ("grading.jsonl", "grading_more.jsonl")]
CASES = [json.loads(line) for file in FILES for line in file.read_text(encoding="utf-8").splitlines()]
PLANETS = ("Mars", "Jupiter", "Venus", "Mercury")
JUMBLE = "one|hundred| |and|a|half|/|0|12|.|%|May|,|(|)|{|}|\\boxed|not|or|A|B|million|万|-"
seeded = settings(derandomize=True, max_examples=60, deadline=None)


@pytest.mark.parametrize("case", CASES, ids=[case["kind"] for case in CASES])
def test_a_reply_is_graded_and_grouped_as_labelled(case):
    choices = tuple(case.get("choices", ()))
    question = Question(case["question"], tuple(case["answers"]), choices=choices, format=case["format"])
    assert grade([question], [case["reply"]]) == [case["correct"]]
    if "same_group" in case:
        reply = finish_reply(case["reply"], "stop", thinking=False).text
        assert (len(set(Grouper().labels(question, [question.answers[0], reply]))) == 1) == case["same_group"]


@seeded
@given(st.integers(0, 10**9), st.integers(1, 8), st.sampled_from([",", "\u202f", "\\,", "{,}", ""]), st.booleans())
def test_a_number_has_one_value_however_it_is_written(whole, ninths, separator, negative):
    digits, sign = f"{whole:,}".replace(",", separator), "−" * negative
    for text in (
        f"It is {sign}{digits} {ninths}/9 cups.",
        rf"\boxed{{{sign}{digits}\dfrac{{{ninths}}}{{9}}}} in 2 jugs",
    ):
        assert abs(Fraction(read_number(text)) - (whole + Fraction(ninths, 9)) * (-1) ** negative) < 1e-15


@seeded
@given(st.dates(date(1000, 1, 1), date(2999, 1, 1)))
def test_a_date_has_one_form_unless_day_and_month_could_change_places(day):
    forms = [f"{day}", f"{day:%B} {day.day}, {day.year}", f"{day:%d %b %Y}", f"{day.year}年{day.month}月{day.day}日"]
    assert {normal_form(form) for form in forms} == {f"{day.day} {day:%B} {day.year}".lower()}
    assert (normal_form(f"{day:%d/%m/%Y}") == normal_form(forms[0])) == (day.day > 12 or day.day == day.month)


@seeded
@given(st.lists(st.sampled_from(JUMBLE.split("|"))))
def test_no_jumble_of_the_readers_own_words_crashes_them(parts):
    for text in ("".join(parts), " ".join(parts)):
        for form in ("short", "number", "choice", "yes_no"):
            question = Question("How many?", ("12", "A", "no"), choices=PLANETS, format=form)
            assert grade([question], [text])[0] in (True, False)
            assert len(set(Grouper().labels(question, [text, text]))) == 1


def test_rarer_fractions_and_a_closing_check_are_read():
    texts = [r"\nicefrac{1}{4}", r"{1 \over 4}", "A quarter of them", "It is 0.25. Check: 0.25 * 8 = 2."]
    assert [read_number(text) for text in [*texts, "Half."]] == ["0.25"] * 4 + ["0.5"]


def test_latex_is_read_in_any_thread_and_a_tower_of_powers_is_refused():
    texts = {r"\sqrt{49}": "7", "2^{10}": "1024", r"1.2\times10^{3}": "1200", r"\frac{9^{9^{9^9}}}{2}": None}
    texts |= {r"\frac{1}{0}": None, r"\sqrt{-4}": None}
    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(read_number, texts)) == list(texts.values())


@pytest.mark.slow
def test_plain_replies_import_no_parser():
    code = (
        "import sys; from reflectune.data.answers import *; "
        r"print(read_number('so $\\frac{1}{4}$ of 8'), normal_form('Paris.'), {'sympy', 'dateutil'} & set(sys.modules))"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "0.25 paris set()\n"


@pytest.mark.parametrize(
    "reply",
    [
        "B. Wait, is it C? No, B.",
        "C... actually B",
        "B. Actually, Mars is smaller than it.",
        "Answer: B\n\nA is incorrect because it is small. C is small.",
        "A) Mars - small\nB) Jupiter - huge\nC) Venus - small\n\nSo B.",
        "I would pick A if it asked for red; the largest is B.",
        "The answer is A. Let me recheck. It is B.",
        "Not A, B",
        "(A) fails and (C) fails, but (B) works.",
        "Jupiter, which is bigger than Mars",
    ],
)
def test_other_options_may_be_named_round_the_pick(reply):
    assert read_option(reply, PLANETS) == "B"


@pytest.mark.parametrize(
    ("accepted", "reply", "outcome"),
    [
        ("Sir Robert Walpole", "Robert Walpole", "right"),
        ("Daniel Radcliffe", "Daniel Jacob Radcliffe", "right"),
        ("through the foramen ovale", "The foramen ovale.", "right"),
        ("amino acid", "amino acids", "right"),
        ("New York", "The city that never sleeps is New York", "right"),
        ("Paris", "Lyon. No, wait, Paris.", "right"),
        ("Paris", "I don't think it's Paris.", "wrong"),
        ("Sydney", "Many think it is Sydney, but Canberra is.", "wrong"),
        ("1", "No one knows", "wrong"),
        ("20 July 1969", "21 July 1969", "wrong"),
        ("印度", "印度尼西亚", "undecided"),
        ("京都", "東京都です", "undecided"),
        ("20 July 1969", "1969", "undecided"),
        ("William Shakespeare", "Shakespeare", "undecided"),
        ("Paris", "Lyon or Paris", "undecided"),
        ("Paris", "Paris. No, wait, Lyon.", "undecided"),
        ("Co", "Co-sulfide", "wrong"),
        ("Na", "It is Na-Cl.", "wrong"),
        ("metal", "A non-metal", "wrong"),
        ("Guinea", "Guinea-Bissau", "undecided"),
        ("Paris", "A Paris-based firm", "right"),
        ("U", "Uranium is denoted by the symbol U.", "right"),
        ("K", "K is the symbol of potassium.", "right"),
        ("W", "The symbol W stands for tungsten.", "right"),
        ("He", "Helium goes by He, from the sun.", "right"),
        ("C", "Vitamin C", "right"),
        ("Wu", "Chien-Shiung Wu", "right"),
        ("Chien-Shiung Wu", "Wu", "undecided"),
        ("K", "K is close, yet the one I want is P.", "wrong"),
        ("He", "He wrote it as Hm.", "wrong"),
        ("I", "Well, I do not know.", "wrong"),
        ("F", "It was named by F. Soddy.", "wrong"),
        ("red", 'French for "red" or "pink."', "undecided"),
        ("red", "It means “pink” or “red”.", "undecided"),
        ("red", 'It means "red," or "pink."', "undecided"),
    ],
)
def test_a_short_answer_is_right_wrong_or_undecided(accepted, reply, outcome):
    (found,) = grade_replies([Question("Who or what?", (accepted,))], [reply])
    assert (found.correct, found.undecided) == (outcome == "right", outcome == "undecided")


@pytest.mark.parametrize(
    ("form", "accepted", "reply", "correct", "undecided"),
    [
        ("number", "3,5", "It is 3.5", True, False),
        ("number", "3,5", "It is 5", False, False),
        ("number", "1.609,34", "1609.34", True, False),
        ("number", "4-", "-4", True, False),
        ("number", "#DIV/0!", "0", None, False),
        ("number", "(4)", "-4", False, True),
        ("number", "1.234", "1234", False, True),
        ("number", "1.234", "1.234", True, False),
        ("short", "09/11/1989", "On 9 November 1989.", False, True),
        ("short", "9 November 1989", "11.9.1989", False, True),
        ("short", "09/11/1989", "8 November 1989", False, False),
    ],
)
def test_an_answer_as_a_spreadsheet_writes_it_is_read_or_left_undecided(form, accepted, reply, correct, undecided):
    (found,) = grade_replies([Question("What?", (accepted,), format=form)], [reply])
    assert (found.correct, found.undecided) == (correct, undecided)


BUNS = "A tray has 4 rows of 6 buns. How many are left after 5 are sold?"


@pytest.mark.parametrize("form", ["number", "choice"])
@pytest.mark.parametrize(
    ("reply", "read"),
    [
        ("First count them: 4 x 6 = 24. Next we take away the", None),
        ("There are 24 in all. Then we subtract", None),
        ("We have 4 x 6 = 24, and after selling,", None),
        ("4 x 6 = 24 buns.\nThe baker sells", None),
        ("There are 24 in all, which leaves 24 - 5", None),
        ("To find the answer we take 24 and", None),
        ("Let us go through each option.\nA. 24: this would be too many buns", None),
        ("The answer is 19. To check, we add the", "19"),
        ("I think it is 19. There were more before the", "19"),
        ("19. There were more before the", "19"),
        ("That leaves 19, because some of the", "19"),
        ("So we get \\boxed{19}, which is the", "19"),
        ("Some are gone. So 19 buns are left", "19"),
        ("There are 19 left. Hope that helps", "19"),
        ("<answer>19</answer>\nWith none sold it would be 24.", "19"),
        ("#### 19\n\nQuestion: A bag holds 12 pears. How many are in 2 bags?\nAnswer: 24\n#### 24", "19"),
    ],
)
def test_working_that_breaks_off_picks_nothing_but_an_announced_answer_stands(form, reply, read):
    names = {"19": "B"} if form == "choice" else {"19": "19"}
    choices = ("24", "19", "30") if form == "choice" else ()
    (found,) = grade_replies([Question(BUNS, (names["19"],), choices=choices, format=form)], [reply])
    assert found == Grade(bool(read), names.get(read), undecided=not read)


def test_a_variable_is_no_pick_and_an_option_may_end_in_any_word_and_a_later_mark_corrects():
    uses = Question("What is soil?", ("A",), choices=("what plants grow in", "a gas"), format="choice")
    replies = ["Call the area A. To find it we multiply by the", "It must be what plants grow in", "I think it is A"]
    assert grade([uses] * 3, replies) == [False, True, True]
    assert grade([Question(BUNS, ("19",), format="number")], ["#### 24\nI forgot the sale.\n#### 19"]) == [True]


def test_only_undecided_replies_go_to_the_model_and_stay_wrong_without_its_grade():
    class Scripted:
        def generate(self, requests):
            assert [request.messages[-1]["content"].split(": ")[-1] for request in requests] == ["0.33", "6 or 8"]
            return [[Completion(text, "stop")] for text in ("Yes", "Hmm")]

    question = Question("How much?", ("1/3",), format="number", grader="rules_then_model")
    assert grade_replies([question] * 4, ["0.3333333", "5", "0.33", "6 or 8"], generator=Scripted) == [
        Grade(True, "0.3333333"),
        Grade(False, "5"),
        Grade(True, "0.33", by_model=True),
        Grade(False, None, undecided=True),
    ]


def test_a_class_grades_a_batch_and_must_grade_all_of_it(tmp_path):
    body = "    def grade(self, questions, answers, model):\n        return [a == 'x' for a in answers[:2]]\n"
    (tmp_path / "g.py").write_text(f"class Mine:\n{body}")
    question = Question("a", ("b",), grader=f"{tmp_path}/g.py:Mine")
    assert grade([question] * 2, ["x", "b"]) == [True, False]
    with pytest.raises(UserError, match="2 grades for 3"):
        grade([question] * 3, ["x"] * 3)


def test_the_command_writes_a_line_for_each_row_and_ignores_the_labels(tmp_path):
    rows = [case | {"correct": not case["correct"]} for case in CASES]
    rows += [{"id": 7, "question": "Why?", "reply": "Because."}, {"question": "Why?", "answers": ["x"], "reply": None}]
    (tmp_path / "in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    main(["grade", "--answers", str(tmp_path / "in.jsonl"), "--output", str(tmp_path / "out.jsonl")])
    lines = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert [line["correct"] for line in lines] == [*(case["correct"] for case in CASES), None, False]
    assert (lines[0]["answer"], lines[-2]["id"], lines[-2]["answer"]) == ("3.5", "7", "because")


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({}, "holds the reply"),
        ({"reply": ["a", "b"]}, "one reply a row"),
        ({"reply": "a", "format": "essay"}, "format 'essay' is unknown"),
    ],
)
def test_a_bad_row_stops_the_command_and_leaves_the_old_output(tmp_path, row, cause):
    good = {"question": "Why?", "answers": ["a"]}
    (tmp_path / "in.jsonl").write_text(f"{json.dumps(good | {'reply': 'a'})}\n{json.dumps(good | row)}\n")
    (tmp_path / "out.jsonl").write_text(
        json.dumps(dict.fromkeys(["question", "reply", "answer", "correct", "undecided"]))
    )
    with pytest.raises(SystemExit, match=f"line 2: .*{cause}"):
        main(["grade", "--answers", str(tmp_path / "in.jsonl"), "--output", str(tmp_path / "out.jsonl")])
    assert (tmp_path / "out.jsonl").read_text() == json.dumps(
        dict.fromkeys(["question", "reply", "answer", "correct", "undecided"])
    )
