"""The recipe's sections, and how its values are checked."""

import difflib
from collections.abc import Mapping
from typing import Any, Self, TypeVar, get_args

from pydantic import BaseModel, Field, ValidationError, model_validator

from reflectune.common import UserError
from reflectune.settings.models import GeneratorSettings, JudgeSettings, ModelSettings, NliSettings, Settings
from reflectune.settings.stages import (
    ConfidenceSettings,
    ExplainSettings,
    PairsSettings,
    QuestionsSettings,
    SampleSettings,
    ScoreKind,
    SummarizeSettings,
    SweepSettings,
)
from reflectune.settings.training import (
    TRAINERS,
    DpoSettings,
    GrpoSettings,
    LoraSettings,
    SftSettings,
    trainer_settings,
)

M = TypeVar("M", bound=BaseModel)
_OTHER_STAGES = ("sample", "summarize", "pairs", "explain", "sweep", "report")  # beside the trainers


class Recipe(Settings):
    run_dir: str = "runs/default"
    variant: str = Field("main", pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]*$")
    seed: int = Field(0, ge=0, lt=2**32)
    stages: tuple[str, ...] = ("sample", "summarize", "sft", "pairs", "dpo", "sweep", "report")
    report_to: str | tuple[str, ...] = "none"
    questions: QuestionsSettings = QuestionsSettings()
    policy: GeneratorSettings = GeneratorSettings()
    # Each in turn takes the place of `policy.model`, in a folder of its own, and one table compares them.
    models: tuple[str, ...] = Field((), exclude_if=lambda models: not models)
    judge: JudgeSettings = JudgeSettings()
    nli: NliSettings = NliSettings()
    grader: GeneratorSettings | None = None  # for question sets graded by a model; None: the judge's model
    sample: SampleSettings = SampleSettings()
    summarize: SummarizeSettings = SummarizeSettings()
    lora: LoraSettings = LoraSettings()
    sft: SftSettings = SftSettings()
    pairs: PairsSettings = PairsSettings()
    dpo: DpoSettings = DpoSettings()
    grpo: GrpoSettings = GrpoSettings()
    confidence: ConfidenceSettings = ConfidenceSettings()
    explain: ExplainSettings = ExplainSettings()
    sweep: SweepSettings = SweepSettings()
    plugins: dict[str, dict[str, Any]] = Field(default_factory=dict)  # by class name, the arguments that build it

    @property
    def score_kinds(self) -> tuple[ScoreKind, ...]:
        """The kinds of SelfReflect score that the style allows, the deciding one first."""
        if self.summarize.style == "prose":
            return ("as_written",)
        return ("neutral", "as_written") if self.sweep.as_written else ("neutral",)

    @property
    def rank_by(self) -> ScoreKind:
        """The kind of score that ranks training candidates."""
        return self.pairs.rank_by or self.score_kinds[0]

    @model_validator(mode="before")
    @classmethod
    def _judge_is_the_policy(cls, values: Any) -> Any:
        """Unless the recipe names one. A small judge cannot rank a large policy's summaries."""
        policy, judge = (values.get(name) or {} for name in ("policy", "judge"))
        if not (isinstance(policy, dict) and isinstance(judge, dict)) or "model" in judge:
            return values
        if isinstance(models := values.get("models"), list | tuple) and models:  # scores compare under one judge alone
            policy = policy | {"model": models[0]}
        return values | {"judge": {key: policy[key] for key in ModelSettings.model_fields if key in policy} | judge}

    @model_validator(mode="after")
    def _check(self) -> Self:
        for stage in (stage for stage in self.stages if stage not in _OTHER_STAGES):
            if ":" not in stage and stage not in TRAINERS:
                known = ", ".join([*_OTHER_STAGES, *TRAINERS.names])
                raise ValueError(f"stages names {stage!r}; use {known}, or a trainer as file.py:Name")
            trainer_settings(self, stage)
        if len(self.models) > 1 and (self.policy.server or self.policy.revision):
            raise ValueError("policy.server and policy.revision belong to one model; leave them out, or name one model")
        if self.rank_by == "neutral" and self.summarize.style == "prose":
            raise ValueError("prose states no shares, so it has no layout-neutral score; set pairs.rank_by: as_written")
        return self


def with_overrides(values: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return nested values with each dotted key replaced."""
    values = dict(values)
    for dotted, value in overrides.items():
        head, _, rest = dotted.partition(".")
        if not rest:
            values[head] = value
        elif isinstance(section := values.get(head) or {}, dict):
            values[head] = with_overrides(section, {rest: value})
        else:
            raise UserError(f"{head} is not a section, so {dotted} cannot be set; give {head} as a whole.")
    return values


def merged(under: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    """Lay one recipe's values over another's, section by section."""
    sections = (key for key in over if isinstance(over[key], dict) and isinstance(under.get(key), dict))
    return {**under, **over} | {key: merged(under[key], over[key]) for key in sections}


def with_dtype(settings: M, dtype: str) -> M:
    """Return settings in which every language model whose dtype is `auto` has this one."""
    if isinstance(settings, ModelSettings):
        resolves = settings.dtype == "auto" and not isinstance(settings, NliSettings)
        return settings.model_copy(update={"dtype": dtype}) if resolves else settings
    inner = {name: with_dtype(value, dtype) for name, value in settings if isinstance(value, Settings)}
    return settings.model_copy(update={name: own for name, own in inner.items() if own != getattr(settings, name)})


def validated(schema: type[M], values: Mapping[str, Any]) -> M:
    """Build settings, and turn the first fault into one line."""
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        faults = error.errors()
        fault = next((fault for fault in faults if fault["type"] == "extra_forbidden"), faults[0])
        keys = [str(part) for part in fault["loc"] if "[" not in str(part)]  # brackets name a member of a union
        if fault["type"] == "extra_forbidden":
            known = _keys_at(schema, keys[:-1])
            close = difflib.get_close_matches(keys[-1].lower(), known, n=1)
            cure = f"did you mean {close[0]}?" if close else f"the keys there are {', '.join(known)}."
            raise UserError(f"Unknown recipe key {'.'.join(keys)}; {cure}") from None
        cause = fault["msg"].removeprefix("Value error, ")
        given = "" if isinstance(fault["input"], dict) else f" (given {fault['input']!r:.60})"
        raise UserError(f"Recipe{' key ' + '.'.join(keys) if keys else ''}: {cause}{given}.") from None


def _keys_at(schema: type[BaseModel], path: list[str]) -> list[str]:
    for key in path:
        if key in schema.model_fields:
            kinds = [schema.model_fields[key].annotation]
            for kind in kinds:
                kinds.extend(get_args(kind))
            schema = next((kind for kind in kinds if isinstance(kind, type) and issubclass(kind, BaseModel)), schema)
    return list(schema.model_fields)
