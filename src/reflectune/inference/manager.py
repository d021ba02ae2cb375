"""Keep one language model in memory at a time, load it only when there is work, and swap adapters on it."""

import gc
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from reflectune.inference.backend import Backend
from reflectune.inference.generation import Generator
from reflectune.inference.hub import has_tokenizer
from reflectune.inference.local import LocalBackend
from reflectune.settings.models import GeneratorSettings, ModelSettings, NliSettings

if TYPE_CHECKING:
    from reflectune.inference.chat import Chat
    from reflectune.inference.loading import LanguageModel


class ModelSource(Protocol):
    """A model, and the adapter to put on it."""

    @property
    def model(self) -> GeneratorSettings: ...

    @property
    def adapter(self) -> Path | None: ...


class ModelManager:
    """The models of one stage. Heavy imports wait until one is asked for, so a finished stage is skipped at once."""

    def __init__(self, nli: NliSettings) -> None:
        self._nli_settings = nli
        self._nli: Any = None
        self._weights: dict[str, Any] | None = None
        self._model: LanguageModel | None = None
        self._adapter: Path | None = None
        self._wrapper: Any = None
        self._chats: dict[tuple[Path | None, bool], Chat] = {}  # by adapter, and by whether it thinks
        self._servers: dict[ModelSettings, Backend] = {}

    def model(self, settings: ModelSettings, adapter: Path | None = None, *, thinking: bool = False) -> "LanguageModel":
        """Return the model with exactly this adapter at work, or with none. It is valid until the next call.

        Going between one adapter and none is cheap: the adapter stays in place, and is only switched off and on.
        """
        from reflectune.inference.loading import load_model

        weights = settings.model_dump(include=set(ModelSettings.model_fields))
        if weights != self._weights:
            self.release()
        if self._wrapper is not None and adapter != self._adapter:
            self._set_aside(for_good=adapter is not None)
        if self._model is None:
            loaded = load_model(settings, thinking=thinking, adapter=adapter)
            self._model, self._weights, self._chats = loaded, weights, {}
            self._chats[adapter if has_tokenizer(adapter) else None, thinking] = loaded.chat
        if adapter is not None:
            from reflectune.inference.adapters import attach, switch

            if self._wrapper is None:
                self._weights = None  # a failed attempt may leave layers behind, so the model counts only after it
                self._wrapper, self._adapter, self._weights = attach(self._model.model, adapter), adapter, weights
            switch(self._wrapper, on=True)
        return replace(self._model, chat=self._chat(settings, adapter, thinking))

    def _set_aside(self, *, for_good: bool) -> None:
        """Make the model its base again. Where the adapter has rewritten base weights, that takes a new load."""
        from reflectune.inference.adapters import detach, switch

        if not self._wrapper.leaves_base_intact:
            self.release()
        elif for_good:
            detach(self._wrapper)
            self._wrapper = None
            self._chats = {key: chat for key, chat in self._chats.items() if key[0] is None}
        else:
            switch(self._wrapper, on=False)

    def _chat(self, settings: ModelSettings, adapter: Path | None, thinking: bool) -> "Chat":
        from reflectune.inference.loading import load_chat

        key = (adapter if has_tokenizer(adapter) else None, thinking)
        if key not in self._chats:
            self._chats[key] = load_chat(settings, thinking=thinking, adapter=adapter)
        return self._chats[key]

    def backend(self, checkpoint: ModelSource, needs: Collection[str] = ()) -> Backend:
        """Return a checkpoint's server if that supports all `needs`, or else its weights, which load on first use."""
        settings, adapter = checkpoint.model, checkpoint.adapter
        if settings.server is not None:
            if settings not in self._servers:
                from reflectune.inference.loading import load_chat
                from reflectune.inference.server import Server

                self._servers[settings] = Server(settings, load_chat(settings, thinking=settings.thinking))
            server = self._servers[settings]
            if not needs or server.supports >= set(needs):
                return server
        room = settings.thinking_tokens if settings.thinking else 0
        return LocalBackend(lambda thinking: self.model(settings, adapter, thinking=thinking), room)

    def writer(self, checkpoint: ModelSource) -> Generator:
        """Return what generates a checkpoint's text: its server, or the sampler on local weights."""
        return self.backend(checkpoint)

    def entailment(self, pairs: list[tuple[str, str]]) -> list[float]:
        """Return the probability that each premise entails its hypothesis."""
        if self._nli is None:
            from reflectune.inference.nli import Entailment

            self._nli = Entailment(self._nli_settings)
        return list(self._nli.probabilities(pairs))

    def release(self) -> None:
        """Free the language model's memory."""
        if self._model is not None:
            import torch

            self._model = self._wrapper = self._weights = None
            gc.collect()
            torch.cuda.empty_cache()
