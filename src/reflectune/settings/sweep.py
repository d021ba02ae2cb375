"""Settings of the checkpoint sweep."""

from typing import Literal

from pydantic import Field

from reflectune.settings.base import Settings

Column = Literal["shares", "selfreflect", "accuracy", "confidence", "explanations"]
Output = Literal[
    "results.json", "headline.json", "calibration.json", "figures.csv", "tables.md", "tables.tex", "questions.jsonl"
]


class SweepSettings(Settings):
    """Which checkpoints are evaluated, and on what."""

    checkpoints: tuple[str, ...] = ()  # names in the run, folders, globs or Hub ids; empty: every adapter of the run
    chosen: str | None = None  # the checkpoint to conclude about; None: the best on the development split
    snapshots: bool = True  # with no checkpoints named: also the adapters saved on the way
    splits: tuple[Literal["dev", "test"], ...] = Field(("dev", "test"), min_length=1)
    target: Literal["base", "own"] = "base"
    columns: tuple[Column, ...] = Field(("shares", "selfreflect", "accuracy", "confidence"), min_length=1)
    confidences: tuple[str, ...] = (
        "eagle",
        "adapter_eagle",
        "self_consistency",
        "p_true",
        "likelihood",
        "csl",
        "stated",
    )
    as_written: bool = True  # the judge also scores shares as they are written, which doubles its work
    judge_limit: int | None = Field(None, ge=1)  # questions of the reported split that the judge scores; None: all
    finalists: int | None = Field(None, ge=1)  # only the base and this many best get the columns after selfreflect
    batch_size: int = Field(16, ge=1)
    copies: dict[Output, str] = Field(default_factory=dict)  # where else to write some of the sweep's files
