"""The `reflectune` command. Heavy imports wait until a command runs, so that help and recipe errors come at once."""

import errno
import os
import sys
from collections.abc import Sequence
from contextlib import nullcontext

from reflectune.cli.arguments import build_parser
from reflectune.errors import UserError, first_line


def main(argv: Sequence[str] | None = None) -> None:
    """Run a command. A failure ends in one line and a non-zero status; only `--debug` shows its traceback."""
    arguments, overrides = build_parser().parse_known_args(argv)
    arguments.words = list(sys.argv[1:] if argv is None else argv)
    from reflectune.cli import commands
    from reflectune.console import libraries_silenced, printable, start_logging

    debug, verbose = getattr(arguments, "debug", False), getattr(arguments, "verbose", False)
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    start_logging(quiet=os.environ.get("RANK", "0") != "0", verbose=verbose)
    try:
        with nullcontext() if verbose or debug else libraries_silenced():
            handler = arguments.handler
            (handler if callable(handler) else getattr(commands, handler))(arguments, overrides)
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except (Exception, KeyboardInterrupt) as error:
        if debug:
            raise
        if isinstance(error, KeyboardInterrupt):
            print("\nStopped. What was finished is kept: run the same command again to carry on.", file=sys.stderr)
            sys.exit(130)
        if cause := _cause_and_fix(error):
            sys.exit(printable(f"error: {cause}"))
        # Still raised, for a program that called this function. Only the interpreter's own report is shortened.
        line = f"error: Unexpected {type(error).__name__}: {first_line(error)} (add --debug for the traceback)"
        sys.excepthook = lambda *_: print(printable(line), file=sys.stderr)
        raise


def _cause_and_fix(error: Exception) -> str | None:
    """Word an error that the user can put right."""
    if isinstance(error, UserError):
        return " ".join(str(error).splitlines())
    if isinstance(error, OSError):
        where = f" at {error.filename}" if error.filename else ""
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            return f"The disk is full{where}; free some space and run the same command again to carry on."
        if error.filename:
            return f"{error.strerror}{where}; check the path and its permissions."
    return None
