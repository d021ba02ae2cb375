"""Settings of the uncertainty of explanations."""

from typing import Literal

from pydantic import Field

from reflectune.settings.base import Settings
from reflectune.settings.models import GeneratorSettings

Kind = Literal["words", "chain"]


class ExplainSettings(Settings):
    """Whose explanations are probed, and how often."""

    checkpoint: str = "base"  # or an adapter, by its name in the run or its folder
    splits: tuple[Literal["train", "dev", "test"], ...] = Field(("test",), min_length=1)
    kinds: tuple[Kind, ...] = Field(("words", "chain"), min_length=1)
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
