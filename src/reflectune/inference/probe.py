"""Before a server's replies are used, find out whether it samples as it is told to."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace

from reflectune.errors import UserError
from reflectune.inference.chat import Chat
from reflectune.inference.completions import Call, Reply
from reflectune.inference.generation import Request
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
        from reflectune.inference import agreement

        # A thinking model's first token is certain, so it is given a start.
        request = replace(PROBE, max_new_tokens=1, prefill="Words:" if chat.thinking else "")
        prompt = chat.encode(request.messages, request.prefill)
        logits = agreement.local_logits(model, prompt, any_size=bool(self.server.compare_weights))
        if logits is None:
            log.info("%s is not compared with local weights; server.compare_weights: true does that.", self.where)
            return False
        temperature = agreement.telling_temperature(logits)
        tokens = [[token] for token in range(len(chat.tokenizer))]
        texts = chat.tokenizer.batch_decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        received = self.send([Call(request, seed, temperature) for seed in range(1, agreement.SAMPLES + 1)])
        samples = [chat.without_special_tokens(replies[0].text) for replies in received]
        found = agreement.compare(agreement.text_probabilities(logits / temperature, texts), samples)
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
