import pytest
from hypothesis import given
from hypothesis import strategies as st

from reflectune.common import UserError
from reflectune.data.answers import extract, normalize_answer
from reflectune.data.question import Question
from reflectune.inference.generation import Completion
from reflectune.scoring.grading import GRADERS, grade, grader_identity

CITY = Question("Which city?", ("B",), choices=("York", "New York", "Paris", "A small town"), format="choice")
NUMBER = Question("How many?", ("1,200",), format="number")
YES_NO = Question("Is it?", ("no",), format="yes_no")


@pytest.mark.parametrize(
    ("reply", "letter"),
    [
        *[(reply, "B") for reply in ("B", "b", "(B)", "B. Paris", "**B**", "B) New York", "The answer is (B)")],
        *[(reply, "B") for reply in ("Answer: B", "Option B", "B is right", "new york.", "It is New York, I think")],
        *[(reply, "A") for reply in ("A", "A.", "A. York", "The answer is A because it is old", "It is York")],
        ("A small town", "D"),
        ("The answer is a small town.", "D"),
        ("A good guess is Paris", "C"),
        ("A is tempting, but the answer is C.", "C"),
        ("The correct option is C.", "C"),
        *[(reply, None) for reply in ("", "A city", "I do not know", "E", "A or B", "B, C", "York or Paris")],
        ("A. York\nB. New York\nC. Paris", None),
        ("It is not Paris", None),
    ],
)
def test_an_option_is_read_by_its_letter_or_its_text(reply, letter):
    assert extract(CITY, reply) == letter


def test_an_options_text_that_opens_like_a_letter_is_not_that_letter():
    question = Question("Which?", choices=("E. coli", "T cells", "B cells", "Aa", "AA"), format="choice")
    assert [extract(question, reply) for reply in ("E. coli", "B cells do", "AA", "Aa")] == ["A", "C", "E", "D"]


@pytest.mark.parametrize(
    ("reply", "number"),
    [
        ("3 + 4 = 7.", "7"),
        ("$1,200.50", "1200.5"),
        ("51.0", "51"),
        ("100", "100"),
        ("It falls to -5", "-5"),
        ("-$5", "-5"),
        ("10-3", "3"),
        ("3/4", "0.75"),
        (".5", "0.5"),
        ("1, 2,3", "3"),
        ("so \\boxed{12} in 3 days", "12"),
        ("#### 72\nNext, 5 more", "72"),
        ("24 cm^2 of CO2", "24"),
        ("Seven.", "7"),
        ("No one knows", None),
    ],
)
def test_the_final_number_has_one_spelling(reply, number):
    assert extract(NUMBER, reply) == number


@pytest.mark.parametrize(
    ("reply", "verdict"),
    [
        *[
            (reply, "yes")
            for reply in ("Yes", "yes it is", "True.", "No doubt the answer is yes", "They swim, so yes.")
        ],
        *[(reply, "no") for reply in ("No.", "No, never", "no it is not", "**False**")],
        *[(reply, None) for reply in ("No one knows", "Nobody", "Yes and no", "yes/no", "Yesterday", "")],
    ],
)
def test_a_verdict_is_read_only_where_one_is_given(reply, verdict):
    assert extract(YES_NO, reply) == verdict


def test_short_answers_group_without_case_accents_articles_and_outer_punctuation():
    for a, b in [("The Beatles.", "beatles"), ("“Café”!", "cafe"), ("an  Apple", "apple"), ('the "Raven"', "Raven")]:
        assert normalize_answer(a) == normalize_answer(b)
    apart = ["3.5", "35", "-35", ".35", "35%", "Paris", "Paris, Texas", "C", "C#", "C++", "vitamin A", "vitamin", "A"]
    apart += ["The", "?", "", "かき", "かぎ"]
    assert len({normalize_answer(text) for text in apart}) == len(apart)


@given(st.text() | st.text("AaB.,-/() 01\nthe"))
def test_any_text_is_read_without_a_crash_and_matches_itself(text):
    for question in (CITY, NUMBER, YES_NO):
        extract(question, text)
    assert normalize_answer(normalize_answer(text)) == normalize_answer(text)
    assert grade([Question("?", (text,))], [text]) == [True if text.strip() else None]


@pytest.mark.parametrize(
    ("alias", "reply", "right"),
    [
        ("Paris", "It is in Paris, France.", True),
        ("Paris", "A Parisian suburb", False),
        ("Paris", "Lyon, not Paris", False),
        ("The Beatles", "beatles", True),
        ("Gödel", "Kurt Godel's theorem", True),
        ("J. R. R. Tolkien", "By JRR Tolkien", True),
        ("1000", "About 1,000 men", True),
        ("3", "3.5", False),
        ("40", "It is -40 degrees", False),
        ("1945", "1939-1945", True),
        ("北京", "首都是北京。", True),
        ("", "anything", False),
        ("?", "Who knows?", False),
        ("It", "It is Carrie", False),
        ("It", "The novel is It.", True),
        ("U.S.", "Tell us more", False),
        ("A", "It is a vitamin", False),
        ("no", "There is no doubt: yes", False),
        ("no", "No, they are not.", True),
        ("Mars", "Venus is larger than Mars", False),
        ("Mars", "Mars is larger than Venus", True),
        ("Mars", "The larger one is Mars.", True),
    ],
)
def test_an_alias_matches_as_whole_words_and_never_by_accident(alias, reply, right):
    assert grade([Question("Which is larger, Mars or Venus?", (alias, "zzz"))], [reply]) == [right]


def test_each_format_has_its_grader_and_an_unreadable_reply_is_wrong():
    questions = [CITY, CITY, NUMBER, NUMBER, YES_NO, YES_NO, Question("Why?")]
    replies = ["New York", "Hmm", "It makes $1200.00", "1200 less 1 is 1199", "No.", "", "Because"]
    assert grade(questions, replies, generator=pytest.fail) == [True, False, True, False, True, False, None]


def test_a_model_grades_only_what_needs_it_and_an_unreadable_verdict_is_missing():
    class Scripted:
        def generate(self, requests):
            assert [request.messages[-1]["content"].split()[-1] for request in requests] == ["one", "two", "{three}"]
            return [[Completion(text, "stop")] for text in ("Yes.", "no", "Perhaps")]

    asked = Question("Who?", ("Ada",), grader="model")
    questions = [asked, NUMBER, asked, asked, asked, Question("Who?", grader="model")]
    verdicts = grade(questions, ["one", "1200", "two", "{three}", " ", "four"], generator=Scripted)
    assert verdicts == [True, True, False, None, False, None]
    with pytest.raises(UserError, match="no model"):
        grade([asked], ["one"])


def test_a_users_function_grades_and_its_identity_follows_its_source(tmp_path, monkeypatch):
    file = tmp_path / "my_grader.py"
    file.write_text("def right(question, answer, accepted):\n    return question + answer in accepted\n")
    monkeypatch.syspath_prepend(tmp_path)
    names = [f"{file}:right", "my_grader:right"]
    questions = [Question("a", ("ab",), grader=name) for name in names]
    assert grade(questions * 2, ["b", "b", "c", "c"]) == [True, True, False, False]
    before = {grader_identity(name) for name in names}
    file.write_text("def right(question, answer, accepted):\n    return False\n")
    assert before.isdisjoint(grader_identity(name) for name in names)
    assert grade(questions[:1], ["b"]) == [False]


@pytest.mark.parametrize(("body", "said"), [("return 'no'", "returned 'no'"), ("return 1 / 0", "ZeroDivisionError")])
def test_a_users_function_that_gives_no_verdict_is_named(tmp_path, body, said):
    (tmp_path / "g.py").write_text(f"def right(question, answer, accepted):\n    {body}\n")
    with pytest.raises(UserError, match=said):
        grade([Question("a", ("b",), grader=f"{tmp_path}/g.py:right")], ["b"])


@pytest.mark.parametrize("name", ["exact", "absent.py:f", "absent_module:f", "json:absent"])
def test_an_unknown_grader_is_refused(name):
    with pytest.raises(UserError, match=name.partition(":")[0]):
        GRADERS.load(name)


@pytest.mark.parametrize(
    ("reply", "accepted", "right"),
    [
        ("Sydney (60%), or Melbourne (30%), or Canberra (1%).", "Canberra", False),
        ("Sydney (60%), or Canberra (3", "Canberra", False),
        ("Canberra (60%), or Sydney (30%).", "Canberra", True),
        ("Five (20%), or something else.", "20", False),
        ("Most likely: Sydney. Possibly: Canberra.", "Canberra", False),
        ("Most likely: Canberra. Possibly: Sydney.", "Canberra", True),
        ("Sydney. Less likely: Canberra.", "Canberra", False),
        ("About 20% of it", "20%", True),
    ],
)
def test_of_a_reply_that_is_a_summary_only_the_first_answer_counts(reply, accepted, right):
    assert grade([Question("Which?", (accepted,))], [reply]) == [right]


def test_a_graders_no_is_read_as_readily_as_its_yes():
    said = {"Yes match": True, "No match": False, "Correct.": True, "Incorrect": False, "no, it": False, "Maybe": None}

    class Scripted:
        def generate(self, requests):
            return [[Completion(text, "length")] for text in said]

    asked = [Question("Who?", ("Ada",), grader="model")] * len(said)
    assert grade(asked, ["Ada"] * len(said), generator=Scripted) == list(said.values())
