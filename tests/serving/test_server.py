"""`serve`, through a real socket and the real `openai` client."""

import json
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.client import HTTPConnection

import openai
import pytest
import uvicorn

from reflectune.serving.asking import load
from reflectune.serving.server import MOST_BYTES, create_app
from tests.runs import cli

KEY = "a test key"


@pytest.fixture(scope="module")
def reflector(base):
    return load(base, exact=True, dtype="float32")


@contextmanager
def serving(reflector, **options):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        app = create_app(reflector, "brief", api_key=KEY, **options)
        server = uvicorn.Server(uvicorn.Config(app, log_level="critical", log_config=None))
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        thread.start()
        try:
            with openai.OpenAI(base_url=url, api_key=KEY, max_retries=0, timeout=120) as client:
                yield client
        finally:
            server.should_exit = True
            thread.join(60)


@pytest.fixture(scope="module")
def client(reflector):
    with serving(reflector) as started:
        yield started


def chat(client, text, **options):
    return client.chat.completions.create(model="brief", messages=[{"role": "user", "content": text}], **options)


def raw(client, method, path, body=None, **headers):
    connection = HTTPConnection("127.0.0.1", client.base_url.port, timeout=120)
    connection.request(method, path, body, {"Authorization": f"Bearer {KEY}", **headers})
    response = connection.getresponse()
    return response.status, json.loads(response.read())


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


class Gate:
    """Holds the model's batches back until it is opened, and notes what is admitted and what shares a batch."""

    def __init__(self, reflector, monkeypatch):
        self.open, self.batches, self.admitted = threading.Event(), [], []
        replies, count_tokens = reflector.replies, reflector.count_tokens

        def held(queries, outputs):
            self.batches.append([query.question.question for query in queries])
            assert self.open.wait(120)
            if "Fail?" in self.batches[-1]:
                raise RuntimeError("a private detail")
            return replies(queries, outputs)

        def counted(query):
            found = count_tokens(query)
            self.admitted.append(query)
            return found

        monkeypatch.setattr(reflector, "replies", held)
        monkeypatch.setattr(reflector, "count_tokens", counted)


def test_32_requests_at_a_time_share_batches_and_get_what_ask_gives(reflector, monkeypatch):
    texts = [f"What is item {number}?" for number in range(32)]
    expected, gate = reflector.ask_many(texts), Gate(reflector, monkeypatch)
    with serving(reflector) as client, ThreadPoolExecutor(32) as pool:
        pending = pool.map(lambda text: chat(client, text), texts)
        until(lambda: len(gate.admitted) == 32)
        gate.open.set()
        replies = list(pending)
    assert len(gate.batches) <= 3
    assert len({round(one.confidence, 3) for one in expected}) > 8  # so that a reply to the wrong request would show
    for reply, alone in zip(replies, expected, strict=True):
        assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == (alone.answer, "stop")
        assert reply.reflectune["alternatives"] == [
            {"text": one.answer, "probability": pytest.approx(one.percent / 100, abs=1e-4)} for one in alone.shares
        ]
        assert reply.reflectune["confidence"] == pytest.approx(alone.confidence, abs=1e-4)
        assert (reply.reflectune["abstain"], reply.reflectune["calibrated"]) == (False, False)
        assert reply.usage.completion_tokens == len(alone.answer)


def test_a_stream_holds_the_same_reply(client):
    whole = chat(client, "Which?")
    *chunks, counted = chat(client, "Which?", stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == whole.choices[0].message.content
    assert (chunks[-1].choices[0].finish_reason, chunks[-1].reflectune) == ("stop", whole.reflectune)
    assert counted.usage == whole.usage


def test_a_token_limit_cuts_the_answer_and_an_ignored_temperature_is_named(client):
    reply = chat(client, "Which?", max_completion_tokens=1, temperature=0.7)
    assert (len(reply.choices[0].message.content), reply.choices[0].finish_reason) == (1, "length")
    assert any("temperature" in note for note in reply.reflectune["notes"])


def test_only_health_needs_no_key(client):
    assert [model.id for model in client.models.list()] == ["brief"]
    assert raw(client, "GET", "/health", Authorization="") == (200, {"status": "ok"})
    for call in (lambda other: other.models.list(), lambda other: chat(other, "Which?")):
        with pytest.raises(openai.AuthenticationError, match="API key"):
            call(client.with_options(api_key="another"))
    assert raw(client, "GET", "/v1/models", Authorization="Bearer é")[0] == 401


def test_refusals_come_in_openais_format_while_the_model_is_busy(reflector, monkeypatch):
    def body(content="Which?", role="user", **fields):
        return json.dumps({"messages": [{"role": role, "content": content}], **fields})

    gate, path = Gate(reflector, monkeypatch), "/v1/chat/completions"
    with serving(reflector, max_requests=2) as client, ThreadPoolExecutor(2) as pool:
        first = pool.submit(chat, client, "First?")
        until(lambda: gate.batches)
        for sent, headers, status, words in [
            ("{", {}, 400, "Invalid JSON"),
            (b"\xff", {}, 400, "Invalid JSON"),
            ("[" * 5000, {}, 400, "Invalid JSON"),
            ("{}", {}, 400, "messages: Field required"),
            ('{"messages": []}', {}, 400, "ask nothing"),
            (body(role="tool"), {}, 400, "role"),
            (body([{"type": "image_url"}]), {}, 400, "give text"),
            (body(max_tokens=0), {}, 400, "max_tokens"),
            (body(max_tokens=10**9), {}, 400, "2048"),
            (body(n=2), {}, 400, "n is not supported"),
            (body("x" * 5000), {}, 400, "context length is 4096"),
            (None, {"Content-Length": str(MOST_BYTES + 1)}, 413, "larger than"),
            (iter([b" " * MOST_BYTES, b" "]), {}, 413, "larger than"),
        ]:
            found, reply = raw(client, "POST", path, sent, **headers)
            assert (found, list(reply["error"])) == (status, ["message", "type", "param", "code"]), sent
            assert words in reply["error"]["message"]
        assert raw(client, "GET", "/v1/other")[1]["error"]["type"] == "invalid_request_error"
        gate.admitted.clear()
        second = pool.submit(chat, client, "Second?")
        until(lambda: gate.admitted)
        with pytest.raises(openai.RateLimitError):
            chat(client, "Third?")
        assert raw(client, "GET", "/health")[0] == 200
        gate.open.set()
        assert first.result().choices and second.result().choices and chat(client, "Fourth?").choices


def test_a_failure_and_a_client_that_left_harm_no_other_request(reflector, monkeypatch):
    gate = Gate(reflector, monkeypatch)
    with serving(reflector) as client, ThreadPoolExecutor(4) as pool:
        first = pool.submit(chat, client, "First?")
        until(lambda: gate.batches)
        leaving = HTTPConnection("127.0.0.1", client.base_url.port)
        sent = json.dumps({"messages": [{"role": "user", "content": "Gone?"}]})
        leaving.request("POST", "/v1/chat/completions", sent, {"Authorization": f"Bearer {KEY}"})
        until(lambda: len(gate.admitted) == 2)
        leaving.close()
        failing, sound = (pool.submit(chat, client, text) for text in ("Fail?", "Sound?"))
        until(lambda: len(gate.admitted) == 4)
        raw(client, "GET", "/health")
        gate.open.set()
        assert first.result().choices and sound.result().choices
        assert isinstance(failing.exception(), openai.InternalServerError)
    assert "private" not in str(failing.exception())
    assert not any("Gone?" in batch for batch in gate.batches)


def test_a_bad_start_gets_one_line(base, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "give another --port" in cli("serve", base, "--port", taken.getsockname()[1])
    assert "give another --port" in cli("serve", base, "--port", 70000)
    assert "1 or more" in cli("serve", base, "--batch-size", 0)
    assert "There is no folder" in cli("serve", "/nowhere", "--port", 0)
    monkeypatch.setenv("REFLECTUNE_API_KEY", "")
    assert "is empty" in cli("serve", base)
