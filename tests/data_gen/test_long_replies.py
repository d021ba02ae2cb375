"""Runs whose replies are sentences or chains of reasoning: summaries are of their final answers."""

import random
from statistics import fmean
from types import SimpleNamespace

import pytest
import torch

from reflectune.data.question import Question
from reflectune.data_gen.summarize import sampled_targets
from reflectune.inference.engine.decoding import StopRules
from reflectune.inference.engine.reflection import DIGIT_SHARES, Layout, reflect
from reflectune.inference.generation import Completion, Request
from reflectune.store.files import read_json
from reflectune.store.manifest import load_recipe
from reflectune.store.records import Samples, key_of, last_sweep, read_question_results, read_results
from reflectune.store.run import Run
from reflectune.summaries.grouping import Grouper
from reflectune.train.setup import Encoder
from tests.runs import cli, exact_recipe
from tests.tiny import tiny_model


def chain(number, wording=0):
    return f"She has 5 pens, and gets more{'!' * wording}\nSo 5 + {number - 5} = {number}.\nThe answer is {number}."


def with_stored_replies(folder, replies_of, count, **sample):
    """A run of step-by-step answers whose sample tables are filled by `replies_of(set, size)`."""
    sample = {"instruction": "Think step by step.", "max_new_tokens": 250, "conditioning": 0} | sample
    sections = {"questions": {"format": "number"}, "summarize": {"baselines": []}, "sweep": {"columns": ["shares"]}}
    path = exact_recipe(folder, count, stages=["sample", "summarize", "sweep"], sample=sample, **sections)
    (folder / "q.jsonl").write_text(
        "".join(f'{{"question": "How many pens, {n}?", "answer": 11}}\n' for n in range(count))
    )
    run = Run(load_recipe(path))
    for name, size in (("greedy", 1), ("teacher", sample["teacher"]), ("held_out", sample["held_out"])):
        records = []
        for question in (*run.questions.train, *run.evaluation_questions):
            answers, finish = zip(*replies_of(name, size), strict=True)
            records.append(Samples(key=key_of(question), question=question.text, answers=answers, finish=finish))
        run.samples(name).upsert(records)
    return path


def test_step_by_step_answers_are_summed_up_by_their_final_numbers(tmp_path):
    chains = [chain(number, index) for index, number in enumerate([11, 8, 11, 11, 20])]
    drawn = [*((one, "stop") for one in chains), ("She has 5 pens, and so 5 + 6 = 11, and then", "length")]
    path = with_stored_replies(tmp_path, lambda _, size: drawn[:size], 8, teacher=6, held_out=2)
    assert cli("summarize", "--config", path) is None

    run = Run(load_recipe(path))
    question = run.questions.train[0]
    (target,) = run.written("tally", training=True)[key_of(question)].summaries
    assert target.text == "11 (50%), or 8 (17%), or something else."
    rows = [run.sft_data()[key_of(question, row)] for row in range(7)]
    assert [row.prompt[-1]["content"] for row in rows] == [chains[0], *(text for text, _ in drawn)]
    # The greedy reply is labelled by all six samples, and a sample by the other five. A cut-off one names no answer.
    firsts = [("11", 3 / 6), ("11", 2 / 5), ("8", 0), ("11", 2 / 5), ("11", 2 / 5), ("20", 0), ("11", 2 / 4)]
    assert [(row.listed[0].answer, row.listed[0].share) for row in rows] == firsts
    assert [one.answer for one in rows[2].listed] == ["8", "11", "20"]


def test_every_listed_share_is_unbiased():
    true, draw, lm = {"aa": 0.5, "bb": 0.2, "cc": 0.2, "dd": 0.1}, random.Random(0), tiny_model()
    layout, errors = Layout(StopRules(lm.chat, None)), [[], [], []]
    for number in range(600):
        samples = [Completion(name, "stop") for name in draw.choices([*true], [*true.values()], k=5)]
        inputs = SimpleNamespace(grouper=Grouper(), settings=SimpleNamespace(alternatives=2))
        inputs.greedy, inputs.samples = lambda _: Completion("bb", "stop"), lambda _, samples=samples: samples
        for listed in sampled_targets(Question(f"{number}?"), inputs, layout):
            for place, one in enumerate(listed):
                errors[place].append(one.share - true[one.answer])
    assert [fmean(own) for own in errors] == pytest.approx([0, 0, 0], abs=0.025)


def test_a_tally_is_worth_its_own_samples(tmp_path):
    draw = random.Random(0)

    def replies(name, size):
        numbers = [11] if name == "greedy" else draw.choices([11, 8, 20], [0.5, 0.3, 0.2], k=size)
        return [(f"So it is 5 + {number - 5} = {number}.", "stop") for number in numbers]

    path = with_stored_replies(tmp_path, replies, 300, teacher=4, held_out=30)
    options = ["--questions.test_share", 0.9, "--questions.dev_share", 0, "--summarize.max_answers", 3]
    assert cli("sweep", "--config", path, *options, "--summarize.max_new_tokens", 1) is None
    results = read_results(last_sweep(tmp_path / "run"))
    tally, greedy = (results.figure(name, "worth_samples") for name in ("tally", "greedy"))
    assert 3 < tally.low < 4 < tally.high < 5.3
    # The truth scores 0.38, and "11 (100%)" scores 0. A tally of n falls short by 0.62 / n.
    assert greedy.value == pytest.approx(0.62 / 0.38, abs=0.1)
    # Skill ends at the truth, and not at the tally: "11 (50%)" scores 0.25, and a tally of four only 0.225.
    assert results.figure("tally", "skill").value == pytest.approx((0.225 - 0.25) / (0.38 - 0.25), abs=0.2)


def test_decoding_reads_the_digits_where_training_labels_them():
    lm = tiny_model()
    messages = [{"role": "user", "content": "How many pens?"}]
    ((listed,),) = reflect(lm, [Request(messages, max_new_tokens=3, prefill=chain(11))], 2, finals=True)
    prompt, steps = Encoder(lm.chat, 2).reflection([*messages, {"role": "assistant", "content": chain(11)}], listed)
    with torch.no_grad():
        logits = lm.model(torch.tensor([prompt + [step.token for step in steps]])).logits[0, len(prompt) - 1 : -1]
    digits = logits[[step.share >= 0 for step in steps]][:, Layout(StopRules(lm.chat, lm.model)).digits]
    assert len(listed) == 3 and listed[0].tokens
    assert [one.share for one in listed] == pytest.approx(
        (digits.softmax(-1) @ torch.tensor(DIGIT_SHARES)).tolist(), abs=1e-4
    )


def test_a_run_on_final_answers_goes_through_every_stage(tmp_path):
    sweep = {"snapshots": False, "confidences": ["adapter_eagle", "self_consistency", "stated"], "judge_limit": 3}
    path = exact_recipe(tmp_path, summarize={"final_answers": True}, pairs={"limit": 4}, sweep=sweep)
    assert cli("run", "--config", path) is None
    sweep = last_sweep(tmp_path / "run")
    assert read_json(tmp_path / "run/adapters/main/dpo/final/reflectune.json")["summary"]["finals"]
    for record in read_question_results(sweep):
        outcome = record.outcomes["main/dpo"]
        assert outcome.summary.listed[0].tokens
        assert record.split == "dev" or outcome.confidence["adapter_eagle"] is not None


def test_the_exact_teacher_stops_at_sentences(tmp_path, monkeypatch):
    monkeypatch.setattr("reflectune.data_gen.sample.is_sentence", lambda question, reply: True)
    path = exact_recipe(tmp_path, 32)
    assert "32 of 32 answers are sentences; set summarize.final_answers" in cli("sample", "--config", path)
    assert cli("sample", "--config", path, "--summarize.final_answers", "false") is None
