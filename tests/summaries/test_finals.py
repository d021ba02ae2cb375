"""Replies in sentences and in steps are grouped and named by their final answers."""

from functools import partial

import pytest

from reflectune.confidence.estimator import Passes, gather_evidence, load_estimator
from reflectune.data.question import Question
from reflectune.inference.generation import Completion
from reflectune.inference.manager import LocalBackend
from reflectune.settings.stages import AnswerPrompt, ConfidenceSettings, SamplingSettings
from reflectune.summaries.grouping import Grouper, group_answers, needs_reading, read_finals
from reflectune.summaries.shares import Share

FRANCE = Question("What is the capital of France?")
APPLES = Question("Tom has 5 apples and buys 6 more. How many apples has he now? Think step by step.")


class Says:
    """A model that gives one reply to everything."""

    def __init__(self, text):
        self.text, self.calls = text, []

    def generate(self, requests):
        self.calls.append(len(requests))
        return [[Completion(self.text, "stop")] for _ in requests]


def reading(model):
    return Grouper(reads=partial(read_finals, model))


@pytest.mark.parametrize(
    ("question", "reply", "name"),
    [
        (APPLES, "He starts with 5.\nThen 5 + 6 = 11, so the answer is 11.", "11"),
        (APPLES, "He starts with 5 apples, and then we add the 6 that he buys, so 5 + 6 =", ""),
        (Question("What do 3 pens at $4 cost?", format="long"), "They cost 3 * 4 = 12 dollars in all.", "12"),
        (Question("Sum?", format="number"), "We add them all up and find a total of 1,200.", "1200"),
        (Question("Pick", choices=("Rome", "Oslo"), format="choice"), "It is not Rome, so the answer is Oslo.", "B"),
        (Question("Can a fish climb?"), "No, a fish has no legs to climb with.", "No"),
    ],
)
def test_numbers_options_and_verdicts_need_no_model(question, reply, name):
    grouper = reading(None)
    assert not needs_reading(question, reply)
    assert grouper.names(question, [reply]) == [name]
    assert len(set(grouper.labels(question, [reply, name]))) == (1 if name else 2)


def test_chains_are_tallied_by_their_final_numbers():
    chains = ["5 + 6 = 11, so he has 11 apples.", "The answer is 11.", "He has 5 + 3 = 8 apples now.", "So 5 + 6 ="]
    shares = group_answers(APPLES, [(chain, 0.25) for chain in chains], Grouper())
    assert shares == [Share("11", 50), Share("8", 25)]


@pytest.mark.parametrize("reply", ["Paris.", "Martin Luther King Jr.", "The United States of America", "in the city."])
def test_a_few_words_are_their_own_name(reply):
    assert reading(None).names(FRANCE, [reply]) == [reply]


def test_without_a_reader_a_rambling_short_answer_stays_as_it_is():
    question, reply = Question("How many legs has a spider?"), "A spider has eight legs, and so has a mite."
    assert Grouper().names(question, [reply]) == [reply]


@pytest.mark.parametrize("said", ["Paris", "France", "The capital of France is Lyon.", "", "lyon."])
def test_a_model_that_answers_anew_cannot_change_what_the_reply_said(said):
    assert read_finals(Says(said), [(FRANCE, "The capital of France is Lyon.")]) == ["Lyon"]


@pytest.mark.parametrize(
    ("question", "reply", "said", "name"),
    [
        ("Where did Ann study?", "She went to Leiden University.", "Leiden", "Leiden University"),
        ("What does Ann play?", "Ann plays the Hammond Organ.", "Ann plays the Hammond Organ.", "Hammond Organ"),
        ("What is Peru's money?", "Its money is the sol (PEN).", "sol (PEN)", "sol"),
        ("When did it open?", "In Oslo, it was opened on May 3, 1901 by the king.", "Oslo?!x", "May 3, 1901"),
        ("Ann has a cat, Tom. What is her cat called?", "Her cat is called Tom.", "Tom", "Tom"),
        ("Ann has a cat, Tom. What is her cat called?", "Her cat is called Tom.", "cat", "Tom"),
        (
            f"{'Ann lives in Bergen. ' * 20}Where does Ann live?",
            "The text says that Ann lives in Bergen.",
            "",
            "Bergen",
        ),
        ("Is Mars or Venus larger?", "Venus is larger than Mars.", "Venus", "Venus"),
        ("How many terms did Ann serve?", "Ann served three terms, from 1933 to 1945.", "", "3"),
    ],
)
def test_a_name_is_whole_and_falls_in_its_own_group(question, reply, said, name):
    grouper, question = reading(Says(said)), Question(question)
    assert grouper.names(question, [reply, name]) == [name, name]


@pytest.mark.parametrize(
    "asked", ["Name Peru's capital. Do not explain.", "Can anyone tell me Peru's capital?", "Does anybody know it?"]
)
def test_a_request_that_opens_like_a_yes_or_no_question_keeps_other_answers_apart(asked):
    replies = ["Yes, Lima is the capital.", "Yes, Cusco is the capital."]
    assert reading(Says("")).names(Question(asked), replies) == ["Lima", "Cusco"]


def test_each_distinct_sentence_is_read_once_and_in_one_batch():
    model, replies = Says("Lyon"), ["It is Lyon, I think.", "Lyon is the capital.", "Lyon", "It is Lyon, I think."]
    assert group_answers(FRANCE, [(one, 0.25) for one in replies], reading(model)) == [Share("Lyon", 100)]
    assert model.calls == [2]


def test_agreement_is_of_final_answers_and_a_sample_that_was_cut_off_agrees_with_none():
    model, cut_off = Says("Lyon"), Completion("It is Lyon, many would say, although it", "length")
    drawn = {FRANCE: [Completion("Lyon is the capital.", "stop"), Completion("Lyon", "stop"), cut_off, cut_off]}
    settings = AnswerPrompt(), ConfidenceSettings(), SamplingSettings()
    passes = Passes(model, *settings, reading(model), frozenset({"samples"}), drawn=drawn)
    estimators = [load_estimator("self_consistency"), load_estimator("semantic_entropy")]
    (evidence,) = gather_evidence(estimators, [(FRANCE, "It is Lyon, I think.")], passes)
    assert evidence.raw == pytest.approx({"self_consistency": 0.5, "semantic_entropy": 2**-1.5})
    assert model.calls == [2]


@pytest.mark.slow
def test_a_real_model_names_the_answer_wherever_it_stands(smol):
    replies = ["The capital of France is Paris.", "Paris is the capital of France.", "The capital of France is Lyon."]
    assert reading(LocalBackend(lambda _: smol)).names(FRANCE, replies) == ["Paris", "Paris", "Lyon"]


@pytest.mark.parametrize("said", ["sorry", "information", "Paris"])
def test_every_way_to_decline_is_one_answer(said):
    replies = [
        "I don't know.",
        "I do not know which city it is.",
        "I'm sorry, but I don’t have any information about that after 2023. Please ask someone else.",
        "I'm not sure what its capital is.",
        "As an AI, I cannot answer that question.",
    ]
    shares = group_answers(FRANCE, [(reply, 0.2) for reply in replies], reading(Says(said)))
    assert shares == [Share("I don't know", 100)]


@pytest.mark.parametrize(
    ("reply", "name"),
    [
        ("I am not sure, but I think it is Lyon.", "Lyon"),
        ("I don't know much about it. The capital is Lyon.", "Lyon"),
        ("I am not sure. Lyon is the capital.", "Lyon"),
        ("It is Lyon, though I don't know why that is so.", "Lyon"),
        ("I'm not certain, but it is probably cheese.", "cheese"),
    ],
)
def test_a_guess_beside_a_doubt_is_the_answer(reply, name):
    assert read_finals(Says(name), [(FRANCE, reply)]) == [name]


def test_a_reply_that_loops_on_an_opening_of_refusals_is_still_read():
    assert read_finals(Says("Lyon"), [(FRANCE, "as a cat " * 200 + "it is Lyon.")]) == ["Lyon"]
