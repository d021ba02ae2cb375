"""Log-probabilities from each kind of server. Prompts go as token ids, so the server's template plays no part."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from reflectune.inference.connection import Connection, ServerError, UndecodableError

R = TypeVar("R")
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
