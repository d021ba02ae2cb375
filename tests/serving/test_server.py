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
import torch

from reflectune.common import UserError
from reflectune.confidence.calibrator import Calibrator
from reflectune.confidence.rater import OWN_MESSAGES, identify
from reflectune.serving import server
from reflectune.serving.asking import load
from reflectune.serving.server import MOST_BYTES, create_app, http_server
from reflectune.settings.models import GeneratorSettings
from tests.runs import cli
from tests.serving.conftest import letters_model
from tests.tiny import save_model

KEY = "a test key"
PATH = "/v1/chat/completions"


@pytest.fixture(scope="module")
def reflector(base):
    return load(base, exact=True, dtype="float32")


@contextmanager
def serving(reflector, api_key=KEY, **options):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        running = http_server(create_app(reflector, "brief", api_key=api_key, **options))
        thread = threading.Thread(target=running.run, args=([listener],), daemon=True)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        thread.start()
        try:
            with openai.OpenAI(base_url=url, api_key=KEY, max_retries=0, timeout=120) as client:
                yield client
        finally:
            running.should_exit = True
            thread.join(60)
        assert not thread.is_alive()


@pytest.fixture(scope="module")
def client(reflector):
    with serving(reflector) as started:
        yield started


def as_chat(text):
    return [{"role": "user", "content": text}]


def chat(client, text, **options):
    return client.chat.completions.create(model="brief", messages=as_chat(text), **options)


def raw(client, method, path, body=None, **headers):
    connection = HTTPConnection("127.0.0.1", client.base_url.port, timeout=120)
    connection.request(method, path, body, {"Authorization": f"Bearer {KEY}", **headers})
    response = connection.getresponse()
    return response.status, json.loads(response.read())


def body(content="Which?", role="user", **fields):
    return json.dumps({"messages": [{"role": role, "content": content}], **fields})


def sending(client, sent, **headers):
    connection = HTTPConnection("127.0.0.1", client.base_url.port, timeout=5)
    connection.request("POST", PATH, sent, {"Authorization": f"Bearer {KEY}", **headers})
    return connection


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


class Gate:
    """Holds the model's batches back until it is opened, and notes what is admitted and what shares a batch."""

    def __init__(self, reflector, monkeypatch):
        self.open, self.batches, self.admitted = threading.Event(), [], []
        answer, count_tokens = reflector.answer, reflector.count_tokens

        def held(queries):
            self.batches.append([query.question.question for query in queries])
            assert self.open.wait(30)
            if "Fail?" in self.batches[-1]:
                raise RuntimeError("a private detail")
            return answer(queries)

        def counted(query):
            found = count_tokens(query)
            self.admitted.append(query)
            return found

        monkeypatch.setattr(reflector, "answer", held)
        monkeypatch.setattr(reflector, "count_tokens", counted)


def test_32_requests_at_a_time_share_batches_and_get_what_ask_gives(reflector, monkeypatch):
    texts = [f"What is item {number}?" for number in range(32)]
    expected, gate = reflector.ask_many(map(as_chat, texts)), Gate(reflector, monkeypatch)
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
        assert (reply.reflectune["abstain"], reply.reflectune["calibrated"]) == (None, False)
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
    gate = Gate(reflector, monkeypatch)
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
            (body(tool_choice="required"), {}, 400, "tool_choice is not supported"),
            (body(continue_final_message=True), {}, 400, "continue_final_message is not supported"),
            (body(stop=list("abcde")), {}, 400, "stop"),
            (body(), {"Content-Type": "text/plain"}, 415, "application/json"),
            (body(n=2), {}, 400, "n is not supported"),
            (body("x" * 5000), {}, 400, "context length is 4096"),
            (None, {"Content-Length": str(MOST_BYTES + 1)}, 413, "larger than"),
            (iter([b" " * MOST_BYTES, b" "]), {}, 413, "larger than"),
        ]:
            found, reply = raw(client, "POST", PATH, sent, **headers)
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
        leaving = sending(client, body("Gone?"))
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


@pytest.fixture(scope="module")
def endless(tmp_path_factory):
    """A model whose answers end only at their token limit."""
    lm = letters_model()
    lm.model.lm_head.weight.data[lm.chat.tokenizer.eos_token_id, :2] = torch.tensor([-100.0, 0])
    return save_model(lm, tmp_path_factory.mktemp("endless"))


@pytest.fixture
def passes():
    """Counts the models' passes, and slows them, so that a long answer outlasts whatever a test does beside it."""
    seen = []

    def count(module, *_):
        if isinstance(module, torch.nn.Embedding):
            seen.append(time.sleep(0.01))

    with torch.nn.modules.module.register_module_forward_hook(count):
        yield seen


def text_of(chunks):
    return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)


def test_a_long_answer_is_streamed_as_it_is_written_and_gives_way_unharmed(adapters, endless, passes):
    reflector = load(adapters["new"], base=endless)
    with serving(reflector) as client:
        stream = chat(client, "Long?", max_tokens=300, stream=True)
        opening = [next(stream) for _ in range(3)]
        short = chat(client, "Short?")  # whose summary switches the adapter on
        assert len(passes) < 300
        *chunks, last = [*opening, *stream]
    assert text_of([*chunks, last]) == reflector.ask("Long?", outputs=["answer"], max_new_tokens=300).answer
    assert short.reflectune["summary"] == reflector.ask("Short?").summary
    assert (last.choices[0].finish_reason, last.reflectune["abstain"]) == ("length", None)
    assert not any(hasattr(chunk, "reflectune") for chunk in chunks)


@pytest.mark.parametrize("stream", [False, True])
def test_a_short_answer_leaves_its_batch_and_an_abandoned_one_stops(endless, passes, monkeypatch, stream):
    reflector = load(endless, dtype="float32", samples=2, max_new_tokens=32)
    gate = Gate(reflector, monkeypatch)
    with serving(reflector) as client, ThreadPoolExecutor(2) as pool:
        pool.submit(chat, client, "First?", max_tokens=1)
        until(lambda: gate.batches)
        long, short = sending(client, body("Long?", max_tokens=500, stream=stream)), pool.submit(chat, client, "Short?")
        until(lambda: len(gate.admitted) == 3)
        raw(client, "GET", "/health")
        gate.open.set()
        assert short.result().choices and len(passes) < 500
        assert sorted(gate.batches[1]) == ["Long?", "Short?"]
        long.close()
        until(lambda: not reflector.turns._line)  # no batch runs or waits
        assert len(passes) < 500


def test_a_high_token_limit_is_only_a_ceiling(client, endless):
    assert chat(client, "Which?", max_tokens=10**6).choices == chat(client, "Which?").choices
    with serving(load(endless, exact=True, dtype="float32", floor=0.3)) as other:
        room = 4096 - chat(other, "x", max_tokens=1).usage.prompt_tokens
        reply = chat(other, "x" * (room - 2), max_tokens=4096)
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (3, "length")


def test_a_stop_string_cuts_the_answer_and_is_never_streamed(endless):
    with serving(load(endless, dtype="float32", samples=2)) as client:
        whole = chat(client, "Which?", max_tokens=30).choices[0].message.content
        stop = max((whole[start : start + 3] for start in range(27)), key=whole.index)
        assert whole.index(stop) > 0
        cut = chat(client, "Which?", max_tokens=30, stop=["never", stop]).choices[0]
        assert (cut.message.content, cut.finish_reason) == (whole.partition(stop)[0], "stop")
        assert text_of(chat(client, "Which?", max_tokens=30, stop=stop, stream=True)) == cut.message.content
        assert text_of(chat(client, "Which?", max_tokens=30, stop=whole[-2:] + "!", stream=True)) == whole


def test_an_answer_that_the_client_cut_short_is_not_vouched_for(base, endless, tmp_path):
    calibrator = Calibrator(
        prompt=OWN_MESSAGES,
        model=identify(GeneratorSettings(model=base), None),
        fitted_on=100,
        base_rate=0.5,
        platt={},
        combines=["likelihood"],
        combined={"weights": [1.0], "bias": 0.0},
        abstention={"threshold": 0, "risk": 0.1, "delta": 0.05, "coverage": 1, "tested_on": 100},
    )
    (tmp_path / "cal.json").write_text(calibrator.model_dump_json())
    reflector = load(base, exact=True, dtype="float32", calibration=tmp_path / "cal.json")
    question, answer = max(
        ((one.question, one.answer) for one in reflector.ask_many([f"Item {n}?" for n in range(20)])),
        key=lambda asked: len(asked[1]),
    )
    with serving(reflector) as client:
        for options, vouched in [
            ({"max_tokens": 4096, "stop": "never"}, True),
            ({"max_tokens": 1}, False),
            ({"stop": answer[-1]}, False),
        ]:
            doubt = chat(client, question, **options).reflectune
            assert (doubt["calibrated"], doubt["abstain"]) == (vouched, not vouched), options
    with pytest.raises(UserError, match="another model"):
        create_app(load(endless, exact=True, calibration=tmp_path / "cal.json"), "other")


@pytest.mark.parametrize(
    "messages",
    [
        [{"role": "user", "content": "1 2 " * 50_000}],
        [{"role": "system", "content": "1 2 " * 50_000}, {"role": "user", "content": "?"}],
        [{"role": role, "content": "1 2 " * 100} for role in ["user", "assistant"] * 250 + ["user"]],
    ],
)
def test_a_huge_chat_is_refused_without_being_tokenized_whole(client, reflector, monkeypatch, messages):
    seen, tokenize = [], reflector.chat.tokenize
    monkeypatch.setattr(reflector.chat, "tokenize", lambda text: seen.append(len(text)) or tokenize(text))
    status, reply = raw(client, "POST", PATH, json.dumps({"messages": messages}))
    assert (status, reply["error"]["code"]) == (400, "context_length_exceeded")
    assert sum(seen) < 3 * reflector.window


def test_bodies_that_never_end_are_few_time_out_and_hold_up_no_question(reflector, monkeypatch):
    monkeypatch.setattr(server, "BODY_SECONDS", 2)
    with serving(reflector, max_requests=2) as client:
        stalled = [sending(client, b"{", **{"Content-Length": str(MOST_BYTES)}) for _ in range(5)]
        assert chat(client, "Which?").choices
        assert sorted(one.getresponse().status for one in stalled) == [408, 408, 429, 429, 429]


def test_a_stalled_client_does_not_keep_the_server_from_ending(reflector, monkeypatch):
    monkeypatch.setattr(server, "BODY_SECONDS", 600)
    monkeypatch.setattr(server, "SHUTDOWN_SECONDS", 0.1)
    with serving(reflector) as client:  # which checks that it has ended
        stalled = sending(client, b"{", **{"Content-Length": "2"})
        assert raw(client, "GET", "/health")[0] == 200
    stalled.close()


def test_a_web_page_cannot_use_a_server_without_a_key(reflector, client):
    foreign = [{"Origin": "https://page.example"}, {"Origin": "null"}, {"Host": "page.example:8000"}]
    foreign += [{"Origin": "http://localhost.page.example"}, {"Host": "["}]
    with serving(reflector, api_key=None) as keyless:
        assert [raw(keyless, "POST", PATH, body(), **one)[0] for one in foreign] == [403] * 5
        for own in ({"Origin": "http://localhost:3000"}, {"Host": "localhost:8000"}, {"Host": "[::1]:8000"}):
            assert raw(keyless, "POST", PATH, body(), **own)[0] == 200
    assert raw(client, "POST", PATH, body(), Host="proxy.example")[0] == 200


def test_a_bad_start_gets_one_line(base, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "give another --port" in cli("serve", base, "--port", taken.getsockname()[1])
    assert "give another --port" in cli("serve", base, "--port", 70000)
    assert "1 or more" in cli("serve", base, "--batch-size", 0)
    assert "There is no folder" in cli("serve", "/nowhere", "--port", 0)
    monkeypatch.setenv("REFLECTUNE_API_KEY", "")
    assert "is empty" in cli("serve", base)
