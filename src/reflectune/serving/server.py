"""An OpenAI-compatible endpoint over a loaded model.

A request goes through two batches. In the first its answer is written, and it leaves as soon as that ends; in the
second the doubt is worked out. Each batch has a thread, and the threads take turns at the model between two tokens. So
a short answer never waits for the end of a long one, and a row stops once its client has left.
"""

import asyncio
import ipaddress
import json
import logging
import secrets
import threading
import time
import uuid
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Annotated, Any
from urllib.parse import urlsplit

import uvicorn
from fastapi import Depends, FastAPI, Request
from fastapi.responses import JSONResponse, Response, StreamingResponse
from pydantic import BaseModel, Field, ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from reflectune.common import UserError, first_line
from reflectune.inference.connection import ContextError, ServerError
from reflectune.inference.generation import Completion, Finish
from reflectune.serving.asking import Reflector
from reflectune.serving.replies import Query, Reply, chat_question, read_outputs

log = logging.getLogger(__name__)

MOST_BYTES = 2**20
MOST_TOKENS = 2048  # of an answer: a batch sets memory aside for each row's limit
BODY_SECONDS = 10  # uvicorn has no time-out for a body
SHUTDOWN_SECONDS = 10
_SMALL_BODY = 2**16  # what uvicorn buffers for any connection
_SPARE_CONNECTIONS = 1024  # uvicorn counts idle ones too, so a tight limit would let them lock everyone out
_STRETCH, _CUT_TOKENS = 4096, 8  # characters that are tokenized at a time, and the tokens that a cut may add
# Options that would change a reply and are not built, with the values that ask for nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(["n", "best_of", "add_generation_prompt"], (1,)),
    **dict.fromkeys(["logprobs", "top_logprobs", "echo", "continue_final_message", "ignore_eos", "min_tokens"], (0,)),
    **dict.fromkeys(["tools", "functions", "logit_bias", "stop_token_ids", "structured_outputs"], ([], {})),
    **dict.fromkeys(["tool_choice", "function_call"], ("none", "auto")),
    **dict.fromkeys(["audio", "web_search_options", "grammar", "json_schema"], ()),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
}


class ApiError(Exception):
    """A refusal, with its HTTP status."""

    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code = status, code
        kinds = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 502: "server_error"}
        kind = kinds.get(status, "invalid_request_error")
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


class _StreamOptions(BaseModel, strict=True):
    include_usage: bool | None = None


class _ChatRequest(BaseModel, strict=True, extra="allow"):
    """The fields that are read. `model` is not: a server has one."""

    messages: list[dict[str, Any]] = Field(max_length=2048)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    stop: str | Annotated[list[str], Field(max_length=4)] | None = None
    temperature: float | None = Field(None, ge=0, le=2)
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None


class _Row:
    """A request on its way through the batches. Their threads `tell` it the text so far, and then how it came out."""

    def __init__(self, query: Query, gone: asyncio.Task[None]) -> None:
        self.query, self.gone = query, gone
        self.news = asyncio.Queue[str | Reply | Exception]()
        gone.add_done_callback(lambda _: self.news.put_nowait(ClientDisconnect()))

    def tell(self, news: str | Reply | Exception) -> None:
        self.gone.get_loop().call_soon_threadsafe(self.news.put_nowait, news)


_Stage = Callable[[Sequence[_Row]], None]


class _Scheduler:
    """Gathers rows into batches. A lone row never waits for company: those that come until its turn join it."""

    def __init__(self, reflector: Reflector, outputs: Sequence[str], size: int, most: int) -> None:
        self._reflector, self._outputs, self._size = reflector, read_outputs(outputs), size
        reflector.rater(self._outputs)  # a confidence that cannot be measured stops the start, not every request
        self._waiting, self._lock = defaultdict[_Stage, deque[list[_Row]]](deque), threading.Lock()
        self._threads = ThreadPoolExecutor(2 * most)

    def submit(self, row: _Row, stage: _Stage | None = None) -> None:
        stage = stage or self._answer
        with self._lock:
            if not (batches := self._waiting[stage]) or len(batches[-1]) == self._size:
                batches.append([])
                self._threads.submit(self._run, stage)
            batches[-1].append(row)

    def _run(self, stage: _Stage) -> None:
        with self._reflector.turns:
            with self._lock:
                rows = self._waiting[stage].popleft()
            self._settle(stage, rows)

    def _settle(self, stage: _Stage, rows: Sequence[_Row]) -> None:
        if not (rows := [row for row in rows if not row.gone.done()]):
            return
        try:
            stage(rows)
            return
        except Exception as error:
            if len(rows) == 1:
                rows[0].tell(error)
                return
        # So that only the request at fault fails, and a batch that was too large for the memory passes in parts.
        self._settle(stage, rows[: len(rows) // 2])
        self._settle(stage, rows[len(rows) // 2 :])

    def _answer(self, rows: Sequence[_Row]) -> None:
        rows = [row for row in rows if row.query.answer is None]
        queries = [replace(row.query, stop=(), watch=partial(self._written, row)) for row in rows]
        for row, answer in zip(rows, self._reflector.answer(queries), strict=True):
            self._written(row, answer.text, answer.finish)  # for one that ended before its first token

    def _written(self, row: _Row, text: str, finish: Finish | None) -> bool:
        """Follow an answer, and hand it on when it ends. Stop strings are sought here, to know if one cut it."""
        if row.query.answer is not None:
            return False
        if cuts := [text.index(stop) for stop in row.query.stop if stop in text]:
            text, finish = text[: min(cuts)], "stop"
        if finish:
            row.query = replace(row.query, answer=Completion(text.strip(), finish), stopped=bool(cuts))
            self.submit(row, self._doubt)
        else:  # what may yet become a stop string or a whole character is held back
            held = max(map(len, row.query.stop), default=1) - 1
            text = text[: max(0, len(text) - held)].rstrip("\ufffd")
        if not self._reflector.rewords_answers:
            row.tell(text.strip())
        return self._goes_on(row) and not finish

    def _doubt(self, rows: Sequence[_Row]) -> None:
        # Enumeration follows each answer again, so a long one must not hold up the short ones.
        for length in sorted({_length_class(row) for row in rows}):
            alike = [row for row in rows if _length_class(row) == length]
            queries = [replace(row.query, watch=partial(self._goes_on, row)) for row in alike]
            for row, reply in zip(alike, self._reflector.replies(queries, self._outputs), strict=True):
                row.tell(reply)

    def _goes_on(self, row: _Row, *_: Any) -> bool:
        self._reflector.give_way()
        return not row.gone.done()


def _length_class(row: _Row) -> int:
    return (len(row.query.answer.text if row.query.answer else "") // 64).bit_length()


class _Completions:
    """Admits, checks and answers chat requests."""

    def __init__(self, reflector: Reflector, name: str, scheduler: _Scheduler, most: int) -> None:
        self._reflector, self._name, self._scheduler, self._most = reflector, name, scheduler, most
        self._open: set[asyncio.Task[None]] = set()
        self._uploads = asyncio.Semaphore(most)

    async def answer(self, http: Request) -> Response:
        request = _read_request(await self._body(http))
        if len(self._open) >= self._most:
            message = f"{self._most} requests are waiting already; try again, or raise --max-requests."
            raise ApiError(429, message, "rate_limit_exceeded")
        self._open.add(gone := asyncio.create_task(_until_gone(http)))
        gone.add_done_callback(self._open.discard)
        query, prompt_tokens = await asyncio.to_thread(self._query, request)
        self._scheduler.submit(row := _Row(query, gone))
        head = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": self._name}
        if request.stream:
            return StreamingResponse(self._events(request, row, head, prompt_tokens), media_type="text/event-stream")
        while not isinstance(reply := await _news_of(row), Reply):
            pass
        answer = {"role": "assistant", "content": reply.answer}
        choice = {"index": 0, "message": answer, "logprobs": None, "finish_reason": reply.finish}
        rest = {"usage": self._usage(prompt_tokens, reply), "reflectune": _doubt_of(reply, request)}
        return JSONResponse(head | {"object": "chat.completion", "choices": [choice]} | rest)

    async def _events(
        self, request: _ChatRequest, row: _Row, head: dict[str, Any], prompt_tokens: int
    ) -> AsyncIterator[str]:
        """Yield the answer as it is written. The chunk that ends the choice carries `reflectune`."""

        def event(delta: dict[str, Any] | None, finish: Finish | None = None, **fields: Any) -> str:
            choices = [] if delta is None else [{"index": 0, "delta": delta, "finish_reason": finish}]
            return f"data: {json.dumps(head | {'object': 'chat.completion.chunk', 'choices': choices} | fields)}\n\n"

        yield event({"role": "assistant", "content": ""})
        sent = ""
        try:
            while not isinstance(news := await _news_of(row), Reply):
                if news != sent and news.startswith(sent):  # a batch that is tried again starts over
                    yield event({"content": news.removeprefix(sent)})
                    sent = news
        except (ApiError, UserError, ClientDisconnect) as error:
            yield f"data: {json.dumps(_as_refusal(error).body)}\n\n"
            return
        if rest := (news.answer or "").removeprefix(sent):
            yield event({"content": rest})
        yield event({}, news.finish, reflectune=_doubt_of(news, request))
        if request.stream_options and request.stream_options.include_usage:
            yield event(None, usage=self._usage(prompt_tokens, news))
        yield "data: [DONE]\n\n"

    async def _body(self, http: Request) -> bytes:
        """Read a body. Large ones have a limit of their own, so that stalled uploads keep no short question out."""
        if http.headers.get("content-type", "application/json").partition(";")[0].strip().lower() != "application/json":
            raise ApiError(415, "Send the body as application/json.", "unsupported_media_type")
        body, size = bytearray(), int(http.headers.get("content-length", 0))
        is_large = size > _SMALL_BODY or "transfer-encoding" in http.headers
        if is_large and self._uploads.locked():
            raise ApiError(429, f"{self._most} large bodies are being sent already; try again.", "upload_refused")
        try:
            async with asyncio.timeout(BODY_SECONDS), self._uploads if is_large else nullcontext():
                parts = http.stream()
                while max(size, len(body)) <= MOST_BYTES:
                    if (part := await anext(parts, None)) is None:
                        return bytes(body)
                    body += part
        except TimeoutError:
            raise ApiError(408, f"The body took over {BODY_SECONDS} s; send it again.", "upload_refused") from None
        raise ApiError(413, f"The body is larger than {MOST_BYTES} bytes; shorten the messages.", "request_too_large")

    def _query(self, request: _ChatRequest) -> tuple[Query, int]:
        """Return the query and its prompt's tokens. The token limit is a ceiling, and is lowered to what fits."""
        reflector, window = self._reflector, self._reflector.window
        question = chat_question(request.messages)
        stops = [request.stop] if isinstance(request.stop, str) else request.stop or []
        limit = request.max_completion_tokens or request.max_tokens
        query = reflector.query(question, limit and min(limit, MOST_TOKENS), temperature=request.temperature)
        query = replace(query, stop=tuple(filter(None, stops)))
        if reflector.chat is None:  # the server behind this one knows its own context length
            return query, 0
        message = f"The messages leave no room for a reply: the context length is {window}. Shorten them."
        too_long = ApiError(400, message, "context_length_exceeded", "messages")
        # Tokenizing a megabyte whole takes seconds and 150 MB, so stop once the window is passed.
        text, least = "\n".join(content for _, content in question.messages), 0
        for start in range(0, len(text), _STRETCH):
            least += len(reflector.chat.tokenize(text[start : start + _STRETCH])) - _CUT_TOKENS
            if window and least > window:
                raise too_long
        prompt_tokens, needed = reflector.count_tokens(query)
        if window and needed > window:
            query = replace(query, answer_tokens=query.answer_tokens - (needed - window))
            if query.answer_tokens < 1 or reflector.count_tokens(query)[1] > window:
                raise too_long
        return query, prompt_tokens

    def _usage(self, prompt_tokens: int, reply: Reply) -> dict[str, int] | None:
        if self._reflector.chat is None:
            return None
        written = len(self._reflector.chat.tokenize(reply.answer or ""))
        return {"prompt_tokens": prompt_tokens, "completion_tokens": written, "total_tokens": prompt_tokens + written}


def _read_request(body: bytes) -> _ChatRequest:
    try:
        request = _ChatRequest.model_validate_json(body)
    except ValidationError as error:
        fault = error.errors()[0]
        param = ".".join(map(str, fault["loc"])) or None
        raise ApiError(400, f"{param or 'The body'}: {fault['msg']}.", param=param) from None
    for name, harmless in _UNSUPPORTED.items():
        if (request.model_extra or {}).get(name) not in (None, *harmless):
            raise ApiError(400, f"{name} is not supported; leave it out.", "unsupported_parameter", name)
    return request


async def _until_gone(http: Request) -> None:
    """Wait until the client has left, or has its whole response."""
    while (await http.receive())["type"] != "http.disconnect":
        pass


async def _news_of(row: _Row) -> str | Reply:
    news = await row.news.get()
    if isinstance(news, UserError | ClientDisconnect):
        raise news
    if isinstance(news, Exception):
        log.error("A request failed: %s: %s", type(news).__name__, first_line(news))
        raise ApiError(500, "The model failed on this request; the server's log has the cause.") from news
    return news


def _doubt_of(reply: Reply, request: _ChatRequest) -> dict[str, Any]:
    ignored = [name for name in ("temperature", "frequency_penalty", "presence_penalty") if getattr(request, name)]
    notes = {name: f"The {name} was ignored: answers are greedy." for name in ignored}
    if "temperature" in notes and reply.temperature == request.temperature:
        notes["temperature"] = "The temperature applies to the alternatives alone: answers are greedy."
    return {
        "alternatives": [{"text": one.answer, "probability": one.percent / 100} for one in reply.shares or ()],
        "confidence": reply.confidence,
        "abstain": reply.abstain,
        "calibrated": reply.calibrated,
        "summary": reply.summary,
        **{name: getattr(reply, name) for name in ("final_answer", "shares_from", "samples", "margin", "temperature")},
        "notes": [*reply.notes, *notes.values()],
    }


def create_app(
    reflector: Reflector,
    name: str,
    *,
    api_key: str | None = None,
    confidences: Sequence[str] = (),
    batch_size: int = 32,
    max_requests: int = 128,
) -> FastAPI:
    """Return the app. It holds at most `max_requests` unanswered requests, and refuses the rest at once."""
    scheduler = _Scheduler(reflector, ["summary", "answer", "confidence", *confidences], batch_size, max_requests)
    model = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "local"}

    async def authorize(http: Request) -> None:
        scheme, _, key = http.headers.get("authorization", "").partition(" ")
        if api_key and not (scheme.lower() == "bearer" and secrets.compare_digest(key.encode(), api_key.encode())):
            raise ApiError(401, "The API key is missing or wrong; send it as a Bearer token.", "invalid_api_key")
        if not api_key and _may_be_a_web_page(http):
            raise ApiError(403, "Without an API key, a foreign Origin or Host is refused; start the server with one.")

    app = FastAPI(openapi_url=None)
    app.state.max_requests = max_requests
    completions = _Completions(reflector, name, scheduler, max_requests)
    app.post("/v1/chat/completions", dependencies=[Depends(authorize)])(completions.answer)
    app.get("/v1/models", dependencies=[Depends(authorize)])(lambda: {"object": "list", "data": [model]})
    app.get("/health")(lambda: {"status": "ok"})
    for kind in (ApiError, UserError, HTTPException, ClientDisconnect):
        app.add_exception_handler(kind, _refusal)
    return app


def http_server(app: FastAPI) -> uvicorn.Server:
    """Return uvicorn's server for an app, with its limits."""
    limits = {"limit_concurrency": app.state.max_requests + _SPARE_CONNECTIONS, "log_level": "warning"}
    return uvicorn.Server(uvicorn.Config(app, timeout_graceful_shutdown=SHUTDOWN_SECONDS, log_config=None, **limits))


def _may_be_a_web_page(http: Request) -> bool:
    """A page's request names its Origin. One that has pointed its own name at this machine sends that as the Host."""
    urls, (reached, _) = [http.headers.get("origin", "//localhost")], http.scope["server"]
    if reached.removeprefix("::ffff:").startswith("127.") or reached == "::1":  # other machines may use any name
        urls.append(f"//{http.headers.get('host', 'localhost')}")
    return not all(map(_is_local, urls))


def _is_local(url: str) -> bool:
    with suppress(ValueError):
        host = urlsplit(url).hostname or ""
        return host in ("localhost", "0.0.0.0") or ipaddress.ip_address(host).is_loopback
    return False


def _as_refusal(error: Exception) -> ApiError:
    if isinstance(error, HTTPException):
        return ApiError(error.status_code, f"{error.detail}: use POST /v1/chat/completions or GET /v1/models.")
    if isinstance(error, ServerError) and not isinstance(error, ContextError):
        return ApiError(502, str(error))
    return error if isinstance(error, ApiError) else ApiError(400, str(error))


async def _refusal(_: Request, error: Exception) -> Response:
    refusal = _as_refusal(error)
    headers = {"Retry-After": "1"} if refusal.status == 429 else {}
    if refusal.code == "upload_refused":  # or uvicorn would keep the connection, with what it has read of the body
        headers["Connection"] = "close"
    return JSONResponse(refusal.body, refusal.status, headers)
