"""Model-written questions, and workloads made of the benchmarked model's own answers to them."""

import argparse
import json
from collections import Counter
from dataclasses import asdict, dataclass, replace
from statistics import geometric_mean
from typing import Any

import torch
from harness import SHAPES, model_name, parser

from reflectune.common import digest, seed_of
from reflectune.inference.engine.sampler import Sampler
from reflectune.inference.generation import Request, chat_messages
from reflectune.inference.loading import LanguageModel, resolve_dtype
from reflectune.scoring.selfreflect import ScoreTask

QUESTIONS = """\
Which river flows through Budapest?
Who composed The Four Seasons?
What gas do plants take in from the air?
In which year did the Berlin Wall fall?
What is the largest island in the Mediterranean?
Who painted The Night Watch?
Which metal is liquid at room temperature?
What language is spoken in Brazil?
Which planet has the shortest year?
Who wrote the novel Frankenstein?
What is the currency of Japan?
Which organ makes insulin?
What is the highest mountain in Africa?
Who was the first person to reach the South Pole?
Which country hosted the 1992 Summer Olympics?
What is the main ingredient of hummus?
How many strings does a cello have?
Which ocean lies between Africa and Australia?
Who developed the first polio vaccine?
What is the capital of Mongolia?
Which bird lays the largest eggs?
Who directed the film Seven Samurai?
What is the hardest natural mineral?
Which empire built Machu Picchu?
What does a barometer measure?
Which sport is played at Wimbledon?
Who is the Greek god of the sea?
What is the longest bone in the human body?
Which desert covers much of Botswana?
Who invented the telephone?
What tree do acorns grow on?
Which city is home to the Uffizi Gallery?""".splitlines()
_EXAMPLE_QUESTIONS = ("What is the capital of France?", "Who wrote Hamlet?")
_DOUBT = "I am not sure of the answer."


@dataclass(frozen=True)
class Style:
    """How long answers are asked to be, and the size of a workload of them."""

    name: str
    system: str
    examples: tuple[str, ...]
    max_new_tokens: int
    # Cost grows with the square of an answer's length, and a small model rambles. Answers to be scored are cut here,
    # which keeps a question near the paper's 9,000 to 15,000 judge tokens.
    scored_tokens: int
    random_tokens: int  # a random model never stops, so its answers are cut to a usual length
    samples: int = 50  # in a set, as in the paper
    max_clozes: int | None = None
    fewest_words: int = 0


SHORT = Style("short", "Answer in a few words.", ("Paris", "William Shakespeare"), 16, 8, 4)
SENTENCES = Style(
    "sentences",
    "Answer in one sentence.",
    ("The capital of France is Paris.", "Hamlet was written by William Shakespeare."),
    48,
    20,
    14,
)
# Fifty of these would fill SmolLM2's window of 8,192 tokens.
PARAGRAPHS = Style("paragraphs", "Answer with a detailed essay of at least 200 words.", (), 160, 160, 120, 12, 16, 100)
TEXTS = [*QUESTIONS, *_EXAMPLE_QUESTIONS, _DOUBT]
TEXTS += [text for style in (SHORT, SENTENCES, PARAGRAPHS) for text in (style.system, *style.examples)]


def workload_options(description: str | None, questions: int) -> argparse.Namespace:
    """Read the command line of a benchmark that runs each style."""
    names = [style.name for style in (SHORT, SENTENCES, PARAGRAPHS)]
    arguments = parser(description, questions=None)
    arguments.add_argument("--workloads", nargs="+", choices=names)
    arguments.add_argument("--quick", action="store_true", help="no paragraphs; in float32 on a CPU, one question")
    arguments.add_argument("--samples", type=int, help="in a set; by default 50, and 12 for paragraphs")
    options = arguments.parse_args()
    slow = options.device == "cpu" and resolve_dtype(options.dtype) == torch.float32
    options.questions = options.questions or (1 if options.quick and slow else questions)
    options.workloads = options.workloads or (names[:2] if options.quick else names)
    return options


def chosen_styles(options: argparse.Namespace) -> list[Style]:
    styles = (style for style in (SHORT, SENTENCES, PARAGRAPHS) if style.name in options.workloads)
    return [replace(style, samples=options.samples or style.samples) for style in styles]


def headline(results: dict[str, dict[str, Any]], figure: str) -> float:
    """Return a figure's geometric mean. Paragraphs stay out of it unless they are alone, so that --quick agrees."""
    names = [name for name in results if name != PARAGRAPHS.name] or list(results)
    return geometric_mean(results[name][figure] for name in names)


def request(options: argparse.Namespace, style: Style, question: str, purpose: str, count: int) -> Request:
    """Ask for `count` samples; those of another purpose are independent of them."""
    messages = chat_messages(style.system, list(zip(_EXAMPLE_QUESTIONS, style.examples, strict=False)), question)
    tokens = style.random_tokens if model_name(options) in SHAPES else style.max_new_tokens
    return Request(messages, [seed_of(question, purpose, index) for index in range(count)], tokens)


def score_tasks(lm: LanguageModel, options: argparse.Namespace, style: Style, held_out: int) -> list[ScoreTask]:
    """Sample a task with four summaries for each question, or take them from the cache."""
    style = replace(style, max_new_tokens=style.scored_tokens)
    key = digest(model_name(options), str(lm.model.dtype), asdict(style), held_out, QUESTIONS[: options.questions])
    if options.cache and (options.cache / f"{key}.json").exists():
        return [ScoreTask(**task) for task in json.loads((options.cache / f"{key}.json").read_bytes())]
    questions, sampler = QUESTIONS[: options.questions], Sampler(lm)
    greedy = sampler.generate([replace(request(options, style, q, "", 0), seeds=[None]) for q in questions])
    tasks = []
    for question, [best], answers in zip(questions, greedy, _answers(sampler, options, style, held_out), strict=True):
        teacher, conditioning = answers[: style.samples], answers[style.samples : 2 * style.samples]
        top = [f"{text} ({count / len(teacher):.0%})" for text, count in Counter(teacher).most_common(3)]
        summaries = [best.text, "It is " + ", or ".join(top) + ".", "It is " + ", or ".join(top[1:]) + ".", _DOUBT]
        tasks.append(ScoreTask(question, conditioning, answers[2 * style.samples :], summaries))
    if options.cache:
        options.cache.mkdir(parents=True, exist_ok=True)
        (options.cache / f"{key}.json").write_text(json.dumps([asdict(task) for task in tasks]))
    return tasks


def _answers(sampler: Sampler, options: argparse.Namespace, style: Style, held_out: int) -> list[list[str]]:
    answers: dict[str, list[str]] = {question: [] for question in QUESTIONS[: options.questions]}
    count = 2 * style.samples + held_out
    for attempt in range(50):
        lacking = [question for question in answers if len(answers[question]) < count]
        if not lacking:
            return list(answers.values())
        asked = [request(options, style, q, f"attempt {attempt}", count - len(answers[q])) for q in lacking]
        for question, replies in zip(lacking, sampler.generate(asked), strict=True):
            answers[question] += [reply.text for reply in replies if len(reply.text.split()) >= style.fewest_words]
    raise SystemExit(f"{model_name(options)} seldom writes {style.fewest_words} words; use --quick.")
