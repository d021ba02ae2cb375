"""The adapters of a run: where each is, what it starts from, and the settings and rows that determine it."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from reflectune.errors import UserError
from reflectune.hashing import digest
from reflectune.settings.training import TRAINERS, trainer_name, trainer_settings
from reflectune.store.checkpoints import AdapterMetadata, Checkpoint, TrainerFolder, holds_adapter, locate
from reflectune.store.records import DpoRow, SftRow, TrainingRow
from reflectune.store.table import differences

if TYPE_CHECKING:
    from reflectune.store.run import Run

Row = TrainingRow | Mapping[str, Any]
_TRAINED_FIELDS = {"text_key", "prompt", "chat_template_kwargs", "completion", "chosen", "rejected"}
_TRAINED_FIELDS |= {"listed", "chosen_listed", "rejected_listed"}


def row_content(row: Row) -> dict[str, Any]:
    """Return what a trainer sees of a row, which is not the scores or sources of a pair."""
    if isinstance(row, TrainingRow):
        return row.model_dump(mode="json", include=_TRAINED_FIELDS if isinstance(row, SftRow | DpoRow) else None)
    if not isinstance(row, Mapping) or not isinstance(row.get("text_key"), str):
        raise UserError(
            "A trainer's row must be a dict with its question's text_key, which keeps that question out of sweeps; "
            "copy it from the question or from the run's own row."
        )
    return dict(row)


class Adapters:
    """Finds a run's adapters. Writes nothing itself. A `stage` is a built-in trainer's name or a plug-in's."""

    def __init__(self, run: "Run") -> None:
        self._run = run
        self._root = run.folder / "adapters"

    def seeds(self, stage: str) -> tuple[int, ...]:
        """Return the seeds that a stage trains. Where a method here is given none, the first counts."""
        section = trainer_settings(self._run.recipe, stage)
        return section.seeds or (self._run.recipe.seed if section.seed is None else section.seed,)

    def trainer(self, stage: str) -> Any:
        """Return the built-in or plug-in that says what a stage trains on, and with which class of TRL's."""
        kind = TRAINERS.load(stage)
        if not all(hasattr(kind, part) for part in ("rows", "trainer_class")):
            raise UserError(f"{stage} is no trainer; make it a class with trainer_class, config_class and rows(run).")
        with TRAINERS.calling(stage):
            return kind()

    def rows(self, stage: str) -> Iterator[Row]:
        """Yield a stage's training rows, or stop with the command that makes them."""
        with TRAINERS.calling(stage):
            yield from self.trainer(stage).rows(self._run)

    def rows_digest(self, stage: str) -> str | None:
        """Return a digest of the rows' content, whatever their order, or `None` while they are not all there."""
        try:
            with TRAINERS.calling(stage):
                each = sorted(digest(row_content(row)) for row in self.rows(stage))
        except UserError:
            if stage not in TRAINERS:
                raise
            return None
        return digest(each)

    def training(self, stage: str, seed: int | None = None) -> TrainerFolder:
        """Return where a trainer's adapters are or will be.

        That is the variant's own folder, unless it has none and another folder holds the same training, finished.
        """
        seed = self.seeds(stage)[0] if seed is None else seed
        name = trainer_name(stage) + f"-seed{seed}" * bool(trainer_settings(self._run.recipe, stage).seeds)
        own = TrainerFolder(self._root / self._run.recipe.variant / name, self._training_settings(stage, seed))
        if own.stored_settings() is None:
            for folder in self._begun(stage):
                other = TrainerFolder(folder, own.settings)
                if other.is_finished and not other.has_other_rows(self.rows_digest(stage)):
                    return other
        return own

    def start_of(self, stage: str, seed: int | None = None) -> Checkpoint:
        """Return what a trainer starts from, which is also its reference: the same seed's adapter, if there is one."""
        seed = self.seeds(stage)[0] if seed is None else seed
        section = trainer_settings(self._run.recipe, stage)
        start, begun = getattr(section, "start", "base"), self._begun("sft")
        if start == "base" or (start == "auto" and not begun):
            return self._run.base
        if start not in ("auto", "sft"):
            seeded = f"{start}-seed{seed}"
            by_seed = (self._root / seeded).is_dir() and (section.seeds or not (self._root / start).is_dir())
            return self.named(seeded if by_seed else start)
        sft = self.training("sft", seed if seed in self.seeds("sft") else None)
        if sft.is_finished:
            return self.named(sft.folder.relative_to(self._root).as_posix())
        cause = "There is no finished SFT adapter"
        if begun:
            nearest = sft if sft.stored_settings() else TrainerFolder(begun[0], sft.settings)
            if changes := differences(nearest.stored_settings(), sft.settings):
                cause = f"The SFT adapter in {nearest.folder} was made with other settings ({'; '.join(changes[:3])})"
        raise UserError(
            f"{cause}; run `reflectune sft` with this recipe, or set {section.section}.start to base or to a name "
            "like main/sft."
        )

    def named(self, name: str) -> Checkpoint:
        """Return an adapter by its name in the run (`main/sft`, `main/dpo/step-20`) or by its folder."""
        folder = locate(name, self._run.folder, download=False)
        if not holds_adapter(folder):
            raise UserError(f"There is no adapter {name} in {self._root}; train it first, or give a folder.")
        local = self._run.recipe.policy.model_copy(update={"server": None})
        checkpoint = Checkpoint(name, local, folder, is_adapter=True)
        if checkpoint.usage and checkpoint.usage.base_revision != self._run.revision(local):
            raise UserError(
                f"{name} was trained on {checkpoint.usage.base_model} ({checkpoint.usage.base_revision}), "
                "which is not the recipe's policy; set policy.model and policy.revision to that."
            )
        return checkpoint

    def metadata(self, step: int | None = None) -> AdapterMetadata:
        """Return the usage file of an adapter trained under this recipe."""
        policy = self._run.recipe.policy
        return AdapterMetadata(
            base_model=policy.model,
            base_revision=self._run.revision(policy),
            dtype=self._run.typed_dtype,
            thinking=policy.thinking,
            thinking_tokens=policy.thinking_tokens,
            answer=self._run.answer_prompt,
            summary=self._run.training_prompt,
            step=step,
        )

    def _begun(self, stage: str) -> list[Path]:
        names = (trainer_name(stage), f"{trainer_name(stage)}-seed*")
        return sorted(path.parent for name in names for path in self._root.glob(f"*/{name}/settings.json"))

    def _training_settings(self, stage: str, seed: int) -> dict[str, Any]:
        recipe, trainer = self._run.recipe, self.trainer(stage)
        section = trainer_settings(recipe, stage)
        loss = trainer.loss_settings(self._run) if stage in TRAINERS else {}
        settings = {trainer_name(stage): section.result_options() | loss, "seed": seed}
        start = self.start_of(stage, seed).adapter_digest
        settings |= {"start": start} if start else {"lora": recipe.lora.result_options()}
        if stage not in TRAINERS:
            settings |= {"trainer": TRAINERS.identity(stage), "policy": self._run.describe(recipe.policy)}
        return settings | (trainer.inputs(self._run) if hasattr(trainer, "inputs") else {})
