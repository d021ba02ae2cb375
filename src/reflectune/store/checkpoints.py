"""Checkpoints: the base model, adapters and full models, and the files of ours that travel with an adapter."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from reflectune.confidence.passes import Reflecting
from reflectune.inference.hub import local_folder
from reflectune.inference.identity import adapter_digest, model_revision
from reflectune.inference.manager import ModelManager
from reflectune.settings.models import DType, GeneratorSettings
from reflectune.settings.summaries import AnswerPrompt, SummaryPrompt
from reflectune.store.atomic import read_json
from reflectune.store.migrate import FORMAT, upgraded_usage

UNMERGE_FOLDER = "unmerge"  # in a merged export: the adapter that turns it back into its base
USAGE_FILE = "reflectune.json"
CALIBRATION_FILE = "calibration.json"
TRAINED_ON_FILE = "trained_on.json"
ROWS_FILE = "rows.json"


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
        """The adapter's folder, if it is one."""
        return self.folder if self.is_adapter else None

    @cached_property
    def adapter_digest(self) -> str | None:
        """The digest of the adapter's content, if it is one."""
        return adapter_digest(self.adapter) if self.adapter else None

    @cached_property
    def usage(self) -> AdapterMetadata | None:
        """Its usage file, if it has one."""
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
        return Reflecting(models.backend(self, ["states"]), self.usage.answer, identity)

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
        """The adapter after `step` steps."""
        return self.folder / f"step-{step}"

    def stored_settings(self) -> dict[str, Any] | None:
        """Return the settings that this folder was started with."""
        path = self.folder / "settings.json"
        return read_json(path) if path.is_file() else None


def trainer_of(folder: Path) -> str:
    """Return the trainer that a folder is named for: `sft` for `main/sft` and for `main/sft-seed1`."""
    return folder.name.partition("-seed")[0]
