"""Chats, batches, chosen outputs, exact answers and threads, on a loaded model."""

import json
import logging
import math
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from peft import PeftModel

from reflectune.common import UserError
from reflectune.data.question import Question
from reflectune.serving.asking import load
from reflectune.serving.replies import Reply, as_text
from reflectune.settings.stages import AnswerPrompt
from reflectune.summaries.prompts import answer_messages
from reflectune.summaries.shares import Share, read_shares
from tests.runs import cli
from tests.serving.conftest import PROMPT, letters_model

QUESTIONS = [f"What is item {number}?" for number in range(6)]
HISTORY = [{"role": "user", "content": "Hi."}, {"role": "assistant", "content": "Hello."}]


def plainly(lm, question, limit):
    """The greedy reply, by transformers' own generate."""
    prompt = torch.tensor([lm.chat.encode(answer_messages(Question(question), PROMPT))])
    written = lm.model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=limit, do_sample=False)
    return lm.chat.tokenizer.decode(written[0, prompt.shape[1] :], skip_special_tokens=True).strip()


def logprobs(lm, question, tokens, prompt=PROMPT):
    start = lm.chat.encode(answer_messages(Question(question), prompt))
    with torch.no_grad():
        found = lm.model(torch.tensor([start + tokens])).logits[0, len(start) - 1 : -1].log_softmax(-1)
    return found[range(len(tokens)), tokens]


def is_summary(request):
    return request.max_new_tokens == 8


def test_the_answer_and_its_confidence_are_the_bases_and_the_summary_is_the_adapters(adapters):
    replies = load(adapters["new"]).ask_many(QUESTIONS, outputs=["summary", "answer", "likelihood"], batch_size=4)
    lm = letters_model()
    assert [reply.answer for reply in replies] == [plainly(lm, question, 6) for question in QUESTIONS]
    for reply in replies:
        expected = math.exp(logprobs(lm, reply.question, lm.chat.tokenize(reply.answer)).mean())
        assert reply.confidences["likelihood"] == pytest.approx(expected, abs=1e-4)
    PeftModel.from_pretrained(lm.model, adapters["new"])
    assert [reply.summary for reply in replies] == [plainly(lm, question, 8) for question in QUESTIONS]
    assert any(reply.answer != plainly(lm, reply.question, 6) for reply in replies)


def test_a_summary_that_lacks_the_plain_answer_is_written_again_after_it(adapters, script):
    def reply_to(request):
        if request.prefill:
            return "30%), or Oslo (20%)."
        answer = "the Bergen" if "other" in request.messages[-1]["content"] else "OSLO"
        return "Oslo (60%), or Rome (10%)." if is_summary(request) else answer

    seen = script(reply_to)
    same, other = load(adapters["new"]).ask_many(["Same?", "An other?"], outputs=["summary", "answer"])
    assert (same.summary, same.notes) == ("Oslo (60%), or Rome (10%).", [])
    assert other.shares == read_shares(other.summary) == [Share("the Bergen", 30), Share("Oslo", 20)]
    assert "written again" in other.notes[0]
    assert [request.prefill for request in seen if request.prefill] == ["the Bergen ("]


def test_an_old_adapters_answer_loses_the_summarys_format_and_is_rated_as_it_was_calibrated(adapters, script):
    reflector, confidences = load(adapters["old"]), []
    for written in ("Rome (70%), or Oslo (30%).", "Rome"):
        script(lambda request, written=written: "Oslo (100%)." if is_summary(request) else written)
        reply = reflector.ask("Where?")
        assert (reply.answer, reply.summary) == ("Rome", "Oslo (100%).")
        assert "The plain answer is none of the summary's answers." in reply.notes
        confidences.append(reply.eagle)
    assert confidences[0] != confidences[1]


@pytest.mark.parametrize(
    ("outputs", "generated", "passes", "answer"),
    [
        (["summary"], 1, False, None),
        (["answer"], 1, False, "b"),
        (["summary", "likelihood"], 1, True, "c"),
        (["summary", "answer", "confidence"], 2, True, "b"),
    ],
)
def test_only_the_chosen_outputs_are_paid_for(adapters, script, outputs, generated, passes, answer):
    reflector, calls = load(adapters["new"]), []
    seen = script(lambda request: "c (50%), or b (20%)." if is_summary(request) else "b")
    with torch.nn.modules.module.register_module_forward_hook(lambda *_: calls.append(1)):
        reply = reflector.ask("Which?", outputs=outputs)
    assert (len(seen), bool(calls), reply.answer) == (generated, passes, answer)
    assert (reply.summary is not None, reply.confidence is not None) == ("summary" in outputs, "confidence" in outputs)
    assert set(reply.confidences) == ({"likelihood"} & set(outputs)) or "confidence" in outputs


def test_every_way_to_give_a_chat_makes_the_same_prompt(adapters, script, tmp_path):
    seen, reflector = script(lambda _: "a"), load(adapters["new"])
    messages = [{"role": "system", "content": "Be kind."}, *HISTORY, {"role": "user", "content": "Why?"}]
    given = {"context": ["One.", "Two."], "outputs": ["answer"], "max_new_tokens": 3}
    reflector.ask(messages, **given)
    reflector.ask(messages=messages[1:], system="Be kind.", **given)
    reflector.ask("Why?", system="Be kind.", history=HISTORY, **given)
    flags = ("--adapter", adapters["new"], "--context", "One.", "--context", "Two.", "--outputs", "[answer]")
    flags += ("--max-new-tokens", 3, "--device", "cpu")
    assert cli("ask", "--messages", json.dumps(messages), *flags) is None
    assert cli("ask", "Why?", "--system", "Be kind.", "--history", json.dumps(HISTORY), *flags) is None
    (tmp_path / "q.jsonl").write_text(json.dumps({"messages": messages}))
    assert cli("ask", "--questions", tmp_path / "q.jsonl", *flags) is None
    expected = ["Be kind.\n\nAnswer.", "Up?", "a", "Hi.", "Hello.", "One.\n\nTwo.\n\nWhy?"]
    assert [([one["content"] for one in request.messages], request.max_new_tokens) for request in seen] == [
        (expected, 3)
    ] * 6


def test_a_batch_keeps_ids_and_order_and_shows_progress(adapters, caplog):
    reflector = load(adapters["new"])
    rows = [{"id": 0, "question": "A?"}, "B?", {"id": "x", "messages": [{"role": "user", "content": "C?"}]}]
    with caplog.at_level(logging.INFO, "reflectune"):
        replies = reflector.ask_many(iter(rows), batch_size=2)
    assert [(reply.id, reply.question) for reply in replies] == [(0, "A?"), (None, "B?"), ("x", "C?")]
    assert "3 of 3" in caplog.text
    assert reflector.ask_many([]) == []


def test_threads_get_the_replies_of_calls_in_turn(adapters):
    reflector = load(adapters["new"])
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(reflector.ask, QUESTIONS[:3])) == list(map(reflector.ask, QUESTIONS[:3]))


def test_the_dtype_is_the_callers(adapters):
    seen = set()
    reflector = load(adapters["new"], dtype="bfloat16")
    with torch.nn.modules.module.register_module_forward_hook(lambda _, __, out: seen.add(getattr(out, "dtype", 0))):
        reflector.ask("A?", outputs=["answer"])
    assert torch.bfloat16 in seen


def test_an_untrained_model_shows_its_exact_answers_as_bars(base, capsys):
    flags = ("--model", base, "--dtype", "float32", "--floor", 0.001)
    assert cli("ask", "Which?", *flags, "--json") is None
    reply, lm = json.loads(capsys.readouterr().out), letters_model()
    percents = [share["percent"] for share in reply["shares"]]
    assert len(percents) > 2
    assert percents == sorted(percents, reverse=True)
    assert reply["answer"] in [share["answer"] for share in reply["shares"]]
    for share in reply["shares"]:
        tokens = [*lm.chat.tokenize(share["answer"]), lm.chat.tokenizer.eos_token_id]
        exact = 100 * math.exp(logprobs(lm, "Which?", tokens, AnswerPrompt()).sum())
        assert share["percent"] == pytest.approx(exact, rel=1e-3)
    assert cli("ask", "Which?", *flags) is None
    bars = re.findall(r"(█*)·* +(<?\d+)%  (\w+)\n", capsys.readouterr().out)
    assert [(len(bar), name) for bar, _, name in bars] == [
        (round(share["percent"] / 5), share["answer"]) for share in reply["shares"]
    ]
    assert [shown for _, shown, _ in bars] == ["<1" if one < 1 else f"{one:.0f}" for one in percents]
    assert min(percents) < 0.5


@pytest.mark.parametrize(
    ("percents", "shown"),
    [
        ([46.4, 3.4, 3.4], ["46%", "3%", "3%", "48%"]),
        ([50.6, 25.7, 23.7], ["50%", "26%", "24%"]),
        ([0.1], ["<1%", "100%"]),
        ([99.2, 0.7], ["99%", "<1%"]),
        ([33.4, 33.3, 33.3], ["34%", "33%", "33%"]),
    ],
)
def test_the_bars_add_up_to_100(percents, shown):
    shares = [Share("a", percent) for percent in percents]
    reply = Reply("?", None, shares, None, None, False, None, None, [])
    assert re.findall(r"\S+%", as_text(reply, [], question=False, summary=False)) == shown


def test_the_advice_on_an_unknown_column_works(base, tmp_path, capsys):
    (tmp_path / "my.csv").write_text("Key,Wording\nk1,Which one?\n")
    command = ("ask", "--model", base, "--questions", tmp_path / "my.csv", "--json")
    assert "columns.question" in cli(*command)
    assert cli(*command, "--columns.question", "Wording", "--columns.id", "Key") is None
    reply = json.loads(capsys.readouterr().out)
    assert (reply["id"], reply["question"]) == ("k1", "Which one?")


def test_a_bad_call_gets_one_line_before_any_work(adapters, base, script):
    seen, reflector = script(lambda _: "a"), load(adapters["new"])
    for call, message in [
        (lambda: reflector.ask(), "either a question or messages"),
        (lambda: reflector.ask(7), "no list of messages"),
        (lambda: reflector.ask(HISTORY), "end in the assistant's reply"),
        (lambda: reflector.ask("A?", history="Hi"), "no list of messages"),
        (lambda: reflector.ask("A?", context=[1]), "context as a text"),
        (lambda: reflector.ask("A?", choices="ab"), "choices as a list"),
        (lambda: reflector.ask("A?", outputs=["sumary"]), "An output is one of summary"),
        (lambda: reflector.ask("A?", outputs=[]), "list of names"),
        (lambda: reflector.ask("A?", max_new_tokens=0), "1 or more"),
        (lambda: reflector.ask_many("A?"), "list of questions"),
        (lambda: reflector.ask_many(["A?", {"text": "B?"}], batch_size=1), "Row 2: Give either"),
        (lambda: load(base, dtype="int3"), "dtype is one of"),
        (lambda: load(base, device="cuda:99"), "no device cuda:99"),
        (lambda: load(base, exact=True, floor=0), "floor must be"),
    ]:
        with pytest.raises(UserError, match=message):
            call()
    assert "is no JSON" in cli("ask", "--messages", "[{", "--model", base)
    assert not seen
