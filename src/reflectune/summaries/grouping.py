"""Read each reply for its final answer, decide which answers are the same, and add up their weights.

A rule reads a number, an option, or yes or no. For any other sentence the model is asked, and a guess stands in.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import lru_cache, partial

from reflectune.common import digest
from reflectune.data.answers import extract, normal_form, read_yes_no
from reflectune.data.answers.choices import breaks_off, denied, last_box, stated
from reflectune.data.answers.normalize import locate_words, words
from reflectune.data.answers.numbers import values_of
from reflectune.data.question import Question
from reflectune.inference.generation import Completion, Generator, Request, chat_messages
from reflectune.summaries.shares import Share, name_of

Entails = Callable[[list[tuple[str, str]]], list[float]]
Reads = Callable[[list[tuple[Question, str]]], list[str]]  # from each question and whole reply to a short name
Weighted = Sequence[tuple[str, float]]

_FEW_WORDS = 6
_LONGEST_QUESTION = 300  # characters; a longer one is taken to hold a passage
_VERBS = "is|are|was|were|has|have|had|does|do|did|can|could|will|would|should"
_JOINING = "of|the|de|da|van|von"  # these stand inside names
_FILLER = re.compile(
    rf"{_VERBS}|{_JOINING}|and|an?|in|on|at|to|by|for|from|with|as|or|but|so|that|this|these|which|who|where|when|it|its|"
    "he|she|they|his|her|their|i|i'm|my|we|you|there|be|been|also|not|yes|sure|well|because|however|answer|called|"
    "known|named|located|think|believe|according|based|during|after|before|while|although|though|than|both|some|many|"
    "most|such|including|various|variety|part|type|(?:actual|current|general|main|most|primari|probab|typical|usual)ly"
)
_CAPITAL = (
    rf"(?!(?i:{_FILLER.pattern})\b(?!\.))(?:(?:[A-Z]|St|Mr|Dr|Mt)\.|[A-ZÀ-Þ]\w*(?:[-'’]\w+)*|\d+(?:[.,:]\d+)*\w*)"
)
_NAME = re.compile(rf"\b{_CAPITAL}(?:(?: (?:(?:{_JOINING}) )*|(?<=\.)){_CAPITAL}|(?<=\d), \d{{4}}\b)*")
_CLOSES = re.compile(r"[^\w\s]|$| (?:that|which|who|because|as)\b")
_ASKS_NUMBER = re.compile(
    r"(?i)\bhow many\b|\d.*\bhow (?:much|old|long|far|fast|tall|high|deep)\b|\b(?:calculate|compute)\b.*\d|"
    r"\bwhat(?:'s| is) \$?\d[\d.,%]* ?(?:[-+*/x×^]|of \$?\d|plus|minus|times|divided)"
)
_REQUEST = r"do not|\w+ you|\w+ (?:any|some)(?:one|body) (?:tell|know)"  # these open alike, and want no yes or no
_ASKS_YES_NO = re.compile(rf"(?i)(?:^|[.!] )(?!(?:{_REQUEST})\b)(?:{_VERBS}) (?![^.?]*\bor\b)")
_DECLINES = re.compile(
    r"(?i)\W*(?:(?:i'm sorry|i am sorry|sorry|i apologi[sz]e|unfortunately|i'm afraid|as an? [^,.]{1,60})"
    r"[,.]? (?:but )?){0,3}"  # bounded, or a reply that loops on "as a" would take exponential time
    r"i(?:(?: do not| don't) (?:know|have)|(?:'m| am) (?:not (?:sure|certain|aware|able)|unable|unsure)|"
    r" (?:cannot|can't) (?:answer|say|tell|provide|help)| have no (?:idea|information))\b[^,.;]*"
)
_GUESSES = re.compile(r"(?i)\b(?:but|however|think|believe|guess|probably|perhaps|maybe|likely|it is|it was|it's)\b")

_SYSTEM = "When asked for your answer alone, copy it from your last reply, in a few words."
_ASK = "In a few words: {}"  # without the question again, small models copy the reply's subject
# Model-written: question, reply, final answer.
_EXAMPLES = (
    ("What is the largest city of Scotland?", "The largest city of Scotland is Glasgow, on the Clyde.", "Glasgow"),
    ("who painted the mona lisa", "Leonardo da Vinci painted the Mona Lisa. He began it in 1503.", "Leonardo da Vinci"),
    ("When did the Eiffel Tower open?", "The Eiffel Tower, in Paris, was opened in 1889 for a fair.", "1889"),
    ("what is paper made from", "Paper is mostly made from wood pulp, which is pressed and dried.", "wood pulp"),
)
READING_WORDING = digest(_SYSTEM, _ASK, _EXAMPLES)
_MOST_KEPT = 100_000  # readings in a grouper's memory; a server's grouper lives long


@lru_cache(maxsize=4096)
def is_sentence(question: Question, reply: str) -> bool:
    """Tell a sentence from an answer of a few words: it is long, or has a verb, or a full stop after prose."""
    parts = reply.split()
    if len(parts) > _FEW_WORDS or re.search(r"\w{7}。", reply):
        return True
    if len(parts) < 3 or question.format == "choice":
        return False
    lower = {part for part in parts[:-1] if part.islower() and not _FILLER.fullmatch(part)}
    prose = lower and (len(parts) > 4 or not lower.isdisjoint(words(question.question)))
    return bool(prose and reply.rstrip().endswith((".", "!"))) or bool(
        re.search(rf" (?:{_VERBS}) |\d ?=|^(?:It|That)['’]s ", reply)
    )


@lru_cache(maxsize=4096)
def final_by_rule(question: Question, reply: str) -> str | None:
    """Return a reply's number, option, or yes or no; "" where it breaks off first; None where no rule reads it."""
    if question.format in ("short", "long"):
        asked = question.question[-1000:].replace("\n", " ")
        works_out = re.search(r"\d", asked) and re.search(r"\d ?= ?\$?-?\d", reply)
        if works_out or _ASKS_NUMBER.search(asked):
            question = replace(question, format="number")
        elif _ASKS_YES_NO.search(asked):
            question = replace(question, format="yes_no")
    if (reading := extract(question, reply)) is None:
        return None
    if question.format == "yes_no":
        return reading.capitalize()
    return "" if breaks_off(reply, partial(extract, question), question.choices) else reading


def asks_steps(question: Question) -> bool:
    """Tell whether a question, or its system prompt, asks for a chain of reasoning."""
    return bool(re.search(r"(?i)step.by.step", f"{question.system} {question.question}"))


def _declines(question: Question, reply: str) -> bool:
    """Tell whether a reply opens by saying that it has no answer, and offers none after that clause."""
    if not (opening := _DECLINES.match(reply.replace("’", "'"))):
        return False
    rest = reply[opening.end() :]
    names = (name[0] for name in _NAME.finditer(rest) if name[0] not in ("Please", "If", "Let", "Try"))
    return not (_GUESSES.search(rest) or any(_is_new(question, name) for name in names))


def as_written(said: str, question: Question, reply: str) -> str | None:
    """Return a few words as the reply spells them, with the rest of any proper name that they are a part of.

    None unless the reply holds them, and they are more than words of the question.
    """
    if _declines(question, reply):
        return None
    question = _asking(question)
    phrase, found = [word.text for word in locate_words(said)], locate_words(reply)
    retells = len(phrase) > 3 and not _is_new(question, " ".join(phrase[:2]))
    for index in range(len(found)) if _is_new(question, said) and not retells else ():
        if [word.text for word in found[index : index + len(phrase)]] == phrase:
            start, end = found[index].start, found[index + len(phrase) - 1].end
            around = (name for name in _NAME.finditer(reply) if name.start() <= start and end <= name.end())
            names = (*(name[0] for name in around), re.sub(r" \([^)]*$", "", reply[start:end]))
            return next((name for name in names if not is_sentence(question, name)), None)
    return None


def new_words(question: Question, reply: str) -> str:
    """Guess a reply's answer among its words that are not the question's, or return "".

    What it announces comes first. Then the first sentence that says anything new gives a proper name or a date,
    whichever is asked for, or else the first new words that close a clause.
    """
    if _declines(question, reply):
        return "I don't know"
    text = last_box(reply) or reply[:1000] + reply[1000:][-1000:]
    if len(question.question) > _LONGEST_QUESTION or not _is_new(question, text):
        question = _asking(question)
    runs: list[tuple[int, int]] = []
    for word in (word for word in locate_words(text) if _is_new(question, text[word.start : word.end])):
        goes_on = runs and re.fullmatch(r"[ -]?| (?:of|and) ", text[runs[-1][1] : word.start])
        runs.append((runs.pop()[0] if goes_on else word.start, word.end))
    names = [name.span() for name in _NAME.finditer(text) if _is_new(question, name[0])]
    dated = bool(re.search(r"(?i)^\W*when\b|\b(?:what|which) (?:year|date)", question.question))

    def rank(span: tuple[int, int]) -> tuple[int, ...]:
        sentence = len(re.findall(r"\w{3}[.!?]\s", text[: span[0]]))
        fits = bool(re.search(r"\d", text[slice(*span)])) == dated
        kind = 0 if span in names else 1 if _CLOSES.match(text, span[1]) else 2
        return -span[0] if stated(text, *span) else 1, sentence, not fits, kind, span[0]

    spans = [span for span in (*names, *runs) if not denied(text, *span)]
    return " ".join(text[slice(*min(spans, key=rank))].split()[:_FEW_WORDS]) if spans else ""


def _asking(question: Question) -> Question:
    """Return the sentence that asks, without those before it, which may hold the answer."""
    sentences = re.split(r"(?<=\w{3}[.!?])\s+|\n+", question.question.strip())
    return Question(next((one for one in reversed(sentences) if "?" in one), sentences[-1])[-_LONGEST_QUESTION:])


def _is_new(question: Question, text: str) -> bool:
    """Tell whether a text has a word that the question lacks, or offers as in "Mars or Venus?"."""
    asked = re.sub(r"\w+ or (?:the |an? )?\w+", "", question.question)
    stems = {word.rstrip("s")[:6] for word in words(asked)}
    return any(word.rstrip("s")[:6] not in stems and not _FILLER.fullmatch(word) for word in words(text))


def needs_reading(question: Question, reply: str) -> bool:
    """Tell whether only a model can find a reply's final answer: it is a sentence that no rule can read."""
    open_ended = question.format not in ("number", "choice")  # there a model would make up what the reply lacks
    return open_ended and is_sentence(question, reply) and final_by_rule(question, reply) is None


def read_finals(backend: Generator, pairs: Sequence[tuple[Question, str]]) -> list[str]:
    """Ask the model for each reply's final answer. Small ones answer anew, so the reply must hold what they say."""
    examples = [turn for text, reply, final in _EXAMPLES for turn in ((text, reply), (_ASK.format(text), final))]
    chats = [chat_messages(_SYSTEM, [*examples, (one.text, reply)], _ASK.format(one.text)) for one, reply in pairs]
    replies = backend.generate([Request(chat, max_new_tokens=12) for chat in chats]) if chats else []
    names = []
    for (question, reply), (said,) in zip(pairs, replies, strict=True):
        if question.format == "yes_no":
            names.append((read_yes_no(said.text) or "").capitalize())
            continue
        few = said.text.partition("\n")[0]
        whole = said.finish == "stop" or few != said.text
        names.append((as_written(few, question, reply) if whole else None) or new_words(question, reply))
    return names


class Grouper:
    """Groups replies by their final answers: the option, number, verdict or normalized name, or by entailment.

    Without `reads`, the replies are taken to be short answers, and one that no rule reads is its own name.
    """

    def __init__(self, mode: str = "rule", entails: Entails | None = None, reads: Reads | None = None) -> None:
        self._mode, self._entails, self._reads = mode, entails, reads
        self._read: dict[tuple[Question, str], str] = {}

    def read(self, pairs: Iterable[tuple[Question, str]]) -> dict[tuple[Question, str], str]:
        """Return the model's reading of the replies that need one. Call it ahead to read many questions' at once."""
        if self._reads is None:
            return {}
        if len(self._read) > _MOST_KEPT:
            self._read = {}
        kept, wanted = self._read, {pair: (pair[0], name_of(pair[1])) for pair in pairs if needs_reading(*pair)}
        if missing := [pair for pair in dict.fromkeys(wanted.values()) if pair not in kept]:
            kept.update(zip(missing, self._reads(missing), strict=True))
        return {pair: kept[plain] for pair, plain in wanted.items()}

    def shortens(self, question: Question, reply: str) -> bool:
        """Tell whether a reply is read for its final answer, and is not taken whole."""
        reading = self._reads is not None or question.format not in ("short", "long") or asks_steps(question)
        return reading and is_sentence(question, reply)

    def names(self, question: Question, replies: Sequence[str]) -> list[str]:
        """Return each reply's final answer as a short name, or "" where it has none."""
        read = self.read((question, reply) for reply in replies)

        def name(reply: str) -> str:
            if not self.shortens(question, reply):
                return reply
            if (final := final_by_rule(question, reply)) is not None:
                return final
            return read.get((question, reply), "") if self._reads else reply

        return [name_of(name(reply)) for reply in replies]

    def labels(self, question: Question, answers: Sequence[str]) -> list[str]:
        """Return a label for each answer; equal labels are one group. Replies with no final answer do not agree."""
        names = self.names(question, answers)
        labels = _rule_labels(question, names)
        by_meaning = {"auto": ("long",), "entailment": ("short", "long")}.get(self._mode, ())
        if self._entails is not None and question.format in by_meaning:
            wordings = {label: name_of(answers[labels.index(label)]) for label in labels if label}
            joined = _join_by_entailment(question.question, wordings, self._entails)
            labels = [joined.get(label, label) for label in labels]
        return [label if name else normal_form(one) for label, name, one in zip(labels, names, answers, strict=True)]


def _rule_labels(question: Question, answers: Sequence[str]) -> list[str]:
    """Read each distinct answer once. "20%" joins whichever of 0.2 and 20 is among the answers."""
    readings = {answer: extract(question, answer) for answer in dict.fromkeys(answers)}
    present = set(readings.values())
    labels = {}
    for answer, reading in readings.items():
        if reading is None:
            labels[answer] = normal_form(answer)
        else:
            labels[answer] = "=" + next((value for value in values_of(reading) if value in present), reading)
    return [labels[answer] for answer in answers]


def _join_by_entailment(question: str, wordings: dict[str, str], entails: Entails) -> dict[str, str]:
    """Let the first ungrouped answer take all that are equivalent to it, until none is left."""
    texts = {label: f"{question} {wording}" for label, wording in wordings.items()}
    joined: dict[str, str] = {}
    while left := [label for label in texts if label not in joined]:
        head, *others = left
        if others:
            forward = entails([(texts[head], texts[other]) for other in others])
            others = [other for other, probability in zip(others, forward, strict=True) if probability >= 0.5]
        if others:
            back = entails([(texts[other], texts[head]) for other in others])
            others = [other for other, probability in zip(others, back, strict=True) if probability >= 0.5]
        joined |= dict.fromkeys([head, *others], head)
    return joined


def weigh_samples(samples: Sequence[Completion]) -> Weighted:
    """Give each finished sample an equal weight. Cut-off samples count, but are never named."""
    return [(sample.text, 1 / len(samples)) for sample in samples if sample.finish == "stop"]


def group_answers(question: Question, answers: Weighted, grouper: Grouper, first: str | None = None) -> list[Share]:
    """Return the groups, the largest first, each under its commonest name. A reply with no final answer is in none.

    With `first`, that answer leads and names its own group, even where its share is 0.
    """
    given = [(text, weight) for text, weight in [(first, 0.0), *answers] if text]
    texts = [text for text, _ in given]
    names, labels = grouper.names(question, texts), grouper.labels(question, texts)
    if first:
        names[0] = names[0] or name_of(first)
    groups: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for label, name, (_, weight) in zip(labels, names, given, strict=True):
        if name or label in groups:
            groups[label][name] += weight
    shares = [Share(max(own, key=own.__getitem__), round(100 * sum(own.values()), 9)) for own in groups.values()]
    leading = [Share(names[0], shares.pop(0).percent)] if first else []
    return leading + sorted(shares, key=lambda share: -share.percent)


def not_among(question: Question, shares: Sequence[Share], answers: Sequence[str], grouper: Grouper) -> list[Share]:
    """Return the shares whose answer is in no group of `answers`."""
    labels = grouper.labels(question, [*map(name_of, answers), *(share.answer for share in shares)])
    held = set(labels[: len(answers)])
    return [share for share, label in zip(shares, labels[len(answers) :], strict=True) if label not in held]
