"""The two small encoders: entailment, and sentence embeddings."""

import logging
from collections.abc import Sequence

import torch
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

from reflectune.common import UserError
from reflectune.inference.engine.teacher_forcing import padded_batches
from reflectune.inference.loading import from_pretrained, local_device, weight_options
from reflectune.settings.models import ModelSettings, NliSettings

log = logging.getLogger(__name__)


class Entailment:
    """A sequence classifier with an entailment label."""

    def __init__(self, settings: NliSettings) -> None:
        self.tokenizer = from_pretrained(AutoTokenizer, settings)
        options = weight_options(settings) | {"device_map": settings.device_map or {"": local_device()}}
        self.model = from_pretrained(AutoModelForSequenceClassification, settings, **options).eval()
        config = self.model.config
        labels = [int(index) for index, name in config.id2label.items() if name.lower().startswith("entail")]
        if len(labels) != 1:
            raise UserError(f"{settings.model} has no entailment label in its config; name a model trained for NLI.")
        self._label = labels[0]
        self._window = min(self.tokenizer.model_max_length, getattr(config, "max_position_embeddings", None) or 512)

    @torch.inference_mode()
    def probabilities(self, pairs: Sequence[tuple[str, str]]) -> list[float]:
        """Return the probability that each premise entails its hypothesis.

        A pair past the window gets 0, or 1 where its texts are equal. Cut short, two answers that
        differ only at the end would seem to agree.
        """
        distinct = list(dict.fromkeys((premise, hypothesis) for premise, hypothesis in pairs))
        if not distinct:
            return []
        premises, hypotheses = ([*map(self._escape_special_tokens, side)] for side in zip(*distinct, strict=True))
        encoded = self.tokenizer(premises, hypotheses, verbose=False)
        fitting = {row: len(tokens) for row, tokens in enumerate(encoded["input_ids"]) if len(tokens) <= self._window}
        if skipped := len(distinct) - len(fitting):
            log.warning("%d pairs of texts exceed the NLI model's %d tokens and were not read.", skipped, self._window)
        found = {pair: float(pair[0] == pair[1]) for pair in distinct}
        for rows in padded_batches(fitting):
            columns = {name: [column[row] for row in rows] for name, column in encoded.items()}
            batch = self.tokenizer.pad(columns, padding_side="right", return_tensors="pt").to(self.model.device)
            shares = self.model(**batch).logits.float().softmax(-1)[:, self._label]
            found.update(zip((distinct[row] for row in rows), shares.tolist(), strict=True))
        return [found[premise, hypothesis] for premise, hypothesis in pairs]

    def _escape_special_tokens(self, text: str) -> str:
        """Keep "[SEP]" in a text from ending it. DeBERTa's tokenizer finds it even with `split_special_tokens`."""
        for control in self.tokenizer.all_special_tokens:
            text = text.replace(control, f"{control[0]} {control[1:]}")
        return text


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
