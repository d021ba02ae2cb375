"""SelfReflect (Kirchhof et al., arXiv 2505.20295): how faithfully a summary describes a distribution of answers.

A judge fills in masked words of held-out answers, once after a set of sampled answers and once after the summary. The
score is the mean distance between its two predictions. 0 is perfect; lower is better.
"""

from __future__ import annotations

import random
import string
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from reflectune.common import UserError, seed_of
from reflectune.inference.chat import Chat
from reflectune.inference.engine.teacher_forcing import ForcedReplies, PrefixCache, read_rows, shared_length
from reflectune.inference.generation import chat_messages
from reflectune.inference.loading import LanguageModel, evaluating, is_out_of_memory, raw_logits
from reflectune.settings.protocol import answer_lines, fill

if TYPE_CHECKING:  # the scorer runs without pydantic
    from reflectune.settings.models import JudgeSettings, Wording

# Sequences in one tree. Their states are held until it is done, so this bounds memory; a question with more has its
# contexts encoded again for each tree, which adds a few percent.
_TREE_SEQUENCES = 4096
_HEAD_ROWS = 128  # enough to amortize reading the head's weights
_CPU_SOFTMAX_ROWS = 4  # few enough to stay in the cache from softmax to sum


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
        self._replies, self._clozes = ForcedReplies(chat), clozes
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
        opening = one[: shared_length([one, other])]
        controls = np.flatnonzero(np.isin(opening, self._controls))
        if not len(controls):
            return None
        cut = controls[-1]
        if not all(np.array_equal(whole.tokens[: cut + 1], opening[: cut + 1]) for whole in wholes):
            return None
        return [TeacherForcedInput(whole.tokens[cut:], whole.reads) for whole in wholes]

    def _whole(self, context: Context, cloze: Cloze) -> TeacherForcedInput:
        asked = fill(context.cloze_request, masked=cloze.masked)
        messages = chat_messages(context.system, [(context.request, context.reply)], asked)
        tokens, start = self._replies.encode(messages, cloze.word)
        return TeacherForcedInput(np.array(tokens[:-1], dtype=np.int32), len(tokens) - start)


@dataclass
class ScoreTask:
    """A question, two independent sets of its answers, and summaries that have seen neither."""

    question: str
    conditioning: Sequence[str]
    held_out: Sequence[str]
    summaries: Sequence[str]


@dataclass
class TaskScores:
    """A score for each summary: None where there is no cloze, or where its chat or the reference's is too long."""

    scores: list[float | None]
    clozes: int  # repeats included
    clozes_scored: int  # what the cap left of them; 0 if no summary has a score
    too_long: bool  # some chat exceeds the judge's window


@dataclass
class ClozeDistances:
    """For some clozes of a task: each distinct summary's distances, summed over a hidden word's tokens."""

    clozes: Sequence[Cloze]
    summaries: dict[str, list[float]]  # one that does not fit the window is taken out
    tokens: list[int] = field(default_factory=list)


@dataclass
class _ClozeBatch:
    """Some of a task's clozes, encoded after the reference and then after each of these summaries."""

    result: ClozeDistances
    tokens: list[int]
    sequences: list[TeacherForcedInput]
    summaries: list[str] = field(default_factory=list)


def selfreflect(
    judge: LanguageModel, tasks: Sequence[ScoreTask], settings: JudgeSettings, *, seed: int = 0
) -> list[TaskScores]:
    """Score every summary of every task. `seed` matters only where `settings.max_clozes` cuts a task's clozes."""
    draws, results = [drawn_clozes(task, settings, seed) for task in tasks], []
    # Sorted, so that clozes which open alike fall into one tree.
    found = cloze_distances(judge, tasks, [sorted(drawn) for drawn, _ in draws], settings)
    for task, (drawn, total), own in zip(tasks, draws, found, strict=True):
        counts = np.array([drawn[cloze] for cloze in own.clozes])
        means = {text: float(counts @ row / (counts @ own.tokens)) for text, row in own.summaries.items() if row}
        scores, too_long = [means.get(text) for text in task.summaries], len(own.summaries) < len({*task.summaries})
        results.append(TaskScores(scores, total, drawn.total() if means else 0, too_long))
    return results


def cloze_distances(
    judge: LanguageModel,
    tasks: Sequence[ScoreTask],
    clozes: Sequence[Sequence[Cloze]],
    settings: JudgeSettings,
    cache: PrefixCache | None = None,
) -> list[ClozeDistances]:
    """Put some clozes of each task to the judge. With a cache, a later call finds the contexts encoded."""
    results = [
        ClozeDistances(own, {text: [] for text in one.summaries}) for one, own in zip(tasks, clozes, strict=True)
    ]
    waiting: list[_ClozeBatch] = []
    with evaluating(judge.model):
        for task, result in zip(tasks, results, strict=True):
            for batch in _cloze_batches(judge, task, result, settings.wording):
                if waiting and sum(len(one.sequences) for one in (*waiting, batch)) > _TREE_SEQUENCES:
                    _score(judge, waiting, settings.temperature, cache)
                    waiting = []
                waiting.append(batch)
        _score(judge, waiting, settings.temperature, cache)
    return results


def drawn_clozes(task: ScoreTask, settings: JudgeSettings, seed: int) -> tuple[Counter[Cloze], int]:
    """Return the clozes to score, and how many there were before the cap."""
    every = cut_clozes(task.held_out, settings.stop_words)
    return cap_clozes(every, settings.max_clozes, seed_of(seed, task.question, sorted(task.held_out))), every.total()


def contexts_of(task: ScoreTask, wording: Wording) -> tuple[Context, dict[str, Context]]:
    """Return the reference's context, and that of each distinct summary."""
    values = {"question": task.question, "n": len(task.conditioning)}
    lines = answer_lines(task.conditioning, wording.sample_line)
    reference = Context(wording.system, fill(wording.reference_request, **values), lines, wording.reference_cloze)
    request = fill(wording.summary_request, **values)
    return reference, {text: Context(wording.system, request, text, wording.summary_cloze) for text in task.summaries}


def _cloze_batches(
    judge: LanguageModel, task: ScoreTask, result: ClozeDistances, wording: Wording
) -> Iterator[_ClozeBatch]:
    reference, contexts = contexts_of(task, wording)
    size = max(64, _TREE_SEQUENCES // (len(contexts) + 1))
    for start in range(0, len(result.clozes) if contexts else 0, size):
        encoder = ClozeEncoder(judge.chat, result.clozes[start : start + size])
        referred = encoder.encode(reference)
        batch = _ClozeBatch(result, [forced.reads for forced in referred], [*referred])
        for summary in list(result.summaries):
            encoded = encoder.encode(contexts[summary])
            if judge.fits(max(len(forced.tokens) for forced in referred + encoded)):
                batch.summaries.append(summary)
                batch.sequences += encoded
            else:
                del result.summaries[summary]
        if batch.summaries:
            yield batch


def _score(judge: LanguageModel, batches: Sequence[_ClozeBatch], temperature: float, cache: PrefixCache | None) -> None:
    """Read the batches' clozes as one tree, and add their distances to the results."""
    sequences = [forced for batch in batches for forced in batch.sequences]
    tokens, reads = [forced.tokens for forced in sequences], [range(-forced.reads, 0) for forced in sequences]
    found = iter(read_rows(judge, tokens, reads, cache=cache))
    for batch in batches:
        states = [torch.cat([next(found) for _ in batch.tokens])[:, 0] for _ in range(len(batch.summaries) + 1)]
        rows = distances(judge.model, torch.stack(states), temperature)
        sums = np.add.reduceat(rows, np.cumsum([0, *batch.tokens[:-1]]), axis=1)
        batch.result.tokens += batch.tokens
        for summary, own in zip(batch.summaries, sums.tolist(), strict=True):
            if summary in batch.result.summaries:  # a later batch may have found it too long
                batch.result.summaries[summary] += own


def distances(model: Any, states: Tensor, temperature: float) -> np.ndarray:
    """Compare states [contexts, rows, hidden] with the first context's. Returns [contexts - 1, rows]."""
    contexts, rows, _ = states.shape
    size = max(1, (_HEAD_ROWS if states.is_cpu else 8 * _HEAD_ROWS) // contexts)
    found, start = np.empty((rows, contexts - 1)), 0
    while start < rows:
        some = states[:, start : start + size].transpose(0, 1)
        try:
            logits = raw_logits(model, some.flatten(0, 1)).unflatten(0, some.shape[:2])  # [rows, contexts, vocabulary]
            parts = logits.split(max(1, _CPU_SOFTMAX_ROWS // contexts) if states.is_cpu else size)
            shares = (part.float().div_(temperature).softmax(-1) for part in parts)
            variations = [own[:, 1:].sub_(own[:, :1]).abs_().sum(-1).mul_(0.5) for own in shares]
            found[start : start + size] = torch.cat(variations).cpu().numpy()
        except RuntimeError as error:
            if not is_out_of_memory(error) or len(some) == 1:
                raise
            size = len(some) // 2
        else:
            start += size
    if not np.isfinite(found).all():
        raise UserError("The judge's logits are not finite; load it in bfloat16 or float32.")
    return found.T
