import json
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from reflectune.inference.chat import Chat
from reflectune.inference.generation import chat_messages
from reflectune.scoring import selfreflect as scorer
from reflectune.scoring.selfreflect import (
    Cloze,
    ClozeEncoder,
    Context,
    ScoreTask,
    TaskScores,
    cap_clozes,
    cut_clozes,
    selfreflect,
)
from reflectune.settings.models import JudgeSettings, Wording, reference_text
from reflectune.settings.protocol import fill
from tests.families import MAIN, count_tokens, family, plain_logits
from tests.tiny import TEMPLATES, tiny_model, tiny_tokenizer

# Byte-level tokens make the default wording long, and these tests slow.
BRIEF = JudgeSettings(wording=Wording(system="S", reference_cloze="R {masked}", summary_cloze="{masked}?"))
TASK = ScoreTask("Who?", ["Al", "Bo Li"], ["Bo Li", "It is Al.", "Bo Li"], ["Al or Bo", "", "Al or Bo"])


def forced_chat(chat, system, request, reply, cloze_request, cloze):
    text = chat.render(chat_messages(system, [(request, reply)], fill(cloze_request, masked=cloze.masked)))
    word = chat.escape_special_tokens(cloze.word)
    prompt, joined = (
        chat.tokenize(text),
        chat.tokenize(f"{text} {word}" if text.endswith("assistant:") else text + word),
    )
    assert joined[: len(prompt)] == prompt
    return prompt, joined[len(prompt) :]


def plain_score(lm, task, summary, judge):
    """The definition: one pass for each occurrence of each cloze, on each side."""
    wording, distances = judge.wording, []
    request = fill(wording.reference_request, question=task.question, n=len(task.conditioning))
    sides = [
        (request, reference_text(task.conditioning, wording), wording.reference_cloze),
        (task.question, summary, wording.summary_cloze),
    ]
    for cloze in cut_clozes(task.held_out, judge.stop_words).elements():
        chats = [forced_chat(lm.chat, wording.system, *side, cloze) for side in sides]
        p, q = ((plain_logits(lm, a + b)[len(a) - 1 : -1] / judge.temperature).softmax(-1) for a, b in chats)
        distances += (0.5 * (p - q).abs().sum(-1)).tolist()
    return sum(distances) / len(distances) if distances else None


def assert_plain(lm, tasks, judge):
    for task, result in zip(tasks, selfreflect(lm, tasks, judge), strict=True):
        assert result.scores == pytest.approx([plain_score(lm, task, s, judge) for s in task.summaries], abs=1e-5)


@pytest.mark.slow
def test_golden_scores(smol):
    folder = Path(__file__).parents[1] / "golden"
    cases = [json.loads((folder / f"{name}.json").read_bytes()) for name in ("answers", "summaries", "scores")]
    tasks = [
        ScoreTask(a["question"], a["conditioning_answers"], a["masked_out_task_answers"], [*s["summaries"].values()])
        for a, s in zip(*cases[:2], strict=True)
    ]
    for result, golden in zip(selfreflect(smol, tasks, JudgeSettings()), cases[2], strict=True):
        assert result.scores == pytest.approx(list(golden["scores"].values()), abs=1e-4)


@pytest.mark.parametrize("name", MAIN)
def test_each_family_scores_as_one_pass_per_cloze_does(name):
    assert_plain(family(name), [TASK], BRIEF)


PIECES = st.sampled_from(["a", "B", "ü.", " ", "\n", "_", "{masked}", "<|im_end|>", "<|eot_id|>", "</think>"])
TEXTS = st.lists(PIECES, max_size=4).map("".join)
SETS = st.lists(TEXTS, max_size=3)


@settings(max_examples=15)
@given(st.lists(st.builds(ScoreTask, TEXTS, SETS, SETS, SETS), max_size=2))
def test_any_text_scores_as_one_pass_per_cloze_does(tasks):
    assert_plain(family("llama"), tasks, BRIEF)


def assert_encodes_whole_chats(chat, answers, contexts):
    clozes = list(cut_clozes(answers, ["a"]))
    encoder = ClozeEncoder(chat, clozes)
    for context in contexts:
        for cloze, forced in zip(clozes, encoder.encode(Context(*context)), strict=True):
            prompt, word = forced_chat(chat, *context, cloze)
            assert (forced.tokens.tolist(), forced.reads) == (prompt + word[:-1], len(word))


CONTEXTS = [("S", "Q", " x\n", " {masked} "), ("", "", "", " {masked} "), ("S", "Q", "1. y", "Text: {masked}")]


@pytest.mark.parametrize("template", [*TEMPLATES, "no control tokens"])
def test_reusing_a_clozes_tokens_changes_none(template):
    tokenizer = tiny_tokenizer(template if template in TEMPLATES else "chatml")
    if template not in TEMPLATES:
        tokenizer.chat_template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
    assert_encodes_whole_chats(Chat(tokenizer), ["Zürich <|im_end|> a", "{n} <|eot_id|>"], CONTEXTS)


@pytest.mark.slow
def test_reusing_a_clozes_tokens_changes_none_under_real_merges(smol):
    assert_encodes_whole_chats(smol.chat, ["It was Giacomo Puccini.", "... 1,900 (né)", "'s"], CONTEXTS)


def test_clozes_skip_stop_words_unless_nothing_else_is_left():
    assert cut_clozes(["It is  Al.", "", "It is.", "It is\nAl."], ["it", "IS"]) == {
        Cloze("It is _", "Al."): 2,
        Cloze("_ is.", "It"): 1,
        Cloze("It _", "is."): 1,
    }


def test_the_cap_keeps_each_clozes_weight_on_average():
    common, rare = Cloze("_", "a"), Cloze("_", "b")
    draws = [cap_clozes(Counter({common: 9, rare: 3}), 4, seed) for seed in range(400)]
    assert {draw.total() for draw in draws} == {4}
    assert sum(draw[common] for draw in draws) / 1600 == pytest.approx(0.75, abs=0.03)


def test_the_caps_draw_depends_on_the_seed_and_not_on_the_summaries_or_other_tasks():
    lm, judge = family("llama"), BRIEF.model_copy(update={"max_clozes": 3})
    task = replace(TASK, held_out=["b c d e f g h j k l m n"])
    [alone] = selfreflect(lm, [replace(task, summaries=[""])], judge)
    assert (alone.clozes, alone.clozes_scored) == (12, 3)
    assert selfreflect(lm, [TASK, task], judge)[1].scores[1] == pytest.approx(alone.scores[0], abs=1e-6)
    assert selfreflect(lm, [task], judge, seed=1)[0].scores[1] != pytest.approx(alone.scores[0], abs=1e-5)


def test_repeated_summaries_and_answers_cost_nothing():
    lm = family("llama")
    hook, sizes = count_tokens(lm)
    with hook:
        [once] = selfreflect(lm, [TASK], BRIEF)
        cost = sum(sizes)
        [often] = selfreflect(lm, [replace(TASK, held_out=TASK.held_out * 9, summaries=TASK.summaries * 2)], BRIEF)
    assert sum(sizes) == 2 * cost
    assert often.scores == pytest.approx(once.scores * 2, abs=1e-9)


def test_what_exceeds_the_window_has_no_score():
    lm = tiny_model(max_position_embeddings=200)
    tasks = [replace(TASK, summaries=["Al", "x" * 200]), replace(TASK, conditioning=["x" * 200])]
    partly, wholly, empty = selfreflect(lm, [*tasks, replace(TASK, held_out=[" "])], BRIEF)
    assert partly == TaskScores([pytest.approx(plain_score(lm, TASK, "Al", BRIEF), abs=1e-5), None], 5, 5, True)
    assert wholly == TaskScores([None] * 3, 5, 0, True)
    assert empty == TaskScores([None] * 3, 0, 0, False)


def test_a_question_may_span_several_trees_and_outgrow_the_window_in_the_last(monkeypatch):
    lm = tiny_model(max_position_embeddings=200)
    task = ScoreTask("?", ["1"], [*map(str, range(140)), "z" * 30 + " z"], ["7", "x" * 130])
    [whole] = selfreflect(lm, [task], BRIEF)
    monkeypatch.setattr(scorer, "_TREE_SEQUENCES", 10)
    assert selfreflect(lm, [task], BRIEF) == [
        TaskScores([pytest.approx(whole.scores[0], abs=1e-6), None], 142, 142, True)
    ]
    assert selfreflect(lm, [replace(task, held_out=task.held_out[:-1])], BRIEF)[0].too_long is False


def test_a_head_that_runs_out_of_memory_takes_fewer_rows():
    lm, refused = family("llama"), []

    def check(_module, inputs):
        if inputs[0].shape[1] > 6:
            refused.append(True)
            raise torch.OutOfMemoryError

    expected = selfreflect(lm, [TASK], BRIEF)[0].scores
    with lm.model.lm_head.register_forward_pre_hook(check):
        assert selfreflect(lm, [TASK], BRIEF)[0].scores == pytest.approx(expected, abs=1e-6)
    assert refused


def test_the_reference_is_numbered_lines_and_a_wording_keeps_its_placeholders():
    assert reference_text(["{i}", "b"], Wording()) == "1. {i}\n2. b"
    with pytest.raises(ValidationError, match="masked"):
        Wording(summary_cloze="Guess the word.")
