"""An OpenAI-compatible endpoint over a loaded model."""

import asyncio
import logging
import secrets
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from fastapi import Depends, FastAPI, Request
from fastapi.responses import JSONResponse, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from reflectune.errors import UserError, first_line
from reflectune.serving.asking import Reflector
from reflectune.serving.batcher import Batcher
from reflectune.serving.protocol import ApiError, ChatRequest, completion, events, read_request
from reflectune.serving.replies import Query, Reply, read_outputs, read_row

log = logging.getLogger(__name__)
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
