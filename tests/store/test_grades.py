"""What is cached for grading, grouping and reading questions, and what is worked out again."""

import json
from dataclasses import replace

import pytest

from reflectune.data.question import Question
from reflectune.data.read import load_questions
from reflectune.inference.generation import Completion
from reflectune.scoring.grading import Alias
from reflectune.settings.recipe import Recipe
from reflectune.settings.stages import QuestionsSettings
from reflectune.store import questions as cache
from reflectune.store.calls import grade_answers
from reflectune.store.records import Samples, key_of
from reflectune.store.run import Run, cached_grouper

QUESTIONS = [Question(f"Capital {number}?", ("Lima",)) for number in range(3)]


class Models:
    """Stands for the grader and the NLI model, and notes what each is asked."""

    def __init__(self):
        self.asked = []

    def writer(self, checkpoint):
        return self

    def generate(self, requests):
        self.asked += requests
        return [[Completion("yes", "stop")] for _ in requests]

    def entailment(self, pairs):
        self.asked += pairs
        return [float(set(premise.split()) == set(hypothesis.split())) for premise, hypothesis in pairs]


@pytest.fixture
def opened(tmp_path, monkeypatch):
    """Opens one run afresh, as a new process would. Its third question was too long to ask."""
    monkeypatch.setattr(Run, "revision", lambda self, model: "fixed")
    recipe = Recipe(run_dir=str(tmp_path / "run"))
    replies = [("Lima", "stop"), ("Cusco", "stop"), ("", "too_long")]
    Run(recipe).samples("greedy").add(
        Samples(key=key_of(question), question=question.text, answers=[text], finish=[finish])
        for question, (text, finish) in zip(QUESTIONS, replies, strict=True)
    )
    return lambda: Run(recipe)


def graded(run, models, questions=QUESTIONS):
    return [verdict.correct for verdict in grade_answers(run, models, run.base, questions).values()]


def test_a_changed_rule_reaches_the_grades_and_their_table_and_an_unasked_question_has_none(opened, monkeypatch):
    assert graded(opened(), None) == [True, False, None]
    monkeypatch.setattr(Alias, "decide", lambda self, question, answer: True)
    assert graded(opened(), None) == [True, True, None]
    (table,) = opened().folder.glob("grades/verdicts-*/records.jsonl")
    stored = {row["answer"]: row["correct"] for row in map(json.loads, table.read_text().splitlines())}
    assert stored == {"Lima": True, "Cusco": True, "": None}


def test_a_grader_model_is_asked_once_for_each_answer_and_again_for_other_accepted_answers(opened):
    models, questions = Models(), [replace(question, grader="model") for question in QUESTIONS]
    assert graded(opened(), models, questions) == graded(opened(), models, questions) == [True, True, None]
    assert len(models.asked) == 2
    graded(opened(), models, [replace(questions[0], answers=("Quito",))])
    assert len(models.asked) == 3


def test_each_pair_goes_to_the_nli_model_once_while_two_processes_take_turns(opened, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")  # a barrier would fail, since there is no launcher to meet in
    models, question = Models(), Question("Q", format="long")
    first, second = (cached_grouper(opened(), models) for _ in range(2))
    for grouper in (first, first, second, cached_grouper(opened(), models)):
        assert grouper.labels(question, ["x y", "y x", "z"]) == ["x y", "x y", "z"]
    assert len(models.asked) == 3
    assert first.labels(question, ["u v", "v u"]) == ["u v", "u v"]
    assert first.labels(question, ["x y", "z"]) == ["x y", "z"]
    assert len(models.asked) == 5


def test_cached_questions_follow_the_files_the_settings_and_the_code(tmp_path, monkeypatch, caplog):
    loads, file = [], tmp_path / "q.jsonl"
    monkeypatch.setattr(cache, "_SMALLEST", 0)
    monkeypatch.setattr(cache, "load_questions", lambda settings: loads.append(1) or load_questions(settings))
    rows = [{"question": f"Item {n}?", "answer": "x" * (n > 0), "history": [["Hi", "Hello"]]} for n in range(20)]
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))

    def reads(**options):
        settings, before = QuestionsSettings(source=str(file), **options), len(loads)
        caplog.clear()
        pool = cache.cached_questions(settings, tmp_path / "run")
        assert "1 of 20 questions have no answer" in caplog.text
        fresh = load_questions(settings)
        assert pool == fresh and [one.key for one in pool.train] == [one.key for one in fresh.train]
        return len(loads) - before

    assert [reads(), reads(), reads(limit=5), reads()] == [1, 0, 1, 0]
    file.write_text(file.read_text().replace('"x"', '"y"'))
    assert [reads(), reads()] == [1, 0]
    for stored in (tmp_path / "run/cache").iterdir():
        stored.write_text(stored.read_text().replace('"y"', '"z"'))
    assert [reads(), reads()] == [1, 0]
    monkeypatch.setattr("reflectune.store.cache._code", lambda: "another release")
    assert [reads(), reads()] == [1, 0]
