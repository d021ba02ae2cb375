"""Time the exact enumeration of a question's likely answers against 50 samples of it."""

import argparse
from collections import Counter
from dataclasses import replace
from typing import Any

from harness import Cost
from workloads import QUESTIONS, SHORT, request

from reflectune.inference.engine.sampler import Sampler, enumerate_answers
from reflectune.inference.generation import DEFAULT_FLOOR, Completion, Request
from reflectune.inference.loading import LanguageModel

Sampled = tuple[list[Request], list[list[Completion]], Cost]


def timed_samples(lm: LanguageModel, options: argparse.Namespace) -> Sampled:
    """Draw 50 short answers to each question."""
    requests = [request(options, SHORT, q, "timing", SHORT.samples) for q in QUESTIONS[: options.questions]]
    with Cost(options.device).measuring() as cost:
        samples = Sampler(lm).generate(requests)
    return requests, samples, cost


def run(lm: LanguageModel, options: argparse.Namespace, sampled: Sampled | None = None) -> dict[str, Any]:
    """Both sides agree if the listed answers are drawn about as often as their probabilities say."""
    requests, samples, sampling = sampled or timed_samples(lm, options)
    with Cost(options.device).measuring() as ours:
        found = enumerate_answers(lm, [replace(one, seeds=[None]) for one in requests], DEFAULT_FLOOR)
    gap = variance = mass = 0.0
    missed = 0
    for replies, enumerated in zip(samples, found, strict=True):
        counts = Counter(reply.text for reply in replies if reply.finish == "stop")
        listed = min(1.0, sum(answer.probability for answer in enumerated.answers))
        gap += sum(counts.pop(answer.text, 0) for answer in enumerated.answers) - len(replies) * listed
        variance += len(replies) * listed * (1 - listed)
        mass += listed / len(requests)
        missed += sum(count >= 10 for count in counts.values())  # below the floor, a chance of under one in a million
    z_score = gap / max(variance, 1e-12) ** 0.5
    return {
        "ratio": sampling.seconds / ours.seconds,
        "agrees": abs(z_score) < 4 and mass > 0 and not missed,
        "z_score": z_score,
        "frequent_answers_missed": missed,
        "questions": len(requests),
        "floor": DEFAULT_FLOOR,
        "listed_mass": mass,
        "answers_a_question": sum(len(one.answers) for one in found) / len(found),
        "ours": ours,
        "baseline": sampling,
    }
