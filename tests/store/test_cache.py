import subprocess
import sys

import pytest

from reflectune.inference.loading import load_chat
from reflectune.recipe import load_recipe
from reflectune.report.pictures import pictures_of
from reflectune.store.cache import remembered
from reflectune.store.results import last_sweep
from reflectune.store.run import Run
from reflectune.store.tokenizer import CachedTokenizer
from tests.runs import cli, exact_recipe
from tests.tiny import save_model, tiny_model


def test_a_value_is_made_again_for_another_key_or_a_damaged_file(tmp_path):
    path, made = tmp_path / "value.jsonl", []

    def value(key):
        return remembered(path, key, lambda: made.append(key) or len(made))

    assert [value("a"), value("a"), value("b"), value("b")] == [1, 1, 2, 2]
    path.write_bytes(path.read_bytes().replace(b"\n2\n", b"\n7\n"))
    assert value("b") == 3


def test_what_is_kept_of_a_tokenizer_follows_the_model(tmp_path):
    recipe, texts = load_recipe(exact_recipe(tmp_path)), ["ab", "<|im_end|> <|eot_id|>"]
    turns, seen = [{"role": "system", "content": "S"}, {"role": "user", "content": texts[1]}], []
    for template in ("chatml", "llama3"):
        save_model(tiny_model(template=template), tmp_path / "policy")
        chat = load_chat(recipe.policy)
        seen.append(([len(chat.tokenize(text)) for text in texts], chat.prepare(turns), chat.template_options))
        for _ in range(2):
            kept = CachedTokenizer(Run(recipe), recipe.policy)
            assert (kept.count_tokens(texts), kept.escaping.prepare(turns), kept.template_options) == seen[-1]
    assert seen[0] != seen[1]


@pytest.mark.slow
def test_a_rerun_with_nothing_to_do_loads_no_model_library_and_draws_only_what_changed(tmp_path):
    recipe = exact_recipe(tmp_path, stages=["sample", "summarize", "sft", "pairs", "dpo", "sweep", "report"])
    assert cli("run", "--config", recipe) is None
    report = tmp_path / "run/report"
    before = {path: path.read_bytes() for path in report.rglob("*.*")}
    next(report.glob("plots/*.png")).unlink()
    command = [sys.executable, "-X", "importtime", "-m", "reflectune", "run", "--config", recipe]
    said = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    imported = {line.rpartition("|")[2].strip() for line in said.splitlines()}
    assert "numpy" in imported and not imported & {"torch", "transformers", "matplotlib"}
    assert {path: path.read_bytes() for path in report.rglob("*.*")} == before

    sweep, cache = last_sweep(tmp_path / "run"), tmp_path / "run/cache"
    drawn = pictures_of(sweep, cache)
    for file in sweep.glob("*.json*"):
        file.write_text(file.read_text().replace("main/sft", "main/xyz"))
    assert pictures_of(sweep, cache) == pictures_of(sweep, tmp_path / "empty") != drawn
