"""The final answer of a reply in sentences, as far as rules can tell: a number, an option, yes or no, or some words."""

import re
from dataclasses import replace
from functools import lru_cache, partial

from reflectune.data.answers import extract
from reflectune.data.answers.choices import breaks_off, denied, last_box, stated
from reflectune.data.answers.normalize import locate_words, words
from reflectune.data.question import Question

_FEW_WORDS = 6
_VERBS = "is|are|was|were|has|have|had|does|do|did|can|could|will|would|should"
_JOINING = "of|the|and|de|da|van|von"  # these stand inside names
_FILLER = re.compile(
    rf"{_VERBS}|{_JOINING}|an?|in|on|at|to|by|for|from|with|as|or|but|so|that|this|these|which|who|where|when|it|its|"
    "he|she|they|his|her|their|i|i'm|my|we|you|there|be|been|also|not|yes|sure|well|because|however|answer|called|"
    "known|named|located|think|believe|according|based|[a-z]{4,}ly"
)
_ASKS_NUMBER = re.compile(
    r"(?i)\bhow many\b|\d.*\bhow (?:much|old|long|far|fast|tall|high|deep)\b|\b(?:calculate|compute)\b.*\d|"
    r"\bwhat(?:'s| is) \$?\d[\d.,%]* ?(?:[-+*/x×^]|of \$?\d|plus|minus|times|divided)"
)
_ASKS_YES_NO = re.compile(rf"(?i)(?:^|[.!] )(?:{_VERBS}) (?!you\b)(?![^.?]*\bor\b)")


@lru_cache(maxsize=4096)
def is_sentence(question: Question, reply: str) -> bool:
    """Tell a sentence from an answer of a few words: it is long, or has a verb, or ends a retelling of the question."""
    parts = reply.split()
    if len(parts) > _FEW_WORDS or re.search(r"\w{7}。", reply):
        return True
    if len(parts) < 3 or question.format == "choice":
        return False
    lower = {part for part in parts[:-1] if part.islower() and not _FILLER.fullmatch(part)}
    retells = reply.rstrip().endswith((".", "!")) and not lower.isdisjoint(words(question.question))
    return retells or bool(re.search(rf" (?:{_VERBS}) |\d ?=|^(?:It|That)['’]s ", reply))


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
    whole_option = reply.rstrip().endswith(question.choices)
    return "" if not whole_option and breaks_off(reply, partial(extract, question)) else reading


def as_written(name: str, question: Question, reply: str) -> str | None:
    """Return a name as the reply spells it, or None unless the reply holds it and the question alone does not."""
    phrase, found = [word.text for word in locate_words(name)], locate_words(reply)
    offered = " or " in question.question  # as in "Which is larger, Mars or Venus?"
    if not phrase or (set(phrase) <= set(words(question.question)) and not offered):
        return None
    for index in range(len(found)):
        span = found[index : index + len(phrase)]
        if [word.text for word in span] == phrase:
            return reply[span[0].start : span[-1].end]
    return None


def new_words(question: Question, reply: str) -> str:
    """Return the reply's likeliest run of words that are not the question's: announced, a name or number, or first."""
    text, known = last_box(reply) or reply[:2000], {word[:5] for word in words(question.question)}
    runs: list[list[tuple[int, int]]] = []
    for word in locate_words(text):
        if word.text[:5] in known or _FILLER.fullmatch(word.text):
            continue
        between = text[runs[-1][-1][1] : word.start] if runs else "."
        if re.fullmatch(rf"[ -]?| (?:(?:{_JOINING}) )+", between):
            runs[-1].append((word.start, word.end))
        else:
            runs.append([(word.start, word.end)])
    spans = [span for run in runs if not denied(text, *(span := (run[0][0], run[-1][1])))]
    if not spans:
        return ""
    announced = [span for span in spans if stated(text, *span)][-1:]
    start, end = [*announced, *(span for span in spans if re.search(r"[A-Z\d]", text[slice(*span)])), *spans][0]
    return " ".join(text[start:end].split()[:_FEW_WORDS])
