"""Open what a user names (an adapter and its base, a merged export or a plain model), and list its likely answers."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

import torch

from reflectune.common import UserError
from reflectune.confidence.calibrator import Calibrator
from reflectune.confidence.rater import OWN_MESSAGES
from reflectune.inference.chat_server import ChatServerSettings
from reflectune.inference.engine.sampler import enumerate_answers
from reflectune.inference.generation import DEFAULT_FLOOR, Request, check_floor
from reflectune.inference.identity import model_revision
from reflectune.inference.loading import load_model
from reflectune.serving.replies import chat_question, checked_count
from reflectune.settings.models import DType, GeneratorSettings, ModelSettings
from reflectune.settings.recipe import validated
from reflectune.settings.stages import SampleSettings
from reflectune.store.checkpoints import (
    AdapterMetadata,
    Checkpoint,
    calibration_in,
    holds_adapter,
    is_commit,
    locate,
    read_usage,
    readable,
)
from reflectune.store.files import read_json
from reflectune.store.table import from_all, rank, world_size
from reflectune.summaries.prompts import answer_messages

log = logging.getLogger(__name__)

COLDEST = 0.01  # below this temperature nothing but the greedy answer is drawn
_HOW_TO_RUN = {"thinking", "thinking_tokens", "dtype"}  # of a usage file, which never turns on remote code


@dataclass(frozen=True)
class Options:
    """How a caller wants real answers counted, and replies limited. None is each one's default."""

    floor: float
    samples: int | None
    temperature: float | None
    max_new_tokens: int | None

    def __post_init__(self) -> None:
        samples, temperature = self.samples, self.temperature
        if self.max_new_tokens is not None:
            checked_count("max_new_tokens", self.max_new_tokens)
        check_floor(self.floor)
        if samples is not None and (type(samples) is not int or not 0 <= samples <= 10_000 or samples == 1):
            raise UserError(f"samples must be a whole number from 2 to 10000, or 0 to enumerate (given {samples!r}).")
        if temperature is not None and not (isinstance(temperature, int | float) and COLDEST <= temperature <= 2):
            raise UserError(
                f"The temperature must be from {COLDEST} to 2, for answers to vary (given {temperature!r})."
            )


def open_checkpoint(
    name: str, base: str | Path | None, options: dict[str, Any]
) -> tuple[Checkpoint, Calibrator | None]:
    """Open a folder or a Hub id, with its own calibration, and load nothing. `options` win over saved settings."""
    folder = locate(name)
    usage, calibrator = read_usage(folder), calibration_in(folder)
    saved = usage.model_dump(include=_HOW_TO_RUN) if usage else {}
    # A Hub model keeps its id, by which a calibration knows it.
    model = GeneratorSettings(model=str(folder) if Path(name).expanduser().is_dir() else name, **saved | options)
    if holds_adapter(folder):
        model, same = _base_of(folder, usage, base, model)
        if not same:
            log.warning("%s is not the base of the adapter's training, so its calibration is not used.", model.model)
        return Checkpoint(name, model, folder, is_adapter=True), calibrator if same else None
    if not (folder / "config.json").is_file():
        raise UserError(f"{name} holds no adapter and no model; give a folder such as RUN/adapters/main/dpo.")
    if base is not None:
        raise UserError(f"{name} is a full model and needs no base; leave out --base.")
    checkpoint = Checkpoint(name, model, folder)
    if usage and usage.summary.answering and checkpoint.answerer == checkpoint:
        calibrator = None  # it was fitted on the answers of the base, which is out of reach
    return checkpoint, calibrator


def open_server(name: str, server: str | Mapping[str, Any], kind: str, trust_remote_code: bool = False) -> Checkpoint:
    """Open a model on a server, which is a URL or the keys of a recipe's `policy.server`. `kind` is the default."""
    keys = {"kind": kind, **(server if isinstance(server, Mapping) else {"url": server})}
    reached = validated(ChatServerSettings, keys) if "any" in (kind, keys["kind"]) else keys
    values = {"model": name, "server": reached, "trust_remote_code": trust_remote_code}
    return Checkpoint(name, validated(GeneratorSettings, values))


def model_options(dtype: str | None, device: str | None, trust_remote_code: bool) -> dict[str, Any]:
    """Check how a caller wants the model loaded, and return that as model settings."""
    if dtype not in (None, *get_args(DType)):
        raise UserError(f"The dtype is one of {', '.join(get_args(DType))} (given {dtype!r}).")
    devices = ["auto", "cpu"]
    if torch.cuda.is_available():
        devices += ["cuda", *(f"cuda:{number}" for number in range(torch.cuda.device_count()))]
    if device is not None and str(device) not in devices:
        raise UserError(f"There is no device {device} here; use {', '.join(devices)}.")
    options = {"dtype": dtype, "device_map": device and str(device), "trust_remote_code": trust_remote_code}
    return {name: value for name, value in options.items() if value is not None}


def _base_of(
    folder: Path, usage: AdapterMetadata | None, given: str | Path | None, model: GeneratorSettings
) -> tuple[GeneratorSettings, bool]:
    """Return the base model to load, and False where it is known to differ from the one that was trained on."""
    if usage is None:
        with readable(folder / "adapter_config.json"):
            config = read_json(folder / "adapter_config.json")
            named, revision = config.get("base_model_name_or_path"), config.get("revision")
    else:
        named, revision = usage.base_model, usage.base_revision
    # A local base is known by a digest of its files, which no Hub knows as a revision.
    was_local = usage is not None and not is_commit(usage.base_revision)
    name = str(given or named or "")
    if name and Path(name).expanduser().is_dir():
        model = model.model_copy(update={"model": str(Path(name).expanduser())})
        same = not was_local or model_revision(model) == revision
        if not same and given is None:
            raise UserError(f"{name} has changed since the adapter was trained; give the original model as --base.")
        return model, same
    if not name or name.startswith((".", "/", "~")) or name.count("/") > 1 or (was_local and "/" not in name):
        raise UserError(f"Cannot find the adapter's base model {name!r}; give its folder or Hub id as --base.")
    pinned = revision if name == named and not was_local else None
    return model.model_copy(update={"model": name, "revision": pinned}), name == named or usage is None or was_local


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
    options = {"dtype": str(dtype).removeprefix("torch."), "trust_remote_code": trust_remote_code}
    settings = validated(ModelSettings, {"model": str(model), **options})
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise UserError('Give the messages as a list, such as [{"role": "user", "content": "Who wrote Emma?"}].')
    single = isinstance(messages[0], Mapping)
    chats = [answer_messages(chat_question(chat), OWN_MESSAGES) for chat in ([messages] if single else messages)]
    requests = [Request(chat, max_new_tokens=max_new_tokens, temperature=temperature) for chat in chats]
    own = enumerate_answers(load_model(settings), requests[rank() :: world_size()], floor)
    parts, found = from_all([(one.greedy.finish, [*map(vars, one.answers)]) for one in own]), []
    for index in range(len(requests)):
        finish, answers = parts[index % world_size()][index // world_size()]
        if finish == "too_long":
            raise UserError(f"Chat {index + 1} and max_new_tokens exceed the model's context length; shorten it.")
        found.append([answer for answer in answers if answer["probability"] >= floor])
    return found[0] if single else found
