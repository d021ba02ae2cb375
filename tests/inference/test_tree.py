import logging
import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from reflectune.common import UserError
from reflectune.inference.engine import attention as flat
from reflectune.inference.engine.sampler import enumerate_answers
from reflectune.inference.engine.teacher_forcing import PrefixCache, head_logits, read_rows
from reflectune.inference.generation import Request, chat_messages
from reflectune.inference.loading import auto_dtype, final_norm_of
from tests.families import EVERY, count_tokens, fail_above, family, plain_logits
from tests.tiny import tiny_model


def branching(seed, count=8, step=20):
    """Sequences that each continue an opening of an earlier one, and some positions of each."""
    rng, sequences = random.Random(seed), [[1] * 5]
    for _ in range(count):
        base = rng.choice(sequences)
        sequences.append(base[: rng.randint(len(base) // 2, len(base))] + rng.choices(range(200), k=step))
    return sequences, [[len(tokens) - 1, len(tokens) - 3] for tokens in sequences]


def assert_plain(lm, sequences, positions, states):
    for tokens, wanted, found in zip(sequences, positions, states, strict=True):
        torch.testing.assert_close(head_logits(lm, found[:, 0]), plain_logits(lm, tokens)[wanted], atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("name", EVERY)
def test_every_family_gives_its_own_logits(name):
    lm = family(name)
    sequences, positions = branching(1)
    assert max(map(len, sequences)) > 40  # past every window, and past the switch of rotary frequencies
    states = read_rows(lm, sequences, positions)
    assert_plain(lm, sequences, positions, states)
    torch.testing.assert_close(head_logits(lm, states[1], [7, 3]), head_logits(lm, states[1])[..., [7, 3]])


@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt2", "lfm2"])
def test_each_layer_gets_the_final_norm_once(name):
    lm = family(name)
    sequences, positions = branching(2, count=3)
    for tokens, wanted, found in zip(sequences, positions, read_rows(lm, sequences, positions, [2, 1]), strict=True):
        with torch.no_grad():
            hidden = lm.model(torch.tensor([tokens]), output_hidden_states=True).hidden_states
            expected = torch.stack([hidden[2][0], final_norm_of(lm.model)(hidden[1][0])], dim=1)
        torch.testing.assert_close(found, expected[wanted], atol=1e-4, rtol=1e-4)


@settings(max_examples=25)
@given(st.data())
def test_repeats_prefixes_and_unread_sequences_in_any_order(data):
    sequences = data.draw(st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=9), max_size=6))
    positions = [data.draw(st.lists(st.integers(-len(s), len(s) - 1), max_size=3)) for s in sequences]
    lm = family(data.draw(st.sampled_from(["mistral", "lfm2"])))
    assert_plain(lm, sequences, positions, read_rows(lm, sequences, positions))


def test_a_tree_of_many_passes_encodes_each_node_once():
    lm = family("qwen2")
    sequences, positions = branching(3, count=14, step=110)
    hook, sizes = count_tokens(lm)
    with hook:
        states = read_rows(lm, sequences, positions)
    assert len(sizes) > 2
    assert sum(sizes) == len({tuple(tokens[: end + 1]) for tokens in sequences for end in range(len(tokens))})
    assert_plain(lm, sequences, positions, states)


def test_the_plain_path_encodes_an_opening_once_and_is_logged_once(caplog):
    lm, sequences = family("lfm2"), [[*range(100), last] for last in range(10)]
    flat._log_plain_path.cache_clear()
    hook, sizes = count_tokens(lm)
    with hook, caplog.at_level(logging.WARNING):
        read_rows(lm, sequences, [[-1]] * 10)
        read_rows(lm, sequences, [[-1]] * 10)
    assert sizes.count(100) == 2
    assert max(sizes) == 100
    assert caplog.text.count("plain path") == 1


@pytest.mark.parametrize("name", ["lfm2", "mamba", "bloom"])
def test_the_plain_path_reads_many_sequences_in_a_pass(name):
    lm = family(name)
    sequences = [[*range(20), *[last] * (20 + last % 3)] for last in range(30)]
    positions = [[len(tokens) - 2, len(tokens) - 1] for tokens in sequences]
    hook, sizes = count_tokens(lm)
    with hook:
        states = read_rows(lm, sequences, positions)
    assert len(sizes) < 8
    assert_plain(lm, sequences, positions, states)


def test_a_model_that_looks_ahead_gets_no_padding():
    lm = tiny_model("gemma3_text", use_bidirectional_attention=True)
    sequences, positions = [[*range(30), *range(more)] for more in (1, 2, 2, 3)], [[29, 30]] * 4
    assert_plain(lm, sequences, positions, read_rows(lm, sequences, positions))


@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError("CUDA out of memory"), RuntimeError("DefaultCPUAllocator: can't allocate memory")]
)
def test_running_out_of_memory_halves_the_pass(error):
    lm = family("llama")
    sequences, positions = branching(4)
    hook, refused = fail_above(lm, 30, error)
    with hook:
        states = read_rows(lm, sequences, positions)
    assert refused
    assert_plain(lm, sequences, positions, states)


@pytest.mark.parametrize(("name", "room"), [("llama", 10**6), ("gemma2", 10**6), ("llama", 100), ("mamba", 0)])
def test_a_cache_spares_later_reads_what_earlier_ones_encoded(name, room, monkeypatch):
    if room:
        monkeypatch.setattr("reflectune.inference.engine.teacher_forcing.pool_tokens", lambda _: room)
    lm, (sequences, positions) = family(name), branching(5, count=14)
    cache, (counting, sizes) = PrefixCache(lm.model), count_tokens(lm)
    for part in (slice(0, None, 3), slice(1, None, 2), slice(None), slice(None)):
        sizes.clear()
        with fail_above(lm, 90 if room else 10**6, torch.OutOfMemoryError())[0]:
            states = read_rows(lm, sequences[part], positions[part], cache=cache)
        encoded = sum(sizes)
        assert_plain(lm, sequences[part], positions[part], states)
    counting.remove()
    assert (encoded <= 2 * len(sequences)) == (room > 100)  # at last only what is read


def test_another_error_comes_through_and_leaves_the_model_as_it_was():
    lm = family("llama")
    before = plain_logits(lm, range(9))
    hook, refused = fail_above(lm, 0, RuntimeError("broken"))
    with hook, pytest.raises(RuntimeError, match="broken"):
        read_rows(lm, [range(9)], [[8]], [1])
    assert len(refused) == 1
    assert torch.equal(plain_logits(lm, range(9)), before)


def test_an_unknown_layer_is_refused():
    with pytest.raises(UserError, match="blocks 1 to 2"):
        read_rows(family("llama"), [[1]], [[0]], [0])


def test_a_training_model_is_read_without_dropout_and_trains_on():
    lm = tiny_model("gpt2", num_key_value_heads=4, resid_pdrop=0.5)
    sequences, positions = branching(5, count=2)
    lm.model.train().gradient_checkpointing_enable()
    states = read_rows(lm, sequences, positions)
    assert all(module.training for module in lm.model.modules())
    tokens = torch.tensor([sequences[1]])
    lm.model(tokens, labels=tokens).loss.backward()
    assert all(parameter.grad is not None for parameter in lm.model.parameters())
    lm.model.eval()
    assert_plain(lm, sequences, positions, states)


def test_bfloat16_is_as_close_to_float32_as_the_models_own_pass():
    exact, rounded = tiny_model("mistral", sliding_window=6), tiny_model("mistral", sliding_window=6)
    rounded.model.bfloat16()
    sequences, positions = branching(6)
    truth, own = (
        torch.cat([plain_logits(lm, tokens)[wanted] for tokens, wanted in zip(sequences, positions, strict=True)])
        for lm in (exact, rounded)
    )
    ours = head_logits(rounded, torch.cat(read_rows(rounded, sequences, positions))[:, 0])
    assert ours.dtype == torch.float32
    assert (ours - truth).norm() < 1.3 * (own - truth).norm()


@pytest.mark.parametrize(("fast_bfloat16", "error"), [(False, 1e-4), (True, 3e-4)])
def test_the_head_of_a_bfloat16_model_runs_in_float32(monkeypatch, fast_bfloat16, error):
    if fast_bfloat16 and auto_dtype() != "bfloat16":
        pytest.skip("this CPU has no fast bfloat16")
    monkeypatch.setattr("reflectune.inference.loading._cpu_has_fast_bfloat16", lambda: fast_bfloat16)
    monkeypatch.setattr("reflectune.inference.loading._CAST_ROWS", 100)
    lm, request = tiny_model(), Request(chat_messages("", [], "Who?"), max_new_tokens=1, temperature=8)
    lm.model.bfloat16().lm_head.weight.data *= 8
    (states,) = read_rows(lm, [lm.chat.encode(request.messages)], [[-1]])
    exact = states[0].double() @ lm.model.lm_head.weight.double().T
    assert exact.max() > 16 and (exact.bfloat16() - exact).abs().max() > 0.03
    torch.testing.assert_close(head_logits(lm, states[0]), exact.float(), atol=error, rtol=0)
    (found,) = enumerate_answers(lm, [request], 1)
    assert found.greedy_probability == pytest.approx((exact / 8).softmax(-1).max().item(), rel=1e-4)
