"""Decode many prompts' replies in one running batch: finished rows leave, and waiting prompts take their place."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from reflectune.inference.cascade import Cascade
from reflectune.inference.flat import Pool, flat_pass, input_device
from reflectune.inference.replies import Branch, SamplingJob, extend
from reflectune.inference.trie import Trie, Walk

Extend = Callable[[Any, Sequence[Branch], Tensor], list[Branch]]  # from the branches' states to those that go on
_CPU_POOL_BYTES = 4 * 2**30


def pool_tokens(model: Any) -> int:
    """Return how many tokens' keys and values a batch may come to hold: half of a GPU's free memory, or 4 GiB."""
    config, device = model.config.get_text_config(), input_device(model)
    size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    room = _CPU_POOL_BYTES
    if device.type == "cuda":
        spare = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        room = (torch.cuda.mem_get_info(device)[0] + spare) // 2
    return int(room // (2 * config.num_hidden_layers * heads * size * model.dtype.itemsize))


class Batch:
    """Runs jobs to their end, with at most `most_samples` unfinished samples at a time."""

    def __init__(self, model: Any, jobs: Sequence[SamplingJob], most_samples: int, extend: Extend = extend) -> None:
        self._extend = extend
        self._model, self._most_samples, self._most_tokens = model, most_samples, pool_tokens(model)
        trie = Trie([job.prompt for job in jobs], [np.arange(len(job.prompt)) for job in jobs])
        self._pool = Pool()
        self._walk = Walk(model, trie, self._pool)
        self._walk.stretch = min(self._walk.stretch, 8 * most_samples)  # it shrinks with the batch when memory is short
        self._waiting = [jobs[index] for index in reversed(trie.order)]
        self._nodes = dict(zip(jobs, trie.nodes, strict=True))
        self._readers = np.bincount(np.concatenate(trie.nodes))  # the unfinished jobs whose prompt holds each node
        self._last_state: dict[int, Tensor] = {}  # that of the latest prompt, for an equal prompt that waits
        self._reply_slots: dict[SamplingJob, list[int]] = {}  # of each running job

    def run(self) -> None:
        """Fill in every job's replies."""
        branches: list[Branch] = []
        trails: list[list[int]] = []  # for each branch, the slots of its encoded tokens
        while branches or self._waiting:
            states = [self._step(branches, trails)] if branches else []
            if jobs := self._admit(branches):
                states.append(self._prefill(jobs))
                branches += [job.root() for job in jobs]
                trails += [[] for _ in jobs]
            branches = self._extend(self._model, branches, torch.cat(states))
            trails = [trails[branch.parent].copy() for branch in branches]
            running = {branch.job for branch in branches}
            for job in [job for job in self._reply_slots if job not in running]:
                self._retire(job)

    def _admit(self, branches: Sequence[Branch]) -> list[SamplingJob]:
        samples = sum(len(branch.streams) for branch in branches)
        if samples > self._most_samples * 3 // 4:  # prompts are encoded in a pass of their own, so let some gather
            return []
        tokens = sum(map(_most_tokens, self._reply_slots))
        jobs = []
        while self._waiting:
            job = self._waiting[-1]
            samples, tokens = samples + len(job.seeds), tokens + _most_tokens(job)
            if self._reply_slots and (samples > self._most_samples or tokens > self._most_tokens):
                break
            jobs.append(self._waiting.pop())
            self._reply_slots[job] = []
        return jobs

    def _prefill(self, jobs: Sequence[SamplingJob]) -> Tensor:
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
        """Encode each branch's newest token, and return its state: [branches, hidden]."""
        slots = self._pool.take(len(branches))
        for branch, trail, slot in zip(branches, trails, slots.tolist(), strict=True):
            trail.append(slot)
            self._reply_slots[branch.job].append(slot)
        widths = Counter(branch.job for branch in branches)
        prompts = [self._walk.slots[self._nodes[job]] for job in widths]
        return flat_pass(
            self._model,
            self._pool,
            Cascade(prompts, list(widths.values()), trails),
            tokens=np.array([branch.tokens[-1] for branch in branches]),
            positions=np.array([len(branch.job.prompt) + len(branch.tokens) - 1 for branch in branches]),
            slots=slots,
            rows=np.arange(len(branches)),
        )[:, 0]

    def _retire(self, job: SamplingJob) -> None:
        nodes = self._nodes.pop(job)
        self._readers[nodes] -= 1
        self._pool.release(self._walk.slots[nodes[self._readers[nodes] == 0]])
        self._pool.release(np.array(self._reply_slots.pop(job), dtype=np.int64))


def _most_tokens(job: SamplingJob) -> int:
    return len(job.prompt) + len(job.seeds) * job.request.max_new_tokens
