"""The adapters of a run: where each is, what it starts from, and the settings that determine it."""

from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from reflectune.errors import UserError
from reflectune.settings.training import DEFAULT_LOSS, LOSSES
from reflectune.store.checkpoints import AdapterMetadata, Checkpoint, TrainerFolder
from reflectune.store.table import differences

if TYPE_CHECKING:
    from reflectune.store.run import Run

Trainer = Literal["sft", "dpo", "grpo"]


class Adapters:
    """Finds a run's adapters. Writes nothing itself."""

    def __init__(self, run: "Run") -> None:
        self._run = run

    def training(self, stage: Trainer) -> TrainerFolder:
        """Return where a trainer's adapters are or will be.

        That is the variant's own folder, unless it has none and another variant has finished the same training.
        """
        own = TrainerFolder(
            self._run.folder / "adapters" / self._run.recipe.variant / stage, self._training_settings(stage)
        )
        if own.stored_settings() is None:
            for folder in sorted(self._run.folder.glob(f"adapters/*/{stage}")):
                other = TrainerFolder(folder, own.settings)
                if other.final.exists() and other.stored_settings() == own.settings:
                    return other
        return own

    def start_of(self, stage: Literal["dpo", "grpo"]) -> Checkpoint:
        """Return what a preference trainer starts from, which is also its reference."""
        start = getattr(self._run.recipe, stage).start
        begun = sorted(self._run.folder.glob("adapters/*/sft/settings.json"))
        if start == "base" or (start == "auto" and not begun):
            return self._run.base
        if start not in ("auto", "sft"):
            return self.named(start)
        sft = self.training("sft")
        if sft.final.exists() and sft.stored_settings() == sft.settings:
            return self.named(sft.folder.relative_to(self._run.folder / "adapters").as_posix())
        cause = "There is no finished SFT adapter"
        if begun:
            nearest = sft if sft.stored_settings() else TrainerFolder(begun[0].parent, sft.settings)
            if changes := differences(nearest.stored_settings(), sft.settings):
                cause = f"The SFT adapter in {nearest.folder} was made with other settings ({'; '.join(changes[:3])})"
        raise UserError(
            f"{cause}; run `reflectune sft` with this recipe, or set {stage}.start to base or to a name like main/sft."
        )

    def named(self, name: str) -> Checkpoint:
        """Return an adapter by its name in the run (`main/sft`, `main/dpo/step-20`) or by its folder."""
        inside = self._run.folder / "adapters" / name
        for folder in (inside / "final", inside, Path(name).expanduser()):
            if (folder / "adapter_config.json").is_file():
                local = self._run.recipe.policy.model_copy(update={"server": None})
                checkpoint = Checkpoint(name, local, folder, is_adapter=True)
                if checkpoint.usage and checkpoint.usage.base_revision != self._run.revision(local):
                    raise UserError(
                        f"{name} was trained on {checkpoint.usage.base_model} ({checkpoint.usage.base_revision}), "
                        "which is not the recipe's policy; set policy.model and policy.revision to that."
                    )
                return checkpoint
        raise UserError(
            f"There is no adapter {name} in {self._run.folder / 'adapters'}; train it first, or give a folder."
        )

    def metadata(self, step: int | None = None) -> AdapterMetadata:
        """Return the usage file of an adapter trained under this recipe."""
        policy = self._run.recipe.policy
        return AdapterMetadata(
            base_model=policy.model,
            base_revision=self._run.revision(policy),
            dtype=policy.dtype,
            thinking=policy.thinking,
            thinking_tokens=policy.thinking_tokens,
            answer=self._run.answer_prompt,
            summary=self._run.training_prompt,
            step=step,
        )

    def _training_settings(self, stage: Trainer) -> dict[str, Any]:
        recipe = self._run.recipe
        section = getattr(recipe, stage)
        settings = {stage: section.result_options(), "seed": recipe.seed if section.seed is None else section.seed}
        if stage == "sft" and (loss := recipe.sft.loss) != DEFAULT_LOSS:
            settings["sft"] |= {
                "loss": LOSSES.identity(loss),
                "loss_options": recipe.plugins.get(loss.rpartition(":")[2], {}),
            }
        start = None if stage == "sft" else self.start_of(stage).adapter_digest
        settings |= {"start": start} if start else {"lora": recipe.lora.result_options()}
        if stage == "grpo":
            data = {"prompts": self._run.sft_data().settings, "scores": self._run.scores().settings}
            return {
                **settings,
                "data": data,
                "limit": self._run.recipe.pairs.limit,
                "rank_by": self._run.recipe.rank_by,
            }
        return {**settings, "data": (self._run.sft_data() if stage == "sft" else self._run.dpo_data()).settings}
