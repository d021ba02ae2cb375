"""Progress and logs on standard error, and text made safe for a terminal."""

import logging
import os
import re
import sys
import time
import warnings
from collections.abc import Iterator, Sequence, Sized
from contextlib import contextmanager, nullcontext
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

log = logging.getLogger(__name__)

B = TypeVar("B", bound=Sized)
_LOG_EVERY = 20  # seconds between progress lines where there is no terminal to draw a bar on
# Read when each library is imported. The Hub's download bars pass their own `disable`, so they stay on a terminal.
_QUIET_LIBRARIES = {
    "HF_HUB_VERBOSITY": "error",
    "TRANSFORMERS_VERBOSITY": "error",
    "DATASETS_VERBOSITY": "error",
    "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
    "TQDM_DISABLE": "1",
}
_CHATTY_LOGGERS = ("accelerate", "peft", "trl", "matplotlib")


def printable(text: str) -> str:
    """Show control characters as escapes, so that a terminal prints them and does not obey them."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: f"\\x{ord(match[0]):02x}", text)


class _Handler(logging.Handler):
    """Writes to whatever standard error is now, so that a line lands above a progress bar and not inside it."""

    _last_warning = ""

    def emit(self, record: logging.LogRecord) -> None:
        line = printable(record.getMessage())
        if record.levelno >= logging.WARNING:
            if line == self._last_warning:  # a warning from inside a batch comes again with the next one
                return
            self._last_warning, line = line, f"warning: {line}"
        try:
            print(line, file=sys.stderr, flush=True)
        except OSError:
            self.handleError(record)


def start_logging(*, quiet: bool = False, verbose: bool = False) -> None:
    """Send the package's log to standard error."""
    logger = logging.getLogger("reflectune")
    logger.handlers = [_Handler()]
    logger.setLevel(logging.WARNING if quiet else logging.DEBUG if verbose else logging.INFO)


def is_verbose() -> bool:
    """Tell whether the user asked for everything, by `--verbose` or by setting the package's logger to DEBUG."""
    return log.isEnabledFor(logging.DEBUG)


@contextmanager
def libraries_silenced() -> Iterator[None]:
    """Hide libraries' notices, warnings and loading bars. Their errors stay, and so does what the user has set."""
    for name, value in _QUIET_LIBRARIES.items():
        os.environ.setdefault(name, value)
    for name in _CHATTY_LOGGERS:
        logging.getLogger(name).setLevel(logging.ERROR)
    logging.getLogger("DeepSpeed").addFilter(_is_error)  # it sets its own level, and writes to standard output
    with warnings.catch_warnings():
        if not sys.warnoptions:
            warnings.showwarning = lambda *_, **__: None  # a filter would lose to those that libraries add later
        yield


def _is_error(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.ERROR


def duration(seconds: float) -> str:
    """Write a length of time as `40 s`, `12 min` or `2 h 05 min`."""
    if seconds < 90:
        return f"{seconds:.0f} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours} h {minutes:02d} min" if hours else f"{minutes} min"


def time_left(done: int, remaining: int, seconds: float) -> str:
    """Say how long `remaining` items will take, when `done` took `seconds`; nothing at the start and at the end."""
    return f", about {duration(seconds / done * remaining)} left" if done and remaining else ""


def progress(label: str, batches: Sequence[B], *, shown: bool = True) -> Iterator[B]:
    """Yield the batches, with a bar on a terminal and a line now and then in a log file. No label, no word."""
    if not (shown and label and batches):
        yield from batches
        return
    console, total, done = Console(stderr=True), sum(map(len, batches)), 0
    start = last = time.monotonic()
    texts = (TextColumn(text, markup=False) for text in ("  {task.description}", "{task.fields[left]}"))
    bar = Progress(
        next(texts), BarColumn(), MofNCompleteColumn(), *texts, console=console, transient=True, redirect_stdout=False
    )
    task = bar.add_task(printable(label), total=total, left="")
    with bar if console.is_terminal else nullcontext():
        for batch in batches:
            yield batch
            done, now = done + len(batch), time.monotonic()
            left = time_left(done, total - done, now - start)
            bar.update(task, completed=done, left=left.removeprefix(", "))
            if done == total or (now - last > _LOG_EVERY and not console.is_terminal):
                log.info("  %s: %d of %d in %s%s", label, done, total, duration(now - start), left)
                last = now
