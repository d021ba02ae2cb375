"""Sampled doubt from any chat endpoint: a real llama-server, and stand-ins that misbehave."""

import itertools
import json
import uuid

import openai
import pytest

from reflectune.common import UserError
from reflectune.publish.export import write_gguf
from reflectune.serving.asking import load
from reflectune.serving.rating import load_rater
from reflectune.summaries.shares import Share
from tests.inference.conftest import KEY, stand_in  # noqa: F401
from tests.llama import llama_server, needs_llama_server
from tests.runs import cli
from tests.serving.conftest import letters_model
from tests.serving.test_server import as_chat, chat, serving, text_of

CHAT = [{"role": "system", "content": "You sell maps."}, *as_chat("What is the capital of Peru?")]
LIMA, CUSCO = "The capital of Peru is Lima.", "Cusco is the capital city of Peru."


def choice(content, finish="stop", **message):
    return [{"message": {"content": content, **message}, "finish_reason": finish}]


@pytest.fixture
def api(stand_in):  # noqa: F811
    """A server whose samples go through `api.samples` in turn, and that reads its own replies."""

    def answer(body):
        if len(body["messages"]) > 16:
            return ["Lima" if "Lima" in body["messages"][-2]["content"] else "Cusco"]
        sample = LIMA if body.get("temperature") == 0 else stand_in.samples[next(turns) % len(stand_in.samples)]
        return [sample] if isinstance(sample, str) else sample

    turns, stand_in.samples, stand_in.url = itertools.count(), [LIMA], f"http://127.0.0.1:{stand_in.server_port}/v1"
    stand_in.answer, stand_in.probe = answer, lambda _: {"id": uuid.uuid4().hex, "choices": choice(uuid.uuid4().hex)}
    stand_in.load = lambda **options: load("closed-1", server={"url": stand_in.url, "retries": 1}, **options)
    return stand_in


def test_a_server_needs_nothing_but_chats_and_is_said_to_be_described_as_served(api, capsys):
    api.samples = [LIMA, "Lima is the capital city of Peru.", "It is Lima, of course.", CUSCO, "Lima"]
    server = ("--server", api.url, "--server.api_key_env", "SERVER_KEY", "--temperature", 0.6, "--json")
    assert cli("ask", "--messages", json.dumps(CHAT), "--model", "closed-1", *server) is None
    reply = json.loads(capsys.readouterr().out)
    assert (reply["summary"], reply["answer"]) == ("Lima (80%), or Cusco (20%).", LIMA)
    assert (reply["shares_from"], reply["samples"], reply["temperature"]) == ("samples", 20, 0.6)
    assert (reply["method"], reply["confidence"]) == ("self_consistency", 0.8)
    assert any("as it is served" in note for note in reply["notes"])
    asked = {"model": "closed-1", "messages": CHAT, "max_tokens": 512}
    assert [body for body in api.bodies if body["temperature"]] == [asked | {"temperature": 0.6}] * 20
    assert (api.paths, api.keys) == ({"/v1/chat/completions"}, {f"Bearer {KEY}"})


@pytest.mark.parametrize(
    ("samples", "fixed", "drawn", "shown", "counts"),
    [
        ("a", None, 10, [100], [10]),
        ("ab", None, 30, [50, 50], [15, 15]),
        ("abc", None, 30, [40, 30, 30], [10, 10, 10]),
        ("aaaaaaaaaaaaaaaaabbc", 20, 20, [90, 10], [17, 2]),
        ("aab", 120, 120, [65, 35], [80, 40]),
        ("aaab", 4, 4, [75], [3]),
        ("abcdefghijklmnopqrst", None, 20, [], []),
    ],
)
def test_samples_stop_once_settled_and_are_shown_no_finer_than_known(api, samples, fixed, drawn, shown, counts):
    api.samples = [f"Town {letter}x" for letter in samples]
    reply = api.load(samples=fixed).ask(CHAT)
    assert (reply.samples, [one.percent for one in reply.shares or ()]) == (drawn, shown)
    assert sum(bool(body["temperature"]) for body in api.bodies) == drawn
    spreads = [1.96 * (count * (drawn - count) / drawn + 0.96) ** 0.5 for count in counts]  # Wilson's, by hand
    bounds = [
        [(k + 1.92 + sign * s) / (drawn + 3.84) for sign in (-1, 1)] for k, s in zip(counts, spreads, strict=True)
    ]
    off = [abs(percent - 100 * bound) for percent, own in zip(shown, bounds, strict=True) for bound in own]
    assert 0 <= reply.margin - max(off) < 1 if shown else "No final answer came twice" in reply.notes[0]


FAULTS = {
    "errors": ([(500, "engine is dead")], "engine is dead"),
    "no choices": ([{"choices": []}], "no usable reply"),
    "an error under 200": ([{"error": {"message": "overloaded"}}], "overloaded"),
    "given up": ([choice("The capital", "abort")], "abort"),
    "one empty": ([*[LIMA] * 9, ""], "empty reply"),
    "one null": ([*[LIMA] * 9, choice(None)], "empty reply"),
    "one filtered": ([*[LIMA] * 9, choice("The capital", "content_filter")], "content filter"),
    "one refused": ([*[LIMA] * 9, choice(None, refusal="No.")], "content filter"),
    "cut off": ([*[LIMA] * 4, choice("The capital is not Lima but", "length")], "cut off 2 of 10"),
    "only thinks": ([choice("", "length", reasoning_content="Hm")], "cut off 10 of 10"),
    "one reply twice": ([LIMA, {"id": "x" * 32, "choices": choice(CUSCO)}], "cache"),
}


@pytest.mark.parametrize(("samples", "said"), FAULTS.values(), ids=FAULTS)
def test_a_bad_server_gives_one_line_and_no_share(api, samples, said):
    api.samples = samples
    with pytest.raises(UserError, match=said) as raised:
        api.load().ask(CHAT)
    assert "\n" not in str(raised.value)


def test_a_cache_of_replies_is_not_taken_for_certainty(api):
    kept, answer, probe = {}, api.answer, api.probe
    api.samples = [LIMA, CUSCO]
    api.answer, api.probe = (lambda body, to=to: kept.setdefault(str(body), to(body)) for to in (answer, probe))
    with pytest.raises(UserError, match="cache of replies"):
        api.load().ask(CHAT)


def test_passing_faults_are_tried_again_and_a_rare_cut_is_counted_for_no_answer(api):
    api.samples = [(429, "slow down"), {"choices": []}, *[choice(LIMA, "eos")] * 98]
    assert api.load().ask(CHAT).shares == [Share("Lima", 100)]
    api.samples = [*[LIMA] * 9, choice("The capital of Peru is Lima, or", "length")]
    reply = api.load().ask(CHAT)
    assert (reply.shares, reply.confidence) == ([Share("Lima", 90)], 0.9)
    assert "2 of 20 samples were cut off" in reply.notes[0]


def test_a_reasoning_model_gets_no_limit_and_no_temperature_that_it_refuses(api):
    answer, probe = api.answer, api.probe

    def strict(body, then):
        if "max_tokens" in body:
            return 400, "Unsupported parameter: 'max_tokens' is not supported with this model."
        refusal = "Unsupported value: 'temperature' does not support this with this model. Only the default (1) is."
        return (400, refusal) if body.get("temperature", 1) != 1 else then(body)

    def thinking(body, then):
        return choice("<think>Sydney?", "length") if "max_tokens" in body else then(body)

    for kind in (thinking, strict):
        api.answer, api.probe = (lambda body, to=to, kind=kind: kind(body, to) for to in (answer, probe))
        assert api.load().ask(CHAT).shares == [Share("Lima", 100)]
    with pytest.raises(UserError, match="Only the default"):  # and not shares at another temperature than is said
        api.load(temperature=0.5).ask(CHAT)


def test_serve_stands_before_a_server_at_each_requests_temperature(api):
    api.samples = [LIMA, CUSCO]
    with serving(api.load(temperature=0.9)) as client:
        for temperature, described in ((0.4, 0.4), (0, 0.9)):
            api.bodies.clear()
            *chunks, last = chat(client, CHAT[1]["content"], temperature=temperature, max_tokens=9, stream=True)
            assert (text_of(chunks), last.reflectune["temperature"]) == (LIMA, described)
            assert [one["probability"] for one in last.reflectune["alternatives"]] == [0.5, 0.5]
            sent = {(one["temperature"], one["max_tokens"]) for one in api.bodies if len(one["messages"]) == 1}
            assert sent == {(0, 9), (described, 512)}
        api.samples = [""]
        with pytest.raises(openai.InternalServerError, match="empty reply") as raised:
            chat(client, "Why?")
    assert raised.value.status_code == 502


def test_a_log_is_rated_on_any_server_and_its_calibration_serves_ask(api, tmp_path):
    api.samples, log, rated = [LIMA, "Lima", CUSCO, LIMA, LIMA], tmp_path / "log.jsonl", tmp_path / "rated.jsonl"
    log.write_text(json.dumps({"messages": [*CHAT, {"role": "assistant", "content": "It is Lima, of course."}]}))
    server = ("--model", "closed-1", "--server", api.url, "--server.kind", "any", "--temperature", 0.5)
    assert cli("confidence", "--answers", log, "--output", rated, *server) is None
    line, calls = json.loads(rated.read_text()), len(api.bodies)
    assert (line["self_consistency"], {body["temperature"] for body in api.bodies}) == (0.8, {0, 0.5})
    assert cli("confidence", "--answers", log, "--output", rated, *server) is None
    assert len(api.bodies) == calls
    fitted = {"platt": {}, "combines": ["self_consistency"], "combined": {"weights": [1.0], "bias": 0.0}}
    (tmp_path / "cal.json").write_text(json.dumps({"fitted_on": 99, "base_rate": 0.5, **fitted, **line["conditions"]}))
    reply = api.load(calibration=tmp_path / "cal.json").ask(CHAT)
    assert (reply.calibrated, reply.confidences["self_consistency"], reply.temperature) == (True, 0.8, 0.5)


def test_what_a_server_cannot_give_is_refused_before_it_is_asked(api, base):
    for call, said in [
        (lambda: api.load().ask(CHAT, outputs=["summary", "likelihood"]), "cannot give likelihood"),
        (lambda: load_rater("closed-1", ["eagle"], server={"url": api.url, "kind": "any"}), "cannot give eagle"),
        (lambda: api.load().ask(CHAT, explain=True), "needs local weights"),
        (lambda: api.load(samples=0), "only sampled"),
        (lambda: api.load(samples=1), "from 2 to"),
        (lambda: api.load(temperature=0), "for answers to vary"),
        (lambda: load(base, exact=False, samples=5), "takes no samples"),
    ]:
        with pytest.raises(UserError, match=said):
            call()
    assert "only sampled" in cli("ask", "Why?", "--adapter", "closed-1", "--server", api.url)
    assert "url" in cli("ask", "Why?", "--model", "closed-1", "--server.retries", 1)
    assert not api.bodies


@pytest.mark.slow
@needs_llama_server
def test_a_real_server_gives_the_shares_of_the_weights_unless_it_has_a_fixed_seed(base, tmp_path):
    lm, exact = letters_model(), load(base, dtype="float32", floor=0.002, temperature=0.7).ask(CHAT)
    gguf = write_gguf(lm.model, lm.chat.tokenizer, tmp_path / "m.gguf", "float32")
    with llama_server(gguf, "--min-p", 0, "--top-p", 1) as url:
        served = load("any name", server=f"{url}/v1", samples=200, temperature=0.7).ask(CHAT)
    assert served.answer == exact.answer
    shares = {one.answer: one.percent for one in served.shares}
    assert all(shares.get(one.answer, 0) == pytest.approx(one.percent, abs=17) for one in exact.shares)
    assert exact.shares[0].percent > 20
    with llama_server(gguf, "--seed", 1) as url, pytest.raises(UserError, match="fixed seed"):
        load("any name", server=f"{url}/v1").ask(CHAT)
