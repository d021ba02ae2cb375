"""The public call for a model's exact answers."""

from collections.abc import Mapping, Sequence
from typing import Any

from reflectune.data.questions.chats import read_chat
from reflectune.errors import UserError
from reflectune.inference.generation import Message, Request
from reflectune.inference.likely import DEFAULT_FLOOR
from reflectune.settings.models import ModelSettings
from reflectune.settings.recipe import validated
from reflectune.settings.summaries import SampleSettings


def likely_answers(
    messages: Sequence[Any],
    model: Any,
    floor: float = DEFAULT_FLOOR,
    dtype: str = "auto",
    *,
    max_new_tokens: int = 32,
    temperature: float = 1,
    trust_remote_code: bool = False,
) -> list[Any]:
    """Return every finished answer whose probability reaches `floor`, as `{"text", "probability"}`, likeliest first.

    The messages are sent as they are, and the answers are stripped but not grouped. Given a list of chats, it returns
    a list for each: they run in one batch and, under a launcher, are shared among its processes.
    """
    validated(SampleSettings, {"floor": floor, "max_new_tokens": max_new_tokens, "temperature": temperature})
    settings = validated(
        ModelSettings,
        {"model": str(model), "dtype": str(dtype).removeprefix("torch."), "trust_remote_code": trust_remote_code},
    )
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise UserError('Give the messages as a list, such as [{"role": "user", "content": "Who wrote Emma?"}].')
    single = isinstance(messages[0], Mapping)
    requests = [
        Request(_checked(chat), max_new_tokens=max_new_tokens, temperature=temperature)
        for chat in ([messages] if single else messages)
    ]
    from reflectune.inference.enumeration import enumerate_answers
    from reflectune.inference.loading import load_model
    from reflectune.store.processes import from_all, rank, world_size

    own = enumerate_answers(load_model(settings), requests[rank() :: world_size()], floor)
    parts = from_all(
        [
            None
            if one.greedy.finish == "too_long"
            else [vars(answer) for answer in one.answers if answer.probability >= floor]
            for one in own
        ]
    )
    found: list[Any] = [parts[index % world_size()][index // world_size()] for index in range(len(requests))]
    if None in found:
        raise UserError(
            f"Chat {found.index(None) + 1} and max_new_tokens exceed the model's context length; shorten it."
        )
    return found[0] if single else found


def _checked(chat: Any) -> list[Message]:
    if read_chat(chat)[1] is not None:
        raise UserError("The messages end in the assistant's answer; end them with the user's question.")
    return [{"role": turn["role"], "content": _text(turn["content"])} for turn in chat]


def _text(content: Any) -> str:
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content)
