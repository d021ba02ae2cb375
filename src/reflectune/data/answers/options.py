"""Which option a reply picks, by its letter or its text."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from reflectune.data.answers.spelling import respell
from reflectune.data.answers.stance import denied, denied_before, last_retraction, stated
from reflectune.data.answers.words import ARTICLES, locate_words, normalize_answer, occurrences, words
from reflectune.data.questions.question import OPTION_LETTERS

_ALONE = re.compile(r"[\W_]*([A-Za-z])[\W_]*")
_LETTER = re.compile(r"(?<![A-Za-z\dÀ-ž'°\\^-])(?<![A-Za-z]\.)[A-Za-z](?![A-Za-z\dÀ-ž+#]|['.-][A-Za-z\d])")
# What follows an A or an I that is a letter, and not the article or the pronoun.
_NO_NOUN = re.compile(r" ?(?:[^\w \"'$]|$)|[$\"']| (?:is|and|or|nor|because|since|as|seems|looks|fits|isn't)\b|[^ -~]")
_LINK = re.compile(r"(?i)[\s*$()\[\]]*(,|/|&|、|[或和]|,? ?(?:or|and|nor)\b)(?: maybe| perhaps| option)?[\s*$()\[\]]*")
_CONCLUDED = re.compile(
    r"(?i)(?:\b(?:is|(?<!could )(?<!might )(?<!may )be|so|thus|hence|therefore|"
    r"leaves?|leaving|say|guess|think|probably|definitely|really|(?:switch|chang)\w+ to)|'s|[是は])"
    r"[\s,:*_$(\[]*(?:(?:only|option|us with)[\s*$(\[]+)*$"
)
_SETTLED = re.compile(r"(?i)(?:[.!\n]|\bbut|\bso|\btherefore,?) ?it(?:'s| is| must be| has to be) [*$(]*$")
_CLOSED = re.compile(r"[*_$)\]}]* ?(?:[.,;:!)\n。—–-]|$|because\b|since\b)|[*$]*[)\]]")


@dataclass
class _Mention:
    """One option, or several that are named in one breath, as in "A, B or C"."""

    letters: set[str]
    start: int
    end: int
    by_letter: bool
    closed: bool = False  # its letter is followed by a mark, not by the rest of a clause

    def absorb(self, later: "_Mention") -> None:
        self.letters, self.end = self.letters | later.letters, later.end
        self.by_letter, self.closed = self.by_letter or later.by_letter, self.closed or later.closed


def read_option(text: str, choices: Sequence[str]) -> str | None:
    """Return the one option that a reply picks. Of several picks the last counts, and never one that is ruled out."""
    letters = OPTION_LETTERS[: len(choices) or None]
    plain = respell(text).strip()
    if (alone := _ALONE.fullmatch(plain)) and alone[1].upper() in letters:
        return alone[1].upper()
    for form in (str.strip, normalize_answer):  # options may differ in case alone, as genotypes do
        whole = form(plain)
        same = [letter for letter, choice in zip(letters, choices, strict=False) if form(respell(choice)) == whole]
        if len(same) == 1:
            return same[0]
    mentions = _joined(plain, _mentions(plain, letters, choices))
    ruled_out = [one for one in mentions if denied(plain, one.start, one.end)]
    last_denial = {letter: one.start for one in ruled_out if one.by_letter for letter in one.letters}
    standing = [one for one in mentions if all(last_denial.get(letter, -1) < one.start for letter in one.letters)]
    passed_over = {one.start for one in ruled_out}
    standing = [one for one in standing if one.start not in passed_over and not _is_compared_with(plain, one)]
    if not standing:
        return None
    since = last_retraction(plain, standing[-1].start)
    picked = _pick(plain, [one for one in standing if one.start >= since], since)
    return picked.pop() if len(picked) == 1 else None


def _pick(text: str, mentions: list[_Mention], since: int) -> set[str]:
    """Go from the plainest kind of pick to the weakest: announced, concluded, opened with, bold, or only named."""
    lettered = [one for one in mentions if one.by_letter]
    closed = [one for one in lettered if one.closed or _CLOSED.match(text, one.end)]
    settled = {one.start for one in closed if _SETTLED.search(text, max(one.start - 40, 0), one.start)}
    if announced := [one for one in mentions if one.start in settled or stated(text, one.start, one.end)]:
        return announced[-1].letters
    if concluded := [one for one in closed if _CONCLUDED.search(text, max(one.start - 30, 0), one.start)]:
        return concluded[-1].letters
    if closed and not re.search(r"\w", re.sub("(?i)option", "", text[since : closed[0].start])):
        first, *others = closed
        goes_through_all = first.letters == {"A"} and others and others[0].letters == {"B"}
        is_subject = others and re.match(r"[)\]*$]* (?!because|since)[a-z]", text[first.end :][:16])  # "(A) is solid"
        if not (goes_through_all or is_subject) or text[first.end :].partition("\n")[2].startswith("\n"):
            return first.letters
    bold = [one for one in mentions if text.endswith(("**", "**("), 0, one.start)]
    for kind in (bold, lettered, mentions):
        if len(named := {letter for one in kind for letter in one.letters}) == 1:
            return named
    last = mentions[-1]
    return last.letters if re.search(r"(?:[.!]\s|\n)[\s*$(]*$", text[: last.start]) and _ends(text, last) else set()


def _is_compared_with(text: str, mention: _Mention) -> bool:
    return bool(
        re.search(r"\b(?:than|over) (?:option |the )?[*$(]*$", text[max(mention.start - 20, 0) : mention.start])
    )


def _ends(text: str, mention: _Mention) -> bool:
    return not re.search(r"\w", text[mention.end :]) and not re.search(r"\n\W*[A-Z][.)]", text[: mention.start])


def _mentions(text: str, letters: str, choices: Sequence[str]) -> list[_Mention]:
    """Find letters and options' texts. "York" inside "New York" is no mention, and nor is the B of "B cells"."""
    found = locate_words(text)
    named = [
        _Mention({letter}, start, end, by_letter=False)
        for letter, phrase in zip(letters, map(words, choices), strict=False)
        if len(phrase) > 1 or (phrase and phrase[0] not in ARTICLES and not re.fullmatch("[a-z]", phrase[0]))
        for start, end in occurrences(phrase, found, text)
    ]
    mentions: list[_Mention] = []
    for one in sorted([*named, *_letters(text, letters)], key=lambda one: (one.start, -one.end)):
        last = mentions[-1] if mentions else None
        if last and one.end <= last.end:
            if (one.start, one.end) == (last.start, last.end):
                last.letters |= one.letters
        elif last and last.letters == one.letters and re.fullmatch(r"[ .:,*()\[\]-]*", text[last.end : one.start]):
            last.absorb(one)  # "B. Paris" is one mention
        else:
            mentions.append(one)
    return mentions


def _letters(text: str, letters: str) -> Iterator[_Mention]:
    for match in _LETTER.finditer(text):
        letter, (start, end) = match[0], match.span()
        before = text[max(start - 16, 0) : start]
        if letter.upper() not in letters or re.search(r"(?i)\b(?:vitamin|type|plan|group|point|war) $|\d $", before):
            continue
        if letter.islower():
            marked = re.search(r"(?i)(?:^|\W\(|^\(|\*\*|boxed\{|\b(?:option|choice) )$", before)
            if not ((marked or stated(text, start, start)) and _CLOSED.match(text, end)):
                continue
        elif letter in "AI" and not _NO_NOUN.match(text, end):
            inside_a_sentence = letter == "A" and re.search(r"[a-z,] $", before)
            if not inside_a_sentence and not re.search(r"(?i)\b(?:option|choice) $", before):
                continue
        yield _Mention({letter.upper()}, start, end, by_letter=True, closed=bool(_CLOSED.match(text, end)))


def _joined(text: str, mentions: list[_Mention]) -> list[_Mention]:
    """Make one mention of a list. In "B, and C is wrong" and in "not A, B" the comma ends a clause instead."""
    joined: list[_Mention] = []
    for index, one in enumerate(mentions):
        link = _LINK.fullmatch(text, joined[-1].end, one.start) if joined else None
        if link and link[1].startswith(",") and "or" not in link[1] and len(joined[-1].letters) == 1:
            goes_on = any(_LINK.fullmatch(text, one.end, other.start) for other in mentions[index + 1 : index + 2])
            has_verb = re.match(r"[*$)\]]* [a-z]", text[one.end : one.end + 8])
            if not goes_on and (has_verb or denied_before(text, joined[-1].start)):
                link = None
        if link:
            joined[-1].absorb(one)
        else:
            joined.append(one)
    return joined
