"""The `reflectune` command. Heavy imports wait until a command runs, so that help comes at once."""

import argparse
import errno
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from importlib.metadata import version
from typing import Any, NoReturn

from reflectune.cli import answers, files, stages
from reflectune.common import UserError
from reflectune.console import printable, start_logging
from reflectune.data.text import parse_value

# The libraries read these when they are imported, which a launch script does before it calls `main`.
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
if not sys.stderr.isatty():  # a bar only clutters a log file
    for _name in ("HF_HUB_DISABLE_PROGRESS_BARS", "HF_DATASETS_DISABLE_PROGRESS_BARS", "TQDM_DISABLE"):
        os.environ.setdefault(_name, "1")


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message}; see `{self.prog} --help`.\n")


def build_parser() -> argparse.ArgumentParser:
    """Return the parser. What it does not know is left over as recipe overrides, and as a stage's paths."""
    about = "Teach a language model to say which answers it would give and how often, and measure whether that is true."
    parser = _Parser(prog="reflectune", description=about)
    parser.add_argument("--version", action="version", version=f"reflectune {version('reflectune')}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, handler: Any, summary: str, keys: tuple[str, ...] = (), **options: Any) -> Any:
        """Add a command, which also takes `--KEY VALUE` for any key that starts with one of `keys`."""
        sub = commands.add_parser(name, help=summary, description=summary, **options)
        sub.set_defaults(handler=handler, keys=keys)
        return sub

    for module in (stages, answers, files):
        module.add_commands(command)
    for sub in (parser, *commands.choices.values()):  # unset unless given, so they count before a command or after it
        for flag, summary in (("--verbose", "print every table"), ("--debug", "show the traceback of any error")):
            sub.add_argument(flag, action="store_true", default=argparse.SUPPRESS, help=summary)
    return parser


def main(argv: Sequence[str] | None = None, *, fit: Callable[[Any], None] | None = None) -> None:
    """Run a command; `fit` is a launch script's training. What the user can put right ends in one line."""
    words = list(sys.argv[1:] if argv is None else argv)
    arguments, rest = build_parser().parse_known_args(words)
    arguments.words, arguments.fit = words, fit
    start_logging(quiet=os.environ.get("RANK", "0") != "0", verbose="verbose" in arguments)
    try:
        _read_rest(arguments, iter(rest))
        arguments.handler(arguments)
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except KeyboardInterrupt:
        if "debug" in arguments:
            raise
        print("\nStopped. What was finished is kept: run the same command again to resume.", file=sys.stderr)
        sys.exit(130)
    except (UserError, OSError) as error:
        if "debug" in arguments or not (cause := _cause_and_fix(error)):
            raise
        sys.exit(printable(f"error: {cause}"))


def _read_rest(arguments: argparse.Namespace, words: Iterator[str]) -> None:
    """Put `--key VALUE` and `--key=VALUE` into `overrides`, and other words into `paths` where a command has those."""
    arguments.overrides = {}
    for word in words:
        if "paths" in arguments and not word.startswith("-"):
            arguments.paths.append(word)
            continue
        if not (word.startswith("--") and word[2:].startswith(arguments.keys)):
            raise UserError(f"Unknown argument {word}; see this command's --help.")
        key, equals, value = word[2:].partition("=")
        if not equals and (value := next(words, "--")).startswith("--"):
            raise UserError(f"{word} needs a value; a switch takes true or false.")
        arguments.overrides[key.replace("-", "_")] = parse_value(value)


def _cause_and_fix(error: UserError | OSError) -> str | None:
    if isinstance(error, UserError):
        return " ".join(str(error).splitlines())
    where = f" at {error.filename}" if error.filename else ""
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return f"The disk is full{where}; free some space and run the same command again to resume."
    return f"{error.strerror}{where}; check the path and its permissions." if where else None
