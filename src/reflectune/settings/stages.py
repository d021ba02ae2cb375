"""The recipe's sections for questions, samples, summaries, pairs, confidences, explanations and the sweep."""

import re
from pathlib import PurePath
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import AfterValidator, Field, NonNegativeFloat, model_validator

from reflectune.common import Registry
from reflectune.settings.models import GeneratorSettings, Settings, requires_placeholders
from reflectune.settings.protocol import AnswerFormat

Use = Literal["auto", "train", "dev", "test", "eval"]
T = TypeVar("T")
Distinct = Annotated[tuple[T, ...], AfterValidator(lambda listed: tuple(dict.fromkeys(listed)))]
ColumnNames = str | Annotated[list[str], Field(min_length=1)]
Style = Literal["shares", "prose"]
ScoreKind = Literal["neutral", "as_written"]
Column = Literal["shares", "selfreflect", "accuracy", "confidence", "explanations"]
Output = Literal[
    "results.json", "headline.json", "calibration.json", "figures.csv", "tables.md", "tables.tex", "questions.jsonl"
]
Kind = Literal["words", "chain"]
Reader = Literal["model", "rule"]
ESTIMATORS = Registry(
    "confidence",
    "(question: str, answer: str) -> float | None",
    eagle="reflectune.confidence.eagle:Eagle",
    adapter_eagle="reflectune.confidence.eagle:AdapterEagle",
    self_consistency="reflectune.confidence.baselines:SelfConsistency",
    p_true="reflectune.confidence.baselines:PTrue",
    likelihood="reflectune.confidence.baselines:Likelihood",
    csl="reflectune.confidence.baselines:Csl",
    stated="reflectune.confidence.baselines:Stated",
    sequence_probability="reflectune.confidence.baselines:SequenceProbability",
    semantic_entropy="reflectune.confidence.baselines:SemanticEntropy",
    answer_entropy="reflectune.confidence.baselines:AnswerEntropy",
    probe="reflectune.confidence.baselines:Probe",
)


class Columns(Settings):
    """The names of a source's columns, where they are not the usual ones. `answer.text` reaches into an object."""

    question: str | None = None
    answers: ColumnNames | None = None
    context: ColumnNames | None = None
    choices: ColumnNames | None = None
    id: str | None = None
    split: str | None = None
    messages: str | None = None
    system: str | Literal[False] | None = None  # false: a column of that name is about something else
    history: str | Literal[False] | None = None


class QuestionSet(Settings):
    """One source of questions, and what it is for."""

    source: str = Field(min_length=1)  # a file, a folder, a glob, a preset, a Hub id or "quickstart"
    name: str = ""  # by default from the source
    use: Use = "auto"  # auto: by the split column, else by hash; eval: by hash into dev and test alone
    limit: int | None = Field(default=None, ge=1)
    skip: int = Field(default=0, ge=0)  # leave out the questions that a limit of this size would take
    config: str | None = None  # of a Hub dataset
    split: str | None = None  # of a Hub dataset
    columns: Columns = Columns()
    format: AnswerFormat | None = None
    grader: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _fill_name(cls, given: Any) -> Any:
        if isinstance(given, str):
            given = {"source": given}
        if isinstance(given, dict) and isinstance(given.get("source"), str) and not given.get("name"):
            parts = [_name_of(given["source"]), given.get("config"), given.get("split")]
            return {**given, "name": "-".join(str(part) for part in parts if part)}
        return given


class QuestionsSettings(Settings):
    """The question sets of a run. `source`, with `columns`, `format` and `grader`, is shorthand for one set."""

    source: str | None = Field(default=None, min_length=1)
    columns: Columns = Columns()
    format: AnswerFormat | None = None
    grader: str | None = None
    sets: list[QuestionSet] = Field(default_factory=list)
    dev_share: float = Field(default=0.1, ge=0, le=1)
    test_share: float = Field(default=0.1, ge=0, le=1)
    limit: int | None = Field(default=None, ge=1)  # of each set that has none of its own

    @property
    def all_sets(self) -> list[QuestionSet]:
        """The set that `source` stands for, then `sets`; the quickstart's where there is neither."""
        if self.sets and not self.source:
            return list(self.sets)
        source = self.source or "quickstart"
        return [QuestionSet(source=source, columns=self.columns, format=self.format, grader=self.grader), *self.sets]

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.dev_share + self.test_share > 1:
            raise ValueError("dev_share and test_share add up to more than 1; lower one of them")
        if self.sets and not self.source and (self.format or self.grader or self.columns != Columns()):
            raise ValueError("columns, format and grader go with source; with sets, give them inside each set")
        names = [question_set.name for question_set in self.all_sets]
        for name in names:
            if names.count(name) > 1:
                raise ValueError(f"two question sets are called {name!r}; give one of them another name")
        return self


def _name_of(source: str) -> str:
    """Name a set after its file, with the folder where the file's name says only which split it is."""
    parts = [part for part in PurePath(source).parts if not re.search(r"[*?]|^(/|~|\.\.)$", part)] or ["questions"]
    name = re.sub(r"\.(csv|tsv|txt|jsonl?|ndjson|parquet|arrow|feather|xlsx)$", "", parts[-1], flags=re.IGNORECASE)
    if len(parts) > 1 and re.match(r"(train|dev|val|validation|test)\b", name):
        return f"{parts[-2]}-{name}"
    return name


class AnswerPrompt(Settings):
    """How the policy is asked for a plain answer."""

    instruction: str | None = None  # None: the one that suits each question's format
    examples: bool | tuple[tuple[str, str], ...] = True  # built-in example turns, none, or the user's own
    max_new_tokens: int = Field(32, ge=1)
    # Of the distribution that summaries describe. At 1 it is in no fingerprint.
    temperature: float = Field(1, gt=0, le=2, exclude_if=lambda value: value == 1)


class SampleSettings(AnswerPrompt):
    """The sizes of the three independent sample sets."""

    teacher: int = Field(50, ge=1)
    conditioning: int = Field(50, ge=0)
    held_out: int = Field(50, ge=0)
    floor: float = Field(0.02, ge=1e-5, le=1)  # enumeration follows every prefix that is at least this probable
    batch_size: int = Field(16, ge=1)  # questions


class _SummaryOptions(Settings):
    style: Style = "shares"
    instruction: str | None = None  # None: the one that suits the style
    examples: bool = False
    max_new_tokens: int = Field(96, ge=1)


class SummaryPrompt(_SummaryOptions):
    """How a model is asked for a one-pass summary. Adapters are trained on this prompt."""

    # With this, the prompt is the one for a plain answer, and plain answers come from the base model.
    answering: AnswerPrompt | None = Field(None, exclude_if=lambda value: value is None)
    # With this, the adapter continues the base model's answer: with its share, and this many alternatives with theirs.
    alternatives: int | None = Field(None, ge=0, le=9, exclude_if=lambda value: value is None)
    # With this, it continues a whole reply, and first names that reply's final answer.
    finals: bool = Field(False, exclude_if=lambda value: not value)

    @property
    def reflects(self) -> bool:
        """Whether the adapter continues the base model's answer, and does not write a whole summary."""
        return self.alternatives is not None


class SummarizeSettings(_SummaryOptions):
    """Who writes the training targets, and which optional baselines are written beside them."""

    teacher: str = "auto"  # exact for short answers on local weights, else tally
    # Summaries are of each reply's final answer. None: where the format is long, or a reply may pass 64 tokens.
    final_answers: bool | None = None
    reader: Reader = "model"  # of a sentence's final answer. The rules cost nothing, and read a little worse
    reflect: bool = True  # with the exact teacher or final answers: the base model answers, and the adapter continues
    alternatives: int = Field(2, ge=0, le=9)  # that a reflection names
    summarizer: GeneratorSettings | None = None  # None: the policy
    grouping: Literal["auto", "rule", "entailment"] = "auto"
    max_answers: int = Field(5, ge=1)
    min_share: float = Field(0.05, ge=0, le=1)  # of the alternatives that an exact target names
    round_to: Literal[1, 2, 5, 10] = 1  # in training alone
    shuffle_shares: bool = False  # the shuffled control: SFT targets get another question's shares
    baselines: tuple[str, ...] = ("cot", "few_shot", "sample_and_summarize", "concatenate", "repeated_greedy")
    batch_size: int = Field(32, ge=1)

    @property
    def prompt(self) -> SummaryPrompt:
        """The prompt that asks for a summary in words."""
        return SummaryPrompt(**self.model_dump(include=set(_SummaryOptions.model_fields)))

    @model_validator(mode="after")
    def _shuffling_needs_shares(self) -> Self:
        if self.shuffle_shares and self.teacher == "sample_and_summarize":
            raise ValueError("shuffle_shares rewrites a tally; set teacher: tally")
        return self


class PairsSettings(Settings):
    """How candidates are made and ranked into preference pairs."""

    rank_by: ScoreKind | None = None  # None: layout-neutral for shares, as written for prose
    attempts: int = Field(4, ge=0)  # the model's own: its greedy summary first, then sampled ones
    margin: float = Field(0.002, ge=0)
    max_words: int = Field(60, ge=1)
    per_question: int = Field(6, ge=1)
    limit: int | None = Field(None, ge=1)  # training questions to rank; the others need no judge samples
    all_clozes: bool = Field(False, exclude_if=lambda value: not value)  # never stop judging a candidate early
    # Under a limit, draw from each set in proportion, and not from all together.
    balanced: bool = Field(True, exclude_if=bool)


class SweepSettings(Settings):
    """Which checkpoints are evaluated, and on what."""

    checkpoints: tuple[str, ...] = ()  # names in the run, folders, globs or Hub ids; empty: every adapter of the run
    chosen: str | None = None  # the checkpoint to conclude about; None: the best on the development split
    snapshots: bool = True  # with no checkpoints named: also the adapters saved on the way
    splits: Distinct[Literal["dev", "test"]] = Field(("dev", "test"), min_length=1)
    target: Literal["base", "own"] = "base"
    columns: tuple[Column, ...] = Field(("shares", "selfreflect", "accuracy", "confidence"), min_length=1)
    confidences: Distinct[str] = (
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


class ExplainSettings(Settings):
    """Whose explanations are probed, and how often."""

    checkpoint: str = "base"  # or an adapter, by its name in the run or its folder
    splits: Distinct[Literal["train", "dev", "test"]] = Field(("test",), min_length=1)
    kinds: Distinct[Kind] = Field(("words", "chain"), min_length=1)
    samples: int = Field(5, ge=0)  # for model probing
    paraphrases: int = Field(10, ge=0)  # for sample probing
    paraphrase_rounds: int = Field(2, ge=1)  # each draws `paraphrases` more for the questions that still lack some
    paraphraser: GeneratorSettings | None = None  # also writes the synonyms; None: the policy, without any adapter
    top_k: int = Field(3, ge=1)
    erasure_draws: int = Field(5, ge=0)  # sets of random words that the named ones are compared with
    words_tokens: int = Field(64, ge=1)
    chain_tokens: int = Field(320, ge=1)
    answer_tokens: int = Field(24, ge=1)  # of an early answer
    batch_size: int = Field(256, ge=1)  # prompts in one call, which encodes the example turns once


class RatedExample(Settings):
    """An example turn. A right answer is shown with the top score, or "true"; a wrong one with 0, or "false"."""

    question: str
    answer: str
    correct: bool


class EagleSettings(Settings):
    """The rating prompt, and the layers whose logits are averaged."""

    system: str = (
        "Rate how likely the proposed answer is to be correct, from 0 (surely wrong) to {max_score} (surely right). "
        "Reply with one digit."
    )
    user: Annotated[str, requires_placeholders("question", "answer")] = (
        "Question: {question}\nProposed answer: {answer}"
    )
    examples: tuple[RatedExample, ...] = (
        RatedExample(question="What is the capital of Italy?", answer="Rome", correct=True),
        RatedExample(question="How many legs does a spider have?", answer="Three", correct=False),
        RatedExample(question="Who wrote Romeo and Juliet?", answer="Isaac Newton", correct=False),
        RatedExample(question="Which planet is closest to the Sun?", answer="Mercury", correct=True),
    )
    max_score: int = Field(default=9, ge=1, le=9)  # a score is read from one token, so it has one digit
    # Blocks counted from 1, or from -1 at the end. None: blocks ceil(0.6 L) to L.
    layers: tuple[int, ...] | None = Field(default=None, min_length=1)
    layer_weights: tuple[NonNegativeFloat, ...] | None = None  # one for each of `layers`; None: uniform

    @model_validator(mode="after")
    def _check_layers(self) -> Self:
        if self.layers is not None and 0 in self.layers:
            raise ValueError("layers are counted from 1, or from -1 at the end")
        if self.layer_weights is not None:
            if self.layers is None or len(self.layers) != len(self.layer_weights):
                raise ValueError("layer_weights needs layers, and one weight for each")
            if not any(self.layer_weights):
                raise ValueError("layer_weights needs a weight above 0")
        return self


class ConfidenceSettings(Settings):
    """P(true) and CSL ask with EAGLE's `user` template and examples, so that no method has the better prompt."""

    eagle: EagleSettings = EagleSettings()
    p_true_system: str = "Say whether the proposed answer is correct. Reply with one word, true or false."
    csl_heads: int = Field(default=10, ge=1)  # as in Lin et al.; CSL's judging prompt is P(true)'s
    probe_layer: int | None = Field(default=None, ge=1)  # a block counted from 1. None: ceil(2 L / 3)
    answer_floor: float = Field(default=0.02, ge=1e-5, le=1)  # answer_entropy follows the answers this likely


class SamplingSettings(Settings):
    """How self_consistency and the entropies draw and group answers. A sweep takes these from its recipe."""

    samples: int = Field(default=10, ge=1, le=100_000)
    seed: int = Field(default=0, ge=0)
    grouping: Literal["auto", "rule", "entailment"] = "rule"
    nli: str | None = None  # None: the usual model
    reader: Reader = Field("model", exclude_if=lambda value: value == "model")
