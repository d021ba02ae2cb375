import pytest
import torch
from peft import LoraConfig, get_peft_model

from reflectune.inference.engine.sampler import Sampler
from reflectune.inference.generation import Completion
from reflectune.inference.identity import model_revision
from reflectune.settings.models import ModelSettings
from reflectune.settings.stages import AnswerPrompt, SummaryPrompt
from reflectune.store.checkpoints import AdapterMetadata
from reflectune.store.files import write_json
from tests.tiny import save_model, tiny_model

PROMPT = AnswerPrompt(instruction="Answer.", examples=(("Up?", "a"),), max_new_tokens=6)


def letters_model():
    """A model that answers with a few of the letters a to d, whose probabilities depend on the question."""
    lm = tiny_model()
    inner, head, end = lm.model.model, lm.model.lm_head.weight.data, lm.chat.tokenizer.eos_token_id
    letters = lm.chat.tokenize("abcd")
    # No layer writes the first two dimensions. The first is constant, and the second says that a letter was written.
    inner.embed_tokens.weight.data[:, :2] = torch.tensor([1.0, 0.0])
    inner.embed_tokens.weight.data[letters, 1] = 3
    for layer in inner.layers:
        layer.self_attn.o_proj.weight.data[:2] = layer.mlp.down_proj.weight.data[:2] = 0
    head[:, 0] = -100
    head[letters, :2] = head[end] = 0
    head[end, :2] = torch.tensor([-8.0, 4.5])
    return lm


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    return save_model(letters_model(), tmp_path_factory.mktemp("models") / "brief")


@pytest.fixture(scope="session")
def adapters(base, tmp_path_factory):
    """One random adapter, as trained under the answering prompt (`new`) and under a prompt of its own (`old`)."""
    model = get_peft_model(letters_model().model, LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False))
    known = {"base_model": base, "base_revision": model_revision(ModelSettings(model=base)), "dtype": "float32"}
    folders = {}
    for name, answering in (("new", PROMPT), ("old", None)):
        folders[name] = tmp_path_factory.mktemp(name)
        model.save_pretrained(folders[name])
        summary = SummaryPrompt(instruction="Sum up.", max_new_tokens=8, answering=answering)
        usage = AdapterMetadata(**known, thinking=False, answer=PROMPT, summary=summary)
        write_json(folders[name] / "reflectune.json", usage.model_dump(mode="json"))
    return folders


@pytest.fixture
def script(monkeypatch):
    """Have the model write what `reply_to(request)` says, as a random one writes no summary. Returns the requests."""

    def install(reply_to):
        seen = []

        def generate(_, requests):
            seen.extend(requests)
            return [[Completion(reply_to(request), "stop")] * len(request.seeds) for request in requests]

        monkeypatch.setattr(Sampler, "generate", generate)
        return seen

    return install
