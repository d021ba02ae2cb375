"""Bring what an earlier release stored up to today's format. No other module reads a format number.

A run folder is upgraded in place when it is opened. Each step can be done twice, and the manifest is written last, so a
killed upgrade runs again. Exports, calibrations and sweep results are upgraded in memory. Model replies and weights are
never rewritten.
"""

import hashlib
import html
import json
import logging
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from reflectune.common import UserError, digest
from reflectune.settings.models import ModelSettings
from reflectune.settings.recipe import merged
from reflectune.store.files import read_json, replacing, write_json, write_text

log = logging.getLogger(__name__)

FORMAT = 3
MANIFEST_FILE, MANIFEST_LOCK = "manifest.json", ".manifest.lock"
# The defaults that each format was made under, where the next one has others. A folder keeps them.
_DEFAULTS: dict[int, dict[str, Any]] = {
    1: {
        "summarize": {"teacher": "tally"},
        "pairs": {"balanced": False},
        "sweep": {"columns": ["selfreflect", "accuracy", "confidence"]},
    },
    2: {
        "judge": {"model": "HuggingFaceTB/SmolLM2-135M-Instruct"},
        "summarize": {"reflect": False, "final_answers": False},
        "sft": {"learning_rate": 2e-4},
        "pairs": {"attempts": 2, "per_question": 2},
    },
}
Json = dict[str, Any]
Addresses = dict[tuple[str, ...], str]  # of servers, by their kind and model


def upgraded_manifest(folder: Path, manifest: Json) -> Json:
    """Upgrade a run folder if it needs that, and return its manifest."""
    if _format_of(manifest, folder) == FORMAT:
        return manifest
    with FileLock(folder / MANIFEST_LOCK):
        manifest = read_json(folder / MANIFEST_FILE)  # another process may have done it meanwhile
        if (found := manifest["format"]) == FORMAT:
            return manifest
        addresses = _without_secrets(folder, manifest)
        _keep_training_sets(folder)
        if found == 1:
            _from_format_1(folder, manifest)
        dtype = _from_format_2(folder, addresses)
        _set_aside_stale_calls(folder, manifest)
        defaults = merged(_DEFAULTS[2], _DEFAULTS[found])
        manifest |= {"format": FORMAT, "defaults": defaults, "dtype": dtype}
        write_json(folder / MANIFEST_FILE, manifest)
    log.info("Upgraded %s to format %d. It keeps its defaults, and `dtype: auto` means %s.", folder, FORMAT, dtype)
    return manifest


def upgraded_usage(usage: Json, folder: Path) -> Json:
    """Return an adapter's usage file. What later formats added has defaults under which it replies as before."""
    _format_of(usage, folder)
    return usage | {"format": FORMAT}


def upgraded_calibration(values: Json) -> Json:
    """Return a calibration. Format 1 combined three fixed confidences, and led with EAGLE."""
    if "headline" in values:
        return values
    picked, heads = values.get("combined") and values.get("combines"), values.get("csl_heads")
    fixed = ["eagle", "likelihood", "p_true"] if values.get("combined") else []
    values = values | {"headline": "combined" if picked else "eagle", "combines": picked or fixed}
    return values | ({"parameters": {"csl": heads}} if heads else {})


def upgraded_results(results: Json, folder: Path) -> Json:
    """Return a sweep's results."""
    if _format_of(results, folder) == FORMAT:
        return results
    return results | {
        "format": FORMAT,
        "calibrators": {name: upgraded_calibration(one) for name, one in results["calibrators"].items()},
        # Format 1 gave this command without the argument that it needs.
        "warnings": [one.replace("run `reflectune check-judge`", "check the judge") for one in results["warnings"]],
    }


def _format_of(stored: Json, folder: Path) -> int:
    if (found := int(stored.get("format", FORMAT))) > FORMAT:
        raise UserError(f"{folder} has format {found}, from a newer reflectune; upgrade to open it.")
    return found


def _without_secrets(folder: Path, manifest: Json) -> Addresses:
    """Take passwords out of servers' addresses, wherever they were written, and unname the key that was the default."""
    addresses: Addresses = {}

    def clean(section: Json) -> None:
        for value in section.values():
            if isinstance(value, dict):
                clean(value)
        if server := section.get("server"):
            stored, server["url"] = server["url"], re.sub(r"(?<=//).*@|[?#].*", "", server["url"])
            server["api_key_env"] = None if server["api_key_env"] == "OPENAI_API_KEY" else server["api_key_env"]
            addresses.setdefault((server["kind"], server["model"]), server["url"])
            written = [*folder.glob("*/*/results.json"), *folder.glob("report/*.html")]
            for path in written if stored != server["url"] else ():
                text = path.read_text(encoding="utf-8")
                write_text(path, text.replace(stored, server["url"]).replace(html.escape(stored), server["url"]))

    for variant in manifest["variants"].values():
        clean({name: section for name, section in variant["recipe"].items() if name != "plugins"})
    return addresses


def _set_aside_stale_calls(folder: Path, manifest: Json) -> None:
    """Keep apart the calls that a model now reads as other tokens, so that old and new never mix under one key.

    Format 1 left a template's date and open trace as they were. And a judge read a reply apart from its prompt.
    """
    from reflectune.inference.engine.teacher_forcing import ANY_CHAT, ForcedReplies
    from reflectune.inference.identity import model_revision
    from reflectune.inference.loading import load_chat

    for recipe in (variant["recipe"] for variant in manifest["variants"].values()):
        writers = [recipe["policy"], recipe.get("grader"), recipe["summarize"]["summarizer"]]
        for section in filter(None, [recipe["judge"], *(writers if manifest["format"] == 1 else ())]):
            model = ModelSettings(**{key: section[key] for key in ModelSettings.model_fields})
            with suppress(UserError):  # a model that is out of reach adds no new calls either
                revision, chat = model_revision(model), load_chat(model)
                amended = manifest["format"] == 1 and chat.amended
                recut = ForcedReplies(chat).encode(ANY_CHAT, "word")[0] != chat.encode(ANY_CHAT) + chat.tokenize("word")
                for path in sorted(folder.glob("*/*/settings.json")):
                    table, settings = path.parent, read_json(path)
                    judged = table.name.startswith("selfreflect-") and settings["judge"]["revision"] == revision
                    stale = (recut and judged) or (amended and revision in str(settings))
                    if stale and not table.name.startswith("superseded-"):
                        log.warning("%s has other prompts today, so %s is set aside.", model.model, table)
                        table.rename(table.with_name(f"superseded-{table.name}"))


def _keep_training_sets(folder: Path) -> None:
    """Today's rules may make other rows. So a finished adapter gets a copy of its own, and its settings alone count."""
    for training in (final.parent for final in folder.glob("adapters/*/*/final")):
        if not (training / "settings.json").is_file():
            continue
        rows = digest(read_json(training / "settings.json").get("data"))
        for source in folder.glob(f"data/*-{rows}/records.jsonl"):
            with source.open("rb") as original, replacing(training / "training_set.jsonl") as copy:
                shutil.copyfileobj(original, copy)
        (training / "rows.json").unlink(missing_ok=True)


def _from_format_1(folder: Path, manifest: Json) -> None:
    for path in folder.glob("data/*/records.jsonl"):
        if not path.with_name("digest.json").exists():
            lines = b"".join(line.rstrip() + b"\n" for line in path.read_bytes().splitlines() if line.strip())
            write_json(path.with_name("digest.json"), {"sha256": hashlib.sha256(lines).hexdigest()})
    _key_passes_by_answer(folder)
    trains_on_long = any(row["key"].endswith("-long") for row in _records(folder, "data/sft-*"))

    def change(settings: Json) -> Json:
        if "per_question" in settings:
            return settings | {"balanced": False}
        grouping = settings.get("targets", {}).get("summarize", {}).get("grouping", {})
        if grouping.get("mode") == "auto" and not trains_on_long:  # the evaluation questions were counted too
            grouping["nli"] = None
        return settings

    _rewrite_fingerprints(folder, change)


def _key_passes_by_answer(folder: Path) -> None:
    """Format 1 keyed a confidence's pass by its question alone. One whose answer no sweep reports is dropped."""
    swept = {
        (row["key"], outcome.get("answer"))
        for row in _records(folder, "sweeps/*")
        for outcome in row["outcomes"].values()
    }
    for path in folder.glob("confidence/*/settings.json"):
        if "of" in (settings := read_json(path)):  # an output, and no pass
            continue
        greedy = _records(folder, f"samples/greedy-{digest(settings.get('answers'))}")
        answers = {row["key"]: row["answers"][0] for row in greedy}
        for file in path.parent.rglob("*.jsonl"):
            kept = []
            for row in _lines(file):
                if (row["key"], answer := answers.get(row["key"])) in swept:
                    kept.append(row | {"key": f"{row['key']}-{digest(answer)}"})
                elif re.search(r"-[0-9a-f]{16}$", row["key"]):
                    kept.append(row)
            with replacing(file) as upgraded:
                upgraded.writelines(json.dumps(row, ensure_ascii=False).encode() + b"\n" for row in kept)


def _from_format_2(folder: Path, addresses: Addresses) -> str:
    """Write in the fingerprints what `dtype: auto`, a server and the reward stood for, and return that dtype."""
    note = folder / ".upgrade.json"  # once tables are renamed, their scores no longer tell
    if not note.exists():
        from reflectune.inference.loading import auto_dtype

        tables = (path.parent for path in folder.glob("scores/selfreflect-*/settings.json"))
        under_auto = (one for one in tables if read_json(one / "settings.json")["judge"]["dtype"] == "auto")
        scored = (row["dtype"] for table in under_auto for row in _records(table, ".") if "dtype" in row)
        write_json(note, {"dtype": next(scored, None) or auto_dtype()})
    dtype: str = read_json(note)["dtype"]

    def change(settings: Json) -> Json:
        if isinstance(settings.get("grpo"), dict):
            settings["grpo"].setdefault("reward_version", 1)
        if isinstance(server := settings.get("server"), list) and (url := addresses.get(tuple(server))):
            settings["server"] = [*server, digest(url.rstrip("/"))]
        return settings | ({"dtype": dtype} if settings.get("dtype") == "auto" and "revision" in settings else {})

    _rewrite_fingerprints(folder, change)
    return dtype


def _rewrite_fingerprints(folder: Path, change: Callable[[Json], Json]) -> None:
    """Apply `change` to every mapping in the settings of tables and trainers, and rename the tables to match."""

    def changed(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        return change({key: own if key == "nli" else changed(own) for key, own in value.items()})  # NLI is float32

    for path in sorted([*folder.glob("*/*/settings.json"), *folder.glob("adapters/*/*/settings.json")]):
        if (settings := changed(stored := read_json(path))) != stored:
            write_json(path, settings)
        table = re.fullmatch(r"(.+)-[0-9a-f]{16}", path.parent.name)
        if not table or path.is_relative_to(folder / "adapters"):
            continue
        target = path.parent.with_name(f"{table[1]}-{digest(settings)}")
        if not target.exists():
            path.parent.rename(target)
        elif target != path.parent and not (target / "digest.json").exists():  # the dtype was also named outright
            (target / "pending").mkdir(exist_ok=True)
            for file in list(path.parent.rglob("*.jsonl")):
                file.rename(target / "pending" / f"{path.parent.name}-{file.name}")


def _records(folder: Path, tables: str) -> Iterator[Json]:
    for file in sorted(folder.glob(f"{tables}/**/*.jsonl")):
        yield from _lines(file)


def _lines(file: Path) -> Iterator[Json]:
    """Yield the whole records of a file. A damaged one is made again when it is missed."""
    with file.open("rb") as lines:
        for line in lines:
            with suppress(ValueError):
                yield json.loads(line)
