"""The commands that follow from a conclusion, complete enough to be pasted into a shell."""

import math
import shlex
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from reflectune.report.conclusion import Conclusion
from reflectune.report.evidence import shuffled_controls, training_of
from reflectune.report.overview import checkpoint_in_focus
from reflectune.store.manifest import read_manifest
from reflectune.store.results import Results

_QUESTION = "Who wrote Dracula?"
_TRAINING = "[sample,summarize,sft,sweep,report]"


@dataclass(frozen=True)
class Step:
    """A command, as the words after `reflectune`, and what it is for."""

    purpose: str
    words: tuple[str, ...]

    @property
    def command(self) -> str:
        """The line for a shell."""
        return shlex.join(["reflectune", *self.words])


def next_steps(results: Results, conclusion: Conclusion, folder: Path) -> list[Step]:
    """Return two or three commands, the one that the advice calls for first."""
    run = shortest(folder)
    steps = [*_advised(results, conclusion, folder), _ask(results, folder)]
    if conclusion.kind == "ship":
        steps.append(Step("export it, with its model card", ("publish", run)))
        variant, _ = training_of(str(results.best))
        if not shuffled_controls(results) and results.teacher in ("exact", "tally") and _trainable(results):
            trained_here = variant != "main" and variant in read_manifest(folder)["variants"]
            words = ("run", run, "--shuffled-control", *["--variant", variant] * trained_here)
            steps.append(Step("train the shuffled control, and compare", words))
    if len(steps) < 2:
        steps.append(Step("print every table, and write the report", ("report", run, "--verbose")))
    return steps


def _advised(results: Results, conclusion: Conclusion, folder: Path) -> list[Step]:
    run, recipe = shortest(folder), results.provenance["recipe"]
    every = ("--sweep.checkpoints", "[]") if recipe["sweep"]["checkpoints"] else ()
    if conclusion.sweep_with:
        key, value = conclusion.sweep_with
        return [Step(f"sweep again, with {key} changed", ("sweep", run, f"--{key}", value))]
    if conclusion.kind == "judge":
        # On a run's own answers the check tallies the teacher's samples, and the exact teacher draws none.
        which = ("--judge", recipe["judge"]["model"]) if results.teacher == "exact" else ("--run", run)
        return [Step("test the judge", ("check-judge", *which))]
    if conclusion.needed and (limit := _raised_limit(results, conclusion.needed)):
        return [Step("evaluate on more of your questions", ("sweep", run, "--questions.limit", str(limit)))]
    if not _trainable(results):
        return []
    if conclusion.kind == "untrained":
        return [Step("train an adapter, and evaluate it", ("run", run, "--stages", _TRAINING, *every))]
    if conclusion.kind == "control":
        changes = ("--variant", _unused(folder, "real"), "--summarize.shuffle_shares", "false", *every)
        return [Step("the real adapter", ("run", run, *changes))]
    if conclusion.kind in ("style", "collapsed"):
        return _retrained(results, conclusion, folder, every)
    return []


def _retrained(results: Results, conclusion: Conclusion, folder: Path, every: tuple[str, ...]) -> list[Step]:
    """A new variant starts from the recipe of the run's first, so that is the one whose value is changed."""
    variants = read_manifest(folder)["variants"]
    recipe = next(iter(variants.values()))["recipe"] if variants else results.provenance["recipe"]
    _, stage = training_of(str(results.best))
    if conclusion.kind == "collapsed" and stage in ("dpo", "grpo"):
        name, purpose = "gentler", f"a gentler {stage.upper()}"
        changes = [f"--{stage}.learning_rate", f"{recipe[stage]['learning_rate'] / 4:.2g}"]
    else:
        stage, name, purpose = "sft", "longer", "train again, twice as long"
        key = "max_steps" if recipe["sft"].get("max_steps", 0) > 0 else "num_train_epochs"
        longest = max(one["recipe"]["sft"].get(key, 0) for one in [*variants.values(), {"recipe": recipe}])
        changes = [f"--sft.{key}", f"{2 * longest:g}"]
    if recipe["summarize"]["shuffle_shares"]:
        changes += ["--summarize.shuffle_shares", "false"]
    if not {stage, "sweep"} <= set(recipe["stages"]):
        changes += ["--stages", _TRAINING.replace("sft", "sft" if stage == "sft" else f"sft,pairs,{stage}")]
    return [Step(purpose, ("run", shortest(folder), "--variant", _unused(folder, name), *changes, *every))]


def _ask(results: Results, folder: Path) -> Step:
    focus = checkpoint_in_focus(results)
    system = next(one for one in results.systems if one.name == focus)
    if system.folder is None:
        policy = results.provenance["recipe"]["policy"]["model"]
        return Step("see the base model's own answers and their shares", ("ask", _QUESTION, "--model", policy))
    place = folder / system.folder
    if not (system.identity or {}).get("adapter"):
        return Step("see its answers and their shares", ("ask", _QUESTION, "--model", shortest(place)))
    place = place.parent if place.name == "final" else place
    return Step("try it", ("ask", _QUESTION, "--adapter", shortest(place)))


def _raised_limit(results: Results, needed: int) -> int | None:
    """Return a `questions.limit` that yields about so many questions, if that limit is what cut a set short."""
    limit = results.provenance["recipe"]["questions"]["limit"]
    if limit and any(sum(splits.values()) == limit for splits in results.provenance["questions"].values()):
        return int(math.ceil(limit * needed / results.count() / 100) * 100)
    return None


def _trainable(results: Results) -> bool:
    return any(splits["train"] for splits in results.provenance["questions"].values())


def _unused(folder: Path, name: str) -> str:
    names = (f"{name}-{number}" if number > 1 else name for number in count(1))
    return next(one for one in names if not (folder / "adapters" / one).exists())


def shortest(path: Path) -> str:
    """Write a path as short as it can be from here, and so that it is not taken for an option."""
    shown = str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
    return f"./{shown}" if shown.startswith(("-", "~")) else shown
