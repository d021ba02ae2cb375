"""Replies in the making: how a token is drawn, how samples share a branch until they differ, and when they end."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from reflectune.errors import UserError
from reflectune.inference.chat import Chat
from reflectune.inference.generation import Completion, Finish, Request
from reflectune.inference.parts import float32_logits
from reflectune.inference.traces import TraceReader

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
        elif not request.stop:
            return None
        # Stop strings are for the reply: they end neither a trace nor the blank lines after it.
        if (text := self._traces.read(tokens, ended=finish == "stop")) is None:
            return Completion("", "length") if finish else None
        if cuts := [text.index(stop) for stop in request.stop if stop and stop in text]:
            text, finish = text[: min(cuts)], "stop"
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
