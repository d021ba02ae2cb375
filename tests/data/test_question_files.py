"""Question files as people save them give the clean file's questions, or a message that names the place."""

import csv
import datetime
import io
import json

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from reflectune.common import UserError
from reflectune.data.read import as_json, read_questions
from reflectune.settings.stages import QuestionSet

ROWS = [
    ["Symbol of sodium?", "NA"],
    ['Who said "hello, world"; and why?', "None"],
    ["Two\nlines?", "007"],
    ["Half, in Zürich?", "1/2"],
    ["Which interval?", "[0, 1]"],
]
CLEAN = [(question, (answer,)) for question, answer in ROWS]
OBJECTS = [{"question": question, "answer": answer} for question, answer in ROWS]


def table(rows=ROWS, header=("question", "answer"), **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n", **dialect}).writerows([header, *rows])
    return text.getvalue()


def read(path, content=None, **options):
    if content is not None:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return list(read_questions(QuestionSet(source=str(path), **options)))


def pairs(questions):
    return [(question.question, question.answers) for question in questions]


def workbook(path, rows, change=lambda sheet: None):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    change(book.active)
    book.save(path)
    return path


SAVED = {
    "clean.csv": table(),
    "bom.csv": "\ufeff" + table(),
    "crlf.csv": table().replace("\n", "\r\n"),
    "semicolons.csv": table(delimiter=";"),
    "sep-line.csv": "sep=;\n" + table(delimiter=";"),
    "tabs.txt": table(delimiter="\t"),
    "UPPER.CSV": table(header=[" Question ", "ANSWER"]),
    "empty-rows.csv": table([[], *ROWS[:2], ["", ""], *ROWS[2:], []]),
    "title.csv": "Questions,\nExported,today\n\n" + table(),
    "total.csv": table([*ROWS, ["Total", "1,007.5"]]),
    "spare-separator.csv": table([[*row, ""] for row in ROWS]),
    "index.csv": table([[i, *row] for i, row in enumerate(ROWS)], ["", "question", "answer"]),
    "joined.csv": "\ufeff" + table(ROWS[:2]) + "\ufeff" + table(ROWS[2:]),
    "lines.jsonl": "\ufeff" + "\r\n\r\n".join(map(json.dumps, OBJECTS)),
    "lines.json": "\n".join(map(json.dumps, OBJECTS)),
    "list.jsonl": json.dumps(OBJECTS, indent=2),
    "wrapped.json": json.dumps({"version": 1, "questions": OBJECTS}),
    "no-metadata.json": json.dumps({"metadata": {}, "questions": OBJECTS}),
    "columns.json": json.dumps({name: [row[name] for row in OBJECTS] for name in OBJECTS[0]}),
    "pandas.json": json.dumps({name: {i: row[name] for i, row in enumerate(OBJECTS)} for name in OBJECTS[0]}),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_saved_file_gives_the_clean_result(tmp_path, name):
    assert pairs(read(tmp_path / name, SAVED[name])) == CLEAN


def test_parquet_both_arrow_formats_and_xlsx_give_the_clean_result(tmp_path):
    rows = pa.Table.from_pylist(OBJECTS)
    pq.write_table(rows, tmp_path / "a.parquet")
    for name, new in ("b.arrow", pa.ipc.new_file), ("c.arrow", pa.ipc.new_stream):
        with new(tmp_path / name, rows.schema) as writer:
            writer.write_table(rows)
    workbook(tmp_path / "d.xlsx", [["My quiz"], [], ["Question", "Answer"], *ROWS])
    (tmp_path / "README.txt").write_text("Not a question")
    assert pairs(read(tmp_path)) == CLEAN * 4
    assert pairs(read(tmp_path / "*.arrow")) == CLEAN * 2


REFUSED = {
    "comma.csv": ("question,answer\nA?,x\nIf so, why?,y\n", "row 3 has 3 cells"),
    "comma-and-no-answer.csv": ("question,answer\nA?,x\nIf so, why?,\n", "row 3 has 3 cells"),
    "break.csv": ("question,answer\nTwo\nlines?,x\n", "row 2 has 1 cells"),
    "open-quote.csv": ('question,answer\n"A?,x\nB?,y\n', "row 2 .*quote"),
    "no-question.csv": ("question,answer\nA?,x\n,y\n", "row 3: there is nothing under 'question'"),
    "twice.csv": ("question,answer,Answer\nA?,x,y\n", "two columns are called 'answer'"),
    "rivals.csv": ("question,answer,answers\nA?,x,y\n", "columns.answers"),
    "unknown.csv": ("frage,antwort\nA?,x\n", "frage.*columns.question"),
    "late-word.csv": ("Who?,me\nWhat asks?,question\nWhy?,so\n", "no known header"),
    "header-only.csv": ("question,answer\n", "holds no questions"),
    "latin.csv": (table().encode("cp1252"), "save it as UTF-8"),
    "utf16.txt": ("A?".encode("utf-16"), "save it as UTF-8"),
    "tab.txt": ("A?\nB?\tx\n", "line 2 holds a tab"),
    "split.csv": ("question,split\nA?,holdout\n", "row 2: the split 'holdout'"),
    "choices.csv": ("question,choices\nA?,x or y\n", "not a list"),
    "letter.csv": ("question,A,B,answer\nA?,x,y,C\n", "none of the choices"),
    "gap.csv": ("question,A,B,C,answer\nA?,x,,y,C\n", "none of them empty"),
    "blood.jsonl": ('{"question": "A?", "choices": ["O", "A"], "answer": "A"}', "letter of one choice"),
    "from-one.jsonl": ('{"question": "A?", "choices": ["2", "4", "6", "8"], "answer": 4}', "from 0"),
    "broken.jsonl": ('{"question": "A?"}\n\n{"question": B}\n', "line 3: not valid JSON"),
    "cut-off.json": ('[{"question": "A?"}', "closing"),
    "key.jsonl": ('{"question": "A?", "question": "B?"}', "'question' is given twice"),
    "half.jsonl": ('{"question": "\\ud83d"}', "half of a Unicode character"),
    "object.jsonl": ('{"question": "A?", "answer": {"text": "x"}}', "columns.answers"),
    "number.jsonl": ("5", "expected an object"),
    "deep.jsonl": ('{"question": "A?", "x": ' + "[" * 64 + "]" * 64 + "}", "nested deeper"),
    "deeper.json": ("[" * 100_000, "nested deeper"),
    "damaged.parquet": ("text", "cannot read"),
    "damaged.xlsx": ("text", "cannot read"),
    "old.xls": ("text", "save it as one of"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_an_unclear_file_gets_one_line_with_the_place_and_the_cause(tmp_path, name):
    content, message = REFUSED[name]
    with pytest.raises(UserError, match=message) as error:
        read(tmp_path / name, content)
    assert name in str(error.value)
    assert str(error.value).isprintable()


@pytest.mark.parametrize(
    "name, content",
    [
        ("a.jsonl", json.dumps({"question": "x" * 5000})),
        ("b.json", json.dumps([{"question": "x", "other": [1] * 5000}])),
        ("c.csv", "question\n" + "x" * 5000),
        ("d.csv", 'question\n"' + "x\n" * 5000),
    ],
    ids=lambda value: value[:7],
)
def test_a_record_past_the_limit_is_refused(tmp_path, lower_limit, name, content):
    lower_limit("RECORD_CHARS", 1000)
    with pytest.raises(UserError, match="limit of 1,000 characters"):
        read(tmp_path / name, content)


def test_a_json_list_far_longer_than_the_record_limit_is_streamed(tmp_path, lower_limit):
    lower_limit("RECORD_CHARS", 100)
    assert pairs(read(tmp_path / "a.json", json.dumps(OBJECTS * 50, indent=1))) == CLEAN * 50


def test_a_workbook_past_the_limit_is_refused(tmp_path, lower_limit):
    lower_limit("WORKBOOK_BYTES", 1000)
    with pytest.raises(UserError, match="limit of 1,000 bytes"):
        read(workbook(tmp_path / "a.xlsx", [["question"], ["A?"]]))


def test_a_text_file_has_a_question_a_line_whatever_the_lines_hold(tmp_path):
    lines = ['"Hello" is whose song?', "question", "If so, why; or not?"]
    assert pairs(read(tmp_path / "a.txt", "\r\n\r\n".join(lines))) == [(line, ()) for line in lines]


def test_rows_that_are_passed_over_and_missing_answers_are_logged(tmp_path, caplog):
    read(tmp_path / "a.csv", "My quiz\nquestion,gold\nA?,x\n")
    assert "row 1 stands above the table" in caplog.text
    assert "1 of 1 questions have no answer" in caplog.text
    assert "gold" in caplog.text


@pytest.mark.parametrize("cell", ["""["x", "it's"]""", """['x', "it's"]""", """['x'\n 'it\\'s']"""])
def test_a_cell_may_list_answers_as_json_python_or_numpy_print_them(tmp_path, cell):
    assert read(tmp_path / "a.csv", table([["A?", cell]]))[0].answers == ("x", "it's")


def test_json_numbers_stay_as_written(tmp_path):
    [question] = read(tmp_path / "a.json", '{"question": "A?", "answer": [1.10, 51.0, 0, 12345678901234567890, NaN]}')
    assert question.answers == ("1.10", "51", "0", "12345678901234567890")


def test_named_columns_reach_into_objects_and_gather_several(tmp_path):
    row = {"Q": "A?", "question": "no", "gold": {"text": ["y"]}, "one": "x", "two": "y", "doc": "P", "n": 4, "s": "Val"}
    columns = {"question": "q", "answers": "gold.text", "choices": ["one", "two"], "context": "doc", "id": "n"}
    [question] = read(tmp_path / "a.json", json.dumps(row), columns={**columns, "split": "s"})
    assert (question.text_with_context, question.answers) == ("P\n\nA?\nA. x\nB. y", ("B",))
    assert (question.id, question.split, question.format) == ("4", "dev", "choice")
    with pytest.raises(UserError, match="no column 'glod'"):
        read(tmp_path / "a.json", columns={"answers": "glod"})


def test_workbook_cells_are_read_as_the_sheet_shows_them(tmp_path):
    def change(sheet):
        sheet["B2"].number_format, sheet["B3"].number_format = "000", "0%"
        sheet.merge_cells("C2:C3")

    rows = [["question", "answer", "context"], ["A?", 7, "Shared"], ["B?", 0.07], ["C?", 1969]]
    questions = read(workbook(tmp_path / "a.xlsx", rows, change))
    assert [(q.answers[0], q.context) for q in questions] == [("007", "Shared"), ("7%", "Shared"), ("1969", "")]


@pytest.mark.parametrize("cell, cause", [(datetime.date(2024, 1, 2), "date"), ("=1+1", "formula"), ("#REF!", "error")])
def test_an_unreadable_cell_matters_only_in_a_column_that_is_used(tmp_path, cell, cause):
    assert pairs(read(workbook(tmp_path / "a.xlsx", [["question", "note"], ["A?", cell]]))) == [("A?", ())]
    with pytest.raises(UserError, match=f"row 2: .*{cause}"):
        read(workbook(tmp_path / "a.xlsx", [["question", "answer"], ["A?", cell]]))


def test_a_second_sheet_of_questions_is_not_dropped(tmp_path):
    path = workbook(tmp_path / "a.xlsx", [["question"], ["A?"]], lambda sheet: sheet.parent.copy_worksheet(sheet))
    with pytest.raises(UserError, match="each hold such a table"):
        read(path)


PIECES = ["{question}", "{{ x }}", "<|im_end|>", "=1+1", "\x1b[31m", "NA", '"', "'", ",", ";", "\t", "\n", "\\", "\0"]
TEXT = st.lists(st.text() | st.sampled_from(PIECES), min_size=1, max_size=5).map("".join).map(str.strip).filter(bool)


@given(st.lists(st.tuples(TEXT, TEXT, TEXT), min_size=1, max_size=3), st.sampled_from(",;\t"))
def test_arbitrary_text_survives_reading(tmp_path_factory, rows, separator):
    folder = tmp_path_factory.mktemp("text")
    objects = [{"question": question, "answers": [answer], "context": context} for question, answer, context in rows]
    pq.write_table(pa.Table.from_pylist(objects), folder / "a.parquet")
    questions = read(folder / "a.jsonl", "\n".join(json.dumps(row, ensure_ascii=False) for row in objects))
    assert [(q.question, *q.answers, q.context) for q in questions] == rows
    assert read(folder / "a.parquet") == questions
    assert read(folder / "a.json", "\n".join(json.dumps(as_json(q)) for q in questions)) == questions

    cells = [[question, json.dumps([answer]), json.dumps([context])] for question, answer, context in rows]
    content = table(cells, list(objects[0]), delimiter=separator, lineterminator="\r\n")
    unix = [(question.replace("\r\n", "\n").replace("\r", "\n"), *rest) for question, *rest in rows]
    assert [(q.question, *q.answers, q.context) for q in read(folder / "a.csv", content)] == unix
