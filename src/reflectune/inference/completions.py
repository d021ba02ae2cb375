"""The body of a request for completions in each server's own words, and what comes back."""

import json
from dataclasses import dataclass
from typing import Any

from reflectune.inference.chat import Chat
from reflectune.inference.generation import Finish, Request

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
