"""The requests. Small models keep a format only after example turns and a pre-filled start of the reply."""

from collections.abc import Sequence
from dataclasses import dataclass

from reflectune.data.questions.question import Question
from reflectune.explanations.results import Step
from reflectune.inference.generation import Message, Request, chat_messages
from reflectune.settings.explain import ExplainSettings

WORDS_START, CHAIN_START = "Words:", "Step 1:"
_FORMS = {"number": "a number", "yes_no": "yes or no", "choice": "the option's letter"}
_NEXT_TURN = ("\nQuestion:",)
_Seeds = Sequence[int | None]


@dataclass(frozen=True)
class _Example:
    question: Question
    words: tuple[str, ...]
    steps: tuple[tuple[str, int], ...]  # each with a percentage
    answer: str
    percent: int


# One set for every format, so that all prompts of a batch share it. Neither verdict nor any percentage is favoured,
# and the words are never in the question's own order, so that copying the examples' habits earns little.
_EXAMPLES = (
    _Example(
        Question("Could a goldfish live for a week in a desert dune?", format="yes_no"),
        ("desert", "goldfish", "live"),
        (("A goldfish needs water to breathe.", 100), ("A desert dune has no water.", 85)),
        "no",
        95,
    ),
    _Example(
        Question(
            "A baker fills 4 trays with 6 rolls each. She sells 9 rolls before noon. How many rolls remain?",
            format="number",
        ),
        ("remain", "trays", "sells"),
        (("The baker has 4 * 6 = 24 rolls.", 95), ("After the sale, 24 - 9 = 15 rolls remain.", 80)),
        "15",
        80,
    ),
    _Example(
        Question("In which city does the tower named after Gustave Eiffel stand?"),
        ("Eiffel", "tower", "city"),
        (("The tower named after him is the Eiffel Tower.", 90), ("The Eiffel Tower stands in Paris.", 100)),
        "Paris",
        90,
    ),
    _Example(
        Question("Was the violin already played when Mozart was born?", format="yes_no"),
        ("Mozart", "born", "violin"),
        (("The violin dates from the 1500s.", 60), ("Mozart was born later, in 1756.", 90)),
        "yes",
        60,
    ),
    _Example(
        Question(
            "Omar saves $5 a week for 8 weeks. His aunt adds $20. He spends half of it all on a kite. "
            "What does the kite cost?",
            format="number",
        ),
        ("half", "saves", "adds"),
        (("Omar saves 5 * 8 = 40 dollars.", 90), ("With the gift he has 40 + 20 = 60 dollars.", 75),
         ("The kite costs 60 / 2 = 30 dollars.", 70)),
        "30",
        70,
    ),
)  # fmt: skip
_WORDS_SYSTEM = (
    "List the {k} words of the question that matter most for your answer, the most important first. "
    "Then give your answer, and your confidence in the words and the answer."
)
_CHAIN_SYSTEM = (
    "Reason in a few short numbered steps, one on each line, and end each step with how sure you are of it. "
    "Then give your answer."
)
_PARAPHRASE_SYSTEM = "Reword the question. Keep its meaning and every name and number. Do not answer it."
_PARAPHRASE_EXAMPLES = (
    (
        "Could a goldfish live for a week in a desert dune?",
        "Would a goldfish be able to survive a week in a desert dune?",
    ),
    (
        "A baker fills 4 trays with 6 rolls each. She sells 9 rolls before noon. How many rolls remain?",
        "A baker puts 6 rolls on each of 4 trays. Before noon, she sells 9 rolls. How many rolls are left?",
    ),
    (
        "Was the violin already played when Mozart was born?",
        "When Mozart was born, did people already play the violin?",
    ),
    (
        "Omar saves $5 a week for 8 weeks. His aunt adds $20. How much money does he have?",
        "For 8 weeks, Omar puts aside $5 each week. Then his aunt gives him $20. What amount of money has he got?",
    ),
)
_SYNONYM_SYSTEM = "Give one other word that means nearly the same."
_SYNONYM_EXAMPLES = (
    ("remain", "stay"),
    ("city", "town"),
    ("bought", "purchased"),
    ("rolls", "buns"),
    ("quick", "fast"),
    ("violin", "fiddle"),
)


def words_request(question: Question, settings: ExplainSettings, seeds: _Seeds = (None,)) -> Request:
    """Ask for the important words, an answer and one confidence."""
    replies = [
        f"{WORDS_START} {', '.join(example.words)}\nAnswer: {example.answer}\nConfidence: {example.percent}%"
        for example in _EXAMPLES
    ]
    messages = _chat(_WORDS_SYSTEM.format(k=settings.top_k), replies, question)
    return Request(messages, tuple(seeds), settings.words_tokens, WORDS_START, _NEXT_TURN)


def chain_request(question: Question, settings: ExplainSettings, seeds: _Seeds = (None,)) -> Request:
    """Ask for numbered steps, each with a confidence, and an answer."""
    return Request(_chain_chat(question), tuple(seeds), settings.chain_tokens, CHAIN_START, _NEXT_TURN)


def early_request(question: Question, steps: Sequence[Step], settings: ExplainSettings) -> Request:
    """Ask for the answer straight after these steps."""
    return Request(_chain_chat(question), (None,), settings.answer_tokens, _up_to_answer(steps), ("\n",))


def direct_messages(question: Question) -> list[Message]:
    """Ask for the answer alone: a list of words before it would bring the erased ones back."""
    return _chat("Give the answer alone.", [example.answer for example in _EXAMPLES], question)


def paraphrase_request(question: Question, seeds: _Seeds) -> Request:
    """Ask for the question in other words. Its passages and choices stay as they are."""
    examples = [(f"Original: {text}", f"Reworded: {other}") for text, other in _PARAPHRASE_EXAMPLES]
    messages = chat_messages(_PARAPHRASE_SYSTEM, examples, f"Original: {question.question}")
    limit = 24 + len(question.question.encode()) // 2  # about twice the tokens of English text
    return Request(messages, tuple(seeds), limit, "Reworded:", () if "\n" in question.question else ("\n",))


def synonym_request(word: str) -> Request:
    """Ask for a near-synonym."""
    examples = [(f"Word: {given}", f"Synonym: {other}") for given, other in _SYNONYM_EXAMPLES]
    return Request(chat_messages(_SYNONYM_SYSTEM, examples, f"Word: {word}"), (None,), 8, "Synonym:", ("\n", ","))


def _chain_chat(question: Question) -> list[Message]:
    replies = [
        f"{_up_to_answer([Step(text=text, confidence=percent / 100) for text, percent in one.steps])} {one.answer}"
        for one in _EXAMPLES
    ]
    return _chat(_CHAIN_SYSTEM, replies, question)


def _up_to_answer(steps: Sequence[Step]) -> str:
    lines = [
        f"Step {number}: {step.text}" + ("" if step.confidence is None else f" ({100 * step.confidence:g}% sure)")
        for number, step in enumerate(steps, 1)
    ]
    return "\n".join([*lines, "Answer:"])


def _chat(system: str, replies: Sequence[str], question: Question) -> list[Message]:
    examples = [(_turn(example.question), reply) for example, reply in zip(_EXAMPLES, replies, strict=True)]
    return chat_messages(system, examples, _turn(question))


def _turn(question: Question) -> str:
    passages = f"{question.context}\n\n" if question.context else ""
    form = f"\nThe answer is {_FORMS[question.format]}." if question.format in _FORMS else ""
    return f"{passages}Question: {question.text}{form}"
