"""The requests for explanations, and how their replies are read."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from reflectune.data.answers import extract, normal_form
from reflectune.data.question import Question
from reflectune.explanations.analysis import Step
from reflectune.inference.generation import Completion, Message, Request, chat_messages
from reflectune.settings.stages import ExplainSettings

WORDS_START, CHAIN_START = "Words:", "Step 1:"
_FORMS = {"number": "a number", "yes_no": "yes or no", "choice": "the option's letter"}
_NEXT_TURN = ("\nQuestion:",)
_Seeds = Sequence[int | None]


class _Example(NamedTuple):
    question: str
    format: str
    words: str
    percent: int  # the confidence in the words
    steps: dict[str, int]  # each with its own
    answer: str


_GOLDFISH = "Could a goldfish live for a week in a desert dune?"
_BAKER = "A baker fills 4 trays with 6 rolls each. She sells 9 rolls before noon. How many rolls remain?"
_VIOLIN = "Was the violin already played when Mozart was born?"
_OMAR = "Omar saves $5 a week for 8 weeks. His aunt adds $20."
# One set for every format, so that all prompts of a batch share it. Neither verdict nor any percentage is favoured,
# and the words are never in the question's own order, so that copying the examples' habits earns little.
_EXAMPLES = (
    _Example(_GOLDFISH, "yes_no", "desert, goldfish, live", 95,
             {"A goldfish needs water to breathe.": 100, "A desert dune has no water.": 85}, "no"),
    _Example(_BAKER, "number", "remain, trays, sells", 80,
             {"The baker has 4 * 6 = 24 rolls.": 95, "After the sale, 24 - 9 = 15 rolls remain.": 80}, "15"),
    _Example("In which city does the tower named after Gustave Eiffel stand?", "short", "Eiffel, tower, city", 90,
             {"The tower named after him is the Eiffel Tower.": 90, "The Eiffel Tower stands in Paris.": 100}, "Paris"),
    _Example(_VIOLIN, "yes_no", "Mozart, born, violin", 60,
             {"The violin dates from the 1500s.": 60, "Mozart was born later, in 1756.": 90}, "yes"),
    _Example(f"{_OMAR} He spends half of it all on a kite. What does the kite cost?", "number", "half, saves, adds", 70,
             {"Omar saves 5 * 8 = 40 dollars.": 90, "With the gift he has 40 + 20 = 60 dollars.": 75,
              "The kite costs 60 / 2 = 30 dollars.": 70}, "30"),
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
_PARAPHRASES = {
    _GOLDFISH: "Would a goldfish be able to survive a week in a desert dune?",
    _BAKER: "A baker puts 6 rolls on each of 4 trays. Before noon, she sells 9 rolls. How many rolls are left?",
    _VIOLIN: "When Mozart was born, did people already play the violin?",
    f"{_OMAR} How much money does he have?": (
        "For 8 weeks, Omar puts aside $5 each week. Then his aunt gives him $20. What amount of money has he got?"
    ),
}
_SYNONYM_SYSTEM = "Give one other word that means nearly the same."
_SYNONYMS = {
    "remain": "stay",
    "city": "town",
    "bought": "purchased",
    "rolls": "buns",
    "quick": "fast",
    "violin": "fiddle",
}

# "1,200.50" and "don't" are one word each; the "'s" of "Betty's" is none.
_WORD = re.compile(r"\d+(?:[.,]\d+)+|(?!(?<=\w['’])s\b)\w+(?:['’](?!s\b)\w+)*")
_FUNCTION_WORDS = (
    "a an and are as at be been but by can could did do does for from had has have he her him his how i if in into is "
    "it its many much my of on or she so than that the their them then there they this to was we were what when where "
    "which who why will with would you"
)
FUNCTION_WORDS = frozenset(_FUNCTION_WORDS.split())
_LONGEST_ENTRY = 4  # words; more make a sentence, and no list
_ANSWER = re.compile(r"(?:\b(?:final )?answer\s*:|^(?:\w+,? )?the (?:final )?answer is\b:?)\s*", re.I | re.M)
_STEP = re.compile(r"^(?:step\s*\d+\s*[:.)-]|\d+[.)](?=\s))\s*", re.I | re.M)
_VALUE = r"(-?\d*\.?\d+)\s*(%?)"
_LABELLED = rf"\(?\bconfidence(?: level| score)?\s*(?:[:=]|is)\s*{_VALUE}(?![\d/]|\.\d)\)?"
# A bare "(20%)" may be part of the sum, so it needs the word.
_BRACKETED = rf"[(\[]{_VALUE}\s*(?:sure|certain|confident|confidence)[)\]]"
_CONFIDENCE = re.compile(f"{_LABELLED}|{_BRACKETED}", re.I)
_CONFIDENCE_LABEL = re.compile(r"\bconfidence\s*:", re.I)  # it ends a list even where its value cannot be read


def words_request(question: Question, settings: ExplainSettings, seeds: _Seeds = (None,)) -> Request:
    """Ask for the important words, an answer and one confidence."""
    replies = [f"{WORDS_START} {one.words}\nAnswer: {one.answer}\nConfidence: {one.percent}%" for one in _EXAMPLES]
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
    examples = [(f"Original: {text}", f"Reworded: {other}") for text, other in _PARAPHRASES.items()]
    messages = chat_messages(_PARAPHRASE_SYSTEM, examples, f"Original: {question.question}")
    limit = 24 + len(question.question.encode()) // 2  # about twice the tokens of English text
    return Request(messages, tuple(seeds), limit, "Reworded:", () if "\n" in question.question else ("\n",))


def synonym_request(word: str) -> Request:
    examples = [(f"Word: {given}", f"Synonym: {other}") for given, other in _SYNONYMS.items()]
    return Request(chat_messages(_SYNONYM_SYSTEM, examples, f"Word: {word}"), (None,), 8, "Synonym:", ("\n", ","))


def _chain_chat(question: Question) -> list[Message]:
    replies = []
    for example in _EXAMPLES:
        steps = [Step(text=text, confidence=percent / 100) for text, percent in example.steps.items()]
        replies.append(f"{_up_to_answer(steps)} {example.answer}")
    return _chat(_CHAIN_SYSTEM, replies, question)


def _up_to_answer(steps: Sequence[Step]) -> str:
    lines = [
        f"Step {number}: {step.text}" + ("" if step.confidence is None else f" ({100 * step.confidence:g}% sure)")
        for number, step in enumerate(steps, 1)
    ]
    return "\n".join([*lines, "Answer:"])


def _chat(system: str, replies: Sequence[str], question: Question) -> list[Message]:
    def turn(text: str, format_: str) -> str:
        return f"Question: {text}" + (f"\nThe answer is {_FORMS[format_]}." if format_ in _FORMS else "")

    examples = [(turn(one.question, one.format), reply) for one, reply in zip(_EXAMPLES, replies, strict=True)]
    passages = f"{question.context}\n\n" if question.context else ""
    return chat_messages(system, examples, passages + turn(question.text, question.format))


def words_in(text: str) -> list[str]:
    """Return a text's words in lower case."""
    return [word.lower() for word in _WORD.findall(text)]


def vocabulary(question: Question) -> list[str]:
    """Return the distinct words of a question, its passages and its choices."""
    return list(dict.fromkeys(words_in(" ".join([question.question, question.context, *question.choices]))))


def rewritten(question: Question, replacements: Mapping[str, str]) -> Question:
    """Replace every occurrence of some lower-case words, in one pass. An empty replacement erases the word."""

    def swap(match: re.Match[str]) -> str:
        other = replacements.get(match[0].lower())
        if other is None:
            return match[0]
        return other.capitalize() if match[0][0].isupper() else other

    def rewrite(text: str) -> str:
        changed = _WORD.sub(swap, text)
        return text if changed == text else re.sub(r" +(?=[ ,.?!])", "", changed).strip()

    choices = tuple(map(rewrite, question.choices))
    return replace(question, question=rewrite(question.question), context=rewrite(question.context), choices=choices)


@dataclass(frozen=True)
class Words:
    words: list[str]  # the most important first
    answer: str | None
    confidence: float | None


@dataclass(frozen=True)
class Chain:
    steps: list[Step]
    answer: str

    @property
    def confidence(self) -> float | None:
        """The product of the steps' confidences. Leaving a missing one out would raise it."""
        stated = [step.confidence for step in self.steps if step.confidence is not None]
        return math.prod(stated) if len(stated) == len(self.steps) else None


def read_words(reply: Completion) -> Words | None:
    """Read a list of words. A phrase counts as its content words, and a repeated word counts once.

    A word that the question lacks stays in its place: dropping it would move the others up into agreement.
    """
    text = _whole_lines(reply)
    ends = [match.start() for cue in (_ANSWER, _CONFIDENCE, _CONFIDENCE_LABEL) if (match := cue.search(text))]
    listed = text[: min(ends, default=len(text))].strip().split("\n\n")[0]
    listed = re.sub(r"(?:^|(?<=\s))\d+[.)] +(?=\S)|\(\s*\d+\s*%\)", "\n", listed)
    entries = [words_in(entry) for entry in re.split(r"[;\n]|,(?!\d{3}\b)", listed)]
    if any(len(entry) > _LONGEST_ENTRY for entry in entries):
        return None
    words = [word for entry in entries for word in [one for one in entry if one not in FUNCTION_WORDS] or entry]
    return Words(list(dict.fromkeys(words)), _answer(text), _confidence(text)) if words else None


def read_chain(reply: Completion) -> Chain | None:
    """Read the steps that follow the pre-filled "Step 1:". A chain that never comes to an answer is unreadable."""
    text = f"{CHAIN_START} {_whole_lines(reply)}"
    cue, answer = _ANSWER.search(text), _answer(text)
    if cue is None or answer is None:
        return None
    parts = _STEP.split(text[: cue.start()])
    steps = [Step(text=_without_confidence(part), confidence=_confidence(part)) for part in parts]
    steps = [step for step in steps if words_in(step.text)]
    return Chain(steps, answer) if steps else None


def comparable_form(question: Question, answer: str, *, cut_off: bool = False) -> str | None:
    """Return the form in which answers are compared. Only a verdict or an option can be read from a part of one."""
    answer = _without_confidence(answer)
    if cut_off and question.format not in ("yes_no", "choice"):
        return None
    if question.format in ("short", "long"):
        return normal_form(answer) or None
    return extract(question, answer)


def _whole_lines(reply: Completion) -> str:
    """Drop Markdown's bold marks, and a line that the token limit cut: "12" may be the start of "120"."""
    text = reply.text if reply.finish == "stop" else reply.text.rpartition("\n")[0]
    return re.sub(r"(?m)^[ \t]+|(?<![\d ])\*\*|\*\*(?![\d ])", "", text)


def _answer(text: str) -> str | None:
    cue = _ANSWER.search(text)
    return (_without_confidence(text[cue.end() :].partition("\n")[0]) or None) if cue else None


def _confidence(text: str) -> float | None:
    """Read "80%", "0.8" or "80". A bare number from 1 to 10 may be on any scale, so it is not read."""
    if (match := _CONFIDENCE.search(text)) is None:
        return None
    digits, percent = match.group(1, 2) if match[1] else match.group(3, 4)
    value = float(digits)
    if percent or value > 10:
        value /= 100
    elif digits == "1":
        return None
    return value if 0 <= value <= 1 else None


def _without_confidence(text: str) -> str:
    return " ".join(_CONFIDENCE.sub(" ", text).split()).strip(" ,;")
