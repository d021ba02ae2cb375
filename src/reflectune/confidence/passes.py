"""The model as estimators see it. Its calls are made once, and shared; what rules derive from them is never kept."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from pydantic import BaseModel

from reflectune.console import progress
from reflectune.data.questions.question import Question
from reflectune.hashing import seed_of
from reflectune.inference.backend import Backend
from reflectune.inference.generation import Completion, Message
from reflectune.settings.confidence import ConfidenceSettings, SamplingSettings
from reflectune.settings.summaries import AnswerPrompt
from reflectune.summaries.grouping import Grouper
from reflectune.summaries.prompts import answer_messages, answer_request
from reflectune.summaries.shares import Share
from reflectune.summaries.weighted import Weighted

Item = tuple[Question, str]  # a question, and the answer that is rated
M = TypeVar("M", bound=BaseModel)
Make = Callable[[Sequence[Item]], Sequence[M]]
BACKEND_NEEDS = frozenset({"logprobs", "next_tokens", "states"})


class Cache(Protocol):
    """Keeps the results of one model's calls under one answer prompt."""

    def __call__(self, name: str, record: type[M], items: Sequence[Item], make: Make[M], /, **settings: Any) -> list[M]:
        """Return each item's record, calling `make` on batches of those that lack one. `settings` determine it."""
        ...


class MemoryCache:
    """A cache for one list of answers."""

    def __init__(self, batch_size: int = 256) -> None:
        self._batch_size = batch_size
        self._kept: dict[str, dict[Item, Any]] = {}

    def __call__(self, name: str, record: type[M], items: Sequence[Item], make: Make[M], /, **settings: Any) -> list[M]:
        kept = self._kept.setdefault(f"{name} {settings}", {})
        missing, size = [item for item in dict.fromkeys(items) if item not in kept], self._batch_size
        batches = [missing[start : start + size] for start in range(0, len(missing), size)]
        for batch in progress(name, batches, shown=len(batches) > 1):
            kept.update(zip(batch, make(batch), strict=True))
        return [kept[item] for item in items]


class SamplesRecord(BaseModel):
    """Other answers to the same question."""

    samples: list[Completion]


@dataclass(frozen=True)
class Reflecting:
    """The model with its adapter on, and the prompt under which that reflects on an answer."""

    backend: Backend
    prompt: AnswerPrompt
    identity: str | None  # of the adapter


@dataclass
class Passes:
    """One model under one answer prompt."""

    backend: Backend
    prompt: AnswerPrompt
    settings: ConfidenceSettings
    sampling: SamplingSettings
    grouper: Grouper
    needs: frozenset[str]  # of all the estimators in use, so that one pass can serve two
    cached: Cache = field(default_factory=MemoryCache)
    stated: Mapping[Question, Sequence[Share] | None] = field(default_factory=dict)  # by the model's own summaries
    drawn: Mapping[Question, list[Completion]] | None = None  # samples that the caller has already
    enumerated: Mapping[Question, Weighted] = field(default_factory=dict)  # and likely answers, down to `answer_floor`
    reflecting: Reflecting | None = None

    def prompts(self, items: Sequence[Item]) -> list[list[Message]]:
        """Return the chats that the answers were given to."""
        return [answer_messages(question, self.prompt) for question, _ in items]

    def samples(self, items: Sequence[Item]) -> list[list[Completion]]:
        """Return samples of each question's answer; none where its prompt exceeds the context length."""

        def draw(batch: Sequence[Item]) -> list[SamplesRecord]:
            requests = [answer_request(question, self.prompt, self._seeds(question)) for question, _ in batch]
            return [SamplesRecord(samples=replies) for replies in self.backend.generate(requests)]

        if self.drawn is None:
            drawing = {"count": self.sampling.samples, "seed": self.sampling.seed, "limit": self.prompt.max_new_tokens}
            found = [one.samples for one in self.cached("samples", SamplesRecord, unanswered(items), draw, **drawing)]
        else:
            found = [self.drawn[question] for question, _ in items]
        return [[sample for sample in samples if sample.finish != "too_long"] for samples in found]

    def _seeds(self, question: Question) -> list[int | None]:
        """Those of a run's teacher samples, so that a sweep's calibration meets the samples that it was fitted on."""
        return [seed_of(self.sampling.seed, question.key, "teacher", index) for index in range(self.sampling.samples)]


def unanswered(items: Sequence[Item]) -> list[Item]:
    """Return the items without their answers, for a pass that depends on the question alone."""
    return [(question, "") for question, _ in items]


def as_pairs(items: Sequence[Item]) -> list[tuple[str, str]]:
    """Return each question as one text, after the chat that led to it, for a prompt that asks about its answer."""

    def text(question: Question) -> str:
        turns = [f"{role.capitalize()}: {content}" for role, content in question.history]
        return "\n\n".join(filter(None, [question.system, "\n".join(turns), question.text_with_context]))

    return [(text(question), answer) for question, answer in items]
