"""The commands and their arguments."""

import argparse
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NoReturn

_STAGES = {
    "sample": "draw each question's greedy answer and three sample sets",
    "summarize": "write SFT targets, baselines and controls",
    "sft": "train a LoRA adapter on the targets",
    "pairs": "rank candidate summaries into DPO pairs",
    "dpo": "train on the pairs, from the SFT adapter",
    "grpo": "train with SelfReflect as the reward",
    "explain": "measure the uncertainty of a model's explanations",
}
# Each has `add_command(commands)`, whose parser's `handler` takes the arguments and the words that are left over.
_MODULES = ("ask", "serve", "confidence", "calibrate", "grade")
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

    for name in _MODULES:
        if find_spec(f"reflectune.cli.{name}"):
            import_module(f"reflectune.cli.{name}").add_command(commands)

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
