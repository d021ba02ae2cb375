"""The confidences that an adapter gives by reflecting, against plain passes of PEFT's model."""

import pytest
import torch
from peft import LoraConfig, get_peft_model

from reflectune.common import UserError
from reflectune.inference.identity import model_revision
from reflectune.serving.rating import load_rater
from reflectune.settings.models import ModelSettings
from reflectune.settings.stages import AnswerPrompt, SummaryPrompt
from reflectune.store.checkpoints import AdapterMetadata
from reflectune.store.files import write_json
from tests.confidence.test_calibrate import calibrate
from tests.confidence.test_rating import labelled
from tests.runs import brief_model
from tests.tiny import save_model

PROMPT = AnswerPrompt(instruction="Answer.", examples=False, max_new_tokens=6)
CHAT = [{"role": "system", "content": "Answer."}, {"role": "user", "content": "Two?"}]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_model(brief_model(), tmp_path_factory.mktemp("base"))


def reflecting(base, folder, seed=0):
    """Save a random adapter that states its answer's share and no alternative, and return PEFT's model."""
    model = brief_model().model
    torch.manual_seed(seed)
    model = get_peft_model(model, LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False))
    model.save_pretrained(folder)
    known = {"base_model": base, "base_revision": model_revision(ModelSettings(model=base)), "dtype": "float32"}
    summary = SummaryPrompt(answering=PROMPT, alternatives=0)
    usage = AdapterMetadata(**known, thinking=False, answer=PROMPT, summary=summary)
    write_json(folder / "reflectune.json", usage.model_dump(mode="json"))
    return model.eval()


@torch.no_grad()
def digit_logits(model, answer):
    """Return both blocks' logits for the digit that follows the answer and its bracket: [blocks, digits]."""
    chat = brief_model().chat
    output = model(torch.tensor([chat.encode(CHAT, f"{answer} (")]), output_hidden_states=True)
    inner = model.get_base_model()
    first = inner.lm_head(inner.model.norm(output.hidden_states[1]))
    return torch.stack([first[0, -1], output.logits[0, -1]])[:, chat.tokenize("0123456789")]


def test_adapter_eagle_is_the_expected_share_digit_over_layers_with_the_adapter_on(base, tmp_path):
    model, scores = reflecting(base, tmp_path), torch.linspace(0, 1, 10)
    rows = [{"question": "Two?", "response": answer} for answer in ("a", "bc")]
    lines = load_rater(tmp_path, ["likelihood", "adapter_eagle"], eagle={"layers": [1, 2]}).rate(rows)
    for row, line, plain in zip(rows, lines, load_rater(base, ["likelihood"], dtype="float32").rate(rows), strict=True):
        expected = digit_logits(model, row["response"]).mean(0).softmax(-1) @ scores
        assert line["adapter_eagle"] == pytest.approx(expected.item(), abs=1e-4)
        assert line["likelihood"] == pytest.approx(plain["likelihood"], rel=1e-4)  # the adapter is off for the others
        with model.disable_adapter():
            off = digit_logits(model, row["response"]).mean(0).softmax(-1) @ scores
        assert line["adapter_eagle"] != pytest.approx(off.item(), abs=1e-3)
    with pytest.raises(UserError, match="use eagle for this model"):
        load_rater(base, ["adapter_eagle"]).rate(rows)


def test_stated_is_the_share_that_the_adapter_gives_to_the_bases_own_answer(base, tmp_path):
    model, lm = reflecting(base, tmp_path), brief_model()
    prompt = lm.chat.encode(CHAT)
    end = lm.chat.tokenizer.eos_token_id
    written = lm.model.generate(torch.tensor([prompt]), max_new_tokens=6, do_sample=False, eos_token_id=end)
    answer = lm.chat.tokenizer.decode(written[0, len(prompt) :], skip_special_tokens=True)
    own, other = load_rater(tmp_path, ["stated"]).rate({"question": "Two?", "response": one} for one in (answer, "zz"))
    shares = torch.tensor([0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.95])
    assert own["stated"] == pytest.approx((digit_logits(model, answer)[-1].softmax(-1) @ shares).item(), abs=1e-4)
    assert other["stated"] == 0


def test_a_calibration_of_one_adapters_confidence_refuses_another_on_the_same_base(base, tmp_path):
    for seed in range(2):
        reflecting(base, tmp_path / str(seed), seed)
    calibrate(tmp_path, load_rater(tmp_path / "0", ["adapter_eagle"]).rate(labelled(40)))
    assert load_rater(tmp_path / "0", calibration=tmp_path / "calibration.json").rate(labelled(1))[0]["confidence"]
    with pytest.raises(UserError, match="fitted for another"):
        load_rater(tmp_path / "1", calibration=tmp_path / "calibration.json")
