"""What a server gets wrong is tried again or refused, and never stored."""

import json
import threading

import pytest
from transformers import LlamaConfig

from reflectune.common import UserError
from reflectune.inference.chat import Chat
from reflectune.inference.generation import Completion, Request, chat_messages
from tests.inference.conftest import client, obedient
from tests.runs import cli, tiny_recipe
from tests.tiny import tiny_tokenizer

ASK = chat_messages("", [], "Hi")
GREEDY = [[Completion("greedy", "stop")]]
CONTEXT = [
    "This model's maximum context length is 8 tokens.",
    "The input (9 tokens) is longer than the model's context length (8 tokens).",
    "the request exceeds the available context size",
    "The prompt has 9 tokens, but the model takes at most 8, prompt and answer (`--max-model-len`).",
]
FAULTS = {
    "null content": ([{"message": {"content": None}, "finish_reason": "stop"}], '"content": null'),
    "null message": ([{"message": None, "finish_reason": "stop"}], '"message": null'),
    "a number": ([{"message": {"content": 7}, "finish_reason": "stop"}], '"content": 7'),
    "abort": ([{"message": {"content": "Ro"}, "finish_reason": "abort"}], "abort"),
    "no finish": ([{"message": {"content": "Ro"}, "finish_reason": None}], '"finish_reason": null'),
    "no choices": ({"choices": []}, '"choices"'),
    "cut-off JSON": (b'{"choices": [{"mess', '{"mess'),
    "error under 200": ({"error": {"message": "engine is dead"}}, "engine is dead"),
    "context 400": ((400, CONTEXT[0]), "larger one"),
    "context 503": ((503, CONTEXT[2]), "larger one"),
}


@pytest.fixture
def model(tmp_path):
    LlamaConfig(max_position_embeddings=128).save_pretrained(tmp_path)
    return str(tmp_path)


@pytest.mark.parametrize(("fault", "shown"), FAULTS.values(), ids=FAULTS)
def test_a_fault_is_retried_and_if_it_lasts_is_shown_in_one_line(stand_in, model, fault, shown):
    failures = 1 if fault is FAULTS["context 400"][0] else 2  # that one is sent again once, alone
    stand_in.answer = lambda body: fault if len(stand_in.bodies) <= failures else obedient(body)
    server = client(stand_in.server_port, model=model, retries=2)
    assert server.generate([Request(ASK)]) == GREEDY
    stand_in.answer = lambda _: fault
    with pytest.raises(UserError) as raised:
        server.generate([Request(ASK)])
    assert shown in str(raised.value) and "\n" not in str(raised.value) and "server.url" not in str(raised.value)


def test_a_run_stores_nothing_of_a_failing_server_and_asks_a_healthy_one_again(stand_in, tmp_path):
    server = {"url": f"http://127.0.0.1:{stand_in.server_port}/v1", "retries": 1, "compare_weights": False}
    recipe = tiny_recipe(tmp_path, count=4, policy={"server": server})
    for fault, _ in (FAULTS["null content"], FAULTS["abort"], FAULTS["context 400"]):
        stand_in.answer = lambda body, fault=fault: fault if body.get("seed", 0) % 2 else obedient(body)
        assert "The server at" in cli("sample", "--config", recipe)
    stand_in.answer = obedient
    assert cli("sample", "--config", recipe) is None
    lines = [line for path in tmp_path.glob("run/samples/*/records.jsonl") for line in path.read_text().splitlines()]
    assert {answer.split(" ")[0] for line in lines for answer in json.loads(line)["answers"]} <= {"greedy", "seed"}
    assert {finish for line in lines for finish in json.loads(line)["finish"]} == {"stop"}


@pytest.mark.parametrize("said", CONTEXT)
def test_a_prompt_is_too_long_only_where_it_exceeds_the_models_own_context(stand_in, model, said):
    stand_in.answer = lambda _: (400, said)
    server, long = client(stand_in.server_port, model=model, retries=3), chat_messages("", [], "x" * 128)
    assert server.generate([Request(long, (1, 2))]) == [[Completion("", "too_long")] * 2]
    assert len(stand_in.bodies) == 1
    with pytest.raises(UserError, match="too little context"):
        server.generate([Request(ASK)] * 10)
    assert len(stand_in.bodies) == 1 + 10 + 1  # the first to fail alone ends it


def test_requests_that_crowd_each_other_out_are_sent_again_alone(stand_in, model):
    together = threading.Barrier(4, timeout=30)

    def answer(body):
        if len(stand_in.bodies) > 4:
            return obedient(body)
        together.wait()
        return 500, "Context size has been exceeded."

    stand_in.answer = answer
    (replies,) = client(stand_in.server_port, model=model, kind="llama.cpp").generate([Request(ASK, range(4))])
    assert [reply.text for reply in replies] == [f"seed {seed}" for seed in range(4)]


@pytest.mark.parametrize(
    ("content", "text"),
    [
        ([{"type": "thinking", "thinking": "Sydney?"}, *({"type": "text", "text": t} for t in ("Ro", "me"))], "Rome"),
        ("Ro\ud83dme", "Ro\ufffdme"),
        ("", ""),
    ],
    ids=["parts", "lone surrogate", "empty"],
)
def test_odd_content_is_read(stand_in, content, text):
    stand_in.answer = lambda _: [{"message": {"content": content}, "finish_reason": "stop"}]
    assert client(stand_in.server_port).generate([Request(ASK)]) == [[Completion(text, "stop")]]


def test_bytes_that_are_no_text_are_not_asked_for_again(stand_in, caplog):
    stand_in.answer = lambda _: (500, "Failed to parse input at pos 0: \ufffd")
    server = client(stand_in.server_port, kind="llama.cpp", retries=3)
    assert server.generate([Request(ASK)]) == [[Completion("", "length")]]
    assert len(stand_in.bodies) == 1 and "newer build" in caplog.text


def test_a_web_page_in_place_of_a_reply_blames_the_address(stand_in):
    stand_in.probe = lambda _: b"<html>Welcome</html>"
    with pytest.raises(UserError, match="in /v1"):
        client(stand_in.server_port).generate([Request(ASK)])


def test_ollama_is_refused_for_its_top_k(stand_in):
    stand_in.probe = lambda _: {"system_fingerprint": "fp_ollama", "choices": []}
    with pytest.raises(UserError, match=r"Ollama.*top-k"):
        client(stand_in.server_port).generate([Request(ASK)])


def test_a_server_that_takes_only_openais_fields_is_refused_for_that(stand_in):
    stand_in.probe = lambda _: (400, "Unrecognized request arguments supplied: min_p, repetition_penalty, top_k")
    with pytest.raises(UserError, match=r"whole distribution.*OpenAI's own API"):
        client(stand_in.server_port).generate([Request(ASK)])


@pytest.mark.parametrize("obeys", [True, False])
@pytest.mark.parametrize(("warning", "field"), [("ignores top_k", "top_k"), ("deterministic-inference", "seed")])
def test_a_server_that_ignores_top_k_or_seeds_is_named(stand_in, caplog, warning, field, obeys):
    numbers = iter(range(0, 10**4, 100))

    def probe(body):
        if body["top_k"] == 1 and (obeys or field != "top_k"):
            return ["greedy"]
        return obedient(body if obeys or field != "seed" else body | {"seed": next(numbers)})

    stand_in.probe = probe
    client(stand_in.server_port, kind="sglang").generate([Request(ASK, (1,))])
    warnings = [record.message for record in caplog.records if record.levelname == "WARNING"]
    assert [warning in message for message in warnings] == ([] if obeys else [True])


@pytest.mark.parametrize(
    ("template", "thinking", "sent"),
    [
        ("mistral_v3", False, None),
        ("qwen3", False, {"enable_thinking": False}),
        ("llama3_2", False, {"date_string": "26 Jul 2024"}),
        ("deepseekv3_v5", True, {"thinking": True}),
    ],
)
def test_only_the_options_that_a_template_names_are_sent(stand_in, template, thinking, sent):
    client(stand_in.server_port, Chat(tiny_tokenizer(f"trl/{template}"), thinking=thinking)).generate([Request(ASK)])
    assert stand_in.bodies[0].get("chat_template_kwargs") == sent


def test_a_template_that_always_thinks_is_rendered_here_with_its_trace_closed(stand_in):
    tokenizer = tiny_tokenizer("trl/qwen3_thinking_2507")
    assert client(stand_in.server_port, Chat(tokenizer)).generate([Request(ASK)]) == GREEDY
    assert stand_in.bodies[0]["prompt"].endswith("<think>\n\n</think>\n\n")
    # With thinking on, the same text never leaves the trace that the server's template opens.
    thinker = client(stand_in.server_port, Chat(tokenizer, thinking=True))
    assert thinker.generate([Request(ASK)]) == [[Completion("", "length")]]
