"""Keep one language model in memory at a time, load it only when there is work, and swap adapters on it."""

import gc
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from reflectune.inference.generation import Generator, Thinking
from reflectune.settings.models import GeneratorSettings, ModelSettings, NliSettings

if TYPE_CHECKING:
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
        self._servers: dict[ModelSettings, Generator] = {}

    def model(self, settings: ModelSettings, adapter: Path | None = None, *, thinking: bool = False) -> "LanguageModel":
        """Return the model with exactly this adapter on it, or with none. It is valid until the next call."""
        from reflectune.inference.chat import Chat
        from reflectune.inference.loading import LanguageModel, load_model

        weights = settings.model_dump(include=set(ModelSettings.model_fields))
        if self._wrapper is not None and (adapter != self._adapter or weights != self._weights):
            from reflectune.inference.adapters import detach

            if not detach(self._wrapper):
                self.release()
            self._wrapper = None
        if self._model is None or weights != self._weights:
            self.release()
            self._model, self._weights = load_model(settings, thinking=thinking), weights
        if self._model.chat.thinking != thinking:
            self._model = LanguageModel(self._model.model, Chat(self._model.chat.tokenizer, thinking=thinking))
        if adapter is not None and self._wrapper is None:
            from reflectune.inference.adapters import attach

            self._weights = None  # a failed attempt may leave layers behind, so the model counts only after it
            self._wrapper, self._adapter, self._weights = attach(self._model.model, adapter), adapter, weights
        return self._model

    def writer(self, checkpoint: ModelSource) -> Generator:
        """Return what generates a checkpoint's text: its server, or the sampler on local weights."""
        generator = self._generator(checkpoint)
        return Thinking(generator, checkpoint.model.thinking_tokens) if checkpoint.model.thinking else generator

    def _generator(self, checkpoint: ModelSource) -> Generator:
        settings = checkpoint.model
        if settings.server is None:
            from reflectune.inference.sampler import Sampler

            return Sampler(self.model(settings, checkpoint.adapter, thinking=settings.thinking))
        if settings not in self._servers:
            from reflectune.inference.loading import load_chat
            from reflectune.inference.server import Server

            self._servers[settings] = Server(settings, load_chat(settings, thinking=settings.thinking))
        return self._servers[settings]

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
