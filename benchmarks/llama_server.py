"""llama.cpp's server as a peer: the same weights, prompts and threads, on loopback."""

import json
import os
import platform
import re
import socket
import subprocess
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

import psutil

# Temperature 1 over the whole vocabulary, with no other step of the sampling chain.
_UNSHAPED = {"temperature": 1.0, "samplers": [], "top_k": 0, "top_p": 1.0, "min_p": 0.0}


@dataclass(frozen=True)
class PeerSettings:
    """What is tuned. The search starts from the best that was found for SmolLM2-135M on one thread."""

    dtype: str = "float32"  # of the weights
    flash_attention: bool = True
    cache_type: str = "f16"
    unified_cache: bool = True
    questions_at_once: int = 2  # each takes a slot for every sample


@dataclass(frozen=True)
class Peer:
    """A running server."""

    url: str
    process: psutil.Process
    settings: PeerSettings

    def cpu_seconds(self) -> float:
        return float(sum(self.process.cpu_times()[:2]))

    def call(self, path: str, body: object = None) -> Any:
        data = None if body is None else json.dumps(body).encode()
        try:
            with build_opener(ProxyHandler({})).open(Request(self.url + path, data), timeout=1800) as reply:
                return json.load(reply)
        except HTTPError as error:
            raise OSError(f"llama-server answered {error.code}: {error.read()[:300]!r}") from None

    def sample(self, prompts: Sequence[list[int]], count: int, tokens: int, banned: Sequence[int]) -> list[list[str]]:
        """Draw `count` replies to each prompt. The server encodes a prompt once for all of them."""
        options = {"n_cmpl": count, "n_predict": tokens, "logit_bias": [[token, False] for token in banned]}

        def one(prompt: list[int]) -> list[str]:
            body = {"prompt": prompt, "seed": sum(prompt), "response_fields": ["content"], **options, **_UNSHAPED}
            return [reply["content"].strip() for reply in self.call("/completion", body)]

        with ThreadPoolExecutor(self.settings.questions_at_once) as pool:
            return list(pool.map(one, prompts))


@contextmanager
def serving(gguf: Path, settings: PeerSettings, threads: int, samples: int, slot_tokens: int) -> Iterator[Peer]:
    """Start the server that is on the PATH, with room for `samples` replies to each question in flight."""
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = listener.getsockname()[1]
    slots = samples * settings.questions_at_once
    options = {
        "model": gguf,
        "host": "127.0.0.1",
        "port": port,
        "threads": threads,
        "parallel": slots,
        "ctx-size": slots * slot_tokens,
        "flash-attn": "on" if settings.flash_attention else "off",
        "cache-type-k": settings.cache_type,
        "cache-type-v": settings.cache_type,
        "cache-ram": 0,  # saving idle slots to host memory costs more than encoding a short prompt
        "n-gpu-layers": 0,
        "verbosity": 1,
    }
    command = ["llama-server", "--no-webui", "--kv-unified" if settings.unified_cache else "--no-kv-unified"]
    command += [str(word) for name, value in options.items() for word in (f"--{name}", value)]
    limits = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), str(threads))
    log = gguf.with_suffix(".log")
    with log.open("w") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, env=os.environ | limits)
    try:
        peer = Peer(f"http://127.0.0.1:{port}", psutil.Process(process.pid), settings)
        while process.poll() is None:
            with suppress(OSError):
                peer.call("/health")
                break
            time.sleep(0.1)
        else:
            raise RuntimeError(f"llama-server did not start: {log.read_text()[-1000:]}")
        yield peer
    finally:
        process.kill()
        process.wait()


def build_of(folder: Path) -> dict[str, Any]:
    """Return the server's version and the instructions that it was built for. It prints them as it starts."""
    absent = ["--model", str(folder / "absent.gguf"), "--host", "127.0.0.1", "--port", "0"]
    printed = "".join(
        subprocess.run(["llama-server", *words], capture_output=True, text=True, timeout=120).stderr
        for words in (["--version"], absent)
    )
    features = re.findall(r"(\w+) = 1 \|", printed.partition("CPU :")[2].partition("\n")[0])
    build = {"version": "".join(re.findall(r"version: (.*)", printed)[:1]), "features": features}
    if platform.machine() == "x86_64" and features and "AVX2" not in features:
        return build | {"warning": "this llama-server was built without AVX2, so it is a weak peer"}
    return build
