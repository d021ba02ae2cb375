"""`reflectune serve`: check the options, take the port, load the model and run the endpoint."""

import ipaddress
import logging
import os
import socket
from argparse import Namespace
from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

from reflectune.cli.ask import add_model_options, load_as_asked, names_in
from reflectune.cli.common import read_overrides
from reflectune.errors import UserError

log = logging.getLogger(__name__)
API_KEY_VARIABLE = "REFLECTUNE_API_KEY"


def add_command(commands: Any) -> None:
    """Add `reflectune serve`."""
    summary = "serve a model or an adapter through OpenAI's API, with alternatives and a confidence"
    serve = commands.add_parser("serve", help=summary, description=summary)
    serve.add_argument("model", metavar="MODEL_OR_ADAPTER", help="an untrained model's alternatives are exact")
    serve.add_argument("--host", default="127.0.0.1", help="default: 127.0.0.1, for this machine alone")
    serve.add_argument("--port", type=int, default=8000, help="default: 8000; 0 takes a free one")
    serve.add_argument("--max-requests", type=int, default=128, metavar="N", help="refuse more than N at once (128)")
    serve.add_argument("--exact", action="store_true", default=None, help="exact alternatives for an adapter too")
    add_model_options(serve)
    serve.epilog = f"If {API_KEY_VARIABLE} is set, every request to /v1 must send it as its API key."
    serve.set_defaults(handler=_serve)


def _serve(arguments: Namespace, rest: Sequence[str]) -> None:
    read_overrides(rest, allowed="nothing")
    if not (find_spec("fastapi") and find_spec("uvicorn")):
        raise UserError("serve needs FastAPI and uvicorn; install the project with its [serve] extra.")
    from reflectune.serving.replies import checked_count, read_outputs
    from reflectune.store.portable import public_name

    batch_size = checked_count("--batch-size", arguments.batch_size)
    max_requests = checked_count("--max-requests", arguments.max_requests)
    confidences = read_outputs(["answer", *names_in(arguments.confidences)]).confidences
    if (key := os.environ.get(API_KEY_VARIABLE)) is not None and not key.strip():
        raise UserError(f"{API_KEY_VARIABLE} is empty; give it the key, or unset it to serve without one.")
    with _bound(arguments.host, arguments.port) as listener:  # first, since loading a model can take minutes
        import uvicorn

        from reflectune.serving.server import create_app

        app = create_app(
            load_as_asked(arguments.model, arguments, exact=arguments.exact),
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
            uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listener])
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
