"""`reflectune confidence`, and the same from Python, against plain passes and hand arithmetic."""

import json
import math
from collections import Counter

import numpy as np
import pytest
import torch
from scipy.stats import entropy

from reflectune.api import eagle_confidence
from reflectune.common import UserError
from reflectune.inference.manager import LocalBackend
from reflectune.publish.export import write_gguf
from reflectune.serving.rating import load_rater
from reflectune.settings.stages import ESTIMATORS
from tests.families import plain_logits
from tests.launching import Forked
from tests.llama import llama_server, needs_llama_server
from tests.runs import brief_model, cli
from tests.tiny import save_model

SHORT = ("--confidence.eagle.examples", "[]", "--confidence.eagle.system", "Rate.", "--confidence.p_true_system", "So?")
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "One?"},
    {"role": "assistant", "content": "a"},
    {"role": "user", "content": "Read.\n\nTwo?"},
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(brief_model(), tmp_path_factory.mktemp("model"))


def labelled(count):
    """An answer is right where it ends in a, which the state at its last token knows."""
    return [{"id": f"q{n}", "question": f"{n}?", "response": "ab"[n % 2], "correct": n % 2 == 0} for n in range(count)]


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def without_provenance(line):
    return {name: value for name, value in line.items() if not name.endswith(("_digest", "conditions"))}


def rate(model, folder, rows, *options):
    """Return the command's lines, or its error."""
    files = ("--answers", write(folder / "log.jsonl", rows), "--output", folder / "out.jsonl")
    return cli("confidence", "--model", model, *files, "--dtype", "float32", *options) or read(folder / "out.jsonl")


def test_likelihood_is_read_under_the_rows_own_messages_in_either_layout(model, tmp_path):
    rows = [
        {"id": 7, "messages": [*CHAT, {"role": "assistant", "content": "bc"}], "correct": False},
        {"system": "Be brief.", "history": CHAT[1:3], "context": "Read.", "question": "Two?", "response": "bc"},
        {"id": "empty", "question": "Two?", "response": " "},
        {"id": "long", "question": "Why? " * 2000, "response": "a"},
    ]
    lines = rate(model, tmp_path, rows, "--confidences", "[likelihood, sequence_probability, eagle]", *SHORT)
    lines = [*map(without_provenance, lines)]
    lm = brief_model()
    asked, said = lm.chat.encode(CHAT), lm.chat.tokenize("bc")
    total = plain_logits(lm, asked + said).log_softmax(-1)[len(asked) - 1 : -1][range(2), said].sum().item()
    expected = {"likelihood": math.exp(total / 2), "sequence_probability": math.exp(total), "eagle": lines[0]["eagle"]}
    assert lines[0] == pytest.approx({"id": 7, "correct": False, **expected}, rel=1e-3)
    assert lines[1] == pytest.approx({"id": 2, **expected}, rel=1e-3)
    assert lines[2:] == [{"id": name, **dict.fromkeys(expected)} for name in ("empty", "long")]
    in_python = load_rater(model, ["likelihood"], dtype="float32").rate(rows)
    assert [row["likelihood"] for row in in_python] == pytest.approx([row["likelihood"] for row in lines], abs=1e-5)


def test_every_registered_confidence_rates_a_log_and_its_calibration_applies(model, tmp_path):
    rows = labelled(60)
    options = ("--max-new-tokens", 4, "--samples", 4, "--confidence.answer_floor", 0.1, *SHORT)
    names = sorted(set(ESTIMATORS.names) - {"stated", "adapter_eagle"})
    lines = rate(model, tmp_path, rows, "--confidences", ",".join(names), *options)
    assert all(0 <= line[name] <= 1 for line in lines for name in names)
    assert all((line["probe"] > 0.5) == line["correct"] for line in lines)

    write(tmp_path / "out.jsonl", lines[::-1])
    saved = tmp_path / "calibration.json"
    assert cli("calibrate", tmp_path / "out.jsonl", "--output", saved, "--risk", 0.4, "--confidences", "probe") is None
    fresh = [{"question": f"New {n}?", "response": answer} for n, answer in enumerate(["a", "b", ""])]
    right, wrong, empty = rate(model, tmp_path, fresh, "--calibration", saved)
    assert right["confidence"] > 0.8 > 0.2 > wrong["confidence"]
    assert [(one["calibrated"], one["abstain"]) for one in (wrong, empty)] == [(True, True), (False, True)]
    (unreadable,) = rate(model, tmp_path, fresh[:1], "--confidences", "[stated]")
    assert without_provenance(unreadable) == {"id": 1, "stated": None}


def test_the_probe_reads_the_answers_last_token_and_never_a_rows_own_label(model, tmp_path):
    rows = labelled(30)
    before = rate(model, tmp_path, rows, "--confidences", "[probe]", "--confidence.probe_layer", 2)
    lm = brief_model()
    tokens = lm.chat.encode([{"role": "user", "content": "0?"}]) + lm.chat.tokenize("a")
    with torch.no_grad(), np.load(tmp_path / "out.jsonl.cache" / "probe.npz") as stored:
        expected = lm.model.model(torch.tensor([tokens])).last_hidden_state[0, -1]
        np.testing.assert_allclose(stored["features"][0], expected, atol=1e-3)
    assert all((line["probe"] > 0.5) == line["correct"] for line in before)
    assert "at least 20 rows with `correct`" in rate(model, tmp_path, rows[:10], "--confidences", "[probe]")


def test_the_entropies_are_those_of_the_samples_and_of_the_models_distribution(model, tmp_path):
    options = ("--samples", 1000, "--max-new-tokens", 12, "--confidence.answer_floor", 0.005)
    names = "[semantic_entropy, answer_entropy, self_consistency]"
    (line,) = rate(model, tmp_path, [{"question": "0?", "response": "b"}], "--confidences", names, *options)
    (record,) = read(next(tmp_path.glob("out.jsonl.cache/samples-*/records.jsonl")))
    counts = Counter(sample["text"] for sample in record["samples"])
    assert line["self_consistency"] == pytest.approx(counts["b"] / 1000, abs=0.01)
    assert -math.log(line["semantic_entropy"]) == pytest.approx(entropy(list(counts.values())), abs=0.1)
    (record,) = read(next(tmp_path.glob("out.jsonl.cache/enumeration-*/records.jsonl")))
    likely = {one["text"]: one["probability"] for one in record["enumeration"]["answers"] if one["text"]}
    assert likely["b"] == pytest.approx(counts["b"] / 1000, abs=0.04)
    known = -sum(probability * math.log(probability) for probability in likely.values())
    assert -math.log(line["answer_entropy"]) == pytest.approx(known + (1 - sum(likely.values())) * math.log(200))


def test_a_stopped_run_resumes_and_only_a_changed_answer_is_rated_again(model, tmp_path, monkeypatch):
    rows, seen, real = labelled(6), [], LocalBackend.logprobs

    def stopping(self, prompts, answers):
        if len(seen) == 4 and stop:
            raise KeyboardInterrupt
        seen.extend(answers)
        return real(self, prompts, answers)

    monkeypatch.setattr(LocalBackend, "logprobs", stopping)
    options, stop = ("--confidences", "[likelihood]", "--batch-size", 2), True
    assert rate(model, tmp_path, rows, *options) == 130
    stop = False
    first = rate(model, tmp_path, rows, *options)
    assert len(seen) == 6
    rows[3]["response"] = "ccd"
    second = rate(model, tmp_path, rows, *options)
    assert seen[6:] == ["ccd"]
    assert [a == b for a, b in zip(first, second, strict=True)] == [True, True, True, False, True, True]


@pytest.mark.slow
def test_two_processes_share_the_rows_and_write_what_one_does(model, tmp_path):
    options = ("--confidences", "[likelihood, self_consistency]", "--batch-size", 2, "--max-new-tokens", 4)
    alone = rate(model, tmp_path, labelled(7), *options)
    files = ("--answers", tmp_path / "log.jsonl", "--output", tmp_path / "two.jsonl")
    Forked("confidence", "--model", model, *files, "--dtype", "float32", *options, processes=2).succeed()
    assert read(tmp_path / "two.jsonl") == alone
    assert len(read(next(tmp_path.glob("two.jsonl.cache/likelihood-*/records.jsonl")))) == 7


@pytest.mark.slow
@needs_llama_server
def test_a_real_server_gives_the_local_likelihood_and_p_true_and_no_weights_are_loaded(model, tmp_path, monkeypatch):
    lm, rows = brief_model(), labelled(2)
    options = (
        "--confidences",
        "[likelihood, p_true, self_consistency]",
        "--samples",
        40,
        "--max-new-tokens",
        4,
        *SHORT,
    )
    local = rate(model, tmp_path, rows, *options)
    monkeypatch.setattr("reflectune.inference.loading.load_model", None)
    with llama_server(write_gguf(lm.model, lm.chat.tokenizer, tmp_path / "m.gguf", "float32")) as url:
        server = ("--server", f"{url}/v1", "--server.kind", "llama.cpp", "--server.api_key_env", "UNSET")
        served = rate(model, tmp_path, rows, *options, *server)
        assert "cannot give eagle" in rate(model, tmp_path, rows, "--confidences", "[eagle]", *server)
    for ours, theirs in zip(served, local, strict=True):
        assert ours.pop("self_consistency") == pytest.approx(theirs.pop("self_consistency"), abs=0.3)
        assert without_provenance(ours) == pytest.approx(without_provenance(theirs), abs=2e-3)


def test_a_plugin_is_run_once_for_each_source_and_a_class_gets_the_backend(model, tmp_path):
    source = """
def length(question, answer):
    with open(__file__ + ".calls", "a") as calls:
        calls.write(".")
    return len(question) / 10

class FirstToken:
    needs = {"logprobs"}

    def estimate(self, items, backend):
        chats = [[{"role": "user", "content": question.text}] for question, _ in items]
        return [2.718281828 ** row[0] for row in backend.logprobs(chats, [answer for _, answer in items])]
"""
    plugin = tmp_path / "Mine.py"
    plugin.write_text(source)
    names = ("--confidences", f'[likelihood, "{plugin}:length", {plugin}:FirstToken]')
    for _ in range(2):
        (line,) = rate(model, tmp_path, labelled(1), *names)
    assert (line[f"{plugin}:length"], line[f"{plugin}:FirstToken"]) == pytest.approx((0.2, line["likelihood"]))
    assert (tmp_path / "Mine.py.calls").read_text() == "."
    plugin.write_text(source.replace("/ 10", "/ 4"))
    assert rate(model, tmp_path, labelled(1), *names)[0][f"{plugin}:length"] == 0.5
    for wrong, cause in (("* 10", "gave 20"), ("/ 0", "ZeroDivisionError"), ("* float('nan')", "gave nan")):
        plugin.write_text(source.replace("/ 10", wrong))
        assert cause in rate(model, tmp_path, labelled(1), *names)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"question": "Why?", "answer": "the accepted one"}, "no answer to rate"),
        ({"response": "a"}, "no question"),
        ({"messages": CHAT}, "no answer to rate"),
        ({"messages": CHAT[:3], "response": "b"}, "the response is another"),
        ({"question": "Why?", "response": ["a"]}, "give text"),
        ({"question": "Why?", "response": "a", "history": "earlier"}, "is no list"),
        ({"question": "Why?", "response": "a", "correct": "maybe"}, "correct is 'maybe'"),
    ],
)
def test_a_bad_row_is_named_before_any_model_is_looked_for(tmp_path, row, cause):
    error = rate("no/model", tmp_path, [*labelled(1), row])
    assert cause in error
    assert "log.jsonl, line 2" in error


def test_the_log_is_never_overwritten_and_an_unknown_name_is_refused(tmp_path):
    log = write(tmp_path / "log.jsonl", labelled(1))
    assert "cannot be" in cli("confidence", "--model", "m", "--answers", log, "--output", log)
    assert "Unknown confidence 'egale'" in rate("m", tmp_path, labelled(1), "--confidences", "[egale]")
    assert "confidence.model" in rate("m", tmp_path, labelled(1), "--confidence.model", "x")


def test_eagle_confidence_reads_mappings_and_refuses_what_is_no_pair(model):
    rows = [("Peru?", "Lima"), {"question": "Peru?", "answer": "Lima"}, ("question", "answer"), ("Peru?", "")]
    pair, mapping, keys, empty = eagle_confidence(rows, model, dtype="float32", examples=[])
    assert pair == mapping != keys
    assert [empty] == eagle_confidence([("Peru?", None)], model) == [None]
    for wrong in ([("Peru?", "Lima", "extra")], ["ab"], [{"prompt": "Peru?"}]):
        with pytest.raises(UserError, match="Row 1"):
            eagle_confidence(wrong, model)
