"""Find models and adapters, and identify them by what they hold, never by a path or a name alone."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from huggingface_hub import hf_hub_download, snapshot_download

from reflectune.common import UserError, digest, first_line

if TYPE_CHECKING:  # the engine runs without pydantic
    from reflectune.settings.models import ModelSettings

ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")
_FILES = ["*.json", "*.safetensors", "*.jinja", "*.model", "*.txt", "*.py", "adapter_model.bin"]
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json")
_MODEL_SUFFIXES = {".safetensors", ".bin", ".json", ".jinja", ".model", ".txt", ".py"}
# A 70B model is 140 GB, too much to read at every stage. Past 256 MiB, a file is read at 4,096 evenly spaced
# places: one every 1.2 MB of a 5 GB shard, and so several in every weight matrix.
_WHOLE_UP_TO, _PLACES, _BLOCK = 2**28, 4096, 2**13


def local_folder(name: str) -> Path:
    """Return a folder as it is, or download a Hub repository's top-level weights and settings."""
    if Path(name).expanduser().is_dir():
        return Path(name).expanduser()
    if name.count("/") != 1 or name.startswith((".", "/", "~")):
        raise UserError(f"There is no folder {name}; give an adapter's or a model's folder, or a Hub id.")
    try:
        folder = Path(snapshot_download(name, allow_patterns=_FILES, ignore_patterns=["*/*"]))
        if (folder / "reflectune.json").is_file() and (folder / "config.json").is_file():  # a merged export
            snapshot_download(name, allow_patterns=["unmerge/*"])
        return folder
    except (OSError, ValueError) as error:
        raise UserError(f"{name} is neither a folder nor a Hub id that you can read ({first_line(error)}).") from error


def has_vocabulary(adapter: Path) -> bool:
    return any((adapter / name).is_file() for name in _TOKENIZER_FILES)


def has_tokenizer(adapter: Path | None) -> bool:
    """Tell whether an adapter brings a tokenizer or a chat template of its own."""
    return adapter is not None and (has_vocabulary(adapter) or (adapter / "chat_template.jinja").is_file())


def model_revision(settings: ModelSettings) -> str:
    """Return a Hub model's commit, or a digest of a local model's files."""
    folder = Path(settings.model)
    if (folder / "config.json").is_file():
        return files_digest(path for path in folder.iterdir() if path.suffix in _MODEL_SUFFIXES)
    if folder.exists() or settings.model.startswith((".", "/", "~")):
        raise UserError(f"{folder} holds no config.json; give a folder written by save_pretrained, or a Hub id.")
    try:
        return Path(hf_hub_download(settings.model, "config.json", revision=settings.revision)).parent.name
    except (OSError, ValueError) as error:
        cure = "check its Hub id or folder, and your access to it"
        raise UserError(f"Cannot find the model {settings.model}; {cure}. ({first_line(error)})") from error


def describe_model(settings: Any, revision: str) -> dict[str, Any]:
    """Return what determines a model's outputs. Where it is kept and on which devices it runs do not."""
    described: dict[str, Any] = {"revision": revision, "dtype": settings.dtype, "load_in_4bit": settings.load_in_4bit}
    if hasattr(settings, "server"):  # a model that generates
        described["thinking"] = settings.thinking and settings.thinking_tokens
        server = settings.server  # two may serve other weights under one name, so its address counts
        described["server"] = server and [server.kind, server.model, digest(server.url.rstrip("/"))]
    return described


def files_digest(paths: Iterable[Path], *, whole: bool = False) -> str:
    hashed = hashlib.sha256()
    for path in sorted(paths):
        size = path.stat().st_size
        hashed.update(f"{path.name}:{size}".encode())
        with path.open("rb") as file:
            if whole or size <= _WHOLE_UP_TO:
                hashed.update(hashlib.file_digest(file, "sha256").digest())
            else:
                for offset in range(0, size, size // _PLACES):
                    file.seek(offset)
                    hashed.update(file.read(_BLOCK))
    return hashed.hexdigest()[:16]


def adapter_digest(folder: Path) -> str:
    paths = (folder / ADAPTER_FILES[0], adapter_weights(folder))
    for path in paths:
        if not path.is_file():
            raise UserError(f"{folder} is not a whole PEFT adapter: it has no {path.name}.")
    return files_digest(paths, whole=True)


def adapter_weights(folder: Path) -> Path:
    """Return the file of an adapter's weights. Like PEFT, take the older .bin only where it stands alone."""
    usual, older = folder / ADAPTER_FILES[1], folder / "adapter_model.bin"
    return older if older.is_file() and not usual.is_file() else usual


def tokenizer_digest(adapter: Path) -> str | None:
    """Digest the tokenizer and chat template that an adapter brings, if it does."""
    if not has_tokenizer(adapter):
        return None
    patterns = ("tokenizer*", "vocab.json", "merges.txt", "tekken.json", "*tokens*.json", "chat_template.jinja")
    return files_digest({path for pattern in patterns for path in adapter.glob(pattern) if path.is_file()})
