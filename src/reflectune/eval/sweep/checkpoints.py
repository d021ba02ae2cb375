"""Find the checkpoints of a sweep, set the broken ones aside, and keep their training questions out of it."""

import glob
import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from reflectune.data.questions.question import Question
from reflectune.errors import UserError
from reflectune.inference.manager import ModelManager
from reflectune.settings.training import TRAINERS
from reflectune.store.atomic import read_json
from reflectune.store.checkpoints import Checkpoint, holds_adapter, locate, trainer_of
from reflectune.store.processes import from_all, from_main, is_main
from reflectune.store.run import Run
from reflectune.store.seeds import group_by_seed

log = logging.getLogger(__name__)


@dataclass
class CheckpointSelection:
    """The checkpoints to evaluate, the base first, with what the reader of the results must know about them."""

    checkpoints: list[Checkpoint]
    skipped: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)


def find_checkpoints(run: Run, models: ModelManager) -> CheckpointSelection:
    """Resolve `sweep.checkpoints`. Every process tries each new one, and all skip what failed on any."""
    found, named = CheckpointSelection([run.base]), run.recipe.sweep.checkpoints
    # A trainer may add a snapshot between two processes' looks, so the main one's list counts.
    names = from_main([name for pattern in named for name in _expand(run, pattern)] if named else _adapters_of(run))
    opened: dict[str, tuple[Checkpoint, list[str]]] = {}
    for name in dict.fromkeys(name for name in names if name != "base"):
        try:
            checkpoint = _open(run, name)
            if not any(
                table.path.exists() for table in (run.one_pass("basic", checkpoint), run.samples("greedy", checkpoint))
            ):
                models.model(checkpoint.model, checkpoint.adapter)
            opened[name] = checkpoint, _doubts(run, checkpoint)
        except UserError as error:
            found.skipped[name] = str(error)
    # A process that went on alone with a checkpoint would wait for the others for ever.
    found.skipped = {name: why for own in from_all(found.skipped) for name, why in own.items()}
    for name, (checkpoint, doubts) in opened.items():
        if name not in found.skipped:
            found.checkpoints.append(checkpoint)
            found.warnings += doubts
    for name, why in found.skipped.items() if is_main() else ():
        log.warning("Skipping %s: %s", name, why)
    if named and found.skipped and len(found.checkpoints) == 1:
        raise UserError(f"No checkpoint can be evaluated. {next(iter(found.skipped.values()))}")
    return found


def unseen_questions(run: Run, found: CheckpointSelection) -> list[Question]:
    """Return the evaluation questions that none of the checkpoints is known to have been trained on."""
    trained = set().union(*(checkpoint.trained_on() or () for checkpoint in found.checkpoints))
    questions = [question for question in run.evaluation_questions if question.text_key not in trained]
    if not questions:
        raise UserError("The checkpoints were trained on every evaluation question; name another question set.")
    if seen := len(run.evaluation_questions) - len(questions):
        found.warnings.append(f"{seen} evaluation questions are left out, because a checkpoint was trained on them.")
    return questions


def series_and_step(checkpoint: Checkpoint) -> tuple[str, int | None]:
    """Return the training that a checkpoint belongs to, and its step where its name or usage file tells."""
    if numbered := re.fullmatch(r"(.+)/(?:step|checkpoint)-(\d+)/?", checkpoint.name):
        return numbered[1], int(numbered[2])
    return checkpoint.name.removesuffix("/final"), checkpoint.usage.step if checkpoint.usage else None


def seed_groups(run: Run, checkpoints: Sequence[Checkpoint]) -> dict[str, list[str]]:
    """Name the sets of two or more checkpoints that differ only in their trainers' seeds.

    `main/sft-seed0` and `main/sft-seed1` make `main/sft-seeds`, and their snapshots `main/sft-seeds/step-20`.
    """
    groups: dict[str, list[str]] = {}
    for members in group_by_seed(run.folder, checkpoints):
        folder = Path(str(members[0].adapter)).resolve()
        name = f"{folder.parent.parent.name}/{trainer_of(folder.parent)}-seeds/{folder.name}".removesuffix("/final")
        while name in groups:  # one variant can hold seeds of two settings
            name += "+"
        groups[name] = [member.name for member in members]
    return groups


def _adapters_of(run: Run) -> list[str]:
    """List the built-in trainers' adapters in the registry's order, then those of plug-ins."""
    root, names = run.folder / "adapters", []
    order = {name: place for place, name in enumerate(TRAINERS.names)}
    trainings = sorted((path for path in root.glob("*/*") if path.is_dir()), key=_natural_order)
    for training in sorted(trainings, key=lambda path: order.get(trainer_of(path), len(order))):
        if trainer_of(training) in order or (training / "settings.json").is_file():
            snapshots = training.glob("step-*") if run.recipe.sweep.snapshots else ()
            folders = sorted(snapshots, key=_natural_order) + [training] * (training / "final").exists()
            names += [folder.relative_to(root).as_posix() for folder in folders]
    return names


def _expand(run: Run, pattern: str) -> list[str]:
    if not glob.has_magic(pattern):
        return [pattern]
    for root in (run.folder / "adapters", Path()):
        names = glob.glob(str(Path(pattern).expanduser()), root_dir=root, recursive=True)  # noqa: PTH207
        # TRL leaves a copy of its reference in ref/, which under ZeRO-3 holds the wrong weights.
        if folders := [Path(name) for name in names if (root / name).is_dir() and Path(name).name != "ref"]:
            return [str(folder) for folder in sorted(folders, key=_natural_order)]
    raise UserError(f"No folder matches {pattern}; give a glob of checkpoint folders, or names like main/dpo.")


def _open(run: Run, name: str) -> Checkpoint:
    folder = locate(name, run.folder)
    if holds_adapter(folder):
        return replace(run.adapters.named(str(folder.absolute())), name=name, folder=folder)
    if folder == run.folder / "adapters" / name and not Path(name).is_absolute():
        return run.adapters.named(name)  # says that it is not trained yet
    model = run.recipe.policy.model_copy(update={"model": str(folder), "revision": None, "server": None})
    return Checkpoint(name, model, folder)


def _doubts(run: Run, checkpoint: Checkpoint) -> list[str]:
    doubts = []
    if checkpoint.has_unknown_past:
        doubts.append(f"{checkpoint.name} does not list all its training data, so it may have seen these questions.")
    if run.recipe.summarize.style == "shares" and run.prompt_of(checkpoint).style == "prose":
        doubts.append(
            f"{checkpoint.name} writes prose, so its layout-neutral score and share checks are those of an unreadable "
            "summary. Compare it by the as-written score alone."
        )
    if checkpoint.adapter and not checkpoint.usage:
        base = read_json(checkpoint.adapter / "adapter_config.json").get("base_model_name_or_path")
        if base != run.recipe.policy.model:
            doubts.append(f"{checkpoint.name} names another base model than the recipe's policy, on which it ran here.")
    return doubts


def _natural_order(folder: Path) -> list[str]:
    return [part.zfill(12) if part.isdigit() else part for part in re.split(r"(\d+)", str(folder))]
