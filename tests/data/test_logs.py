"""Logs as other tools write them: `grade`, `confidence` and `ask` read a reply in one way."""

import csv
import json
from decimal import Decimal

import pytest

from reflectune.common import UserError
from reflectune.data.logs import id_key, logged_answers, read_answer_log, read_replies
from reflectune.data.question import read_chat
from reflectune.data.read import read_questions
from reflectune.inference.generation import MARKS
from reflectune.scoring.grading import Grade, grade_replies
from reflectune.settings.stages import QuestionSet

ASKED = "What is the capital of Norway?"
USER = {"role": "user", "content": ASKED}
THOUGHT = [{"type": "thinking", "thinking": "Bergen?"}, {"type": "redacted_thinking", "data": "eA=="}]
BLOCKS = [*THOUGHT, {"type": "text", "text": "Oslo"}]


def assistant(content):
    return {"role": "assistant", "content": content}


def saved(path, rows):
    if path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return path
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(dict.fromkeys(name for row in rows for name in row)))
        writer.writeheader()
        writer.writerows({k: json.dumps(v) if isinstance(v, list) else v for k, v in row.items()} for row in rows)
    return path


def graded(path):
    return grade_replies(*zip(*read_replies(str(path), None, None), strict=True))


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        *[(f"{opening}Bergen?{closing}\n\nOslo", "Oslo") for opening, closing in MARKS.items()],
        *[(f"Oslo{end}", "Oslo") for end in ("<|im_end|>", " </s>", "<|eot_id|>\n", "<end_of_turn><eos><pad>")],
        ("Oslo<|im_end|>\n<|im_start|>user\nAnd Bergen?", "Oslo"),
        ("<think>Oslo, or", ""),
        ("<reasoning>Oslo, or", ""),
        ("<reasoning>Oslo?</reasoning>\n<answer> Bergen </answer> is it", "Bergen"),
        ("I use <answer> tags.\n<answer>Bergen</answer> No: <answer>Oslo</answer>", "Oslo"),
        ("Bergen is smaller.\n<answer>Oslo", "Oslo"),
        ("Hm.\nQ: Which city has the king?\n<answer>Oslo</answer>\nQ: Peru?\n<answer>Lima</answer>", "Oslo"),
        ("Bergen\n\nQuestion: Which city has the Storting?\nAnswer: Oslo", "Bergen"),
        ("Oslo\n**Q2:** What is the capital of Peru?\nA: Lima", "Oslo"),
        ("Oslo\nUser: Thanks!", "Oslo"),
        (BLOCKS, "Oslo"),
        (THOUGHT, ""),
        (None, ""),
    ],
)
def test_a_reply_is_rated_and_graded_by_its_answer_alone(tmp_path, reply, answer):
    rows = [{"question": ASKED, "response": reply}, {"messages": [USER, assistant(reply)]}]
    path = saved(tmp_path / "log.jsonl", [row | {"answers": ["Oslo"]} for row in rows])
    assert [row.answer for row in [*logged_answers(rows), *read_answer_log(path)]] == [answer] * 4
    assert graded(path) == [Grade(answer == "Oslo", answer.lower() or None)] * 2


@pytest.mark.parametrize(
    "reply",
    [
        "The mark <|im_end|> ends a turn.",
        "Put it in <answer> tags.",
        "<s>Bergen</s>\nOslo",
        "Let me see.\nQuestion: the capital of Norway?\nAnswer: Oslo",
        "Here is a quiz:\nQuestion 1: Where is Bergen?\nQuestion 2: Where is Oslo?",
    ],
)
def test_text_that_only_looks_like_a_mark_stays(reply):
    assert logged_answers([{"question": ASKED, "response": reply}])[0].answer == reply


@pytest.mark.parametrize("earlier", [BLOCKS, "<think>Bergen?</think>Oslo<|im_end|>"])
def test_an_earlier_turn_loses_its_trace_too(earlier):
    question, _ = read_chat([USER, assistant(earlier), {"role": "user", "content": "Sure?"}])
    assert question.history == (("user", ASKED), ("assistant", "Oslo"))


@pytest.mark.parametrize("suffix", [".jsonl", ".csv"])
def test_rows_of_both_layouts_share_a_file_and_a_chat_is_never_graded_by_itself(tmp_path, suffix):
    chat = {"messages": [USER, assistant("Bergen")]}
    rows = [{"question": ASKED, "response": "Oslo", "answer": "Oslo"}, chat | {"answer": "Oslo"}]
    path = saved(tmp_path / f"log{suffix}", rows)
    assert [row.answer for row in read_answer_log(path)] == ["Oslo", "Bergen"]
    assert [one.correct for one in graded(path)] == [True, False]
    assert graded(saved(path, [chat])) == [Grade(None, "bergen")]


@pytest.mark.parametrize("row", [{"question": ASKED}, {"messages": [USER, {"role": "assistant", "text": "Oslo"}]}])
def test_a_missing_answer_is_not_an_empty_one(row):
    with pytest.raises(UserError, match="Row 1"):
        logged_answers([row])


@pytest.mark.parametrize("suffix", [".jsonl", ".csv"])
@pytest.mark.parametrize("name", ["context", "passages", "contexts", "retrieved_contexts", "retrieval_context"])
def test_passages_are_read_under_each_usual_name(tmp_path, name, suffix):
    rows = [{"question": ASKED, name: ["One.", "Two."]}, {"question": ASKED, name: []}]
    path = saved(tmp_path / f"log{suffix}", [row | {"response": "Oslo"} for row in rows])
    assert [row.question.context for row in read_answer_log(path)] == ["One.\n\nTwo.", ""]
    assert [one.context for one in read_questions(QuestionSet(source=str(path)))] == ["One.\n\nTwo.", ""]


def test_passages_may_be_objects_and_two_columns_of_them_are_named():
    row = {"messages": [USER, assistant("Oslo")], "context": "", "contexts": [{"page_content": "One.", "score": 1}]}
    assert logged_answers([row])[0].question.context == "One."
    with pytest.raises(UserError, match="'context', 'contexts'"):
        logged_answers([row | {"context": "Two."}])


def test_a_reply_is_rated_under_its_choices_unless_its_messages_hold_them():
    row = {"question": ASKED, "choices": ["Bergen", "Oslo"], "response": "B"}
    plain, chat = logged_answers([row, row | {"messages": [USER]}])
    assert (plain.question.text, chat.question.text) == (f"{ASKED}\nA. Bergen\nB. Oslo", ASKED)


@pytest.mark.parametrize(
    ("row", "own_id"),
    [
        (
            {"doc_id": 0, "doc": {"question": ASKED}, "target": " Oslo", "resps": [[" Oslo"]], "filtered_resps": ["?"]},
            0,
        ),
        ({"doc_id": 5, "doc": {"Question": ASKED, "answer": ["Oslo"]}, "target": "0", "filtered_resps": ["Oslo"]}, 5),
        ({"user_input": ASKED, "retrieved_contexts": ["It is Oslo."], "response": "Oslo", "reference": "Oslo"}, 1),
    ],
)
def test_the_samples_of_the_evaluation_harness_and_of_ragas_are_read(tmp_path, row, own_id):
    path = saved(tmp_path / "log.jsonl", [row])
    assert graded(path) == [Grade(True, "oslo")]
    assert [(one.id, one.question.question, one.answer) for one in read_answer_log(path)] == [(own_id, ASKED, "Oslo")]


@pytest.mark.parametrize(
    ("row", "option"),
    [
        ({"frage": "Why?"}, "columns.question"),
        ({"question": {"stem": "Why?"}}, "columns.question"),
        ({"question": "Why?", "answer": "x", "answers": "y"}, "columns.answers"),
        ({"question": "Why?", "history": ["x"]}, "columns.history"),
    ],
)
def test_only_a_question_set_is_advised_to_name_its_columns(tmp_path, row, option):
    path = saved(tmp_path / "log.jsonl", [row | {"reply": "x"}])
    with pytest.raises(UserError, match=option):
        list(read_questions(QuestionSet(source=str(path))))
    with pytest.raises(UserError, match=r"line 1: .*; ") as error:
        graded(path)
    assert "columns." not in str(error.value)


def test_an_id_that_became_a_float_matches_the_whole_number():
    assert {id_key(one) for one in (1, 1.0, "1", " 1.0", "1,0", Decimal("1.00"))} == {"1"}
    assert [id_key(one) for one in ("007", "1.5", "1,000", "v1.0", 0, "")] == ["007", "1.5", "1,000", "v1.0", "0", None]


def test_a_log_that_repeats_each_reply_in_its_chat_is_not_graded_by_itself(tmp_path):
    rows = [{"messages": [USER, assistant(said)], "response": "Bergen"} for said in ("Bergen", "Oslo")]
    assert len(list(read_replies(str(saved(tmp_path / "mixed.jsonl", rows)), None, None))) == 2
    with pytest.raises(UserError, match="graded by itself"):
        list(read_replies(str(saved(tmp_path / "echo.jsonl", rows[:1] * 2)), None, None))
