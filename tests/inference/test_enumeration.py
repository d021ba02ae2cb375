import math
from collections import Counter

import pytest
import torch
from scipy.stats import chisquare

from reflectune.common import UserError
from reflectune.inference.engine import decoding
from reflectune.inference.engine import sampler as enumeration
from reflectune.inference.engine.sampler import Sampler, answer_probabilities, enumerate_answers
from reflectune.inference.generation import Request
from tests.families import fail_above, plain_logits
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
        shares = probability * (plain_logits(lm, prompt + tokens)[-1].double() / request.temperature).softmax(-1)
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
    monkeypatch.setattr(decoding, "supports_flat_pass", lambda *_: flat)
    monkeypatch.setattr(decoding, "_CPU_SAMPLES", 40)  # so that prompts wait for room
    monkeypatch.setattr(enumeration, "_CPU_HEAD_ROWS", 5)
    lm, floor = terse_model(seed=seed), 0.006
    asked = [("Who?", 1), ("What is item 3?", 0.7), ("Who?", 1), ("Who?", 1.3), ("What is item 44, then?", 1)]
    requests = [ask(text, temperature=temperature) for text, temperature in asked]
    for request, found in zip(requests, enumerate_answers(lm, requests, floor), strict=True):
        expected = plainly(lm, request, floor)
        assert len(expected) > 2
        assert above(found, floor) == pytest.approx(dict(expected), abs=1e-6)
        assert [one.probability for one in found.answers] == sorted(one.probability for one in found.answers)[::-1]


@pytest.mark.parametrize("options", [{"limit": 3}, {"limit": 5, "stop": ("c",)}, {"limit": 3, "temperature": 0.6}])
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


@pytest.mark.parametrize("temperature", [1, 0.7])
def test_a_forced_pass_gives_an_answer_its_enumerated_probability(temperature):
    lm, request = terse_model(), ask("Who?", temperature=temperature)
    likely = above(enumerate_answers(lm, [request], 0.01)[0], 0.01)
    forced = answer_probabilities(lm, [request.messages] * len(likely), list(likely), temperature)
    assert forced == pytest.approx(list(likely.values()), rel=1e-3)


def test_a_prompt_past_the_context_length_has_no_answers():
    long, short = enumerate_answers(terse_model(), [ask("word " * 5000), ask("Who?")], 0.02)
    assert (long.answers, long.greedy.finish, long.unexplored) == ([], "too_long", 1)
    assert short.answers


@pytest.mark.parametrize("floor", [0, -1, 2, math.nan])
def test_a_floor_that_is_no_probability_is_refused(floor):
    with pytest.raises(UserError, match="floor must be a probability"):
        enumerate_answers(terse_model(), [ask("Who?")], floor)


def path_probability(lm, request, tokens):
    prompt = lm.chat.encode(request.messages)
    shares = (plain_logits(lm, prompt + tokens)[len(prompt) - 1 : -1].double() / request.temperature).softmax(-1)
    return shares[range(len(tokens)), tokens].prod().item()


def test_rivals_are_the_greedy_ends_of_the_next_likeliest_first_tokens_however_rare():
    lm, request = brief_model(), ask("Who?", 12, temperature=0.8)
    prompt, end, expected = lm.chat.encode(request.messages), lm.chat.tokenizer.eos_token_id, {}
    for first in plain_logits(lm, prompt)[-1].topk(3).indices.tolist():
        tokens = [first]
        while tokens[-1] != end:
            tokens.append(int(plain_logits(lm, prompt + tokens)[-1].argmax()))
        expected[lm.chat.tokenizer.decode(tokens[:-1])] = path_probability(lm, request, tokens)
    (found,), (alone,) = enumerate_answers(lm, [request], 0.99, rivals=2), enumerate_answers(lm, [request], 0.99)
    assert len(expected) == 3
    assert dict(found.weighted) == pytest.approx(expected, rel=1e-4)
    assert (found.greedy, len(alone.answers), alone.leaves) == (alone.greedy, 1, [])


def test_leaves_are_disjoint_and_each_has_the_probability_of_its_tokens():
    lm, request = terse_model(), ask("Who?", 3, temperature=0.8)
    (found,), end = enumerate_answers(lm, [request], 0.02, rivals=2), lm.chat.tokenizer.eos_token_id
    paths = [leaf.tokens if leaf.text is None else [*leaf.tokens, end] for leaf in found.leaves]
    expected = [path_probability(lm, request, path) for path in paths]
    assert [leaf.probability for leaf in found.leaves] == pytest.approx(expected, rel=6e-3)  # some keep three digits
    assert sum(other[: len(path)] == path for path in paths for other in paths) == len(paths)
    assert 0.9 < sum(expected) <= 1
    assert {leaf.text: leaf.probability for leaf in found.leaves if leaf.text is not None} == dict(found.weighted)


def test_running_out_of_memory_counts_no_answer_twice():
    lm, requests = terse_model(), [ask(f"Who is {number}?") for number in range(6)]
    expected = enumerate_answers(lm, requests, 0.02)
    hook, refused = fail_above(lm, 40, torch.OutOfMemoryError())
    with hook:
        found = enumerate_answers(lm, requests, 0.02)
    assert refused
    assert [dict(one.weighted) for one in found] == [pytest.approx(dict(one.weighted), rel=1e-4) for one in expected]
