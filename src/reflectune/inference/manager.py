"""Keep one language model in memory and swap adapters on it, and hand out backends, local or remote."""

import gc
import re
import warnings
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from pickle import UnpicklingError
from typing import Any, Protocol

import torch
from peft import PeftModel, get_peft_model_state_dict
from safetensors import SafetensorError
from safetensors.torch import load_file

from reflectune.common import UserError, first_line
from reflectune.inference.chat import Chat
from reflectune.inference.chat_server import ChatServer, ChatServerSettings
from reflectune.inference.encoders import Entailment
from reflectune.inference.engine.sampler import Sampler
from reflectune.inference.engine.teacher_forcing import answer_logprobs, option_logprobs
from reflectune.inference.generation import Completion, Generator, Message, Request
from reflectune.inference.identity import ADAPTER_FILES, adapter_weights, has_tokenizer
from reflectune.inference.loading import LanguageModel, input_device, is_out_of_memory, load_chat, load_model
from reflectune.inference.server import Server
from reflectune.settings.models import GeneratorSettings, ModelSettings, NliSettings


class BrokenAdapterError(UserError):
    def __init__(self, folder: Path, cause: str) -> None:
        super().__init__(f"The adapter in {folder} is broken: {cause}. Train or copy it again.")


def read_weights(folder: Path) -> dict[str, torch.Tensor]:
    """Open an adapter's file, and check that its tensors are there and finite."""
    path, config = adapter_weights(folder), folder / ADAPTER_FILES[0]
    # PEFT's wrapper turns such an adapter on after its invocation tokens. Our passes, and stock servers, never would.
    if config.is_file() and re.search(rb'"alora_invocation_tokens"\s*:\s*\[\s*\d', config.read_bytes()):
        raise UserError(f"The adapter in {folder} is an activated LoRA, which is not supported; use a plain LoRA.")
    try:
        weights = torch.load(path, "cpu", weights_only=True) if path.suffix == ".bin" else load_file(path)
    except UnpicklingError as error:  # torch's own message advises running the file's code
        raise BrokenAdapterError(folder, f"{path.name} is damaged, or holds more than weights") from error
    except (OSError, SafetensorError, RuntimeError, EOFError, KeyError, IndexError) as error:
        raise BrokenAdapterError(folder, first_line(error)) from error
    if not isinstance(weights, dict) or not all(isinstance(tensor, torch.Tensor) for tensor in weights.values()):
        raise BrokenAdapterError(folder, f"{path.name} holds more than weights")
    if not weights or any(tensor.numel() == 0 for tensor in weights.values()):
        raise BrokenAdapterError(folder, "it holds empty tensors, as when ZeRO-3 shards were not gathered")
    if not all(tensor.isfinite().all() for tensor in weights.values()):
        raise BrokenAdapterError(folder, "it holds NaN or infinite weights")
    return weights


def _fit_embeddings(model: Any, weights: dict[str, torch.Tensor]) -> None:
    """Resize the vocabulary to that of the embeddings which an adapter was saved with, if it has any."""
    embedding = model.get_input_embeddings()
    name = next(name for name, module in model.named_modules() if module is embedding).rpartition(".")[2]
    endings = tuple(f".{name}{wrapped}.weight" for wrapped in ("", ".base_layer", ".token_adapter.base_layer"))
    sizes = {len(tensor) for key, tensor in weights.items() if key.endswith(endings)}
    if sizes and embedding.num_embeddings not in sizes:
        model.resize_token_embeddings(max(sizes), mean_resizing=False)  # the adapter's rows replace them all


def attach(model: Any, folder: Path) -> Any:
    """Inject an adapter into `model` in place, and return PEFT's wrapper. After an error, discard the model."""
    weights = read_weights(folder)
    stored, device = set(weights), str(input_device(model))  # left to itself, PEFT reads to GPU 0 in every process
    try:
        _fit_embeddings(model, weights)
        with warnings.catch_warnings(action="ignore"):  # PEFT only warns of missing keys; they are an error below
            wrapper = PeftModel.from_pretrained(model, str(folder), autocast_adapter_dtype=False, torch_device=device)
    except (OSError, ValueError, RuntimeError, KeyError, TypeError) as error:
        if isinstance(error, RuntimeError) and is_out_of_memory(error):
            raise
        raise BrokenAdapterError(folder, f"it does not fit this base model ({first_line(error)})") from error
    if wrapper.active_peft_config.is_prompt_learning:
        raise BrokenAdapterError(folder, "prompt-tuning adapters are not supported")
    expected = set(get_peft_model_state_dict(wrapper, save_embedding_layers=False))
    if odd := (expected - stored) | {name for name in stored - expected if "lora_" in name}:
        raise BrokenAdapterError(folder, f"it does not fit this base model ({min(odd)} is missing or extra)")
    wrapper.leaves_base_intact = all("lora_" in name for name in stored) and (
        getattr(wrapper.active_peft_config, "init_lora_weights", None) in (True, False, "gaussian")
    )
    return wrapper.eval()


class Backend(Generator, Protocol):
    """A generator that may also give probabilities. Call only what `supports` names; all of that has thinking off."""

    @property
    def supports(self) -> frozenset[str]:
        """Some of "logprobs" (which covers `option_logprobs`) and "states"."""

    def logprobs(self, prompts: Sequence[Sequence[Message]], answers: Sequence[str]) -> list[list[float] | None]:
        """Return the log-probability of each token of each answer, without the stop token. None: too long."""

    def option_logprobs(self, prompts: Sequence[Sequence[Message]], options: Sequence[str]) -> list[list[float] | None]:
        """Return for each prompt the log-probability of the token that tells each option apart. None: too long."""

    def states(self) -> LanguageModel:
        """Return the local weights, for what reads layers or attention. They are valid until the next call."""


@dataclass(frozen=True)
class LocalBackend:
    """Fetches its model for every call, so that backends with and without an adapter can share one copy."""

    fetch: Callable[[bool], LanguageModel]  # takes whether the model is to think
    thinking_tokens: int = 0  # room for a trace, on top of each request's own limit
    supports = frozenset({"logprobs", "states"})

    def generate(self, requests: Sequence[Request]) -> list[list[Completion]]:
        longer = [replace(one, max_new_tokens=one.max_new_tokens + self.thinking_tokens) for one in requests]
        return Sampler(self.fetch(self.thinking_tokens > 0)).generate(longer)

    def logprobs(self, prompts: Sequence[Sequence[Message]], answers: Sequence[str]) -> list[list[float] | None]:
        return answer_logprobs(self.states(), prompts, answers)

    def option_logprobs(self, prompts: Sequence[Sequence[Message]], options: Sequence[str]) -> list[list[float] | None]:
        return option_logprobs(self.states(), prompts, options)

    def states(self) -> LanguageModel:
        return self.fetch(False)


class ModelSource(Protocol):
    """A model, and the adapter to put on it."""

    @property
    def model(self) -> GeneratorSettings: ...

    @property
    def adapter(self) -> Path | None: ...


def _server_of(settings: GeneratorSettings) -> Backend:
    if isinstance(settings.server, ChatServerSettings):
        return ChatServer(settings.model, settings.server)
    return Server(settings, load_chat(settings, thinking=settings.thinking))


class ModelManager:
    """The models of one stage. Each is loaded when it is first asked for, so a finished stage loads none."""

    def __init__(self, nli: NliSettings) -> None:
        self._nli = cache(lambda: Entailment(nli))
        self._server = cache(_server_of)
        self._weights: dict[str, Any] | None = None
        self._model: LanguageModel | None = None
        self._adapter: Path | None = None
        self._wrapper: Any = None
        self._switched_on = False
        self._chats: dict[tuple[Path | None, bool], Chat] = {}  # by adapter, and by whether it thinks

    def model(self, settings: ModelSettings, adapter: Path | None = None, *, thinking: bool = False) -> LanguageModel:
        """Return the model with exactly this adapter at work, or with none. It is valid until the next call.

        Going between one adapter and none is cheap: the adapter stays in place, and is only switched off and on.
        """
        weights = settings.model_dump(include=set(ModelSettings.model_fields))
        chat = (adapter if has_tokenizer(adapter) else None, thinking)
        leaving = self._wrapper is not None and adapter != self._adapter
        # Where an adapter has rewritten base weights, only a new load gives the base back.
        if weights != self._weights or (leaving and not self._wrapper.leaves_base_intact):
            self.release()
        elif leaving and adapter is not None:
            vars(self._wrapper.unload()).pop("peft_config", None)
            self._wrapper, self._chats = None, {key: own for key, own in self._chats.items() if key[0] is None}
        if self._model is None:
            self._model = load_model(settings, thinking=thinking, adapter=adapter)
            self._weights, self._chats = weights, {chat: self._model.chat}
        if adapter is not None and self._wrapper is None:
            self._weights = None  # a failed attempt may leave layers behind, so the model counts only after it
            self._wrapper = attach(self._model.model, adapter)
            self._adapter, self._weights, self._switched_on = adapter, weights, True
        elif self._wrapper is not None and self._switched_on != (adapter is not None):
            tuner, self._switched_on = self._wrapper.base_model, adapter is not None
            (tuner.enable_adapter_layers if self._switched_on else tuner.disable_adapter_layers)()
            tuner.requires_grad_(False)  # PEFT makes enabled layers trainable as well
        if chat not in self._chats:
            self._chats[chat] = load_chat(settings, thinking=thinking, adapter=adapter)
        return replace(self._model, chat=self._chats[chat])

    def backend(self, checkpoint: ModelSource, needs: Collection[str] = ()) -> Backend:
        """Return a checkpoint's server if that supports all `needs`, or else its weights, which load on first use."""
        settings, adapter = checkpoint.model, checkpoint.adapter
        if settings.server is not None and (not needs or self._server(settings).supports >= set(needs)):
            return self._server(settings)
        room = settings.thinking_tokens if settings.thinking else 0
        return LocalBackend(lambda thinking: self.model(settings, adapter, thinking=thinking), room)

    def writer(self, checkpoint: ModelSource) -> Generator:
        return self.backend(checkpoint)

    def entailment(self, pairs: list[tuple[str, str]]) -> list[float]:
        """Return the probability that each premise entails its hypothesis."""
        return self._nli().probabilities(pairs)

    def release(self) -> None:
        """Free the language model's memory."""
        if self._model is not None:
            self._model = self._wrapper = self._weights = None
            gc.collect()
            torch.cuda.empty_cache()
