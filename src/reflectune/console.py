"""Progress and logs on standard error, and text made safe for a terminal."""

import logging
import re
import sys
import time
from collections.abc import Iterator, Sequence, Sized
from typing import TypeVar

from rich.console import Console
from rich.markup import escape
from rich.progress import MofNCompleteColumn, Progress

log = logging.getLogger(__name__)

B = TypeVar("B", bound=Sized)
_LOG_EVERY = 20  # seconds between lines of progress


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
    logger = logging.getLogger("reflectune")
    logger.handlers = [_Handler()]
    logger.setLevel(logging.WARNING if quiet else logging.DEBUG if verbose else logging.INFO)


def is_verbose() -> bool:
    """Tell whether the user asked for everything, by `--verbose` or by setting the package's logger to DEBUG."""
    return log.isEnabledFor(logging.DEBUG)


class Pace:
    """Logs how far some work has come, now and then and at its end. A bar would show nothing in a log file."""

    def __init__(self, label: str, total: int, done: int = 0) -> None:
        self._label, self._total, self._first = label, total, done
        self._start = self._last = time.monotonic()

    def note(self, done: int, figures: str = "") -> None:
        now, remaining = time.monotonic(), self._total - done
        if not remaining or now - self._last > _LOG_EVERY:
            self._last, seconds = now, now - self._start
            left = f", about {duration(seconds / (done - self._first) * remaining)} left" if remaining else ""
            log.info("  %s: %d of %d in %s%s%s", self._label, done, self._total, duration(seconds), figures, left)


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours} h {minutes:02d} min" if hours else f"{minutes} min"


def progress(label: str, batches: Sequence[B], *, shown: bool = True) -> Iterator[B]:
    """Yield the batches, with a bar on a terminal and a line now and then in a log file. No label, no word."""
    if not (shown and label and batches):
        yield from batches
        return
    console, total, done = Console(stderr=True), sum(map(len, batches)), 0
    columns, pace = (*Progress.get_default_columns(), MofNCompleteColumn()), Pace(label, total)
    with Progress(
        *columns, console=console, transient=True, redirect_stdout=False, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task(f"  {escape(printable(label))}", total=total)
        for batch in batches:
            yield batch
            bar.update(task, completed=(done := done + len(batch)))
            if done == total or not console.is_terminal:
                pace.note(done)
