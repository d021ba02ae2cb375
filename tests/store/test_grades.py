"""What is cached for grading and grouping, and what is worked out again."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pytest

from reflectune.data.question import Question
from reflectune.inference.generation import Completion
from reflectune.scoring.grading import Alias
from reflectune.settings.recipe import Recipe
from reflectune.store.calls import grade_answers
from reflectune.store.records import Samples, key_of
from reflectune.store.run import Entailments, Run
from reflectune.summaries.grouping import Grouper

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
    first, second = (opened().grouper(models) for _ in range(2))
    for grouper in (first, first, second, opened().grouper(models)):
        assert grouper.labels(question, ["x y", "y x", "z"]) == ["x y", "x y", "z"]
    assert len(models.asked) == 3
    assert first.labels(question, ["u v", "v u"]) == ["u v", "u v"]
    assert first.labels(question, ["x y", "z"]) == ["x y", "z"]
    assert len(models.asked) == 5


def test_many_questions_are_grouped_in_a_few_rounds_of_the_same_pairs(opened):
    answers = {Question(f"Q{n}", format="long"): ["x y", "y x", "z", f"u {n}", f"{n} u"] for n in range(20)}
    ahead, calls = Models(), []
    counted = SimpleNamespace(entailment=lambda pairs: calls.append(len(pairs)) or ahead.entailment(pairs))
    Entailments(opened(), counted).fill(answers)
    assert len(calls) <= 5
    grouper, plain = opened().grouper(None), Models()  # no model is left to ask
    for question, own in answers.items():
        assert grouper.labels(question, own) == Grouper("auto", plain.entailment).labels(question, own)
    assert sorted(ahead.asked) == sorted(plain.asked)
