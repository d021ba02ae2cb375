"""EAGLE, P(true), likelihood and CSL against one plain forward pass a prompt."""

import math

import numpy as np
import pytest
import torch
from peft import LoraConfig, inject_adapter_in_model
from pydantic import ValidationError
from sklearn.metrics import roc_auc_score
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from reflectune.common import UserError
from reflectune.confidence.baselines import AnswerLogprobs, Csl, Likelihood, PTrue
from reflectune.confidence.eagle import Eagle, EagleRecord, Rating, eagle_confidence, rate
from reflectune.confidence.estimator import Evidence, Passes
from reflectune.confidence.rater import OWN_MESSAGES
from reflectune.data.question import Question
from reflectune.inference.chat import Chat
from reflectune.inference.engine.teacher_forcing import answer_logprobs
from reflectune.inference.generation import chat_messages
from reflectune.inference.loading import LanguageModel
from reflectune.inference.manager import LocalBackend
from reflectune.settings.stages import ConfidenceSettings, EagleSettings
from tests.families import MAIN, count_tokens, family, plain_logits
from tests.tiny import tiny_model

EXAMPLES = [{"question": "1?", "answer": "1", "correct": True}, {"question": "2?", "answer": "3", "correct": False}]
EAGLE = EagleSettings(system="Rate.", user="{question}={answer};", examples=EXAMPLES)
SETTINGS = ConfidenceSettings(eagle=EAGLE, p_true_system="True?")
PAIRS = [("Capital?", "Rome"), ("Capital?", "Milan"), ("Who wrote it, and when?", "an assistant"), ("{x}", "é")]


def prompt(lm, pair, system="Rate.", shown="90"):
    return lm.chat.encode(chat_messages(system, [("1?=1;", shown[0]), ("2?=3;", shown[1])], f"{pair[0]}={pair[1]};"))


def judging_prompt(lm, pair):
    return prompt(lm, pair, "True?", ["true", "false"])


def inputs(lm, pairs, settings, needs=()):
    passes = Passes(LocalBackend(lambda _: lm), OWN_MESSAGES, settings, None, None, frozenset(needs))
    return [(Question(question), answer) for question, answer in pairs], passes


def p_true(lm, pairs, settings, needs=()):
    return PTrue("p_true").estimate(*inputs(lm, pairs, settings, needs))


def likelihoods(lm, pairs):
    return Likelihood("likelihood").estimate(*inputs(lm, pairs, SETTINGS))


def head_confidences(lm, pairs, logprobs, settings):
    items, passes = inputs(lm, pairs, settings, Csl.needs)
    passes.cached("likelihood", None, items, lambda _: [AnswerLogprobs(logprobs=row) for row in logprobs])
    return Csl("csl").features(items, passes)


def csl(row, heads):
    return Csl("csl").apply(np.array(row), heads)


def logprobs_of(lm, pairs):
    return answer_logprobs(lm, [chat_messages("", [], question) for question, _ in pairs], [a for _, a in pairs])


@pytest.mark.parametrize("name", MAIN)
@torch.no_grad()
def test_eagle_reads_each_layer_as_a_plain_pass_does_and_the_last_is_the_models_own(name):
    lm = family(name)
    digits, decoder = lm.chat.tokenize("0123456789"), lm.model.get_decoder()
    norm = getattr(decoder, {"gpt2": "ln_f", "lfm2": "embedding_norm"}.get(name, "norm"))
    for pair, rating in zip(PAIRS, rate(lm, PAIRS, EAGLE), strict=True):
        output = lm.model(torch.tensor([prompt(lm, pair)]), output_hidden_states=True)
        first, own = lm.model.lm_head(norm(output.hidden_states[1]))[0, -1], output.logits[0, -1]
        if name == "gemma2":
            first = 2 * torch.tanh(first / 2)
        np.testing.assert_allclose(rating.digit_logits, torch.stack([first, own])[:, digits], atol=1e-4)
        assert rating.digit_mass == pytest.approx(own.softmax(-1)[digits].sum().item(), abs=1e-5)


@pytest.mark.parametrize("name", MAIN)
@torch.no_grad()
def test_likelihood_p_true_and_csl_equal_plain_passes_with_whole_attention_maps(name):
    lm = family(name)
    logprobs = logprobs_of(lm, PAIRS)
    alone = p_true(lm, PAIRS, SETTINGS)
    truths, heads = p_true(lm, PAIRS, SETTINGS, Csl.needs), head_confidences(lm, PAIRS, logprobs, SETTINGS)
    means = likelihoods(lm, PAIRS)
    for row, (question, answer) in enumerate(PAIRS):
        asked, said = lm.chat.encode(chat_messages("", [], question)), lm.chat.tokenize(answer)
        expected = plain_logits(lm, asked + said).log_softmax(-1)[len(asked) - 1 : -1][range(len(said)), said]
        assert logprobs[row] == pytest.approx(expected.tolist(), abs=1e-4)
        assert means[row] == pytest.approx(expected.mean().exp().item(), rel=1e-3)

        output = lm.model(torch.tensor([judging_prompt(lm, PAIRS[row])]), output_attentions=True)
        truth = output.logits[0, -1, lm.chat.tokenize("tf")].softmax(-1)[0].item()
        assert [alone[row], truths[row]] == pytest.approx([truth, truth], abs=1e-4)

        end = -len(lm.chat.tokenize(";<|im_end|>\n<|im_start|>assistant\n"))
        weights = torch.cat(output.attentions, dim=1)[0, :, -1, end - len(said) : end]
        weights[weights.sum(-1) == 0] = 1
        if answer == "é":  # two tokens of one character, which cannot be told apart
            weights[:] = 1
        assert heads[row] == pytest.approx((weights @ expected / weights.sum(-1)).exp().tolist(), rel=1e-3)


def test_csl_finds_an_answer_that_a_sliding_window_holds_only_in_part():
    lm = tiny_model("mistral", sliding_window=16)  # the last token sees 13 of the template's, ";" and "me"
    (heads,) = head_confidences(lm, PAIRS[:1], [[-9.0, -9.0, -1.0, -1.0]], SETTINGS)
    assert heads == pytest.approx([math.exp(-1)] * 8)


def test_a_batch_equals_single_prompts_and_encodes_the_examples_once():
    lm = tiny_model()
    pairs = [*PAIRS, ("Capital?", "Bologna")]
    logprobs = logprobs_of(lm, pairs)
    hook, sizes = count_tokens(lm)
    ratings = rate(lm, pairs, EAGLE)
    assert sum(sizes) < 0.6 * sum(len(prompt(lm, pair)) for pair in pairs)
    sizes.clear()
    heads = head_confidences(lm, pairs, logprobs, SETTINGS)
    assert sum(sizes) < 0.6 * sum(len(judging_prompt(lm, pair)) for pair in pairs)
    hook.remove()
    for row, pair in enumerate(pairs):
        np.testing.assert_allclose(rate(lm, [pair], EAGLE)[0].digit_logits, ratings[row].digit_logits, atol=1e-4)
        assert head_confidences(lm, [pair], [logprobs[row]], SETTINGS)[0] == pytest.approx(heads[row], rel=1e-3)
    assert lm.model.config._attn_implementation == "sdpa"


def test_an_injected_adapter_is_part_of_the_model_that_rates():
    lm = tiny_model()
    (before,) = rate(lm, PAIRS[:1], EAGLE)
    inject_adapter_in_model(LoraConfig(target_modules=["v_proj", "down_proj"], init_lora_weights=False), lm.model)
    (after,) = rate(lm, PAIRS[:1], EAGLE)
    own = plain_logits(lm, prompt(lm, PAIRS[0]))[-1, lm.chat.tokenize("0123456789")].tolist()
    assert after.digit_logits[-1] == pytest.approx(own, abs=1e-4)
    assert before.digit_logits[-1] != pytest.approx(own, abs=1e-2)


def test_a_thinking_model_is_asked_with_thinking_off():
    thinking, plain = tiny_model(template="qwen3", thinking=True), tiny_model(template="qwen3")
    assert rate(thinking, PAIRS, EAGLE) == rate(plain, PAIRS, EAGLE)
    assert logprobs_of(thinking, PAIRS) == logprobs_of(plain, PAIRS)


def sentencepiece_model(joined):
    """A Llama 2 style template, where a space opens the reply. `joined` pieces have a token with their space."""
    pieces = ["</s>", "▁", *map(chr, range(33, 127)), "\n", *(f"▁{piece}" for piece in joined)]
    backend = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=0))
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    template = (
        "{% for m in messages %}{% if m.role == 'assistant' %}{{ ' ' + m.content }}</s>"
        "{% else %}[INST] {{ m.content }} [/INST]{% endif %}{% endfor %}"
    )
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", chat_template=template)
    return LanguageModel(tiny_model().model, Chat(tokenizer)), pieces.index


@pytest.mark.parametrize("space_is_a_token", [True, False])
def test_the_digit_is_read_after_the_space_that_a_sentencepiece_template_writes(space_is_a_token):
    lm, token = sentencepiece_model("" if space_is_a_token else "0123456789")
    tokens = prompt(lm, PAIRS[0]) + [token("▁")] * space_is_a_token
    digits = [token(digit if space_is_a_token else f"▁{digit}") for digit in "0123456789"]
    (rating,) = rate(lm, PAIRS[:1], EAGLE)
    assert rating.digit_logits[-1] == pytest.approx(plain_logits(lm, tokens)[-1, digits].tolist(), abs=1e-4)


@torch.no_grad()
def test_csl_aligns_an_answer_whose_tokens_differ_in_the_judging_prompt():
    lm, token = sentencepiece_model(["Ro"])  # the reply is "▁Ro", "m", "e"; after "=" it is "R", "o", "m", "e"
    logprobs = logprobs_of(lm, PAIRS[:1])
    (heads,) = head_confidences(lm, PAIRS[:1], logprobs, SETTINGS)
    tokens = [*judging_prompt(lm, PAIRS[0]), token("▁")]
    lm.model.set_attn_implementation("eager")
    attention = torch.cat(lm.model(torch.tensor([tokens]), output_attentions=True).attentions, dim=1)[0, :, -1]
    weights = attention[:, tokens.index(token("R")) :][:, :4]
    expected = weights @ torch.tensor(logprobs[0])[[0, 0, 1, 2]] / weights.sum(-1)
    assert heads == pytest.approx(expected.exp().tolist(), rel=1e-3)


def test_what_is_empty_or_past_the_window_has_no_confidence_and_is_counted(caplog):
    lm = tiny_model(max_position_embeddings=150)
    lm.model.name_or_path = "a model with a short context"
    pairs = [("Why? " * 40, "No"), ("Why?", ""), PAIRS[0]]
    logprobs = logprobs_of(lm, pairs)
    assert logprobs[:2] == [None, []]
    for found in (likelihoods(lm, pairs), head_confidences(lm, pairs, logprobs, SETTINGS)):
        assert [value is None for value in found] == [True, True, False]
    for found in (rate(lm, pairs, EAGLE), p_true(lm, pairs, SETTINGS)):
        assert [value is None for value in found] == [True, False, False]
    assert "1 prompts exceed" in caplog.text
    rate(lm, pairs, EAGLE)
    assert caplog.text.count("seldom rates an answer with a digit") == 1
    assert rate(lm, [], EAGLE) == logprobs_of(lm, []) == head_confidences(lm, [], [], SETTINGS) == []


def test_a_model_without_attention_has_no_csl(caplog):
    lm = family("mamba")
    assert head_confidences(lm, PAIRS[:1], logprobs_of(lm, PAIRS[:1]), SETTINGS) == [None]
    assert "CSL is left out" in caplog.text


def test_the_estimators_agree_with_hand_arithmetic():
    rating = Rating(np.log([[1, 1, 98], [1, 1, 98], [8, 1, 1], [1, 27, 1], [1, 1, 8]]).tolist(), 1.0)
    # Of five blocks, the third to the fifth count: their geometric means are 2, 3 and 2.
    assert eagle_confidence(rating, EagleSettings()) == pytest.approx((0.5 * 3 + 2) / 7)
    (items, passes), found = inputs(None, PAIRS[:1], SETTINGS), Evidence()
    passes.cached = lambda *_, **__: [EagleRecord(rating=rating)]
    Eagle("eagle").measure(items, passes, [found])
    assert found.raw == pytest.approx({"eagle": 0.5, "eagle_argmax": 0.5, "last_layer": 0.85, "self_eval": 1})
    assert found.layers == pytest.approx([0.985, 0.985, 0.15, 0.5, 0.85])
    assert eagle_confidence(rating, EagleSettings(layers=[-1])) == pytest.approx(0.85)
    weighted = EagleSettings(layers=[3, 5], layer_weights=[2, 1])
    assert eagle_confidence(rating, weighted) == pytest.approx((0.5 + 2) / 7)


def test_a_smaller_score_range_changes_the_prompt_the_examples_and_the_digits():
    lm = family("llama")
    (rating,) = rate(lm, PAIRS[:1], EAGLE.model_copy(update={"max_score": 4, "system": "To {max_score}."}))
    own = plain_logits(lm, prompt(lm, PAIRS[0], "To 4.", "40"))[-1, lm.chat.tokenize("01234")]
    assert rating.digit_logits[-1] == pytest.approx(own.tolist(), abs=1e-4)


def test_settings_that_cannot_work_are_refused():
    for wrong in ({"layers": [0]}, {"layer_weights": [1]}, {"layers": [1], "layer_weights": [0]}, {"max_score": 10}):
        with pytest.raises(ValidationError):
            EagleSettings(**wrong)
    with pytest.raises(UserError, match="the model has 2"):
        rate(family("llama"), PAIRS, EagleSettings(layers=[3]))


def test_heads_are_chosen_by_auroc_and_their_weights_averaged():
    rng = np.random.default_rng(0)
    rows, correct = rng.random((40, 12)), (rng.random(40) < 0.5).tolist()
    best = sorted(range(12), key=lambda head: -roc_auc_score(correct, rows[:, head]))[:3]
    assert Csl("csl").fit(rows, np.array(correct), ConfidenceSettings(csl_heads=3)) == best
    assert csl([0.1, 0.9, 0.4], [0, 2]) == pytest.approx(0.2)
    assert (csl([0.0, 0.5], [0, 1]), csl([0.1, 0.4], [])) == pytest.approx((0, 0.2))


@pytest.mark.slow
def test_a_real_model_writes_its_digit_where_eagle_reads_and_prefers_the_right_answer(smol):
    pairs = [("What is the capital of France?", f"The capital of France is {city}.") for city in ("Paris", "Oslo")]
    assert all(rating.digit_mass > 0.5 for rating in rate(smol, pairs, EagleSettings()))
    logprobs = logprobs_of(smol, pairs)
    right, wrong = likelihoods(smol, pairs)
    assert right > 2 * wrong
    right, wrong = head_confidences(smol, pairs, logprobs, ConfidenceSettings())
    assert len(right) == 30 * 9
    assert csl(right, []) > csl(wrong, [])
