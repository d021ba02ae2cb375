"""The `reflectune` command. Heavy imports wait until a command runs, so that help and recipe errors come at once."""

import errno
import os
import sys
from collections.abc import Sequence

from reflectune.cli.arguments import build_parser
from reflectune.errors import UserError


def main(argv: Sequence[str] | None = None) -> None:
    """Run a command. A user's mistake ends in one line and a non-zero status, without a traceback."""
    arguments, overrides = build_parser().parse_known_args(argv)
    from reflectune.cli import commands
    from reflectune.console import printable, start_logging

    for name, value in (
        ("HF_HUB_DISABLE_TELEMETRY", "1"),
        ("HF_HUB_VERBOSITY", "error"),
        ("TOKENIZERS_PARALLELISM", "false"),
    ):
        os.environ.setdefault(name, value)
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    start_logging(quiet=os.environ.get("RANK", "0") != "0")
    try:
        handler = arguments.handler
        (handler if callable(handler) else getattr(commands, handler))(arguments, overrides)
    except UserError as error:
        sys.exit(f"error: {printable(' '.join(str(error).splitlines()))}")
    except KeyboardInterrupt:
        print("\nStopped. What was finished is kept: run the same command again to carry on.", file=sys.stderr)
        sys.exit(130)
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except OSError as error:
        where = f" at {error.filename}" if error.filename else ""
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            sys.exit(f"error: The disk is full{where}; free some space and run the same command again to carry on.")
        if not error.filename:
            raise
        sys.exit(printable(f"error: {error.strerror}{where}; check the path and its permissions."))
