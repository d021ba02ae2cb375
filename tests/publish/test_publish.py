"""Exports, their model cards, and uploads through the real client to a stand-in Hub."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from functools import partial
from itertools import pairwise
from pathlib import Path

import pytest
import torch
from huggingface_hub import HfApi, ModelCard
from markdown_it import MarkdownIt
from openai import OpenAI
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoProcessor, Gemma3Config, Gemma3ForConditionalGeneration

from reflectune.inference.chat import Chat
from reflectune.publish.card import EXAMPLE_QUESTION
from reflectune.report.tables import interval, markdown_text
from reflectune.serving.asking import load
from reflectune.store.checkpoints import scrubbed
from reflectune.store.files import read_json, write_json
from reflectune.store.records import last_sweep, read_results
from tests.hub import TOKEN, stand_in_hub
from tests.llama import llama_server, needs_llama_server
from tests.publish.cards import commands, output_of
from tests.runs import cli, exact_recipe, tiny_recipe
from tests.swept import SET_NAME, base_of, in_float32, swept_run
from tests.tiny import TEMPLATES, tiny_model, tiny_tokenizer

pytestmark = [pytest.mark.sweep, pytest.mark.slow]


@pytest.fixture
def run(tmp_path_factory, monkeypatch):
    in_float32(monkeypatch)
    return swept_run(tmp_path_factory)


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with stand_in_hub(monkeypatch, tmp_path / "hf") as started:
        yield started


def test_a_client_that_was_made_beside_the_stand_in_outlives_it(tmp_path):
    usual = HfApi().endpoint
    with pytest.MonkeyPatch.context() as patch, stand_in_hub(patch, tmp_path) as hub:
        client = HfApi()
        assert client.endpoint == hub.url
    assert client.endpoint == usual


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def exported(run, *options):
    output = run.parent / f"export{len(list(run.parent.iterdir()))}"
    assert cli("publish", run, "--output", output, *options) is None
    return output


def card_of(folder):
    return (folder / "README.md").read_text(encoding="utf-8")


def best_of(run):
    results = read_results(last_sweep(run))
    return results, run / next(one.folder for one in results.systems if one.name == results.best)


def with_its_base_on(hub, run):
    """Make the run one whose base came from the Hub, at a commit that `main` has left since."""
    files = files_of(base_of(run))
    commit = hub.add("maker/base", files)
    hub.add("maker/base", {"README.md": b"---\nlicense: mit\n---\nThe weights are gone."})
    for path in run.glob("adapters/*/*/*/reflectune.json"):
        write_json(path, read_json(path) | {"base_model": "maker/base", "base_revision": commit})
    manifest = read_json(run / "manifest.json")
    manifest["variants"]["main"]["recipe"]["policy"] |= {"model": "maker/base"}
    write_json(run / "manifest.json", manifest)
    return commit


def test_the_export_is_the_best_adapter_with_what_ask_needs_and_no_more(run, capsys):
    results, best = best_of(run)
    (best / "optimizer.pt").write_bytes(b"state")
    shutil.copytree(best, run / "ref")
    (run / "ref").rename(best / "ref")
    capsys.readouterr()
    assert cli("publish", run) is None
    files = files_of(Path(capsys.readouterr().out.strip()))
    assert files.pop("adapter_model.safetensors") == (best / "adapter_model.safetensors").read_bytes()
    assert files.pop("calibration.json") == (best / "calibration.json").read_bytes()
    prompts = {"prompt.json", "system_prompt.txt"}
    ours = {"README.md", "export.json", "reflectune.json", "trained_on.json", "adapter_config.json"}
    assert set(files) == ours | {"tokenizer.json", "tokenizer_config.json", "chat_template.jinja"} | prompts
    assert results.best in files["README.md"].decode()


@pytest.mark.parametrize("options", [[], ["--merge"], ["--base-id", "maker/base"]])
def test_no_local_path_or_token_is_exported(run, hub, tmp_path_factory, options):
    outside = shutil.copytree(run / "adapters/main/sft/final", run.parent / "my-secret-project" / "theirs")
    for name in ("trained_on.json", "reflectune.json"):  # as if trained elsewhere, so that a warning names it
        (outside / name).unlink()
    assert cli("sweep", run, "main/dpo", outside, "--sweep.columns", "[selfreflect]") is None
    for checkpoint in ("main/dpo", outside):
        folder = exported(run, "--checkpoint", checkpoint, *options)
        assert ("theirs does not list all its training data" in card_of(folder)) == (checkpoint == outside)
        assert ("trained with reflectune" in card_of(folder)) == (checkpoint == "main/dpo")
        for name, content in files_of(folder).items():
            for private in (str(tmp_path_factory.getbasetemp()), "swept/", "my-secret-project", TOKEN):
                assert private.encode() not in content, name
                assert markdown_text(private).encode() not in content, name


def test_the_card_names_a_plug_in_without_its_folder(run):
    path, results = last_sweep(run) / "results.json", read_json(last_sweep(run) / "results.json")
    renamed = json.dumps({part: results[part] for part in ("systems", "figures", "comparisons")})
    renamed = renamed.replace('"p_true', '"/home/secret/mine.py:sure').replace('"greedy"', '"secret/mine.py:plain"')
    write_json(path, results | json.loads(renamed) | {"warnings": ["Do not read /home/secret/mine.py:sure."]})
    card = card_of(exported(run))
    assert all(markdown_text(said) in card for said in ("mine.py:sure of base", "mine.py:plain"))
    assert "secret" not in card


def test_settings_lose_their_secrets_and_folders_but_not_their_prompts():
    settings = {
        "policy": {"model": "owner/name", "server": {"url": "http://user:word@host"}},
        "sets": [{"source": "private/q.csv", "grader": "~/code/mine.py:grade"}, {"source": "C:\\me\\q"}],
        "sft": {"hub_token": "secret", "logging_dir": "logs", "anything": "/home/me/x", "max_new_tokens": 3},
        "instruction": "/no_think Say yes/no.",
    }
    assert scrubbed(settings) == {
        "policy": {"model": "owner/name"},
        "sets": [{"source": "q.csv", "grader": "mine.py:grade"}, {"source": "q"}],
        "sft": {"anything": "x", "max_new_tokens": 3},
        "instruction": "/no_think Say yes/no.",
    }


def test_the_card_opens_with_the_verdict_and_has_intervals_in_text_and_metadata(run):
    results, _ = best_of(run)
    card = ModelCard(card_of(exported(run, "--base-id", "maker/base")))
    opening, gain = card.text.partition("## ")[0], results.figure(results.best, "neutral_gain")
    assert "beats the greedy" not in results.verdict  # a random model has nothing to boast of
    own = [line for line in results.warnings if not re.search("main/|base(?! model)", line) or results.best in line]
    assert all(markdown_text(line) in opening for line in (results.verdict, *own))
    assert f"| {interval(gain, 1000)} |" in card.text
    (listed,) = (one for one in card.data.eval_results if one.metric_type == "neutral_gain")
    assert (listed.metric_value, listed.metric_args) == (gain.value, {"low": gain.low, "high": gain.high, "n": gain.n})
    assert (card.data.base_model, card.data.license, listed.dataset_name) == ("maker/base", "cc-by-nc-4.0", SET_NAME)
    assert "learning_rate: 0.001" in card.text
    html = MarkdownIt().enable("table").render(card.text)
    assert "&lt;b&gt;[odd](x) | $set$" in html
    assert not re.search(r"<(b|a|img)\b", html)


def test_the_card_has_only_its_own_checkpoints_warnings(run):
    path, step = last_sweep(run) / "results.json", "main/sft/step-3"
    own = ["The judge is small.", "Of main/sft: odd.", f"Both {step}, main/sft."]
    own += ["Half of the base model's answers were cut off."]
    others = [f"Of {step}: odd.", "Nothing is fitted for main/dpo.", "Do not read these confidences of base: eagle."]
    write_json(path, read_json(path) | {"warnings": [*own, *others]})
    opening = ModelCard(card_of(exported(run, "--checkpoint", "main/sft"))).text.partition("## ")[0]
    assert re.findall(r"^- (.*)", opening, re.MULTILINE) == [*map(markdown_text, own)]
    systems = [one | {"answers_from_base": True} for one in read_json(path)["systems"]]
    write_json(path, read_json(path) | {"systems": systems})
    assert others[-1] in card_of(exported(run, "--checkpoint", "main/sft"))  # those confidences are then its own


def test_another_checkpoint_does_not_borrow_the_best_ones_verdict(run):
    results, _ = best_of(run)
    card = card_of(exported(run, "--checkpoint", results.runner_up))
    gain = interval(results.figure(results.runner_up, "neutral_gain"), 1000)
    assert re.search(rf"\*\*The sweep chose {results.best}, not this checkpoint\b.*{re.escape(gain)}", card)
    assert results.verdict.partition(". ")[0] in card  # what holds against the best is not kept from the others
    assert results.verdict not in card
    assert "Paired differences" not in card


def test_weights_that_the_sweep_has_not_seen_get_no_results(run):
    results, best = best_of(run)
    weights = load_file(best / "adapter_model.safetensors")
    save_file({name: 2 * weight for name, weight in weights.items()}, best / "adapter_model.safetensors")
    assert "has changed since the sweep" in cli("publish", run)
    card = ModelCard(card_of(exported(run, "--checkpoint", results.best)))
    assert "have not been evaluated" in card.text
    assert "## Results" not in card.text
    assert not card.data.eval_results


def test_the_card_does_not_give_a_later_recipe_as_the_adapters(run):
    assert cli("sweep", run, "--sweep.columns", "[accuracy]", "--sft.learning_rate", "0.5") is None
    card = card_of(exported(run, "--checkpoint", "main/sft"))
    assert "learning_rate: 0.001" in card
    assert "learning_rate: 0.5" not in card


def test_a_merged_export_computes_what_the_adapter_does(run):
    merged, tokens = exported(run, "--merge"), torch.arange(20)[None]
    base = AutoModelForCausalLM.from_pretrained(base_of(run))
    plain = base(tokens).logits
    adapted = PeftModel.from_pretrained(base, best_of(run)[1])(tokens).logits
    assert not torch.allclose(plain, adapted, atol=1e-3)
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained(merged)(tokens).logits, adapted, atol=1e-4, rtol=0)
    assert not list(merged.glob("adapter*"))


def test_only_an_untouched_export_is_overwritten(run):
    folder = exported(run)
    assert cli("publish", run, "--output", folder, "--merge") is None
    assert not (folder / "adapter_config.json").exists()
    (folder / "README.md").write_text("My own words.")
    (run.parent / "mine").mkdir()
    write_json(run.parent / "mine" / "export.json", ["another", "program's"])
    for output in (folder, run.parent / "mine", best_of(run)[1]):
        before = files_of(output)
        assert "is not overwritten" in cli("publish", run, "--output", output)
        assert files_of(output) == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--repo", "me/mine"], "give its Hub id as --base-id"),
        (["--repo", "a/b/c"], "OWNER/NAME"),
        (["--public"], "needs a repository"),
        (["--checkpoint", "main/grpo"], "There is no adapter main/grpo"),
        (["--checkpoint", "base"], "only adapters are exported"),
    ],
)
def test_a_mistake_gets_one_line_and_writes_nothing(run, hub, options, message):
    assert message in cli("publish", run, *options)
    assert not (run / "export").exists()
    assert not hub.repositories


def test_an_upload_is_private_and_can_be_repeated_after_a_failure(run, hub, capsys):
    command = ("publish", run, "--output", run.parent / "out", "--base-id", "maker/base", "--repo", "me/mine")
    hub.refuse_commits = True
    assert re.fullmatch(r"error: The upload to me/mine failed .* run the same command again\.", cli(*command))
    hub.refuse_commits = False
    capsys.readouterr()
    assert cli(*command) is None
    assert capsys.readouterr().out == f"{hub.url}/me/mine\n"
    assert hub.repositories["me/mine"].private
    assert hub.repositories["me/mine"].files == files_of(run.parent / "out") | {".gitattributes": b""}
    assert cli(*command, "--merge") is None  # an adapter left beside the full model would be loaded in its place
    assert hub.repositories["me/mine"].files == files_of(run.parent / "out") | {".gitattributes": b""}


def test_an_upload_goes_public_or_over_other_files_never_by_accident(run, hub, monkeypatch):
    command = ("publish", run, "--base-id", "maker/base", "--repo")
    assert cli(*command, "me/open", "--public") is None
    assert not hub.repositories["me/open"].private
    assert "exists and is public" in cli(*command, "me/open")
    hub.add("me/other", {"model.safetensors": b"precious"}, private=True)
    assert "no export of reflectune" in cli(*command, "me/other")
    assert len(hub.repositories["me/other"].commits) == 1
    monkeypatch.setenv("HF_TOKEN", "hf_expired")
    assert "hf auth login" in cli(*command, "me/new")


@pytest.mark.parametrize("options", [[], ["--merge"]])
def test_the_cards_example_runs_in_a_fresh_process_and_agrees_with_ask(run, hub, tmp_path, options):
    expected = load(best_of(run)[1]).ask(EXAMPLE_QUESTION)
    commit = with_its_base_on(hub, run)
    assert cli("publish", run, "--repo", "me/mine", *options) is None
    card = ModelCard(hub.repositories["me/mine"].files["README.md"].decode())
    assert card.data.license == "cc-by-nc-4.0"
    assert f"at revision `{commit}`" in card.text
    download, start = re.search(r"^(.*)\n(vllm serve .*)", card.text, re.MULTILINE).groups()
    assert download == "hf download me/mine --local-dir export && cd export" and "me/mine" not in start
    code = re.search(r"```python\n(.*?)```", card.text, re.DOTALL)[1]
    code += "import sys; assert 'reflectune' not in sys.modules"
    code += "; assert any('lora' in name for name, _ in model.named_parameters()) == " + str(not options)
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert done.stdout.strip() == expected.summary != ""
    from_hub = load("me/mine").ask(EXAMPLE_QUESTION)
    assert (from_hub.summary, from_hub.combined is None) == (expected.summary, False)
    assert from_hub.confidence == pytest.approx(expected.confidence, abs=1e-3)


def edit_config(folder, name, **values):
    write_json(folder / name, read_json(folder / name) | values)


def test_the_cards_server_command_follows_the_adapter(run):
    def command():
        card = card_of(exported(run, "--checkpoint", "main/sft"))
        return card, shlex.split("".join(re.findall(r"^vllm serve.*", card, re.MULTILINE)))

    folder = run / "adapters/main/sft/final"
    (folder / "chat_template.jinja").write_text(TEMPLATES["qwen3"][0])
    edit_config(folder, "adapter_config.json", rank_pattern={"gate_up_proj": 24})
    edit_config(folder, "reflectune.json", thinking=True, thinking_tokens=300)
    card, words = command()
    flags = dict(pairwise(words))
    assert (flags["--max-lora-rank"], flags["--generation-config"]) == ("32", "vllm")
    assert json.loads(flags["--default-chat-template-kwargs"]) == {"enable_thinking": True}
    assert flags["--chat-template"] == "chat_template.jinja"
    assert f"max_new_tokens={read_json(folder / 'reflectune.json')['summary']['max_new_tokens'] + 300}," in card
    edit_config(folder, "adapter_config.json", target_parameters=["mlp.experts.gate_up_proj"])
    card, words = command()
    assert not words
    assert "--merge" in card


def as_trained_under_the_answering_prompt(folder):
    usage = read_json(folder / "reflectune.json")
    edit_config(folder, "reflectune.json", summary=usage["summary"] | {"answering": usage["answer"]})
    weights = load_file(folder / "adapter_model.safetensors")  # and long enough to change what the model says
    stronger = {name: weight * (100 if "lora_B" in name else 1) for name, weight in weights.items()}
    save_file(stronger, folder / "adapter_model.safetensors")


def test_a_merged_export_still_gives_the_bases_answers(run, hub):
    folder, questions = run / "adapters/main/sft/final", [f"Item {number}?" for number in range(4)]
    as_trained_under_the_answering_prompt(folder)
    command = ("publish", run, "--checkpoint", "main/sft", "--output", run.parent / "out", "--repo", "me/mine")
    assert cli(*command, "--merge") is None
    assert "plain answers come from the base model" in card_of(run.parent / "out")
    expected, merged = (load(name).ask_many(questions) for name in (folder, "me/mine"))
    assert [(one.summary, one.answer) for one in merged] == [(one.summary, one.answer) for one in expected]
    assert [one.eagle for one in merged] == pytest.approx([one.eagle for one in expected], abs=1e-4)
    without = shutil.copytree(run.parent / "out", run.parent / "without", ignore=shutil.ignore_patterns("unmerge"))
    reply = load(without).ask(questions[0])
    assert reply.eagle != pytest.approx(expected[0].eagle, abs=1e-4)
    assert reply.combined is None is not merged[0].combined
    assert cli(*command, "--base-id", "maker/base") is None
    assert set(hub.repositories["me/mine"].files) == {*files_of(run.parent / "out"), ".gitattributes"}


@needs_llama_server
def test_a_bare_question_on_llama_cpp_gets_the_summary_of_ask(run):
    questions = [f"Item {number}?" for number in range(3)]
    as_trained_under_the_answering_prompt(run / "adapters/main/dpo/final")
    folder = exported(run, "--checkpoint", "main/dpo", "--gguf", "float32")
    expected = load(run / "adapters/main/dpo").ask_many(questions, outputs=["summary"])
    (_, _, model, *flags), curl = commands(folder, "llama-server")
    opening, bare = read_json(folder / "prompt.json"), [[{"role": "user", "content": text}] for text in questions]
    assert opening[0]["content"] == (folder / "system_prompt.txt").read_text()
    with llama_server(folder / model, *flags) as url:
        printed = json.loads(output_of(curl, folder, url))["choices"][0]["message"]["content"]
        create = partial(OpenAI(base_url=url, api_key="none").chat.completions.create, model="", temperature=0)
        served = [create(messages=messages, max_tokens=12) for messages in bare]
        full = create(messages=opening + bare[0], max_tokens=12, logprobs=True)
    assert [one.choices[0].message.content for one in served] == [one.summary for one in expected]
    assert printed == load(run / "adapters/main/dpo").ask(EXAMPLE_QUESTION).summary
    # This model says much the same to every question, so its prompt and its probabilities are compared too.
    prompt = Chat(tiny_tokenizer()).encode(opening + bare[0])
    assert full.usage.prompt_tokens == served[0].usage.prompt_tokens == len(prompt)
    model = PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(base_of(run)), run / "adapters/main/dpo/final"
    )
    first = model(torch.tensor([prompt])).logits[0, -1].log_softmax(-1).max().item()
    assert full.choices[0].logprobs.content[0].logprob == pytest.approx(first, abs=1e-3)


def test_the_card_has_skill_with_its_controls_and_says_where_plain_answers_come_from(tmp_path, monkeypatch):
    in_float32(monkeypatch)
    recipe, run = exact_recipe(tmp_path, stages=["sample", "summarize", "sft"]), tmp_path / "run"
    assert cli("run", "--config", recipe) is None
    assert cli("run", "--config", recipe, "--variant", "mixed", "--summarize.shuffle_shares", "true") is None
    assert cli("sweep", "--config", recipe, "--sweep.columns", "[shares]") is None
    results, card = read_results(last_sweep(run)), ModelCard(card_of(exported(run)))
    table = card.text.partition("Stated shares")[2].split("\n\n")[1]
    assert all(f"| {name}" in table for name in ("main/sft", "hedged_greedy", "length", "mixed/sft"))
    listed = {one.metric_type: one.metric_value for one in card.data.eval_results}
    assert listed["share_score"] == results.figure(results.best, "share_score").value
    assert "No shuffled control" not in card.text
    assert "no SelfReflect scores" in card.text
    assert "Plain answers come from the base model" in card.text
    assert "**This is a control" not in card.text
    assert "**This is a control" in card_of(exported(run, "--checkpoint", "mixed/sft")).partition("## ")[0]


def test_a_merged_multimodal_model_keeps_its_processor_and_gives_it_our_template(tmp_path):
    text, images = tiny_model("gemma3_text"), {"image_token": "<i>", "boi_token": "<b>", "eoi_token": "<e>"}
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = Gemma3ForConditionalGeneration(Gemma3Config(text_config=text.model.config.to_dict(), vision_config=vision))
    recipe, base = tiny_recipe(tmp_path, stages=["sample"], count=4), tmp_path / "gemma"
    model.save_pretrained(base)
    text.chat.tokenizer.save_pretrained(base)
    edit_config(base, "tokenizer_config.json", extra_special_tokens=images)
    own = {"processor_class": "Gemma3Processor", "chat_template": text.chat.tokenizer.chat_template}
    write_json(base / "processor_config.json", own | {"image_seq_length": 7})
    write_json(base / "preprocessor_config.json", {"image_processor_type": "Gemma3ImageProcessor", "size": 16})
    write_json(base / "chat_template.json", own)
    get_peft_model(model, LoraConfig(target_modules=["gate_proj"])).save_pretrained(tmp_path / "lora")
    assert cli("run", "--config", recipe) is None
    shutil.rmtree(tmp_path / "policy")
    base.rename(tmp_path / "policy")
    processor = AutoProcessor.from_pretrained(exported(tmp_path / "run", "--checkpoint", tmp_path / "lora", "--merge"))
    assert processor.image_seq_length == 7
    assert "Sum up." in processor.apply_chat_template([{"role": "user", "content": "Why?"}])
