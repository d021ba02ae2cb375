"""What a reply does with something that it mentions: states it as the answer, denies it, or takes it back.

Each function looks at a bounded stretch round the mention, so that the time stays linear in the reply's length.
"""

import re
from functools import lru_cache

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


def denied_before(text: str, start: int) -> bool:
    """Tell whether a mention stands in the scope of a negation, which ends with its clause."""
    before = text[max(start - _REACH, 0) : start]
    if _DENIED_BEFORE.before(text, start):
        return True
    for negation in list(_NEGATION.finditer(before))[-1:] if _has_negation(text) else ():
        between = re.sub(r"^, (?:in fact|actually|however|as [^,]+),", "", before[negation.end() :])
        if _CLAUSE_END.search(between) or len(between.split()) > 7:
            return False
        # "The city that never sleeps is New York" denies nothing, but "I don't think it is New York" does.
        doubted = _DOUBTED.match(between) or re.search(r"(?i)(?:say|that|doubt|way)$", negation[0])
        return bool(doubted) or not re.search(r"(?i)(?:\b(?:is|was|are|were)|'s)\b", between)
    return False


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
    openings = list(re.finditer(r"\\(?:boxed|fbox) ?\{", text))
    if not openings:
        return None
    depth, start = 1, openings[-1].end()
    for brace in re.finditer("[{}]", text[start:]):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return text[start : start + brace.start()]
    return None
