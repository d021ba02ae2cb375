"""OpenAI's chat completions: the request that is read, and the reply, stream and errors that are written."""

import json
import time
import uuid
from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from reflectune.serving.replies import Reply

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
