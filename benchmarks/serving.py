"""What a user of `ask` and `serve` waits for."""

import json
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from argparse import Namespace
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from statistics import fmean, median

import numpy as np
import psutil
from harness import QUESTIONS, Result
from peft import LoraConfig, get_peft_model
from sides import timed

from reflectune.confidence.rater import OWN_MESSAGES
from reflectune.data.question import Question
from reflectune.inference.engine.reflection import reflect
from reflectune.inference.engine.sampler import Sampler
from reflectune.inference.generation import Completion, Request, chat_messages
from reflectune.inference.loading import load_model
from reflectune.inference.manager import ModelManager
from reflectune.serving.tallying import ROUND, enumerated, has_settled, sampled, tally_of
from reflectune.settings.models import GeneratorSettings, ModelSettings, NliSettings
from reflectune.settings.stages import AnswerPrompt, SampleSettings
from reflectune.store.checkpoints import Checkpoint
from reflectune.summaries.grouping import Grouper, group_answers, read_finals, weigh_samples
from reflectune.summaries.prompts import answer_request

SHORT = "What is the capital of Australia?"
LONG = "Count from 1 to 1000: 1, 2, 3, 4, 5, 6, 7, 8, 9, 10,"
HUGE = "1 2 " * 250_000
PROBLEM = (
    "A shop has 7 crates with 48 apples in each. It sells 19 apples a day for a week, and then buys 120 more. "
    "How many apples does it have now?"
)


def reflecting(options: Namespace) -> Result:
    """The time that a reflection with two alternatives adds to a reply of 100 tokens, the adapter's switch included.

    An untrained adapter costs what a trained one does. Its names run to their limit of 3 tokens, about a real one's.
    """
    settings, models = GeneratorSettings(model=options.model, dtype=options.dtype), ModelManager(NliSettings())
    asked, added = Request(chat_messages("Think step by step.", [], PROBLEM), max_new_tokens=100), []
    with tempfile.TemporaryDirectory() as folder:
        lora = LoraConfig(r=16, target_modules="all-linear")
        get_peft_model(load_model(settings).model, lora).save_pretrained(folder)
        base = models.backend(Checkpoint("base", settings))
        tuned = models.backend(Checkpoint("adapter", settings, Path(folder), is_adapter=True))

        def reflect_on(reply: str) -> list:
            return reflect(tuned.states(), [replace(asked, prefill=reply, max_new_tokens=3)], 2, True)[0][0]

        reflect_on("Loads the adapter.")
        for _ in range(options.questions or 5):
            writing, ((reply,),) = timed(lambda: base.generate([asked]))
            if reply.finish != "length":
                sys.exit(f"{options.model} ends its reply before 100 tokens, which would overstate the share.")
            seconds, listed = timed(partial(reflect_on, reply.text))
            added.append(seconds / writing)
    names = [len(one.tokens) for one in listed]
    return {"added_share": median(added), "rounds": added, "reply_seconds": writing, "tokens_of_names": names}


def send(port: int, content: str, **fields: object) -> HTTPConnection:
    connection = HTTPConnection("127.0.0.1", port, timeout=600)
    body = json.dumps({"messages": [{"role": "user", "content": content}], **fields})
    connection.request("POST", "/v1/chat/completions", body, {"Content-Type": "application/json"})
    return connection


def status_of(port: int, content: str) -> int:
    with closing(send(port, content)) as connection:
        return connection.getresponse().status


def seconds_for_a_question(port: int) -> float:
    start = time.perf_counter()
    assert status_of(port, SHORT) == 200
    return time.perf_counter() - start


@contextmanager
def refused_bodies(port: int) -> Iterator[None]:
    with ThreadPoolExecutor(12) as pool:
        statuses = pool.map(status_of, [port] * 12, [HUGE] * 12)
        yield
        assert set(statuses) == {400}


@contextmanager
def running_request(port: int) -> Iterator[HTTPConnection]:
    """Start a long answer, and wait for 16 chunks of it. A model that ends sooner would measure nothing."""
    with closing(send(port, LONG, max_tokens=2048, stream=True)) as connection:
        response = connection.getresponse()
        lines = [response.readline() for _ in range(2 * 16)]
        assert all(lines) and b'"reflectune"' not in b"".join(lines), "This model does not go on counting."
        yield connection


@contextmanager
def abandoned_request(port: int) -> Iterator[None]:
    with running_request(port) as connection:
        connection.close()
        yield


def measure(port: int, server: psutil.Process, rounds: int) -> dict[str, float]:
    loads = {"alone": nullcontext} | {one.__name__: one for one in (refused_bodies, abandoned_request, running_request)}
    for _ in range(2):
        seconds_for_a_question(port)
    sizes, done, seconds = [server.memory_info().rss], threading.Event(), {name: [] for name in loads}

    def watch_memory() -> None:
        while not done.wait(0.02):
            sizes.append(server.memory_info().rss)

    threading.Thread(target=watch_memory, daemon=True).start()
    for _ in range(rounds):
        for name, load in loads.items():
            with load(port):
                seconds[name].append(seconds_for_a_question(port))
    done.set()
    alone = seconds.pop("alone")
    ratios = {name: [one / own for one, own in zip(times, alone, strict=True)] for name, times in seconds.items()}
    figures = {
        "seconds_alone": median(alone),
        "memory_mb": sizes[0] / 2**20,
        "memory_growth": max(sizes) / sizes[0] - 1,
    }
    for name, own in ratios.items():
        figures |= {f"ratio_beside_{name}": median(own), f"worst_beside_{name}": max(own)}
    return figures


def abuse(options: Namespace) -> Result:
    """Time a short question on a server of our own, on 127.0.0.1, alone and then beside each load, in wall time.

    The ratios should stay under 2, and the growth of memory under 0.2. A long request whose client stays shares the
    model, and has no such bound.
    """
    command = [sys.executable, "-m", "reflectune", "serve", options.model, "--port", "0", "--dtype", options.dtype]
    command += ["--samples", "0"]  # so that the short question's own work is short
    keyless = {name: value for name, value in os.environ.items() if name != "REFLECTUNE_API_KEY"}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=keyless) as server:
        try:
            for line in server.stderr:
                print(line, end="", file=sys.stderr)
                if found := re.search(r"http://127\.0\.0\.1:(\d+)/v1", line):
                    return measure(int(found[1]), psutil.Process(server.pid), options.questions or 3)
            sys.exit("The server did not start.")
        finally:
            server.terminate()


def early_stopping(options: Namespace) -> Result:
    """Replay the stopping rule on a run's 50 samples of each question that `ask` would sample, in 20 orders.

    `change` is that of the top share against all 50, in points, and `shown_change` the same after rounding. The control
    `fixed_change` draws the rule's mean number of samples for every question. Intervals are over the questions.
    """
    lm = load_model(ModelSettings(model=options.model, dtype=options.dtype))
    sampler, full, random = Sampler(lm), SampleSettings().teacher, np.random.default_rng(0)
    grouper, found = Grouper(reads=partial(read_finals, sampler)), {}
    own = OWN_MESSAGES.model_copy(update={"max_new_tokens": 96})  # below ask's own, for time
    for kind, system, prompt in (("short", "", AnswerPrompt()), ("sentences", "Answer in one full sentence.", own)):
        questions = [Question(text, system=system) for text in QUESTIONS[: options.questions]]
        asked = [(one, answer_request(one, prompt)) for one in questions]
        exact = enumerated(lm, asked, grouper, SampleSettings().floor, always=False)
        asked = [one for one, (_, tally) in zip(asked, exact, strict=True) if tally is None]
        tallies = (sampled(sampler, [one], grouper, full)[0] for one in asked)  # one at a time, for memory
        orders = [[[own.samples[index] for index in random.permutation(full)] for _ in range(20)] for own in tallies]
        found[kind] = {"questions": len(questions), "sampled": len(asked), "full": full}
        found[kind] |= _replayed(asked, orders, grouper, random) if asked else {}
    return found


def _replayed(
    asked: list, orders: list[list[list[Completion]]], grouper: Grouper, random: np.random.Generator
) -> Result:
    def top(question: Question, samples: list[Completion]) -> float:
        return max((one.percent for one in group_answers(question, weigh_samples(samples), grouper)), default=0)

    def stop(question: Question, samples: list[Completion]) -> int:
        looks = range(ROUND, len(samples), ROUND)
        return next((count for count in looks if has_settled(question, samples[:count], grouper)), len(samples))

    stops = [[stop(question, order) for order in own] for (question, _), own in zip(asked, orders, strict=True)]
    fixed, rows = round(np.mean(stops)), []
    for (question, request), own, counts in zip(asked, orders, stops, strict=True):
        whole, figures = top(question, own[0]), []
        for order, count in zip(own, counts, strict=True):
            shown = max((one.percent for one in tally_of(question, request, order[:count], grouper).shares), default=0)
            tops = top(question, order[:count]), shown, top(question, order[:fixed])
            figures.append([count, *(abs(one - whole) for one in tops), whole])
        rows.append(np.mean(figures, axis=0))
    means = random.choice(rows, (2000, len(rows))).mean(axis=1)
    return {
        name: {"mean": round(fmean(own), 1), "interval": np.percentile(drawn, [2.5, 97.5]).round(1).tolist()}
        for name, own, drawn in zip(
            ("samples", "change", "shown_change", "fixed_change", "top_share"), np.transpose(rows), means.T, strict=True
        )
    }
