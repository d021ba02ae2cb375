"""Recipes, predictions, score files and CSV for spreadsheets."""

import csv
import json
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from reflectune.common import UserError
from reflectune.data.logs import Predictions, ScoreCase, read_predictions, read_score_files
from reflectune.data.tables import write_csv
from reflectune.data.text import parse_value, read_yaml

GOLDEN = Path(__file__).parents[1] / "golden"


def saved(path, text):
    path.write_bytes(text.encode())
    return path


PREDICTIONS = {
    "clean.csv": "confidence,correct\n0.7,1\n0.07,0\n,1\n0,0\n",
    "german.csv": "\ufeffMy run\r\n Correct ;CONFIDENCE\r\nYes;0,7\r\n\r\nno;0,07\r\nyes;\r\nNO;0,0\r\n",
    "percent.csv": 'confidence,correct\n70%,TRUE\n"7,0\u00a0%",False\nNA,true\n0%,false\n',
    "floats.tsv": "confidence\tcorrect\n.7\t1.0\n7E-02\t0.0\nnan\t1.0\n0.0\t0.0\n",
    "rows.json": json.dumps({"confidence": [0.7, 0.07, None, 0], "correct": [True, False, 1, 0]}),
}


@pytest.mark.parametrize("name", PREDICTIONS)
def test_predictions_read_alike_however_they_were_saved(tmp_path, name):
    expected = Predictions([0.7, 0.07, None, 0.0], [True, False, True, False])
    assert read_predictions(saved(tmp_path / name, PREDICTIONS[name])) == expected


@pytest.mark.parametrize(
    "row, cause",
    [
        ("85,1", "outside 0 to 1"),
        ("-0.1,1", "outside 0 to 1"),
        ("101%,1", "outside 0 to 1"),
        ("inf,1", "not a number"),
        ("0.5,", "correct is ''"),
        ("0.5,0.5", "correct is '0.5'"),
        ("0,5,1", "3 cells"),
    ],
)
def test_an_unclear_prediction_is_named_with_its_row(tmp_path, row, cause):
    with pytest.raises(UserError, match=rf"a\.csv, row 3.*{cause}"):
        read_predictions(saved(tmp_path / "a.csv", f"confidence,correct\n0.5,1\n{row}\n"))


@pytest.mark.parametrize("text", ["", "confidence,correct\n", "score,correct\n1,1\n", "confidence\n1\n", "1,1\n"])
def test_predictions_need_both_columns_and_a_row(tmp_path, text):
    with pytest.raises(UserError, match="columns confidence and correct"):
        read_predictions(saved(tmp_path / "a.csv", text))


def test_score_files_pair_by_question_and_keep_texts_exactly(tmp_path):
    shuffled = json.loads((GOLDEN / "summaries.json").read_text(encoding="utf-8"))[::-1]
    cases = read_score_files(GOLDEN / "answers.json", saved(tmp_path / "s.json", "\ufeff" + json.dumps(shuffled)))
    summaries = {"hedge": "It may or may not be.", "empty": ""}
    assert cases[2] == ScoreCase("Is it raining?", ["It is.", "It is not.", "No"], ["It is.", "", "No"], summaries)
    assert cases[3].held_out == ["Zürich,  of\ncourse", "{city} 3.5"]


ANSWERS = {"question": "Q?", "conditioning_answers": ["x"], "masked_out_task_answers": ["y"]}
SUMMARIES = {"question": "Q?", "summaries": {"mine": "x"}}


@pytest.mark.parametrize(
    "answers, summaries, message",
    [
        ([ANSWERS], [{**SUMMARIES, "question": "R?"}], r"s\.json has no entry for 'Q\?'"),
        ([ANSWERS, ANSWERS], [SUMMARIES], "no further entry"),
        ([ANSWERS], [SUMMARIES, SUMMARIES], r"a\.json has no entry left"),
        ([SUMMARIES], [ANSWERS], "but no summaries"),
        ([], [SUMMARIES], r"a\.json holds no questions"),
        ([{**ANSWERS, "conditioning_answers": []}], [SUMMARIES], "is empty"),
        ([{**ANSWERS, "masked_out_task_answers": "xy"}], [SUMMARIES], "write a list"),
        ([ANSWERS], [{**SUMMARIES, "summaries": {"mine": None}}], "expected text in summaries"),
        ([ANSWERS], [{**SUMMARIES, "summaries": ["x"]}], "name each"),
    ],
)
def test_score_files_that_do_not_match_are_refused(tmp_path, answers, summaries, message):
    with pytest.raises(UserError, match=message):
        read_score_files(
            saved(tmp_path / "a.json", json.dumps(answers)), saved(tmp_path / "s.json", json.dumps(summaries))
        )


VALUES = {
    "1e-5": 1e-5,
    "-3": -3,
    "10_000": 10_000,
    ".5": 0.5,
    "True": True,
    "false": False,
    "null": None,
    "[1, no, 2e3]": [1, "no", 2000.0],
    "{a: 1}": {"a": 1},
    "'5'": "5",
    '"\\ud83d\\ude00"': "😀",
    **{text: text for text in ["no", "on", "007", "1:30", "2024-01-02", "12e4567", "0x1F", "nan", "0,1"]},
}


@pytest.mark.parametrize("text", VALUES)
def test_a_value_reads_alike_in_a_recipe_and_on_the_command_line(tmp_path, text):
    recipe = read_yaml(saved(tmp_path / "a.yaml", f"\ufeff# note\r\nkey: {text}\r\n"))
    assert repr(recipe["key"]) == repr(parse_value(text)) == repr(VALUES[text])


@pytest.mark.parametrize(
    "text", ["", "{question}", "Answer: {question}", "[INST] {question}", "a # b", "*.csv", "'tis"]
)
def test_a_prompt_on_the_command_line_stays_as_typed(text):
    assert parse_value(text) == text


def test_aliases_merge_and_share_nothing(tmp_path):
    recipe = read_yaml(saved(tmp_path / "a.yaml", "a: &a {x: 1, y: [2]}\nb: {x: 3, <<: *a}\n"))
    recipe["a"]["y"].append(4)
    assert recipe["b"] == {"x": 3, "y": [2]}


LAUGHS = "a0: &a0 x\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1},' * 20}]\n" for n in range(1, 12))
RECIPES = {
    "line 4: the key 'beta' is on line 2 too": "dpo:\n  beta: 1\n  seed: 2\n  beta: 3\n",
    "line 2: not valid YAML": "a:\n\tb: 1\n",
    "is empty": "# nothing\n",
    "not settings": "- a\n",
    "second document": "a: 1\n---\nb: 2\n",
    "the tag": "a: !!python/name:os.getcwd ''\n",
    "undefined alias": "a: *b\n",
    "line 1: values are nested deeper": "a: &a [*a]\n",
    "aliases expand": LAUGHS,
    "yaml: values are nested": "a: " + "[" * 5000,
    "the limit of 64 levels": "a0: &a0 x\n" + "".join(f"a{n}: &a{n} [*a{n - 1}]\n" for n in range(1, 99)),
    "longer than the limit": "#" * 100_001,
    "remove that character": "a: \0",
}


@pytest.mark.parametrize("message", RECIPES)
def test_a_bad_recipe_gets_one_line(tmp_path, message):
    with pytest.raises(UserError, match=message) as error:
        read_yaml(saved(tmp_path / "a.yaml", RECIPES[message]))
    assert str(error.value).isprintable()


SCALARS = st.none() | st.booleans() | st.integers(-(10**9), 10**9) | st.floats(1e-9, 1e9) | st.text().map("x{}".format)
TREES = st.recursive(SCALARS, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=8)


@given(TREES)
def test_what_pyyaml_writes_is_read_back(tmp_path_factory, value):
    path = saved(tmp_path_factory.mktemp("yaml") / "a.yaml", yaml.safe_dump({"key": value}))
    assert read_yaml(path) == {"key": value}


def test_text_is_no_formula_in_a_spreadsheet_and_numbers_stay_numbers(tmp_path):
    texts = ["=1+1", "+1", "-x", "@SUM(A1)", " =1", "\t=1"]
    write_csv(tmp_path / "a.csv", [*({"text": text, "n": -0.5} for text in texts), {"text": "a,\nü", "=new": None}])
    with (tmp_path / "a.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.reader(file))
    assert rows == [["text", "n", "'=new"], *([f"'{text}", "-0.5", ""] for text in texts), ["a,\nü", "", ""]]
