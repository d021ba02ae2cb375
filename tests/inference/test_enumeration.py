import math
from collections import Counter

import pytest
import torch
from scipy.stats import chisquare

from reflectune.common import UserError
from reflectune.inference.engine import sampler as enumeration
from reflectune.inference.engine.sampler import Sampler, answer_probabilities, enumerate_answers
from reflectune.inference.generation import Request
from tests.runs import brief_model, terse_model


def ask(text, limit=6, **options):
    return Request([{"role": "user", "content": text}], max_new_tokens=limit, **options)


@torch.no_grad()
def plainly(lm, request, floor):
    """One uncached pass for each prefix. Returns the finished answers that reach the floor."""
    prompt, tokenizer = lm.chat.encode(request.messages), lm.chat.tokenizer
    found, waiting = Counter(), [([], 1.0)]
    while waiting:
        tokens, probability = waiting.pop()
        shares = probability * lm.model(torch.tensor([prompt + tokens])).logits[0, -1].double().softmax(-1)
        for token in (shares >= floor).nonzero()[:, 0].tolist():
            if token == tokenizer.eos_token_id:
                found[tokenizer.decode(tokens).strip()] += shares[token].item()
            elif len(tokens) + 1 < request.max_new_tokens:
                waiting.append(([*tokens, token], shares[token].item()))
    return found


def above(found, floor):
    return {one.text: one.probability for one in found.answers if one.probability >= floor}


@pytest.mark.parametrize("flat", [True, False])
@pytest.mark.parametrize("seed", range(3))
def test_a_batch_equals_one_uncached_pass_for_each_prefix(monkeypatch, seed, flat):
    monkeypatch.setattr(enumeration, "supports_flat_pass", lambda *_: flat)
    monkeypatch.setattr(enumeration, "_CPU_ROWS", 40)  # so that prompts wait for room
    monkeypatch.setattr(enumeration, "_CPU_HEAD_ROWS", 5)
    lm, floor = terse_model(seed=seed), 0.006
    requests = [ask(text) for text in ("Who?", "What is item 3?", "Who?", "What is item 44, then?")]
    for request, found in zip(requests, enumerate_answers(lm, requests, floor), strict=True):
        expected = plainly(lm, request, floor)
        assert len(expected) > 2
        assert above(found, floor) == pytest.approx(dict(expected), abs=1e-6)
        assert [one.probability for one in found.answers] == sorted(one.probability for one in found.answers)[::-1]


@pytest.mark.parametrize("options", [{"limit": 3}, {"limit": 5, "stop": ("c",)}])
def test_samples_converge_on_the_enumerated_probabilities(options):
    lm, count = terse_model(), 4000
    biases = lm.model.lm_head.weight.data[:, 0]
    biases[biases == 0] = -9  # no rare spellings of an answer, which would fall below the floor
    (found,) = enumerate_answers(lm, [ask("Who?", **options)], 1e-4)
    (samples,) = Sampler(lm).generate([ask("Who?", seeds=range(count), **options)])
    seen = Counter(one.text for one in samples if one.finish == "stop")
    likely = above(found, 0.01)
    observed, expected = [seen[text] for text in likely], [count * share for share in likely.values()]
    assert len(likely) > 2
    assert chisquare([*observed, count - sum(observed)], [*expected, count - sum(expected)]).pvalue > 0.001
    cut_off = sum(one.finish == "length" for one in samples) / count
    assert found.cut_off - 0.03 < cut_off < found.cut_off + found.unexplored + 0.03


def test_the_greedy_answer_is_followed_below_the_floor():
    lm = brief_model()
    (found,), ((greedy,),) = enumerate_answers(lm, [ask("Who?", 12)], 0.99), Sampler(lm).generate([ask("Who?", 12)])
    assert found.greedy == greedy
    assert found.weighted == [(greedy.text, found.greedy_probability)]
    assert math.isclose(found.unexplored, 1 - found.greedy_probability)


def test_a_forced_pass_gives_an_answer_its_enumerated_probability():
    lm, request = terse_model(), ask("Who?")
    likely = above(enumerate_answers(lm, [request], 0.01)[0], 0.01)
    forced = answer_probabilities(lm, [request.messages] * len(likely), list(likely))
    assert forced == pytest.approx(list(likely.values()), rel=1e-3)


def test_a_prompt_past_the_context_length_has_no_answers():
    long, short = enumerate_answers(terse_model(), [ask("word " * 5000), ask("Who?")], 0.02)
    assert (long.answers, long.greedy.finish, long.unexplored) == ([], "too_long", 1)
    assert short.answers


@pytest.mark.parametrize("floor", [0, -1, 2, math.nan])
def test_a_floor_that_is_no_probability_is_refused(floor):
    with pytest.raises(UserError, match="floor must be a probability"):
        enumerate_answers(terse_model(), [ask("Who?")], floor)
