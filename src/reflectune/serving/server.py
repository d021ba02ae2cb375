"""An OpenAI-compatible endpoint over a loaded model."""

import asyncio
import json
import logging
import secrets
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar

from fastapi import Depends, FastAPI, Request
from fastapi.responses import JSONResponse, Response
from pydantic import BaseModel, Field, ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from reflectune.common import UserError, first_line
from reflectune.serving.asking import Reflector
from reflectune.serving.replies import Query, Reply, read_outputs, read_row

log = logging.getLogger(__name__)

MOST_TOKENS = 2048  # of an answer: the whole batch waits for its longest
# Options that would change a reply and are not built, with the values that ask for nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "stop": ([], ""),
    "tools": ([],),
    "functions": ([],),
    "logprobs": (False,),
    "logit_bias": ({},),
    "response_format": ({"type": "text"},),
}


class ApiError(Exception):
    """A refusal, with its HTTP status."""

    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        kinds = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error"}
        kind = kinds.get(status, "invalid_request_error")
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


class _StreamOptions(BaseModel, strict=True):
    include_usage: bool | None = None


class ChatRequest(BaseModel, strict=True, extra="allow"):
    """The fields that are read. `model` is not: a server has one."""

    messages: list[dict[str, Any]]
    max_tokens: int | None = Field(None, ge=1, le=MOST_TOKENS)
    max_completion_tokens: int | None = Field(None, ge=1, le=MOST_TOKENS)
    temperature: float | None = Field(None, ge=0, le=2)
    stream: bool | None = None
    stream_options: _StreamOptions | None = None


def read_request(body: bytes) -> ChatRequest:
    """Parse a request's body, or refuse it."""
    try:
        request = ChatRequest.model_validate_json(body)
    except ValidationError as error:
        fault = error.errors()[0]
        param = ".".join(map(str, fault["loc"])) or None
        raise ApiError(400, f"{param or 'The body'}: {fault['msg']}.", param=param) from None
    for name, harmless in _UNSUPPORTED.items():
        if (request.model_extra or {}).get(name) not in (None, *harmless):
            raise ApiError(400, f"{name} is not supported; leave it out.", "unsupported_parameter", name)
    return request


def completion(request: ChatRequest, reply: Reply, model: str, tokens: tuple[int, int]) -> dict[str, Any]:
    """Return a reply as a chat completion. `tokens` counts the prompt and the answer."""
    notes = reply.notes + ["The temperature was ignored: answers are greedy."] * bool(request.temperature)
    message = {"role": "assistant", "content": reply.answer}
    return {
        "id": f"chatcmpl-{uuid.uuid4().hex}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": model,
        "choices": [{"index": 0, "message": message, "logprobs": None, "finish_reason": reply.finish}],
        "usage": {"prompt_tokens": tokens[0], "completion_tokens": tokens[1], "total_tokens": sum(tokens)},
        "reflectune": {
            "alternatives": [{"text": one.answer, "probability": one.percent / 100} for one in reply.shares or ()],
            "confidence": reply.confidence,
            "abstain": bool(reply.abstain),
            "calibrated": reply.calibrated,
            "summary": reply.summary,
            "notes": notes,
        },
    }


def events(request: ChatRequest, whole: dict[str, Any]) -> Iterator[str]:
    """Yield a finished completion as server-sent events. The chunk that ends the choice carries `reflectune`."""

    def event(choices: list[dict[str, Any]], **fields: Any) -> str:
        head = {name: whole[name] for name in ("id", "created", "model")} | {"object": "chat.completion.chunk"}
        return f"data: {json.dumps(head | {'choices': choices} | fields)}\n\n"

    (choice,) = whole["choices"]
    yield event([{"index": 0, "delta": choice["message"], "finish_reason": None}])
    yield event([{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}], reflectune=whole["reflectune"])
    if request.stream_options and request.stream_options.include_usage:
        yield event([], usage=whole["usage"])
    yield "data: [DONE]\n\n"


Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass(frozen=True)
class _Waiting(Generic[Item, Result]):
    item: Item
    has_left: Callable[[], Awaitable[bool]]
    result: asyncio.Future[Result | None]


class Batcher(Generic[Item, Result]):
    """Calls `work` on one batch at a time, in a thread, so that the event loop goes on answering."""

    def __init__(self, work: Callable[[Sequence[Item]], Sequence[Result]], size: int) -> None:
        self._work, self._size = work, size
        self._queue: asyncio.Queue[_Waiting[Item, Result]] = asyncio.Queue()

    async def submit(self, item: Item, has_left: Callable[[], Awaitable[bool]]) -> Result | None:
        """Return an item's result, or `None` if its client had left when its turn came."""
        waiting = _Waiting[Item, Result](item, has_left, asyncio.get_running_loop().create_future())
        self._queue.put_nowait(waiting)
        return await asyncio.shield(waiting.result)

    async def run(self) -> None:
        """Work until cancelled. A lone request never waits for company."""
        while True:
            batch: list[_Waiting[Item, Result]] = []
            while not batch or (len(batch) < self._size and not self._queue.empty()):
                waiting = await self._queue.get()
                if await waiting.has_left():
                    waiting.result.set_result(None)
                else:
                    batch.append(waiting)
            await self._settle(batch)

    async def _settle(self, batch: Sequence[_Waiting[Item, Result]]) -> None:
        try:
            results = await asyncio.to_thread(self._work, [one.item for one in batch])
        except Exception as error:
            if len(batch) == 1:
                batch[0].result.set_exception(error)
                return
        else:
            for one, result in zip(batch, results, strict=True):
                one.result.set_result(result)
            return
        # So that only the request at fault fails, and a batch that was too large for the memory passes in parts.
        await self._settle(batch[: len(batch) // 2])
        await self._settle(batch[len(batch) // 2 :])


MOST_BYTES = 2**20


class _Completions:
    """Admits, checks and answers chat requests."""

    def __init__(self, reflector: Reflector, name: str, outputs: Sequence[str], batch_size: int, most: int) -> None:
        self._reflector, self._name, self._most, self._open = reflector, name, most, 0
        wanted = read_outputs(outputs)
        reflector.rater(wanted)  # a confidence that cannot be measured stops the start, not every request
        self.batcher = Batcher[Query, Reply](partial(reflector.replies, outputs=wanted), batch_size)

    async def answer(self, http: Request) -> Response:
        request = read_request(await _body(http))
        if self._open >= self._most:
            message = f"{self._most} requests are waiting already; try again, or raise --max-requests."
            raise ApiError(429, message, "rate_limit_exceeded")
        self._open += 1
        try:
            query, prompt_tokens = await asyncio.to_thread(self._query, request)
            reply = await self.batcher.submit(query, http.is_disconnected)
        except (ApiError, UserError):
            raise
        except Exception as error:
            log.error("A request failed: %s: %s", type(error).__name__, first_line(error))
            raise ApiError(500, "The model failed on this request; the server's log has the cause.") from error
        finally:
            self._open -= 1
        if reply is None:
            raise ClientDisconnect
        answer_tokens = len(self._reflector.chat.tokenize(reply.answer or ""))
        whole = completion(request, reply, self._name, (prompt_tokens, answer_tokens))
        if request.stream:
            return Response("".join(events(request, whole)), media_type="text/event-stream")
        return JSONResponse(whole)

    def _query(self, request: ChatRequest) -> tuple[Query, int]:
        question, _ = read_row({"messages": request.messages})
        query = self._reflector.query(question, answer_tokens=request.max_completion_tokens or request.max_tokens)
        prompt_tokens, needed = self._reflector.count_tokens(query)
        if (window := self._reflector.window) and needed > window:
            message = f"The messages and the reply need {needed} tokens, but the context length is {window}."
            raise ApiError(400, f"{message} Shorten them, or lower max_tokens.", "context_length_exceeded", "messages")
        return query, prompt_tokens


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
    outputs = ["summary", "answer", "confidence", *confidences]
    completions, started = _Completions(reflector, name, outputs, batch_size, max_requests), int(time.time())

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        worker = asyncio.create_task(completions.batcher.run())
        yield
        worker.cancel()

    async def authorize(http: Request) -> None:
        scheme, _, key = http.headers.get("authorization", "").partition(" ")
        if api_key and not (scheme.lower() == "bearer" and secrets.compare_digest(key.encode(), api_key.encode())):
            raise ApiError(401, "The API key is missing or wrong; send it as a Bearer token.", "invalid_api_key")

    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [{"id": name, "object": "model", "created": started, "owned_by": "local"}]}

    async def health() -> dict[str, str]:
        return {"status": "ok"}

    app = FastAPI(lifespan=lifespan, openapi_url=None)
    app.post("/v1/chat/completions", dependencies=[Depends(authorize)])(completions.answer)
    app.get("/v1/models", dependencies=[Depends(authorize)])(models)
    app.get("/health")(health)
    for kind in (ApiError, UserError, HTTPException, ClientDisconnect):
        app.add_exception_handler(kind, _refusal)
    return app


async def _body(http: Request) -> bytes:
    too_large = ApiError(413, f"The body is larger than {MOST_BYTES} bytes; shorten the messages.", "request_too_large")
    if int(http.headers.get("content-length", 0)) > MOST_BYTES:
        raise too_large
    body = bytearray()
    async for part in http.stream():
        body += part
        if len(body) > MOST_BYTES:
            raise too_large
    return bytes(body)


async def _refusal(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"{error.detail}: use POST /v1/chat/completions or GET /v1/models.")
    refusal = error if isinstance(error, ApiError) else ApiError(400, str(error))
    return JSONResponse(refusal.body, refusal.status, {"Retry-After": "1"} if refusal.status == 429 else None)
