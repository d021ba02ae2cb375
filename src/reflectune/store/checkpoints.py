"""Checkpoints: the base model, adapters and full models, and the files of ours that travel with an adapter."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path, PureWindowsPath
from typing import Any

from pydantic import BaseModel, TypeAdapter, ValidationError

from reflectune.common import UserError, digest
from reflectune.confidence.calibrator import Calibrator
from reflectune.confidence.estimator import Reflecting
from reflectune.inference.identity import ADAPTER_FILES, adapter_digest, local_folder, model_revision
from reflectune.inference.manager import ModelManager
from reflectune.settings.models import DType, GeneratorSettings
from reflectune.settings.stages import AnswerPrompt, SummaryPrompt
from reflectune.store.files import read_json
from reflectune.store.migrate import FORMAT, upgraded_calibration, upgraded_usage

UNMERGE_FOLDER = "unmerge"  # in a merged export: the adapter that turns it back into its base
USAGE_FILE = "reflectune.json"
CALIBRATION_FILE = "calibration.json"
TRAINED_ON_FILE = "trained_on.json"
ROWS_FILE = "rows.json"
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_FILE = re.compile(r"\.(csv|tsv|txt|jsonl?|ndjson|parquet|arrow|feather|xlsx|ya?ml|py|jinja)$", re.IGNORECASE)
_PRIVATE_KEY = re.compile(
    r"(?i)server|copies|checkpoints|.*_dir|(.*(hub|hf|api|auth|access|bearer)_?)?token|.*(api_?key|secret|passw).*"
)
_ADDRESS = re.compile(r"://(?:[^/\s]*@)?([^?\s]*)\S*")  # its user, its host and path, and its query
_PATH_KEY = re.compile(r"model|source|grader|start|deepspeed|resume_from_checkpoint|.*_(path|file|config)")
_PROMPT_KEYS = ("instruction", "examples", "wording")  # which may well start with a slash, as /no_think does
_ROOTED = re.compile(r"/|~/|\.\.?[/\\]|[A-Za-z]:[/\\]")
_PLUGIN = re.compile(r".*\.py:\w+")
_START = re.compile(r'"start": "(\w+)"')  # in a trainer's own settings, and in those of its pairs


class AdapterMetadata(BaseModel):
    """How an adapter was trained to be asked: the content of `reflectune.json`."""

    format: int = FORMAT
    base_model: str
    base_revision: str
    dtype: DType = "auto"
    thinking: bool
    thinking_tokens: int = 1024
    answer: AnswerPrompt
    summary: SummaryPrompt
    step: int | None = None
    unknown_start: bool = False  # it began as an adapter that does not say what it was trained on
    shuffled: bool = False  # it was trained on other questions' shares, as a control


def holds_adapter(folder: Path) -> bool:
    """Tell an adapter's folder from a full model's, and from any other."""
    return (folder / "adapter_config.json").is_file()


def locate(name: str, run_folder: Path | None = None, *, download: bool = True) -> Path:
    """Return the folder of an adapter or a model: by its name in a run (`main/sft`), its path or its Hub id.

    A trainer's folder stands for its final adapter. Without `download`, the folder may not exist.
    """
    places = [*([run_folder / "adapters" / name] if run_folder else []), Path(name).expanduser()]
    for place in places:
        for folder in (place / "final", place):
            if holds_adapter(folder):
                return folder
    if found := next((place for place in places if place.is_dir()), None):
        return found
    return local_folder(name) if download else places[-1]


def read_usage(folder: Path) -> AdapterMetadata | None:
    """Return an adapter's usage file, which one trained elsewhere lacks."""
    if not (folder / USAGE_FILE).is_file():
        return None
    with readable(folder / USAGE_FILE):
        return AdapterMetadata.model_validate(upgraded_usage(read_json(folder / USAGE_FILE), folder))


@dataclass(frozen=True)
class Checkpoint:
    """A model to evaluate: `model` alone, or with the adapter in `folder` on it."""

    name: str
    model: GeneratorSettings
    folder: Path | None = None
    is_adapter: bool = False
    prompt: SummaryPrompt | None = None  # for a model without a usage file, in place of the recipe's

    @property
    def adapter(self) -> Path | None:
        return self.folder if self.is_adapter else None

    @cached_property
    def adapter_digest(self) -> str | None:
        return adapter_digest(self.adapter) if self.adapter else None

    @cached_property
    def usage(self) -> AdapterMetadata | None:
        return read_usage(self.folder) if self.folder else None

    @property
    def start_digest(self) -> str | None:
        """The digest of the adapter that its training began from, where its trainer's folder tells."""
        settings = TrainerFolder(self.adapter.parent, {}).stored_settings() if self.adapter else None
        return settings.get("start") if isinstance(settings, dict) else None

    @property
    def answerer(self) -> "Checkpoint":
        """What gives its plain answers. An adapter that summarizes under the answering prompt is off for those."""
        if self.is_adapter and self.usage and self.usage.summary.answering:
            return Checkpoint("base", self.model)
        if self.folder and (self.folder / UNMERGE_FOLDER).is_dir():
            return Checkpoint("base", self.model, self.folder / UNMERGE_FOLDER, is_adapter=True)
        return self

    def reflecting(self, models: ModelManager) -> Reflecting | None:
        """Return what `adapter_eagle` reads, if it was trained to reflect."""
        if not (self.usage and self.usage.summary.reflects):
            return None
        identity = self.adapter_digest or model_revision(self.model)
        return Reflecting(models.backend(self, ["states"]), self.usage.answer, identity, self.usage.summary.finals)

    @property
    def is_control(self) -> bool:
        """Whether it is a shuffled control, which is a rival of the best checkpoint and never a candidate."""
        return bool(self.usage and self.usage.shuffled)

    @property
    def has_unknown_past(self) -> bool:
        """Whether it may have been trained on questions that `trained_on` lacks."""
        listed = self.folder is None or (self.folder / TRAINED_ON_FILE).is_file()
        return not listed or bool(self.usage and self.usage.unknown_start)

    def trained_on(self) -> set[str] | None:
        """Return the text keys of the questions that it was trained on, where that is known."""
        if self.folder is None or not (self.folder / TRAINED_ON_FILE).is_file():
            return None
        return set(read_json(self.folder / TRAINED_ON_FILE))


@dataclass(frozen=True)
class TrainerFolder:
    """One trainer's folder, `adapters/<variant>/<stage>`, and the settings that determine its adapters."""

    folder: Path
    settings: dict[str, Any]

    @property
    def final(self) -> Path:
        """The finished adapter. It appears whole or not at all."""
        return self.folder / "final"

    @property
    def is_finished(self) -> bool:
        """Whether it holds the final adapter of these settings."""
        return self.final.exists() and self.stored_settings() == self.settings

    def has_other_rows(self, rows_digest: str | None) -> bool:
        """Tell whether it is known to have been started on other rows. Without a digest, its settings alone count."""
        path = self.folder / ROWS_FILE
        return rows_digest is not None and path.is_file() and read_json(path) != {"digest": rows_digest}

    def snapshot(self, step: int) -> Path:
        return self.folder / f"step-{step}"

    def stored_settings(self) -> dict[str, Any] | None:
        """Return the settings that this folder was started with."""
        path = self.folder / "settings.json"
        return read_json(path) if path.is_file() else None


def trainer_of(folder: Path) -> str:
    """Return the trainer that a folder is named for: `sft` for `main/sft` and for `main/sft-seed1`."""
    return folder.name.partition("-seed")[0]


def is_commit(revision: str) -> bool:
    """Tell a Hub commit from the digest that stands for a local model's files."""
    return re.fullmatch(r"[0-9a-f]{40}", revision) is not None


def is_hub_id(name: str) -> bool:
    return _HUB_ID.fullmatch(name) is not None


def public_name(name: str) -> str:
    """Return a Hub id as it is, and only the last part of a path."""
    if is_hub_id(name) and not _FILE.search(name) and not Path(name).exists():
        return name
    return PureWindowsPath(name).name or "local"  # which takes both kinds of slash


def scrubbed(value: Any, key: str = "") -> Any:
    """Return JSON-like settings without servers, secrets and folders, and with each path cut to its last part."""
    if key in _PROMPT_KEYS:
        return value
    if isinstance(value, dict):
        return {name: scrubbed(one, name) for name, one in value.items() if not _PRIVATE_KEY.fullmatch(name)}
    if isinstance(value, list):
        return [scrubbed(one, key) for one in value]
    if isinstance(value, str) and (_PATH_KEY.fullmatch(key) or _ROOTED.match(value) or _PLUGIN.fullmatch(value)):
        return public_name(value)
    return _ADDRESS.sub(r"://\1", value) if isinstance(value, str) else value


@contextmanager
def readable(path: Path) -> Iterator[None]:
    """Turn the failure to read a JSON file of the wrong shape into one line."""
    try:
        yield
    except (ValidationError, AttributeError, TypeError):
        raise UserError(f"{path} does not hold what it should; copy or export the adapter again.") from None


def read_calibration(path: str | Path) -> Calibrator:
    """Read a calibration file. This imports nothing that it names."""
    try:
        values = TypeAdapter(dict[str, Any]).validate_json(Path(path).expanduser().read_bytes())
        return Calibrator.model_validate(upgraded_calibration(values))
    except OSError as error:
        raise UserError(f"Cannot read the calibration {path} ({error.strerror}); check the path.") from None
    except ValidationError as error:
        fault = error.errors()[0]
        cause = f"{'.'.join(map(str, fault['loc']))} {fault['msg']}".strip()
        cure = "make one with `reflectune calibrate`"
        raise UserError(f"{path} is no calibration file ({cause:.100}); {cure}.") from None


def calibration_in(folder: Path) -> Calibrator | None:
    """Return an adapter's own calibration, which it has only after a sweep."""
    return read_calibration(folder / CALIBRATION_FILE) if (folder / CALIBRATION_FILE).is_file() else None


def group_by_seed(run_folder: Path, checkpoints: Sequence[Checkpoint]) -> list[list[Checkpoint]]:
    """Return the sets of two or more that had the same training up to the same step. Equal weights count once."""

    @cache
    def by_digest() -> dict[str | None, Path]:
        folders = [*run_folder.glob("adapters/*/*/final"), *run_folder.glob("adapters/*/*/step-*")]
        return {adapter_digest(one): one for one in folders if all((one / name).is_file() for name in ADAPTER_FILES)}

    def without_seed(adapter: Path, later: frozenset[str] = frozenset()) -> str | None:
        settings = TrainerFolder(adapter.parent, {}).stored_settings()
        if not isinstance(settings, dict) or "seed" not in settings:
            return None

        def seedless(start: re.Match[str]) -> str:
            folder = None if start[1] in later else by_digest().get(start[1])  # a copied folder can start from itself
            return (folder and without_seed(folder, later | {start[1]})) or start[0]

        return digest(_START.sub(seedless, json.dumps(settings | {"seed": None}, sort_keys=True)), adapter.name)

    groups: dict[str, dict[str | None, Checkpoint]] = {}
    for checkpoint in checkpoints:
        if checkpoint.adapter and (training := without_seed(checkpoint.adapter.resolve())):
            groups.setdefault(training, {}).setdefault(checkpoint.adapter_digest, checkpoint)
    return [list(group.values()) for group in groups.values() if len(group) > 1]
