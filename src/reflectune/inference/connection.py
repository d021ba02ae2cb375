"""Requests to a server: what is worth another try, and one line for what is not."""

import json
import os
import re
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import openai

from reflectune.errors import UserError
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
