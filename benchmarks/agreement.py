"""Hold each fast path to the model's stock forward pass, in float32 and in bfloat16, on the same weights.

In float32 the two must agree closely. In bfloat16 both round, so each is compared with the stock pass in float32, and
the fast path may be at most three times as far off as the stock one.
"""

import argparse
import copy
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from harness import judge_settings, short_answers
from plain_scoring import Tuning, plain_scores
from workloads import QUESTIONS, SHORT, request

from reflectune.inference.engine.decoding import Job, StopRules, decode_plainly
from reflectune.inference.engine.sampler import Sampler, enumerate_answers, extend_samples
from reflectune.inference.engine.teacher_forcing import head_logits, last_tokens, read_rows
from reflectune.inference.generation import Request
from reflectune.inference.loading import LanguageModel
from reflectune.scoring.selfreflect import ScoreTask, selfreflect

Values = dict[Hashable, Any]  # numbers, tensors or texts
Check = Callable[[LanguageModel, list[Request]], tuple[Values, Values]]  # gives the fast path's, and the plain one's
_FLOAT32_ERROR = 1e-3  # relative to the values' size
_CHANGED_TEXTS = 0.03  # the share of samples that rounding may change by chance


def _stock(lm: LanguageModel, tokens: list[int], **options: Any) -> Any:
    return lm.model(input_ids=torch.tensor([tokens], device=lm.model.device), use_cache=False, **options)


def logits(lm: LanguageModel, requests: list[Request]) -> tuple[Values, Values]:
    """The prefix tree, which EAGLE, P(true) and likelihoods read."""
    prompts = [lm.chat.encode(one.messages) for one in requests]
    fast = [head_logits(lm, states[:, 0]) for states in read_rows(lm, prompts, [range(-8, 0)] * len(prompts))]
    return dict(enumerate(fast)), {row: _stock(lm, prompt).logits[0, -8:] for row, prompt in enumerate(prompts)}


def attention(lm: LanguageModel, requests: list[Request]) -> tuple[Values, Values]:
    """The last token's attention, which CSL reads."""
    prompts = [lm.chat.encode(one.messages) for one in requests]
    fast = {row: last.attention for row, last in last_tokens(lm, prompts)}
    lm.model.set_attn_implementation("eager")
    layers = (_stock(lm, prompt, output_attentions=True).attentions for prompt in prompts)
    return fast, {row: torch.cat([layer[0, :, -1] for layer in own]) for row, own in enumerate(layers)}


def scores(lm: LanguageModel, requests: list[Request]) -> tuple[Values, Values]:
    """SelfReflect."""
    answers = [question.removesuffix("?") for question in QUESTIONS]
    tasks = [ScoreTask(QUESTIONS[row], answers[:12], answers[12 + row : 16 + row], answers[20:26]) for row in range(2)]
    settings, tuning = judge_settings(), Tuning("sdpa", 16)
    fast = {row: result.scores for row, result in enumerate(selfreflect(lm, tasks, settings))}
    return fast, {row: plain_scores(lm, task, settings, (tuning, tuning)) for row, task in enumerate(tasks)}


def samples(lm: LanguageModel, requests: list[Request]) -> tuple[Values, Values]:
    """The sampler: the same seeds must give the same replies."""
    fast, plain = {}, {}
    for row, (asked, replies) in enumerate(zip(requests, Sampler(lm).generate(requests), strict=True)):
        job = Job(asked, lm.chat.encode(asked.messages), list(asked.seeds), StopRules(lm.chat, lm.model))
        decode_plainly(lm.model, [job], extend_samples)
        for seed, reply in zip(asked.seeds, replies, strict=True):
            fast[row, seed], plain[row, seed] = reply.text, job.replies[seed].text
    return fast, plain


def answer_logprob(lm: LanguageModel, asked: Request, text: str) -> float:
    """Return the log-probability of a reply's usual tokens and of stopping after them, from one stock pass."""
    reply = lm.chat.tokenize(text)
    rows = _stock(lm, lm.chat.encode(asked.messages) + reply).logits[0, -len(reply) - 1 :].float().log_softmax(-1)
    stop = rows[-1, sorted(StopRules(lm.chat, lm.model).stop_tokens)].logsumexp(0)
    return float(rows[range(len(reply)), reply].sum() + stop)


def enumeration(lm: LanguageModel, requests: list[Request]) -> tuple[Values, Values]:
    """The probabilities of the likely answers."""
    with short_answers(lm):
        found = enumerate_answers(lm, [replace(one, seeds=[None]) for one in requests], 0.01)
        fast = {(row, one.text): np.log(one.probability) for row, own in enumerate(found) for one in own.answers}
        return fast, {(row, text): answer_logprob(lm, requests[row], text) for row, text in fast}


CHECKS: tuple[Check, ...] = (logits, attention, scores, samples, enumeration)


def error(found: Values, truth: Values) -> float:
    """Return the share of texts that differ, or the relative error of numbers, over the keys that both have."""
    keys = [key for key in truth if key in found]
    if len(keys) <= len(truth) / 2:
        raise ValueError(f"Only {len(keys)} of {len(truth)} values can be compared.")
    if isinstance(truth[keys[0]], str):
        return sum(found[key] != truth[key] for key in keys) / len(keys)
    one, other = (
        torch.cat([torch.as_tensor(side[key]).double().cpu().flatten() for key in keys]) for side in (found, truth)
    )
    return float((one - other).norm() / other.norm())


@torch.no_grad()
def agreement(check: Check, lm: LanguageModel, options: argparse.Namespace) -> dict[str, Any]:
    """Run a check on a bfloat16 model and on a float32 copy of it."""
    requests = [request(options, SHORT, question, "agreement", 25) for question in QUESTIONS[:8]]
    lm.model.set_attn_implementation("sdpa")
    fast, truth = check(LanguageModel(copy.deepcopy(lm.model).float(), lm.chat), requests)
    rounded_fast, rounded_plain = check(lm, requests)
    exact, ours, stock = error(fast, truth), error(rounded_fast, truth), error(rounded_plain, truth)
    slack = _CHANGED_TEXTS if check is samples else _FLOAT32_ERROR
    return {
        "agrees": exact <= slack and ours <= 3 * stock + slack,
        "float32_error": exact,
        "bfloat16_error": ours,
        "stock_bfloat16_error": stock,
        "compared": len(truth),
    }
