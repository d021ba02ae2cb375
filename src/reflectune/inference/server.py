"""The backend of an OpenAI-compatible server, which is held to the distribution that local weights would give.

Shares are true only if samples come from the whole distribution, so a server is probed before it is used.
"""

import logging
import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from huggingface_hub import try_to_load_from_cache
from scipy.stats import binom
from torch import Tensor
from transformers import AutoConfig

from reflectune.common import UserError, first_line
from reflectune.inference import connection as http
from reflectune.inference.chat import Chat, thinking_error, thinks_unasked
from reflectune.inference.connection import Call, Reply
from reflectune.inference.engine.teacher_forcing import ForcedReplies, fitting_chunks
from reflectune.inference.generation import Completion, Finish, Message, Request, after_trace, finish_reply
from reflectune.inference.loading import LanguageModel, from_pretrained, load_weights
from reflectune.settings.models import GeneratorSettings, ModelSettings

log = logging.getLogger(__name__)

PROBE = Request([{"role": "user", "content": "Make up five strange words. Write nothing else."}], max_new_tokens=16)
SAMPLES = 300  # a top-p of 0.95 leaves the last 5% empty, which chance does once in 5 million
_SEEDS = range(1, 7)
_LARGEST_BYTES = 20 * 10**9  # weights that are loaded unasked
_HEAD = 40  # the commonest default of top-k
_TAIL_MASSES = (0.05, 0.1, 0.2, 0.35, 0.5, 0.75)
_CHANCE = 1e-5  # of a false alarm in each of the 14 comparisons
_MOST_UNKNOWN = 0.2  # the share of replies that may be no token of the model


class Server:
    """A `Backend` behind HTTP. A reply that it fails to give is never made up."""

    def __init__(self, settings: GeneratorSettings, chat: Chat) -> None:
        assert settings.server is not None
        self._settings, self._server, self._chat = settings, settings.server, chat
        self._kind, self._model = self._server.kind, self._server.model or settings.model
        self._connection = http.Connection(self._server)
        self._where = self._connection.where
        self._cure = f"check that server.kind ({self._kind}) is right, and that it lets requests set the sampling"
        self._read_logprobs = partial(http.read_logprobs, self._connection, self._model, chat)
        self._samples_checked = self._warned_of_bytes = False

    def generate(self, requests: Sequence[Request]) -> list[list[Completion]]:
        if not requests:
            return []
        room = self._settings.thinking_tokens if self._settings.thinking else 0
        requests = [replace(one, max_new_tokens=one.max_new_tokens + room) for one in requests]
        together = self._samples_together
        if not self._samples_checked and any(seed is not None for one in requests for seed in one.seeds):
            self._check_samples()
            self._samples_checked = True
        wanted = [(row, slot) for row, request in enumerate(requests) for slot in range(len(request.seeds))]
        replies: dict[tuple[int, int], Reply] = {}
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
                temperature = 0.0 if seed is None else float(requests[row].temperature)
                calls.append(Call(requests[row], seed, temperature, 1 + len(others)))
            for places, received in zip(groups.values(), self._connection.each(self._send, calls), strict=True):
                replies.update(zip(places, received, strict=False))
        return [
            [self._completion(replies[row, slot], request) for slot in range(len(request.seeds))]
            for row, request in enumerate(requests)
        ]

    @cached_property
    def supports(self) -> frozenset[str]:
        """What the server turns out to give. Versions differ, so it is asked once."""
        if self._kind == "transformers":
            return frozenset()
        once = http.Connection(self._server.model_copy(update={"retries": 0}))
        tokens = self._chat.encode(PROBE.messages, "a")
        try:
            http.read_logprobs(once, self._model, self._chat, tokens, len(tokens) - 1)
        except http.ServerError as error:
            log.warning("Log-probabilities come from local weights, since the server gave none. %s", error)
            return frozenset()
        return frozenset({"logprobs"})

    def logprobs(self, prompts: Sequence[Sequence[Message]], answers: Sequence[str]) -> list[list[float] | None]:
        pairs = zip(prompts, answers, strict=True)
        return self._scored([self._forced.encode(prompt, answer.strip()) for prompt, answer in pairs])

    def option_logprobs(self, prompts: Sequence[Sequence[Message]], options: Sequence[str]) -> list[list[float] | None]:
        prefixes = [self._forced.before_options(prompt, options) for prompt in prompts]
        tokens = self._forced.options(options)
        scored = self._scored([([*prefix, token], len(prefix)) for prefix in prefixes for token in tokens])
        rows = (scored[start : start + len(tokens)] for start in range(0, len(scored), len(tokens)))
        return [[one[0] for one in row if one] or None for row in rows]

    def states(self) -> LanguageModel:
        raise UserError(f"{self._where} does not show the model's layers; use local weights for that.")

    @cached_property
    def _forced(self) -> ForcedReplies:
        if self._kind == "transformers":
            raise UserError(f"{self._where} gives no log-probabilities; use vLLM, SGLang or llama.cpp.")
        if thinks_unasked(self._chat, self._read_logprobs):
            raise thinking_error(self._chat)
        return ForcedReplies(self._chat)

    def _scored(self, encoded: Sequence[tuple[list[int], int]]) -> list[list[float] | None]:
        found: list[list[float] | None] = [None if tokens[start:] else [] for tokens, start in encoded]
        for chunk in fitting_chunks(self._window, [tokens for tokens, _ in encoded], max(1, len(encoded))):
            rows = [row for row in chunk if found[row] is None]
            values = self._connection.each(lambda row: self._read_logprobs(*encoded[row]), rows)
            for row, own in zip(rows, values, strict=True):
                found[row] = own
        return found

    @cached_property
    def _window(self) -> int | None:
        """The model's own context length. The server's is a setting, on which no stored result may depend."""
        return getattr(from_pretrained(AutoConfig, self._settings).get_text_config(), "max_position_embeddings", None)

    def _too_long(self, request: Request) -> bool:
        length = len(self._chat.encode(request.messages, request.prefill)) + request.max_new_tokens
        return request.messages is not PROBE.messages and length > (self._window or math.inf)

    def _send(self, call: Call) -> list[Reply]:
        too_long = [Reply("", "too_long")] * call.n
        # `transformers serve` refuses a prompt that fills the window, but lets a reply run past its end.
        if self._kind == "transformers" and self._too_long(call.request):
            return too_long

        def read(response: Any) -> list[Reply]:
            if response.get("system_fingerprint") == "fp_ollama":
                raise UserError(
                    f"{self._where} is Ollama, whose API cannot turn top-k off, so it cannot sample the "
                    "whole distribution; serve the model with llama-server, and set server.kind: llama.cpp. "
                    "To rate a log, --server.kind any takes it as it is served."
                )
            first, *others = map(http.read_choice, response["choices"])
            written = (response.get("usage") or {}).get("completion_tokens", math.inf)
            if self._kind == "llama.cpp" and first.finish == "length" and written < call.request.max_new_tokens:
                raise self._connection.too_small(f"it cut a reply off after {written} tokens")
            return [first, *others]

        body = http.body_of(call, self._chat, self._kind) | {"model": self._model}
        body |= self._connection.adapter_fields(self._model)
        path = "/completions" if "prompt" in body else "/chat/completions"
        try:
            return self._connection.post(path, body, read)
        except http.ContextError:
            if self._too_long(call.request):
                return too_long
            raise
        except http.UndecodableError as error:
            if call.request.messages is not PROBE.messages and not self._warned_of_bytes:
                self._warned_of_bytes = True
                log.warning("%s Such samples count as cut off.", error)
            return [Reply("", "length", trace=str(error))]

    def _completion(self, reply: Reply, request: Request) -> Completion:
        if reply.finish == "too_long":
            return Completion("", "too_long")
        text = reply.text
        finish: Finish = reply.finish
        # Where the model is known to write channels, their bare names are marks that the server has dropped.
        if self._chat.thinking and not reply.trace and "<|channel|>" in self._chat.tokenizer.get_added_vocab():
            text = re.sub(r"(?s)\A(?:analysis.*assistant)?(analysis|final)", r"<|channel|>\1<|message|>", text)
        if self._chat.thinking or reply.trace or after_trace(text) is not None:
            unclosed = self._chat.starts_in_trace and not reply.trace and after_trace(text) is None
            if unclosed or (reply.trace and not text.strip()):
                return Completion("", "length")
            answer = finish_reply(text, finish, thinking=not reply.trace)
            text, finish = self._chat.without_special_tokens(answer.text), answer.finish
        # Some servers leave the stop string in the text.
        if stops := [text.index(stop) for stop in request.stop if stop and stop in text]:
            text, finish = text[: min(stops)], "stop"
        return finish_reply(text, finish, thinking=False)

    def _distinct(self, calls: list[Call]) -> int:
        return len({(one.trace, one.text) for replies in self._connection.each(self._send, calls) for one in replies})

    def _mostly_differ(self, calls: list[Call]) -> bool:
        """Batching moves logits a little, so replies that should be equal may differ, but not most of them."""
        return self._distinct(calls) > len(calls) / 2

    @cached_property
    def _samples_together(self) -> bool:
        """Refuse a server that ignores the temperature, and tell whether `n` gives samples that differ."""
        if self._distinct([Call(PROBE, seed, 2.0) for seed in _SEEDS]) == 1:  # at 2 even a very sure model varies
            raise UserError(f"{self._where} ignores the temperature and always gives one reply; {self._cure}.")
        if self._mostly_differ([Call(PROBE, seed, 0.0) for seed in _SEEDS]):
            raise UserError(f"{self._where} ignores the temperature and samples at 0; {self._cure}.")
        # llama.cpp refuses an `n` above its number of slots. Other servers may ignore `n`, or give all one seed.
        return self._kind != "llama.cpp" and self._distinct([Call(PROBE, 1, 2.0, len(_SEEDS))]) > 1

    def _check_samples(self) -> None:
        """Refuse a server whose samples lack the model's tail, and warn of what is only doubtful."""
        chat, where, model, wanted = self._chat, self._where, self._settings.model, self._server.compare_weights
        if self._kind == "sglang" and self._mostly_differ([Call(PROBE, 1, 2.0)] * len(_SEEDS)):
            cure = "start it with --enable-deterministic-inference"
            log.warning("%s ignores seeds, so its samples cannot be repeated; %s.", where, cure)
        # A thinking model's first token is certain, so it is given a start.
        request = replace(PROBE, max_new_tokens=1, prefill="Words:" if chat.thinking else "")
        prompt = chat.encode(request.messages, request.prefill)
        logits = None if wanted is False else _local_logits(self._settings, prompt, any_size=bool(wanted))
        if logits is None:
            log.info("%s is not compared with local weights; server.compare_weights: true does that.", where)
            if self._mostly_differ([Call(PROBE, seed, 2.0, top_k=1) for seed in _SEEDS]):
                log.warning("%s ignores top_k, so a default of its own may narrow the samples; %s.", where, self._cure)
            return
        temperature, tokens = telling_temperature(logits), [[token] for token in range(len(chat.tokenizer))]
        texts = chat.tokenizer.batch_decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        calls = [Call(request, seed, temperature) for seed in range(1, SAMPLES + 1)]
        samples = [chat.without_special_tokens(replies[0].text) for replies in self._connection.each(self._send, calls)]
        difference, lacks_tail = compare(text_probabilities(logits / temperature, texts), samples)
        if lacks_tail:
            raise UserError(
                f"{where} does not sample the whole distribution of {model} ({difference}); {self._cure}. "
                "If it serves another model on purpose, set server.compare_weights: false."
            )
        if difference:
            message = "%s does not sample as %s does (%s); its weights, precision or chat template may differ."
            log.warning(message, where, model, difference)
        else:
            log.info("%s agrees with the local weights in %d samples.", where, len(samples))


def _local_logits(settings: ModelSettings, prompt: list[int], *, any_size: bool) -> Tensor | None:
    """Return the logits after a prompt, from weights that are here already. On the CPU, as a server fills the GPU."""
    config = Path(settings.model, "config.json")
    if not config.is_file():
        config = Path(str(try_to_load_from_cache(settings.model, "config.json", revision=settings.revision)))
    files = [*config.parent.glob("model*.safetensors"), *config.parent.glob("pytorch_model*.bin")]
    whole = files and all(f"of-{len(files):05}" in one.name or "-of-" not in one.name for one in files)
    if not any_size and not (config.is_file() and whole and sum(one.stat().st_size for one in files) <= _LARGEST_BYTES):
        return None
    try:
        with torch.no_grad():
            return load_weights(settings, dtype="auto").eval()(torch.tensor([prompt])).logits[0, -1].float()
    except (UserError, ImportError, RuntimeError) as error:  # quantized weights may need a GPU
        log.warning("The server is not compared with %s, which fails on the CPU: %s", settings.model, first_line(error))
        return None


def telling_temperature(logits: Tensor) -> float:
    """Return 1, or more where the model is so sure that a lacking tail would not show."""
    head = min(_HEAD, len(logits))
    return next((one for one in (1.0, 1.5) if (logits / one).softmax(-1).topk(head).values.sum() < 0.8), 2.0)


def visible(text: str) -> str:
    """Return what any server shows of a token: no blanks around it, and no part of a character."""
    return text.replace("\ufffd", "").strip()


def text_probabilities(logits: Tensor, texts: Sequence[str]) -> dict[str, float]:
    """Return the probability of each reply of one token. Rows past the tokenizer's vocabulary show nothing."""
    found: dict[str, float] = {}
    for index, probability in enumerate(logits.double().softmax(-1).tolist()):
        text = visible(texts[index]) if index < len(texts) else ""
        found[text] = found.get(text, 0) + probability
    return found


def compare(exact: Mapping[str, float], samples: Sequence[str]) -> tuple[str | None, bool]:
    """Hold the samples' count in several tails to its binomial law.

    Returns how they differ, if they do, and whether a tail is lacking, which quantization cannot explain.
    """
    counts, size = Counter(map(visible, samples)), len(samples)
    if (unknown := sum(count for text, count in counts.items() if text not in exact)) > _MOST_UNKNOWN * size:
        return f"{unknown} of {size} replies of one token are no token of the model", False
    ranked = sorted(exact, key=exact.__getitem__, reverse=True)
    masses = np.cumsum([exact[text] for text in reversed(ranked)])[::-1].clip(0, 1)  # of each rank and all after it
    drawn = np.cumsum([counts[text] for text in reversed(ranked)])[::-1]
    size, difference = size - unknown, None
    for rank in sorted({_HEAD, *(int((masses > mass).sum()) for mass in _TAIL_MASSES)}, reverse=True):
        if rank < len(ranked):
            count, expected = int(drawn[rank]), size * masses[rank]
            found = f"{count} of {size} samples lie past the {rank} likeliest tokens, where {expected:.0f} should"
            too_few = binom.cdf(count, size, masses[rank]) < _CHANCE
            if too_few and count < expected / 4:
                return found, True
            if too_few or binom.sf(count - 1, size, masses[rank]) < _CHANCE:
                difference = found
    return difference, False
