"""SFT from the kept states of the blocks below its adapter, against SFT that runs them."""

import pytest
import torch
from transformers.models.llama.modeling_llama import LlamaAttention

from reflectune.inference.engine.attention import FAMILIES
from reflectune.inference.loading import blocks_of
from reflectune.train.frozen_states import FrozenStates
from reflectune.train.shared_prefix import share_prefixes
from tests.families import OPTIONS
from tests.tiny import tiny_model
from tests.train.conftest import sft
from tests.train.test_losses import weights
from tests.train.test_shared_prefix import padded


@pytest.mark.parametrize("name", FAMILIES)
@torch.no_grad()
def test_kept_states_serve_other_batches_and_a_damaged_file_is_made_again(name, tmp_path):
    model = tiny_model(name, **OPTIONS.get(name, {})).model
    rows = [[5, 6, 7], [5, 6, 7, 8, 9], [5, 6, 7, 8], [5, 6, 7, *range(20, 30)]]
    batch = padded(rows[::-1])
    real, expected = batch["attention_mask"].bool(), model(**batch).logits
    share_prefixes(model)
    FrozenStates([blocks_of(model)[0]], tmp_path, opening=3)
    ran = []
    blocks_of(model)[0].mlp.register_forward_hook(lambda *_: ran.append(True))
    model(**padded(rows[:2])), model(**padded(rows[2:]))
    torch.testing.assert_close(model(**batch).logits[real], expected[real], atol=2e-4, rtol=1e-4)
    assert len(ran) == 2
    next(tmp_path.iterdir()).write_bytes(b"cut")
    for _ in range(2):
        torch.testing.assert_close(model(**batch).logits[real], expected[real], atol=2e-4, rtol=1e-4)
    assert len(ran) == 3


def test_a_second_seed_skips_the_frozen_blocks_and_trains_the_same_adapter(again):
    options = {"lora__layers": 0.5, "sft__max_steps": -1, "sft__gradient_checkpointing": True}
    plain = again("adapters", **options, sft__seed=1, sft__cache_gb=1e-9)
    sft(plain)
    expected = weights(plain)
    assert not (plain.folder / "frozen").exists()
    (plain.folder / "adapters").rename(plain.folder / "aside")
    (plain.folder / "frozen/of-other-rows").mkdir(parents=True)

    sft(again(**options, sft__seed=0, sft__cache_gb=1, variant="first"))
    (kept,) = plain.folder.glob("frozen/*")
    second, ran = again(**options, sft__seed=1, sft__cache_gb=1), set()

    def note(module, *_):
        if isinstance(module, LlamaAttention):
            ran.add(module.layer_idx)

    with torch.nn.modules.module.register_module_forward_hook(note):
        sft(second)
    assert ran == {1} and kept.name != "of-other-rows"
    torch.testing.assert_close(weights(second), expected, atol=2e-4, rtol=0)
