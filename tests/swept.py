"""One tiny run, trained and swept, for the tests of the report, publishing and `ask`."""

import functools
import json
import shutil
from pathlib import Path

import torch
import yaml

from tests.runs import cli, terse_model, tiny_recipe
from tests.tiny import save_model

MARKUP = '<img src=x onerror="document.title=1"></script><b>{{ 7*7 }}</b>'
SET_NAME = "<b>[odd](x) | $set$"


def swept_run(tmp_path_factory):
    """Return a copy of the run that the caller may change. Its models and questions are shared, and stay."""
    folder = tmp_path_factory.mktemp("copy") / "run"
    shutil.copytree(_built(tmp_path_factory.getbasetemp()), folder)
    return folder


def base_of(run):
    return Path(json.loads((run / "manifest.json").read_text())["variants"]["main"]["recipe"]["policy"]["model"])


def in_float32(monkeypatch):
    """Make `dtype: auto` mean on every CPU what the run's recipe says."""
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)


@functools.cache
def _built(root):
    folder = root / "swept"
    recipe = Path(
        tiny_recipe(
            folder,
            sft={"save_steps": 3, "learning_rate": 1e-3},
            dpo={"save_steps": 100, "learning_rate": 1e-4},
            pairs={"limit": 8},
            sweep={"confidences": ["eagle", "p_true", "likelihood"]},
        )
    )
    save_model(_one_letter_model(), folder / "policy")
    # Any letter is accepted for half of the questions, so that there are right and wrong answers to calibrate on.
    rows = [
        {"question": f"Item {number}? {MARKUP * (number % 4 == 0)}", "answer": list("abcd") if number % 2 else [MARKUP]}
        for number in range(64)
    ]
    (folder / "q.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    values = yaml.safe_load(recipe.read_text())
    values["questions"] = {"sets": [{"source": str(folder / "q.jsonl"), "name": SET_NAME}]}
    values["questions"] |= {"dev_share": 0.35, "test_share": 0.3}
    recipe.write_text(yaml.safe_dump(values))
    (folder / "policy" / "README.md").write_text("---\nlicense: cc-by-nc-4.0\n---\nA tiny random model.\n")
    assert (error := cli("run", "--config", recipe)) is None, error
    return folder / "run"


def _one_letter_model():
    """A model that stops after one letter, also when it decodes greedily."""
    lm = terse_model()
    tokenizer, inner, head = lm.chat.tokenizer, lm.model.model, lm.model.lm_head.weight
    with torch.no_grad():
        inner.embed_tokens.weight[:, 1] = 0
        inner.embed_tokens.weight[tokenizer.convert_tokens_to_ids(list("abcd")), 1] = 8
        for layer in inner.layers:
            layer.self_attn.o_proj.weight[1] = 0
            layer.mlp.down_proj.weight[1] = 0
        head[:, 1] = 0
        head[tokenizer.eos_token_id, :2] = torch.tensor([1.0, 6.0])
    return lm
