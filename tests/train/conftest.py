"""A finished run that the trainers' tests copy."""

import shutil
from functools import partial

import pytest

from reflectune.store.manifest import load_recipe
from reflectune.store.run import Run
from reflectune.train.trainers import train
from tests.runs import cli, tiny_recipe

sft, dpo, grpo = (partial(train, stage=stage) for stage in ("sft", "dpo", "grpo"))
STEPS = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_steps": 2, "save_steps": 100}


@pytest.fixture(scope="session")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    both = {"loss_type": ["sigmoid", "sft"], "loss_weights": [1.0, 0.5]}
    recipe = tiny_recipe(folder, count=12, sft=STEPS, dpo=STEPS | both)
    assert cli("run", "--config", recipe, "--stages", "[sample,summarize,sft,pairs,dpo]") is None
    return Run(load_recipe(recipe))


@pytest.fixture
def again(finished, tmp_path):
    """Return a copy of the run under changed settings, without the folders named."""

    def copy(*without, **overrides):
        if not (tmp_path / "run").exists():
            shutil.copytree(finished.folder, tmp_path / "run", ignore=shutil.ignore_patterns(*without))
        return Run(load_recipe(tmp_path / "run", {key.replace("__", "."): value for key, value in overrides.items()}))

    return copy
