import dataclasses

import pytest
import trl

from reflectune.store.manifest import load_recipe
from tests.runs import cli, tiny_recipe


def section(name, **options):
    return getattr(load_recipe(overrides={f"{name}.{key}": value for key, value in options.items()}), name)


@pytest.mark.parametrize("name", ["sft", "dpo", "grpo"])
def test_our_options_are_those_of_trls_config(name):
    fields = {field.name for field in dataclasses.fields(getattr(trl, f"{name.upper()}Config"))}
    assert set(type(section(name)).model_fields) - fields <= {"start", "length_cost", "loss", "seeds", "cache_gb"}


@pytest.mark.parametrize(
    ("name", "key", "value", "message"),
    [
        ("dpo", "bta", 0.1, "Unknown recipe key dpo.bta; did you mean beta?"),
        ("sft", "weight_decai", 0.1, "did you mean weight_decay?"),
        ("sft", "start", "base", "Unknown recipe key sft.start"),
        ("grpo", "zzzz", 1, "see TRL's GRPOConfig"),
        ("sft", "output_dir", "out", "sft.output_dir cannot be set; set run_dir"),
        ("dpo", "deepspeed", "ds.json", "launcher config"),
        ("dpo", "bf16", True, "policy.dtype"),
        ("sft", "push_to_hub", True, "reflectune publish"),
        ("grpo", "use_vllm", True, "GRPO generates in its own process"),
        ("sft", "completion_only_loss", False, "trained completion"),
        ("sft", "weight_decay", "much", "sft.weight_decay: Input should be a valid number"),
        ("sft", "learning_rate", -1, "sft.learning_rate: Input should be greater than 0"),
    ],
)
def test_a_wrong_option_gets_one_line_before_any_work_of_any_stage(tmp_path, name, key, value, message):
    error = cli("sample", "--config", tiny_recipe(tmp_path, **{name: {key: value}}))
    assert message in error
    assert "\n" not in error
    assert not (tmp_path / "run").exists()


def test_only_options_that_change_the_adapter_determine_it():
    plain = section("dpo").result_options()
    assert section("dpo", save_steps=7, logging_strategy="epoch", gradient_checkpointing=True).result_options() == plain
    assert section("dpo", beta=0.3).result_options() == plain | {"beta": 0.3}
    assert section("dpo", weight_decay=0.1).result_options() == plain | {"weight_decay": 0.1}


def test_an_option_reaches_trl_in_the_type_of_its_field():
    options = section("dpo", weight_decay="0.1", max_steps=1e3).trl_options(trl.DPOConfig)
    assert (options["weight_decay"], repr(options["max_steps"])) == (0.1, "1000")
