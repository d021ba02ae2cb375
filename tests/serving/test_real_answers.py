"""An untrained model: its own messages, shares of final answers, and the choice between enumeration and samples."""

import json
import re
import shutil
from collections import Counter

import pytest
import torch

from reflectune.confidence.calibrator import Calibrator
from reflectune.data.question import Question
from reflectune.inference.engine.reflection import NAME_TOKENS
from reflectune.inference.engine.sampler import Sampler
from reflectune.inference.generation import Listed, Request
from reflectune.serving.asking import load
from reflectune.serving.rating import load_rater
from reflectune.store.files import read_json, write_json
from tests.runs import cli
from tests.serving.conftest import letters_model
from tests.serving.test_server import as_chat, serving
from tests.tiny import SMOL

CHAT = [
    {"role": "system", "content": "Be kind.\n"},
    {"role": "user", "content": "Hi."},
    {"role": "user", "content": " Anyone?"},
    {"role": "assistant", "content": "Hello."},
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Why?"},
]


def stock_reply(model, tokenizer, messages, limit):
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    with torch.no_grad():
        written = model.generate(**prompt, max_new_tokens=limit, do_sample=False)
    return tokenizer.decode(written[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True).strip()


def test_messages_are_sent_as_they_are_and_only_a_bare_question_gets_our_prompt(base, script):
    seen, reflector = script(lambda _: "a"), load(base, samples=2)
    steps = "What is 2 + 2? Think step by step."
    rows = [CHAT, "Why?", as_chat("Why?"), {"question": "Why?", "system": "Be kind."}, steps]
    replies = reflector.ask_many(rows, outputs=["summary", "answer"])
    assert [reply.question for reply in replies] == ["Why?"] * 4 + [steps]
    assert cli("ask", "--messages", json.dumps(CHAT), "--model", base, "--samples", 2) is None
    with serving(reflector) as client:
        client.chat.completions.create(model="any", messages=CHAT)
    sent = Counter((json.dumps(request.messages), request.max_new_tokens) for request in seen)
    system = [{"role": "system", "content": "Be kind."}, *as_chat("Why?")]
    own = [CHAT, CHAT, CHAT, as_chat("Why?"), system, as_chat(steps)]
    (((bare, limit), count),) = (sent - Counter([(json.dumps(chat), 512) for chat in own] * 2)).items()
    assert (json.loads(bare)[0]["content"], limit, count) == ("Reply with the answer alone, in a few words.", 32, 2)
    assert sent.total() == 14  # each greedy answer, and its samples


def test_the_limit_for_a_long_reply_gives_way_to_a_long_chat(base):
    reply, lm = load(base, dtype="float32").ask(as_chat("x" * 3700), outputs=["answer"]), letters_model()
    assert reply.answer == stock_reply(lm.model, lm.chat.tokenizer, as_chat("x" * 3700), 32) != ""


def test_samples_take_over_where_the_enumeration_covers_too_little(base, capsys):
    options = {"dtype": "float32", "temperature": 1.5}
    exact, sampled = (load(base, floor=floor, **options).ask(CHAT) for floor in (0.002, 0.9))
    assert (exact.shares_from, exact.samples, exact.margin, exact.temperature) == ("enumeration", None, None, 1.5)
    assert (sampled.shares_from, sampled.answer, sampled.temperature) == ("samples", exact.answer, 1.5)
    assert sampled.samples in (10, 20, 30) and sampled.shares
    true = {one.answer: one.percent for one in exact.shares}
    assert all(
        one.percent % 10 == 0 and abs(one.percent - true[one.answer]) <= sampled.margin for one in sampled.shares
    )
    (drawn,) = Sampler(letters_model()).generate([Request(CHAT, range(1000), temperature=1.5)])
    top = exact.shares[0]
    assert top.percent == pytest.approx(sum(one.text == top.answer for one in drawn) / 10, abs=5)
    assert load(base, floor=0.9, samples=0, **options).ask(CHAT).shares_from == "enumeration"
    flags = ("--model", base, "--dtype", "float32", "--temperature", 1.5, "--floor", 0.9)
    assert cli("ask", "--messages", json.dumps(CHAT), *flags) is None
    said = f"from {sampled.samples} samples at temperature 1.5, each within {sampled.margin} points"
    assert said in capsys.readouterr().out


def test_a_sweeps_calibration_does_not_vouch_for_a_chat(base, tmp_path):
    fitted = {"platt": {}, "combines": ["likelihood"], "combined": {"weights": [1.0], "bias": 0.0}}
    (tmp_path / "cal.json").write_text(Calibrator(fitted_on=100, base_rate=0.5, **fitted).model_dump_json())
    replies = load(base, calibration=tmp_path / "cal.json").ask_many(["Why?", CHAT], outputs=["confidence"])
    assert [reply.calibrated for reply in replies] == [True, False]


def test_a_logs_sentences_agree_by_their_final_answers_unless_an_older_calibration_says_otherwise(
    base, script, tmp_path
):
    seen = script(lambda request: "Lima" if request.seeds == (None,) else "Lima is the capital city of Peru.")
    rows = [{"question": "What is the capital of Peru?", "response": "The capital of Peru is Lima."}]
    (line,) = load_rater(base, ["self_consistency"]).rate(rows)
    assert (line["self_consistency"], seen[0].max_new_tokens) == (1, 512)
    fitted = {"platt": {}, "combines": ["self_consistency"], "combined": {"weights": [1.0], "bias": 0.0}}
    by_rule = {"finals": True, "sampling": {"reader": "rule"}}
    for conditions, expected, readings in ((line["conditions"], 1, 2), ({}, 0, 0), (by_rule, 1, 0)):
        seen.clear()
        (tmp_path / "cal.json").write_text(json.dumps({"fitted_on": 99, "base_rate": 0.5, **fitted, **conditions}))
        assert load_rater(base, calibration=tmp_path / "cal.json").rate(rows)[0]["self_consistency"] == expected
        assert sum(request.seeds == (None,) for request in seen) == readings


def test_an_adapter_for_whole_replies_names_their_final_answers_with_no_pass_to_read_them(
    adapters, script, tmp_path, monkeypatch
):
    folder = shutil.copytree(adapters["new"], tmp_path / "adapter")
    usage = read_json(folder / "reflectune.json")
    write_json(folder / "reflectune.json", usage | {"summary": usage["summary"] | {"alternatives": 1, "finals": True}})
    reflector, seen = load(folder), script(lambda _: "The capital of Peru is Lima.")
    query = reflector.query(Question("What is the capital of Peru?"))
    reply = reflector.ask(query.question.text, outputs=["summary", "likelihood"])  # the random adapter's own reflection
    assert (reply.answer, reply.final_answer, reply.shares_from) == ("The capital of Peru is Lima.", "Lima", "summary")
    assert reply.notes[0] == "The plain answer is none of the summary's answers."
    prompt, needed = reflector.count_tokens(query)
    assert needed >= prompt + query.answer_tokens + 2 * len("\nassistant\n" + "x" * NAME_TOKENS + " (0")
    listed = [Listed("Lima", 0.8, 8), Listed("Cusco", 0.1, 1)]
    monkeypatch.setattr("reflectune.summaries.one_pass.reflect", lambda *_: [[listed]])
    reply = reflector.ask(query.question.text, outputs=["summary", "answer"])
    assert (reply.summary, reply.notes) == ("Lima (80%), or Cusco (10%), or something else.", [])
    assert len(seen) == 2


@pytest.fixture(scope="module")
def assistant():
    return load(SMOL, dtype="float32", temperature=0.7)


@pytest.mark.slow
def test_an_assistant_is_served_under_its_own_system_prompt(assistant, smol):
    system = {"role": "system", "content": "You are a friendly assistant. Answer in a full sentence."}
    messages = [system, *as_chat("What is the capital of Australia?")]
    with serving(assistant) as client:
        reply = client.chat.completions.create(model="any", messages=messages)
    said = reply.choices[0].message.content
    assert said == stock_reply(smol.model, smol.chat.tokenizer, messages, 64) == "The capital of Australia is Canberra."
    assert reply.reflectune["alternatives"][0]["text"] == reply.reflectune["final_answer"] == "Canberra"


@pytest.mark.slow
def test_two_wordings_of_one_answer_are_one_share(assistant):
    (reply,) = assistant.ask_many([{"question": "What is the capital of France?", "format": "long"}])
    assert reply.answer.startswith("The capital of France is Paris")
    assert reply.shares[0].answer == "Paris" and reply.shares[0].percent >= 63


@pytest.mark.slow
def test_chains_of_reasoning_are_counted_by_their_final_numbers():
    problem = "There are 3 birds on a fence. 2 more birds join them. How many birds are on the fence?"
    reasoner = load(SMOL, dtype="float32", temperature=0.4, samples=8, max_new_tokens=100)  # few and short, for time
    reply = reasoner.ask(problem, system="Think step by step.", outputs=["summary", "answer"])
    assert "3 + 2 = 5" in reply.answer and len(reply.answer.split()) > 30
    assert reply.shares[0].answer == reply.final_answer == "5"
    assert all(re.fullmatch(r"\d+", one.answer) and one.percent >= 25 for one in reply.shares)
