"""Answers from local weights: sampled over the whole vocabulary, or enumerated with their exact probabilities.

The enumeration extends every prefix whose probability reaches a floor, and always the greedy one. So no token sequence
above the floor is missed, and at most `1 / floor` prefixes live at each depth.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from reflectune.common import UserError
from reflectune.inference.engine.decoding import Branch, Job, StopRules, decode, finite
from reflectune.inference.engine.teacher_forcing import ForcedReplies, fitting_chunks, read_rows
from reflectune.inference.generation import Completion, Enumeration, Leaf, LikelyAnswer, Message, Request, check_floor
from reflectune.inference.loading import LanguageModel, float32_logits, head_logits

_BIN = 256  # tokens in a bin; about the square root of a vocabulary
_HEAD_LOGITS = 2**24  # computed at a time: 67 MB, of which up to six copies are alive, whatever the vocabulary
_CPU_HEAD_ROWS = 128  # enough to amortize reading the head
_CPU_SOFTMAX_ROWS = 8  # few enough to stay in the cache
_NOTED_FIRST, _NOTED_LATER = 32, 6  # likeliest tokens that a tree notes below the floor: at its root, and elsewhere


class Sampler:
    """A `Generator` whose replies depend, rounding apart, on nothing but the model, the prompt and the seed."""

    def __init__(self, lm: LanguageModel) -> None:
        self._lm, self._stop_rules = lm, StopRules(lm.chat, lm.model)

    def generate(self, requests: Sequence[Request]) -> list[list[Completion]]:
        encode, rules = self._lm.chat.encode, self._stop_rules
        jobs = [Job(one, encode(one.messages, one.prefill), list(dict.fromkeys(one.seeds)), rules) for one in requests]
        decode(self._lm, [job for job in jobs if job.request.max_new_tokens > 0], extend_samples)
        unwritten = {job: Completion("", "length" if self._lm.fits(job.longest) else "too_long") for job in jobs}
        return [[job.replies.get(seed, unwritten[job]) for seed in job.request.seeds] for job in jobs]


def _tempered_logits(model: Any, branches: Sequence[Any], states: Tensor) -> Iterator[tuple[int, Sequence, Tensor]]:
    """Yield some branches at a time: the first one's row, them, and their logits at their requests' temperatures."""
    size = _HEAD_LOGITS // model.config.get_text_config().vocab_size
    size = min(size, _CPU_HEAD_ROWS) if states.is_cpu else size
    for start in range(0, len(branches), size):
        some, logits = branches[start : start + size], float32_logits(model, states[start : start + size])
        temperatures = [branch.job.request.temperature for branch in some]
        yield start, some, logits if set(temperatures) == {1} else logits.div_(logits.new_tensor(temperatures)[:, None])


def extend_samples(model: Any, branches: Sequence[Branch], states: Tensor) -> list[Branch]:
    """Draw every sample's next token from its branch's state [branches, hidden]. Returns the branches that go on."""
    grown = []
    for start, some, logits in _tempered_logits(model, branches, states):
        drawn = iter(draw(logits, [list(branch.streams.values()) for branch in some]))
        for row, branch in enumerate(some, start):
            job, children = branch.job, dict[int, Branch]()
            for seed, stream in branch.streams.items():
                if (token := next(drawn)) not in children:
                    children[token] = Branch(job, {}, [*branch.tokens, token], row)
                children[token].streams[seed] = stream
            for child in children.values():
                if (completion := job.stop_rules.completion(child.tokens, job.request)) is None:
                    grown.append(child)
                else:
                    job.replies.update(dict.fromkeys(child.streams, completion))
    return grown


def draw(logits: Tensor, streams: Sequence[Sequence[np.random.Generator | None]]) -> list[int]:
    """Draw a token for each stream of each row of logits [rows, vocabulary]; without a stream, take the likeliest.

    The largest of probability / exponential noise is an exact draw and, unlike a search of the cumulative sum, seldom
    moves when rounding nudges the logits. Drawing a bin and then a token in it needs 450 random numbers, not 49,152.
    """
    bins = math.ceil(logits.shape[1] / _BIN)
    if padding := bins * _BIN - logits.shape[1]:
        logits = torch.nn.functional.pad(logits, (0, padding), value=-torch.inf)
    parts = logits.split(_CPU_SOFTMAX_ROWS if logits.is_cpu else len(logits))
    masses = finite(torch.cat([part.softmax(-1, dtype=torch.float32).view(-1, bins, _BIN).sum(-1) for part in parts]))
    rows = np.repeat(np.arange(len(streams)), [len(row) for row in streams])
    flat = [stream for row in streams for stream in row]
    noise = np.ones((len(flat), bins + _BIN))
    for numbers, stream in zip(noise, flat, strict=True):
        if stream is not None:
            stream.standard_exponential(out=numbers)
    chosen = (masses.cpu().numpy()[rows] / noise[:, :bins]).argmax(axis=1)
    within = logits.reshape(-1, _BIN)[torch.as_tensor(rows * bins + chosen, device=logits.device)]
    tokens = chosen * _BIN + (within.float().cpu().numpy() - np.log(noise[:, bins:])).argmax(axis=1)
    if greedy := [index for index, stream in enumerate(flat) if stream is None]:
        tokens[greedy] = logits[torch.as_tensor(rows[greedy], device=logits.device)].argmax(-1).cpu().numpy()
    return list(tokens.tolist())


@dataclass(eq=False)
class _Search(Job):
    """One prompt's search. Its `seeds` draw nothing: their number is the room that a batch leaves for its prefixes."""

    floor: float
    rivals: int
    ends: list[tuple["_Prefix", Completion | None]] = field(default_factory=list)  # None: noted, and not followed

    def root(self) -> "_Prefix":
        self.ends = []
        return _Prefix(self, {None: None})

    def unfinished_parts(self, size: int) -> list[Job]:
        return [self]

    def result(self) -> Enumeration:
        finished: dict[str, float] = {}
        greedy, cut_off, leaves = (Completion("", "too_long"), 0.0), 0.0, []
        for prefix, reply in self.ends:
            if reply is None:
                leaves.append(Leaf(prefix.tokens, float(f"{prefix.probability:.3g}")))
            elif reply.finish == "stop":
                finished[reply.text] = finished.get(reply.text, 0) + prefix.probability
                leaves.append(Leaf(prefix.tokens[:-1], prefix.probability, reply.text))
            else:
                cut_off += prefix.probability
                leaves.append(Leaf(prefix.tokens, prefix.probability))
            if reply and prefix.greedy:
                greedy = reply, prefix.probability
        answers = [LikelyAnswer(*item) for item in sorted(finished.items(), key=lambda item: (-item[1], item[0]))]
        return Enumeration(answers, *greedy, cut_off, leaves if self.rivals else [])


@dataclass(eq=False)
class _Prefix(Branch):
    probability: float = 1
    greedy: bool = True  # it lies on the greedy answer
    followed: bool = True  # its likeliest token is taken, however rare the prefix is


def enumerate_answers(
    lm: LanguageModel, requests: Sequence[Request], floor: float, rivals: int = 0
) -> list[Enumeration]:
    """Return each prompt's finished answers that reach the floor, and its greedy answer whatever its probability.

    Probabilities are those of sampling under the request's own temperature, token limit and stop rules. With `rivals`,
    that many further first tokens are followed greedily to their ends, and the tree's leaves are kept.
    """
    check_floor(floor)
    if lm.chat.thinking:
        raise UserError("A thinking model's answers cannot be enumerated; turn thinking off, or sample them.")
    rules, room = StopRules(lm.chat, lm.model), list[int | None]([None] * max(4, round(0.1 / floor)))
    searches = [_Search(one, lm.chat.encode(one.messages, one.prefill), room, rules, floor, rivals) for one in requests]
    decode(lm, searches, _extend_prefixes)
    return [search.result() for search in searches]


def _extend_prefixes(model: Any, prefixes: Sequence[Any], states: Tensor) -> list[Branch]:
    stops = sorted(prefixes[0].job.stop_rules.stop_tokens)
    grown: list[Branch] = []
    for start, some, logits in _tempered_logits(model, prefixes, states):
        shares = logits.softmax(-1)
        largest, likeliest = shares.max(-1)
        finite(largest)
        # Every stop token ends the same answer, so the first takes the probability of all.
        likeliest[torch.isin(likeliest, likeliest.new_tensor(stops))] = stops[0]
        shares[:, stops[0]] = shares[:, stops].sum(-1)
        shares[:, stops[1:]] = 0
        # No more than probability / floor tokens can reach the floor, so a top list holds all that matter.
        most = max(_NOTED_FIRST, *(int(one.probability / one.job.floor) for one in some))
        top = shares.topk(min(most, shares.shape[1]))
        # One transfer for all rows, since each would wait for a GPU.
        tokens = torch.cat([likeliest[:, None], top.indices], dim=1)
        ranked = zip(some, tokens.tolist(), shares.gather(1, tokens).tolist(), strict=True)
        for row, (parent, own, chances) in enumerate(ranked, start):
            grown += _children(parent, row, dict(zip(own, chances, strict=True)))
    return grown


def _children(parent: Any, row: int, tokens: dict[int, float]) -> Iterator[_Prefix]:
    """Yield the prefixes that go on from one, given its next tokens' probabilities with the greedy token first."""
    search, first = parent.job, not parent.tokens
    for rank, (token, share) in enumerate(tokens.items()):
        followed = rank <= search.rivals if first else parent.followed and rank == 0
        path, probability = [*parent.tokens, token], parent.probability * share
        extended = followed or probability >= search.floor
        if share and (extended or (search.rivals and rank < (_NOTED_FIRST if first else _NOTED_LATER))):
            child = _Prefix(search, parent.streams, path, row, probability, parent.greedy and rank == 0, followed)
            reply = search.stop_rules.completion(path, search.request) if extended else None
            if extended and reply is None:
                yield child
            else:
                search.ends.append((child, reply))


def answer_probabilities(
    lm: LanguageModel, prompts: Sequence[Sequence[Message]], answers: Sequence[str], temperature: float = 1
) -> list[float]:
    """Return the probability that the reply is exactly this answer and then stops; 0 past the context length."""
    replies, stops = ForcedReplies(lm.chat), sorted(StopRules(lm.chat, lm.model).stop_tokens)
    encoded = [replies.encode(prompt, answer) for prompt, answer in zip(prompts, answers, strict=True)]
    found = [0.0] * len(encoded)
    for chunk in fitting_chunks(lm.window, [tokens for tokens, _ in encoded]):
        positions = [range(encoded[row][1] - 1, len(encoded[row][0])) for row in chunk]
        for row, states in zip(chunk, read_rows(lm, [encoded[row][0] for row in chunk], positions), strict=True):
            tokens, start = encoded[row]
            logprobs = (head_logits(lm, states[:, 0]) / temperature).log_softmax(-1)  # [answer tokens + 1, vocabulary]
            written = logprobs[range(len(tokens) - start), tokens[start:]].sum()
            found[row] = float((written + logprobs[-1, stops].logsumexp(0)).exp())
    return found
