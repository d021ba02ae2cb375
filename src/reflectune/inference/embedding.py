"""Sentence embeddings, for the rival that `check-judge` compares a judge with."""

from collections.abc import Sequence

import torch
from transformers import AutoModel, AutoTokenizer

from reflectune.inference.loading import from_pretrained
from reflectune.settings.models import ModelSettings


class Embedder:
    """An encoder whose token states are averaged."""

    def __init__(self, name: str) -> None:
        settings = ModelSettings(model=name)
        self._tokenizer = from_pretrained(AutoTokenizer, settings)
        self._model = from_pretrained(AutoModel, settings, dtype=torch.float32).eval()

    @torch.inference_mode()
    def distances(self, summaries: Sequence[str], answers: Sequence[str]) -> list[float]:
        """Return each summary's mean cosine distance to the answers."""
        batch = self._tokenizer([*summaries, *answers], padding=True, truncation=True, return_tensors="pt")
        states = self._model(**batch).last_hidden_state * batch["attention_mask"][..., None]  # [texts, tokens, hidden]
        vectors = torch.nn.functional.normalize(states.sum(1), dim=-1)
        return list((1 - vectors[: len(summaries)] @ vectors[len(summaries) :].T).mean(1).tolist())
