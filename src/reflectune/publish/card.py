"""The model card: the facts that it states, gathered from a run and freed of all that is private.

Its wording is in `templates/card.md.jinja`. The verdict comes first, whatever it is.
"""

import json
import re
import shlex
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import mode
from typing import Any

import yaml
from huggingface_hub import EvalResult, HfApi, ModelCardData, hf_hub_download, metadata_load
from huggingface_hub.utils import httpx
from jinja2 import Environment, FileSystemLoader

from reflectune.common import UserError
from reflectune.confidence.calibrator import Calibrator
from reflectune.data.read import PRESETS
from reflectune.inference.chat import Chat
from reflectune.publish.llama_cpp import GgufType
from reflectune.report.tables import KIND_NAMES, SPLIT_NAMES, interval, markdown, markdown_text, result_tables
from reflectune.settings.models import ModelSettings
from reflectune.settings.stages import QuestionSet, QuestionsSettings
from reflectune.settings.training import TRAINERS
from reflectune.store.checkpoints import (
    AdapterMetadata,
    Checkpoint,
    TrainerFolder,
    is_commit,
    is_hub_id,
    public_name,
    scrubbed,
    trainer_of,
)
from reflectune.store.records import Results
from reflectune.store.run import Run

TEMPLATES = Path(__file__).parent / "templates"
EXAMPLE_QUESTION = "Which city is the capital of Australia?"
_EXAMPLES = {
    "number": "Ann has 5 boxes of 12 eggs, and breaks 7. How many are left?",
    "yes_no": "Is Sydney the capital of Australia?",
    "choice": f"{EXAMPLE_QUESTION}\nA. Sydney\nB. Canberra",
}

_IN_EVERY_RECIPE = {"seed", "policy", "sample", "summarize", "lora", "plugins"}
_OF_A_PRIVATE_SET = {"use", "limit", "skip", "format"}
# Names that give nothing away, and that a sweep's sentences use as ordinary words.
_PLAIN_NAMES = {"train", "dev", "test", "validation", "development", "questions", "answers", "data", "all"}
_IN_METADATA: dict[tuple[str, str | None], str] = {
    **{(kind, None): f"SelfReflect, {name} (lower is better)" for kind, name in KIND_NAMES.items()},
    **{(f"{kind}_gain", None): f"SelfReflect gain over greedy, {name}" for kind, name in KIND_NAMES.items()},
    ("share_score", None): "Share score of the stated shares",
    ("skill", None): "Skill (0 is a hedged greedy answer, 1 the teacher)",
    ("total_variation", None): "Total variation of stated shares (lower is better)",
    ("share_spearman", None): "Spearman of stated and true shares",
    ("runner_up_named", None): "Share of summaries that name the runner-up",
    ("accuracy", None): "Accuracy",
    ("auroc", "combined"): "AUROC of the combined confidence",
    ("auroc", "eagle"): "AUROC of EAGLE",
    ("auroc", "adapter_eagle"): "AUROC of EAGLE with the adapter on",
    ("ece", "eagle_calibrated"): "ECE of calibrated EAGLE (lower is better)",
    ("brier", "eagle_calibrated"): "Brier score of calibrated EAGLE (lower is better)",
}


@dataclass(frozen=True)
class TrainingFacts:
    """How an adapter was made, as far as the run can vouch for it."""

    questions: int | None
    sets: list[str]
    recipe: dict[str, Any] | None
    settings: dict[str, Any] | None  # what the trainer stored, where the run's recipe no longer leads to it
    format: str  # of most of its questions, each format having its own prompt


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
    results: Results | None

    @property
    def revision(self) -> str | None:
        """The base's commit. A base that was a local folder has none."""
        return self.usage.base_revision if is_commit(self.usage.base_revision) else None


def model_card(release: Release, chat: Chat, loader: str, calibrator: Calibrator | None) -> str:
    """Return the text of `README.md`. `loader` names the auto class of transformers that loads the model."""
    # All but the option by which reflectune keeps an export's template from adding its prompt.
    options = {name: value for name, value in chat.template_options.items() if name != "add_summary_prompt"}
    named = {name: value for name, value in options.items() if name in str(chat.tokenizer.chat_template)}
    ranks = [release.adapter_config.get("r") or 1, *(release.adapter_config.get("rank_pattern") or {}).values()]
    form = release.training.format if release.usage.summary.reflects else "short"  # all that a template can add
    environment = Environment(loader=FileSystemLoader(TEMPLATES), trim_blocks=True, keep_trailing_newline=True)
    environment.filters.update(text=markdown_text, quote=shlex.quote, public_name=public_name, fenced=_fenced)
    environment.filters.update(json=json.dumps, yaml=partial(yaml.safe_dump, sort_keys=False, allow_unicode=True))
    card = environment.get_template("card.md.jinja").render(
        vars(release),
        metadata=_metadata(release).to_yaml(),
        revision=release.revision,
        question=_EXAMPLES.get(form, EXAMPLE_QUESTION),
        form=form,
        loader=loader,
        options=options,
        server_options=named and shlex.quote(json.dumps(named)),
        rank=max(8, 2 ** (max(ranks) - 1).bit_length()),  # vLLM takes powers of two
        tables=map(markdown, result_tables(release.results) if release.results else ()),
        calibrator=calibrator,
    )
    return re.sub(r"\n{3,}", "\n\n", card)


def _fenced(code: str, language: str) -> str:
    """Fence code with more backticks than it holds in a row."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
    return f"{fence}{language}\n{code.rstrip()}\n{fence}\n"


def _metadata(release: Release) -> ModelCardData:
    results = release.results
    figures = results and [
        EvalResult(
            task_type="question-answering",
            dataset_type=re.sub(r"[^\w.-]+", "-", one.set, flags=re.ASCII),
            dataset_name=one.set,
            dataset_split=one.split,
            metric_type="_".join(filter(None, (one.method, one.metric))),
            metric_name=_IN_METADATA[one.metric, one.method],
            metric_value=one.value,
            metric_args={"low": one.low, "high": one.high, "n": one.n},
        )
        for one in results.figures
        if (one.system, one.split) == (release.name, results.split)
        if (one.metric, one.method) in _IN_METADATA and one.value is not None
    ]
    fields = dict(release.licence)
    if release.base_on_hub:
        fields["base_model"] = release.usage.base_model
        fields["base_model_relation"] = "finetune" if release.merged else "adapter"
    return ModelCardData(
        model_name=release.repo or release.name,
        library_name="transformers" if release.merged else "peft",
        pipeline_tag="text-generation",
        tags=["reflectune", "uncertainty", "lora"],
        eval_results=figures or None,
        **fields,
    )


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


def private_sets(run: Run, results: Results | None) -> dict[str, str]:
    """Return an alias for each question set whose name is only that of a file or of a dataset that is not public."""
    sets = run.recipe.questions.all_sets
    if results:
        sets += QuestionsSettings.model_validate(results.provenance["recipe"]["questions"]).all_sets
    unnamed = (
        one for one in sets if one.name == QuestionSet(source=one.source, config=one.config, split=one.split).name
    )
    names = dict.fromkeys(one.name for one in unnamed if one.name not in _PLAIN_NAMES and not _is_public(one.source))
    return {name: f"private set {number}" for number, name in enumerate(names, 1)}


def _is_public(source: str) -> bool:
    if source.lower() in ("quickstart", "demo", "drills", *PRESETS):
        return True
    if is_hub_id(source) and public_name(source) == source:  # and so no file
        with suppress(httpx.HTTPError, OSError):
            return bool(HfApi().repo_exists(source, repo_type="dataset", token=False))
    return False


def training_of(run: Run, checkpoint: Checkpoint, aliases: dict[str, str]) -> TrainingFacts:
    """Give the run's recipe only if it leads to this adapter: a later stage may have stored another."""
    trained_on, folder = checkpoint.trained_on(), Path(str(checkpoint.adapter)).resolve().parent
    count = None if trained_on is None else len(trained_on)
    stage, in_a_run = trainer_of(folder), folder.parent.parent.name == "adapters"
    stored = TrainerFolder(folder, {}).stored_settings() if in_a_run or stage in TRAINERS else None
    form = "short"
    with suppress(UserError):  # as when the question files have moved
        own = [one for one in run.questions.train if one.text_key in (trained_on or ())]
        form = mode([one.format for one in own] or [form])
        is_current = stored and stage in TRAINERS and stored.get("seed") in run.adapters.seeds(stage)
        if stored and is_current and stored == run.adapters.training(stage, stored["seed"]).settings:
            sets = sorted({aliases.get(one.set, one.set) for one in own})
            sections = _IN_EVERY_RECIPE | ({stage} if stage == "sft" else {stage, "sft", "judge", "pairs"})
            recipe = run.recipe.model_dump(mode="json", include=sections, exclude_defaults=True)
            recipe["questions"] = run.recipe.questions.model_dump(include={"dev_share", "test_share", "limit"})
            recipe["questions"]["sets"] = [
                one.model_dump(exclude_defaults=True, include=None if _is_public(one.source) else _OF_A_PRIVATE_SET)
                | {"name": aliases.get(one.name, one.name)}
                for one in run.recipe.questions.all_sets
            ]
            return TrainingFacts(count, sets, scrubbed(recipe), None, form)
    return TrainingFacts(count, [], None, scrubbed(stored), form)


def results_of(results: Results, checkpoint: Checkpoint, name: str, aliases: dict[str, str]) -> Results | None:
    """Return the sweep's results of these very weights, under `name`, without those of other checkpoints."""
    same = [one.name for one in results.systems if (one.identity or {}).get("adapter") == checkpoint.adapter_digest]
    if not same:
        return None
    own = results.best if results.best in same else same[0]
    ours = {own} | {one.name for one in results.systems if own in one.seeds}  # with the mean of its training's seeds
    kept = {one.name for one in results.systems if one.kind not in ("checkpoint", "seeds")} | ours
    # Checkpoints from outside the run are named by their paths, and so are plug-ins.
    paths = [one.name for one in results.systems if any(Path(at or "").is_absolute() for at in (one.name, one.folder))]
    paths += {named for one in results.figures for named in (one.system, one.method or "") if ":" in named}
    names = {old: public_name(old) for old in paths} | {own: name}
    others = {one.name for one in results.systems if one.name not in ours and (one.folder or one.seeds)}
    answers_from_base = any(one.answers_from_base for one in results.systems if one.name == own)

    def renamed(item: Any, *fields: str) -> Any:
        new = {one: names.get(getattr(item, one), getattr(item, one)) for one in fields}
        return item.model_copy(update=new | ({"set": aliases.get(item.set, item.set)} if "system" in fields else {}))

    def reworded(text: str) -> str:
        return _any_of(aliases | names).sub(lambda found: (aliases | names)[found[0]], text)

    def is_own(warning: str) -> bool:
        named = set(_any_of({*ours, *others, "base"}).findall(warning.replace("base model", "")))
        return not named or bool(named & ours) or ("base" in named and answers_from_base)

    sizes = {aliases.get(one, one): size for one, size in results.provenance["questions"].items()}
    parts = {
        "verdict": reworded(results.verdict if own == results.best else _verdict_of_another(results, own)),
        "warnings": [reworded(one) for one in results.warnings if is_own(one)],
        "systems": [renamed(one, "name") for one in results.systems if one.name in kept],
        "figures": [renamed(one, "system", "method") for one in results.figures if one.system in kept],
        "comparisons": [renamed(one, "system", "against") for one in results.comparisons if one.system in ours],
        "calibrators": {name: results.calibrators[own]} if own in results.calibrators else {},
        "overall": aliases.get(results.overall, results.overall),
        "provenance": results.provenance | {"questions": sizes},
    }
    return renamed(results, "best", "runner_up", "subject", "teacher").model_copy(update=parts)


def _any_of(names: Iterable[Any]) -> re.Pattern[str]:
    """Match whole names, so that main/sft is not found in main/sft/step-3."""
    return re.compile(rf"(?<![\w/-])(?:{'|'.join(map(re.escape, sorted(names, key=len, reverse=True)))})(?![\w/-])")


def _verdict_of_another(results: Results, name: str) -> str:
    """The sweep's verdict is about its best checkpoint. It must be neither lent to this one nor kept from it."""
    chosen = f"The sweep chose {results.best}, not this checkpoint," if results.best else "The sweep chose none,"
    headline = results.verdict.partition(". ")[0].removesuffix(".")
    said = [f'{chosen} and said: "{headline}."']
    if (skill := results.figure(name, "skill")) and skill.value is not None:
        said.append(f"The skill of {name} is {interval(skill, 100, 0)}% on {skill.n} questions.")
    gain = results.figure(name, f"{results.kinds[0]}_gain") if results.kinds else None
    if gain and gain.value is not None:
        relation = "beats" if (gain.low or 0) > 0 else "is worse than" if (gain.high or 0) < 0 else None
        said.append(
            f"{name} {relation or 'cannot be told apart from'} the greedy answer on {gain.n} "
            f"{SPLIT_NAMES[results.split]} questions: its {KIND_NAMES[results.kinds[0]]} gain x 1000 is "
            f"{interval(gain, 1000)}."
        )
    caution = "It was not tested against the controls, so any gain may be style alone."
    return " ".join([*said, caution if len(said) > 1 else "The summaries of this checkpoint were not scored."])
