"""Any OpenAI-compatible chat endpoint, as it is served: with its own template, top-k and filters.

It is sent a model's name, messages, a temperature and a token limit, and nothing else. So Ollama and closed APIs will
do, and their samples describe the service, not the weights. Training needs the weights' own: see `server.py`.
"""

import re
import threading
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Literal, NoReturn

from reflectune.common import UserError
from reflectune.inference.connection import Connection, ServerError, UndecodableError, read_choice
from reflectune.inference.generation import Completion, Request, finish_reply
from reflectune.inference.server import PROBE
from reflectune.settings.models import ServerSettings

_PROBES = 12  # equal replies to the probe, after which a server is taken not to sample
_UNIQUE_ID = 20  # characters. Ollama draws its ids from a thousand numbers
_MOST_CUT_OFF = 0.1  # of a question's samples
_ENDS = ("eos", "end_turn", "stop_sequence")  # other words for "stop"
_REFUSED = re.compile(r"Unsupported (?:parameter|value): \W*(max_tokens|temperature)\b")  # by OpenAI's reasoning models


class ChatServerSettings(ServerSettings):
    """A server of which nothing is known but that it answers chats."""

    kind: Literal["any"] = "any"  # type: ignore[assignment]


class ChatServer:
    """A `Backend` that only generates. It raises rather than hand on samples that would give a wrong share."""

    supports = frozenset[str]()

    def __init__(self, model: str, settings: ServerSettings) -> None:
        self._model, self._connection = settings.model or model, Connection(settings)
        self._where, self._slots = self._connection.where, threading.Semaphore(settings.concurrency)
        self._left_out: set[str] = set()  # the fields that it cannot work with

    def generate(self, requests: Sequence[Request]) -> list[list[Completion]]:
        has_ids = any(seed is not None for one in requests for seed in one.seeds) and self._probed_ids
        # Seeds are not sent, and neither is `n`: servers refuse both, or give all choices one seed.
        calls = [replace(one, temperature=0) if seed is None else one for one in requests for seed in one.seeds]
        received, found = iter(self._connection.each(self._send, calls)), []
        for request in requests:
            replies = [next(received) for _ in request.seeds]
            found.append([reply for reply, _ in replies])
            if None in request.seeds:
                continue
            ids = [name for _, name in replies if has_ids and len(name) >= _UNIQUE_ID]
            if len(set(ids)) < len(ids):
                raise ServerError(f"{self._where} sent one reply twice, under one id; turn its cache off.")
            if (cut := sum(reply.finish != "stop" for reply in found[-1])) > _MOST_CUT_OFF * len(replies):
                raise ServerError(
                    f"{self._where} cut off {cut} of {len(replies)} samples, which then have no final answer; "
                    f"raise max_new_tokens ({request.max_new_tokens}), or the server's own limit and context length."
                )
        return found

    @cached_property
    def _probed_ids(self) -> bool:
        """Refuse a server that does not sample, and tell whether each reply has an id of its own.

        The probes go one after another, since requests that come together would all miss a cache.
        """
        first, first_id = self._send(PROBE)
        for _ in range(_PROBES - 1):
            reply, name = self._send(PROBE)
            if reply != first:
                return name != first_id
        raise ServerError(
            f"{self._where} gave one reply {_PROBES} times at temperature 1, so every share would be 100%; "
            "turn off its cache of replies and any fixed seed, and let requests set the temperature."
        )

    def _send(self, request: Request) -> tuple[Completion, str]:
        """Return one reply, and its id."""
        body = {"temperature": request.temperature, "max_tokens": request.max_new_tokens}
        # A model that takes no temperature samples at 1, and any of its replies must do for the greedy one.
        optional = {"max_tokens", "temperature"} if request.temperature in (0, 1) else {"max_tokens"}
        body = {name: value for name, value in body.items() if name not in self._left_out & optional}
        chat = {"model": self._model, "messages": list(request.messages)}
        try:
            with self._slots:
                if request.watch and not request.watch("", None):
                    return Completion("", "length"), ""
                reply, thought, name = self._connection.post("/chat/completions", chat | body, self._read)
        except UndecodableError:
            return Completion("", "length"), ""
        except ServerError as error:
            if not (refused := _REFUSED.search(str(error))) or refused[1] not in optional & body.keys():
                raise
            self._left_out.add(refused[1])
            return self._send(request)
        if thought and reply.finish == "length" and "max_tokens" in body:  # our limits leave no room for a trace
            self._left_out.add("max_tokens")
            return self._send(request)
        if cuts := [reply.text.index(stop) for stop in request.stop if stop in reply.text]:
            reply = Completion(reply.text[: min(cuts)].strip(), "stop")
        return reply, name

    def _read(self, response: Any) -> tuple[Completion, bool, str]:
        """Return a reply, whether the model may have thought first, and the id.

        A reply that was withheld is not asked for again, as that would pick those that pass.
        """
        choice = response["choices"][0]
        if choice["finish_reason"] == "content_filter" or choice["message"].get("refusal"):
            raise ServerError(f"{self._where} withheld a reply by its content filter; reword the messages.")
        finish = "stop" if choice["finish_reason"] in _ENDS else choice["finish_reason"]
        content = choice["message"].get("content") or ""
        sent = read_choice({"finish_reason": finish, "message": choice["message"] | {"content": content}})
        reply = finish_reply(sent.text, sent.finish, thinking=False)
        if reply == Completion("", "stop"):
            raise ServerError(f"{self._where} sent an empty reply; see its log, and run again.")
        thought = bool(sent.trace) or not reply.text or reply.text != sent.text.strip()
        return reply, thought, str(response.get("id") or "")

    def _unsupported(self, *_: Any, **__: Any) -> NoReturn:
        raise UserError(f"{self._where} is asked only for replies; use local weights for that.")

    logprobs = option_logprobs = states = _unsupported
