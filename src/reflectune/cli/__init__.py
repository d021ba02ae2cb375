"""The `reflectune` command and its arguments. Heavy imports wait until a command runs, so that help comes at once."""

import argparse
import errno
import os
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, NoReturn

from reflectune.cli.answers import add_ask, add_serve
from reflectune.cli.logs import add_calibrate, add_confidence, add_grade
from reflectune.common import UserError, first_line

_STAGES = {
    "sample": "draw each question's greedy answer and three sample sets",
    "summarize": "write SFT targets, baselines and controls",
    "sft": "train a LoRA adapter on the targets",
    "pairs": "rank candidate summaries into DPO pairs",
    "dpo": "train on the pairs, from the SFT adapter",
    "grpo": "train with SelfReflect as the reward",
    "explain": "measure the uncertainty of a model's explanations",
}
_SWITCHES = {
    "--verbose": "print every table, and the libraries' own messages",
    "--debug": "show the traceback of an error",
}
_OVERRIDES = "Any recipe key can be set as --section.key VALUE, such as --dpo.beta 0.05 or --run_dir runs/mine."


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message}; see `{self.prog} --help`.\n")


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        from importlib.metadata import version

        print(f"reflectune {version('reflectune')}")
        parser.exit()


def build_parser() -> argparse.ArgumentParser:
    """Return the parser. What it does not know is left over as recipe overrides, and as a stage's paths."""
    parser = _Parser(
        prog="reflectune",
        description="Teach a language model to say which answers it would give and how often, and measure whether "
        "that is true.",
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="print the version")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, handler: str, summary: str, *, recipe: bool = False, paths: str = "") -> Any:
        usage = f"%(prog)s {paths} [options]" if paths else None
        sub = commands.add_parser(name, help=summary, description=summary, usage=usage, epilog=_OVERRIDES * recipe)
        sub.set_defaults(handler=handler)
        if recipe:
            sub.add_argument(
                "--config", metavar="RECIPE", help="a recipe file or a run folder (default: the quickstart)"
            )
            sub.add_argument("--variant", metavar="NAME", help="train beside the run's other adapters, under this name")
        return sub

    run = command("run", "run", "run every stage of a recipe", recipe=True, paths="[RUN]")
    run.add_argument("--dry-run", action="store_true", help="check the recipe, data and models, and estimate the work")
    run.add_argument("--processes", type=int, metavar="N", help="start this many processes (default: one for each GPU)")
    run.add_argument(
        "--shuffled-control",
        action="store_true",
        help="repeat the run's SFT with other questions' shares, and compare its adapters with that control",
    )
    for name, summary in _STAGES.items():
        command(name, "stage", summary, recipe=True)
    command("sweep", "stage", "evaluate and compare checkpoints", recipe=True, paths="[RUN] [CHECKPOINT ...]")
    command("report", "stage", "write the last sweep as one HTML page", recipe=True, paths="[RUN]")

    publish = command("publish", "publish", "export an adapter with its model card", recipe=True, paths="[RUN]")
    publish.add_argument("--checkpoint", metavar="NAME", help="such as main/dpo (default: the last sweep's best)")
    publish.add_argument("--output", metavar="DIR", help="default: export/NAME in the run folder")
    publish.add_argument("--merge", action="store_true", help="export a full model in place of an adapter")
    publish.add_argument(
        "--gguf",
        nargs="?",
        const="float16",
        choices=("float16", "float32"),
        help="merge, and also write model.gguf for llama.cpp (Llama-family models)",
    )
    publish.add_argument("--base-id", metavar="HUB_ID", help="the Hub id of a base model that was a local folder")
    publish.add_argument("--repo", metavar="HUB_ID", help="also upload to this repository")
    publish.add_argument(
        "--public", action="store_true", help="make a new repository public, or upload to a public one"
    )

    for add in (add_ask, add_serve, add_confidence, add_calibrate, add_grade):
        add(commands)

    score = command("score", "score", "compute SelfReflect scores of your own summaries")
    score.add_argument("--answers", required=True, metavar="A.json")
    score.add_argument("--summaries", required=True, metavar="S.json")
    score.add_argument("--neutral", action="store_true", help="the layout-neutral score, not the as-written one")
    check = command("check-judge", "check_judge", "test whether a judge tells good summaries from bad")
    check.add_argument("--run", metavar="RUN", help="use this run's samples, not the shipped distributions")
    check.add_argument("--limit", type=int, metavar="N", help="use at most this many questions")
    embedder = "sentence-transformers/all-MiniLM-L6-v2"
    check.add_argument("--embedder", default=embedder, metavar="MODEL", help="for the embedding-distance baseline")
    score.add_argument("--judge", required=True, metavar="MODEL")
    check.add_argument("--judge", metavar="MODEL", help="default with --run: that run's judge, with its settings")
    for sub in (score, check):
        sub.add_argument("--dtype", choices=("auto", "float32", "bfloat16", "float16"))
        sub.epilog = "Other judge settings are set as in a recipe, such as --judge.temperature 5."

    calibration = command("calibration", "calibration", "compute ECE, AUROC and Brier of your own predictions")
    calibration.add_argument("--predictions", required=True, metavar="FILE", help="columns confidence and correct")
    for sub in (score, check, calibration):
        sub.add_argument("--output", metavar="OUT.json", help="default: standard output")

    questions = command("questions", "questions", "print questions as they are read, one JSON object a line")
    questions.add_argument("source", help="a file, folder, preset or Hub dataset")
    questions.epilog = "Options are those of a recipe's question set, such as --columns.question TEXT or --split test."

    for sub in (parser, *commands.choices.values()):  # unset unless given, so they count before a command or after it
        for flag, summary in _SWITCHES.items():
            sub.add_argument(flag, action="store_true", default=argparse.SUPPRESS, help=summary)
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    """Run a command. A failure ends in one line and a non-zero status; only `--debug` shows its traceback."""
    arguments, overrides = build_parser().parse_known_args(argv)
    arguments.words = list(sys.argv[1:] if argv is None else argv)
    from reflectune.cli import stages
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
            (handler if callable(handler) else getattr(stages, handler))(arguments, overrides)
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
