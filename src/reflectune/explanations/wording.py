"""The words of a question: finding, replacing and erasing them."""

import re
from collections.abc import Mapping
from dataclasses import replace

from reflectune.data.questions.question import Question

# "1,200.50" and "don't" are one word each; the "'s" of "Betty's" is none.
_WORD = re.compile(r"\d+(?:[.,]\d+)+|(?!(?<=\w['’])s\b)\w+(?:['’](?!s\b)\w+)*")
_FUNCTION_WORDS = (
    "a an and are as at be been but by can could did do does for from had has have he her him his how i if in into is "
    "it its many much my of on or she so than that the their them then there they this to was we were what when where "
    "which who why will with would you"
)
FUNCTION_WORDS = frozenset(_FUNCTION_WORDS.split())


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
