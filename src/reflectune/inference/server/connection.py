"""Requests to an OpenAI-compatible server, and the text and log-probabilities in its replies."""

import json
import os
import re
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

import openai

from reflectune.common import UserError
from reflectune.inference.chat import Chat
from reflectune.inference.generation import Finish, Request
from reflectune.settings.models import ServerSettings

T = TypeVar("T")
R = TypeVar("R")

_CONTEXT = re.compile(r"context[ _](length|size|window)|maximum (model|allowed) length|max[-_]model[-_]len", re.I)
_UNKNOWN_FIELD = re.compile(r"(unrecognized request argument|unknown parameter).*(top_k|min_p|_penalty|_kwargs)", re.I)
_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 60.0  # seconds; each pause is twice the last


class ServerError(UserError):
    """A request that failed. `passing`: the same request may well succeed."""

    def __init__(self, message: str, *, passing: bool = False, wait: float | None = None) -> None:
        super().__init__(message)
        self.passing, self.wait = passing, wait


class ContextError(ServerError):
    """The server had no room for a request, which may be the fault of the others that ran beside it."""


class UndecodableError(ServerError):
    """llama.cpp drew bytes that are no UTF-8, and sent an error in place of them. The same seed does so again."""


class Connection:
    """A server's address and key. Retries are made here, since the client's own look only at the status."""

    def __init__(self, settings: ServerSettings) -> None:
        self._settings, self._thread = settings, threading.local()
        self._key = os.environ.get(settings.api_key_env, "").strip()
        self.where = "The server at " + re.sub(r"(?<=//)[^/]*@|\?.*", "", settings.url)
        if not re.match(r"https?://\S+$", settings.url):
            raise UserError(f"{self.where} has no usable address; write it as http://HOST:PORT/v1.")
        if not (self._key.isascii() and self._key.isprintable()):
            raise UserError(f"{settings.api_key_env} holds characters that no key has; set it again.")
        key = self._key or "none"  # the client insists on one, though most local servers want none
        self._client = openai.OpenAI(base_url=settings.url, api_key=key, max_retries=0, timeout=settings.timeout)

    def each(self, send: Callable[[T], R], calls: Sequence[T]) -> list[R]:
        """Send calls side by side, and then, alone and with retries, any for which the server had no room."""

        def attempt(call: T) -> R | ContextError:
            self._thread.in_pool = True
            try:
                return send(call)
            except ContextError as error:
                if not error.passing:
                    raise
                return error

        pool = ThreadPoolExecutor(self._settings.concurrency)
        try:
            results = list(pool.map(attempt, calls))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)  # after an error or Ctrl-C, send nothing more
        return [send(call) if isinstance(one, ContextError) else one for call, one in zip(calls, results, strict=True)]

    def post(self, path: str, body: dict[str, Any], read: Callable[[Any], R], *, retry: bool = True) -> R:
        """Return what `read` makes of the reply's JSON. A reply that it cannot read counts as a passing failure."""
        attempt = 0
        while True:
            try:
                return self._post_once(path, body, read)
            except ServerError as error:
                crowded = isinstance(error, ContextError) and getattr(self._thread, "in_pool", False)
                if crowded or attempt == self._settings.retries or not (retry and error.passing):
                    raise
                time.sleep(min(_FIRST_PAUSE * 2**attempt if error.wait is None else error.wait, _LONGEST_PAUSE))
            attempt += 1

    def beside_api(self, path: str) -> str:
        """Return the address of one of the server's own endpoints, which are not under /v1."""
        return str(self._client.base_url).rstrip("/").removesuffix("/v1") + path

    def too_small(self, said: str, *, passing: bool = False, wait: float | None = None) -> ContextError:
        """Say that the server's context is too small."""
        cure = "start it with a larger one (--max-model-len, --context-length or --ctx-size), and run again"
        message = f"{self.where} has too little context for a request ({said}); {cure}."
        return ContextError(message, passing=passing, wait=wait)

    def _post_once(self, path: str, body: dict[str, Any], read: Callable[[Any], R]) -> R:
        try:
            text = self._client.post(path, body=body, cast_to=bytes).decode(errors="replace")
        except openai.APIError as error:
            raise self._failure(error) from None  # the library's error may quote the key
        try:
            return read(json.loads(text))
        except (ValueError, LookupError, TypeError, AttributeError):
            is_page = text.lstrip().startswith("<")
            cure = "check that server.url ends as its API does, in /v1" if is_page else "see its log, and run again"
            message = f"{self.where} sent no usable reply ({self._quoted(text)}); {cure}."
            raise ServerError(message, passing=not is_page) from None

    def _quoted(self, text: str) -> str:
        text = text.replace(self._key, "[key]") if self._key else text
        return " ".join(text.encode(errors="replace").decode().split())[:300]

    def _failure(self, error: Any) -> ServerError:
        settings, where = self._settings, self.where
        if isinstance(error, openai.APITimeoutError):
            cure = "raise server.timeout or lower server.concurrency"
            return ServerError(f"{where} gave no reply in {settings.timeout:g} s; {cure}.", passing=True)
        if isinstance(error, openai.APIConnectionError):
            return ServerError(f"{where} cannot be reached; start it, or correct server.url.", passing=True)
        status, body, wait = error.status_code, str(error.body), _asked_pause(error.response.headers)
        if status in (401, 403):  # these replies often quote part of the key
            return ServerError(f"{where} refused the key; put the right one in {settings.api_key_env}.")
        said = self._quoted(f"{status}: {body}")  # the error's own message leaves out what FastAPI servers say
        if status == 500 and "\ufffd" in body and "Failed to parse" in body:
            return UndecodableError(f"{where} drew bytes that are no text ({said}); use a newer build of llama.cpp.")
        if _CONTEXT.search(body):
            # Only llama.cpp's own type says that the request could not fit even alone.
            return self.too_small(said, passing="exceed_context_size_error" not in body, wait=wait)
        if status == 400 and _UNKNOWN_FIELD.search(body):
            return ServerError(
                f"{where} refuses the options that make it sample the whole distribution ({said}); "
                "check server.kind. OpenAI's own API is not supported."
            )
        passing = status in (408, 409, 429) or status >= 500
        cure = "see its log, and run again" if passing else "check server.url, server.model and server.kind"
        return ServerError(f"{where} failed ({said}); {cure}.", passing=passing, wait=wait)


def _asked_pause(headers: Any) -> float | None:
    for name, unit in (("retry-after-ms", 1e-3), ("retry-after", 1)):
        if re.fullmatch(r"\d+(\.\d+)?", value := headers.get(name, "")):
            return float(value) * unit
    return None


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


_IMPOSSIBLE = -9999.0  # vLLM's value for probability 0. llama.cpp's, the lowest float32, would overflow a sum
_FIRST_TOP = 20  # all that vLLM allows unless told otherwise


@dataclass(frozen=True)
class Logprobs:
    """Reads a server's raw log-probabilities. Subclasses know one kind's requests."""

    connection: Connection
    model: str
    vocabulary: int
    filler: int  # a token of plain text, to be drawn where only the top list is wanted
    retry: bool = True

    def of(self, tokens: list[int], start: int) -> list[float]:
        """Return the log-probability of each token from index `start` on."""
        raise NotImplementedError

    def top(self, prefix: list[int], count: int) -> dict[int, float]:
        """Return the likeliest next tokens, with their log-probabilities."""
        raise NotImplementedError

    def longer_tops(self, prefix: list[int]) -> Iterator[dict[int, float]]:
        """Yield ever longer top lists. None exceeds the vocabulary, which has crashed SGLang."""
        count = _FIRST_TOP
        while count < self.vocabulary:
            yield self.top(prefix, count)
            count *= 10
        yield self.top(prefix, self.vocabulary)

    def _post(self, path: str, body: dict[str, Any], read: Callable[[Any], R]) -> R:
        return self.connection.post(path, body, read, retry=self.retry)


def _value(logprob: float) -> float:
    return max(float(logprob), _IMPOSSIBLE)


class Vllm(Logprobs):
    """Scores a prompt by echoing it."""

    def of(self, tokens: list[int], start: int) -> list[float]:
        def read(reply: Any) -> list[float]:
            values = reply["choices"][0]["logprobs"]["token_logprobs"]
            return [_value(values[index]) for index in range(start, len(tokens))]

        body = {"model": self.model, "prompt": tokens, "echo": True, "logprobs": 1, "max_tokens": 0}
        return self._post("/completions", body, read)

    def top(self, prefix: list[int], count: int) -> dict[int, float]:
        def read(reply: Any) -> dict[int, float]:
            listed = reply["choices"][0]["logprobs"]["top_logprobs"][0]
            return {int(name.split("token_id:")[1]): _value(value) for name, value in listed.items()}

        body = {"model": self.model, "prompt": prefix, "logprobs": count, "max_tokens": 1, "temperature": 0}
        try:
            return self._post("/completions", body | {"return_tokens_as_token_ids": True}, read)
        except ServerError as error:
            if count > _FIRST_TOP and not error.passing:
                message = f"{self.connection.where} does not list {count} tokens; start it with --max-logprobs -1."
                raise ServerError(message) from None
            raise


class Sglang(Logprobs):
    """Uses the server's own /generate. Its values come after the temperature, which must therefore be 1."""

    def of(self, tokens: list[int], start: int) -> list[float]:
        def read(reply: Any) -> list[float]:
            entries = reply["meta_info"]["input_token_logprobs"][start - len(tokens) :]
            if [entry[1] for entry in entries] != tokens[start:]:
                raise ValueError("other tokens")
            return [_value(entry[0]) for entry in entries]

        return self._generate(tokens, 0, read, logprob_start_len=start - 1)  # the first entry has no value

    def top(self, prefix: list[int], count: int) -> dict[int, float]:
        def read(reply: Any) -> dict[int, float]:
            return {entry[1]: _value(entry[0]) for entry in reply["meta_info"]["output_top_logprobs"][0]}

        return self._generate(prefix, 1, read, top_logprobs_num=count)

    def _generate(self, tokens: list[int], new_tokens: int, read: Callable[[Any], R], **options: int) -> R:
        sampling = {"max_new_tokens": new_tokens, "temperature": 1.0, "repetition_penalty": 1.0}
        body = {"input_ids": tokens, "sampling_params": sampling, "return_logprob": True, **options}
        return self._post(self.connection.beside_api("/generate"), body, read)


class LlamaCpp(Logprobs):
    """Gives no values for a prompt. So a bias makes it draw each token in turn; it reports the unbiased value."""

    def of(self, tokens: list[int], start: int) -> list[float]:
        return [self._next(tokens[:index], tokens[index]) for index in range(start, len(tokens))]

    def top(self, prefix: list[int], count: int) -> dict[int, float]:
        def read(logprobs: Any) -> dict[int, float]:
            return {entry["id"]: _value(entry["logprob"]) for entry in logprobs["content"][0]["top_logprobs"]}

        return self._draw(prefix, self.filler, count, read)

    def _next(self, prefix: list[int], token: int) -> float:
        def read(logprobs: Any) -> float | None:
            entry = logprobs and logprobs["content"][0]
            return _value(entry["logprob"]) if entry and entry["id"] == token else None

        try:
            value = self._draw(prefix, token, 1, read)
        except UndecodableError:
            value = None
        if value is None:  # a token that is part of a character comes without its value
            return next((top[token] for top in self.longer_tops(prefix) if token in top), _IMPOSSIBLE)
        return value

    def _draw(self, prefix: list[int], token: int, count: int, read: Callable[[Any], R]) -> R:
        body = {"model": self.model, "prompt": prefix, "logprobs": count, "max_tokens": 1, "temperature": 0}
        body["logit_bias"] = [[token, 1000]]
        return self._post("/completions", body, lambda reply: read(reply["choices"][0]["logprobs"]))


KINDS: dict[str, type[Logprobs]] = {"vllm": Vllm, "sglang": Sglang, "llama.cpp": LlamaCpp}
