"""Find the folder of an adapter or a model that a user names."""

from pathlib import Path

from reflectune.errors import UserError, first_line

_FILES = ["*.json", "*.safetensors", "*.jinja", "*.model", "*.txt", "*.py", "adapter_model.bin"]
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json")


def local_folder(name: str) -> Path:
    """Return a folder as it is, or download a Hub repository's top-level weights and settings."""
    if Path(name).expanduser().is_dir():
        return Path(name).expanduser()
    if name.count("/") != 1 or name.startswith((".", "/", "~")):
        raise UserError(f"There is no folder {name}; give an adapter's or a model's folder, or a Hub id.")
    from huggingface_hub import snapshot_download

    try:
        folder = Path(snapshot_download(name, allow_patterns=_FILES, ignore_patterns=["*/*"]))
        if (folder / "reflectune.json").is_file() and (folder / "config.json").is_file():  # a merged export
            snapshot_download(name, allow_patterns=["unmerge/*"])
        return folder
    except (OSError, ValueError) as error:
        raise UserError(f"{name} is neither a folder nor a Hub id that you can read ({first_line(error)}).") from error


def has_vocabulary(adapter: Path) -> bool:
    """Tell whether a whole tokenizer was saved with an adapter."""
    return any((adapter / name).is_file() for name in _TOKENIZER_FILES)


def has_tokenizer(adapter: Path | None) -> bool:
    """Tell whether an adapter brings a tokenizer or a chat template of its own."""
    return adapter is not None and (has_vocabulary(adapter) or (adapter / "chat_template.jinja").is_file())
