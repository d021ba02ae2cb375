"""Real processes for tests: through `accelerate launch`, or forked from a server that has done the slow imports."""

import gc
import json
import multiprocessing
import multiprocessing.connection
import multiprocessing.forkserver
import os
import re
import resource
import signal
import socket
import subprocess
import sys
import tempfile
import time
import warnings
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

import torch
import yaml

from reflectune.cli import main

ROOT = Path(__file__).parent.parent
PATIENCE = 900  # seconds; only a hang takes this long, even on a loaded machine
ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
}
_PRELOADED = [
    *(f"reflectune.train.{name}" for name in ("trainers", "sft", "dpo", "grpo")),
    "reflectune.eval.sweep",
    "deepspeed",
]


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


@dataclass
class Ended:
    code: int
    out: str
    err: str


@dataclass(frozen=True)
class Trap:
    """Strikes one process just before the `nth` time that it renames a file or folder to a path like `pattern`.

    Every write of ours ends in a rename, so this is the worst moment: the work is done and not yet in place.
    """

    pattern: str
    nth: int = 1
    action: str = "SIGKILL"  # a signal's name
    rank: int = 0

    def __str__(self):
        return re.sub(r"\W+", "_", f"{self.pattern} {self.nth}").strip("_")


class Forked:
    """A command on one or more processes, which meet as those of a launch do. They run on the CPU."""

    def __init__(self, *words, processes=1, trap=None, zero=None, largest_file=None):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([*_PRELOADED, "transformers.models.llama.modeling_llama"])
        with patch.dict(os.environ, ENVIRONMENT, CUDA_VISIBLE_DEVICES=""):
            multiprocessing.forkserver.ensure_running()
        self._logs = tempfile.TemporaryDirectory()
        self._folder = Path(self._logs.name)
        shared = {
            "WORLD_SIZE": processes,
            "LOCAL_WORLD_SIZE": processes,
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": free_port(),
        }
        if zero:
            shared |= {"ACCELERATE_USE_DEEPSPEED": "true", "ACCELERATE_DEEPSPEED_ZERO_STAGE": zero}
        self.children = []
        for rank in range(processes):
            environment = shared | {"RANK": rank, "LOCAL_RANK": rank} if processes > 1 else {}
            own_trap = trap if trap and trap.rank == rank else None
            arguments = ([*map(str, words)], environment, self._folder, own_trap, largest_file)
            self.children.append(context.Process(target=_child, args=arguments, daemon=True))
            self.children[-1].start()

    @property
    def renamed(self):
        """The paths that the processes have put in place."""
        return self._read("renamed").splitlines()

    def wait_until_trapped(self):
        wait_for(lambda: (self._folder / "trapped").exists() or not all(child.is_alive() for child in self.children))
        assert (self._folder / "trapped").exists(), self._read("err")

    def wait(self):
        """Wait for all. As a launcher does, end the others once one has failed."""
        running, code = list(self.children), 0
        try:
            while running and not code:
                ready = multiprocessing.connection.wait([child.sentinel for child in running], PATIENCE)
                assert ready, f"The command hangs.\n{self._read('err')}"
                for child in [child for child in running if child.sentinel in ready]:
                    child.join()
                    running.remove(child)
                    code = code or child.exitcode
        finally:
            for child in running:
                child.kill()
                child.join()
        return Ended(code, self._read("out"), self._read("err"))

    def succeed(self):
        ended = self.wait()
        assert ended.code == 0, ended.err
        return ended

    def _read(self, name):
        return (self._folder / name).read_text() if (self._folder / name).exists() else ""


def _child(words, environment, folder, trap, largest_file):
    gc.freeze()  # or each collection walks, and so copies, all that the server has imported
    os.environ.update({name: str(value) for name, value in environment.items()})
    for descriptor, name in ((1, "out"), (2, "err")):
        os.dup2(os.open(folder / name, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if largest_file:  # a write past this size fails as it does on a full disk
        resource.setrlimit(resource.RLIMIT_FSIZE, (largest_file, largest_file))
    journal, seen = os.open(folder / "renamed", os.O_WRONLY | os.O_CREAT | os.O_APPEND), []

    def watch(event, arguments):
        if event != "os.rename":
            return
        target = str(arguments[1])
        if trap and re.search(trap.pattern, target):
            seen.append(target)
            if len(seen) == trap.nth:
                (folder / "trapped").touch()
                signal.raise_signal(getattr(signal, trap.action))
        os.write(journal, f"{target}\n".encode())

    sys.addaudithook(watch)
    main(words)


class Launch:
    """`accelerate launch` with a shipped config. It uses the GPUs where there are two or more."""

    def __init__(self, config, *words, port=None, processes=2):
        self._streams = [tempfile.TemporaryFile("w+") for _ in range(2)]  # noqa: SIM115 - `wait` closes them
        command = [sys.executable, "-m", "accelerate.commands.launch"]
        command += ["--config_file", ROOT / "accelerate_configs" / f"{config}.yaml", "--num_processes", processes]
        command += ["--main_process_ip", "127.0.0.1", "--main_process_port", port or free_port(), *words]
        environment = os.environ | ENVIRONMENT | ({} if has_gpus() else {"CUDA_VISIBLE_DEVICES": ""})
        out, err = self._streams
        self._process = subprocess.Popen([*map(str, command)], cwd=ROOT, env=environment, stdout=out, stderr=err)

    def wait(self):
        try:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(PATIENCE)
        finally:
            self.stop()
        texts = []
        for stream in self._streams:
            with stream:
                stream.seek(0)
                texts.append(stream.read())
        return Ended(self._process.returncode, *texts)

    def stop(self):
        self._process.terminate()  # the launcher passes it on to its workers
        self._process.wait()

    def succeed(self):
        ended = self.wait()
        assert ended.code == 0, ended.err
        return ended


def as_options(recipe):
    """Return a tiny recipe's sections as options of the command line, which go over the starter's."""
    sections = {name: own for name, own in yaml.safe_load(Path(recipe).read_text()).items() if isinstance(own, dict)}
    keys = {f"--{name}.{key}": value for name, own in sections.items() for key, value in own.items()}
    return [
        word for key, value in keys.items() for word in (key, value if isinstance(value, str) else json.dumps(value))
    ]


def has_gpus():
    with warnings.catch_warnings(action="ignore"):
        return torch.cuda.device_count() >= 2


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def records(run, pattern="**"):
    """Every table's records by key. No key may stand twice, and no batch may be left unmerged."""
    assert not list(run.glob(f"{pattern}/pending"))
    tables = {}
    for path in run.glob(f"{pattern}/records.jsonl"):
        rows = [json.loads(line) for line in path.read_text().splitlines()]
        tables[str(path.parent.relative_to(run))] = by_key = {row["key"]: row for row in rows}
        assert len(by_key) == len(rows)
    assert tables
    return tables


def history(run, stage, figure="loss"):
    return [entry[figure] for entry in json.loads((run / "adapters/main" / stage / "log.json").read_text())]
