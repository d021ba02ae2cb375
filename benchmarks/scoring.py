"""Time the SelfReflect scorer against the best plain method, and against the limit that its tokens set.

python benchmarks/scoring.py [--quick] [--json] [--device cuda]
"""

import argparse
from itertools import product
from typing import Any

import torch
from harness import ATTENTIONS, Cost, judge_settings, load, note, report
from plain_scoring import CachedContext, Tuning, encoded_contexts, plain_scores
from workloads import TEXTS, Style, chosen_styles, headline, score_tasks, workload_options

from reflectune.inference.loading import LanguageModel
from reflectune.scoring.selfreflect import TeacherForcedInput, selfreflect


@torch.inference_mode()
def tune(lm: LanguageModel, clozes: list[TeacherForcedInput], device: str) -> Tuning:
    """For each attention, double the baseline's batch while that speeds it up on this context's median cloze."""
    context, best = CachedContext(lm.model, clozes), {}
    middle = sorted(clozes, key=lambda cloze: len(cloze.tokens))[len(clozes) // 2]
    for attention in ATTENTIONS:
        lm.model.set_attn_implementation(attention)
        rates, size = {}, 2
        while size < 2 * len(clozes) or not rates:
            try:
                with Cost(device).measuring() as cost:
                    context.read([middle] * size, size)
            except torch.OutOfMemoryError:
                break
            rate = rates[Tuning(attention, size)] = size / cost.seconds
            if rate < 0.95 * max(rates.values()):
                break
            size *= 2
        best |= rates
    return max(best, key=best.__getitem__)


@torch.inference_mode()
def limit_seconds(lm: LanguageModel, tokens: int, rows: int, device: str) -> float:
    """Return the time for `tokens` in dense batches and `rows` through the head, each at the best of four tries."""
    model, scale = lm.model, 1 if device == "cpu" else 8
    token_times, row_times = [], []
    for attention, size in product(ATTENTIONS, (512 * scale, 1024 * scale)):
        model.set_attn_implementation(attention)
        ids = torch.randint(model.config.vocab_size, (size // 64, 64), device=device)
        with Cost(device).measuring() as cost:
            states = model.get_decoder()(input_ids=ids, use_cache=False).last_hidden_state.flatten(0, 1)
        token_times.append(cost.seconds / size)
        with Cost(device).measuring() as cost:
            model.get_output_embeddings()(states[: size // 4])
        row_times.append(cost.seconds / (size // 4))
    return tokens * min(token_times) + rows * min(row_times)


def run(lm: LanguageModel, options: argparse.Namespace, style: Style) -> dict[str, Any]:
    """Take turns question by question, so that a change in the machine's load meets all three alike."""
    note(f"{style.name}: sampling the workload")
    tasks, settings = score_tasks(lm, options, style, style.samples), judge_settings(style.max_clozes)
    reference, *summaries = encoded_contexts(lm, tasks[0], settings)[0]
    tunings = tune(lm, reference, options.device), tune(lm, summaries[-1], options.device)
    ours, baseline, limit, difference = Cost(options.device), Cost(options.device), 0.0, 0.0
    tokens: list[int] = []
    rows: list[int] = []
    for task in tasks:
        tokens.append(0)
        rows.append(0)
        with (
            lm.model.get_input_embeddings().register_forward_pre_hook(lambda _, x: _add(tokens, x[0].numel())),
            lm.model.get_output_embeddings().register_forward_pre_hook(lambda _, x: _add(rows, x[0].shape[1])),
            ours.measuring(),
        ):
            [result] = selfreflect(lm, [task], settings)
        limit += limit_seconds(lm, tokens[-1], rows[-1], options.device)
        with baseline.measuring():
            expected = plain_scores(lm, task, settings, tunings)
        note(f"{style.name}: {ours.seconds:.1f} s so far; baseline {baseline.seconds:.1f} s, limit {limit:.1f} s")
        difference = max(difference, *(abs(a - b) for a, b in zip(result.scores, expected, strict=True)))
    answers = [answer for task in tasks for answer in task.held_out]
    return {
        "speedup": baseline.seconds / ours.seconds,
        "of_limit": limit / ours.seconds,
        "largest_difference": difference,
        "agrees": difference <= (1e-4 if lm.model.dtype == torch.float32 else 3e-3),
        "questions": len(tasks),
        "words_an_answer": sum(len(answer.split()) for answer in answers) / len(answers),
        "tree_tokens": sum(tokens),
        "rows_read": sum(rows),
        "limit_seconds": limit,
        "baseline_tuning": {"reference": tunings[0], "summaries": tunings[1]},
        "ours": ours,
        "baseline": baseline,
    }


def _add(counts: list[int], count: int) -> None:
    counts[-1] += count


def main() -> None:
    options = workload_options(__doc__, questions=3)
    lm = load(options, TEXTS)
    limit_seconds(lm, 0, 0, options.device)  # warms up the kernels
    results = {style.name: run(lm, options, style) for style in chosen_styles(options)}
    figures = {figure: headline(results, figure) for figure in ("speedup", "of_limit")}
    peak = max(result["ours"].peak_memory_mb for result in results.values())
    report(options, figures | {"peak_memory_mb": peak, "workloads": results})
    if not all(result["agrees"] for result in results.values()):
        raise SystemExit("The scores differ from the baseline's.")


if __name__ == "__main__":
    main()
