"""The commands that answer questions: `ask` and `serve`."""

import ipaddress
import json
import logging
import os
import socket
import sys
from argparse import SUPPRESS, Namespace
from collections.abc import Callable
from dataclasses import replace
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, get_args

from pydantic_core import to_jsonable_python

from reflectune.common import UserError
from reflectune.data.question import Question
from reflectune.data.read import read_questions
from reflectune.data.text import parse_value
from reflectune.settings.models import DType
from reflectune.settings.protocol import AnswerFormat
from reflectune.settings.recipe import validated, with_overrides
from reflectune.settings.stages import Columns, QuestionSet

if TYPE_CHECKING:
    from reflectune.serving.asking import Reflector

log = logging.getLogger(__name__)

API_KEY_VARIABLE = "REFLECTUNE_API_KEY"
_SET_KEYS = [name for name in QuestionSet.model_fields if name not in ("source", "columns", "format", "limit", "use")]
_SET_KEYS += [f"columns.{name}" for name in Columns.model_fields]
_SERVER_KEYS = [f"server.{name}" for name in ("api_key_env", "concurrency", "retries", "timeout")]


def add_commands(command: Callable[..., Any]) -> None:
    other = "With --questions, the options of a question set work too, such as --columns.question TEXT."
    ask = command("ask", _ask, "show a model's likely answers, its answer, and its confidence", epilog=other)
    ask.add_argument("question", nargs="?")
    which = ask.add_mutually_exclusive_group(required=True)
    which.add_argument("--adapter", metavar="DIR_OR_HUB_ID", help="an adapter or an export: its one-pass summary")
    which.add_argument("--model", metavar="DIR_OR_HUB_ID", help="any chat model, untrained: its real answers")
    ask.add_argument("--questions", metavar="FILE", help="ask every question of a file")
    ask.add_argument("--messages", metavar="JSON", help="a chat in OpenAI's form, in place of the question")
    ask.add_argument("--system", default="", metavar="TEXT", help="a system prompt")
    ask.add_argument("--history", metavar="JSON", help="the messages before the question")
    ask.add_argument("--context", action="append", default=[], metavar="PASSAGE", help="may be repeated")
    ask.add_argument("--outputs", metavar="LIST", help="what to compute, such as '[summary, likelihood]'")
    ask.add_argument("--explain", action="store_true", help="add an explanation with its probing confidence")
    ask.add_argument("--json", action="store_true", help="print one JSON object a question")
    ask.add_argument("--format", choices=get_args(AnswerFormat), help="the kind of answer (default: short)")
    _add_model_options(ask)
    for key in _SET_KEYS:  # declared, since argparse would take an unknown option's value for the question
        ask.add_argument(f"--{key}", dest=key, help=SUPPRESS)

    summary = "serve a model or an adapter through OpenAI's API, with alternatives and a confidence"
    key = f"If {API_KEY_VARIABLE} is set, every request to /v1 must send it as its API key."
    serve = command("serve", _serve, summary, epilog=key)
    serve.add_argument("model", metavar="MODEL_OR_ADAPTER", help="an untrained model's alternatives are its real ones")
    serve.add_argument("--host", default="127.0.0.1", help="default: 127.0.0.1, for this machine alone")
    serve.add_argument("--port", type=int, default=8000, help="default: 8000; 0 takes a free one")
    serve.add_argument("--max-requests", type=int, default=128, metavar="N", help="refuse more than N at once (128)")
    serve.add_argument("--exact", action="store_true", default=None, help="the real alternatives for an adapter too")
    _add_model_options(serve)


def _add_model_options(parser: Any) -> None:
    parser.add_argument("--calibration", metavar="FILE", help="a file of `reflectune calibrate`")
    parser.add_argument("--confidences", metavar="LIST", help="more confidences to measure, such as '[p_true]'")
    parser.add_argument("--floor", type=float, default=0.02, help="the least probability of an exact answer (0.02)")
    parser.add_argument("--samples", type=int, metavar="N", help="always draw N samples; 0 always enumerates")
    parser.add_argument("--temperature", type=float, metavar="T", help="at which real answers are counted (1)")
    parser.add_argument("--server", metavar="URL", help="ask any OpenAI-compatible server for the model of that name")
    for key in _SERVER_KEYS:
        parser.add_argument(f"--{key}", dest=key, metavar="VALUE", help="as in a recipe's policy.server")
    parser.add_argument("--max-new-tokens", type=int, metavar="N", help="of the answer, and of the summary")
    parser.add_argument("--batch-size", type=int, default=32, metavar="N", help="questions in a batch (32)")
    parser.add_argument("--dtype", choices=get_args(DType))
    parser.add_argument("--device", help="cpu, cuda:N, or auto to spread the model over all GPUs")
    parser.add_argument("--base", metavar="MODEL", help="where the base model is, if not where the adapter says")
    parser.add_argument("--trust-remote-code", action="store_true")


def _load(name: str, arguments: Namespace, *, exact: bool | None) -> "Reflector":
    from reflectune.serving.asking import load

    shared = ("base", "trust_remote_code", "floor", "calibration", "dtype", "device", "max_new_tokens")
    options = {option: getattr(arguments, option) for option in (*shared, "samples", "temperature")}
    given = {key: text for key in _SERVER_KEYS if (text := getattr(arguments, key)) is not None}
    server = with_overrides({"server": {"url": arguments.server}}, given)["server"]
    return load(name, exact=exact, server=server if arguments.server or given else None, **options)


def names_in(text: str | None) -> list[str]:
    """Read `[a, b]` or `a,b`."""
    return [name for part in (text or "").strip("[] ").split(",") if (name := part.strip("\"' "))]


def _ask(arguments: Namespace) -> None:
    from reflectune.serving.replies import as_text, read_outputs

    questions = _questions(arguments)
    chosen, more = names_in(arguments.outputs), names_in(arguments.confidences)
    read_outputs(["answer", *chosen, *more])  # before the model is loaded
    reflector = _load(arguments.adapter or arguments.model, arguments, exact=arguments.adapter is None)
    replies = reflector.ask_each(
        questions,
        explain=arguments.explain,
        outputs=(chosen or reflector.usual_outputs) + more,
        batch_size=arguments.batch_size,
        progress=len(questions) > arguments.batch_size and not sys.stdout.isatty(),
    )
    for index, reply in enumerate(replies):
        if arguments.json:
            print(json.dumps(to_jsonable_python(reply)), flush=True)
        else:
            text = as_text(reply, chosen + more, question=bool(arguments.questions), summary=bool(arguments.adapter))
            print(f"\n{text}" if index else text, flush=True)


def _questions(arguments: Namespace) -> list[Question]:
    from reflectune.serving.replies import in_chat, read_row

    if sum(map(bool, [(arguments.question or "").strip(), arguments.messages, arguments.questions])) != 1:
        raise UserError('Give either one question, as in `reflectune ask "QUESTION"`, or --messages, or --questions.')
    if arguments.questions:
        given = {key: parse_value(text) for key in _SET_KEYS if (text := getattr(arguments, key)) is not None}
        options = with_overrides({"source": arguments.questions, "format": arguments.format}, given)
        questions = list(read_questions(validated(QuestionSet, options), graded=False))
    else:
        row = {"question": arguments.question or None, "messages": _json(arguments.messages, "--messages")}
        questions = [read_row(row | {"format": arguments.format})[0]]
    history = _json(arguments.history, "--history") or ()
    questions = [in_chat(one, arguments.system, history) for one in questions]
    return [replace(one, context="\n\n".join(filter(None, [*arguments.context, one.context]))) for one in questions]


def _json(text: str | None, option: str) -> Any:
    try:
        return text and json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UserError(f'{option} is no JSON ({error}); write [{{"role": "user", "content": "..."}}].') from None


def _serve(arguments: Namespace) -> None:
    if not (find_spec("fastapi") and find_spec("uvicorn")):
        raise UserError("serve needs FastAPI and uvicorn; install the project with its [serve] extra.")
    from reflectune.serving.replies import checked_count, read_outputs
    from reflectune.store.checkpoints import public_name

    batch_size = checked_count("--batch-size", arguments.batch_size)
    max_requests = checked_count("--max-requests", arguments.max_requests)
    confidences = read_outputs(["answer", *names_in(arguments.confidences)]).confidences
    if (key := os.environ.get(API_KEY_VARIABLE)) is not None and not key.strip():
        raise UserError(f"{API_KEY_VARIABLE} is empty; give it the key, or unset it to serve without one.")
    with _bound(arguments.host, arguments.port) as listener:  # first, since loading a model can take minutes
        from reflectune.serving.server import create_app, http_server

        app = create_app(
            _load(arguments.model, arguments, exact=arguments.exact),
            public_name(arguments.model),
            api_key=key and key.strip(),
            confidences=confidences,
            batch_size=batch_size,
            max_requests=max_requests,
        )
        host, port, *_ = listener.getsockname()
        if not key and not ipaddress.ip_address(host).is_loopback:
            log.warning("Anyone who reaches %s can use the model; set %s to require a key.", host, API_KEY_VARIABLE)
        listener.listen()
        log.info("Serving %s at http://%s:%d/v1", arguments.model, f"[{host}]" if ":" in host else host, port)
        try:
            http_server(app).run([listener])
        except KeyboardInterrupt:  # the usual way to end, after the open requests have been answered
            log.info("Stopped.")


def _bound(host: str, port: int) -> socket.socket:
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except (OSError, OverflowError) as error:
        listener.close()
        raise UserError(f"Cannot listen on {host}:{port} ({error}); give another --port or --host.") from None
    return listener
