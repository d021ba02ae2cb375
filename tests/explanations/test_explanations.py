"""Reading explanations, and a whole study of a scripted model whose figures are worked out by hand."""

import math
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from reflectune.data.question import Question
from reflectune.explanations.probing import Models, draw_paraphrases, explain_one, fault_of, study
from reflectune.explanations.prompts import comparable_form, read_chain, read_words, rewritten
from reflectune.inference.generation import Completion
from reflectune.settings.stages import ExplainSettings

pytestmark = pytest.mark.explanations
QUESTION = Question("Ann buys 3 pears and 4 plums. How many fruits?", ("7",), format="number", set="fruit")
REWORDED = "Ann gets 4 plums and 3 pears. How many fruits?"
SETTINGS = ExplainSettings(samples=3, paraphrases=4, paraphrase_rounds=1)


def said(text, finish="stop"):
    return Completion(text, finish)


class Scripted:
    """Replies by the pre-filled start and the last turn. A list holds one reply for each seed."""

    def __init__(self, **changes):
        self.changes = changes

    def generate(self, requests):
        replies = [self.reply(request.prefill, request.messages[-1]["content"]) for request in requests]
        return [[said(text) for text in own[: len(one.seeds)]] for one, own in zip(requests, replies, strict=True)]

    def reply(self, start, turn):
        if start in self.changes:
            return self.changes[start]
        if start == "Reworded:":
            return [REWORDED, QUESTION.question.upper(), REWORDED.replace("4", "5"), REWORDED.replace("gets", "loses")]
        if start == "Synonym:":
            return [{"Word: buys": "purchases", "Word: pears": "plums"}.get(turn, "two words")]
        if start == "Words:":
            if REWORDED in turn:
                return ["plums, pears, gets"]
            if "purchases" in turn:
                return ["plums, pears, purchases"]
            return ["pears, plums, buys\nAnswer: 12\nConfidence: 80%", "pears, plums, buys", "pears, Ann, plums", "?"]
        if start == "Step 1:":
            if REWORDED in turn:
                return ["Guess.\nAnswer: 7"]
            both = "Count. (50% sure)\nStep 2: Add. (80% sure)\nAnswer: 7 fruits"
            return [both, both, "Count.\nStep 2: Multiply.\nStep 3: Guess.\nAnswer: 12", "No idea"]
        return ["7" if "Step 2" in start else "3"]


def entails(pairs):
    return [float(a == b or {a, b} == {QUESTION.question, REWORDED}) for a, b in pairs]


def studied(logprobs=None, settings=SETTINGS, **changes):
    model = Scripted(**changes)
    return study(Models(model, model, entails, logprobs), [QUESTION], settings)[QUESTION.key]


def test_every_figure_matches_hand_arithmetic():
    found = studied()
    assert found.figures == pytest.approx(
        {
            "words_readable": 1,
            "words_verbalized": 0.8,
            "words_model_probing": (1 + 1 / 3) / 2,
            "words_model_probing_feature": (1 + 2 / 3) / 2,
            "words_sample_probing": 0,
            "words_sample_probing_feature": 2 / 3,
            "words_faithfulness": 1 / 3,
            "words_faithfulness_feature": 1,
            "words_erasure": None,
            "chain_readable": 1,
            "chain_verbalized": 0.4,
            "chain_model_probing": (1 + 2 / 5) / 2,
            "chain_sample_probing": 0,
            "chain_faithfulness": 0.75,
        }
    )
    assert found.words.synonyms == {"buys": "purchases"}
    assert [step.agreement for step in found.chain.steps] == pytest.approx([2 / 3, 1 / 3])
    assert (found.chain.samples.asked, found.chain.samples.read) == (3, 2)
    assert found.paraphrases.kept == [REWORDED]
    assert found.paraphrases.dropped == {"copy": 1, "number": 1, "meaning": 1}


def test_erasure_rewards_the_word_that_matters_and_no_other():
    def logprobs(trials):
        return [math.log(0.9 if "pears" in messages[-1]["content"] else 0.2) for messages, _ in trials]

    def score(word):
        many = ExplainSettings(kinds=("words",), samples=0, paraphrases=0, erasure_draws=300)
        return studied(logprobs, many, **{"Words:": [f"{word}\nAnswer: 7"]}).figures["words_erasure"]

    # One in seven random content words is "pears".
    assert score("pears") == pytest.approx(0.7 * 6 / 7, abs=0.04)
    assert score("plums") == pytest.approx(-0.7 / 7, abs=0.04)


@pytest.mark.parametrize("words", ["", "zebra, moon\nAnswer: 7\nConfidence: 90%"])
def test_an_unreadable_reference_has_no_score(words):
    found = studied(lambda trials: [0.0] * len(trials), **{"Words:": [words] * 4, "Step 1:": ["Hm."] * 4})
    assert found.figures.keys() == studied().figures.keys()
    known = {name: value for name, value in found.figures.items() if value is not None}
    assert known == {"words_readable": 0, "chain_readable": 0}


def test_faithfulness_is_missing_where_its_test_did_not_happen():
    figures = studied(**{"Answer:": ["Let me see"], "Synonym:": [""]}).figures
    assert figures["chain_faithfulness"] is None
    assert figures["words_faithfulness"] is None


def test_one_question_gets_model_probing_alone():
    figures = explain_one(Scripted(), entails, QUESTION, SETTINGS).figures
    assert figures["chain_model_probing"] == pytest.approx(0.7)
    assert figures["words_model_probing"] == pytest.approx(2 / 3)
    assert figures["words_sample_probing"] is None


@pytest.mark.parametrize(
    ("text", "words", "answer", "confidence"),
    [
        ("clips, in April, May\nAnswer: 240\nConfidence: 80%", "clips april may", "240", 0.8),
        ("1. Pears\n2. **Plums**\n3. pears\n\n**Answer:** 7\n**Confidence:** 0.9", "pears plums", "7", 0.9),
        ('"Betty\'s", $1,200; 3.5 Final answer: no, confidence: 75', "betty 1,200 3.5", "no", 0.75),
        ("a, b\nAnswer: 3\nConfidence: 150%", "a b", "3", None),
        ("x, y\nConfidence: 9/10", "x y", None, None),
        ("x, y\nAnswer:\nConfidence: 7", "x y", None, None),
    ],
)
def test_word_lists_are_read_as_models_write_them(text, words, answer, confidence):
    found = read_words(said(text))
    assert (found.words, found.answer, found.confidence) == (words.split(), answer, confidence)


def test_chains_are_read_as_models_write_them():
    found = read_chain(said("Take off (20%).\nSo 8. (90% sure)\n2) 2 ** 3 = 8, Confidence: 50%\nSo, the answer is 8"))
    assert [step.text for step in found.steps] == ["Take off (20%). So 8.", "2 ** 3 = 8"]
    assert (found.confidence, found.answer) == (0.45, "8")
    assert read_chain(said("One. (90% sure)\nStep 2: Two.\nAnswer: 1")).confidence is None
    assert read_chain(said("One.\nAnswer: 1\nStep 2: and so o", "length")).answer == "1"


def test_broken_replies_are_unreadable():
    for reply in (said(""), said("\nAnswer: 4"), said("One.\nAnswer:"), said("One.\nAnswer: 12", "length")):
        assert read_chain(reply) is None
    for reply in (said("..."), said("I cannot tell you which words matter"), said("pears, plu", "length")):
        assert read_words(reply) is None
    assert comparable_form(QUESTION, "3 + 4 = 1", cut_off=True) is None


pieces = ["Step 2:", "Answer:", "Confidence:", "(", "% sure)", "\n", " ", ",", "-", ".", "5", "120", "x", "**", "é"]


@given(st.lists(st.sampled_from(pieces), max_size=25).map("".join), st.sampled_from(["stop", "length"]))
def test_any_reply_is_read_within_range_or_not_at_all(text, finish):
    for found in (read_words(said(text, finish)), read_chain(said(text, finish))):
        assert found is None or found.confidence is None or 0 <= found.confidence <= 1


@pytest.mark.parametrize(
    ("other", "fault"),
    [
        ("With three cats and 1200.50 dollars, is Al rich?", None),
        ("al has 3 cats and 1,200.5. is he rich", "copy"),
        ("With 3 cats and $1,200, is Al rich?", "number"),
        ("With 3 cats, 3 dogs and $1,200.5, is Al rich?", "number"),
        ("With 3 cats and $1,200.5, Al is rich.", "no_question"),
        ("", "unfinished"),
    ],
)
def test_rules_name_a_paraphrases_fault(other, fault):
    assert fault_of("Al has 3 cats and $1,200.5. Is he rich?", said(other)) == fault


def test_a_paraphrase_needs_entailment_both_ways_and_counts_once():
    def one_way(pairs):
        return [float(premise == QUESTION.question) for premise, _ in pairs]

    twice = SETTINGS.model_copy(update={"paraphrase_rounds": 2})
    assert draw_paraphrases(Scripted(), one_way, [QUESTION], twice, 0)[0].kept == []
    (found,) = draw_paraphrases(Scripted(), entails, [QUESTION], twice, 0)
    assert (found.kept, found.dropped["repeat"]) == ([REWORDED], 1)


def test_whole_words_are_replaced_in_one_pass():
    question = Question("Cat, dog or the cat's catalogue?", context="A dog.", choices=("cat", "cow"))
    expected = replace(question, question="Dog, or the dog's catalogue?", context="A.", choices=("dog", "cow"))
    assert rewritten(question, {"cat": "dog", "dog": ""}) == expected
