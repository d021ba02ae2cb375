"""Time the sampler against llama.cpp's server, at the settings and the precision that a search finds fastest."""

import argparse
import shutil
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from enumerating import Sampled
from harness import counts_cpu_time, note
from llama_server import PeerSettings, build_of, serving
from sampling import z_scores

from reflectune.inference.generation import Request
from reflectune.inference.loading import LanguageModel

_CHECKED_QUESTIONS = 3  # the check costs as much as their sampling
# Each change is tried on the best settings so far. --quick tries the first three.
_CHANGES: tuple[dict[str, Any], ...] = (
    {"dtype": "bfloat16"},
    {"dtype": "float16"},
    {"flash_attention": not PeerSettings.flash_attention},
    {"cache_type": "f16" if PeerSettings.cache_type == "f32" else "f32"},
    {"unified_cache": not PeerSettings.unified_cache},
    {"questions_at_once": 1},
    {"questions_at_once": 4},
)


def missing() -> dict[str, Any] | None:
    return None if shutil.which("llama-server") else {"ratio": None, "skipped": "llama-server is not on the PATH"}


def timed(
    lm: LanguageModel, requests: Sequence[Request], settings: PeerSettings, folder: Path, limit: float = float("inf")
) -> tuple[float, list[list[str]]]:
    """Return the server's seconds, without its start, and its replies. Past `limit` seconds it is stopped."""
    from reflectune.publish.export import write_gguf

    if not (gguf := folder / f"{settings.dtype}.gguf").exists():
        write_gguf(lm.model, lm.chat.tokenizer, gguf, settings.dtype)
    prompts = [lm.chat.encode(one.messages) for one in requests]
    count, tokens = len(requests[0].seeds), requests[0].max_new_tokens
    threads, room = torch.get_num_threads(), max(map(len, prompts)) + tokens + 1
    # The server fails a whole request if one reply is no UTF-8, so it may not write the rare parts of characters.
    pieces = lm.chat.tokenizer.batch_decode([[token] for token in range(len(lm.chat.tokenizer))])
    banned = [token for token, piece in enumerate(pieces) if "\ufffd" in piece]
    with ThreadPoolExecutor(1) as pool, serving(gguf, settings, threads, count, room) as peer:
        clock = peer.cpu_seconds if counts_cpu_time("cpu") else time.perf_counter
        peer.sample([prompts[0][:4]], 2, 2, banned)
        start, work = clock(), pool.submit(peer.sample, prompts, count, tokens, banned)
        while not work.done() and clock() - start < limit:
            time.sleep(0.02)
        return clock() - start, work.result() if work.done() else []


def tune(lm: LanguageModel, requests: Sequence[Request], folder: Path, quick: bool) -> tuple[PeerSettings, list[Any]]:
    """Keep each change that saves time on the first questions, and return the best settings with all the tries."""
    best, least, tries = PeerSettings(), float("inf"), []
    for change in ({}, *_CHANGES[: 3 if quick else None]):
        settings = replace(best, **change)
        seconds, replies = timed(lm, requests[: 2 if quick else 4], settings, folder, least)
        tries.append({**change, "seconds": round(seconds, 2), "finished": bool(replies)})
        note(f"llama-server: {tries[-1]}")
        if replies and seconds < least:
            best, least = settings, seconds
    return best, tries


def run(lm: LanguageModel, options: argparse.Namespace, sampled: Sampled, folder: Path) -> dict[str, Any]:
    """Both sides did the same work if they drew as many replies, of like length and surprisal."""
    if options.device != "cpu":
        return {"ratio": None, "skipped": "the peer is compared on a CPU only"}
    requests, samples, ours = sampled
    settings, tries = tune(lm, requests, folder, options.quick)
    seconds, theirs = timed(lm, requests, settings, folder)
    texts = [[reply.text for reply in replies] for replies in samples]
    gaps = z_scores(lm, *(side[:_CHECKED_QUESTIONS] for side in (requests, texts, theirs)))
    lengths = [fmean(len(lm.chat.tokenize(text)) for own in side for text in own) for side in (texts, theirs)]
    return {
        "ratio": seconds / ours.seconds,
        "agrees": list(map(len, texts)) == list(map(len, theirs)) and max(map(abs, gaps.values())) < 4,
        "z_scores": gaps,
        "questions": len(requests),
        "samples": len(texts[0]),
        "tokens_an_answer": dict(zip(("ours", "baseline"), lengths, strict=True)),
        "ours": ours,
        "baseline": {"seconds": seconds, "settings": asdict(settings), "tries": tries, **build_of(folder)},
    }
