"""`reflectune confidence`: rate the answers of a log."""

from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from reflectune.errors import UserError


def add_command(commands: Any) -> None:
    """Add `reflectune confidence`."""
    summary = "rate answers that a model has already given"
    command = commands.add_parser("confidence", help=summary, description=summary)
    command.epilog = (
        "Other settings are those of a recipe, such as --confidence.eagle.layers [-1] or --server.kind llama.cpp."
    )
    add = command.add_argument
    add("--model", required=True, metavar="MODEL", help="the model that gave the answers: a folder or a Hub id")
    add("--answers", required=True, metavar="FILE", help="rows of messages, or of question and response")
    add("--output", required=True, metavar="OUT.jsonl", help="the model's passes are kept in OUT.jsonl.cache/")
    add("--confidences", metavar="LIST", help='built-ins or file.py:f (default: "[likelihood, p_true, eagle]")')
    add("--calibration", metavar="FILE", help="add the confidence and abstain that `reflectune calibrate` fitted")
    add("--dtype", choices=("auto", "float32", "bfloat16", "float16"))
    add("--server", metavar="URL", help="ask an OpenAI-compatible server, and load only the model's tokenizer")
    add("--samples", type=int, default=10, metavar="N", help="for self_consistency and semantic_entropy (default: 10)")
    add("--max-new-tokens", type=int, default=64, metavar="N", help="of each such sample (default: 64)")
    add("--nli", metavar="MODEL", help="group answers by entailment, not by wording")
    add("--batch-size", type=int, default=32, metavar="N", help="rows between saves (default: 32)")
    add("--base", metavar="MODEL", help="where an adapter's base model is, if not where it says")
    add("--trust-remote-code", action="store_true")
    command.set_defaults(handler=_confidence)


def names_in(listed: str | None) -> list[str] | None:
    """Read `[a, b]` or `a,b`."""
    from reflectune.settings.confidence import ESTIMATORS

    if listed is None:
        return None
    names = (name.strip().strip("\"'") for name in listed.strip().removeprefix("[").removesuffix("]").split(","))
    return [ESTIMATORS.check(name) for name in names if name]


def _confidence(arguments: Namespace, rest: Sequence[str]) -> None:
    from reflectune.cli.common import read_overrides
    from reflectune.data.files.answer_log import read_answer_log
    from reflectune.settings.recipe import Recipe, validated, with_overrides

    names, overrides = names_in(arguments.confidences), read_overrides(rest)
    if unknown := [key for key in overrides if not key.startswith(("confidence.", "server."))]:
        raise UserError(f"Unknown argument --{unknown[0]}; see this command's --help.")
    nested = with_overrides({"server": {"url": arguments.server}} if arguments.server else {}, overrides)
    validated(Recipe, {"confidence": nested.get("confidence", {})})
    answers, output = Path(arguments.answers).expanduser(), Path(arguments.output).expanduser()
    if output.resolve() == answers.resolve() or (output.exists() and not output.is_file()):
        raise UserError(f"The output cannot be {output}; name a file of its own.")
    if arguments.batch_size < 1:
        raise UserError("--batch-size is at least 1.")
    logged = read_answer_log(answers)
    from reflectune.serving.rating import load_rater

    options = ("calibration", "dtype", "base", "trust_remote_code", "samples", "max_new_tokens", "nli")
    given = nested.get("confidence", {}) | {name: getattr(arguments, name) for name in options}
    rater = load_rater(arguments.model, names, **given | {"server": nested.get("server")})
    rater.rate_into(logged, output, arguments.batch_size)
