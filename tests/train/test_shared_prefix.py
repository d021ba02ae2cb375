"""A batch encoded as its prefix tree, against stock TRL and the model's own padded pass."""

import copy
import random

import pytest
import torch
from trl import SFTConfig

from reflectune.inference.engine.attention import FAMILIES
from reflectune.train.shared_prefix import obstacle, prefix_tree, share_prefixes
from tests.families import family


def padded(rows, length=None):
    length = length or max(map(len, rows))
    ids = torch.tensor([row + [0] * (length - len(row)) for row in rows])
    return {
        "input_ids": ids,
        "attention_mask": torch.tensor([[1] * len(row) + [0] * (length - len(row)) for row in rows]),
    }


def random_rows(seed):
    """Rows of few tokens, the pad among them: some are equal, some begin others, and some share nothing."""
    draw = random.Random(seed)
    openings = [draw.choices(range(3), k=draw.randint(0, 20)) for _ in range(draw.randint(1, 2))]
    return [draw.choice(openings) + draw.choices(range(3), k=draw.randint(1, 6)) for _ in range(draw.randint(1, 9))]


def logits_and_gradients(model, batch):
    logits = model(**batch, use_cache=False).logits[batch["attention_mask"].bool()]
    return logits, torch.autograd.grad(logits.sin().mean(), list(model.parameters()), materialize_grads=True)


@pytest.mark.parametrize("seed", range(40))
def test_the_tree_has_one_node_for_each_distinct_prefix(seed):
    rows = random_rows(seed)
    tree = prefix_tree(**padded(rows, 30))
    assert len(tree.tokens) == len({tuple(row[: end + 1]) for row in rows for end in range(len(row))})
    for row, nodes in zip(rows, tree.nodes, strict=True):
        assert tree.tokens[nodes[: len(row)]].tolist() == row
        assert tree.depths[nodes[: len(row)]].tolist() == list(range(len(row)))
    assert len(tree.queries) <= 2 * len(rows)


@pytest.mark.parametrize("name", [*FAMILIES, "llama sdpa", "mistral sdpa"])
def test_logits_and_gradients_are_those_of_the_padded_pass(name):
    stock = copy.deepcopy(family(name.split()[0]).model)
    if name.endswith("sdpa"):
        stock.set_attn_implementation("sdpa")
    shared = copy.deepcopy(stock)
    share_prefixes(shared)
    for seed in range(6 if " " in name else 1):
        batch = padded([[5, 6, 7, 8, 9, 10, 11, *row] for row in random_rows(seed)] + random_rows(seed + 1))
        torch.testing.assert_close(
            *(logits_and_gradients(model, batch) for model in (shared, stock)), atol=1e-4, rtol=1e-4
        )


def test_attention_grows_with_the_rows_and_not_with_their_square():
    def mask_size(count):
        rows = [[1] * 130 + [2 + row] * 45 for row in range(count)]
        return prefix_tree(**padded(rows)).mask(None, torch.empty(0)).numel()

    assert mask_size(256) < 8 * mask_size(32)


@pytest.mark.parametrize(
    ("name", "options", "dropout", "cause"),
    [
        ("llama", {}, 0, None),
        ("llama", {}, 0.1, "dropout"),
        ("gpt2", {}, 0, "dropout"),
        ("llama", {"packing": True}, 0, "packing"),
        ("llama", {"neftune_noise_alpha": 5}, 0, "neftune"),
        ("mixtral", {}, 0, "router"),
        ("mamba", {}, 0, "kind of model"),
        ("phi3 longrope", {}, 0, "kind of model"),
    ],
)
def test_the_stock_path_is_taken_where_sharing_is_inexact(tmp_path, name, options, dropout, cause):
    config = SFTConfig(str(tmp_path), use_cpu=True, bf16=False, **options)
    found = obstacle(family(name).model, config, dropout, longest_row=50)
    assert cause in found if cause else found is None
