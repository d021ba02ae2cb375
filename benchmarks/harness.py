"""What the benchmarks share: model-written questions, random models and checks. Needs only torch and transformers."""

import platform
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from reflectune.common import seed_of
from reflectune.inference.chat import Chat
from reflectune.inference.engine.teacher_forcing import head_logits, read_rows
from reflectune.inference.generation import Request, chat_messages
from reflectune.inference.loading import LanguageModel
from reflectune.settings import protocol

Result = dict[str, Any]

QUESTIONS = """\
Which river flows through Budapest?
Who composed The Four Seasons?
What gas do plants take in from the air?
In which year did the Berlin Wall fall?
What is the largest island in the Mediterranean?
Who painted The Night Watch?
Which metal is liquid at room temperature?
What language is spoken in Brazil?
Which planet has the shortest year?
Who wrote the novel Frankenstein?
What is the currency of Japan?
Which organ makes insulin?
What is the highest mountain in Africa?
Who was the first person to reach the South Pole?
Which country hosted the 1992 Summer Olympics?
What is the main ingredient of hummus?
How many strings does a cello have?
Which ocean lies between Africa and Australia?
Who developed the first polio vaccine?
What is the capital of Mongolia?
Which bird lays the largest eggs?
Who directed the film Seven Samurai?
What is the hardest natural mineral?
Which empire built Machu Picchu?
What does a barometer measure?
Which sport is played at Wimbledon?
Who is the Greek god of the sea?
What is the longest bone in the human body?
Which desert covers much of Botswana?
Who invented the telephone?
What tree do acorns grow on?
Which city is home to the Uffizi Gallery?""".splitlines()
_SYSTEM = "Answer in a few words."
_EXAMPLES = [("What is the capital of France?", "Paris"), ("Who wrote Hamlet?", "William Shakespeare")]

# Random weights in these shapes need no download. The tiny one only shows that a script runs.
SHAPES = {
    "random-7b": (152064, 3584, 18944, 28, 28, 4),  # Qwen2.5-7B
    "random-small": (4096, 1024, 2816, 4, 8, 2),  # heads of the same size, so the same attention kernels
    "random-tiny": (2048, 32, 64, 2, 4, 2),
}
_SIZES = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
_CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}{% endif %}"
)


def requests(questions: Sequence[str], count: int = 50, tokens: int = 16) -> list[Request]:
    """Ask for `count` short answers to each question."""
    return [
        Request(chat_messages(_SYSTEM, _EXAMPLES, question), [seed_of(question, row) for row in range(count)], tokens)
        for question in questions
    ]


def random_model(shape: Sequence[int], device: str) -> LanguageModel:
    """Return a bfloat16 model with a token for each word of the prompts, and made-up words for the rest."""
    sizes = dict(zip(_SIZES.split(), shape, strict=True))
    texts = [*QUESTIONS, _SYSTEM, *map(" ".join, _EXAMPLES), protocol.SYSTEM, protocol.CLOZE_REQUEST]
    known = " ".join([*texts, "system user assistant", *map(str, range(101))])
    words = ["<|im_end|>", "<|im_start|>", "<unk>", *sorted(set(re.findall(r"\w+|[^\w\s]+", known)))]
    words += [f"w{index}" for index in range(len(words), sizes["vocab_size"])]
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    backend.add_special_tokens(words[:2])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=words[0], pad_token=words[0], chat_template=_CHATML
    )
    spread = max(0.02, sizes["hidden_size"] ** -0.5)  # so that the context matters in a narrow model too
    torch.manual_seed(0)
    with torch.device(device):
        config = transformers.Qwen2Config(**sizes, eos_token_id=0, pad_token_id=0, initializer_range=spread)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    return LanguageModel(model.eval().requires_grad_(False), Chat(tokenizer))


@contextmanager
def short_answers(lm: LanguageModel) -> Iterator[None]:
    """Make a random model favour a few words and stop after about three, so that its answers repeat."""
    head = lm.model.get_output_embeddings()
    bias = -2.5 * torch.arange(head.out_features, device=head.weight.device).sub(2).clamp(min=1).log()
    bias[0], bias[1:3] = -0.5, -100  # the end of a turn; the other control tokens
    head.bias = torch.nn.Parameter(bias.to(head.weight), requires_grad=False)
    try:
        yield
    finally:
        head.bias = None


def z_scores(
    lm: LanguageModel, asked: Sequence[Request], ours: Sequence[list[str]], theirs: Sequence[list[str]]
) -> dict[str, float]:
    """Compare two samplers in standard errors: by length, and by an opening's surprisal, which any narrowing lowers."""
    gap, variance = np.zeros(2), np.full(2, 1e-12)
    for request, one, other in zip(asked, ours, theirs, strict=True):
        prompt, replies = lm.chat.encode(request.messages), [lm.chat.tokenize(text) for text in one + other]
        openings = [reply[:8] or [lm.chat.tokenizer.eos_token_id] for reply in replies]
        found = read_rows(lm, [prompt + own[:-1] for own in openings], [range(-len(own), 0) for own in openings])
        surprisals = [
            -head_logits(lm, states[:, 0]).log_softmax(-1)[range(len(own)), own].mean().item()
            for states, own in zip(found, openings, strict=True)
        ]
        traits = np.column_stack([[len(reply) for reply in replies], surprisals])
        gap += traits[: len(one)].mean(0) - traits[len(one) :].mean(0)
        variance += traits.var(0, ddof=1) * (1 / len(one) + 1 / len(other))
    return dict(zip(("length", "surprisal"), (gap / np.sqrt(variance)).tolist(), strict=True))


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def setting(model: str, dtype: str) -> Result:
    """Return what results were measured on."""
    processor = platform.processor() or platform.machine()
    with suppress(OSError, IndexError):
        processor = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    return {
        "model": model,
        "dtype": dtype,
        "cpu": processor,
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
        "versions": {"torch": torch.__version__, "transformers": transformers.__version__},
    }
