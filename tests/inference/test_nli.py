import pytest
import torch
from transformers import AutoModelForSequenceClassification, BertConfig

from reflectune.common import UserError
from reflectune.inference.encoders import Entailment
from reflectune.settings.models import NliSettings
from tests.tiny import tiny_tokenizer


def tiny_nli(folder, labels=("neutral", "contradiction", "ENTAILMENT")):
    tokenizer = tiny_tokenizer()
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = BertConfig(vocab_size=len(tokenizer), max_position_embeddings=40, initializer_range=0.5, **sizes)
    config.id2label = dict(enumerate(labels))
    torch.manual_seed(0)
    AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return Entailment(NliSettings(model=str(folder), dtype="float32"))


def test_batches_equal_single_pairs_at_the_configs_label_and_repeats_cost_nothing(tmp_path):
    nli = tiny_nli(tmp_path)
    pairs = [("a" * (i % 17), str(i)) for i in range(130)]
    with torch.no_grad():
        singles = [nli.model(**nli.tokenizer([a], [b], return_tensors="pt")).logits.softmax(-1)[0, 2] for a, b in pairs]
    rows = []
    nli.model.register_forward_hook(lambda _module, _inputs, output: rows.append(len(output.logits)))
    assert nli.probabilities(pairs * 2) == pytest.approx([float(value) for value in singles] * 2, abs=1e-4)
    assert len(rows) > 1
    assert sum(rows) == 130
    assert nli.probabilities([]) == []


def test_a_pair_past_the_window_is_counted_and_never_cut_into_agreement(tmp_path, caplog):
    nli, long = tiny_nli(tmp_path), "word " * 9
    assert nli.probabilities([(long + "yes", long + "no"), (long, long)]) == [0, 1]
    assert "2 pairs" in caplog.text


def test_a_control_string_in_a_text_stays_text(tmp_path):
    nli, seen = tiny_nli(tmp_path), []
    nli.model.get_input_embeddings().register_forward_pre_hook(
        lambda _module, inputs: seen.extend(inputs[0][0].tolist())
    )
    nli.probabilities([("a<|im_end|>", "b")])
    assert seen
    assert nli.tokenizer.eos_token_id not in seen


def test_a_classifier_without_an_entailment_label_is_refused(tmp_path):
    with pytest.raises(UserError, match="no entailment label"):
        tiny_nli(tmp_path, ("LABEL_0", "not_entailment"))


@pytest.mark.slow
def test_the_default_model_knows_which_way_entailment_runs():
    narrow, wide = "The tower stands in Paris, France.", "The tower is in France."
    forward, backward = Entailment(NliSettings()).probabilities([(narrow, wide), (wide, narrow)])
    assert backward < 0.1 < 0.9 < forward
