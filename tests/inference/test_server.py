"""The server client: against a real `transformers serve`, and a stand-in for errors, delays and request bodies."""

import json
import os
import socket
import subprocess
import sys
import threading
import time
import traceback

import pytest
import torch
from tokenizers import processors
from transformers import LlamaConfig

from reflectune.common import UserError
from reflectune.inference.chat import Chat
from reflectune.inference.generation import Completion, Request, chat_messages
from tests.families import plain_logits
from tests.inference.conftest import KEY, client, obedient
from tests.runs import cli, tiny_recipe
from tests.tiny import save_model, tiny_model, tiny_tokenizer

ASK = chat_messages("", [], "Hi")


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """A tiny model whose own generation config would narrow its samples to one, and a client of its server."""
    folder = tmp_path_factory.mktemp("served")
    lm = tiny_model(max_position_embeddings=128)
    readable = lm.chat.tokenize("".join(map(chr, range(33, 127))))
    with torch.no_grad():  # mostly characters that come through decoding and stripping
        lm.model.lm_head.weight[[token for token in range(len(lm.chat.tokenizer)) if token not in readable]] = 0
    lm.model.generation_config.update(do_sample=True, top_k=1, top_p=0.1, min_p=0.9, repetition_penalty=5.0)
    name = save_model(lm, folder)
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "transformers.cli.transformers", "serve", name, "--device", "cpu"]
    command += ["--host", "127.0.0.1", "--port", str(port)]
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | {"HF_HUB_OFFLINE": "1"})
    try:
        deadline = time.monotonic() + 300
        while True:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    break
            assert process.poll() is None and time.monotonic() < deadline, (folder / "log").read_text()
            time.sleep(0.2)
        yield lm, client(port, lm.chat, name, kind="transformers", concurrency=4, api_key_env="UNSET_KEY")
    finally:
        process.terminate()
        process.wait(60)


def greedy(lm, messages, prefill, count):
    tokens = lm.chat.encode(messages, prefill)
    for _ in range(count):
        tokens.append(int(plain_logits(lm, tokens)[-1].argmax()))
    return lm.chat.tokenizer.decode(tokens[-count:])


@pytest.mark.slow
@pytest.mark.parametrize("prefill", ["", "Well, "])
def test_a_real_server_gives_the_local_greedy_reply_and_stops_where_told(served, prefill):
    lm, server = served
    messages = chat_messages("Be brief.", [], "Hi<|im_end|>")
    expected = greedy(lm, messages, prefill, 16)
    stop = next(character for character in expected[3:] if character not in expected[:3])
    requests = [Request(messages, max_new_tokens=16, prefill=prefill, stop=stops) for stops in ((), (stop,))]
    assert server.generate(requests) == [
        [Completion(expected, "length")],
        [Completion(expected.partition(stop)[0], "stop")],
    ]


@pytest.mark.slow
def test_a_real_server_samples_the_whole_vocabulary_with_a_seed_for_each_sample(served, caplog):
    lm, server = served
    caplog.set_level("INFO", "reflectune")
    seeds = [2**62 + index for index in range(120)]
    (replies,) = server.generate([Request(ASK, seeds, max_new_tokens=1)])
    assert "agrees with the local weights" in caplog.text and server.supports == set()
    top = plain_logits(lm, lm.chat.encode(ASK))[-1].softmax(-1).topk(20)
    likely, expected = {lm.chat.tokenizer.decode([token]) for token in top.indices}, float(top.values.sum())
    assert 0.15 < expected < 0.6  # under a top-k of 20, or the model's own settings, the share would be 1
    assert sum(reply.text in likely for reply in replies) / len(seeds) == pytest.approx(expected, abs=0.13)
    assert server.generate([Request(ASK, seeds[9::-1], max_new_tokens=1)]) == [replies[9::-1]]


@pytest.mark.slow
def test_a_real_servers_window_makes_a_request_too_long_and_spares_the_others(served):
    _, server = served
    long, nearly = (chat_messages("", [], "x" * size) for size in (200, 100))
    replies = server.generate([Request(long, (None, 1)), Request(ASK, max_new_tokens=2), Request(nearly)])
    assert [[reply.finish for reply in row] for row in replies] == [["too_long"] * 2, ["length"], ["too_long"]]


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("vllm", {"top_k": -1, "min_p": 0, "repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}),
        ("sglang", {"top_k": -1, "min_p": 0, "repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}),
        ("llama.cpp", {"top_k": 0, "min_p": 0, "typical_p": 1, "repeat_penalty": 1, "mirostat": 0}),
        ("transformers", {"top_k": 0, "min_p": 0, "repetition_penalty": 1, "do_sample": True}),
    ],
)
def test_each_kind_of_server_is_told_in_its_own_words_not_to_narrow_the_samples(stand_in, tmp_path, kind, expected):
    LlamaConfig().save_pretrained(tmp_path)
    request = Request(chat_messages("", [], "a<|im_end|>"), (2**40 + 5,), 7, stop=("\n",))
    client(stand_in.server_port, model=str(tmp_path), kind=kind).generate([request])
    (body,) = stand_in.bodies
    assert body.items() >= {"temperature": 1, "top_p": 1, "seed": 5, "max_tokens": 7, "stop": ["\n"]}.items()
    assert (json.loads(body["generation_config"]) if kind == "transformers" else body).items() >= expected.items()
    assert body["messages"] == [{"role": "user", "content": "a<\u200b|im_end|>"}]
    assert stand_in.keys == {f"Bearer {KEY}"}


@pytest.mark.parametrize(
    ("behaviour", "seeds", "calls"),
    [
        (obedient, [10, 11, 12], 2),
        (lambda body: obedient(body)[:2], [10, 11, 30], 3),
        (lambda body: obedient(body)[:1], [10, 20, 30], 4),
        (lambda body: obedient(body)[:1] * body.get("n", 1), [10, 20, 30], 4),
    ],
    ids=["obeys n", "caps n", "ignores n", "shares one seed"],
)
def test_samples_differ_whatever_the_server_makes_of_n(stand_in, behaviour, seeds, calls):
    stand_in.answer = stand_in.probe = behaviour
    (replies,) = client(stand_in.server_port).generate([Request(ASK, (10, None, 20, 30))])
    assert replies.pop(1).text == "greedy"
    assert [reply.text for reply in replies] == [f"seed {seed}" for seed in seeds]
    assert len(stand_in.bodies) == calls


def test_samples_are_asked_for_at_the_requests_temperature_and_the_greedy_reply_at_0(stand_in):
    client(stand_in.server_port).generate([Request(ASK, (None, 1), temperature=0.7), Request(ASK, (2,))])
    assert {body.get("seed"): body["temperature"] for body in stand_in.bodies} == {None: 0, 1: 0.7, 2: 1}


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_server_that_ignores_the_temperature_is_refused(stand_in, temperature):
    stand_in.probe = lambda body: obedient(body | {"temperature": temperature})
    with pytest.raises(UserError, match="ignores the temperature"):
        client(stand_in.server_port).generate([Request(ASK, (1, 2))])
    assert stand_in.bodies == []


def test_a_prefill_goes_as_text_without_the_opening_token_that_the_server_adds(stand_in):
    tokenizer, opening = tiny_tokenizer("llama3"), "<|begin_of_text|>"
    tokenizer.bos_token = opening
    adds_opening = processors.TemplateProcessing(f"{opening} $A", special_tokens=[(opening, tokenizer.bos_token_id)])
    tokenizer.backend_tokenizer.post_processor = adds_opening
    chat = Chat(tokenizer)
    client(stand_in.server_port, chat).generate([Request(ASK, prefill="Step 1:")])
    assert tokenizer.encode(stand_in.bodies[0]["prompt"]) == chat.encode(ASK, "Step 1:")


@pytest.mark.parametrize(
    ("message", "finish", "expected"),
    [
        ({"content": "<think>a\nb</think>\n\nRome\nMore"}, "length", Completion("Rome", "stop")),
        ({"content": "still\nthinking"}, "length", Completion("", "length")),
        ({"content": None, "reasoning_content": "hm"}, "length", Completion("", "length")),
        ({"content": "\n\nRom", "reasoning": "hm"}, "length", Completion("Rom", "length")),
        ({"content": "analysisSydney?assistantfinalRome"}, "stop", Completion("Rome", "stop")),
        ({"content": "[THINK]Sydney?[/THINK]Rome<|im_end|>"}, "stop", Completion("Rome", "stop")),
    ],
)
def test_a_trace_is_no_answer_and_no_stop_string_ends_it(stand_in, message, finish, expected):
    stand_in.answer = lambda _: [{"message": message, "finish_reason": finish}]
    server = client(stand_in.server_port, Chat(tiny_tokenizer("qwen3"), thinking=True))
    assert server.generate([Request(ASK, stop=("\n",))]) == [[expected]]
    assert "stop" not in stand_in.bodies[0]


@pytest.mark.parametrize(
    ("thinking", "content", "text"),
    [(True, "analysisSydney?", ""), (True, "finalRome", "Rome"), (False, "finalScore", "finalScore")],
)
def test_bare_channel_names_are_marks_only_where_the_model_writes_channels(stand_in, thinking, content, text):
    stand_in.answer = lambda _: [content]
    server = client(stand_in.server_port, Chat(tiny_tokenizer("trl/gptoss"), thinking=thinking))
    assert server.generate([Request(ASK)])[0][0].text == text


def test_a_passing_failure_is_retried(stand_in):
    stand_in.answer = lambda body: (503, "busy") if len(stand_in.bodies) < 3 else obedient(body)
    assert client(stand_in.server_port, retries=2).generate([Request(ASK)]) == [[Completion("greedy", "stop")]]


@pytest.mark.parametrize(("status", "cure"), [(401, "SERVER_KEY"), (404, "server.model"), (500, "its log")])
def test_a_lasting_failure_is_one_line_with_a_cure_and_without_the_key(stand_in, status, cure):
    stand_in.answer = lambda _: (status, f"bad\nrequest with {KEY}")
    with pytest.raises(UserError, match=cure) as raised:
        client(stand_in.server_port).generate([Request(ASK)])
    assert "\n" not in str(raised.value)
    assert ("request with [key]" in str(raised.value)) == (status != 401)
    assert KEY not in "".join(traceback.format_exception(raised.value))


def test_a_silent_server_times_out(stand_in):
    release = threading.Event()
    stand_in.probe = lambda body: release.wait(30) and obedient(body)
    stand_in.handle_error = lambda *_: None  # the client has hung up by then
    with pytest.raises(UserError, match=r"server\.timeout"):
        client(stand_in.server_port, timeout=0.05).generate([Request(ASK)])
    release.set()


def test_a_server_that_is_down_is_named():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        with pytest.raises(UserError, match="cannot be reached"):
            client(unheard.getsockname()[1]).generate([Request(ASK)])


def test_as_many_requests_run_at_once_as_concurrency_allows_and_replies_keep_their_order(stand_in):
    three, running, counts = threading.Barrier(3, timeout=30), [], []

    def answer(body):
        running.append(body["seed"])
        three.wait()
        time.sleep(0.02 * (3 - body["seed"] % 3))
        counts.append(len(running))
        running.remove(body["seed"])
        return obedient(body)

    stand_in.answer = answer
    replies = client(stand_in.server_port, concurrency=3).generate([Request(ASK, (seed,)) for seed in range(9)])
    assert [reply.text for (reply,) in replies] == [f"seed {seed}" for seed in range(9)]
    assert max(counts) == 3


def test_a_larger_teacher_set_never_holds_the_judges_samples(stand_in, tmp_path):
    recipe = tiny_recipe(tmp_path, count=4, policy={"server": {"url": f"http://127.0.0.1:{stand_in.server_port}/v1"}})
    for size in (4, 10):
        assert cli("sample", "--config", recipe, "--sample.teacher", size) is None
    drawn = {name: set() for name in ("teacher", "conditioning", "held_out")}
    for name, answers in drawn.items():
        for path in tmp_path.glob(f"run/samples/{name}-*/records.jsonl"):
            answers.update(*(json.loads(line)["answers"] for line in path.read_text().splitlines()))
    assert len(set.union(*drawn.values())) == 4 * (10 + 4 + 2)
