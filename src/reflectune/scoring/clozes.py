"""Cut clozes from held-out answers, and turn them into the judge's tokens."""

from __future__ import annotations

import random
import string
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from reflectune.inference.generation import chat_messages
from reflectune.settings.templates import fill

if TYPE_CHECKING:
    from reflectune.inference.chat import Chat


@dataclass(frozen=True, order=True)
class Cloze:
    """An answer with one word replaced by `_`, and that word."""

    masked: str
    word: str


def cut_clozes(answers: Sequence[str], stop_words: Collection[str]) -> Counter[Cloze]:
    """Return every distinct cloze with how often it occurs. An answer of stop words alone has each masked in turn."""
    stops = {word.lower() for word in stop_words}
    clozes: Counter[Cloze] = Counter()
    for answer, count in Counter(answers).items():
        words = answer.split()
        places = [place for place, word in enumerate(words) if word.strip(string.punctuation).lower() not in stops]
        for place in places or range(len(words)):
            clozes[Cloze(" ".join([*words[:place], "_", *words[place + 1 :]]), words[place])] += count
    return clozes


def cap_clozes(clozes: Counter[Cloze], most: int | None, seed: int) -> Counter[Cloze]:
    """Draw at most `most` occurrences without replacement, so that a repeated cloze keeps its weight on average."""
    if most is None or clozes.total() <= most:
        return clozes
    return Counter(random.Random(seed).sample(sorted(clozes.elements()), most))


@dataclass(frozen=True)
class Context:
    """The turns before a cloze, and the template of the turn that asks it."""

    system: str
    request: str
    reply: str
    cloze_request: str


@dataclass(frozen=True)
class TeacherForcedInput:
    """A prompt followed by the hidden word's tokens but the last. Its final `reads` positions predict the word."""

    tokens: np.ndarray
    reads: int


class ClozeEncoder:
    """Encodes some clozes after any number of contexts, without tokenizing a long context once for each cloze."""

    def __init__(self, chat: Chat, clozes: Sequence[Cloze]) -> None:
        self._chat, self._clozes = chat, clozes
        self._controls = list(chat.tokenizer.added_tokens_decoder)
        self._tails: dict[str, list[TeacherForcedInput] | None] = {}

    def encode(self, context: Context) -> list[TeacherForcedInput]:
        """Return each cloze's tokens after this context, exactly as if its whole chat were encoded."""
        if context.cloze_request not in self._tails:
            self._tails[context.cloze_request] = self._cut_tails(context.cloze_request)
        if tails := self._tails[context.cloze_request]:
            first, size = self._whole(context, self._clozes[0]).tokens, len(tails[0].tokens)
            if np.array_equal(first[-size:], tails[0].tokens):
                return [TeacherForcedInput(np.concatenate([first[:-size], tail.tokens]), tail.reads) for tail in tails]
        return [self._whole(context, cloze) for cloze in self._clozes]

    def _cut_tails(self, cloze_request: str) -> list[TeacherForcedInput] | None:
        """Encode the clozes after a short stand-in, and keep each from the control token that opens its turn.

        A tokenizer splits at control tokens before all else, so nothing earlier can change what follows one.
        """
        wholes = [self._whole(Context("", "?", "A", cloze_request), cloze) for cloze in self._clozes]
        # Two chats whose last turns differ from their first character part where that turn's text starts.
        one, other = (self._whole(Context("", "?", "A", text), Cloze("", "x")).tokens for text in "AB")
        size = min(len(one), len(other))
        opening = one[: np.argmax(one[:size] != other[:size])]
        controls = np.flatnonzero(np.isin(opening, self._controls))
        if not len(controls):
            return None
        cut = controls[-1]
        if not all(np.array_equal(whole.tokens[: cut + 1], opening[: cut + 1]) for whole in wholes):
            return None
        return [TeacherForcedInput(whole.tokens[cut:], whole.reads) for whole in wholes]

    def _whole(self, context: Context, cloze: Cloze) -> TeacherForcedInput:
        chat, asked = self._chat, fill(context.cloze_request, masked=cloze.masked)
        text = chat.render(chat_messages(context.system, [(context.request, context.reply)], asked))
        word = chat.escape_special_tokens(cloze.word)
        prompt, joined = chat.tokenize(text), chat.tokenize(text + word)
        hidden = joined[len(prompt) :] if joined[: len(prompt)] == prompt else chat.tokenize(word)
        return TeacherForcedInput(np.array(prompt + hidden[:-1], dtype=np.int32), len(hidden))
