"""Check that a server samples the whole distribution, and that of the weights which the recipe names."""

import logging
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import try_to_load_from_cache
from scipy.stats import binom
from torch import Tensor

from reflectune.common import UserError, first_line
from reflectune.inference.chat import Chat
from reflectune.inference.generation import Request
from reflectune.inference.loading import load_weights
from reflectune.inference.server.connection import Call, Reply
from reflectune.settings.models import ModelSettings, ServerSettings

log = logging.getLogger(__name__)

PROBE = Request([{"role": "user", "content": "Make up five strange words. Write nothing else."}], max_new_tokens=16)
_SEEDS = range(1, 7)


@dataclass(frozen=True)
class Probe:
    """Asks a server one open question in several ways."""

    send: Callable[[list[Call]], list[list[Reply]]]
    server: ServerSettings
    where: str

    @property
    def _cure(self) -> str:
        return f"check that server.kind ({self.server.kind}) is right, and that it lets requests set the sampling"

    def check_temperature(self) -> None:
        """Refuse a server that ignores the temperature."""
        # At temperature 2 even a very sure model varies.
        if self._distinct([Call(PROBE, seed, 2.0) for seed in _SEEDS]) == 1:
            raise UserError(f"{self.where} ignores the temperature and always gives one reply; {self._cure}.")
        if self._mostly_differ([Call(PROBE, seed, 0.0) for seed in _SEEDS]):
            raise UserError(f"{self.where} ignores the temperature and samples at 0; {self._cure}.")

    def samples_together(self) -> bool:
        """Tell whether `n` gives samples that differ."""
        # llama.cpp refuses an `n` above its number of slots. Other servers may ignore `n`, or give all one seed.
        return self.server.kind != "llama.cpp" and self._distinct([Call(PROBE, 1, 2.0, len(_SEEDS))]) > 1

    def check_samples(self, model: ModelSettings, chat: Chat) -> None:
        """Refuse a server whose samples lack the model's tail, and warn of what is only doubtful."""
        if self.server.kind == "sglang" and self._mostly_differ([Call(PROBE, 1, 2.0)] * len(_SEEDS)):
            cure = "start it with --enable-deterministic-inference"
            log.warning("%s ignores seeds, so its samples cannot be repeated; %s.", self.where, cure)
        if self.server.compare_weights is not False and self._compare_with_weights(model, chat):
            return
        if self._mostly_differ([Call(PROBE, seed, 2.0, top_k=1) for seed in _SEEDS]):
            log.warning("%s ignores top_k, so a default of its own may narrow the samples; %s.", self.where, self._cure)

    def _compare_with_weights(self, model: ModelSettings, chat: Chat) -> bool:
        # A thinking model's first token is certain, so it is given a start.
        request = replace(PROBE, max_new_tokens=1, prefill="Words:" if chat.thinking else "")
        prompt = chat.encode(request.messages, request.prefill)
        logits = local_logits(model, prompt, any_size=bool(self.server.compare_weights))
        if logits is None:
            log.info("%s is not compared with local weights; server.compare_weights: true does that.", self.where)
            return False
        temperature = telling_temperature(logits)
        tokens = [[token] for token in range(len(chat.tokenizer))]
        texts = chat.tokenizer.batch_decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        received = self.send([Call(request, seed, temperature) for seed in range(1, SAMPLES + 1)])
        samples = [chat.without_special_tokens(replies[0].text) for replies in received]
        found = compare(text_probabilities(logits / temperature, texts), samples)
        if found.lacking_tail:
            raise UserError(
                f"{self.where} does not sample the whole distribution of {model.model} ({found.lacking_tail}); "
                f"{self._cure}. If it serves another model on purpose, set server.compare_weights: false."
            )
        if found.difference:
            message = "%s does not sample as %s does (%s); its weights, precision or chat template may differ."
            log.warning(message, self.where, model.model, found.difference)
        else:
            log.info("%s agrees with the local weights in %d samples.", self.where, len(samples))
        return True

    def _mostly_differ(self, calls: list[Call]) -> bool:
        """Batching moves logits a little, so replies that should be equal may differ, but not most of them."""
        return self._distinct(calls) > len(calls) / 2

    def _distinct(self, calls: list[Call]) -> int:
        return len({(reply.trace, reply.text) for replies in self.send(calls) for reply in replies})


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
