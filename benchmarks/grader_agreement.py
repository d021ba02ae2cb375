"""How often a grader accepts the predictions that EfficientQA's annotators rated definitely correct, or incorrect.

    python benchmarks/grader_agreement.py NQ-open.efficientqa.test.1.1.jsonl [--model MODEL --sample 60]

The file is in the folder nq_open of github.com/google-research-datasets/natural-questions (CC BY-SA 3.0). The rules
were developed on the 1st, 3rd, ... line of the file that docs/measurements.md names; the other lines are held out.
"""

import argparse
import json
import random
import time
from dataclasses import replace
from pathlib import Path

from scipy.stats import binomtest

from reflectune.data.question import Question
from reflectune.scoring.grading import grade_replies

RATINGS = {"correct": "def_correct_predictions", "incorrect": "def_incorrect_predictions"}


def predictions(rows, rating):
    return [(Question(row["question"], tuple(row["answer"])), text) for row in rows for text in row[RATINGS[rating]]]


def rates(items, grader=None, model=None):
    """The interval treats predictions as independent, though several share a question."""
    questions = [replace(question, grader=grader) for question, _ in items]
    grades = grade_replies(questions, [text for _, text in items], generator=model)
    accepted = sum(grade.correct is True for grade in grades)
    return {
        "n": len(grades),
        "accepted": accepted,
        "rate": round(accepted / len(grades), 4),
        "wilson_95": [round(end, 4) for end in binomtest(accepted, len(grades)).proportion_ci(method="wilson")],
        "undecided": sum(grade.undecided for grade in grades),
        "no_grade": sum(grade.correct is None for grade in grades),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("--model", help="also measure this model as the grader")
    parser.add_argument("--sample", type=int, default=60, help="held-out predictions of each rating for the model")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    rows = [json.loads(line) for line in arguments.file.read_text(encoding="utf-8").splitlines()]
    halves = {"development": rows[0::2], "held_out": rows[1::2], "all": rows}
    result = {half: {rating: rates(predictions(own, rating)) for rating in RATINGS} for half, own in halves.items()}
    if arguments.model:
        from reflectune.inference.manager import ModelManager
        from reflectune.settings.models import GeneratorSettings, NliSettings
        from reflectune.store.checkpoints import Checkpoint

        settings = GeneratorSettings(model=arguments.model, dtype="float32")
        writer = ModelManager(NliSettings()).writer(Checkpoint("the grader", settings))
        draw = random.Random(arguments.seed)
        sample = {rating: draw.sample(predictions(halves["held_out"], rating), arguments.sample) for rating in RATINGS}
        result["sample"] = {
            grader: {rating: rates(items, grader, lambda: writer) for rating, items in sample.items()}
            for grader in ("alias", "rules_then_model", "model")
        }
    print(json.dumps(result | {"cpu_seconds": round(time.process_time())}, indent=1))


if __name__ == "__main__":
    main()
