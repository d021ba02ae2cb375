"""The share loss, against hand arithmetic, under tokenizers that cut numbers differently."""

import math
import re
from dataclasses import replace

import pytest
import torch
from reflectune.train.share_loss import ShareLoss

from reflectune.train.losses import LossInputs, cross_entropy


class Pieces:
    """A tokenizer whose numbers have `digits` digits a token."""

    def __init__(self, digits):
        self.pattern, self.vocabulary = rf" \(|%\)|\d{{1,{digits}}}| ?[A-Za-z]+|.", ["<stop>"]

    def encode(self, text, **_):
        pieces = re.findall(self.pattern, text)
        self.vocabulary += [piece for piece in dict.fromkeys(pieces) if piece not in self.vocabulary]
        return [self.vocabulary.index(piece) for piece in pieces]

    def decode(self, tokens):
        return "".join(self.vocabulary[token] for token in tokens)


def certain(tokenizer, text):
    return 30 * torch.nn.functional.one_hot(torch.tensor([*tokenizer.encode(text), 0]), 200).float()


def batch(tokenizer, target, logits):
    labels = torch.tensor([*tokenizer.encode(target), 0])
    return LossInputs(logits, labels, torch.zeros_like(labels), tokenizer, 0, None)


@pytest.mark.parametrize(("digits", "errors"), [(1, [(24.5 - 32) ** 2, (94.5 - 32) ** 2]), (2, [10**2, 60**2])])
def test_a_wrong_share_costs_its_squared_distance_on_top_of_cross_entropy(digits, errors):
    tokenizer, loss = Pieces(digits), ShareLoss(distance=5, weight=1)
    for written, error in zip(("Oslo (22%).", "Oslo (92%)."), errors, strict=True):
        inputs = batch(tokenizer, "Oslo (32%).", certain(tokenizer, written))
        assert float(loss(inputs) - cross_entropy(inputs)) == pytest.approx(5 * error / 98.9**2, abs=1e-4)


def test_a_word_in_place_of_a_share_costs_more_than_any_wrong_share():
    tokenizer, loss = Pieces(2), ShareLoss(distance=5)
    wrong, word = (loss(batch(tokenizer, "Oslo (01%).", certain(tokenizer, f"Oslo ({one}%)."))) for one in ("99", "or"))
    assert word > wrong


def test_a_number_in_brackets_that_is_no_share_is_plain_text():
    tokenizer = Pieces(1)
    inputs = batch(tokenizer, "Emma (1815) by Austen", torch.randn(10, 200, generator=torch.Generator().manual_seed(0)))
    assert float(ShareLoss()(inputs)) == pytest.approx(float(cross_entropy(inputs)))


def test_the_weight_counts_a_wrong_digit_again_and_no_other_token():
    tokenizer = Pieces(1)
    inputs = batch(tokenizer, "Oslo (32%).", certain(tokenizer, "Bern (31%)."))
    assert float(ShareLoss(distance=0, weight=3)(inputs)) == pytest.approx(30 + 3 * 30)


def spread(tokenizer, logits, place, probabilities):
    logits[place] = -30
    for piece, probability in probabilities.items():
        logits[place, tokenizer.vocabulary.index(piece)] = math.log(probability)


def test_an_anchor_holds_each_rows_first_answer_to_the_base_model_and_no_other():
    tokenizer, text = Pieces(2), "Oslo (32%), or Bern (20%)."
    logits = certain(tokenizer, text)
    labels, base = logits.argmax(-1), logits.clone()
    spread(tokenizer, logits, 0, {"Oslo": 0.5, " Bern": 0.5})
    spread(tokenizer, base, 0, {"Oslo": 0.7, " Bern": 0.3})
    spread(tokenizer, logits, 1, {" (": 0.6, ".": 0.4})
    spread(tokenizer, base, 1, {"<stop>": 0.9, ".": 0.1})  # where the base stops, the share opens
    spread(tokenizer, base, labels.tolist().index(tokenizer.vocabulary.index(" Bern")), {" Bern": 0.6, "Oslo": 0.4})
    rows = torch.arange(2).repeat_interleave(len(labels))
    inputs = LossInputs(logits.repeat(2, 1), labels.repeat(2), rows, tokenizer, 0, lambda: base.repeat(2, 1))
    drift = sum(held * math.log(held / own) for held, own in [(0.7, 0.5), (0.3, 0.5), (0.9, 0.6), (0.1, 0.4)])
    assert float(ShareLoss(distance=0, anchor=10)(inputs)) == pytest.approx(2 * 10 * drift, abs=1e-4)


@pytest.mark.parametrize(("text", "answer_and_end"), [("Oslo (32%).", 2), ("Oslo", 0)])
def test_a_token_that_the_base_would_not_write_is_learned_from_its_label_at_the_anchors_weight(text, answer_and_end):
    tokenizer = Pieces(2)
    logits = torch.randn(len(certain(tokenizer, text)), 200, generator=torch.Generator().manual_seed(0))
    elsewhere = certain(tokenizer, "Bern")[:1].expand_as(logits)
    inputs = replace(batch(tokenizer, text, logits), base_logits=lambda: elsewhere)
    labelled = -sum(float(logits[place].log_softmax(-1)[inputs.labels[place]]) for place in range(answer_and_end))
    assert float(ShareLoss(anchor=10)(inputs)) == pytest.approx(float(ShareLoss()(inputs)) + 9 * labelled)
