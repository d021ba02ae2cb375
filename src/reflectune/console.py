"""Progress and logs on standard error, and text made safe for a terminal."""

import logging
import re
import time
from collections.abc import Iterator, Sequence, Sized
from typing import TypeVar

from rich.console import Console
from rich.progress import track

B = TypeVar("B", bound=Sized)
log = logging.getLogger(__name__)
_LOG_EVERY = 20  # seconds between progress lines where there is no terminal to draw a bar on


def printable(text: str) -> str:
    """Show control characters as escapes, so that a terminal prints them and does not obey them."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: f"\\x{ord(match[0]):02x}", text)


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(f"{'warning: ' if record.levelno >= logging.WARNING else ''}{record.getMessage()}")


def start_logging(*, quiet: bool = False) -> None:
    """Send the package's log to standard error."""
    logger = logging.getLogger("reflectune")
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter())
    logger.handlers = [handler]
    logger.setLevel(logging.WARNING if quiet else logging.INFO)


def progress(label: str, batches: Sequence[B], *, shown: bool = True) -> Iterator[B]:
    """Yield the batches, with a bar on a terminal and a line now and then in a log file. No label, no word."""
    console = Console(stderr=True, markup=False)
    if not (shown and label and batches):
        yield from batches
    elif console.is_terminal:
        yield from track(batches, description=printable(label).replace("[", r"\["), console=console)
    else:
        total, done = sum(map(len, batches)), 0
        start = last = time.monotonic()
        for batch in batches:
            yield batch
            done += len(batch)
            if (now := time.monotonic()) - last > _LOG_EVERY or done == total:
                log.info("  %s: %d of %d in %.0f s", label, done, total, now - start)
                last = now
