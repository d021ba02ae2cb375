"""A real llama-server on loopback."""

import shutil
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from urllib.request import ProxyHandler, build_opener

import pytest

needs_llama_server = pytest.mark.skipif(not shutil.which("llama-server"), reason="llama-server is not on PATH")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until_healthy(process, url, log):
    while process.poll() is None:
        with suppress(OSError), build_opener(ProxyHandler({})).open(f"{url}/health", timeout=5):
            return url
        time.sleep(0.1)
    raise AssertionError(log.read_text()[-2000:])


@contextmanager
def llama_server(gguf, *options):
    """Serve a GGUF file, and yield the server's address, without `/v1`. Its log is written beside the file."""
    port, log = free_port(), gguf.with_suffix(".log")
    url = f"http://127.0.0.1:{port}"
    command = ["llama-server", "--model", gguf, "--host", "127.0.0.1", "--port", port, "--threads", 1, "--no-webui"]
    exact = ["--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off"]
    with log.open("w") as output:
        process = subprocess.Popen([*map(str, [*command, *exact, *options])], stdout=output, stderr=output)
    try:
        yield wait_until_healthy(process, url, log)
    finally:
        process.kill()
        process.wait()
