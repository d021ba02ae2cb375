"""Time SFT and DPO steps with shared prefixes against stock TRL, on the same batches and weights."""

import argparse
import copy
import random
import sys
import tempfile
from contextlib import nullcontext, redirect_stdout
from typing import Any

import harness
import torch
from harness import Cost
from workloads import QUESTIONS

from reflectune.inference.engine.reflection import reflection_text
from reflectune.inference.generation import Listed
from reflectune.inference.loading import LanguageModel

BATCH = 16  # sequences: 16 SFT rows or 8 pairs. Stock TRL keeps about 8 GB of activations for them at 135M in float32.
_GUESSES = ("Danube", "Antonio Vivaldi", "carbon dioxide", "1989", "Sicily", "Rembrandt", "mercury", "Mary Shelley")


def rows_of(lm: LanguageModel, count: int) -> list[dict[str, list[int]]]:
    """Pairs of reflections. Every second one differs from its first alternative on, and the rest in their digits."""
    from reflectune.data.question import Question
    from reflectune.settings.stages import AnswerPrompt
    from reflectune.summaries.prompts import answer_messages

    draw, rows = random.Random(0), []

    def summary(answers: list[str]) -> list[int]:
        text = reflection_text([Listed(answer, 0, draw.randrange(10)) for answer in answers])
        return [*lm.chat.tokenize(text), lm.chat.tokenizer.eos_token_id]

    for index, question in enumerate(QUESTIONS[:count]):
        answers = draw.sample(_GUESSES, 3)
        prompt = lm.chat.encode(answer_messages(Question(question), AnswerPrompt()))
        rejected = summary([answers[0], *answers[:0:-1]] if index % 2 else answers)
        rows.append({"prompt_ids": prompt, "chosen_ids": summary(answers), "rejected_ids": rejected})
    return rows


def steps(lm: LanguageModel, device: str, stage: str, side: str, rows: list[Any]) -> tuple[Cost, Any, torch.Tensor]:
    """Take a forward and a backward pass on each batch. Returns their cost, the losses and the summed gradient."""
    import trl
    from datasets import Dataset
    from peft import LoraConfig, get_peft_model

    from reflectune.train import setup as trl_compat
    from reflectune.train.shared_prefix import share_prefixes

    # Each side patches modules of its own, around the same frozen tensors.
    base = copy.deepcopy(lm.model, {id(weight): weight for weight in lm.model.parameters()})
    torch.manual_seed(0)
    model = get_peft_model(base, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"))
    for name, weight in model.named_parameters():
        if "lora_B" in name:  # at zero, half of the gradients would be zero too
            torch.nn.init.normal_(weight, std=1e-3)
    if side == "ours":
        share_prefixes(base)
    if stage == "sft":
        rows = [
            {"input_ids": prompt + reply, "labels": [-100] * len(prompt) + reply}
            for prompt, reply in ((row["prompt_ids"], row["chosen_ids"]) for row in rows)
        ]
    size, rows = (BATCH, rows) if stage == "sft" else (BATCH // 2, rows[: -(-len(rows) // 2)])

    class Trainer(trl_compat.TrainerHooks, getattr(trl, f"{stage.upper()}Trainer")):  # type: ignore[misc]
        prepares_dataset = False

    cost, losses = Cost(device), []
    with (
        tempfile.TemporaryDirectory() as folder,
        nullcontext() if side == "stock" else trl_compat.head_on_trained_positions(),
    ):
        config = getattr(trl, f"{stage.upper()}Config")(
            folder,
            use_cpu=device == "cpu",
            bf16=lm.model.dtype == torch.bfloat16,
            activation_checkpointing=False,  # TRL's defaults for these two would slow its side
            pad_to_multiple_of=None,
            report_to="none",
        )
        trl_compat.use_one_gpu(config)
        trainer = Trainer(model, args=config, train_dataset=Dataset.from_list(rows), processing_class=lm.chat.tokenizer)
        trainer.current_gradient_accumulation_steps = 1
        batches = [trainer.data_collator(rows[start : start + size]) for start in range(0, len(rows), size)]
        for batch in [trainer.data_collator(rows[:1])] if device == "cpu" else batches:  # a GPU plans for each shape
            trainer.training_step(model, batch)
        model.zero_grad()
        for batch in batches:
            with cost.measuring():
                losses.append(trainer.training_step(model, batch).item())
    trl_compat.reset_global_state()
    harness.note(f"training: {stage}, {side}: {cost.seconds:.1f} s")
    return cost, losses, torch.cat([one.grad.flatten().float() for one in model.parameters() if one.grad is not None])


def run(lm: LanguageModel, options: argparse.Namespace) -> dict[str, Any]:
    """`ratio` is the lower of SFT's and DPO's. Both sides agree if their losses and gradients do.

    On a CPU, stock TRL runs the LM head on every position. `--head` adds a side that does not, as on a GPU.
    """
    rows = rows_of(lm, options.questions or BATCH)
    tolerance = 1e-3 if lm.model.dtype == torch.float32 else 0.2
    results: dict[str, Any] = {}
    for stage in ("sft", "dpo"):
        with redirect_stdout(sys.stderr):
            baseline, losses, gradient = steps(lm, options.device, stage, "stock", rows)
            ours, our_losses, our_gradient = steps(lm, options.device, stage, "ours", rows)
        errors = {
            "loss_error": max(abs(one / other - 1) for one, other in zip(our_losses, losses, strict=True)),
            "gradient_error": ((our_gradient - gradient).norm() / gradient.norm()).item(),
        }
        agrees = all(error < tolerance for error in errors.values())
        results[stage] = {
            "ratio": baseline.seconds / ours.seconds,
            "agrees": agrees,
            **errors,
            "ours": ours,
            "baseline": baseline,
        }
        if getattr(options, "head", False):
            results[stage]["ratio_beside_short_head"] = (
                steps(lm, options.device, stage, "head", rows)[0].seconds / ours.seconds
            )
    return {
        "ratio": min(one["ratio"] for one in results.values()),
        "agrees": all(one["agrees"] for one in results.values()),
        "rows": len(rows),
        "sequences_a_batch": min(BATCH, len(rows)),
        "prompt_tokens": sum(len(row["prompt_ids"]) for row in rows) / len(rows),
        "summary_tokens": sum(len(row["chosen_ids"]) for row in rows) / len(rows),
        **results,
    }


if __name__ == "__main__":
    parser = harness.parser(__doc__, BATCH)
    parser.add_argument("--head", action="store_true", help="also time TRL with its head on trained positions alone")
    given = parser.parse_args()
    harness.report(given, run(harness.load(given, [*QUESTIONS, *_GUESSES]), given))
