"""One tiny run of the default method, through DPO and a sweep of every column."""

import functools
import shutil

from tests.runs import cli, exact_recipe

GRADER = "def even(question, answer, accepted):\n    return int(question.split()[-1][:-1]) % 2 == 0\n"
JUDGED = 8


def reflecting_run(tmp_path_factory):
    """Return a copy of the run that the caller may change."""
    return shutil.copytree(_built(tmp_path_factory.getbasetemp()), tmp_path_factory.mktemp("copy") / "run")


@functools.cache
def _built(root):
    folder = root / "reflecting"
    recipe = exact_recipe(
        folder,
        72,
        questions={"grader": f"{folder}/grader.py:even"},
        sft={"num_train_epochs": 3, "save_steps": 1000},
        pairs={"limit": 6},
        dpo={"save_steps": 1000},
        sweep={"confidences": ["eagle", "adapter_eagle", "likelihood", "stated"], "judge_limit": JUDGED},
    )
    (folder / "grader.py").write_text(GRADER)
    assert (error := cli("run", "--config", recipe)) is None, error
    return folder / "run"
