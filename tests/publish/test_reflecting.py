"""An adapter that reflects: the sweep, `ask`, `serve` and an export's script all give the same summary."""

import re
import runpy
import shlex
import shutil
import sys
from types import SimpleNamespace

import pytest
from safetensors.torch import load_file, save_file

from reflectune.data.question import Question
from reflectune.inference.engine.decoding import StopRules
from reflectune.inference.engine.reflection import Layout
from reflectune.inference.generation import Completion, Listed
from reflectune.publish.card import EXAMPLE_QUESTION
from reflectune.publish.export import _write_script
from reflectune.serving.asking import load
from reflectune.settings.stages import AnswerPrompt, SummaryPrompt
from reflectune.store.checkpoints import AdapterMetadata
from reflectune.store.files import read_json, write_json
from reflectune.store.records import last_sweep, read_question_results
from reflectune.summaries.one_pass import summary_of_reflection, summary_request
from tests.llama import llama_server, needs_llama_server
from tests.publish.cards import commands, output_of
from tests.runs import brief_model, cli, exact_recipe
from tests.serving.test_server import chat, serving
from tests.swept import base_of
from tests.tiny import save_model, tiny_model

pytestmark = [pytest.mark.sweep, pytest.mark.slow]

QUESTIONS = ["What is item 3?", "What is item 40?", "Why <|im_end|> (not)?", "Où?", "x"]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Trained long enough to write the punctuation. `weak` is a fraction of that adapter, and breaks it.

    `whole` is that adapter too, asked as one that reflects on a whole reply.
    """
    folder = tmp_path_factory.mktemp("reflecting")
    recipe = exact_recipe(
        folder,
        stages=["sample", "summarize", "sft", "sweep"],
        sample={"max_new_tokens": 4, "instruction": "Say."},
        lora={"r": 16, "lora_alpha": 32},
        sft={"num_train_epochs": 30, "learning_rate": 5e-3, "save_steps": 1000},
        sweep={"columns": ["shares"]},
    )
    lm = brief_model()  # llama-server fails on a reply that is no UTF-8, so keep the model to ASCII
    lm.model.lm_head.weight.data[[not lm.chat.tokenizer.decode(token).isascii() for token in range(258)]] = 0
    lm.model.lm_head.weight.data[lm.chat.tokenize("0123456789"), 2] = 3  # so that all digits can become likely at once
    save_model(lm, folder / "policy")
    (folder / "q.jsonl").rename(folder / "ACME-clients.jsonl")
    assert cli("run", "--config", recipe, "--questions.source", folder / "ACME-clients.jsonl") is None
    weak = shutil.copytree(folder / "run/adapters/main/sft/final", folder / "weak") / "adapter_model.safetensors"
    save_file({name: 0.6 * one if "lora_B" in name else one for name, one in load_file(weak).items()}, weak)
    whole = shutil.copytree(folder / "run/adapters/main/sft/final", folder / "whole") / "reflectune.json"
    write_json(whole, read_json(whole) | {"summary": read_json(whole)["summary"] | {"finals": True}})
    return folder / "run"


@pytest.fixture(scope="module")
def reflector(run):
    return load(run / "adapters/main/sft", dtype="float32")


def exported(run, folder, checkpoint, *options):
    """Return the export's script, and the adapter that it came from."""
    adapter = run / "adapters" / checkpoint if "/" in checkpoint else run.parent / checkpoint
    assert cli("publish", run, "--checkpoint", adapter, "--output", folder, *options) is None
    return runpy.run_path(str(folder / "reflect.py")), load(adapter, dtype="float32")


def assert_same(script, model, reflector, tolerance):
    """Return a server's calls for each question."""
    calls = []
    for question, reply in zip(QUESTIONS, reflector.ask_many(QUESTIONS), strict=True):
        answer, listed = script["reflect"](model, question)
        assert (answer, script["summary"](listed)) == (reply.answer, reply.summary)
        stated = [(name, pytest.approx(percent, abs=tolerance)) for name, percent in script["shares"](listed)]
        assert stated == [(one.answer, one.percent) for one in reply.shares]
        calls.append(getattr(model, "calls", 0))
    return calls


def printed(reflector, checkpoint):
    reply = reflector.ask(EXAMPLE_QUESTION)
    return f"{reply.answer}\n\n{reply.summary}\n" if checkpoint == "whole" else f"{reply.summary}\n"


def test_ask_and_serve_give_the_sweeps_summary_in_whole_percents(run, reflector, capsys):
    swept = {one.question: one.outcomes["main/sft"].summary for one in read_question_results(last_sweep(run))}
    replies = reflector.ask_many(list(swept))
    assert any(len(one.shares) > 1 for one in replies)
    with serving(reflector) as client:
        for reply, summary in zip(replies, swept.values(), strict=True):
            assert reply.summary == summary.text == chat(client, reply.question).reflectune["summary"]
            assert [one.percent for one in reply.shares] == pytest.approx(
                [one.percent for one in summary.stated], abs=1e-2
            )
            assert re.fullmatch(r"(\w+ \((<1|[1-9]\d*)%\)(, or )?)+(something else)?\.", reply.summary)
            assert (reply.method, reply.confidence) == ("likelihood", reply.confidences["likelihood"])
    capsys.readouterr()
    assert cli("ask", replies[0].question, "--adapter", run / "adapters/main/sft", "--dtype", "float32") is None
    assert f"Summary:     {replies[0].summary}\n" in capsys.readouterr().out


def test_a_reflection_fits_exactly_where_the_count_of_its_tokens_says(run, tmp_path):
    base = shutil.copytree(base_of(run), tmp_path / "base")
    write_json(base / "config.json", read_json(base / "config.json") | {"max_position_embeddings": 200})
    reflector = load(run / "adapters/main/sft", base=base, dtype="float32", max_new_tokens=1)
    _, needed = reflector.count_tokens(reflector.query(Question("?")))
    fitting, longer = (reflector.ask("?" * (size + 1 - needed), outputs=["summary"]) for size in (200, 201))
    assert (bool(fitting.shares), longer.shares) == (True, None)


@pytest.mark.parametrize(("checkpoint", "options"), [("whole", []), ("weak", []), ("main/sft", ["--merge"])])
def test_the_script_with_transformers_gives_what_ask_gives(run, tmp_path, monkeypatch, capsys, checkpoint, options):
    script, reflector = exported(run, tmp_path, checkpoint, *options)
    assert_same(script, script["Local"](None if options else base_of(run)), reflector, 0.01)
    command = re.search(r"^python (reflect\.py.*)", (tmp_path / "README.md").read_text(), re.MULTILINE)[1]
    monkeypatch.setattr(sys, "argv", shlex.split(command.replace("BASE_FOLDER", str(base_of(run)))))
    monkeypatch.chdir(tmp_path)
    expected = printed(load(tmp_path, base=None if options else base_of(run), dtype="float32"), checkpoint)
    capsys.readouterr()
    runpy.run_path("reflect.py", run_name="__main__")
    assert capsys.readouterr().out == expected


@needs_llama_server
@pytest.mark.parametrize(("checkpoint", "options"), [("main/sft", []), ("weak", ["--merge"]), ("whole", [])])
def test_the_cards_commands_for_llama_cpp_give_what_ask_gives(run, tmp_path, monkeypatch, checkpoint, options):
    script, reflector = exported(run, tmp_path, checkpoint, "--gguf", "float32", *options)
    (_, _, model, *flags), ask = commands(tmp_path, "llama-server")
    for heavy in ("torch", "transformers", "reflectune"):  # which a server's user need not have
        (tmp_path / f"{heavy}.py").write_text("raise ImportError")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with llama_server(tmp_path / model, *flags) as url:
        assert output_of(ask, tmp_path, url) == printed(reflector, checkpoint)
        calls = assert_same(script, script["Server"]("llama.cpp", url), reflector, 0.2)
    assert min(calls) == 2 if checkpoint == "main/sft" else max(calls) > 2


@needs_llama_server
def test_a_server_without_the_adapter_or_out_of_reach_gives_one_line_and_no_share(run, tmp_path):
    exported(run, tmp_path, "main/sft", "--gguf", "float32")
    _, ask = commands(tmp_path, "llama-server")
    with llama_server(tmp_path / "base.gguf") as url:
        assert output_of(ask, tmp_path, url) == "error: The server has no adapter; start it with --lora adapter.gguf.\n"
    assert re.fullmatch("error: .*refused.*\n", output_of(ask, tmp_path, url))


def test_the_card_asks_in_the_format_of_the_training_questions(run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run")
    manifest = read_json(copy / "manifest.json")
    manifest["variants"]["main"]["recipe"]["questions"]["format"] = "long"
    write_json(copy / "manifest.json", manifest)
    exported(copy, tmp_path / "out", "main/sft")
    asking = re.findall(r"^(?:python reflect.py|reflectune ask) .*", (tmp_path / "out/README.md").read_text(), re.M)
    assert len(asking) == 4 and all(" --format long" in one for one in asking)


@pytest.mark.parametrize("template", ["llama3", "qwen3", "no_system", "trl/deepseek_r1_distill"])
def test_the_script_reads_the_tokens_that_ask_reads_under_any_template(tmp_path, template):
    lm, question = tiny_model(template=template), "Why <|im_end|>?"
    prompt, rules = SummaryPrompt(answering=AnswerPrompt(examples=False), alternatives=2), StopRules(lm.chat, lm.model)
    usage = AdapterMetadata(base_model="b", base_revision="r", thinking=False, answer=prompt.answering, summary=prompt)
    lm.chat.tokenizer.save_pretrained(tmp_path)
    _write_script(tmp_path, SimpleNamespace(usage=usage, revision=None, merged=False), rules, "AutoModelForCausalLM")
    script, layout = runpy.run_path(str(tmp_path / "reflect.py")), Layout(rules)
    request = summary_request(Question(question, format="yes_no"), prompt, Completion("Oslo", "stop"))
    assert script["encode"](question, "yes_no") == lm.chat.encode(request.messages)
    assert script["encode"](question, "yes_no", "Oslo") == layout.answered(request)
    assert all(script["opening_of"](one) == layout.opening(one) for one in ("Oslo", "12 kg", "Ødegaard", ""))
    odd = [("A (5%)\nb", 0.004), ("x", 0.009), ("Something else", 0.97), ("", 0.5)]
    assert script["summary"](odd) == summary_of_reflection([Listed(*one, 0) for one in odd]).text


def test_the_export_keeps_the_bases_template_and_names_no_private_file(run, tmp_path):
    assert cli("publish", run, "--output", tmp_path) is None
    assert (tmp_path / "chat_template.jinja").read_text() == (base_of(run) / "chat_template.jinja").read_text()
    card = (tmp_path / "README.md").read_text()
    assert "generate(" not in card
    assert "private set 1" in card
    assert not [path.name for path in tmp_path.iterdir() if b"ACME" in path.read_bytes()]


def test_what_cannot_give_the_bases_answer_is_refused(run, tmp_path):
    odd = shutil.copytree(run / "adapters/main/sft/final", tmp_path / "odd")
    config, command = read_json(odd / "adapter_config.json"), ("publish", run, "--output", tmp_path / "out")
    write_json(odd / "adapter_config.json", config | {"alora_invocation_tokens": [1]})
    assert "activated LoRA" in cli(*command, "--checkpoint", odd)
    write_json(odd / "adapter_config.json", config | {"init_lora_weights": "olora"})
    for options in ([], ["--merge"]):
        assert "the base model's own answer" in cli(*command, "--checkpoint", odd, *options)
