"""What rules need of a tokenizer, kept in the run's cache: loading one imports torch, which takes seconds."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import cached_property
from importlib.metadata import version
from typing import Any

from reflectune.hashing import digest
from reflectune.inference.chat import Chat, Escaping
from reflectune.settings.models import GeneratorSettings
from reflectune.store.cache import remembered
from reflectune.store.run import Run


class CachedTokenizer:
    """Loads a model's tokenizer only for what it has not been asked before."""

    def __init__(self, run: Run, model: GeneratorSettings) -> None:
        self._run, self._model = run, model

    @cached_property
    def escaping(self) -> Escaping:
        """What makes messages safe for the chat template."""
        return Escaping(**self._remembered("escaping", lambda: asdict(self._chat.escaping)))

    @cached_property
    def template_options(self) -> dict[str, Any]:
        """The options under which the chat template renders our prompts."""
        return dict(self._remembered("options", lambda: self._chat.template_options))

    @cached_property
    def amended(self) -> bool:
        """Whether we fix the template's date or close its trace."""
        return bool(self._remembered("amended", lambda: self._chat.amended))

    def count_tokens(self, texts: Sequence[str]) -> list[int]:
        """Return the length of each text."""
        return list(self._remembered(list(texts), lambda: [len(self._chat.tokenize(text)) for text in texts]))

    def _remembered(self, asked: object, make: Callable[[], Any]) -> Any:
        name = digest(self._run.describe(self._model), asked)
        libraries = [version("transformers"), version("tokenizers")]
        return remembered(self._run.folder / "cache" / f"tokenizer-{name}.jsonl", [name, libraries], make)

    @cached_property
    def _chat(self) -> Chat:
        from reflectune.inference.loading import load_chat

        return load_chat(self._model, thinking=self._model.thinking)
