"""What a user of `ask` and `serve` waits for."""

import json
import os
import re
import subprocess
import sys
import threading
import time
from argparse import Namespace
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, nullcontext
from http.client import HTTPConnection
from statistics import median

import psutil
from harness import Result

SHORT = "What is the capital of Australia?"
LONG = "Count from 1 to 1000: 1, 2, 3, 4, 5, 6, 7, 8, 9, 10,"
HUGE = "1 2 " * 250_000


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
