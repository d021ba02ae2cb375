"""Checkpoints: the base model, adapters and full models, and the files of ours that travel with an adapter."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from reflectune.errors import UserError
from reflectune.inference.identity import adapter_digest
from reflectune.settings.models import DType, GeneratorSettings
from reflectune.settings.summaries import AnswerPrompt, SummaryPrompt
from reflectune.store.atomic import read_json
from reflectune.store.manifest import FORMAT

USAGE_FILE = "reflectune.json"
CALIBRATION_FILE = "calibration.json"
TRAINED_ON_FILE = "trained_on.json"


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


def read_usage(folder: Path) -> AdapterMetadata | None:
    """Return an adapter's usage file, which one trained elsewhere lacks."""
    if not (folder / USAGE_FILE).is_file():
        return None
    values = read_json(folder / USAGE_FILE)
    if values.get("format", FORMAT) > FORMAT:
        raise UserError(f"{folder} has format {values['format']}, from a newer reflectune; upgrade to open it.")
    return AdapterMetadata.model_validate(values)


@dataclass(frozen=True)
class Checkpoint:
    """A model to evaluate: `model` alone, or with the adapter in `folder` on it."""

    name: str
    model: GeneratorSettings
    folder: Path | None = None
    is_adapter: bool = False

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
    def answerer(self) -> "Checkpoint":
        """What gives its plain answers. An adapter that summarizes under the answering prompt is off for those."""
        if self.is_adapter and self.usage and self.usage.summary.answering:
            return Checkpoint("base", self.model)
        return self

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

    def snapshot(self, step: int) -> Path:
        """The adapter after `step` steps."""
        return self.folder / f"step-{step}"

    def stored_settings(self) -> dict[str, Any] | None:
        """Return the settings that this folder was started with."""
        path = self.folder / "settings.json"
        return read_json(path) if path.is_file() else None
