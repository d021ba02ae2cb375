"""The backend of an OpenAI-compatible server, which is held to the distribution that local weights would give."""

import logging
import math
import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from transformers import AutoConfig

from reflectune.common import UserError
from reflectune.inference.chat import Chat, thinking_error, thinks_unasked
from reflectune.inference.engine.teacher_forcing import ForcedReplies, fitting_chunks
from reflectune.inference.generation import Completion, Finish, Message, Request, after_trace, finish_reply
from reflectune.inference.loading import LanguageModel, from_pretrained
from reflectune.inference.server.checks import PROBE, Probe
from reflectune.inference.server.connection import (
    KINDS,
    Call,
    Connection,
    ContextError,
    Logprobs,
    Reply,
    ServerError,
    UndecodableError,
    body_of,
    read_choice,
)
from reflectune.settings.models import GeneratorSettings

log = logging.getLogger(__name__)


class Server:
    """A `Backend` behind HTTP. It is probed on first use, and a reply that it fails to give is never made up."""

    def __init__(self, settings: GeneratorSettings, chat: Chat) -> None:
        if settings.server is None:
            raise UserError(f"{settings.model} has no server; set server.url.")
        self._settings, self._server, self._chat = settings, settings.server, chat
        self._model = self._server.model or settings.model
        self._connection = Connection(self._server)
        self._probe = Probe(self._send_all, self._server, self._connection.where)
        self._samples_checked = self._warned_of_bytes = False

    def generate(self, requests: Sequence[Request]) -> list[list[Completion]]:
        """Return, for each request, one completion for each of its seeds."""
        if not requests:
            return []
        room = self._settings.thinking_tokens if self._settings.thinking else 0
        requests = [replace(one, max_new_tokens=one.max_new_tokens + room) for one in requests]
        together = self._samples_together
        if not self._samples_checked and any(seed is not None for one in requests for seed in one.seeds):
            self._probe.check_samples(self._settings, self._chat)
            self._samples_checked = True
        wanted = [(row, slot) for row, request in enumerate(requests) for slot in range(len(request.seeds))]
        replies: dict[tuple[int, int], Reply] = {}
        # The first round asks for a set's samples at once. The second tops up, each sample with its own seed.
        # Servers count up from a call's seed, so with two sets in a call, a larger first set would hold the second.
        for grouped in (together, False):
            groups: dict[tuple[int, int | str], list[tuple[int, int]]] = {}
            for row, slot in wanted:
                if (row, slot) not in replies:
                    shares_call = grouped and requests[row].seeds[slot] is not None
                    own_set = requests[row].sets[slot] if requests[row].sets else ""
                    groups.setdefault((row, own_set if shares_call else slot), []).append((row, slot))
            calls = []
            for (row, slot), *others in groups.values():
                seed = requests[row].seeds[slot]
                temperature = 0.0 if seed is None else float(requests[row].temperature)
                calls.append(Call(requests[row], seed, temperature, 1 + len(others)))
            for places, received in zip(groups.values(), self._send_all(calls), strict=True):
                replies.update(zip(places, received, strict=False))
        return [
            [self._completion(replies[row, slot], request) for slot in range(len(request.seeds))]
            for row, request in enumerate(requests)
        ]

    @cached_property
    def supports(self) -> frozenset[str]:
        """What the server turns out to give. Versions differ, so it is asked once."""
        if self._server.kind not in KINDS:
            return frozenset()
        prompt = self._chat.encode(PROBE.messages)
        try:
            replace(self._reader, retry=False).of([*prompt, self._reader.filler], len(prompt))
        except ServerError as error:
            log.warning("Log-probabilities come from local weights, since the server gave none. %s", error)
            return frozenset()
        return frozenset({"logprobs", "next_tokens"})

    def logprobs(self, prompts: Sequence[Sequence[Message]], answers: Sequence[str]) -> list[list[float] | None]:
        """Return the log-probability of each token of each answer."""
        pairs = zip(prompts, answers, strict=True)
        return self._scored([self._forced.encode(prompt, answer.strip()) for prompt, answer in pairs])

    def option_logprobs(self, prompts: Sequence[Sequence[Message]], options: Sequence[str]) -> list[list[float] | None]:
        """Return for each prompt the log-probability of the token that tells each option apart."""
        prefixes = [self._forced.before_options(prompt, options) for prompt in prompts]
        tokens = self._forced.options(options)
        scored = self._scored([([*prefix, token], len(prefix)) for prefix in prefixes for token in tokens])
        rows = (scored[start : start + len(tokens)] for start in range(0, len(scored), len(tokens)))
        return [[one[0] for one in row if one] or None for row in rows]

    def next_tokens(self, prefixes: Sequence[Sequence[int]], min_prob: float) -> list[dict[int, float]]:
        """Return the likely tokens after each prefix, from a top list long enough to hold them all."""

        def likely(prefix: Sequence[int]) -> dict[int, float]:
            if len(prefix) > self._window:
                return {}
            for top in self._reader.longer_tops(list(prefix)):
                found = {token: math.exp(value) for token, value in top.items()}
                if min(1 - sum(found.values()), *found.values()) < min_prob:
                    break
            return {token: probability for token, probability in found.items() if probability >= min_prob}

        return self._connection.each(likely, prefixes)

    def states(self) -> LanguageModel:
        """Refuse: no server shows its layers."""
        raise UserError(f"{self._connection.where} does not show the model's layers; use local weights for that.")

    @cached_property
    def _reader(self) -> Logprobs:
        if self._server.kind not in KINDS:
            raise UserError(f"{self._connection.where} gives no log-probabilities; use vLLM, SGLang or llama.cpp.")
        filler = self._chat.tokenize("a")[-1]
        return KINDS[self._server.kind](self._connection, self._model, len(self._chat.tokenizer), filler)

    @cached_property
    def _forced(self) -> ForcedReplies:
        if thinks_unasked(self._chat, self._reader.of):
            raise thinking_error(self._chat)
        return ForcedReplies(self._chat)

    def _scored(self, encoded: Sequence[tuple[list[int], int]]) -> list[list[float] | None]:
        found: list[list[float] | None] = [None if tokens[start:] else [] for tokens, start in encoded]
        for chunk in fitting_chunks(self._window, [tokens for tokens, _ in encoded], max(1, len(encoded))):
            rows = [row for row in chunk if found[row] is None]
            values = self._connection.each(lambda row: self._reader.of(*encoded[row]), rows)
            for row, own in zip(rows, values, strict=True):
                found[row] = own
        return found

    @cached_property
    def _window(self) -> int:
        """The model's own context length. The server's is a setting, on which no stored result may depend."""
        config = from_pretrained(AutoConfig, self._settings).get_text_config()
        return getattr(config, "max_position_embeddings", None) or sys.maxsize

    def _too_long(self, request: Request) -> bool:
        if request.messages is PROBE.messages:
            return False
        return len(self._chat.encode(request.messages, request.prefill)) + request.max_new_tokens > self._window

    @cached_property
    def _samples_together(self) -> bool:
        self._probe.check_temperature()
        return self._probe.samples_together()

    def _send_all(self, calls: list[Call]) -> list[list[Reply]]:
        return self._connection.each(self._send, calls)

    def _send(self, call: Call) -> list[Reply]:
        too_long = [Reply("", "too_long")] * call.n
        # `transformers serve` refuses a prompt that fills the window, but lets a reply run past its end.
        if self._server.kind == "transformers" and self._too_long(call.request):
            return too_long

        def read(response: Any) -> list[Reply]:
            if response.get("system_fingerprint") == "fp_ollama":
                raise UserError(
                    f"{self._connection.where} is Ollama, whose API cannot turn top-k off, so it cannot sample the "
                    "whole distribution; serve the model with llama-server, and set server.kind: llama.cpp."
                )
            first, *others = map(read_choice, response["choices"])
            written = (response.get("usage") or {}).get("completion_tokens", math.inf)
            if self._server.kind == "llama.cpp" and first.finish == "length" and written < call.request.max_new_tokens:
                raise self._connection.too_small(f"it cut a reply off after {written} tokens")
            return [first, *others]

        body = body_of(call, self._chat, self._server.kind) | {"model": self._model}
        path = "/completions" if "prompt" in body else "/chat/completions"
        try:
            return self._connection.post(path, body, read)
        except ContextError:
            if self._too_long(call.request):
                return too_long
            raise
        except UndecodableError as error:
            if call.request.messages is not PROBE.messages and not self._warned_of_bytes:
                self._warned_of_bytes = True
                log.warning("%s Such samples count as cut off.", error)
            return [Reply("", "length", trace=str(error))]

    def _completion(self, reply: Reply, request: Request) -> Completion:
        if reply.finish == "too_long":
            return Completion("", "too_long")
        text = reply.text
        finish: Finish = reply.finish
        if self._chat.thinking or reply.trace or after_trace(text) is not None:
            unclosed = self._chat.starts_in_trace and not reply.trace and after_trace(text) is None
            if unclosed or (reply.trace and not text.strip()):
                return Completion("", "length")
            answer = finish_reply(text, finish, thinking=not reply.trace)
            text, finish = self._chat.without_special_tokens(answer.text), answer.finish
        # Some servers leave the stop string in the text.
        if stops := [text.index(stop) for stop in request.stop if stop and stop in text]:
            text, finish = text[: min(stops)], "stop"
        return finish_reply(text, finish, thinking=False)
