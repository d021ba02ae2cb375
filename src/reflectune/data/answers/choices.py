"""Whether a reply announces, denies or takes back what it mentions, and so which option it picks.

Each function looks at a bounded stretch round the mention, so that the time stays linear in the reply's length.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

from reflectune.data.answers.normalize import ARTICLES, locate_words, normalize_answer, occurrences, respell, words
from reflectune.data.question import OPTION_LETTERS

_REACH = 100
_MARKS = r"[\s*_\"'`“”「」$()\[\]{}\\]*"
_SURELY = r"(?:(?:[a-z]+ly|also|just|still|thus|therefore|then|indeed|now|most) ){0,2}"
_BE = rf"(?:is|was|are|'s|(?:would|should|must|will|has to|seems to|appears to) {_SURELY}be)"


class _Lead:
    """Words that lead up to a mention. Most replies lack the `head`, which one search of the whole reply shows."""

    def __init__(self, head: str, tail: str) -> None:
        self._in_text = lru_cache(maxsize=8)(re.compile(head, re.IGNORECASE).search)
        self._whole = re.compile(f"(?:{head}){tail}$", re.IGNORECASE)

    def before(self, text: str, start: int) -> re.Match[str] | None:
        return self._whole.search(text, max(start - _REACH, 0), start) if self._in_text(text) else None


_NEGATION = re.compile(
    r"(?:\b(?:not|never|neither|nor|cannot|no longer|no way|by no means|hardly|rather than|instead of|unlike|"
    r"(?<!none )other than|except|excluding|as opposed to|anything but|(?:rul|cross)(?:e|es|ed|ing|) out|"
    r"(?:eliminat|exclud)(?:e|es|ed|ing)|reject|discard|(?:wrong|incorrect|false|mistake) (?:to say|that)|"
    r"i doubt|(?:is|was|do|does|did|ca)nt|nicht|kein|pas|no (?:es|era|fue)|nao|não|non è|не)|n't)\b"
    r"(?! (?:only|just|merely|sure|certain|mistaken|wrong|surprising|forget|until|know|reali[sz]e|"
    r"\w+ (?:sure|certain)))",
    re.IGNORECASE,
)
_has_negation = lru_cache(maxsize=8)(_NEGATION.search)
_CLAUSE_END = re.compile(
    r"[,;:!?\n—–]|\.(?:\s|$)| - |\b(?:but|because|since|so|though|although|while|whereas|however|and|leav\w+|"
    r"sondern|mais|sino)\b",
    re.IGNORECASE,
)
_DOUBTED = re.compile(r"(?i) ?(?:really )?(?:think|believe|say|true|the case)\b")
_DENIED_BEFORE = _Lead(
    r"(?<!是)不(?:可能|应该|会|會|能|认为)?[是在叫选選为為]|[并並而绝絕]非|排除|不认为[^,。]{0,8}是|ไม่ใช่|ไม่ได้(?:อยู่ที่|เป็น)|"
    r"\b(?:wrong|incorrect|ruled out|eliminated)(?: options?| answers?)?(?::| is| are)",
    _MARKS,
)
_DENIED_AFTER = re.compile(
    rf"{_MARKS}(?:(?:(?:is|are|was|were|seems?|looks?|would be|must be|can be|:|-|—|–) ?)(?:both |all |an? )?{_SURELY}"
    r"(?:wrong|incorrect|false(?! because)|mistaken?|impossible|unlikely|ruled out|eliminated|excluded|out\b(?! of)|"
    r"(?:common )?(?:misconception|mistake)|distractor|trap|tempting)|"
    rf"(?:is|are|was|were|ca|can|could|does|do|did|would) ?{_SURELY}(?:not|n't|never|no longer)\b"
    r"(?! only| just|[^.]*\bbut (?:it|he|she|they)\b)|\? *no\b(?! doubt)|(?:fails?|no)(?=[,.;]| and)|"
    r"[并並]?不(?:是|对|對|正确)|是?错|[でじ][はゃ](?:な|あり)|は(?:違|間違|誤)|[이가은는]? ?(?:아[니닙닌님냐]|말고))",
    re.IGNORECASE,
)
_HEARSAY = _Lead(
    r"\b((?:al)?though |while |but )?(?:many|some|most|others|"
    r"people|often|commonly|might|may|tempting to)\b[^.,;]{0,20}"
    r"\b(?:think|thought|believe|assume|say|guess|expect|mistaken)",
    r"[^.,;]{0,30}",
)
_RETRACTION = re.compile(
    r"(?:^|(?<=[.,;:!?…\n—–。-]))[ *]*(?:(?:oh|but|hmm),? )?(?:(?:no|wait|hold on|hang on|sorry|oops|correction)"
    r"(?=[,.:!…—–]| -| no\b| wait\b| it\b| it's)|"
    r"(?:actually|or rather)(?=[,:]? (?:no\b|it is|it's|it (?:must|should)|i\b|the answer|"
    r"\S+(?: \S+)?(?:\.|$)))|"
    r"i mean[t]?\b|scratch that|make that|"
    r"on (?:2nd|second) thoughts?|"
    r"on reflection|i take that back|i (?:was wrong|changed? my (?:mind|answer))|let me (?:correct|reconsider)|"
    r"不对|等等|更正|いや、)",
    re.IGNORECASE,
)
_ANSWER_CUE = _Lead(
    rf"\b(?:answer|(?:correct|right|best|final|my) (?:option|choice|letter|one|pick|result))"
    rf"(?: here| to (?:this|the|your) question)?\**(?: {_SURELY}{_BE}| ?[:=])|"
    r"\b(?:answer|pick|choose|select|(?:go|going|stick) (?:with|for)|answer to)|\\boxed|"
    r"答案?(?:应该|應該)?[是为為]?|[选選][择擇]?|(?:答え|正解)は?|정?답은?",
    rf"(?:{_MARKS}:)?{_MARKS}{_SURELY}(?:(?:option|choice|letter|about|approximately|the|an?)\b{_MARKS}){{0,2}}",
)
_CONFIRMED = re.compile(
    rf"(?i){_MARKS}(?:{_BE}|seems|looks|:|-) {_SURELY}(?:the |my )?(?:only )?(?:correct|right|best|better|answer)\b|"
    rf"{_MARKS}(?:是?正确|が正解|です)"
)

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
_COMPARED = re.compile(r"\b(?:than|over) (?:option |the )?[*$(]*$")
_SETTLED = re.compile(r"(?i)(?:[.!\n]|\bbut|\bso|\btherefore,?) ?it(?:'s| is| must be| has to be) [*$(]*$")
_CLOSED = re.compile(r"[*_$)\]}]* ?(?:[.,;:!)\n。—–-]|$|because\b|since\b)|[*$]*[)\]]")

_DANGLES = re.compile(
    r"(?:\b(?:the|an?|and|or|but|of|to|by|in|with|for|from|than|is|are|be|has|have|we|they|its|their|that|which|so|"
    r"then|if|because|since|as)|[,:=(]|\s[-+*/x×]|\d[-+/x×]|\d ?[+*x×] ?\$?[\d.]*\d|\d - \$?[\d.]*\d)$"
)
_LAST_STEP = re.compile(r"(?:[.!]\s+|\n)([A-Z][^.!?\n]*)$")
_GOES_ON = re.compile(r"(?:Next|Then|Now|After|Finally|To|We|Let|If|But|Step|So|Therefore|Thus)\b")
_WALK = re.compile(
    r"(?i)(?:go through|each (?:option|choice)|one at a time|one by one).*\n\W*(?:option )?A\b.*[^.!\n]$"
)
_CLAUSE = re.compile(r"(?:[^.,;:!?\n]|[.,]\d)+?(?=(,? (?:because|since)\b[^.]*$)|[.,](?!\d)|[;:!?\n]|$)")


def denied_before(text: str, start: int) -> bool:
    """Tell whether a mention stands in the scope of a negation, which ends with its clause."""
    before = text[max(start - _REACH, 0) : start]
    if _DENIED_BEFORE.before(text, start):
        return True
    if not (negations := _has_negation(text) and list(_NEGATION.finditer(before))):
        return False
    between = re.sub(r"^, (?:in fact|actually|however|as [^,]+),", "", before[negations[-1].end() :])
    if _CLAUSE_END.search(between) or len(between.split()) > 7:
        return False
    # "The city that never sleeps is New York" denies nothing, but "I don't think it is New York" does.
    doubted = _DOUBTED.match(between) or re.search(r"(?i)(?:say|that|doubt|way)$", negations[-1][0])
    return bool(doubted) or not re.search(r"(?i)(?:\b(?:is|was|are|were)|'s)\b", between)


def denied(text: str, start: int, end: int) -> bool:
    """Tell whether a reply says that a mention is not the answer, or only reports it as what others think."""
    after = text[end : end + _REACH]
    if denied_before(text, start) or _DENIED_AFTER.match(after):
        return True
    hearsay = _HEARSAY.before(text, start)
    return bool(hearsay and (hearsay[1] or re.search(r"(?i)\b(?:but|however|actually|in fact)\b", after)))


def stated(text: str, start: int, end: int) -> bool:
    """Tell whether a mention is announced as the answer, as in "the answer is B" or "B is correct"."""
    after = text[end : end + _REACH]
    announced = _ANSWER_CUE.before(text, start) and not re.match(r"\W{0,3} (?:only )?if\b", after)
    return bool(announced or _CONFIRMED.match(after))


def last_retraction(text: str, before: int) -> int:
    """Return where the last "no, wait" or the like ends that comes before a position; 0 where there is none."""
    return max((match.end() for match in _RETRACTION.finditer(text) if 0 < match.start() < before), default=0)


def last_box(text: str) -> str | None:
    """Return what the last `\\boxed{}` holds, through nested braces."""
    depth, start = 1, max((box.end() for box in re.finditer(r"\\(?:boxed|fbox) ?\{", text)), default=len(text))
    for brace in re.finditer("[{}]", text[start:]):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return text[start : start + brace.start()]
    return None


def breaks_off(text: str, read: Callable[[str], str | None], choices: tuple[str, ...]) -> bool:
    """Tell whether a reply stops in the middle of its working, before it has announced what `read` finds in it.

    A missing full stop is not enough. The last word must need another, or the last step must have no result.
    """
    reading, ending = read(text), text[-4 * _REACH :]
    step = _LAST_STEP.search(ending)
    unfinished = step and ("=" in text or _GOES_ON.match(step[1])) and read(step[1]) is None
    marked = last_box(text) or re.search(r"(?m)^#### *[-$\d]", text)
    if marked or text.rstrip().endswith(choices) or not (unfinished or _DANGLES.search(ending) or _WALK.search(ending)):
        return False
    for clause in _CLAUSE.finditer(text):
        opens = not clause.start() and len(clause[0].split()) <= 3 and "=" not in clause[0]
        settles = clause[1] or re.search(r"(?i)\bit(?:'s| is| must be) \S+(?: \S+)?$", clause[0])
        if (opens or settles) and read(clause[0]) == reading:
            return False
        for word in re.finditer(r"\w+", clause[0]):
            # The pick must start at this word: "the answer we take 24" announces nothing.
            rest = clause[0][word.start() :][:_REACH].split()
            if stated(text, clause.start() + word.start(), clause.start() + word.end()) and (
                reading == read(rest[0]) or reading == read(" ".join(rest)) != read(" ".join(rest[1:]))
            ):
                return False
    return True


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
    passed_over = {one.start for one in ruled_out}
    passed_over |= {one.start for one in mentions if _COMPARED.search(plain[max(one.start - 20, 0) : one.start])}
    standing = [one for one in mentions if all(last_denial.get(letter, -1) < one.start for letter in one.letters)]
    standing = [one for one in standing if one.start not in passed_over]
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
    before, after = text[: mentions[-1].start], text[mentions[-1].end :]
    closes_alone = re.search(r"(?:[.!]\s|\n)[\s*$(]*$", before) and not re.search(r"\w", after)
    return mentions[-1].letters if closes_alone and not re.search(r"\n\W*[A-Z][.)]", before) else set()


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
