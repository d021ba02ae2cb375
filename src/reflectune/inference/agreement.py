"""Test a server's samples against the exact probabilities of the same model's local weights."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import try_to_load_from_cache
from scipy.stats import binom
from torch import Tensor

from reflectune.errors import UserError, first_line
from reflectune.inference.loading import load_weights
from reflectune.settings.models import ModelSettings

log = logging.getLogger(__name__)

SAMPLES = 300  # a top-p of 0.95 leaves the last 5% empty, which chance does once in 5 million
_LARGEST_BYTES = 20 * 10**9  # weights that are loaded unasked
_HEAD = 40  # the commonest default of top-k
_TAIL_MASSES = (0.05, 0.1, 0.2, 0.35, 0.5, 0.75)
_CHANCE = 1e-5  # of a false alarm in each of the 14 comparisons
_MOST_UNKNOWN = 0.2


@dataclass(frozen=True)
class Agreement:
    """What the samples show, in words. Both are None where they agree."""

    lacking_tail: str | None = None  # too far for quantization to explain
    difference: str | None = None


def local_logits(settings: ModelSettings, prompt: list[int], *, any_size: bool) -> Tensor | None:
    """Return the logits after a prompt, from weights that are here already. On the CPU, as a server fills the GPU."""
    config = Path(settings.model, "config.json")
    if not config.is_file():
        config = Path(str(try_to_load_from_cache(settings.model, "config.json", revision=settings.revision)))
    files = [*config.parent.glob("model*.safetensors"), *config.parent.glob("pytorch_model*.bin")]
    here = (
        config.is_file() and files and all(f"of-{len(files):05}" in one.name or "-of-" not in one.name for one in files)
    )
    if not any_size and not (here and sum(one.stat().st_size for one in files) <= _LARGEST_BYTES):
        return None
    try:
        with torch.no_grad():
            logits: Tensor = load_weights(settings, dtype="auto").eval()(torch.tensor([prompt])).logits[0, -1]
    except (UserError, ImportError, RuntimeError) as error:  # quantized weights may need a GPU
        log.warning("The server is not compared with %s, which fails on the CPU: %s", settings.model, first_line(error))
        return None
    return logits.float()


def telling_temperature(logits: Tensor) -> float:
    """Return 1, or more where the model is so sure that a lacking tail would not show."""
    head = min(_HEAD, len(logits))
    return next((one for one in (1.0, 1.5) if (logits / one).softmax(-1).topk(head).values.sum() < 0.8), 2.0)


def visible(text: str) -> str:
    """Return what any server shows of a token: no blanks around it, and no part of a character."""
    return text.replace("\ufffd", "").strip()


def text_probabilities(logits: Tensor, texts: Sequence[str]) -> dict[str, float]:
    """Return the probability of each reply of one token. Rows past the tokenizer's vocabulary show nothing."""
    found: dict[str, float] = {}
    for index, probability in enumerate(logits.double().softmax(-1).tolist()):
        text = visible(texts[index]) if index < len(texts) else ""
        found[text] = found.get(text, 0) + probability
    return found


def compare(exact: Mapping[str, float], samples: Sequence[str]) -> Agreement:
    """Count the samples in several tails of the distribution, and hold each count to its binomial law."""
    counts, size = Counter(map(visible, samples)), len(samples)
    if (unknown := sum(count for text, count in counts.items() if text not in exact)) > _MOST_UNKNOWN * size:
        return Agreement(difference=f"{unknown} of {size} replies of one token are no token of the model")
    ranked = sorted(exact, key=exact.__getitem__, reverse=True)
    masses = np.cumsum([exact[text] for text in reversed(ranked)])[::-1].clip(0, 1)  # of each rank and all after it
    drawn = np.cumsum([counts[text] for text in reversed(ranked)])[::-1]
    size, difference = size - unknown, None
    for rank in sorted({_HEAD, *(int((masses > mass).sum()) for mass in _TAIL_MASSES)}, reverse=True):
        if rank < len(ranked):
            count, expected = int(drawn[rank]), size * masses[rank]
            found = f"{count} of {size} samples lie past the {rank} likeliest tokens, where {expected:.0f} should"
            too_few = binom.cdf(count, size, masses[rank]) < _CHANCE
            if too_few and count < expected / 4:
                return Agreement(lacking_tail=found)
            if too_few or binom.sf(count - 1, size, masses[rank]) < _CHANCE:
                difference = found
    return Agreement(difference=difference)
