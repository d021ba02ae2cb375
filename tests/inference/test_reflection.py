"""Answer, then reflect: the batch against one whole forward pass for each token."""

from functools import cache

import numpy as np
import pytest

from reflectune.inference.engine import decoding
from reflectune.inference.engine.reflection import Layout, read_reflection, reflect, reflection_text
from reflectune.inference.generation import Listed, Request, chat_messages
from tests.families import plain_logits
from tests.runs import terse_model

SHARES = [0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.95]
model = cache(terse_model)


def ask(question, answer, seeds=(None,), tokens=3):
    return Request(chat_messages("", [], question), seeds, tokens, answer)


def plain_reflection(lm, request, alternatives, seed):
    """The method as it is described, for a tokenizer with one token a byte and names that hold no space or digit."""
    tokenizer, tokenize, stream = lm.chat.tokenizer, lm.chat.tokenize, np.random.default_rng(seed)
    turns = [*request.messages, {"role": "assistant", "content": f"{request.prefill}@"}]
    whole = tokenizer.apply_chat_template(turns, tokenize=False, enable_thinking=False)
    tokens, answer, listed = tokenize(whole.partition("@")[0]), request.prefill, []
    while True:
        tokens += tokenize(" (")
        chances = plain_logits(lm, tokens)[-1, tokenize("0123456789")].softmax(-1).numpy()
        listed.append((answer, pytest.approx(chances @ SHARES, abs=1e-4), chances.argmax()))
        if len(listed) > alternatives:
            return listed
        tokens += tokenize(f"{chances.argmax()})\nassistant\n")
        answer, taken = "", {earlier[0].lower() for earlier, _, _ in listed}
        while True:
            top = plain_logits(lm, tokens)[-1].topk(20)
            scores = top.values.numpy() + (0 if seed is None else stream.gumbel(size=20))
            ranked = [tokenizer.decode(top.indices[place]) for place in np.argsort(-scores)]
            piece = next(one for one in ranked if answer or one not in {tokenizer.eos_token, *taken})
            if piece == tokenizer.eos_token or len(answer) == request.max_new_tokens:
                break
            answer, tokens = answer + piece, tokens + tokenize(piece)


def as_tuples(lists):
    return [[(one.answer, one.share, one.digit) for one in listed] for listed in lists]


@pytest.mark.parametrize(
    ("template", "flat"),
    [("chatml", True), ("chatml", False), ("llama3", True), ("qwen3", True), ("trl/mistral", True)],
)
def test_a_batch_writes_what_the_plain_algorithm_does(monkeypatch, template, flat):
    monkeypatch.setattr(decoding, "supports_flat_pass", lambda *_: flat)
    lm, requests = model(template), [ask("Who?", "ab", (None, 1, 2)), ask("Why not?", "Cd"), ask("Who?", "d", (3,), 1)]
    for request, lists in zip(requests, reflect(lm, requests, 2), strict=True):
        assert as_tuples(lists) == [plain_reflection(lm, request, 2, seed) for seed in request.seeds]
        assert all(one.tokens == lm.chat.tokenize(one.answer) for listed in lists for one in listed[1:])
        assert all(one.share != SHARES[one.digit] for listed in lists for one in listed)


def test_no_alternative_opens_as_an_earlier_answer_did_and_a_seed_repeats():
    lm, request = model(), ask("Who?", "Ab", range(30))
    (lists,) = reflect(lm, [request], 3)
    assert [len({one.answer[0].lower() for one in listed}) for listed in lists] == [4] * 30
    assert len({reflection_text(listed) for listed in lists}) > 15
    _, again = reflect(lm, [ask("Why?", "c"), ask("Who?", "Ab", (7, 3, 7))], 3)
    assert [*map(reflection_text, again)] == [reflection_text(lists[seed]) for seed in (7, 3, 7)]


def test_a_number_bars_only_itself():
    layout, tokenize = Layout(decoding.StopRules(model().chat, None)), model().chat.tokenize
    taken = {layout.opening("19 years")}
    assert [layout.allows(tokenize(name)[:-1], tokenize(name)[-1], taken) for name in ("1", "18", "19")] == [1, 1, 0]


def test_a_reflection_with_no_room_in_the_window_is_empty_and_spares_the_others(monkeypatch):
    lm, fits = model(), ask("Who?", "a")
    monkeypatch.setattr(lm.model.config, "max_position_embeddings", len(lm.chat.encode(fits.messages)) + 3 + 37)
    over, (listed,) = reflect(lm, [ask("Who??", "a", (None, 1)), fits], 2)
    assert (over, len(listed)) == ([[], []], 3)


def test_free_text_is_read_by_its_digits():
    listed = [Listed("Canberra", 0.7, 7), Listed("Sydney (NSW)", 0.95, 9), Listed("1 (2)", 0, 0)]
    written = " (7)\nassistant\nSydney (NSW) (9)\nassistant\n1 (2) (0)"
    assert reflection_text(listed) == f"Canberra{written}"
    assert read_reflection("Canberra", written) == listed


@pytest.mark.parametrize(
    "text", ["", " (70%)", " (77)", " is it (7)", " (7) or so", " (7)\nassistant\nSydney", " (7)\nassistant\n (2)"]
)
def test_text_in_any_other_layout_gives_no_answers(text):
    assert read_reflection("Canberra", text) == []
