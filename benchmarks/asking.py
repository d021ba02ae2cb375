"""Time `ask` in batches, for a summary and its likelihood, against the sampler's plain greedy answer."""

import argparse
import math
from statistics import fmean
from typing import Any

import torch
from harness import Cost
from workloads import QUESTIONS

import reflectune
from reflectune.data.question import Question
from reflectune.inference.engine.sampler import Sampler
from reflectune.inference.generation import Request
from reflectune.inference.loading import LanguageModel
from reflectune.store.run import Run
from reflectune.summaries.prompts import answer_messages


@torch.no_grad()
def stock_likelihood(lm: LanguageModel, asked: Request, answer: str) -> float:
    reply = lm.chat.tokenize(answer)
    tokens = torch.tensor([lm.chat.encode(asked.messages) + reply[:-1]], device=lm.model.device)
    logprobs = lm.model(input_ids=tokens, logits_to_keep=len(reply)).logits[0].float().log_softmax(-1)
    return math.exp(logprobs[range(len(reply)), reply].mean())


def run(lm: LanguageModel, trained: Run, options: argparse.Namespace) -> dict[str, Any]:
    """Lower is better. `ask` did its work if its summaries can be read and its likelihoods are the stock model's."""
    questions, prompt = QUESTIONS[: 2 * options.questions], trained.answer_prompt  # half were not trained on
    requests = [Request(answer_messages(Question(text), prompt), [None], prompt.max_new_tokens) for text in questions]
    reflector = reflectune.load(trained.adapters.training("sft").final, device=options.device)
    wanted = {"outputs": ["summary", "likelihood"], "batch_size": len(questions), "progress": False}
    reflector.ask_many(questions[:1], **wanted)
    with Cost(options.device).measuring() as baseline:
        greedy = [reply.text for [reply] in Sampler(lm).generate(requests)]
    with Cost(options.device).measuring() as ours:
        replies = reflector.ask_many(questions, **wanted)
    rated = [(asked, reply) for asked, reply in zip(requests, replies, strict=True) if reply.answer][:4]
    errors = [abs(one.confidences["likelihood"] / stock_likelihood(lm, asked, one.answer) - 1) for asked, one in rated]
    readable = fmean(reply.shares is not None for reply in replies)
    return {
        "ratio": ours.seconds / baseline.seconds,
        "agrees": readable >= 0.75 and max(errors, default=1) < (1e-3 if lm.model.dtype == torch.float32 else 0.2),
        "readable": readable,
        "likelihood_error": max(errors, default=None),
        "questions": len(questions),
        "tokens_a_summary": fmean(len(lm.chat.tokenize(reply.summary)) for reply in replies),
        "tokens_an_answer": fmean(len(lm.chat.tokenize(text)) for text in greedy),
        "ours": ours,
        "baseline": baseline,
    }
