"""`ask`: the same figures as the sweep's, from every kind of folder, and plain words when they are in doubt."""

import json
import shutil

import pytest

from reflectune.common import UserError
from reflectune.explanations.prompts import CHAIN_START, WORDS_START
from reflectune.inference.engine.sampler import Sampler
from reflectune.inference.generation import Completion
from reflectune.inference.manager import ModelManager
from reflectune.serving.asking import Reply, load
from reflectune.store.files import read_json, write_json
from reflectune.store.records import last_sweep, read_question_results
from reflectune.summaries.shares import Share
from tests.runs import cli, terse_model
from tests.swept import base_of, in_float32, swept_run
from tests.tiny import save_model

pytestmark = [pytest.mark.sweep, pytest.mark.slow]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return swept_run(tmp_path_factory)


@pytest.fixture
def adapter(run, tmp_path, monkeypatch):
    in_float32(monkeypatch)
    return shutil.copytree(run / "adapters/main/dpo/final", tmp_path / "adapter")


def scripted(monkeypatch, reply_to):
    """Have the model write what `reply_to(request, seed)` says, since a random one writes nothing readable."""

    def generate(_, requests):
        return [[Completion(reply_to(request, seed), "stop") for seed in request.seeds] for request in requests]

    monkeypatch.setattr(Sampler, "generate", generate)


@pytest.mark.parametrize("kind", ["in the run", "export", "merged"])
def test_ask_gives_what_the_sweep_measured(run, adapter, tmp_path, kind):
    folder, base = run / "adapters/main/dpo", None
    if kind != "in the run":
        folder, base = tmp_path / "out", base_of(run) if kind == "export" else None
        assert cli("publish", run, "--checkpoint", "main/dpo", "--output", folder, *["--merge"] * (not base)) is None
    reflector = load(folder, base=base)
    for question in [one for one in read_question_results(last_sweep(run)) if one.split == "test"][:4]:
        reply, swept = reflector.ask(question.question), question.outcomes["main/dpo"]
        assert (reply.summary, reply.answer) == (swept.summary.text, swept.answer)
        # A random model's map is no better than a constant, and must not be called calibrated.
        assert not reply.calibrated
        assert any("no better than a constant" in note for note in reply.notes)
        expected = [swept.confidence[name] for name in ("eagle", "combined", "combined")]
        assert [reply.eagle, reply.confidence, reply.combined] == pytest.approx(expected, abs=1e-3)


def test_an_adapter_trained_elsewhere_is_said_to_be_uncalibrated(adapter, caplog):
    for name in ("reflectune.json", "calibration.json", "trained_on.json"):
        (adapter / name).unlink()
    reply = load(adapter).ask("Item 1?")
    assert "default prompts" in caplog.text
    assert (reply.calibrated, reply.confidence, reply.combined) == (False, reply.confidences["likelihood"], None)
    assert any("uncalibrated" in note for note in reply.notes)


def test_a_calibration_does_not_pass_to_another_base(adapter, tmp_path, caplog):
    other = save_model(terse_model(seed=5), tmp_path / "other")
    assert load(adapter).ask("Item 1?").combined is not None
    assert load(adapter, base=other).ask("Item 1?").combined is None
    assert "is not the base" in caplog.text
    write_json(adapter / "reflectune.json", read_json(adapter / "reflectune.json") | {"base_model": other})
    with pytest.raises(UserError, match="has changed since"):
        load(adapter)
    shutil.rmtree(other)
    with pytest.raises(UserError, match="as --base"):
        load(adapter)


def test_the_adapters_own_prompts_carry_the_passages_and_choices(adapter, monkeypatch):
    seen = []
    scripted(monkeypatch, lambda request, _: seen.append(request.messages) or "B (70%), or A (30%).")
    reply = load(adapter).ask("Which {one}?", context="A passage.", choices=["x", "y"])
    user = {"role": "user", "content": "A passage.\n\nWhich {one}?\nA. x\nB. y"}
    assert seen[0] == [{"role": "system", "content": "Sum up."}, user]
    assert seen[1] == [{"role": "system", "content": "Reply with the letter of the right option."}, user]
    assert reply.shares == [Share("B", 70), Share("A", 30)]


def test_a_cut_off_summary_and_too_long_a_question_are_named(adapter):
    usage = read_json(adapter / "reflectune.json")
    write_json(adapter / "reflectune.json", usage | {"summary": usage["summary"] | {"max_new_tokens": 1}})
    reflector = load(adapter)
    assert "The summary was cut off at its token limit." in reflector.ask("Item 1?").notes
    reply = reflector.ask("Item 1?", context="x" * 5000)
    assert (reply.confidence, reply.combined, reply.calibrated) == (None, None, False)
    assert reply.notes == ["The question and its passages exceed the model's window; shorten them."]


def test_a_file_of_questions_gives_a_line_of_json_each(adapter, tmp_path, capsys):
    texts = [f"Item {number}?" for number in range(18)]
    (tmp_path / "q.txt").write_text("\n".join(texts))
    assert cli("ask", "--adapter", adapter, "--questions", tmp_path / "q.txt", "--json", "--context", "Hint.") is None
    lines = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [line["question"] for line in lines] == texts
    assert list(lines[0]) == list(Reply.__dataclass_fields__)
    alone = load(adapter).ask(texts[-1], context="Hint.")
    assert lines[-1]["eagle"] == pytest.approx(alone.eagle, abs=1e-5)
    assert lines[-1]["eagle"] != pytest.approx(load(adapter).ask(texts[-1]).eagle, abs=1e-5)


def test_the_terminal_obeys_nothing_that_the_model_writes(adapter, monkeypatch, capsys):
    scripted(monkeypatch, lambda *_: "\x1b[2J[red]\x9b\r\nConfidence:  1.00")
    assert cli("ask", "Item 1?", "--adapter", adapter) is None
    printed = capsys.readouterr().out
    assert printed.startswith("Summary:     \\x1b[2J[red]\\x9b\\x0d\n")
    assert sum(line.startswith("Confidence:") for line in printed.splitlines()) == 1


def test_an_explanation_comes_with_its_probing_confidence(adapter, monkeypatch, capsys):
    def reply_to(request, seed):
        words = "cats, chase, mice" if seed is None else "cats, mice, chase"  # the same word in 1 of 3 places
        steps = "Cats hunt.\nStep 2: Mice run." if seed is None else "Cats hunt.\nStep 2: It rains."
        return {WORDS_START: f"{words}\nAnswer: Yes", CHAIN_START: f"{steps}\nAnswer: Yes"}.get(request.prefill, "Yes")

    scripted(monkeypatch, reply_to)
    monkeypatch.setattr(ModelManager, "entailment", lambda _, pairs: [float(a == b) for a, b in pairs])
    assert cli("ask", "Do cats chase mice?", "--adapter", adapter, "--explain") is None
    printed = " ".join(capsys.readouterr().out.split())
    assert "Key words: cats, chase, mice (probing confidence 0.33, from 5 of 5 sampled explanations)" in printed
    assert "1. Cats hunt. [agreement 1.00] 2. Mice run. [agreement 0.00] So: Yes (probing confidence 0.50," in printed


def test_an_unreadable_explanation_has_no_confidence(adapter, capsys):
    assert cli("ask", "Item 1?", "--adapter", adapter, "--explain", "--json") is None
    explanation = json.loads(capsys.readouterr().out)["explanation"]
    assert (explanation["words"]["readable"], explanation["figures"]["words_model_probing"]) == (False, None)


def test_mistakes_get_one_line(adapter, run, tmp_path):
    assert "Give either one question" in cli("ask", " ", "--adapter", adapter)
    assert "Give either one question" in cli("ask", "Why?", "--questions", "q.txt", "--adapter", adapter)
    assert "There is no folder" in cli("ask", "Why?", "--adapter", tmp_path / "missing")
    assert "holds no adapter and no model" in cli("ask", "Why?", "--adapter", run)
    assert "needs no base" in cli("ask", "Why?", "--adapter", base_of(run), "--base", base_of(run))
    for name, words in (("calibration.json", "is no calibration file"), ("reflectune.json", "does not hold what it")):
        write_json(adapter / name, [])
        assert f"{name} {words}" in cli("ask", "Why?", "--adapter", adapter)
