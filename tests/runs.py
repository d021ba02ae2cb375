"""Tiny recipes that run every stage in seconds, and the command line in this process."""

import json

import torch
import yaml

from reflectune.cli import main
from tests.tiny import save_model, tiny_model


def terse_model(template="chatml", seed=0):
    """A tiny random model that writes a few of the letters a to d and then stops, so that answers repeat."""
    lm = tiny_model(template=template, seed=seed)
    tokenizer, inner = lm.chat.tokenizer, lm.model.model
    with torch.no_grad():
        # The first dimension is large and constant at every position, so the head's first column acts as a bias.
        inner.embed_tokens.weight[:, 0] = 8
        for layer in inner.layers:
            layer.self_attn.o_proj.weight[0] = 0
            layer.mlp.down_proj.weight[0] = 0
        lm.model.lm_head.weight[:, 0] = 0
        lm.model.lm_head.weight[tokenizer.convert_tokens_to_ids(list("abcd")), 0] = 2.5
        lm.model.lm_head.weight[tokenizer.eos_token_id, 0] = 2.7
    return lm


def write_questions(path, count):
    rows = [{"question": f"What is item {number}?", "answer": ["b", "c", "bb", "d"]} for number in range(count)]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def tiny_recipe(folder, count=24, template="chatml", **sections):
    """Write a policy, a judge with another tokenizer, questions and a recipe; each section is merged into ours."""
    folder.mkdir(parents=True, exist_ok=True)
    recipe = {
        "run_dir": str(folder / "run"),
        "stages": ["sample", "summarize", "sft", "pairs", "dpo", "sweep"],
        "questions": {"source": write_questions(folder / "q.jsonl", count), "dev_share": 0.25, "test_share": 0.25},
        "policy": {"model": save_model(terse_model(template), folder / "policy"), "dtype": "float32"},
        "judge": {"model": save_model(tiny_model(template="llama3", seed=1), folder / "judge"), "dtype": "float32"},
        "sample": {
            "teacher": 6,
            "conditioning": 4,
            "held_out": 2,
            "max_new_tokens": 12,
            "examples": False,
            "batch_size": 4,
        },
        "summarize": {
            "teacher": "tally",
            "instruction": "Sum up.",
            "max_answers": 2,
            "max_new_tokens": 12,
            "baselines": ["repeated_greedy"],
        },
        "lora": {"r": 4, "lora_alpha": 8},
        "sft": {"num_train_epochs": 1, "per_device_train_batch_size": 4, "learning_rate": 1e-2},
        "pairs": {"margin": 0.0},
        "dpo": {"num_train_epochs": 1, "per_device_train_batch_size": 4, "learning_rate": 1e-3},
        "sweep": {"confidences": ["eagle"]},
    }
    for name, value in sections.items():
        recipe[name] = recipe.get(name, {}) | value if isinstance(value, dict) else value
    (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    return str(folder / "recipe.yaml")


def brief_model():
    """The terse model, made likelier to stop after a letter, so that its greedy answers end too."""
    lm = terse_model()
    inner, head = lm.model.model, lm.model.lm_head.weight.data
    inner.embed_tokens.weight.data[:, 1] = 0
    inner.embed_tokens.weight.data[lm.chat.tokenize("abcd"), 1] = 3
    for layer in inner.layers:
        layer.self_attn.o_proj.weight.data[1] = layer.mlp.down_proj.weight.data[1] = 0
    head[:, 1] = 0
    head[lm.chat.tokenizer.eos_token_id, 1] = 2
    return lm


def brief_recipe(folder, count=32, **sections):
    """A tiny recipe with the brief model as its policy. Of 32 questions, 17 are for training."""
    recipe = tiny_recipe(folder, count, **sections)
    save_model(brief_model(), folder / "policy")
    return recipe


def exact_recipe(folder, count=32, **sections):
    """The brief recipe with the defaults of a new run: the exact teacher, under the answering prompt."""
    summarize = {"teacher": "auto", "instruction": None} | sections.pop("summarize", {})
    return brief_recipe(folder, count, summarize=summarize, **sections)


def cli(*words):
    """Run a command, and return its exit status or error line: `None` on success."""
    try:
        main([str(word) for word in words])
    except SystemExit as stop:
        return stop.code
    return None
