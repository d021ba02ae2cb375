"""How right the cheaper ways are: rounded or capped scores, grading by rule, and grouping sentences."""

import json
import random
import sys
import time
from argparse import Namespace
from collections import Counter
from dataclasses import replace
from functools import partial
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
from harness import QUESTIONS, Result, requests
from scipy.stats import binomtest

from reflectune.data.answers.finals import name_reply
from reflectune.data.question import Question
from reflectune.inference.engine.sampler import Sampler
from reflectune.inference.generation import chat_messages
from reflectune.inference.loading import load_model
from reflectune.inference.manager import ModelManager
from reflectune.scoring.grading import grade_replies
from reflectune.scoring.selfreflect import ScoreTask, selfreflect
from reflectune.settings.models import GeneratorSettings, JudgeSettings, NliSettings
from reflectune.store.checkpoints import Checkpoint
from reflectune.summaries.grouping import Grouper, read_finals

_SENTENCES = [
    ("What is the capital of France?", "The capital of France is Paris."),
    ("Who wrote Hamlet?", "Hamlet was written by William Shakespeare."),
]


def drift(options: Namespace) -> Result:
    """Four summaries a question, on 8 conditioning and 3 held-out answers: short ones for bfloat16, else sentences."""
    questions, exact = QUESTIONS[: options.questions or 30], JudgeSettings(model=options.model, dtype="float32")
    lm, short = load_model(exact), requests(questions, count=19, tokens=8)
    sentences = [
        replace(one, messages=chat_messages("Answer in one sentence.", _SENTENCES, question), max_new_tokens=20)
        for one, question in zip(short, questions, strict=True)
    ]
    found = {}
    for name, asked, change in (("bfloat16", short, {"dtype": "bfloat16"}), ("8 clozes", sentences, {"max_clozes": 8})):
        tasks, drawn = [], Sampler(lm).generate([replace(one, seeds=[None, *one.seeds]) for one in asked])
        for question, replies in zip(questions, drawn, strict=True):
            greedy, *texts = (reply.text for reply in replies)
            top = [f"{text} ({count / 8:.0%})" for text, count in Counter(texts[:8]).most_common(3)]
            summaries = [
                greedy,
                *(f"It is {', or '.join(own)}." for own in (top, top[1:])),
                "I am not sure of the answer.",
            ]
            tasks.append(ScoreTask(question, texts[8:16], texts[16:], summaries))
        before, after = (
            np.array([one.scores for one in selfreflect(load_model(judge), tasks, judge) if one.clozes])
            for judge in (exact, exact.model_copy(update=change))
        )
        first, second = np.transpose(list(combinations(range(4), 2)))
        gaps, moved = (scores[:, first] - scores[:, second] for scores in (before, after))
        apart = {margin: abs(gaps) > margin for margin in (0, 0.002, 0.005)}
        found[name] = {
            "mean_score": before.mean(),
            "mean_change": (after - before).mean(),
            "mean_absolute_change": abs(after - before).mean(),
            "largest_change": abs(after - before).max(),
            "swapped": {
                f"over {gap}": f"{(gaps * moved <= 0)[own].sum()} of {own.sum()}" for gap, own in apart.items()
            },
        }
    return found


def grading(options: Namespace) -> Result:
    """How often a grader accepts the predictions that EfficientQA's annotators rated definitely correct, or incorrect.

    The file is NQ-open.efficientqa.test.1.1.jsonl, of github.com/google-research-datasets/natural-questions (CC BY-SA
    3.0). The rules were developed on the odd lines of the part that docs/measurements.md names.
    """
    if not options.file:
        sys.exit("The part grading needs --file NQ-open.efficientqa.test.1.1.jsonl.")
    rows = [json.loads(line) for line in options.file.read_text(encoding="utf-8").splitlines()]

    def rated(rows: list[Any]) -> dict[str, list[Any]]:
        return {
            rating: [(row, text) for row in rows for text in row[f"def_{rating}_predictions"]]
            for rating in ("correct", "incorrect")
        }

    def accepted(items: list[Any], grader: str | None = None, model: Any = None) -> Result:
        """The interval treats predictions as independent, though several share a question."""
        questions = [Question(row["question"], tuple(row["answer"]), grader=grader) for row, _ in items]
        grades = grade_replies(questions, [text for _, text in items], generator=lambda: model)
        count = sum(grade.correct is True for grade in grades)
        interval = binomtest(count, len(grades)).proportion_ci(method="wilson")
        undecided = sum(grade.undecided for grade in grades)
        return {"n": len(grades), "rate": count / len(grades), "wilson_95": [*interval], "undecided": undecided}

    halves = {"development": rated(rows[0::2]), "held_out": rated(rows[1::2])}
    found = {half: {rating: accepted(items) for rating, items in own.items()} for half, own in halves.items()}
    if options.grader:
        settings, draw = GeneratorSettings(model=options.grader, dtype=options.dtype), random.Random(0)
        model = ModelManager(NliSettings()).writer(Checkpoint("the grader", settings))
        sample = {rating: draw.sample(items, options.questions or 100) for rating, items in halves["held_out"].items()}
        for grader in ("alias", "rules_then_model", "model"):
            found[grader] = {rating: accepted(items, grader, model) for rating, items in sample.items()}
    return found


def grouping(options: Namespace) -> Result:
    """How often two replies in sentences are joined, where they give the same answer and where they do not.

    reply_pairs.jsonl holds SmolLM2-360M's replies to the quickstart's questions, model-labelled. --file replaces it.
    """
    file = options.file or Path(__file__).with_name("reply_pairs.jsonl")
    rows = [json.loads(line) for line in file.read_text(encoding="utf-8").splitlines()]
    pairs, same = [(Question(row["question"]), row["replies"]) for row in rows], np.array([row["same"] for row in rows])
    models = ModelManager(NliSettings())
    model = models.writer(Checkpoint("the reader", GeneratorSettings(model=options.model, dtype=options.dtype)))
    groupers = {
        "wording": Grouper(),
        "entailment": Grouper("entailment", models.entailment),
        "rules": Grouper(reads=lambda asked: [name_reply(*one) for one in asked]),
        "model": Grouper(reads=partial(read_finals, model)),
    }

    def rate(flags: Any) -> Result:
        count = int(flags.sum())
        return {
            "count": count,
            "n": len(flags),
            "wilson_95": [*binomtest(count, len(flags)).proportion_ci(method="wilson")],
        }

    found = {}
    for name, grouper in groupers.items():
        start = time.process_time()
        grouper.read((question, reply) for question, replies in pairs for reply in replies)
        joined = np.array([len(set(grouper.labels(*pair))) == 1 for pair in pairs])
        flags = {"same_joined": joined[same], "different_joined": joined[~same], "right": joined == same}
        found[name] = {key: rate(own) for key, own in flags.items()} | {"cpu_seconds": time.process_time() - start}
    return found
