"""A text's words, also in scripts that put no spaces between them, and where a phrase stands among them."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from reflectune.data.answers.spelling import respell

ARTICLES = ("a", "an", "the")
_HAN = "\u4e00-\u9fff"
_UNSPACED = f"\u0e00-\u0eff\u3040-\u30ff{_HAN}"
_LETTER = rf"(?:[^\W_{_UNSPACED}]|[\u0300-\u036f\u0900-\u0963\u0966-\u0dff])"  # \w lacks accents and Indic vowel signs
_WORD = re.compile(
    r"(?:(?<![A-Za-z\d-])-)?\d+(?:\.\d+)*(?:/\d+)?[A-Za-z]*"
    r"|(?<![A-Za-z'])(?:(?:[A-Za-z]\. ?){1,8}[A-Za-z]\.|(?:[A-Za-z]\.){1,8}[A-Za-z]\b)"  # initials
    r"|[\u30a1-\u30fa\u30fc]+"  # a run of katakana is one loanword
    r"|[เ-ไເ-ໄ]?[ก-ฮກ-ຮ][ะ-ฺๅ็-๎ະ-ຽ່-ໍ]*"  # Thai and Lao: a consonant with its vowels and tone
    rf"|[\u3041-\u309f{_HAN}]|&|{_LETTER}+(?:'{_LETTER}+)*(?:\+\+|#)?"
)
_KOREAN_ENDING = re.compile(
    "(?:특별시|광역시|시)?(?:에서|에게|에|으로|로|과|와|의|을|를|까지|부터)?(?:[은는이가도만]|"
    "입니다|이?(?:다|야|고|며|죠|지요|요|라고|라는|네요|랍니다)|이에요|예요|(?:이었|였)(?:다|습니다|어요)|인데요?|임|일)?"
)
# These mostly spell foreign names by sound, so next to one of them a name goes on: 印度 is not 印度尼西亚.
_BY_SOUND = "尼斯尔亚拉兰纳罗维克巴塔坦洋"


class Word(NamedTuple):
    """A word without case and accents, and its place in the text."""

    text: str
    start: int
    end: int


def normalize_answer(text: str) -> str:
    """Drop case, accents, articles and outer punctuation. A text of nothing else keeps what it has."""
    folded = " ".join(fold(text).replace("’", "'").split())
    current = folded
    while True:
        parts = _strip_punctuation(current).split()
        # A closing "a" is a name, as in "vitamin A".
        shorter = " ".join([part for part in parts[:-1] if part not in ARTICLES] + parts[-1:])
        if shorter == current:
            return current or folded
        current = shorter


def fold(text: str) -> str:
    """Drop case and accents. Only one block of marks holds accents; others are vowels, or make another letter."""
    if text.isascii():
        return text.lower()
    apart = unicodedata.normalize("NFD", text).casefold()
    return unicodedata.normalize("NFC", re.sub("[\u0300-\u036f]", "", apart))


def locate_words(text: str) -> list[Word]:
    """Split a respelt text: "3.5" and "-4" are words, "U.S.A." is "usa", and articles are left out."""
    found = [Word(_plain_word(match[0]), *match.span()) for match in _WORD.finditer(text)]
    found = [word for word in found if word.text]
    return [word for word in found[:-1] if not _is_article(word, text)] + found[-1:]


@lru_cache(maxsize=4096)
def words(text: str) -> tuple[str, ...]:
    """Return any text's words."""
    return tuple(word.text for word in locate_words(respell(text)))


def occurrences(phrase: Sequence[str], found: Sequence[Word], text: str) -> Iterator[tuple[int, int]]:
    """Yield the spans of `text`, whose words are `found`, that hold `phrase` and are no part of a longer word."""
    for index in range(len(found) - len(phrase) + 1) if phrase else ():
        first, last = found[index], found[index + len(phrase) - 1]
        if not last.text.startswith(phrase[-1]) or any(
            found[index + offset].text != word for offset, word in enumerate(phrase[:-1])
        ):
            continue
        ending = last.text[len(phrase[-1]) :]
        if (not ending or _KOREAN_ENDING.fullmatch(ending)) and not _goes_on(text, first.start, last.end):
            yield first.start, last.end - len(ending)


def _goes_on(text: str, start: int, end: int) -> bool:
    """Tell whether Chinese characters are likely part of a longer name, as 京都 is in 東京都."""
    if text.isascii():
        return False
    if start and re.fullmatch(f"[{_HAN}]{{2}}", text[start - 1 : start + 1]):
        in_japanese = re.search("[\u3041-\u309f]", text[max(start - 20, 0) : end + 20])
        if in_japanese or text[start - 1] in _BY_SOUND:
            return True
    return bool(re.fullmatch(f"[{_HAN}][{_BY_SOUND}]", text[end - 1 : end + 1]))


def _is_article(word: Word, text: str) -> bool:
    return word.text in ARTICLES and not (word.text == "a" and text[word.end : word.end + 1] in tuple(".,;)"))


def _plain_word(word: str) -> str:
    word = fold(word)
    if word.isalnum() or word[:1].isdigit() or word[:1] == "-":
        return word
    return "and" if word == "&" else re.sub(r"'s$|['. ]", "", word)


def _strip_punctuation(text: str) -> str:
    def is_mark(character: str) -> bool:
        return character in " `" or (unicodedata.category(character)[0] == "P" and character not in "#%")

    start, end = 0, len(text)
    while start < end and is_mark(text[start]) and not re.match(r"-?\.?\d", text[start : start + 3]):  # -5 is not 5
        start += 1
    while start < end and is_mark(text[end - 1]):
        end -= 1
    return text[start:end]
