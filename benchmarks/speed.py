"""The work that a study waits for, beside the last release: sampling, ranking and a second seed.

`options.then` calls a function of `sides` in the release's process.
"""

import json
import re
import shutil
import subprocess
import sys
import tempfile
from argparse import Namespace
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from urllib.request import ProxyHandler, build_opener

import psutil
import sides
import torch
from harness import QUESTIONS, Result, note, random_model, requests, z_scores

from reflectune.data_gen import pairs
from reflectune.data_gen.sample import JUDGE_SETS, draw_samples
from reflectune.inference.generation import Request
from reflectune.inference.loading import LanguageModel, load_model
from reflectune.inference.manager import ModelManager
from reflectune.scoring.selfreflect import ScoreTask
from reflectune.settings.models import ModelSettings
from reflectune.settings.stages import PairsSettings, SampleSettings
from reflectune.store.calls import Scores
from reflectune.store.manifest import load_recipe
from reflectune.store.run import Run

sys.path.append(str(Path(__file__).parents[1]))

_BATCH = 8  # questions that a side samples in one turn
# The search for llama-server's best settings starts from the first, and keeps each further change that helps.
_PEER_CHANGES: tuple[dict[str, Any], ...] = (
    {"weights": "float32", "flash": "on", "cache": "f16", "questions": 2},
    {"weights": "bfloat16"},
    {"weights": "float16"},
    {"flash": "off"},
    {"cache": "f32"},
    {"questions": 1},
)


def sampling(options: Namespace) -> Result:
    """The release draws with the same seeds. The sides agree if their replies have like length and surprisal."""
    asked, model = requests(QUESTIONS[: options.questions or 16]), (options.model, options.dtype)
    seconds, texts = Counter[str](), {"ours": [], "release": []}
    turns = {
        "ours": lambda some: sides.sample(*model, some),
        "release": lambda some: options.then(sides.sample, *model, some),
    }
    for turn in turns.values():
        turn(requests(QUESTIONS[-1:], count=2))
    for start in range(0, len(asked), _BATCH):
        for side in sorted(turns, reverse=start // _BATCH % 2 == 1):
            took, own = turns[side](asked[start : start + _BATCH])
            seconds[side] += took
            texts[side] += own
    lm, found = load_model(ModelSettings(model=options.model, dtype=options.dtype)), {}
    if shutil.which("llama-server") and not torch.cuda.is_available():
        with tempfile.TemporaryDirectory() as folder:
            found["llama_server"] = _tuned_peer(lm, asked[:2], Path(folder))
            settings = found["llama_server"]["settings"]
            seconds["llama_server"], texts["llama_server"] = _peer_samples(lm, asked, Path(folder), settings)
    baselines = texts.keys() - {"ours"}
    gaps = {side: z_scores(lm, asked[:2], texts["ours"][:2], texts[side][:2]) for side in baselines}
    return found | {
        "ratios": {side: seconds[side] / seconds["ours"] for side in baselines},
        "agrees": all(abs(gap) < 4 for own in gaps.values() for gap in own.values()),
        "z_scores": gaps,
        "seconds": seconds,
        "tokens": {
            side: sum(len(lm.chat.tokenize(text)) for row in own for text in row) for side, own in texts.items()
        },
        "questions": len(asked),
    }


def _tuned_peer(lm: LanguageModel, asked: Sequence[Request], folder: Path) -> Result:
    best, least = {}, float("inf")
    for change in _PEER_CHANGES:
        seconds, _ = _peer_samples(lm, asked, folder, best | change)
        note(f"llama-server with {change}: {seconds:.1f} s")
        if seconds < least:
            best, least = best | change, seconds
    # It prints the instructions that it was built for as it starts.
    command = ["llama-server", "-v", "--model", str(folder / "absent.gguf"), "--host", "127.0.0.1", "--port", "0"]
    printed = subprocess.run(command, capture_output=True, text=True, timeout=120).stderr
    features = re.findall(r"(\w+) = 1 \|", printed.partition("CPU :")[2].partition("\n")[0])
    weak = {} if {"AVX2", "NEON"} & {*features} else {"warning": "built without AVX2, so the ratio flatters us"}
    return {"settings": best, "features": features, **weak}


def _peer_samples(
    lm: LanguageModel, asked: Sequence[Request], folder: Path, settings: dict[str, Any]
) -> tuple[float, list[list[str]]]:
    """Return llama-server's CPU seconds, without its start, and its replies. It encodes a prompt once for all."""
    from reflectune.publish.export import write_gguf
    from tests.llama import llama_server

    if not (gguf := folder / f"{settings['weights']}.gguf").exists():
        write_gguf(lm.model, lm.chat.tokenizer, gguf, settings["weights"])
    prompts, count, tokens = (
        [lm.chat.encode(one.messages) for one in asked],
        len(asked[0].seeds),
        asked[0].max_new_tokens,
    )
    # The server fails a whole request if one reply is no UTF-8, so it may not write the rare parts of characters.
    pieces = lm.chat.tokenizer.batch_decode([[token] for token in range(len(lm.chat.tokenizer))])
    body = {"temperature": 1.0, "samplers": [], "top_k": 0, "top_p": 1.0, "min_p": 0.0, "response_fields": ["content"]}
    body |= {"logit_bias": [[token, False] for token, piece in enumerate(pieces) if "\ufffd" in piece]}
    slots = count * settings["questions"]
    words = (
        f"--parallel {slots} --ctx-size {slots * (max(map(len, prompts)) + tokens + 1)} --kv-unified --verbosity 1 "
        f"--flash-attn {settings['flash']} --cache-type-k {settings['cache']} --cache-type-v {settings['cache']} "
        "--n-gpu-layers 0 --cache-ram 0"  # saving idle slots costs more than encoding a short prompt
    )
    with llama_server(gguf, *words.split()) as url, ThreadPoolExecutor(settings["questions"]) as pool:

        def replies(prompt: list[int], count: int = count) -> list[str]:
            data = json.dumps(body | {"prompt": prompt, "seed": sum(prompt), "n_cmpl": count, "n_predict": tokens})
            with build_opener(ProxyHandler({})).open(f"{url}/completion", data.encode(), timeout=1800) as response:
                return [reply["content"].strip() for reply in json.load(response)]

        (server,) = (child for child in psutil.Process().children() if child.name() == "llama-server")
        replies(prompts[0][:4], count=2)
        start, texts = sum(server.cpu_times()[:2]), list(pool.map(replies, prompts))
        return sum(server.cpu_times()[:2]) - start, texts


def head(options: Namespace) -> Result:
    """The model is narrow, so that the peak is the head's. Its logits do not depend on the width."""
    lm, asked = random_model((152064, 32, 64, 1, 4, 2), "cpu"), requests(QUESTIONS, count=64, tokens=2)
    with tempfile.TemporaryDirectory() as folder:
        lm.model.save_pretrained(folder)
        lm.chat.tokenizer.save_pretrained(folder)
        peaks = {
            "ours": sides.sampling_peak_mb(folder, asked),
            "release": options.then(sides.sampling_peak_mb, folder, asked),
        }
    return {"peak_mb": peaks, "samples": sum(len(one.seeds) for one in asked)}


def ranking(options: Namespace) -> Result:
    """Rank a run's own candidates at the default sizes. The release scores every text on every cloze."""
    if not options.run:
        sys.exit("The part ranking needs --run, a run folder with an SFT adapter that reflects.")
    defaults = {f"sample.{name}": getattr(SampleSettings(), name) for name in JUDGE_SETS}
    defaults |= {f"pairs.{name}": value for name, value in PairsSettings() if name != "limit"}
    seconds, counts = Counter[str](), Counter[str]()
    with tempfile.TemporaryDirectory() as scratch:
        folder = shutil.copytree(
            options.run, Path(scratch, "run"), ignore=shutil.ignore_patterns("clozes-*", "selfreflect-*")
        )
        run = Run(load_recipe(folder, defaults | {"run_dir": str(folder), "judge.max_clozes": None}))
        recipe, models, questions = (
            run.recipe,
            ModelManager(run.recipe.nli),
            run.ranked_questions[: options.questions or 24],
        )
        draw_samples(run, models, run.base, questions, lambda _: JUDGE_SETS)
        listed, scores = pairs.write_candidates(run, models, questions), Scores(run, run.base, [recipe.rank_by])
        models.model(recipe.judge)
        for question, own in listed.items():
            texts = [scores.judged_text(question, one, recipe.rank_by) for one in own]
            samples = ([one.text for one in run.answers(question, name, run.base)] for name in JUDGE_SETS)
            took, full = options.then(sides.score, recipe.judge.model_dump(), ScoreTask(question.text, *samples, texts))
            scored = [one.model_copy(update={"score": score}) for one, score in zip(own, full, strict=True)]
            ours, ranked = sides.timed(lambda some={question: own}: pairs.rank(run, models, some))
            expected, found = (
                {(chosen.text, rejected.text) for chosen, rejected in side[0]}
                for side in (pairs.pair_reflections(scored, recipe.pairs), ranked[question])
            )
            seconds.update(release=took, ours=ours)
            counts.update(release=len(expected), ours=len(found), same=len(expected & found))
            counts.update(reversed=sum(pair[::-1] in expected for pair in found))
            note(f"ranking: {dict(seconds)} s so far; pairs: {dict(counts)}")
    return {
        "ratio": seconds["release"] / seconds["ours"],
        "same_share": counts["same"] / (counts["release"] + counts["ours"] - counts["same"] - counts["reversed"]),
        "pairs": counts,
        "seconds": seconds,
        "questions": len(questions),
        "judge": recipe.judge.model,
    }


def second_seed(options: Namespace) -> Result:
    """One epoch for each value of `lora.layers`. In the release every seed costs the same, so it trains one."""
    found = {}
    with tempfile.TemporaryDirectory() as scratch:
        source, config = Path(scratch, "questions.jsonl"), Path(scratch, "recipe.yaml")
        source.write_text("".join(json.dumps({"question": text}) + "\n" for text in QUESTIONS[: options.questions]))
        recipe = {
            "stages": ["sample", "summarize", "sft"],
            "questions": {"sets": [{"source": str(source), "use": "train"}]},
            "policy": {"model": options.model, "dtype": options.dtype},
            "sample": {"max_new_tokens": 16},
            "sft": {"num_train_epochs": 1, "per_device_train_batch_size": 16, "save_steps": 100},
        }
        config.write_text(json.dumps(recipe))

        def training(side: str, layers: float, seed: int) -> tuple[str, dict[str, Any]]:
            variant = f"layers{round(100 * layers)}-seed{seed}"
            return str(config), {
                "run_dir": f"{scratch}/{side}",
                "variant": variant,
                "lora.layers": layers,
                "sft.seed": seed,
            }

        # A process's first steps are slow, and so is the first use of their memory.
        sides.training_seconds(*training("ours", 1, 2))
        options.then(sides.training_seconds, *training("release", 1, 2))
        for layers in (1, 0.5):  # at 1 nothing is kept, so that ratio is the control
            first = sides.training_seconds(*training("ours", layers, 0))
            release = options.then(sides.training_seconds, *training("release", layers, 0))
            second = sides.training_seconds(*training("ours", layers, 1))
            kept = sum(path.stat().st_size for path in Path(scratch).glob("ours/frozen/*/*")) if layers < 1 else 0
            seconds = {"release": release, "first_seed": first, "second_seed": second}
            found[f"lora.layers {layers}"] = {"ratio": release / second, "seconds": seconds, "disk_mb": kept / 1e6}
    return found
