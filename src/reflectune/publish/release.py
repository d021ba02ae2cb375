"""The facts that a model card states, gathered from a run and freed of local paths."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import hf_hub_download, metadata_load
from huggingface_hub.utils import httpx

from reflectune.errors import UserError
from reflectune.publish.llama_cpp import GgufType
from reflectune.report.tables import KIND_NAMES, SPLIT_NAMES, interval
from reflectune.settings.models import ModelSettings
from reflectune.settings.training import TRAINERS
from reflectune.store.checkpoints import AdapterMetadata, Checkpoint, TrainerFolder, trainer_of
from reflectune.store.portable import is_commit, public_name, scrubbed
from reflectune.store.results import Results
from reflectune.store.run import Run

_IN_EVERY_RECIPE = {"seed", "questions", "policy", "sample", "summarize", "lora", "plugins"}


@dataclass(frozen=True)
class TrainingFacts:
    """How an adapter was made, as far as the run can vouch for it."""

    questions: int | None
    sets: list[str]
    recipe: dict[str, Any] | None
    settings: dict[str, Any] | None  # what the trainer stored, where the run's recipe no longer leads to it


@dataclass(frozen=True)
class Release:
    """One exported checkpoint."""

    name: str
    repo: str | None
    merged: bool
    gguf: GgufType | None
    trained_here: bool  # if not, `usage` holds the prompts that a sweep would ask it with
    adapter_config: dict[str, Any]
    usage: AdapterMetadata
    base_on_hub: bool
    licence: dict[str, Any]  # the base's `license` keys, as its card has them
    training: TrainingFacts
    evaluation: Results | None

    @property
    def rank(self) -> int:
        """The adapter's largest rank."""
        return int(max([self.adapter_config.get("r") or 1, *(self.adapter_config.get("rank_pattern") or {}).values()]))

    @property
    def pinned_revision(self) -> str | None:
        """The base's commit. A base that was a local folder has none."""
        return self.usage.base_revision if is_commit(self.usage.base_revision) else None


def base_file(base: ModelSettings, name: str) -> Path | None:
    """Return a file of the base model's folder or repository, if it can be had."""
    if Path(base.model).is_dir():
        return path if (path := Path(base.model) / name).is_file() else None
    with suppress(httpx.HTTPError, OSError):
        return Path(hf_hub_download(base.model, name, revision=base.revision))
    return None


def base_licence(base: ModelSettings, base_id: str | None) -> dict[str, Any]:
    """Return what the base model's own card says of its licence, which may be nothing."""
    card = base_file(base, "README.md") or (base_file(ModelSettings(model=base_id), "README.md") if base_id else None)
    with suppress(ValueError, yaml.YAMLError):
        metadata = (metadata_load(card) if card else None) or {}
        found = {key: metadata[key] for key in ("license", "license_name", "license_link") if metadata.get(key)}
        if not str(found.get("license_link", "https://")).startswith("https://"):  # a file of the base's repository
            del found["license_link"]
        return found
    return {}


def training_of(run: Run, checkpoint: Checkpoint) -> TrainingFacts:
    """Give the run's recipe only if it leads to this adapter: a later stage may have stored another."""
    trained_on, folder = checkpoint.trained_on(), Path(str(checkpoint.adapter)).resolve().parent
    count = None if trained_on is None else len(trained_on)
    stage, in_a_run = trainer_of(folder), folder.parent.parent.name == "adapters"
    stored = TrainerFolder(folder, {}).stored_settings() if in_a_run or stage in TRAINERS else None
    with suppress(UserError):  # as when the question files have moved
        is_current = stored and stage in TRAINERS and stored.get("seed") in run.adapters.seeds(stage)
        if stored and is_current and stored == run.adapters.training(stage, stored["seed"]).settings:
            sets = sorted({one.set for one in run.questions.train if one.text_key in (trained_on or ())})
            later = set() if stage == "sft" else {"sft", "judge", "pairs"}
            sections = _IN_EVERY_RECIPE | later | {stage}
            recipe = run.recipe.model_dump(mode="json", include=sections, exclude_defaults=True)
            return TrainingFacts(count, sets, scrubbed(recipe), None)
    return TrainingFacts(count, [], None, scrubbed(stored))


def evaluation_of(results: Results | None, checkpoint: Checkpoint, name: str) -> Results | None:
    """Return the sweep's results of these very weights, under `name`, without those of other checkpoints."""
    if results is None:
        return None
    same = [one.name for one in results.systems if (one.identity or {}).get("adapter") == checkpoint.adapter_digest]
    if not same:
        return None
    own = next((one for one in same if one == results.best), same[0])
    ours = {own} | {one.name for one in results.systems if own in one.seeds}  # with the mean of its training's seeds
    kept = {one.name for one in results.systems if one.kind not in ("checkpoint", "seeds")} | ours
    # Checkpoints from outside the run are named by their paths.
    names = {
        one.name: public_name(one.name) for one in results.systems if one.folder and Path(one.folder).is_absolute()
    }
    names = {one.name: public_name(one.name) for one in results.systems if Path(one.name).is_absolute()} | names
    names[own] = name

    def renamed(item: Any, *fields: str) -> Any:
        return item.model_copy(update={one: names.get(getattr(item, one), getattr(item, one)) for one in fields})

    def reworded(text: str) -> str:
        for old in sorted(names, key=len, reverse=True):
            text = text.replace(old, names[old])
        return text

    parts = {
        "verdict": reworded(results.verdict if own == results.best else _verdict_of_another(results, own)),
        "warnings": [*map(reworded, results.warnings)],
        "systems": [renamed(one, "name") for one in results.systems if one.name in kept],
        "figures": [renamed(one, "system") for one in results.figures if one.system in kept],
        "comparisons": [renamed(one, "system", "against") for one in results.comparisons if one.system in ours],
        "calibrators": {name: results.calibrators[own]} if own in results.calibrators else {},
    }
    return renamed(results, "best", "runner_up", "subject").model_copy(update=parts)


def _verdict_of_another(results: Results, name: str) -> str:
    """The sweep's own verdict is about its best checkpoint, and must not be lent to this one."""
    chosen = (
        f"The sweep chose {results.best}, not this checkpoint." if results.best else "The sweep chose no checkpoint."
    )
    gain = results.figure(name, f"{results.kinds[0]}_gain") if results.kinds else None
    if gain is None or gain.value is None:
        if (skill := results.figure(name, "skill")) and skill.value is not None:
            caution = "It was not tested against the length and shuffled controls, so this may not be introspection."
            return f"{chosen} The skill of {name} is {interval(skill, 100, 0)}% on {skill.n} questions. {caution}"
        return f"{chosen} Its summaries were not scored."
    relation = "cannot be told apart from"
    if gain.low is not None and gain.high is not None and not gain.low <= 0 <= gain.high:
        relation = "beats" if gain.low > 0 else "is worse than"
    caution = " It was not tested against the controls, so this may be style alone." * (relation == "beats")
    return (
        f"{chosen} {name} {relation} the greedy answer on {gain.n} {SPLIT_NAMES[results.split]} questions: "
        f"its {KIND_NAMES[results.kinds[0]]} gain x 1000 is {interval(gain, 1000)}.{caution}"
    )
