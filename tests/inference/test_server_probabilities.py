"""A server's samples and log-probabilities against the local model's: a real llama-server, and stand-ins for others."""

from copy import deepcopy
from functools import partial

import numpy as np
import pytest
import torch
from openai import OpenAI
from peft import LoraConfig, get_peft_model

from reflectune.common import UserError
from reflectune.inference import connection as completions
from reflectune.inference import server as agreement
from reflectune.inference.generation import Completion, Request, chat_messages
from reflectune.inference.manager import LocalBackend, ModelManager
from reflectune.publish.llama_cpp import write_gguf, write_lora_gguf
from reflectune.settings.models import GeneratorSettings, NliSettings
from reflectune.store.checkpoints import Checkpoint
from tests.families import local, plain_logits
from tests.inference.conftest import client
from tests.llama import llama_server, needs_llama_server
from tests.tiny import save_model, tiny_model

ASK = chat_messages("", [], "Hi")
LONG = chat_messages("", [], "x" * 600)


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    """A tiny model that mostly writes printable characters, and its folder."""
    lm = tiny_model(max_position_embeddings=512)
    readable = lm.chat.tokenize("".join(map(chr, range(33, 127))))
    inner, head = lm.model.model, lm.model.lm_head.weight.data
    inner.embed_tokens.weight.data[:, 0] = 4
    head[:, 0] = -1
    head[readable, 0] = 1
    return lm, save_model(lm, tmp_path_factory.mktemp("weights"))


@pytest.fixture(scope="module")
def llama(weights, tmp_path_factory):
    """The port of a llama-server with less context than the model, and defaults that would leave one token."""
    gguf = write_gguf(
        weights[0].model, weights[0].chat.tokenizer, tmp_path_factory.mktemp("gguf") / "m.gguf", "float32"
    )
    with llama_server(gguf, "--ctx-size", 256, "--top-k", 1, "--top-p", 0.1, "--min-p", 0.9) as url:
        yield int(url.rpartition(":")[2])


def llama_client(port, weights, **options):
    return client(port, weights[0].chat, weights[1], kind="llama.cpp", concurrency=2, api_key_env="UNSET", **options)


def assert_same_probabilities(server, lm):
    prompts, answers = [ASK, ASK, ASK, LONG], ["Rome", "Zü<|im_end|>", " ", "Rome"]
    assert server.supports == {"logprobs"}
    for ask, given in (("logprobs", answers), ("option_logprobs", ["true", "false"])):
        *ours, too_long = getattr(server, ask)(prompts, given)
        assert too_long is None
        assert ours == [pytest.approx(row, abs=5e-3) for row in getattr(local(lm), ask)(prompts, given)[:-1]]


@pytest.mark.slow
@needs_llama_server
class TestLlamaServer:
    def test_its_samples_agree_with_the_exact_probabilities(self, llama, weights, caplog):
        caplog.set_level("INFO", "reflectune")
        server, requests = llama_client(llama, weights), [Request(ASK, (None, 1, 2), 4), Request(ASK, [None], 4, "Oh")]
        replies, ours = server.generate(requests), local(weights[0]).generate(requests)
        assert "agrees with the local weights in 300 samples" in caplog.text
        assert [row[0] for row in replies] == [row[0] for row in ours]
        assert server.generate(requests) == replies and replies[0][1] != replies[0][2]

    def test_it_is_refused_when_its_own_top_k_stays_in_force(self, llama, weights, monkeypatch):
        monkeypatch.setitem(completions.PLAIN_SAMPLING["llama.cpp"], "top_k", 40)
        with pytest.raises(UserError, match="does not sample the whole distribution"):
            llama_client(llama, weights).generate([Request(ASK, (1,), 1)])

    def test_its_log_probabilities_are_the_local_ones(self, llama, weights):
        assert_same_probabilities(llama_client(llama, weights), weights[0])

    def test_its_small_context_is_an_error_and_the_models_own_a_result(self, llama, weights):
        server = llama_client(llama, weights)
        assert server.generate([Request(LONG)]) == [[Completion("", "too_long")]]
        for size in (300, 225):  # refused, and cut short without a word
            with pytest.raises(UserError, match="too little context"):
                server.generate([Request(chat_messages("", [], "x" * size))])

    def test_bytes_that_are_no_text_cost_one_sample(self, llama, weights, monkeypatch, caplog):
        server = llama_client(llama, weights)
        server.generate([Request(ASK, max_new_tokens=1)])
        stray = weights[0].chat.tokenize("ü")[1]
        monkeypatch.setitem(completions.PLAIN_SAMPLING["llama.cpp"], "logit_bias", [[stray, 100]])
        assert server.generate([Request(ASK, max_new_tokens=4)]) == [[Completion("", "length")]]
        assert "newer build" in caplog.text


@pytest.mark.slow
@needs_llama_server
def test_an_adapter_that_llama_server_has_loaded_never_answers_as_the_base(weights, tmp_path):
    (lm, _), adapted = weights, deepcopy(weights[0].model)
    get_peft_model(adapted, LoraConfig(r=4, lora_alpha=32, target_modules="all-linear", init_lora_weights=False))
    write_lora_gguf(adapted, tmp_path / "lora.gguf")
    base, requests = write_gguf(lm.model, lm.chat.tokenizer, tmp_path / "m.gguf", "float32"), [Request(ASK, [None], 4)]
    with llama_server(base, "--lora", tmp_path / "lora.gguf", "--parallel", 1) as url:
        server, other = llama_client(int(url.rpartition(":")[2]), weights), OpenAI(base_url=url, api_key="none")
        for prompt in (lm.chat.encode(ASK, "Rome"), "x" * 40):  # another client leaves the adapter's keys in the cache
            other.post(
                "/completion", body={"prompt": prompt, "n_predict": 1, "grammar": 'root ::= "a"'}, cast_to=object
            )
        assert_same_probabilities(server, lm)
        assert server.generate(requests) == local(lm).generate(requests)


@pytest.mark.parametrize(("name", "adapter"), [("tiny:7b", None), ("tiny:7b:mine", "mine")])
def test_sglangs_probabilities_are_those_of_the_adapter_that_it_samples(stand_in, weights, name, adapter):
    lm, folder = weights
    stand_in.answer, stand_in.pages = partial(sglang, lm), {"/v1/models": {"data": [{"id": "tiny:7b"}, {"id": "mine"}]}}
    server = {"url": f"http://127.0.0.1:{stand_in.server_port}/v1", "kind": "sglang", "model": name}
    agreement.Server(GeneratorSettings(model=folder, server=server), lm.chat).logprobs([ASK], ["Rome"])
    assert stand_in.bodies[-1].get("lora_path") == adapter


def vllm(lm, body):
    tokens, logprobs = body["prompt"], plain_logits(lm, body["prompt"]).log_softmax(-1)
    assert body["max_tokens"] == 0 and body["echo"]
    return {
        "choices": [{"logprobs": {"token_logprobs": [None, *logprobs[range(len(tokens) - 1), tokens[1:]].tolist()]}}]
    }


def sglang(lm, body):
    tokens, start = body["input_ids"], body["logprob_start_len"]
    logprobs = (plain_logits(lm, tokens) / body["sampling_params"]["temperature"]).log_softmax(-1)
    given = [[float(logprobs[at - 1, tokens[at]]), tokens[at], None] for at in range(start + 1, len(tokens))]
    return {"meta_info": {"input_token_logprobs": [[None, tokens[start], None], *given]}}


@pytest.mark.parametrize(("answer", "path"), [(vllm, "/v1/completions"), (sglang, "/generate")])
def test_log_probabilities_are_read_in_each_servers_layout(stand_in, weights, answer, path):
    lm, name = weights
    stand_in.answer = lambda body: answer(lm, body)
    assert_same_probabilities(client(stand_in.server_port, lm.chat, name, kind=answer.__name__), lm)
    assert stand_in.paths == {path}


@pytest.mark.parametrize("gives", [True, False])
def test_local_weights_stand_in_for_what_a_server_lacks(stand_in, weights, gives):
    lm, name = weights
    stand_in.answer = lambda body: vllm(lm, body) if gives else ["no values"]
    settings = GeneratorSettings(model=name, server={"url": f"http://127.0.0.1:{stand_in.server_port}/v1"})
    models, base = ModelManager(NliSettings()), Checkpoint("base", settings)
    is_local = [isinstance(models.backend(base, needs), LocalBackend) for needs in ((), ["logprobs"], ["states"])]
    assert is_local == [False, not gives, True]


def narrowed(shares, how):
    if how == "top-k":
        return shares * (np.arange(len(shares)) < 50)
    if how == "top-p":
        return shares * (shares.cumsum() - shares < 0.95)
    if how == "min-p":
        return shares * (shares >= 0.05 * shares[0])
    if how == "quantized":
        return shares * np.exp(np.random.default_rng(0).normal(0, 0.3, len(shares)))
    return shares ** {"whole": 1, "hot": 0.6}[how]


@pytest.mark.parametrize(
    ("how", "refused", "doubted"),
    [("whole", 0, 0), ("quantized", 0, 0), ("hot", 0, 40), ("top-k", 40, 0), ("top-p", 40, 0), ("min-p", 40, 0)],
)
def test_the_agreement_test_tells_a_lacking_tail_from_chance_and_from_rounding(how, refused, doubted):
    logits = -1.2 * torch.arange(1, 2001).log()
    exact = agreement.text_probabilities(logits, [*map(str, range(2000))])
    served, found = narrowed(np.array([*exact.values()]), how), []
    for seed in range(40):
        samples = np.random.default_rng(seed).choice([*exact], agreement.SAMPLES, p=served / served.sum())
        found.append(agreement.compare(exact, samples))
    assert sum(lacks_tail for _, lacks_tail in found) == refused
    assert sum(bool(difference) and not lacks_tail for difference, lacks_tail in found) == doubted


def test_a_sure_model_is_tested_at_a_temperature_that_shows_its_tail():
    assert [agreement.telling_temperature(-slope * torch.arange(1, 2001).log()) for slope in (1, 1.5, 3)] == [1, 1.5, 2]
