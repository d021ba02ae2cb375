"""Check on a new GPU that the fast paths are right and that training runs, and time them at the shape of a 7B model.

PYTHONPATH=src python benchmarks/gpu_check.py [--parts agreement sampling] [--output found.json]

The weights are random, so nothing is downloaded. Each part's result goes to standard error as it ends, and one JSON
object to standard output. A part that fails is recorded, and the others still run. Without a GPU the shape is tiny.
It needs no git history and, but for `steps` and `training`, only torch and transformers.
"""

import argparse
import copy
import gc
import json
import math
import random
import sys
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext, redirect_stdout, suppress
from functools import cached_property, partial
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from typing import Any
from unittest.mock import patch

import agreement
import torch
from harness import QUESTIONS, SHAPES, Result, note, random_model, requests, setting, short_answers, z_scores
from sides import peak_mb, timed

from reflectune.inference.engine import attention
from reflectune.inference.engine.decoding import Branch, Job, StopRules
from reflectune.inference.engine.reflection import reflection_text
from reflectune.inference.engine.sampler import Sampler, enumerate_answers, extend_samples
from reflectune.inference.generation import DEFAULT_FLOOR, Listed, Request
from reflectune.inference.loading import LanguageModel, evaluating
from reflectune.scoring.selfreflect import ScoreTask, selfreflect

PARTS = ("agreement", "head", "sampling", "enumeration", "scoring", "steps", "training", "cudnn")
_TOKENS = 4  # a random model never stops, so its answers are cut to a usual length
_NEED_TRL = ("steps", "training")


class Parts:
    """The checks, and the two models that they share. A `ratio` is the baseline's time over ours."""

    def __init__(self, shape: str) -> None:
        self.shape, self.on_gpu = shape, torch.cuda.is_available()
        self.device = "cuda" if self.on_gpu else "cpu"
        self.asked = requests(QUESTIONS[:16], 50, _TOKENS) if self.on_gpu else requests(QUESTIONS[:2], 8, _TOKENS)

    @cached_property
    def small(self) -> LanguageModel:
        return random_model(SHAPES["random-small" if self.on_gpu else "random-tiny"], self.device)

    @cached_property
    def large(self) -> LanguageModel:
        lm = random_model(SHAPES[self.shape], self.device)
        Sampler(lm).generate(requests(QUESTIONS[-1:], 4, _TOKENS))
        return lm

    def chosen(self, names: Sequence[str]) -> Iterator[tuple[str, Callable[[], Result]]]:
        lacking = [name for name in ("trl", "peft", "datasets", "pydantic") if find_spec(name) is None]
        for name in names:
            if name == "agreement":
                for check in agreement.CHECKS:
                    yield f"{name}/{check.__name__}", lambda check=check: agreement.agreement(check, self.small)
            elif name in _NEED_TRL and lacking:
                yield name, lambda: {"skipped": f"not installed: {', '.join(lacking)}"}
            else:
                yield name, getattr(self, name)

    def head(self) -> Result:
        """The memory and time of drawing one token for each row of a full batch."""
        lm, rows = self.large, 2048 if self.on_gpu else 8
        job = Job(self.asked[0], [], list(range(rows)), StopRules(lm.chat, lm.model))
        branches = [Branch(job, {seed: stream}) for seed, stream in job.root().streams.items()]
        states = torch.randn(rows, lm.model.config.hidden_size, device=self.device, dtype=lm.model.dtype)
        with evaluating(lm.model):
            draw = partial(extend_samples, lm.model, branches, states)
            peak = peak_mb(draw)
            return {"agrees": peak < 500, "peak_mb": peak, "seconds": timed(draw)[0], "rows": rows}

    def sampling(self) -> Result:
        """Beside `generate`, at the attention and the batch that are fastest for it."""
        lm, tries = self.large, {}
        ours, replies = timed(lambda: Sampler(lm).generate(self.asked))
        generate(lm, self.asked[:1], 1)
        for kind, together in product(("eager", "sdpa"), (1, 4, 16)):
            lm.model.set_attn_implementation(kind)
            with suppress(torch.OutOfMemoryError):
                tries[kind, together] = timed(partial(generate, lm, self.asked, together))
        best = min(tries, key=lambda key: tries[key][0])
        gaps = z_scores(lm, self.asked, [[one.text for one in own] for own in replies], tries[best][1])
        found = {"agrees": max(map(abs, gaps.values())) < 4, "ratio": tries[best][0] / ours, "seconds": ours}
        peak = peak_mb(lambda: Sampler(lm).generate(self.asked))
        return found | {"peak_mb_over_weights": peak, "z_scores": gaps, "baseline": best, "questions": len(self.asked)}

    def enumeration(self) -> Result:
        """Beside our own 50 samples, which must draw the listed answers as often as their probabilities say."""
        lm, asked = self.large, requests(QUESTIONS[: len(self.asked)], 50, _TOKENS)
        with short_answers(lm):
            sampling, samples = timed(lambda: Sampler(lm).generate(asked))
            ours, found = timed(lambda: enumerate_answers(lm, asked, DEFAULT_FLOOR))
        gap = variance = missed = 0.0
        for replies, enumerated in zip(samples, found, strict=True):
            counts = Counter(reply.text for reply in replies if reply.finish == "stop")
            listed = min(1.0, sum(answer.probability for answer in enumerated.answers))
            gap += sum(counts.pop(answer.text, 0) for answer in enumerated.answers) - len(replies) * listed
            variance += len(replies) * listed * (1 - listed)
            missed += sum(count >= 10 for count in counts.values())  # below the floor, a chance of one in a million
        agrees = abs(gap) < 4 * variance**0.5 and not missed
        return {"agrees": agrees, "ratio": sampling / ours, "seconds": ours, "questions": len(asked)}

    def tasks(self, asked: Sequence[Request]) -> list[ScoreTask]:
        """Each question's answers are the judge's reference, and the next question's are held out."""
        texts = [[reply.text for reply in own] for own in Sampler(self.large).generate(asked)]
        return [
            ScoreTask(question, own, held_out, [", or ".join(own[row : row + 3]) for row in range(4)])
            for question, own, held_out in zip(QUESTIONS, texts, texts[1:], strict=False)
        ]

    def scoring(self) -> Result:
        tasks = self.tasks(self.asked[:3])
        score = partial(selfreflect, self.large, tasks, agreement.JUDGE)
        peak, (seconds, found) = peak_mb(score), timed(score)
        agrees = all(0 < value < 1 for own in found for value in own.scores)
        return {"agrees": agrees, "seconds": seconds, "peak_mb_over_weights": peak, "questions": len(tasks)}

    def cudnn(self) -> Result:
        """cuDNN plans its attention anew for each shape, and ours keep changing: so time new shapes, and known ones."""
        score, found = partial(selfreflect, self.large, self.tasks(self.asked[-2:]), agreement.JUDGE), {}
        for side, more in (("without", []), ("with", [torch.nn.attention.SDPBackend.CUDNN_ATTENTION])):
            with patch.object(attention, "KERNELS", attention.KERNELS + more):
                found[side] = {"new_seconds": timed(score)[0], "known_seconds": timed(score)[0]}
        return found

    def steps(self) -> Result:
        """Run a tiny recipe in bfloat16, with one step of SFT and one of DPO."""
        sys.path.append(str(Path(__file__).parents[1]))
        from reflectune.pipeline import run_stages
        from reflectune.store.manifest import load_recipe
        from tests.runs import brief_recipe

        rounded, once = {"dtype": "bfloat16"}, {"max_steps": 1}
        with tempfile.TemporaryDirectory() as folder:
            recipe = brief_recipe(Path(folder), 12, policy=rounded, judge=rounded, sft=once, dpo=once)
            done = run_stages(load_recipe(recipe), ["sample", "summarize", "sft", "pairs", "dpo"])
        losses = {f"{stage}_loss": done[stage]["first_loss"] for stage in ("sft", "dpo")}
        # DPO starts from its reference, where its loss is ln 2.
        return {"agrees": losses["sft_loss"] > 0 and abs(losses["dpo_loss"] - math.log(2)) < 0.05, **losses}

    def training(self) -> Result:
        """A step of SFT and of DPO on 16 sequences, beside stock TRL. Their losses and gradients must agree."""
        from reflectune.data.question import Question
        from reflectune.settings.stages import AnswerPrompt
        from reflectune.summaries.prompts import answer_messages

        lm, draw, pairs, rows, found = self.large, random.Random(0), [], [], {}
        for question in QUESTIONS[: len(self.asked)]:
            prompt = lm.chat.encode(answer_messages(Question(question), AnswerPrompt()))
            chosen, rejected = (
                lm.chat.tokenize(reflection_text([Listed(f"w{draw.randrange(999, 2000)}", 0, 5) for _ in range(3)]))
                for _ in range(2)
            )
            pairs.append({"prompt_ids": prompt, "chosen_ids": chosen, "rejected_ids": rejected})
            rows.append({"input_ids": prompt + chosen, "labels": [-100] * len(prompt) + chosen})
        for stage, batch in (("SFT", rows), ("DPO", pairs[::2])):
            (baseline, loss, gradient), (ours, our_loss, our_gradient) = (
                training_step(lm, stage, batch, shared) for shared in (False, True)
            )
            errors = [abs(our_loss / loss - 1), float((our_gradient - gradient).norm() / gradient.norm())]
            found[stage] = {"ratio": baseline / ours, "seconds": ours, "loss_and_gradient_errors": errors}
        return {"agrees": all(max(own["loss_and_gradient_errors"]) < 0.2 for own in found.values()), **found}


@torch.no_grad()
def generate(lm: LanguageModel, asked: Sequence[Request], together: int, top_k: int = 0) -> list[list[str]]:
    """Sample with the library, for `together` questions at a time."""
    tokenizer, count, texts = lm.chat.tokenizer, len(asked[0].seeds), []
    stops = sorted(StopRules(lm.chat, lm.model).stop_tokens)
    options = {"do_sample": True, "top_k": top_k, "num_return_sequences": count}
    options |= {"max_new_tokens": asked[0].max_new_tokens, "eos_token_id": stops, "pad_token_id": stops[0]}
    for start in range(0, len(asked), together):
        prompts = [lm.chat.encode(one.messages) for one in asked[start : start + together]]
        inputs = tokenizer.pad({"input_ids": prompts}, padding_side="left", return_tensors="pt").to(lm.model.device)
        new = lm.model.generate(**inputs, **options)[:, inputs["input_ids"].shape[1] :]
        texts += [text.strip() for text in tokenizer.batch_decode(new, skip_special_tokens=True)]
    return [texts[start : start + count] for start in range(0, len(texts), count)]


def training_step(lm: LanguageModel, stage: str, rows: list[Any], shared: bool) -> tuple[float, float, torch.Tensor]:
    """Return the seconds of a forward and a backward pass, its loss and its gradient."""
    import trl
    from datasets import Dataset
    from peft import LoraConfig, get_peft_model

    from reflectune.train import setup
    from reflectune.train.shared_prefix import share_prefixes

    # Each side patches modules of its own, around the same frozen tensors.
    base = copy.deepcopy(lm.model, {id(weight): weight for weight in lm.model.parameters()})
    torch.manual_seed(0)
    model = get_peft_model(base, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"))
    for name, weight in model.named_parameters():
        if "lora_B" in name:  # at zero, half of the gradients would be zero too
            torch.nn.init.normal_(weight, std=1e-3)
    if shared:
        share_prefixes(base)

    class Trainer(setup.TrainerHooks, getattr(trl, f"{stage}Trainer")):
        prepares_dataset = False

    with tempfile.TemporaryDirectory() as folder, setup.head_on_trained_positions() if shared else nullcontext():
        # TRL's defaults for checkpointing and padding would slow its side.
        options = {"activation_checkpointing": False, "pad_to_multiple_of": None, "report_to": "none", "bf16": True}
        config = getattr(trl, f"{stage}Config")(folder, use_cpu=not torch.cuda.is_available(), **options)
        setup.use_one_gpu(config)
        trainer = Trainer(model, args=config, train_dataset=Dataset.from_list(rows), processing_class=lm.chat.tokenizer)
        trainer.current_gradient_accumulation_steps = 1
        step = partial(trainer.training_step, model, trainer.data_collator(rows))
        step()  # a GPU plans for each shape
        model.zero_grad()
        seconds, loss = timed(step)
    setup.reset_global_state()
    gradients = [one.grad.flatten().float() for one in model.parameters() if one.grad is not None]
    return seconds, float(loss), torch.cat(gradients)


def attempt(part: Callable[[], Result]) -> Result:
    start = time.monotonic()
    try:
        with redirect_stdout(sys.stderr):
            result = part()
    except Exception as error:
        result = {
            "error": f"{type(error).__name__}: {error}"[:500],
            "where": traceback.format_tb(error.__traceback__)[-4:],
        }
    gc.collect()
    return result | {"took_seconds": round(time.monotonic() - start, 1)}


def main(argv: list[str] | None = None) -> None:
    arguments = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    arguments.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS, help="in the order to run them")
    arguments.add_argument("--model", choices=SHAPES, help="the timed shape")
    arguments.add_argument("--no-cudnn", action="store_true", help="switch off cuDNN attention in the baselines too")
    arguments.add_argument("--seconds", type=float, default=400, help="start no part after this long")
    arguments.add_argument("--output", type=Path, help="also write the object here, after each part")
    options = arguments.parse_args(argv)
    shape = options.model or ("random-7b" if torch.cuda.is_available() else "random-tiny")
    if options.no_cudnn:
        torch.backends.cuda.enable_cudnn_sdp(False)

    found: Result = {"failed": [], "parts": {}, **setting(shape, "bfloat16")}
    deadline = time.monotonic() + options.seconds
    for name, part in Parts(shape).chosen(options.parts):
        result = found["parts"][name] = attempt(part) if time.monotonic() < deadline else {"skipped": "out of time"}
        if "error" in result or not result.get("agrees", True):
            found["failed"].append(name)
        note(f"{name}: {json.dumps(result)}")
        if options.output:
            options.output.write_text(json.dumps(found, indent=1) + "\n")
    print(json.dumps(found))
    if found["failed"]:
        raise SystemExit(f"Failed: {', '.join(found['failed'])}.")


if __name__ == "__main__":
    main()
