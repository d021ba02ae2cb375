"""Generate through an OpenAI-compatible server, from the same distribution as local weights would give."""

import json
import os
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import openai
from openai.types import Completion as TextCompletion
from openai.types.chat import ChatCompletion
from transformers import AutoConfig

from reflectune.errors import UserError
from reflectune.inference.chat import Chat
from reflectune.inference.generation import Completion, Finish, Request, finish_reply
from reflectune.inference.loading import from_pretrained
from reflectune.settings.models import GeneratorSettings

# Each server falls back on its own or the model's sampling defaults unless told not to, and each in its own words.
_PLAIN_SAMPLING: dict[str, dict[str, Any]] = {
    "vllm": {"top_k": -1, "min_p": 0.0, "repetition_penalty": 1.0},
    "sglang": {"top_k": -1, "min_p": 0.0, "repetition_penalty": 1.0},
    "llama.cpp": {
        "top_k": 0,
        "min_p": 0.0,
        "typical_p": 1.0,
        "top_n_sigma": -1.0,
        "xtc_probability": 0.0,
        "repeat_penalty": 1.0,
        "dry_multiplier": 0.0,
        "dynatemp_range": 0.0,
        "mirostat": 0,
    },
    # A null would leave the model's own value in force.
    "transformers": {
        "top_k": 0,
        "min_p": 0.0,
        "typical_p": 1.0,
        "epsilon_cutoff": 0.0,
        "eta_cutoff": 0.0,
        "repetition_penalty": 1.0,
        "no_repeat_ngram_size": 0,
        "num_beams": 1,
    },
}
_TOO_LONG = re.compile(r"context (length|size)|maximum (model|allowed) length|max[-_]model[-_]len", re.IGNORECASE)
_PROBE = Request([{"role": "user", "content": "Make up five strange words. Write nothing else."}], max_new_tokens=16)
_PROBE_SEEDS = range(1, 7)


@dataclass(frozen=True)
class _Call:
    """One HTTP request, for `n` replies."""

    request: Request
    seed: int | None
    temperature: float
    n: int = 1


@dataclass(frozen=True)
class _Reply:
    text: str
    finish: Finish
    trace: str = ""  # where the server has taken the thinking out of the text


def _window_of(settings: GeneratorSettings) -> int | None:
    config = from_pretrained(AutoConfig, settings).get_text_config()
    return getattr(config, "max_position_embeddings", None)


class Server:
    """A `Generator` behind HTTP. Its first use checks that the server obeys the temperature."""

    supports: frozenset[str] = frozenset()

    def __init__(self, settings: GeneratorSettings, chat: Chat) -> None:
        if settings.server is None:
            raise UserError(f"{settings.model} has no server; set server.url.")
        self._server, self._chat = settings.server, chat
        self._room = settings.thinking_tokens if settings.thinking else 0
        self._model = self._server.model or settings.model
        self._key = os.environ.get(self._server.api_key_env, "").strip()
        self._where = "The server at " + re.sub(r"(?<=//)[^/]*@|\?.*", "", self._server.url)
        if not re.match(r"https?://\S+$", self._server.url):
            raise UserError(f"{self._where} has no usable address; write it as http://HOST:PORT/v1.")
        if not (self._key.isascii() and self._key.isprintable()):
            raise UserError(f"{self._server.api_key_env} holds characters that no key has; set it again.")
        # `transformers serve` refuses a prompt that fills the window, but lets a reply run past its end.
        self._window = _window_of(settings) if self._server.kind == "transformers" else None
        self._client = openai.OpenAI(
            base_url=self._server.url,
            api_key=self._key or "none",  # the client insists on one, though most local servers want none
            max_retries=self._server.retries,
            timeout=self._server.timeout,
        )

    def generate(self, requests: Sequence[Request]) -> list[list[Completion]]:
        """Return, for each request, one completion for each of its seeds."""
        if not requests:
            return []
        requests = [replace(one, max_new_tokens=one.max_new_tokens + self._room) for one in requests]
        together = self._samples_together
        wanted = [(row, slot) for row, request in enumerate(requests) for slot in range(len(request.seeds))]
        replies: dict[tuple[int, int], _Reply] = {}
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
                calls.append(_Call(requests[row], seed, 0.0 if seed is None else 1.0, 1 + len(others)))
            for places, received in zip(groups.values(), self._send_all(calls), strict=True):
                replies.update(zip(places, received, strict=False))
        return [
            [self._completion(replies[row, slot], request) for slot in range(len(request.seeds))]
            for row, request in enumerate(requests)
        ]

    @cached_property
    def _samples_together(self) -> bool:
        """Refuse a server that ignores the temperature, and tell whether `n` gives samples that differ."""

        def distinct(calls: list[_Call]) -> int:
            received = [reply for replies in self._send_all(calls) for reply in replies]
            return len({reply.trace + reply.text for reply in received})

        cure = f"check that server.kind ({self._server.kind}) is right, and that it lets requests set the sampling"
        # At temperature 2 even a very sure model varies.
        if distinct([_Call(_PROBE, seed, 2.0) for seed in _PROBE_SEEDS]) == 1:
            raise UserError(f"{self._where} ignores the temperature and always gives one reply; {cure}.")
        # Batching moves logits a little, so greedy replies may differ, but not most of them.
        if distinct([_Call(_PROBE, seed, 0.0) for seed in _PROBE_SEEDS]) > len(_PROBE_SEEDS) / 2:
            raise UserError(f"{self._where} ignores the temperature and samples at 0; {cure}.")
        # llama.cpp refuses an `n` above its number of slots. Other servers may ignore `n`, or give all one seed.
        return self._server.kind != "llama.cpp" and distinct([_Call(_PROBE, 1, 2.0, len(_PROBE_SEEDS))]) > 1

    def _send_all(self, calls: list[_Call]) -> list[list[_Reply]]:
        pool = ThreadPoolExecutor(self._server.concurrency)
        try:
            return list(pool.map(self._send, calls))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)  # after an error or Ctrl-C, send nothing more

    def _send(self, call: _Call) -> list[_Reply]:
        request, raw = call.request, bool(call.request.prefill)
        if self._window and request is not _PROBE:
            length = len(self._chat.encode(request.messages, request.prefill)) + request.max_new_tokens
            if length > self._window:
                return [_Reply("", "too_long")] * call.n
        path, kind = ("/completions", TextCompletion) if raw else ("/chat/completions", ChatCompletion)
        try:
            response = self._client.post(path, body=self._body(call), cast_to=kind)
        except openai.APIError as error:
            if request is not _PROBE and _TOO_LONG.search(str(error.body)):
                return [_Reply("", "too_long")] * call.n
            raise self._failure(error) from None  # the library's error may quote the key
        except json.JSONDecodeError:
            response = None
        if not getattr(response, "choices", None):
            raise UserError(f"{self._where} sent no completion; check that server.url ends as its API does, in /v1.")
        return [self._read(choice, raw=raw) for choice in response.choices]

    def _body(self, call: _Call) -> dict[str, Any]:
        request, kind = call.request, self._server.kind
        extra = dict(_PLAIN_SAMPLING[kind])
        body: dict[str, Any] = {"model": self._model, "temperature": call.temperature, "top_p": 1.0}
        body["max_tokens"] = request.max_new_tokens
        if kind == "transformers":
            extra = {"generation_config": json.dumps(extra | {"do_sample": call.temperature > 0})}
        else:
            body |= {"frequency_penalty": 0.0, "presence_penalty": 0.0}
        if call.seed is not None:
            body["seed"] = call.seed % 2**31  # llama.cpp's seeds have 32 bits
        if call.n > 1:
            body["n"] = call.n
        if request.stop and not self._chat.thinking:  # a stop string must not end a trace
            body["stop"] = list(request.stop)
        if request.prefill:
            # Servers continue an open turn differently or not at all, so this prompt goes as plain text. They add the
            # tokenizer's opening token themselves, which must not come twice.
            tokenizer = self._chat.tokenizer
            opening = tokenizer.bos_token if tokenizer.bos_token_id in tokenizer.encode("") else ""
            body["prompt"] = self._chat.render(request.messages, request.prefill).removeprefix(opening)
        else:
            body["messages"] = self._chat.prepare(request.messages)
            extra["chat_template_kwargs"] = self._chat.template_options
        return body | extra

    @staticmethod
    def _read(choice: Any, *, raw: bool) -> _Reply:
        finish: Finish = "stop" if choice.finish_reason == "stop" else "length"  # an aborted reply is cut off too
        if raw:
            return _Reply(choice.text or "", finish)
        message = choice.message
        trace = getattr(message, "reasoning_content", None) or getattr(message, "reasoning", None)
        return _Reply(message.content or "", finish, trace or "")

    def _completion(self, reply: _Reply, request: Request) -> Completion:
        if reply.finish == "too_long":
            return Completion("", "too_long")
        text = reply.text
        finish: Finish = reply.finish
        if self._chat.thinking or reply.trace:
            answer = finish_reply(text, finish, thinking=not reply.trace)
            text, finish = answer.text, answer.finish
        # Some servers leave the stop string in the text.
        if stops := [text.index(stop) for stop in request.stop if stop and stop in text]:
            text, finish = text[: min(stops)], "stop"
        return finish_reply(text, finish, thinking=False)

    def _failure(self, error: Any) -> UserError:
        if isinstance(error, openai.APITimeoutError):
            cure = "raise server.timeout or lower server.concurrency"
            return UserError(f"{self._where} gave no reply in {self._server.timeout:g} s; {cure}.")
        if isinstance(error, openai.APIConnectionError):
            return UserError(f"{self._where} cannot be reached; start it, or correct server.url.")
        status = getattr(error, "status_code", None)
        if status in (401, 403):  # these replies often quote part of the key
            return UserError(f"{self._where} refused the key; put the right one in {self._server.api_key_env}.")
        said = f"{status}: {error.body}"  # the error's own message leaves out what FastAPI servers say
        said = " ".join((said.replace(self._key, "[key]") if self._key else said).split())[:300]
        passing = status is None or status == 429 or status >= 500
        cure = "see its log, and run again" if passing else "check server.url, server.model and server.kind"
        return UserError(f"{self._where} failed ({said}); {cure}.")
