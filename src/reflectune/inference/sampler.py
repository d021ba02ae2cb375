"""Draw replies from local weights, over the whole vocabulary."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from reflectune.inference.batching import Batch
from reflectune.inference.flat import input_device, supports_flat_pass
from reflectune.inference.generation import Completion, Request
from reflectune.inference.loading import LanguageModel
from reflectune.inference.parts import evaluating, is_out_of_memory
from reflectune.inference.plain import sample_plainly
from reflectune.inference.replies import SamplingJob, StopRules

logger = logging.getLogger(__name__)

_CPU_SAMPLES, _GPU_SAMPLES = 512, 2048  # unfinished at a time


class Sampler:
    """A `Generator` whose replies depend, rounding apart, on nothing but the model, the prompt and the seed."""

    def __init__(self, lm: LanguageModel) -> None:
        self._lm = lm
        self._stop_rules = StopRules(lm.chat, lm.model)
        self._most_samples = _CPU_SAMPLES if input_device(lm.model).type == "cpu" else _GPU_SAMPLES

    def generate(self, requests: Sequence[Request]) -> list[list[Completion]]:
        """Return, for each request, one completion for each of its seeds."""
        jobs, most = [self._job(request) for request in requests], self._most_samples
        with evaluating(self._lm.model):
            while waiting := [part for job in jobs for part in _unfinished_parts(job, most)]:
                try:
                    self._run(waiting, most)
                except RuntimeError as error:
                    if not is_out_of_memory(error) or most == 1:
                        raise
                    most = max(1, min(most, sum(len(job.seeds) for job in waiting)) // 2)
                    logger.info("Out of memory: going on with %d samples at a time.", most)
        return [[job.replies[seed] for seed in job.request.seeds] for job in jobs]

    def _job(self, request: Request) -> SamplingJob:
        prompt = np.array(self._lm.chat.encode(request.messages, request.prefill), dtype=np.int32)
        job = SamplingJob(request, prompt, list(dict.fromkeys(request.seeds)), self._stop_rules, {})
        if len(prompt) + request.max_new_tokens > (self._lm.window or np.inf):
            job.replies = dict.fromkeys(job.seeds, Completion("", "too_long"))
        elif request.max_new_tokens < 1:
            job.replies = dict.fromkeys(job.seeds, Completion("", "length"))
        return job

    def _run(self, jobs: Sequence[SamplingJob], most_samples: int) -> None:
        model, batched = self._lm.model, []
        for job in jobs:
            if supports_flat_pass(model, len(job.prompt) + job.request.max_new_tokens):
                batched.append(job)
            else:
                sample_plainly(model, job.root())
        if batched:
            Batch(model, batched, most_samples).run()


def _unfinished_parts(job: SamplingJob, size: int) -> list[SamplingJob]:
    seeds = [seed for seed in job.seeds if seed not in job.replies]
    return [replace(job, seeds=seeds[start : start + size]) for start in range(0, len(seeds), size)]
