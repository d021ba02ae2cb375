"""The share loss, against hand arithmetic, under tokenizers that cut numbers differently."""

import re

import pytest
import torch

from reflectune.train.losses import LossInputs, cross_entropy
from reflectune.train.share_loss import ShareLoss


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
