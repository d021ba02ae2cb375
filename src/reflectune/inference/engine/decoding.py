"""Decode many prompts in one running batch. Sampling, enumeration and reflection differ only in how a row is extended.

A model outside `FAMILIES` takes the plain path: its own forward pass and its own cache.
"""

import inspect
import logging
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from reflectune.common import UserError
from reflectune.inference.chat import Chat, TraceReader
from reflectune.inference.engine.attention import (
    Cascade,
    Trie,
    Walk,
    flat_pass,
    rotary_limit,
    shared_length,
    supports_flat_pass,
)
from reflectune.inference.generation import Completion, Finish, Request
from reflectune.inference.loading import LanguageModel, evaluating, input_device, is_out_of_memory

log = logging.getLogger(__name__)

_CPU_SAMPLES, _GPU_SAMPLES = 512, 2048  # unfinished at a time
_CPU_POOL_BYTES = 4 * 2**30  # for a batch's keys and values. On a GPU they get half of the free memory
_PROBE = np.arange(40, 52)[None]  # any distinct tokens
# For each model that has run out of memory, the samples that then fitted. The limit creeps up with each call, so that
# one long prompt does not slow a server for good: it doubles in 14.
_fitted: WeakKeyDictionary[Any, float] = WeakKeyDictionary()
_REGROWTH = 1.05


class StopRules:
    """Where a model's replies end, and what they then say."""

    def __init__(self, chat: Chat, model: Any) -> None:
        self.chat, self._traces = chat, TraceReader(chat)
        configured = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
        listed = configured if isinstance(configured, list | tuple) else [configured]
        end_of_text, end_of_turn = chat.tokenizer.eos_token_id, self._end_of_turn()
        self.stop_tokens: set[int] = {end_of_text, end_of_turn, *listed} - {None}
        self.end_of_reply: int = end_of_text if end_of_turn is None else end_of_turn  # they differ in Gemma and Llama 3

    def completion(self, tokens: list[int], request: Request) -> Completion | None:
        """Return the reply that these tokens make, or None if it goes on."""
        finish: Finish | None = None
        if tokens[-1] in self.stop_tokens:
            tokens, finish = tokens[:-1], "stop"
        elif len(tokens) >= request.max_new_tokens:
            finish = "length"
        elif not (request.stop or request.watch):
            return None
        # Stop strings are for the reply: they end neither a trace nor the blank lines after it.
        if (text := self._traces.read(tokens, ended=finish == "stop")) is None:
            text, finish = "", "length" if finish else None
        elif cuts := [text.index(stop) for stop in request.stop if stop and stop in text]:
            text, finish = text[: min(cuts)], "stop"
        if request.watch and not request.watch(text.lstrip(), finish):  # not stripped on the right: a stop may be "\n"
            finish = finish or "length"
        return Completion(text.strip(), finish) if finish else None

    def _end_of_turn(self) -> Any:
        """Return the control token that the template writes after an assistant's text, and not after its trace."""
        trace = {"reasoning_content": "TRACE"} if self.chat.thinking else {}
        before, found, after = self.chat.finished_turn(**trace).rpartition("PROBE")
        controls = {token.content: index for index, token in self.chat.tokenizer.added_tokens_decoder.items()}
        while found and (control := max(filter(after.lstrip().startswith, controls), key=len, default="")):
            if control not in before.partition("TRACE")[2]:
                return controls[control]
            after = after.lstrip().removeprefix(control)
        return None


@dataclass(eq=False)
class Job:
    """A prompt and distinct seeds. What each seed ends in lands in `replies`, which the parts of a job share."""

    request: Request
    prompt: list[int]
    seeds: list[int | None]
    stop_rules: StopRules
    replies: dict[int | None, Any] = field(default_factory=dict, kw_only=True)

    @property
    def longest(self) -> int:
        return len(self.prompt) + self.request.max_new_tokens

    def root(self) -> "Branch":
        """Start every reply afresh."""
        streams = {seed: None if seed is None else np.random.default_rng(seed % 2**64) for seed in self.seeds}
        return Branch(self, streams)

    def unfinished_parts(self, size: int) -> list["Job"]:
        seeds = [seed for seed in self.seeds if seed not in self.replies]
        return [replace(self, seeds=seeds[start : start + size]) for start in range(0, len(seeds), size)]


@dataclass(eq=False)
class Branch:
    """The samples of one job that have drawn the same tokens so far. They take one row of the batch."""

    job: Job
    streams: dict[int | None, np.random.Generator | None]  # each seed's random numbers; None is greedy
    tokens: list[int] = field(default_factory=list)
    parent: int = 0  # the row that it grew from


Extend = Callable[[Any, Sequence[Any], Tensor], list[Branch]]  # from branches and their states to those that go on


def finite(values: Tensor) -> Tensor:
    """Return values that came from the head, unless it has overflowed."""
    if not values.amax(-1).isfinite().all():
        raise UserError("The model's logits are not finite; load it in bfloat16 or float32.")
    return values


def decode(lm: LanguageModel, jobs: Sequence[Job], extend: Extend, most_samples: int | None = None) -> None:
    """Run the jobs that fit the model's window to their end, with fewer samples at a time if memory runs out."""
    usual = most_samples or (_CPU_SAMPLES if input_device(lm.model).type == "cpu" else _GPU_SAMPLES)
    limit = _fitted.get(lm.model, math.inf)
    fitting = [job for job in jobs if lm.fits(job.longest)]
    with evaluating(lm.model):
        while True:
            most = int(min(usual, limit))
            waiting = [part for job in fitting for part in job.unfinished_parts(most)]
            flat = {job: supports_flat_pass(lm.model, job.longest) for job in waiting}
            try:
                decode_plainly(lm.model, [job for job in waiting if not flat[job]], extend, most)
                if any(flat.values()):
                    Batch(lm.model, [job for job in waiting if flat[job]], most).run(extend)
                _fitted[lm.model] = limit * _REGROWTH
                return
            except RuntimeError as error:
                if not is_out_of_memory(error) or most == 1:
                    raise
                limit = max(1, min(most, sum(len(job.seeds) for job in waiting)) // 2)
                log.info("Out of memory: going on with %d rows at a time.", limit)


class Batch:
    """Runs jobs on one pool of keys and values, and admits new ones as others end."""

    def __init__(self, model: Any, jobs: Sequence[Job], most_samples: int) -> None:
        self._model, self._most_samples, self._most_tokens = model, most_samples, pool_tokens(model)
        trie = Trie([np.array(job.prompt, np.int32) for job in jobs], [np.arange(len(job.prompt)) for job in jobs])
        self._walk = Walk(model, trie)
        self._walk.stretch = min(self._walk.stretch, 8 * most_samples)  # it shrinks with the batch when memory is short
        self._waiting = [jobs[index] for index in reversed(trie.order)]
        self._nodes = dict(zip(jobs, trie.nodes, strict=True))
        self._readers = np.bincount(np.concatenate(trie.nodes))  # the unfinished jobs whose prompt holds each node
        self._last_state: dict[int, Tensor] = {}  # that of the latest prompt, for an equal prompt that waits
        self._reply_slots: dict[Job, list[int]] = {}  # of each running job

    def run(self, extend: Extend) -> None:
        branches: list[Branch] = []
        trails: list[list[int]] = []  # for each branch, the slots of its encoded tokens
        while branches or self._waiting:
            states = [self._step(branches, trails)] if branches else []
            if jobs := self._admit(branches):
                states.append(self._prefill(jobs))
                branches += [job.root() for job in jobs]
                trails += [[] for _ in jobs]
            branches = extend(self._model, branches, torch.cat(states))
            trails = [trails[branch.parent].copy() for branch in branches]
            running = {branch.job for branch in branches}
            for job in [job for job in self._reply_slots if job not in running]:
                nodes = self._nodes.pop(job)
                self._readers[nodes] -= 1
                unread = self._walk.slots[nodes[self._readers[nodes] == 0]]
                self._walk.pool.release(self._reply_slots.pop(job) + unread.tolist())

    def _admit(self, branches: Sequence[Branch]) -> list[Job]:
        samples = sum(len(branch.streams) for branch in branches)
        if samples > self._most_samples * 3 // 4:  # prompts are encoded in a pass of their own, so let some gather
            return []
        tokens, jobs = sum(map(_most_tokens, self._reply_slots)), []
        while self._waiting:
            job = self._waiting[-1]
            samples, tokens = samples + len(job.seeds), tokens + _most_tokens(job)
            if self._reply_slots and (samples > self._most_samples or tokens > self._most_tokens):
                break
            jobs.append(self._waiting.pop())
            self._reply_slots[job] = []
        return jobs

    def _prefill(self, jobs: Sequence[Job]) -> Tensor:
        """Walk on through these jobs' prompts, and return the state at the end of each: [jobs, hidden]."""
        walk, ends = self._walk, [int(self._nodes[job][-1]) for job in jobs]
        states, wanted = self._last_state, np.unique(ends)
        while walk.done <= ends[-1]:
            stop = min(walk.done + walk.stretch, ends[-1] + 1)
            read = wanted[(walk.done <= wanted) & (wanted < stop)]
            states.update(zip(read.tolist(), walk.advance(stop, read)[:, 0], strict=True))
        self._last_state = {ends[-1]: states[ends[-1]]}
        return torch.stack([states[end] for end in ends])

    def _step(self, branches: Sequence[Branch], trails: list[list[int]]) -> Tensor:
        """Encode each branch's new tokens, a row each, and return the state of its last: [branches, hidden]."""
        counts = [len(branch.tokens) - len(trail) for branch, trail in zip(branches, trails, strict=True)]
        slots, widths = self._walk.pool.take(sum(counts)), Counter[Job]()
        free, tokens, positions, seen = iter(slots.tolist()), [], [], []
        for branch, trail, count in zip(branches, trails, counts, strict=True):
            widths[branch.job] += count
            for token in branch.tokens[-count:]:
                tokens.append(token)
                positions.append(len(branch.job.prompt) + len(trail))
                trail.append(next(free))
                seen.append(trail.copy())
            self._reply_slots[branch.job] += trail[-count:]
        cascade = Cascade([self._walk.slots[self._nodes[job]] for job in widths], list(widths.values()), seen)
        return flat_pass(self._model, self._walk.pool, cascade, tokens, positions, slots, np.cumsum(counts) - 1)[:, 0]


def _most_tokens(job: Job) -> int:
    return len(job.prompt) + len(job.seeds) * job.request.max_new_tokens


def pool_tokens(model: Any) -> int:
    """Return how many tokens' keys and values there is room for."""
    config, device = model.config.get_text_config(), input_device(model)
    size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    room = _CPU_POOL_BYTES
    if device.type == "cuda":
        spare = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        room = (torch.cuda.mem_get_info(device)[0] + spare) // 2
    return int(room // (2 * config.num_hidden_layers * heads * size * model.dtype.itemsize))


def plain_inputs(model: Any, tokens: Any, cache: Any) -> dict[str, Any]:
    """Return the decoder's inputs for tokens [batch, length]. The cache's name differs between families."""
    parameters = inspect.signature(model.get_decoder().forward).parameters
    name = next((name for name in ("cache", "cache_params") if name in parameters), "past_key_values")
    return {"input_ids": torch.as_tensor(tokens, dtype=torch.long, device=input_device(model)), name: cache}


def plain_pass(model: Any, tokens: Any, cache: Any = None) -> tuple[Tensor, Any]:
    """Continue from a cache. Returns the final states [batch, length, hidden] and the cache, which is changed."""
    _, name = inputs = plain_inputs(model, tokens, cache)
    output = model.get_decoder()(**inputs, use_cache=True)
    return output.last_hidden_state, getattr(output, name, None)


def copies_of(cache: Any, rows: int) -> Any:
    """Return a cache of one row, if there is one, repeated for a batch."""
    if (cache := deepcopy(cache)) is not None:
        cache.reorder_cache(torch.zeros(rows, dtype=torch.long))
    return cache


def exact_shortcuts(model: Any) -> tuple[bool, bool]:
    """Test whether a model ignores later tokens, and whether it takes several on top of a cache.

    Some models attend both ways, and some recurrent layers start afresh, silently.
    """
    opening, rest = np.split(_PROBE, 2, axis=1)
    early, late = plain_pass(model, _PROBE)[0].float().chunk(2, dim=1)
    rounding = max(1e-4, 4 * torch.finfo(model.dtype).eps)

    def same(found: Tensor, expected: Tensor) -> bool:
        return found.shape == expected.shape and bool((found.float() - expected).norm() <= rounding * expected.norm())

    (states, cache), resumes = plain_pass(model, opening), False
    with suppress(RuntimeError, ValueError):
        resumes = cache is not None and same(plain_pass(model, rest, cache)[0], late)
    return same(states, early), resumes


def decode_plainly(model: Any, jobs: Sequence[Job], extend: Extend, most_samples: int = _CPU_SAMPLES) -> None:
    """Decode prompts of like length in step. A longer one is fed token by token while the others write.

    So there is no padding, which would enter a recurrent state or shift a position.
    """
    causal, resumes = exact_shortcuts(model) if len(jobs) > 1 else (False, False)
    for group in _like_lengths(jobs, most_samples, exactly=not causal):
        branches, length = [job.root() for job in group], len(group[0].prompt)
        cacheable = causal and resumes and len(group) > 1 and length <= rotary_limit(model)
        start = shared_length([job.prompt[: length - 1] for job in group]) if cacheable else 0
        opening = plain_pass(model, [group[0].prompt[:start]])[1] if start else None
        states, cache = plain_pass(model, [job.prompt[start:length] for job in group], copies_of(opening, len(group)))
        while True:
            known = [len(branch.job.prompt) + len(branch.tokens) for branch in branches]
            writing = [row for row, count in enumerate(known) if count <= length]
            reading = [row for row, count in enumerate(known) if count > length]
            grown = extend(model, [branches[row] for row in writing], states[writing, -1]) if writing else []
            if not (parents := [writing[branch.parent] for branch in grown] + reading):
                break
            branches, length = grown + [branches[row] for row in reading], length + 1
            rows = [(branch.job.prompt + branch.tokens)[:length] for branch in branches]
            # Past the rotary limit the cached keys belong to other frequencies.
            if cache is None or length == rotary_limit(model) + 1:
                states, cache = plain_pass(model, rows)
            else:
                cache.reorder_cache(torch.tensor(parents, device=states.device))
                states, cache = plain_pass(model, [row[-1:] for row in rows], cache)


def _like_lengths(jobs: Sequence[Job], most_samples: int, *, exactly: bool) -> Iterator[list[Job]]:
    """Group jobs, the shortest prompt first. A job joins if that adds no more steps than it would take alone."""
    group: list[Job] = []
    for job in sorted(jobs, key=lambda job: len(job.prompt)):
        rows, spread = sum(len(one.seeds) for one in (*group, job)), 0 if exactly else job.request.max_new_tokens
        # Each row holds a whole cache of its own here, so fewer fit than in a pool.
        crowded = rows > most_samples // 4 or rows * job.longest > 64 * most_samples
        if group and (crowded or len(job.prompt) > len(group[0].prompt) + spread):
            yield group
            group = []
        group.append(job)
    if group:
        yield group
