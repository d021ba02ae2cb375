"""Hold each fast path to the model's stock forward pass, in float32 and in bfloat16, on the same weights.

In float32 the two must agree closely. In bfloat16 both round, so each is compared with the stock pass in float32, and
the fast path may be at most three times as far off as the stock one.
"""

import copy
from collections.abc import Callable, Hashable
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from harness import QUESTIONS, Result, requests, short_answers

from reflectune.inference.engine.decoding import Job, StopRules, decode_plainly
from reflectune.inference.engine.sampler import Sampler, enumerate_answers, extend_samples
from reflectune.inference.engine.teacher_forcing import PrefixCache, head_logits, last_tokens, read_rows
from reflectune.inference.generation import Request
from reflectune.inference.loading import LanguageModel
from reflectune.scoring.selfreflect import ClozeEncoder, ScoreTask, cloze_distances, contexts_of, cut_clozes
from reflectune.settings import protocol

Values = dict[Hashable, Any]  # numbers, tensors or texts
Check = Callable[[LanguageModel, list[Request]], tuple[Values, Values]]  # gives the fast path's, and the plain one's
_FLOAT32_ERROR = 1e-3  # relative to the values' size
_CHANGED_TEXTS = 0.03  # the share of samples that rounding may change by chance
# The defaults of `JudgeSettings`, without pydantic.
JUDGE: Any = SimpleNamespace(
    temperature=protocol.TEMPERATURE,
    stop_words=protocol.STOP_WORDS,
    max_clozes=None,
    wording=SimpleNamespace(
        system=protocol.SYSTEM,
        reference_request=protocol.REFERENCE_REQUEST,
        summary_request=protocol.SUMMARY_REQUEST,
        sample_line=protocol.SAMPLE_LINE,
        reference_cloze=protocol.CLOZE_REQUEST,
        summary_cloze=protocol.CLOZE_REQUEST,
    ),
)


def _stock(lm: LanguageModel, tokens: list[int], **options: Any) -> Any:
    return lm.model(input_ids=torch.tensor([tokens], device=lm.model.device), use_cache=False, **options)


def logits(lm: LanguageModel, asked: list[Request]) -> tuple[Values, Values]:
    """The prefix tree, which EAGLE, P(true) and likelihoods read."""
    prompts = [lm.chat.encode(one.messages) for one in asked]
    fast = [head_logits(lm, states[:, 0]) for states in read_rows(lm, prompts, [range(-8, 0)] * len(prompts))]
    return dict(enumerate(fast)), {row: _stock(lm, prompt).logits[0, -8:] for row, prompt in enumerate(prompts)}


def attention(lm: LanguageModel, asked: list[Request]) -> tuple[Values, Values]:
    """The last token's attention, which CSL reads."""
    prompts = [lm.chat.encode(one.messages) for one in asked]
    fast = {row: last.attention for row, last in last_tokens(lm, prompts)}
    lm.model.set_attn_implementation("eager")
    layers = (_stock(lm, prompt, output_attentions=True).attentions for prompt in prompts)
    return fast, {row: torch.cat([layer[0, :, -1] for layer in own]) for row, own in enumerate(layers)}


def scores(lm: LanguageModel, asked: list[Request]) -> tuple[Values, Values]:
    """SelfReflect's distances, in two rounds as a race takes them: the second finds the contexts in its cache."""
    answers = [question.removesuffix("?") for question in QUESTIONS]
    task, cache = ScoreTask(QUESTIONS[0], answers[:12], answers[12:16], answers[20:24]), PrefixCache(lm.model)
    clozes, fast, plain = sorted(cut_clozes(task.held_out, JUDGE.stop_words)), {}, {}
    for some in (clozes[0::2], clozes[1::2]):
        (found,) = cloze_distances(lm, [task], [some], JUDGE, cache)
        fast |= {(text, one): own[place] for text, own in found.summaries.items() for place, one in enumerate(some)}

    def shares(context: Any) -> list[torch.Tensor]:
        forced = ClozeEncoder(lm.chat, clozes).encode(context)
        rows = (_stock(lm, one.tokens.tolist()).logits[0, -one.reads :] for one in forced)
        return [(own.float() / JUDGE.temperature).softmax(-1) for own in rows]

    reference, summaries = contexts_of(task, JUDGE.wording)
    expected = shares(reference)
    for text, context in summaries.items():
        for cloze, one, other in zip(clozes, expected, shares(context), strict=True):
            plain[text, cloze] = float((one - other).abs().sum() / 2)
    return fast, plain


def samples(lm: LanguageModel, asked: list[Request]) -> tuple[Values, Values]:
    """The sampler: the same seeds must give the same replies."""
    fast, plain = {}, {}
    for row, (request, replies) in enumerate(zip(asked, Sampler(lm).generate(asked), strict=True)):
        job = Job(request, lm.chat.encode(request.messages), list(request.seeds), StopRules(lm.chat, lm.model))
        decode_plainly(lm.model, [job], extend_samples)
        for seed, reply in zip(request.seeds, replies, strict=True):
            fast[row, seed], plain[row, seed] = reply.text, job.replies[seed].text
    return fast, plain


def answer_logprob(lm: LanguageModel, request: Request, text: str) -> float:
    """Return the log-probability of a reply's usual tokens and of stopping after them, from one stock pass."""
    reply = lm.chat.tokenize(text)
    rows = _stock(lm, lm.chat.encode(request.messages) + reply).logits[0, -len(reply) - 1 :].float().log_softmax(-1)
    stop = rows[-1, sorted(StopRules(lm.chat, lm.model).stop_tokens)].logsumexp(0)
    return float(rows[range(len(reply)), reply].sum() + stop)


def enumeration(lm: LanguageModel, asked: list[Request]) -> tuple[Values, Values]:
    """The probabilities of the likely answers."""
    with short_answers(lm):
        found = enumerate_answers(lm, [replace(one, seeds=[None]) for one in asked], 0.01)
        fast = {(row, one.text): np.log(one.probability) for row, own in enumerate(found) for one in own.answers}
        return fast, {(row, text): answer_logprob(lm, asked[row], text) for row, text in fast}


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
def agreement(check: Check, lm: LanguageModel) -> Result:
    """Run a check on a bfloat16 model and on a float32 copy of it."""
    asked = requests(QUESTIONS[:8], count=25, tokens=4)
    lm.model.set_attn_implementation("sdpa")
    fast, truth = check(LanguageModel(copy.deepcopy(lm.model).float(), lm.chat), asked)
    rounded_fast, rounded_plain = check(lm, asked)
    exact, ours, stock = error(fast, truth), error(rounded_fast, truth), error(rounded_plain, truth)
    slack = _CHANGED_TEXTS if check is samples else _FLOAT32_ERROR
    return {
        "agrees": exact <= slack and ours <= 3 * stock + slack,
        "float32_error": exact,
        "bfloat16_error": ours,
        "stock_bfloat16_error": stock,
        "compared": len(truth),
    }
