"""Settings for drawing answers, summarizing them and pairing summaries."""

from typing import Literal, Self

from pydantic import Field, model_validator

from reflectune.settings.base import Settings
from reflectune.settings.models import GeneratorSettings

Style = Literal["shares", "prose"]
ScoreKind = Literal["neutral", "as_written"]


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

    @property
    def reflects(self) -> bool:
        """Whether the adapter continues the base model's answer, and does not write a whole summary."""
        return self.alternatives is not None


class SummarizeSettings(_SummaryOptions):
    """Who writes the training targets, and which optional baselines are written beside them."""

    teacher: str = "auto"  # exact for short answers on local weights, else tally
    reflect: bool = True  # with the exact teacher: the base model answers, and the adapter continues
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
    # Under a limit, draw from each set in proportion, and not from all together.
    balanced: bool = Field(True, exclude_if=bool)
