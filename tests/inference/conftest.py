"""A stand-in for a server, on loopback."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from reflectune.inference.chat import Chat
from reflectune.inference.server import Server
from reflectune.settings.models import GeneratorSettings
from tests.tiny import tiny_tokenizer

KEY = "made-up-key-123"


def client(port, chat=None, model="tiny", **server):
    usual = {"url": f"http://127.0.0.1:{port}/v1", "retries": 0, "api_key_env": "SERVER_KEY"}
    settings = GeneratorSettings(model=model, server=usual | server)
    return Server(settings, chat or Chat(tiny_tokenizer()))


def obedient(body):
    """Reply to each sample with its own seed."""
    return [f"seed {body['seed'] + i}" if body["temperature"] else "greedy" for i in range(body.get("n", 1))]


@pytest.fixture
def stand_in(monkeypatch):
    """`answer(body)` gives texts, choices, a status and a message, or a whole reply. `probe` answers the probes."""
    monkeypatch.setenv("SERVER_KEY", KEY)
    monkeypatch.setattr("openai._base_client.INITIAL_RETRY_DELAY", 0)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            probing = "strange words" in str(body)
            http.headers += self.headers.values()
            if not probing:
                http.bodies.append(body)
                http.paths.add(self.path)
                http.keys.add(self.headers["Authorization"])
            status, payload = 200, http.probe(body) if probing else http.answer(body)
            if isinstance(payload, tuple):
                status, payload = payload[0], {"detail": payload[1]}
            elif isinstance(payload, list):
                plain = [{"message": {"content": text}, "text": text, "finish_reason": "stop"} for text in payload]
                payload = {"choices": plain if isinstance(payload[0], str) else payload}
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(payload if isinstance(payload, bytes) else json.dumps(payload).encode())

        def do_GET(self):
            page = http.pages.get(self.path.partition("?")[0])
            self.send_response(404 if page is None else 200)
            self.end_headers()
            self.wfile.write(json.dumps(page).encode())

        def log_message(self, *_):
            pass

    class StandIn(ThreadingHTTPServer):
        request_queue_size = 64

    with StandIn(("127.0.0.1", 0), Handler) as http:
        http.answer, http.probe, http.bodies, http.paths, http.keys = obedient, obedient, [], set(), set()
        http.headers, http.pages = [], {}
        threading.Thread(target=http.serve_forever, args=(0.01,), daemon=True).start()
        yield http
        http.shutdown()
