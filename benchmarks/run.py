"""Measure speed and quality, part by part, and print one JSON object.

    python benchmarks/run.py sampling head second_seed

On a CPU every side has one thread and is timed in CPU seconds, and the sides take turns. A `ratio` is the baseline's
time over ours. On a new GPU, run gpu_check.py first.
"""

import argparse
import json
import sys
from contextlib import redirect_stdout
from importlib import import_module
from pathlib import Path

# Each part's module, and what it measures. They are imported late, since a release's process imports this file too.
PARTS = {
    "sampling": ("speed", "50 samples a question, beside the last release and any llama-server on the PATH"),
    "head": ("speed", "the sampler's peak memory at a vocabulary of 152,064, beside the last release"),
    "ranking": (
        "speed",
        "the judge's time for the pairs of --run, and how many stay the same, beside the last release",
    ),
    "second_seed": ("speed", "SFT from the frozen blocks' states, beside the last release"),
    "drift": ("quality", "how far bfloat16 and a cap on clozes move scores"),
    "grading": ("quality", "the graders against people's ratings in --file; with --grader, a model's too"),
    "grouping": ("quality", "which labelled pairs of sentences each way of grouping joins"),
    "early_stopping": ("serving", "the samples that `ask` draws, and how far its top share lies from that of 50"),
    "reflecting": ("serving", "the time that a reflection adds to a reply of 100 tokens"),
    "abuse": ("serving", "a short question on `reflectune serve`, beside refused bodies and long requests"),
}


def main(argv: list[str] | None = None) -> None:
    listed = "parts:\n" + "\n".join(f"  {name:<16}{text}" for name, (_, text) in PARTS.items())
    layout = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, epilog=listed, formatter_class=layout)
    parser.add_argument("parts", nargs="+", choices=PARTS, metavar="PART")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Hub id or a folder")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16", "float16"])
    parser.add_argument("--questions", type=int, help="in place of each part's own number")
    parser.add_argument("--release", default="f312573", help="the commit to measure beside")
    parser.add_argument("--run", type=Path, help="a run folder with an SFT adapter; it is left as it is")
    parser.add_argument("--file", type=Path, help="labelled data")
    parser.add_argument("--grader", help="a grading model")
    options = parser.parse_args(argv)

    import torch
    from harness import note, setting
    from sides import release

    torch.set_num_threads(1)
    found = {}
    with release(options.release) as options.then, redirect_stdout(sys.stderr):  # DeepSpeed logs there
        for name in options.parts:
            found[name] = getattr(import_module(PARTS[name][0]), name)(options)
            note(f"{name}: {json.dumps(found[name])}")
    print(json.dumps(found | setting(options.model, options.dtype), indent=1))
    if wrong := [name for name, result in found.items() if not result.get("agrees", True)]:
        sys.exit(f"The sides did not do the same work in: {', '.join(wrong)}.")


if __name__ == "__main__":
    main()
