"""The share loss and its rows against hand arithmetic, and the tokens that are trained."""

import math

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from reflectune.inference.chat import Chat
from reflectune.inference.engine.reflection import DIGIT_SHARES
from reflectune.inference.generation import Listed
from reflectune.store.records import DpoRow, SftRow
from reflectune.train.dpo import encode_pair
from reflectune.train.losses import LossInputs, ReflectionLabels, ShareLoss
from reflectune.train.setup import Encoder
from reflectune.train.sft import encode_row
from tests.tiny import TEMPLATES, tiny_tokenizer

PROMPT = [{"role": "user", "content": "Where?"}]
ROW = {"key": "k", "text_key": "t", "prompt": PROMPT, "chat_template_kwargs": {}}
SOURCES = {"chosen_source": "", "rejected_source": "", "chosen_score": 0, "rejected_score": 1}
INST = (
    "{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]"
    "{% else %}{{ ' ' + m.content }}</s>{% endif %}{% endfor %}"
)


def said(text):
    return [{"role": "assistant", "content": text}]


def test_the_loss_by_hand():
    """If this has to change, raise `ShareLoss.VERSION`. Tokens 0 to 9 are the digits."""
    naming, rating = torch.full((12,), 0.02), torch.full((12,), 1e-30)
    naming[10:], rating[[2, 3, 9, 10]] = torch.tensor([0.5, 0.3]), torch.tensor([0.1, 0.3, 0.1, 0.5])
    tokens, weights = torch.tensor([[10, 11], [0, 0]]), torch.tensor([[0.75, 0.25], [0, 0]])
    labels = ReflectionLabels(tokens, weights, torch.tensor([-1, 0.27]), list(range(10)))
    logits = torch.stack([naming, rating]).log() + 3
    batch = LossInputs(logits, torch.tensor([10, 3]), torch.zeros(2), None, 0, None, labels)
    soft = -0.75 * math.log(0.5) - 0.25 * math.log(0.3) - 0.3 * math.log(0.1) - 0.7 * math.log(0.3)
    stated = (0.1 * 0.2 + 0.3 * 0.3 + 0.1 * 0.95) / 0.5  # among the digits alone
    assert float(ShareLoss(distance=0)(batch)) == pytest.approx(soft, abs=1e-5)
    assert float(ShareLoss()(batch)) == pytest.approx(soft + 30 * (stated - 0.27) ** 2, abs=1e-5)
    assert ShareLoss.settings({}) == {"version": 2, "distance": 30}


@pytest.mark.parametrize("share", [0, 0.004, 0.1, 0.27, 0.8, 0.9, 0.95, 1])
def test_a_digits_label_lies_on_two_neighbours_and_its_mean_is_the_true_share(share):
    logprobs = torch.zeros(1, 10, requires_grad=True)
    (gradient,) = torch.autograd.grad(ShareLoss(distance=0).of_digits(logprobs, torch.tensor([share])).sum(), logprobs)
    label = -gradient[0]
    digits = label.nonzero().flatten().tolist()
    assert label.min() >= 0 and digits[-1] - digits[0] <= 1
    assert (label.sum(), label @ torch.tensor(DIGIT_SHARES)) == pytest.approx((1, min(share, 0.95)), abs=1e-6)


@pytest.mark.parametrize(("alternatives", "ending"), [(1, ")<|im_end|>"), (2, ")\nassistant\n")])
def test_a_reflection_feeds_its_noisy_digits_and_is_taught_the_true_ones(alternatives, ending):
    """The base model's answer is not trained, and a list that lacks an alternative is not taught to end."""
    chat = Chat(tiny_tokenizer())
    (a, b, space), encoder = chat.tokenize("ab "), Encoder(chat, alternatives)
    listed = [Listed("Oslo", 0.62, 4), Listed("a", 0.09, 2, [a], [{a: 0.7, b: 0.3}, {space: 0.9, b: 0.1}])]
    row = encode_row(encoder, SftRow(**ROW, completion=said(""), listed=listed))
    answered = chat.encode(PROMPT, "Oslo")
    assert row["input_ids"] == answered + chat.tokenize(f" (4)\nassistant\na (2{ending}")
    assert row["labels"] == [-100] * len(answered) + chat.tokenize(f" (6)\nassistant\na (1{ending}")
    assert {place: share for place, share in enumerate(row["shares"]) if share >= 0} == {2: 0.62, 18: 0.09}
    soft = [dict(zip(*one, strict=True)) for one in zip(row["soft_tokens"], row["soft_weights"], strict=True)]
    assert soft[14:19] == [{chat.tokenize("\n")[0]: 1}, *listed[1].soft_labels, {chat.tokenize("(")[0]: 1}, {}]

    sides = {"chosen": said(""), "rejected": said(""), "chosen_listed": listed, "rejected_listed": listed[:1]}
    pair = encode_pair(encoder, DpoRow(**ROW, **SOURCES, **sides))
    assert pair["prompt_ids"] + pair["chosen_ids"] == row["input_ids"]
    assert [token for token, names in zip(pair["chosen_ids"], pair["chosen_names"], strict=True) if names] == [a, space]
    assert (pair["chosen_shares"], any(pair["rejected_names"])) == (row["shares"], False)


def sentencepiece(template):
    """One token a character, but for "▁O". A word mark opens a text, and stands for each space."""
    pieces = [*map(chr, range(33, 127)), "\n", "▁", "▁O"]
    backend = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, [("▁", "O")]))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.decoder = decoders.Metaspace(prepend_scheme="first", split=False)
    end = "</s>" if "</s>" in template else "<|im_end|>"
    backend.add_special_tokens([end, "<|im_start|>"])
    return Chat(PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, eos_token=end))


@pytest.mark.parametrize(("template", "first"), [(TEMPLATES["chatml"][0], "O"), (INST, "▁O")])
def test_trained_tokens_are_those_of_the_whole_chat_with_sentencepiece(template, first):
    chat = sentencepiece(template)
    encoder, prompt = Encoder(chat, 1), chat.encode(PROMPT)

    def whole(reply):
        tokens = chat.tokenize(chat.tokenizer.apply_chat_template(PROMPT + said(reply), tokenize=False))
        return tokens[: len(tokens) - tokens[::-1].index(encoder.stop)]

    listed = [Listed("Oslo", 0.6, 6), Listed("a", 0.1, 1, chat.tokenizer.convert_tokens_to_ids(["a"]))]
    reflection = encode_row(encoder, SftRow(**ROW, completion=said(""), listed=listed))
    assert reflection["input_ids"] == whole("Oslo (6)\nassistant\na (1)")

    row = encode_row(encoder, SftRow(**ROW, completion=said("Oslo (60%).")))
    assert row["input_ids"] == whole("Oslo (60%).")
    assert row["labels"] == [-100] * len(prompt) + row["input_ids"][len(prompt) :]
    assert chat.tokenizer.convert_ids_to_tokens(row["labels"][len(prompt)]) == first
    pair = encode_pair(encoder, DpoRow(**ROW, **SOURCES, chosen=said("Oslo"), rejected=said("Bern")))
    assert pair["prompt_ids"] == prompt
    assert [prompt + pair[f"{side}_ids"] for side in ("chosen", "rejected")] == [whole("Oslo"), whole("Bern")]
