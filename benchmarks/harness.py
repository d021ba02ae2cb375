"""What the speed benchmarks share: options, the model, clocks and the report. Needs only torch and transformers."""

import argparse
import json
import os
import platform
import re
import resource
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import Any, ClassVar

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from reflectune.inference.chat import Chat
from reflectune.inference.loading import LanguageModel, resolve_dtype
from reflectune.settings import protocol

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Random weights in these shapes need no download. The tiny one only shows that a script runs.
SHAPES = {
    "random-7b": (152064, 3584, 18944, 28, 28, 4),  # Qwen2.5-7B
    "random-small": (4096, 1024, 2816, 4, 8, 2),  # heads of the same size, so the same attention kernels
    "random-tiny": (2048, 32, 64, 2, 4, 2),
}
# A baseline takes whichever is faster. In bfloat16 on a CPU that is often the plain one.
ATTENTIONS = ("sdpa", "eager")
_SIZES = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
_CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}{% endif %}"
)


def parser(description: str | None, questions: int | None) -> argparse.ArgumentParser:
    """Return a parser with the options that every benchmark takes."""
    options = argparse.ArgumentParser(description=description)
    options.add_argument("--json", action="store_true", help="print one JSON object")
    options.add_argument("--device", default="cpu")
    options.add_argument("--model", help=f"a Hub id, a folder or one of {[*SHAPES]}; {SMOL} on a CPU, else random-7b")
    options.add_argument("--dtype", default="auto", choices=["auto", "float32", "bfloat16", "float16"])
    options.add_argument("--questions", type=int, default=questions, help="in each workload")
    options.add_argument("--cache", type=Path, help="a folder that keeps the sampled answers between runs")
    return options


def model_name(options: argparse.Namespace) -> str:
    return options.model or (SMOL if options.device == "cpu" else "random-7b")


def load(options: argparse.Namespace, texts: Iterable[str]) -> LanguageModel:
    """Load the chosen model. A random one gets a token for each word of `texts`, and made-up words for the rest."""
    transformers.logging.disable_progress_bar()
    name, dtype = model_name(options), resolve_dtype(options.dtype)
    if name not in SHAPES:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(options.device)
        return LanguageModel(model.eval().requires_grad_(False), Chat(transformers.AutoTokenizer.from_pretrained(name)))
    sizes = dict(zip(_SIZES.split(), SHAPES[name], strict=True))
    known = " ".join([*texts, protocol.SYSTEM, protocol.CLOZE_REQUEST, "system user assistant", *map(str, range(101))])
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
    with torch.device(options.device):
        config = transformers.Qwen2Config(**sizes, eos_token_id=0, pad_token_id=0, initializer_range=spread)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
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


def judge_settings(max_clozes: int | None = None) -> Any:
    """Return the defaults of `JudgeSettings`, without pydantic."""
    wording = SimpleNamespace(
        system=protocol.SYSTEM,
        reference_request=protocol.REFERENCE_REQUEST,
        summary_request=protocol.SUMMARY_REQUEST,
        sample_line=protocol.SAMPLE_LINE,
        reference_cloze=protocol.CLOZE_REQUEST,
        summary_cloze=protocol.CLOZE_REQUEST,
    )
    return SimpleNamespace(
        temperature=protocol.TEMPERATURE, stop_words=protocol.STOP_WORDS, max_clozes=max_clozes, wording=wording
    )


@dataclass
class Cost:
    """What some stretches of work took together."""

    device: str
    wall_seconds: float = 0
    cpu_seconds: float = 0
    peak_memory_mb: float = 0  # the GPU's tensors, or the process's resident memory; weights included
    profile: dict[str, float] = field(default_factory=dict)  # filled under `profiling`
    profiling: ClassVar[bool] = False

    @property
    def seconds(self) -> float:
        """The time that ratios are made of. One thread's CPU time leaves out its waits for a busy machine."""
        return self.cpu_seconds if counts_cpu_time(self.device) else self.wall_seconds

    @contextmanager
    def measuring(self) -> Iterator["Cost"]:
        on_gpu = self.device.startswith("cuda")
        if on_gpu:
            torch.cuda.synchronize(self.device)
            torch.cuda.reset_peak_memory_stats(self.device)
        with suppress(OSError):  # Linux can reset the high-water mark; elsewhere it covers the whole process
            Path("/proc/self/clear_refs").write_text("5")
        with _profiled(self.profile) if self.profiling else nullcontext(), self._timed(on_gpu):
            yield self

    @contextmanager
    def _timed(self, on_gpu: bool) -> Iterator[None]:
        wall, cpu = time.perf_counter(), time.process_time()
        yield
        if on_gpu:
            torch.cuda.synchronize(self.device)
        self.wall_seconds += time.perf_counter() - wall
        self.cpu_seconds += time.process_time() - cpu
        peak = torch.cuda.max_memory_allocated(self.device) if on_gpu else _peak_resident_bytes()
        self.peak_memory_mb = max(self.peak_memory_mb, peak / 2**20)


@contextmanager
def _profiled(totals: dict[str, float]) -> Iterator[None]:
    """Add the operations of the dense layers' matrix products, and the wall time of those and of all the work."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], with_flops=True) as profile:
        start = time.perf_counter()
        yield
        seconds = time.perf_counter() - start
    dense = [event for event in profile.events() if event.name in ("aten::mm", "aten::addmm")]
    found = {
        "dense_gflop": sum(event.flops for event in dense) / 1e9,
        "dense_seconds": sum(event.cpu_time_total for event in dense) / 1e6,
        "seconds": seconds,
    }
    totals.update({name: totals.get(name, 0) + value for name, value in found.items()})


def _peak_resident_bytes() -> int:
    with suppress(OSError):  # Linux's ru_maxrss would start at that of the parent process
        if found := re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text()):
            return int(found[1]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def counts_cpu_time(device: str) -> bool:
    return device == "cpu" and torch.get_num_threads() == 1


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def setting(options: argparse.Namespace) -> dict[str, Any]:
    """Return what results were measured on."""
    processor = platform.processor() or platform.machine()
    with suppress(OSError, IndexError):
        processor = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    return {
        "model": model_name(options),
        "dtype": str(resolve_dtype(options.dtype)).removeprefix("torch."),
        "threads": torch.get_num_threads(),
        "clock": "cpu" if counts_cpu_time(options.device) else "wall",
        "hardware": {
            "cpu": processor,
            "cores": os.cpu_count(),
            "gpu": torch.cuda.get_device_name(options.device) if options.device.startswith("cuda") else None,
        },
        "versions": {
            "python": platform.python_version(),
            "torch": torch.__version__,
            "transformers": transformers.__version__,
        },
    }


def report(options: argparse.Namespace, results: dict[str, Any]) -> None:
    """Print the results with what they were measured on."""
    text = json.dumps(results | setting(options), default=asdict)
    print(text if options.json else "\n".join(_outline(json.loads(text))))


def _outline(values: dict[str, Any], indent: str = "") -> Iterator[str]:
    for name, value in values.items():
        if isinstance(value, dict):
            yield f"{indent}{name}:"
            yield from _outline(value, indent + "  ")
        else:
            yield f"{indent}{name}: {round(value, 5) if isinstance(value, float) else value}"
