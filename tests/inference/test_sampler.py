from collections import Counter
from copy import deepcopy

import numpy as np
import pytest
import torch
from scipy.stats import chisquare

from reflectune.common import UserError
from reflectune.inference.engine import attention as cascade
from reflectune.inference.engine import decoding
from reflectune.inference.engine.decoding import StopRules
from reflectune.inference.engine.sampler import Sampler, draw
from reflectune.inference.generation import Completion, Request, chat_messages
from tests.families import EVERY, count_tokens, fail_above, family, plain_logits
from tests.tiny import TEMPLATES, tiny_model


def ask(question, seeds=(None, 1, 2), tokens=5, system="Be brief.", **options):
    return Request(chat_messages(system, [], question), seeds, tokens, **options)


def plain_reply(lm, request, seed):
    """One sample on its own, with a whole forward pass for each token."""
    prompt, reply = lm.chat.encode(request.messages, request.prefill), []
    stream = None if seed is None else np.random.default_rng(seed)
    while len(reply) < request.max_new_tokens and lm.chat.tokenizer.eos_token_id not in reply:
        logits = plain_logits(lm, prompt + reply)[-1:] / request.temperature
        reply += [int(logits.argmax())] if seed is None else draw(logits, [[stream]])
    finish = "stop" if lm.chat.tokenizer.eos_token_id in reply else "length"
    return Completion(lm.chat.tokenizer.decode(reply, skip_special_tokens=True).strip(), finish)


def plain_replies(lm, requests):
    return [[plain_reply(lm, request, seed) for seed in request.seeds] for request in requests]


def peaked(name="llama"):
    """A model sure enough of itself that samples share branches, and part later."""
    lm = tiny_model(name, tie_word_embeddings=False)
    lm.model.lm_head.weight.data *= 5
    return lm


@pytest.mark.parametrize("name", EVERY)
def test_every_family_samples_as_the_plain_algorithm_does(name):
    lm = family(name)
    requests = [ask("Why?", (1,), tokens=8), ask("Who is it?", (None, 2), tokens=3, prefill="It")]
    assert Sampler(lm).generate(requests) == plain_replies(lm, requests)


@pytest.mark.parametrize("name", ["lfm2", "mamba", "bloom"])
def test_the_plain_path_decodes_prompts_of_unlike_lengths_together(name):
    lm = family(name)
    requests = [ask(letter * (1 + index % 4), (None, index), tokens=4) for index, letter in enumerate("abcdefgh")]
    hook, sizes = count_tokens(lm)
    with hook:
        replies = Sampler(lm).generate(requests)
    assert len(sizes) < 16
    assert replies == plain_replies(lm, requests)


def test_replies_that_cross_the_switch_of_rotary_frequencies():
    lm = family("phi3 longrope")
    request = ask("x" * 18, system="", tokens=8)
    assert len(lm.chat.encode(request.messages)) in range(35, 40)
    requests = [request, *(ask("x" * size, (1,), system="", tokens=8) for size in (19, 24, 25, 60, 62))]
    assert Sampler(lm).generate(requests) == plain_replies(lm, requests)


@pytest.mark.parametrize("most_samples", [2, 9, 512])
def test_a_sample_does_not_depend_on_its_batch(most_samples, monkeypatch):
    monkeypatch.setattr(cascade, "_CPU_PART", 400)
    lm = peaked()
    requests = [ask("Q" * (i % 4), range(i, 2 * i + 1), tokens=2 + i % 5, system="AB"[i // 5]) for i in range(7)]
    requests += [ask("Q", (5, 5, None, None)), ask("Q", ()), ask("Q", prefill="so")]
    requests += [ask("Q", range(4), temperature=temperature) for temperature in (0.5, 3)]
    monkeypatch.setattr(decoding, "_CPU_SAMPLES", most_samples)
    assert Sampler(lm).generate(requests) == plain_replies(lm, requests)


@pytest.mark.parametrize("temperature", [1, 1.4])
def test_two_token_replies_follow_the_exact_probabilities(temperature):
    lm, count = peaked(), 4000
    request, end = ask("Pick", range(count), tokens=2, temperature=temperature), lm.chat.tokenizer.eos_token_id
    lm.model.generation_config.update(do_sample=True, top_k=2, temperature=0.3)  # to be ignored
    prompt, expected = lm.chat.encode(request.messages), Counter()
    for first, share in enumerate((plain_logits(lm, prompt)[-1] / temperature).softmax(-1).tolist()):
        if share > 1e-3 and first != end:
            following = (plain_logits(lm, [*prompt, first])[-1] / temperature).softmax(-1)
            for second, next_share in enumerate(following.tolist()):
                text = lm.chat.tokenizer.decode([first, second], skip_special_tokens=True).strip()
                expected[text] += count * share * next_share
    observed = Counter(reply.text for reply in Sampler(lm).generate([request])[0])
    cells = [(observed[text], mean) for text, mean in expected.items() if mean >= 10]
    assert len(cells) > 10
    seen, means = zip(*cells, strict=True)
    assert chisquare([*seen, count - sum(seen)], [*means, count - sum(means)]).pvalue > 0.01


def test_a_draw_is_exact_across_bins_and_in_the_tail():
    logits, count = torch.randn(1, 700, generator=torch.Generator().manual_seed(0)) / 2, 30_000
    logits[0, 256:512] += 1
    observed = np.bincount(draw(logits, [[np.random.default_rng(0)] * count]), minlength=700)
    assert chisquare(observed, logits[0].double().softmax(-1).numpy() * count).pvalue > 0.01


def test_a_shared_opening_and_equal_samples_are_encoded_once(monkeypatch):
    lm = family("llama")
    requests = [ask(question, (None, None), tokens=4, system="s" * 300) for question in "abcdef"]
    prompts = [lm.chat.encode(request.messages) for request in requests]
    sampler = Sampler(lm)
    monkeypatch.setattr(decoding, "_CPU_SAMPLES", 2)  # the opening outlives the prompts that brought it in
    hook, sizes = count_tokens(lm)
    with hook:
        sampler.generate(requests)
    assert sum(sizes) <= len({tuple(prompt[: end + 1]) for prompt in prompts for end in range(len(prompt))}) + 6 * 3


def test_a_prompt_without_room_for_its_reply_is_too_long():
    lm = tiny_model(max_position_embeddings=64)
    room = 64 - len(lm.chat.encode(ask("Hi").messages))
    over, fits = Sampler(lm).generate([ask("Hi", tokens=room + 1), ask("Hi", tokens=room)])
    assert over == [Completion("", "too_long")] * 3
    assert all(reply.finish != "too_long" for reply in fits)


@pytest.mark.parametrize("name", ["llama", "lfm2"])
def test_running_out_of_memory_changes_no_reply(name):
    lm = deepcopy(family(name))  # the halved batch is remembered with the model
    requests = [ask(question, range(40), tokens=2, system="") for question in "ab"]
    expected = Sampler(lm).generate(requests)
    hook, refused = fail_above(lm, 24, torch.OutOfMemoryError())
    with hook:
        assert Sampler(lm).generate(requests) == expected
    assert refused
    hook, _ = fail_above(lm, 0, torch.OutOfMemoryError())
    with hook, pytest.raises(torch.OutOfMemoryError):
        Sampler(lm).generate(requests)


def test_a_halved_batch_is_remembered_and_grows_back_once_there_is_room():
    lm, requests = tiny_model(), [ask(question, range(40), tokens=2, system="") for question in "ab"]
    hook, refused = fail_above(lm, 24, torch.OutOfMemoryError())
    with hook:
        Sampler(lm).generate(requests)
        refused.clear()
        Sampler(lm).generate(requests)
    assert not refused
    for _ in range(100):
        Sampler(lm).generate([ask("a", [None], tokens=1, system="")])
    hook, sizes = count_tokens(lm)
    with hook:
        Sampler(lm).generate(requests)
    assert len(sizes) == 2


def test_the_head_takes_fewer_rows_of_a_larger_vocabulary():
    lm, rows = tiny_model(vocab_size=152_064), []
    lm.model.lm_head.register_forward_pre_hook(lambda _, inputs: rows.append(inputs[0].shape[1]))
    Sampler(lm).generate([ask("?", range(300), tokens=2)])
    # Up to six float32 copies of the logits are alive at once.
    assert sum(rows) > 200 and 6 * 4 * max(rows) * 152_064 < 0.45e9


@pytest.mark.parametrize("template", TEMPLATES)
def test_stop_tokens_come_from_tokenizer_config_and_template(template):
    lm = tiny_model(template=template)
    end_of_turn = lm.chat.tokenizer.eos_token_id
    lm.chat.tokenizer.add_special_tokens({"eos_token": "<|end_of_text|>"})
    lm.model.generation_config.eos_token_id = [3, 4]
    assert StopRules(lm.chat, lm.model).stop_tokens == {end_of_turn, lm.chat.tokenizer.eos_token_id, 3, 4}


@pytest.mark.parametrize(
    ("thinking", "written", "limit", "expected"),
    [
        (False, " Paris<|im_end|>x", 99, ("Paris", "stop")),
        (False, "Pa<|im_start|>ris", 4, ("Par", "length")),
        (False, "Paris\nRome", 99, ("Paris", "stop")),
        (False, "Zürich. Next", 99, ("Zürich", "stop")),
        (True, "<think>a\nb</think>\n\nParis\nRome", 99, ("Paris", "stop")),
        (True, "a\nb</think>Paris<|im_end|>", 99, ("Paris", "stop")),
        (True, "<think>a\nbcdefg", 6, ("", "length")),
    ],
)
def test_where_a_reply_ends_and_what_it_says(thinking, written, limit, expected):
    lm = tiny_model(template="qwen3", thinking=thinking)
    stop_rules, tokens = StopRules(lm.chat, lm.model), lm.chat.tokenize(written)
    request = ask("?", tokens=limit, stop=["\n", ". N"])
    replies = (stop_rules.completion(tokens[: end + 1], request) for end in range(len(tokens)))
    assert next(filter(None, replies)) == Completion(*expected)


def test_logits_that_overflowed_are_an_error_not_a_sample():
    lm = deepcopy(family("llama"))
    lm.model.lm_head.weight.data[5] = torch.nan
    with pytest.raises(UserError, match="not finite"):
        Sampler(lm).generate([ask("?")])


def test_a_watched_reply_is_seen_as_it_grows_and_can_be_ended_without_the_others():
    lm, seen = family("llama"), []
    watched = ask("Why?", (None,), tokens=8, watch=lambda *told: seen.append(told) or len(seen) < 3)
    ((cut,), (whole,)) = Sampler(lm).generate([watched, ask("Why?", (None,), tokens=8)])
    assert [(text.strip(), finish) for text, finish in seen] == [
        (plain_reply(lm, ask("Why?", tokens=count), None).text, None) for count in (1, 2, 3)
    ]
    assert (cut, whole) == tuple(plain_reply(lm, ask("Why?", tokens=count), None) for count in (3, 8))
