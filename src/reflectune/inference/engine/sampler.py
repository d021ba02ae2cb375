"""Answers from local weights: sampled over the whole vocabulary, or enumerated with their exact probabilities.

Every prefix whose probability reaches a floor is extended, and always the greedy one. So no token sequence above the
floor is missed, and at most `1 / floor` prefixes live at each depth. They share one cache, as the sampler's rows do.
"""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from reflectune.common import UserError
from reflectune.inference.engine.attention import input_device, supports_flat_pass
from reflectune.inference.engine.decoding import Batch, Branch, SamplingJob, StopRules, sample_plainly, tempered
from reflectune.inference.engine.teacher_forcing import ForcedReplies, fitting_chunks, read_rows
from reflectune.inference.generation import LOWEST_FLOOR, Completion, Enumeration, Leaf, LikelyAnswer, Message, Request
from reflectune.inference.loading import LanguageModel, evaluating, float32_logits, head_logits, is_out_of_memory

log = logging.getLogger(__name__)

_CPU_SAMPLES, _GPU_SAMPLES = 512, 2048  # unfinished at a time


class Sampler:
    """A `Generator` whose replies depend, rounding apart, on nothing but the model, the prompt and the seed."""

    def __init__(self, lm: LanguageModel) -> None:
        self._lm = lm
        self._stop_rules = StopRules(lm.chat, lm.model)
        self._most_samples = _CPU_SAMPLES if input_device(lm.model).type == "cpu" else _GPU_SAMPLES

    def generate(self, requests: Sequence[Request]) -> list[list[Completion]]:
        """Return, for each request, one completion for each of its seeds."""
        jobs, most = [self._job(request) for request in requests], self._most_samples
        with evaluating(self._lm.model):
            while waiting := [part for job in jobs for part in _unfinished_parts(job, most)]:
                try:
                    self._run(waiting, most)
                except RuntimeError as error:
                    if not is_out_of_memory(error) or most == 1:
                        raise
                    most = max(1, min(most, sum(len(job.seeds) for job in waiting)) // 2)
                    log.info("Out of memory: going on with %d samples at a time.", most)
        return [[job.replies[seed] for seed in job.request.seeds] for job in jobs]

    def _job(self, request: Request) -> SamplingJob:
        prompt = np.array(self._lm.chat.encode(request.messages, request.prefill), dtype=np.int32)
        job = SamplingJob(request, prompt, list(dict.fromkeys(request.seeds)), self._stop_rules, {})
        if len(prompt) + request.max_new_tokens > (self._lm.window or np.inf):
            job.replies = dict.fromkeys(job.seeds, Completion("", "too_long"))
        elif request.max_new_tokens < 1:
            job.replies = dict.fromkeys(job.seeds, Completion("", "length"))
        return job

    def _run(self, jobs: Sequence[SamplingJob], most_samples: int) -> None:
        model, batched = self._lm.model, []
        for job in jobs:
            if supports_flat_pass(model, len(job.prompt) + job.request.max_new_tokens):
                batched.append(job)
            else:
                sample_plainly(model, job.root())
        if batched:
            Batch(model, batched, most_samples).run()


def _unfinished_parts(job: SamplingJob, size: int) -> list[SamplingJob]:
    seeds = [seed for seed in job.seeds if seed not in job.replies]
    return [replace(job, seeds=seeds[start : start + size]) for start in range(0, len(seeds), size)]


_CPU_ROWS, _GPU_ROWS = 512, 2048  # prefixes in a batch
_CPU_HEAD_ROWS, _GPU_HEAD_ROWS = 128, 1024  # prefixes whose logits are held at once
_FORCED_CHUNK = 64
_NOTED_FIRST, _NOTED_LATER = 32, 6  # likeliest tokens that a tree notes below the floor: at its root, and elsewhere


@dataclass(eq=False)
class _Search(SamplingJob):
    """One prompt's search. Its `seeds` draw nothing: their number is the room that a batch leaves for its prefixes."""

    floor: float = 1
    rivals: int = 0
    finished: dict[str, float] = field(default_factory=dict)
    cut_off: float = 0
    greedy: tuple[Completion, float] | None = None
    leaves: list[Leaf] = field(default_factory=list)

    def root(self) -> "_Prefix":
        self.finished, self.cut_off, self.greedy, self.leaves = {}, 0, None, []
        return _Prefix(self, {None: None})

    def end(self, reply: Completion, prefix: "_Prefix") -> None:
        if reply.finish == "stop":
            self.finished[reply.text] = self.finished.get(reply.text, 0) + prefix.probability
            self.leaves.append(Leaf(prefix.tokens[:-1], prefix.probability, reply.text))
        else:
            self.cut_off += prefix.probability
            self.leaves.append(Leaf(prefix.tokens, prefix.probability))
        if prefix.greedy:
            self.greedy = reply, prefix.probability

    def result(self) -> Enumeration:
        reply, probability = self.greedy or (Completion("", "too_long"), 0)
        ranked = sorted(self.finished.items(), key=lambda item: (-item[1], item[0]))
        answers = [LikelyAnswer(*item) for item in ranked]
        return Enumeration(answers, reply, probability, self.cut_off, self.leaves if self.rivals else [])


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
    if not LOWEST_FLOOR <= floor <= 1:
        raise UserError(f"The floor must be a probability from {LOWEST_FLOOR:g} to 1, such as 0.02 (given {floor!r}).")
    if lm.chat.thinking:
        raise UserError("A thinking model's answers cannot be enumerated; turn thinking off, or sample them.")
    stop_rules, width = StopRules(lm.chat, lm.model), max(4, round(0.1 / floor))
    searches = [
        _Search(
            one,
            np.array(lm.chat.encode(one.messages, one.prefill), np.int32),
            [None] * width,
            stop_rules,
            {},
            floor,
            rivals,
        )
        for one in requests
    ]
    fitting = [one for one in searches if _length(one) <= (lm.window or np.inf)]
    rows = _CPU_ROWS if input_device(lm.model).type == "cpu" else _GPU_ROWS
    with evaluating(lm.model):
        batched = [one for one in fitting if supports_flat_pass(lm.model, _length(one))]
        for search in set(fitting) - set(batched):
            sample_plainly(lm.model, search.root(), _extend)
        while batched:
            try:
                Batch(lm.model, batched, rows, _extend).run()
                break
            except RuntimeError as error:
                if not is_out_of_memory(error) or rows <= width:
                    raise
                rows //= 2
                log.info("Out of memory: going on with %d prefixes at a time.", rows)
    return [search.result() for search in searches]


def answer_probabilities(
    lm: LanguageModel, prompts: Sequence[Sequence[Message]], answers: Sequence[str], temperature: float = 1
) -> list[float]:
    """Return the probability that the reply is exactly this answer and then stops; 0 past the context length."""
    replies, stops = ForcedReplies(lm.chat), sorted(StopRules(lm.chat, lm.model).stop_tokens)
    encoded = [replies.encode(prompt, answer) for prompt, answer in zip(prompts, answers, strict=True)]
    found = [0.0] * len(encoded)
    for chunk in fitting_chunks(lm.window, [tokens for tokens, _ in encoded], _FORCED_CHUNK):
        positions = [range(encoded[row][1] - 1, len(encoded[row][0])) for row in chunk]
        for row, states in zip(chunk, read_rows(lm, [encoded[row][0] for row in chunk], positions), strict=True):
            tokens, start = encoded[row]
            logprobs = (head_logits(lm, states[:, 0]) / temperature).log_softmax(-1)  # [answer tokens + 1, vocabulary]
            written = logprobs[range(len(tokens) - start), tokens[start:]].sum()
            found[row] = float((written + logprobs[-1, stops].logsumexp(0)).exp())
    return found


def _length(search: _Search) -> int:
    return len(search.prompt) + search.request.max_new_tokens


def _extend(model: Any, prefixes: Sequence[Any], states: Tensor) -> list[Branch]:
    """Extend each prefix from its state [prefixes, hidden]. Returns the prefixes that go on."""
    size = _CPU_HEAD_ROWS if states.device.type == "cpu" else _GPU_HEAD_ROWS
    stops = sorted(prefixes[0].job.stop_rules.stop_tokens)
    grown: list[Branch] = []
    for start in range(0, len(prefixes), size):
        some = prefixes[start : start + size]
        shares = tempered(float32_logits(model, states[start : start + size]), some).softmax(-1)
        largest, likeliest = shares.max(-1)
        if not largest.isfinite().all():
            raise UserError("The model's logits are not finite; load it in bfloat16 or float32.")
        # Every stop token ends the same answer, so the first takes the probability of all.
        likeliest[torch.isin(likeliest, likeliest.new_tensor(stops))] = stops[0]
        shares[:, stops[0]] = shares[:, stops].sum(-1)
        shares[:, stops[1:]] = 0
        # No more than probability / floor tokens can reach the floor, so a top list holds all that matter.
        most = max(_NOTED_FIRST, *(int(one.probability / one.job.floor) for one in some))
        top = shares.topk(min(most, shares.shape[1]))
        for row, parent in enumerate(some):
            ranked = zip(top.indices[row].tolist(), top.values[row].tolist(), strict=True)
            best = int(likeliest[row])
            tokens = {best: float(shares[row, best])} | dict(ranked)
            grown += _children(parent, start + row, tokens)
    return grown


def _children(parent: Any, row: int, tokens: dict[int, float]) -> Iterator[_Prefix]:
    """Yield the prefixes that go on from one, given its next tokens' probabilities with the greedy token first."""
    search, first = parent.job, not parent.tokens
    for rank, (token, share) in enumerate(tokens.items()):
        followed = rank <= search.rivals if first else parent.followed and rank == 0
        path, probability = [*parent.tokens, token], parent.probability * share
        if share and (followed or probability >= search.floor):
            child = _Prefix(search, parent.streams, path, row, probability, parent.greedy and rank == 0, followed)
            if (reply := search.stop_rules.completion(path, search.request)) is None:
                yield child
            else:
                search.end(reply, child)
        elif share and search.rivals and rank < (_NOTED_FIRST if first else _NOTED_LATER):
            search.leaves.append(Leaf(path, float(f"{probability:.3g}")))
