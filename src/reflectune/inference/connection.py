"""Requests to an OpenAI-compatible server, in each kind's own words, and what is read from its replies."""

import json
import os
import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

import openai

from reflectune.common import UserError
from reflectune.inference.chat import Chat
from reflectune.inference.generation import Finish, Request
from reflectune.settings.models import ServerSettings

T = TypeVar("T")
R = TypeVar("R")

# Each server falls back on its own or the model's sampling defaults unless told not to, and each in its own words.
PLAIN_SAMPLING: dict[str, dict[str, Any]] = {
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
_CONTEXT = re.compile(r"context[ _](length|size|window)|maximum (model|allowed) length|max[-_]model[-_]len", re.I)
_UNKNOWN_FIELD = re.compile(r"(unrecognized request argument|unknown parameter).*(top_k|min_p|_penalty|_kwargs)", re.I)
_PLAIN_HEADERS = {"host", "accept", "accept-encoding", "connection", "content-type", "content-length", "user-agent"}
_IMPOSSIBLE = -9999.0  # vLLM's value for probability 0. llama.cpp's, the lowest float32, would overflow a sum


class ServerError(UserError):
    """A request that failed."""


class ContextError(ServerError):
    """The server had no room for a request, which may be the fault of the others that ran beside it."""


class UndecodableError(ServerError):
    """llama.cpp drew bytes that are no UTF-8, and sent an error in place of them. The same seed does so again."""


def _mark_undecodable(response: Any) -> None:
    """Keep the client from retrying what would fail again."""
    body = response.read().decode(errors="replace") if response.status_code == 500 else ""
    if "Failed to parse" in body and ("\ufffd" in body or "\\ufffd" in body):
        response.headers.update({"x-should-retry": "false", "x-undecodable": "true"})


class Connection:
    """A server's address and key. The client retries time-outs and failing statuses, with growing pauses."""

    def __init__(self, settings: ServerSettings) -> None:
        self.settings, self._key = settings, os.environ.get(settings.api_key_env or "", "").strip()
        self.where = f"The server at {settings.url}"
        if not re.match(r"https?://\S+$", settings.url):
            raise UserError(f"{self.where} has no usable address; write it as http://HOST:PORT/v1.")
        if not (self._key.isascii() and self._key.isprintable()):
            raise UserError(f"{settings.api_key_env} holds characters that no key has; set it again.")
        self._client = openai.OpenAI(
            base_url=settings.url,
            api_key="none",  # the client insists on one
            max_retries=settings.retries,
            timeout=settings.timeout,
            http_client=openai.DefaultHttpxClient(
                event_hooks={"request": [self._sign], "response": [_mark_undecodable]}
            ),
        )
        self.root = str(self._client.base_url).rstrip("/").removesuffix("/v1")  # of the server's own endpoints
        self.adapter_fields = cache(self._adapter_fields)

    def each(self, send: Callable[[T], R], calls: Sequence[T]) -> list[R]:
        """Send calls side by side, and then alone any for which the server had no room."""

        def attempt(call: T) -> R | None:
            with suppress(ContextError):
                return send(call)
            return None

        pool = ThreadPoolExecutor(self.settings.concurrency)
        try:
            results = list(pool.map(attempt, calls))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)  # after an error or Ctrl-C, send nothing more
        return [send(call) if one is None else one for call, one in zip(calls, results, strict=True)]

    def post(self, path: str, body: dict[str, Any], read: Callable[[Any], R]) -> R:
        """Return what `read` makes of the reply's JSON. A reply that it cannot read is asked for again."""
        for _ in range(1 + self.settings.retries):
            try:
                text = self._client.post(path, body=body, cast_to=bytes).decode(errors="replace")
            except openai.APIError as error:
                raise self._failure(error) from None  # the library's error may quote the key
            with suppress(ValueError, LookupError, TypeError, AttributeError):
                return read(json.loads(text))
        is_page = text.lstrip().startswith("<")
        cure = "check that server.url ends as its API does, in /v1" if is_page else "see its log, and run again"
        raise ServerError(f"{self.where} sent no usable reply ({self._quoted(text)}); {cure}.")

    def _adapter_fields(self, model: str) -> dict[str, Any]:
        """Return what makes every endpoint answer from the weights of this name, on a server with adapters."""
        if self.settings.kind == "llama.cpp" and (adapters := self._listed("/lora-adapters", model)):
            # They are on unless turned off, and its cache would hand us their keys from other clients' requests.
            return {"lora": [{"id": one["id"], "scale": 0} for one in adapters], "cache_prompt": False}
        if self.settings.kind == "sglang" and ":" in model:  # BASE:ADAPTER, which its `/generate` does not read
            served = [one["id"] for one in self._listed("/v1/models", model)]
            return {} if model in served else {"lora_path": model.rpartition(":")[2]}
        return {}

    def _listed(self, path: str, model: str) -> list[Any]:
        """Return the entries of a list that the server keeps, or none where it has no such page."""
        try:
            text = self._client.get(self.root + path, cast_to=bytes, options={"params": {"model": model}})
        except openai.APIError as error:
            if getattr(error, "status_code", None) in (404, 405, 501):
                return []
            raise self._failure(error) from None
        with suppress(ValueError, LookupError, TypeError):
            page = json.loads(text)
            return list(page if isinstance(page, list) else page["data"])
        return []

    def too_small(self, said: str) -> ContextError:
        cure = "start it with a larger one (--max-model-len, --context-length or --ctx-size), and run again"
        return ContextError(f"{self.where} has too little context for a request ({said}); {cure}.")

    def _sign(self, request: Any) -> None:
        """Send this server's key alone. The client would add what the OPENAI_ variables hold, which is for OpenAI."""
        for name in set(request.headers) - _PLAIN_HEADERS:
            del request.headers[name]
        if self._key and request.url.netloc == self._client.base_url.netloc:  # and not where it redirects to
            request.headers["Authorization"] = self._key if self._key.startswith("Basic ") else f"Bearer {self._key}"

    def _quoted(self, text: str) -> str:
        text = text.replace(self._key, "[key]") if self._key else text
        return " ".join(text.encode(errors="replace").decode().split())[:300]

    def _failure(self, error: Any) -> ServerError:
        settings, where = self.settings, self.where
        if isinstance(error, openai.APITimeoutError):
            cure = "raise server.timeout or lower server.concurrency"
            return ServerError(f"{where} gave no reply in {settings.timeout:g} s; {cure}.")
        if isinstance(error, openai.APIConnectionError):
            return ServerError(f"{where} cannot be reached; start it, or correct server.url.")
        status, body = error.status_code, str(error.body)
        if status in (401, 403):  # these replies often quote part of the key
            place = settings.api_key_env or "an environment variable, and name that in server.api_key_env"
            return ServerError(f"{where} refused the key, or wants one; put the right one in {place}.")
        said = self._quoted(f"{status}: {body}")  # the error's own message leaves out what FastAPI servers say
        if "x-undecodable" in error.response.headers:
            return UndecodableError(f"{where} drew bytes that are no text ({said}); use a newer build of llama.cpp.")
        if _CONTEXT.search(body):
            return self.too_small(said)
        if status == 400 and _UNKNOWN_FIELD.search(body):
            cure = "check server.kind. OpenAI's own API is not supported, except to rate a log with --server.kind any"
            return ServerError(f"{where} refuses the options for sampling the whole distribution ({said}); {cure}.")
        passing = status in (408, 409, 429) or status >= 500
        cure = "see its log, and run again" if passing else "check server.url, server.model and server.kind"
        return ServerError(f"{where} failed ({said}); {cure}.")


@dataclass(frozen=True)
class Call:
    """One HTTP request, for `n` replies."""

    request: Request
    seed: int | None
    temperature: float
    n: int = 1
    top_k: int | None = None  # only to find out whether the server reads it


@dataclass(frozen=True)
class Reply:
    """One choice as the server sent it."""

    text: str
    finish: Finish
    trace: str | None = None  # where the server has taken the thinking out of the text


def body_of(call: Call, chat: Chat, kind: str) -> dict[str, Any]:
    """Return a request's body, but for the model's name. It has a `prompt` or else `messages`."""
    request = call.request
    extra = PLAIN_SAMPLING[kind] | ({"top_k": call.top_k} if call.top_k else {})
    body: dict[str, Any] = {"temperature": call.temperature, "top_p": 1.0, "max_tokens": request.max_new_tokens}
    if kind == "transformers":
        extra = {"generation_config": json.dumps(extra | {"do_sample": call.temperature > 0})}
    else:
        body |= {"frequency_penalty": 0.0, "presence_penalty": 0.0}
    if call.seed is not None:
        body["seed"] = call.seed % 2**31  # llama.cpp's seeds have 32 bits
    if call.n > 1:
        body["n"] = call.n
    if request.stop and not chat.thinking:  # a stop string must not end a trace
        body["stop"] = list(request.stop)
    if chat.thinking and kind in ("vllm", "sglang"):  # without a reasoning parser, they would drop a trace's marks
        body["skip_special_tokens"] = False
    if request.prefill or (chat.amended and not chat.thinking):
        # Servers continue an open turn differently or not at all, and have the template as it was, so this prompt goes
        # as plain text. They add the tokenizer's opening token themselves, which must not come twice.
        tokenizer = chat.tokenizer
        opening = tokenizer.bos_token if tokenizer.bos_token_id in tokenizer.encode("") else ""
        body["prompt"] = chat.render(request.messages, request.prefill).removeprefix(opening)
    else:
        body["messages"] = chat.prepare(request.messages)
        if options := chat.named_options:  # with Mistral's own tokenizer, vLLM refuses the field
            body["chat_template_kwargs"] = options
    return body | extra


def read_choice(choice: dict[str, Any]) -> Reply:
    """Read a choice of either endpoint. Raises where the server gave it up, or sent no text."""
    finish, message = choice["finish_reason"], choice.get("message") or {"content": choice["text"]}
    content, trace = message.get("content"), message.get("reasoning_content") or message.get("reasoning") or None
    if isinstance(content, list):
        trace = trace or next((str(part) for part in content if part["type"] in ("thinking", "reasoning")), None)
        content = "".join(part["text"] for part in content if part["type"] == "text") if content else None
    if finish not in ("stop", "length") or (content is None and trace is None):
        raise ValueError("no reply")
    # JSON can hold half of a surrogate pair, which no file can.
    text = ("" if content is None else content).encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return Reply(text, finish, None if trace is None else str(trace))


def read_logprobs(connection: Connection, model: str, chat: Chat, tokens: list[int], start: int) -> list[float]:
    """Return the raw log-probability of each token from index `start` on."""
    kind, places = connection.settings.kind, range(start, len(tokens))

    def echoed(reply: Any) -> list[float]:
        return [float(reply["choices"][0]["logprobs"]["token_logprobs"][place]) for place in places]

    def generated(reply: Any) -> list[float]:
        entries = reply["meta_info"]["input_token_logprobs"][start - len(tokens) :]
        if [entry[1] for entry in entries] != tokens[start:]:
            raise ValueError("other tokens")
        return [float(entry[0]) for entry in entries]

    if kind == "vllm":
        body = {"model": model, "prompt": tokens, "echo": True, "logprobs": 1, "max_tokens": 0}
        values = connection.post("/completions", body, echoed)
    elif kind == "sglang":  # its values come after the temperature, and its first entry has none
        sampling = {"max_new_tokens": 0, "temperature": 1.0, "repetition_penalty": 1.0}
        body = {"input_ids": tokens, "sampling_params": sampling, "return_logprob": True}
        body |= {"logprob_start_len": start - 1, **connection.adapter_fields(model)}
        values = connection.post(connection.root + "/generate", body, generated)
    else:
        values = [_llama_logprob(connection, model, chat, tokens[:place], tokens[place]) for place in places]
    return [max(value, _IMPOSSIBLE) for value in values]


def _llama_logprob(connection: Connection, model: str, chat: Chat, prefix: list[int], token: int) -> float:
    """llama.cpp gives no values for a prompt. So a bias makes it draw the token, and it reports the unbiased value."""

    def read(reply: Any) -> dict[int, float]:
        logprobs = reply["choices"][0]["logprobs"]
        entries = [logprobs["content"][0], *logprobs["content"][0]["top_logprobs"]] if logprobs else []
        return {entry["id"]: float(entry["logprob"]) for entry in entries}

    # A token that is part of a character comes without its value. Then plain text is drawn, with ever longer top lists.
    size, filler = len(chat.tokenizer), chat.tokenize("a")[-1]
    counts = [count for count in (20, 200, 2_000, 20_000) if count < size]
    for drawn, count in [(token, 1), *((filler, count) for count in [*counts, size])]:
        body = {"model": model, "prompt": prefix, "logprobs": count, "max_tokens": 1, "temperature": 0}
        body |= {"logit_bias": [[drawn, 1000]], **connection.adapter_fields(model)}
        with suppress(UndecodableError) if drawn == token else nullcontext():
            if token in (found := connection.post("/completions", body, read)):
                return found[token]
    if not found:  # not even plain text has a value
        raise ServerError(f"{connection.where} lists no log-probabilities.")
    return _IMPOSSIBLE
