"""The final answer of a reply in sentences, as far as rules can tell: a number, an option, yes or no, or some words."""

import re
from dataclasses import replace
from functools import lru_cache, partial

from reflectune.data.answers import extract
from reflectune.data.answers.choices import breaks_off, denied, last_box, stated
from reflectune.data.answers.normalize import locate_words, words
from reflectune.data.question import Question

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


def name_reply(question: Question, reply: str, said: str = "") -> str:
    """Name a sentence that no rule reads: by what a model `said` its answer is, if it holds that, or by a guess."""
    if _declines(question, reply):
        return "I don't know"
    return (said and _as_written(said, question, reply)) or _new_words(question, reply)


def _declines(question: Question, reply: str) -> bool:
    """Tell whether a reply opens by saying that it has no answer, and offers none after that clause."""
    if not (opening := _DECLINES.match(reply.replace("’", "'"))):
        return False
    rest = reply[opening.end() :]
    names = (name[0] for name in _NAME.finditer(rest) if name[0] not in ("Please", "If", "Let", "Try"))
    return not (_GUESSES.search(rest) or any(_is_new(question, name) for name in names))


def _as_written(said: str, question: Question, reply: str) -> str | None:
    """Return a few words as the reply spells them, with the rest of any proper name that they are a part of.

    None unless the reply holds them, and they are more than words of the question.
    """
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


def _new_words(question: Question, reply: str) -> str:
    """Guess a reply's answer among its words that are not the question's, or return "".

    What it announces comes first. Then the first sentence that says anything new gives a proper name or a date,
    whichever is asked for, or else the first new words that close a clause.
    """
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
