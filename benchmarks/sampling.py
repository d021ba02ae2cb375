"""Time the sampler against `generate(num_return_sequences=n)` at its best batch size.

python benchmarks/sampling.py [--quick] [--json] [--device cuda]
"""

import argparse
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from harness import ATTENTIONS, Cost, load, note, report
from transformers import GenerationConfig
from workloads import QUESTIONS, SHORT, TEXTS, Style, chosen_styles, headline, request, workload_options

from reflectune.inference.engine.decoding import StopRules
from reflectune.inference.engine.sampler import Sampler
from reflectune.inference.engine.teacher_forcing import head_logits, read_rows
from reflectune.inference.generation import Request
from reflectune.inference.loading import LanguageModel

_CHECKED_TOKENS = 8


@torch.inference_mode()
def generate(lm: LanguageModel, requests: Sequence[Request], batch_size: int, top_k: int = 0) -> list[list[str]]:
    """Sample with the library, in calls of at most `batch_size` rows: part of a question's, or several questions'."""
    tokenizer, count = lm.chat.tokenizer, len(requests[0].seeds)
    stops = sorted(StopRules(lm.chat, lm.model).stop_tokens)
    unshaped = {"do_sample": True, "temperature": 1.0, "top_k": top_k, "top_p": 1.0, "repetition_penalty": 1.0}
    limits = {"max_new_tokens": requests[0].max_new_tokens, "eos_token_id": stops, "pad_token_id": stops[0]}
    texts: list[list[str]] = [[] for _ in requests]
    together = max(1, batch_size // count)
    for start in range(0, len(requests), together):
        prompts = [lm.chat.encode(one.messages) for one in requests[start : start + together]]
        inputs = tokenizer.pad({"input_ids": prompts}, padding_side="left", return_tensors="pt").to(lm.model.device)
        for done in range(0, count, batch_size):
            size = min(batch_size, count - done)
            config = GenerationConfig(**unshaped, **limits, num_return_sequences=size)
            new = lm.model.generate(**inputs, generation_config=config)[:, inputs["input_ids"].shape[1] :]
            for row, text in enumerate(tokenizer.batch_decode(new, skip_special_tokens=True)):
                texts[start + row // size].append(text.strip())
    return texts


def tune(lm: LanguageModel, requests: Sequence[Request], device: str) -> tuple[str, int]:
    """Choose the baseline's attention, then its rows a call: from a quarter of a question's, up while that helps.

    Every try is on the first question, so that sizes meet answers of like length.
    """
    count = len(requests[0].seeds)

    def rate(attention: str, size: int) -> float:
        lm.model.set_attn_implementation(attention)
        torch.manual_seed(0)
        try:
            with Cost(device).measuring() as cost:
                generate(lm, [replace(requests[0], seeds=range(size))], size)
        except torch.OutOfMemoryError:
            return 0
        return size / cost.seconds

    half = -(-count // 2)
    rates = {(attention, half): rate(attention, half) for attention in ATTENTIONS}
    attention, _ = max(rates, key=rates.__getitem__)
    rates[attention, -(-count // 4)] = rate(attention, -(-count // 4))
    size = count
    while size <= count * len(requests):
        rates[attention, size] = rate(attention, size)
        if rates[attention, size] < max(rates.values()):
            break
        size *= 2
    return max(rates, key=rates.__getitem__)


def traits(lm: LanguageModel, asked: Request, texts: Sequence[str]) -> np.ndarray:
    """Return [texts, 2]: each reply's length, and the mean surprisal of its opening, which any narrowing lowers."""
    prompt, replies = lm.chat.encode(asked.messages), [lm.chat.tokenize(text) for text in texts]
    openings = [reply[:_CHECKED_TOKENS] or [lm.chat.tokenizer.eos_token_id] for reply in replies]
    found = read_rows(lm, [prompt + o[:-1] for o in openings], [range(-len(o), 0) for o in openings])
    surprisals = [
        -head_logits(lm, states[:, 0]).log_softmax(-1)[range(len(opening)), opening].mean().item()
        for states, opening in zip(found, openings, strict=True)
    ]
    return np.column_stack([[len(reply) for reply in replies], surprisals])


def z_scores(
    lm: LanguageModel, requests: Sequence[Request], ours: list[list[str]], theirs: list[list[str]]
) -> dict[str, float]:
    """Compare two samplers' mean traits, question by question, in standard errors."""
    gap, variance = np.zeros(2), np.full(2, 1e-12)
    for asked, one, other in zip(requests, ours, theirs, strict=True):
        both = traits(lm, asked, one + other)
        gap += both[: len(one)].mean(0) - both[len(one) :].mean(0)
        variance += both.var(0, ddof=1) * (1 / len(one) + 1 / len(other))
    return dict(zip(("length", "surprisal"), (gap / np.sqrt(variance)).tolist(), strict=True))


def run(lm: LanguageModel, options: argparse.Namespace, style: Style) -> dict[str, Any]:
    requests = [request(options, style, q, "timing", style.samples) for q in QUESTIONS[: options.questions]]
    note(f"{style.name}: sampling")
    with Cost(options.device).measuring() as ours:
        texts = [[reply.text for reply in replies] for replies in Sampler(lm).generate(requests)]
    note(f"{style.name}: finding the baseline's best batch size")
    attention, batch_size = tune(lm, requests, options.device)
    lm.model.set_attn_implementation(attention)
    note(f"{style.name}: running the baseline")
    with Cost(options.device).measuring() as baseline:
        expected = generate(lm, requests, batch_size)
    note(f"{style.name}: {ours.seconds:.1f} s; baseline {baseline.seconds:.1f} s")
    gaps = z_scores(lm, requests, texts, expected)
    return {
        "speedup": baseline.seconds / ours.seconds,
        "z_scores": gaps,
        "agrees": max(map(abs, gaps.values())) < 4,
        "questions": len(requests),
        "samples": style.samples,
        "words_an_answer": float(np.mean([len(text.split()) for replies in texts for text in replies])),
        "baseline_tuning": {"attention": attention, "batch_size": batch_size},
        "ours": ours,
        "baseline": baseline,
    }


def main() -> None:
    options = workload_options(__doc__, questions=4)
    lm = load(options, TEXTS)
    warm_up = [request(options, SHORT, QUESTIONS[-1], "warm-up", 4)]
    Sampler(lm).generate(warm_up)
    generate(lm, warm_up, 4)
    results = {style.name: run(lm, options, style) for style in chosen_styles(options)}
    peak = max(result["ours"].peak_memory_mb for result in results.values())
    report(options, {"speedup": headline(results, "speedup"), "peak_memory_mb": peak, "workloads": results})
    if not all(result["agrees"] for result in results.values()):
        raise SystemExit("The samples' distribution differs from the baseline's.")


if __name__ == "__main__":
    main()
