"""GGUF files, read by a real llama-server."""

import pytest
import torch
from openai import OpenAI
from tokenizers import normalizers

from reflectune.common import UserError
from reflectune.publish.llama_cpp import write_gguf
from tests.llama import llama_server, needs_llama_server
from tests.tiny import tiny_model

MESSAGES = [{"role": "user", "content": "Où est  42? It's <here>."}]


@pytest.mark.slow
@needs_llama_server
@pytest.mark.parametrize(
    ("dtype", "overrides", "tolerance"),
    [
        ("float32", {}, 1e-3),
        ("float16", {"tie_word_embeddings": True, "head_dim": 16, "vocab_size": 270}, 3e-2),
        ("bfloat16", {}, 1e-1),
    ],
)
def test_llama_cpp_computes_the_models_own_log_probabilities(tmp_path, dtype, overrides, tolerance):
    lm = tiny_model(**overrides)
    prompt = lm.chat.encode(MESSAGES)
    with torch.no_grad():
        expected = lm.model(torch.tensor([prompt])).logits[0, -1].log_softmax(-1)
    with llama_server(write_gguf(lm.model, lm.chat.tokenizer, tmp_path / "tiny.gguf", dtype)) as url:
        client = OpenAI(base_url=url, api_key="none")
        text = client.post("/apply-template", body={"messages": MESSAGES}, cast_to=object)["prompt"]
        # The grammar keeps the reply valid UTF-8, and leaves the reported probabilities alone.
        body = {"prompt": text, "n_predict": 1, "n_probs": 20, "grammar": 'root ::= "a"'}
        reply = client.post("/completion", body=body, cast_to=object)
    found = {one["id"]: one["logprob"] for one in reply["completion_probabilities"][0]["top_logprobs"]}
    assert reply["tokens_evaluated"] == len(prompt)
    assert list(found.values()) == pytest.approx(expected[list(found)].tolist(), abs=tolerance)
    assert int(expected.argmax()) in found


def test_what_the_writer_does_not_know_is_sent_to_the_upstream_converter(tmp_path):
    normalizing = tiny_model()
    normalizing.chat.tokenizer.backend_tokenizer.normalizer = normalizers.NFC()
    scaled = tiny_model(rope_parameters={"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4})
    for lm in (tiny_model("qwen2"), scaled, normalizing):
        with pytest.raises(UserError, match=r"convert_hf_to_gguf\.py"):
            write_gguf(lm.model, lm.chat.tokenizer, tmp_path / "other.gguf")
    assert not list(tmp_path.iterdir())
