"""Benchmarks' and chats' own layouts, read with no option."""

import csv
import json
import random
from pathlib import Path

import pytest

from reflectune.common import UserError
from reflectune.data.read import as_json, load_questions, read_questions
from reflectune.settings.stages import QuestionSet, QuestionsSettings

CASES = Path(__file__).parent.parent / "cases" / "questions"
EXPECTED = json.loads((CASES / "expected.json").read_text())
TURNS = [{"role": "user", "content": "Capital of Chile?"}, {"role": "assistant", "content": "Santiago"}]


def read(path, **options):
    return list(read_questions(QuestionSet(source=str(path), **options)))


def write(path, rows):
    if path.suffix == ".csv":
        with path.open("w", newline="") as file:
            writer = csv.DictWriter(file, list(rows[0]))
            writer.writeheader()
            writer.writerows({k: json.dumps(v) if isinstance(v, list) else v for k, v in row.items()} for row in rows)
    else:
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.mark.parametrize("name", EXPECTED)
def test_each_layout_gives_its_questions_and_answers(name):
    assert [{"question": one.question, "answers": list(one.answers)} for one in read(CASES / name)] == EXPECTED[name]


@pytest.mark.parametrize("name", [name for name in EXPECTED if name.endswith(".jsonl")])
@pytest.mark.parametrize("suffix", [".jsonl", ".csv"])
def test_a_single_record_reads_the_same_alone_and_in_a_table(tmp_path, name, suffix):
    first = json.loads((CASES / name).read_text().splitlines()[0])
    assert read(write(tmp_path / f"one{suffix}", [first]), name="x") == read(CASES / name, name="x")[:1]


def test_squad_keeps_each_passage_in_all_its_forms_and_past_the_size_of_a_record(tmp_path, lower_limit):
    whole, expected = json.loads((CASES / "squad.json").read_text()), read(CASES / "squad.json", name="x")
    assert [one.context.split()[0] for one in expected] == ["Tarnwick", "Tarnwick", "Velm"]
    assert read(write(tmp_path / "p.json", whole["data"][0]["paragraphs"]), name="x") == expected[:2]
    hub = [{"question": q.question, "context": q.context, "id": q.id, "answers": {"text": q.answers}} for q in expected]
    assert read(write(tmp_path / "hub.jsonl", hub), name="x") == expected
    lower_limit("RECORD_CHARS", 1000)
    for head, tail in (({}, {"version": "1.1"}), ({"version": "v2.0"}, {})):
        assert read(write(tmp_path / "big.json", [head | {"data": whole["data"] * 5} | tail]), name="x") == expected * 5


def test_a_named_column_of_lists_that_stayed_text_is_read_as_lists(tmp_path):
    assert read(CASES / "popqa.jsonl", columns={"answers": "o_aliases"})[1].answers == ("sci-fi",)
    code = write(tmp_path / "code.jsonl", [{"question": "What is list('ab')?", "answer": "['a', 'b']"}])
    assert read(code)[0].answers == ("['a', 'b']",)


def test_an_index_outranks_the_letter_only_in_mmlu_pro_since_others_may_count_from_one(tmp_path):
    row = {"question": "One?", "options": ["x", "y", "z"], "answer": "A", "answer_index": 1}
    rows = [row, row | {"cot_content": ""}]
    assert [one.answers for one in read(write(tmp_path / "q.jsonl", rows))] == [("A",), ("B",)]


def test_demo_names_the_built_in_questions_unless_a_folder_has_that_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert (len(read("demo")), len(read("drills"))) == (600, 1500)
    (tmp_path / "demo").mkdir()
    write(tmp_path / "demo" / "q.jsonl", [{"question": "Mine?"}])
    assert [one.question for one in read("demo")] == ["Mine?"]


@pytest.mark.parametrize("graded", [True, False])
def test_missing_answers_are_worth_a_warning_only_for_grading(tmp_path, caplog, graded):
    path = write(tmp_path / "q.jsonl", [{"question": "Why?"}])
    assert len(list(read_questions(QuestionSet(source=str(path)), graded=graded))) == 1
    assert ("cannot be graded" in caplog.text) == graded


def test_trivia_blocks_may_run_over_lines_and_have_no_suffix(tmp_path):
    (tmp_path / "music").write_text("#Q Who sang:\nA hard day?\n^ B\nA B\nB A\n")
    (question,) = read(tmp_path)
    assert (question.question, question.choices, question.answers) == ("Who sang:\nA hard day?", ("B", "A"), ("A",))


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("t.txt", "#Q One?\n^ x\nA x\nB y\n#Q Two?\nA x\nB y\n", "line 5: the question has no line"),
        ("t.txt", "#Q One?\n^ z\nA x\nB y\n", "text of no choice"),
        ("t.txt", "#Q One?\n^ x\nA x\nC y\n", "where choice B"),
        (
            "m.jsonl",
            '{"question": "One?", "options": ["x", "y"], "answer_index": -1, "src": "x"}',
            "none of the 2 options",
        ),
        ("h.jsonl", json.dumps({"question": "Peru?", "history": TURNS[:1]}), "last turn is the user's"),
        ("h.jsonl", '{"question": "Peru?", "history": ["x"]}', "columns.history false"),
        ("wide.csv", "question" + ",c" * 500_000 + "\nWhy?" + ",1" * 500_000, "limit of 250,000 characters"),
        ("wide.csv", "c," * 500_000 + "question\n" + "1," * 500_000 + "Why?", "limit of 250,000 characters"),
    ],
    ids=range(8),
)
def test_a_broken_file_is_refused_with_its_cause(tmp_path, name, text, cause):
    (tmp_path / name).write_text(text)
    with pytest.raises(UserError, match=cause):
        read(tmp_path / name)


@pytest.mark.parametrize("suffix", [".jsonl", ".csv"])
@pytest.mark.parametrize(
    "row",
    [
        {"messages": [{"role": "system", "content": "Be brief."}, *TURNS, {"role": "user", "content": "Peru?"}]},
        {"system": "Be brief.", "history": TURNS, "question": "Peru?"},
        {
            "system": "Be brief.",
            "history": [["user", "Capital of Chile?"], ["assistant", "Santiago"]],
            "question": "Peru?",
        },
        {"system": "Be brief.", "history": [["Capital of Chile?", "Santiago"]], "question": "Peru?"},
    ],
)
def test_a_chat_is_the_same_question_however_it_is_written(tmp_path, row, suffix):
    (question,) = read(write(tmp_path / f"q{suffix}", [row | {"answer": "Lima"}]))
    assert (question.question, question.answers, question.system) == ("Peru?", ("Lima",), "Be brief.")
    assert question.history == (("user", "Capital of Chile?"), ("assistant", "Santiago"))
    assert read(write(tmp_path / "q.json", [as_json(question)]))[0].key == question.key


def test_columns_that_only_share_a_chats_names_need_not_enter_the_prompt(tmp_path, caplog):
    path = write(tmp_path / "q.csv", [{"question": "Why?", "system": "Renal", "history": "A smoker.", "answer": "x"}])
    (question,) = read(path, columns={"system": False})
    assert (question.system, question.history) == ("", ())
    assert "history holds no list of turns" in caplog.text


@pytest.mark.parametrize("limit", [None, 15])
def test_the_order_of_rows_changes_nothing_even_among_repeats(tmp_path, limit):
    draw = random.Random(0)
    rows = [{"question": f"Item {draw.randrange(30)}?", "answer": draw.choice("abc"), "id": n} for n in range(80)]
    pools = []
    for _ in range(4):
        draw.shuffle(rows)
        pools.append(load_questions(QuestionsSettings(source=str(write(tmp_path / "q.jsonl", rows)), limit=limit)))
    assert pools[0].repeats > 40 and pools[0].train and pools[1:] == pools[:1] * 3
