"""Decoding in one running batch: how a token is drawn, how samples share a branch, and when they end."""

import inspect
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from reflectune.common import UserError
from reflectune.inference.chat import Chat, TraceReader
from reflectune.inference.engine.attention import (
    Cascade,
    Pool,
    Trie,
    Walk,
    flat_pass,
    input_device,
    prefix_order,
    rotary_limit,
    shared_length,
)
from reflectune.inference.generation import Completion, Finish, Request
from reflectune.inference.loading import decoder_states, float32_logits

_BIN = 256  # tokens in a bin; about the square root of a vocabulary
_CPU_HEAD_ROWS, _CPU_SOFTMAX_ROWS = 128, 8  # enough to amortize reading the head; few enough to stay in the cache


class StopRules:
    """Where a model's replies end, and what they then say."""

    def __init__(self, chat: Chat, model: Any) -> None:
        self.chat = chat
        tokenizer = chat.tokenizer
        configured = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
        listed = configured if isinstance(configured, list | tuple) else [configured]
        ends = (tokenizer.eos_token_id, *listed, self._end_of_turn())
        self.stop_tokens: set[int] = {token for token in ends if token is not None}
        # The template's end of turn, which in Gemma and early Llama 3 is not the tokenizer's end of text.
        self.end_of_reply: int = tokenizer.eos_token_id if ends[-1] is None else ends[-1]
        self._traces = TraceReader(chat)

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

    def _end_of_turn(self) -> int | None:
        """Return the control token that the template writes after an assistant's text, and not after its trace."""
        tokenizer = self.chat.tokenizer
        trace = {"reasoning_content": "TRACE"} if self.chat.thinking else {}
        turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "PROBE", **trace}]
        text = tokenizer.apply_chat_template(turns, tokenize=False, **self.chat.template_options)
        before, found, after = text.rpartition("PROBE")
        while found:
            after = after.lstrip()
            controls = (item for item in tokenizer.added_tokens_decoder.items() if after.startswith(item[1].content))
            index, token = max(controls, key=lambda item: len(item[1].content), default=(None, None))
            if token is None or token.content not in before.partition("TRACE")[2]:
                return index
            after = after.removeprefix(token.content)
        return None


@dataclass(eq=False)
class SamplingJob:
    """A prompt and distinct seeds. Finished replies land in `replies`, which the jobs of one request share."""

    request: Request
    prompt: np.ndarray
    seeds: list[int | None]
    stop_rules: StopRules
    replies: dict[int | None, Completion]

    def root(self) -> "Branch":
        """Start every reply afresh."""
        streams = {seed: None if seed is None else np.random.default_rng(seed % 2**64) for seed in self.seeds}
        return Branch(self, streams)


@dataclass(eq=False)
class Branch:
    """The samples of one job that have drawn the same tokens so far. They take one row of the batch."""

    job: SamplingJob
    streams: dict[int | None, np.random.Generator | None]  # each seed's random numbers; None is greedy
    tokens: list[int] = field(default_factory=list)
    parent: int = 0  # the row that it grew from


def extend(model: Any, branches: Sequence[Branch], states: Tensor) -> list[Branch]:
    """Draw every sample's next token from its branch's state [branches, hidden]. Returns the branches that go on."""
    size = _CPU_HEAD_ROWS if states.device.type == "cpu" else len(branches)
    grown = []
    for start in range(0, len(branches), size):
        some = branches[start : start + size]
        logits = tempered(float32_logits(model, states[start : start + size]), some)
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


def tempered(logits: Tensor, branches: Sequence[Branch]) -> Tensor:
    """Divide each branch's logits by its request's temperature, in place."""
    temperatures = [branch.job.request.temperature for branch in branches]
    return logits if set(temperatures) == {1} else logits.div_(logits.new_tensor(temperatures)[:, None])


def draw(logits: Tensor, streams: Sequence[Sequence[np.random.Generator | None]]) -> list[int]:
    """Draw a token for each stream of each row of logits [rows, vocabulary]; without a stream, take the likeliest.

    The largest of probability / exponential noise is an exact draw and, unlike a search of the cumulative sum, seldom
    moves when rounding nudges the logits. Drawing a bin and then a token in it needs 450 random numbers, not 49,152.
    """
    bins = math.ceil(logits.shape[1] / _BIN)
    if padding := bins * _BIN - logits.shape[1]:
        logits = torch.nn.functional.pad(logits, (0, padding), value=-torch.inf)
    parts = logits.split(_CPU_SOFTMAX_ROWS if logits.device.type == "cpu" else len(logits))
    masses = torch.cat([part.softmax(-1, dtype=torch.float32).view(-1, bins, _BIN).sum(-1) for part in parts])
    if not masses.isfinite().all():
        raise UserError("The model's logits are not finite; load it in bfloat16 or float32.")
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


_PROBE_TOKENS = 12


def _cache_argument(model: Any) -> str:
    """Name the decoder's cache, which differs between versions of transformers and between families."""
    parameters = inspect.signature(model.get_decoder().forward).parameters
    return next((name for name in ("cache", "cache_params") if name in parameters), "past_key_values")


def _encode(model: Any, tokens: Any, cache: Any = None) -> tuple[Tensor, Any]:
    """Continue from a cache with tokens [batch, length]. Returns the final states and the cache, which is changed."""
    name = _cache_argument(model)
    ids = torch.as_tensor(tokens, dtype=torch.long, device=input_device(model))
    output = model.get_decoder()(input_ids=ids, use_cache=True, **{name: cache})
    return output.last_hidden_state, getattr(output, name, None)


def _resumes(model: Any, tokens: np.ndarray) -> bool:
    """Test whether the model takes several tokens on top of a cache. Some recurrent layers start afresh, silently."""
    tokens = np.resize(tokens, _PROBE_TOKENS)[None]
    half = _PROBE_TOKENS // 2
    whole = _encode(model, tokens)[0][:, half:].float()
    cache = _encode(model, tokens[:, :half])[1]
    if cache is None:
        return False
    try:
        resumed = _encode(model, tokens[:, half:], cache)[0].float()
    except (RuntimeError, ValueError):
        return False
    rounding = max(1e-4, 4 * torch.finfo(model.dtype).eps)
    return resumed.shape == whole.shape and bool((resumed - whole).norm() <= rounding * whole.norm())


def _runs(sequences: Sequence[np.ndarray], positions: Sequence[np.ndarray]) -> Iterator[tuple[list[int], int]]:
    """Group sequences, and give each group the length of an opening that all share and none reads."""
    run: list[int] = []
    opening = 0
    for index in prefix_order(sequences):
        unread = int(positions[index].min())
        shared = min(opening, unread, shared_length(sequences[run[0]], sequences[index])) if run else 0
        # A newcomer joins if it saves more tokens than the shorter opening costs the others.
        if run and shared <= (opening - shared) * (len(run) - 1):
            yield run, opening
            run = []
        opening = shared if run else unread
        run.append(index)
    yield run, opening


def read_plainly(
    model: Any, sequences: Sequence[np.ndarray], positions: Sequence[np.ndarray], layers: Sequence[int]
) -> list[Tensor]:
    """Do what `read_rows` does, one sequence at a time, each from a copy of its opening's cache."""
    cacheable = max(map(len, sequences)) <= rotary_limit(model) and _resumes(model, sequences[0])
    states = {}
    for run, opening in _runs(sequences, positions):
        start = opening if cacheable and len(run) > 1 else 0
        cache = _encode(model, sequences[run[0]][None, :start])[1] if start else None
        for index in run:
            ids = torch.as_tensor(sequences[index][None, start:], dtype=torch.long, device=input_device(model))
            inputs = {"input_ids": ids, "use_cache": start > 0, _cache_argument(model): deepcopy(cache)}
            states[index] = decoder_states(model, torch.as_tensor(positions[index] - start), layers, **inputs)
    return [states[index] for index in range(len(sequences))]


def sample_plainly(model: Any, root: Branch, extend: Extend = extend) -> None:
    """Finish one prompt's replies: the prompt is encoded once, and the cache follows the branches."""
    prompt, branches = root.job.prompt.tolist(), [root]
    states, cache = _encode(model, [prompt])
    while branches := extend(model, branches, states[:, -1]):
        # Past the rotary limit the cached keys belong to other frequencies.
        if cache is None or len(prompt) + len(branches[0].tokens) == rotary_limit(model) + 1:
            states, cache = _encode(model, [prompt + branch.tokens for branch in branches])
        else:
            cache.reorder_cache(torch.tensor([branch.parent for branch in branches], device=states.device))
            states, cache = _encode(model, [branch.tokens[-1:] for branch in branches], cache)
