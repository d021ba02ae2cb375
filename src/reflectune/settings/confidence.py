"""The registry of confidences, and their settings."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, model_validator

from reflectune.registry import Registry
from reflectune.settings.base import Settings, requires_placeholders

ESTIMATORS = Registry(
    "confidence",
    "(question: str, answer: str) -> float | None",
    eagle="reflectune.confidence.eagle:Eagle",
    adapter_eagle="reflectune.confidence.eagle:AdapterEagle",
    self_consistency="reflectune.confidence.agreement:SelfConsistency",
    p_true="reflectune.confidence.p_true:PTrue",
    likelihood="reflectune.confidence.likelihood:Likelihood",
    csl="reflectune.confidence.csl:Csl",
    stated="reflectune.confidence.agreement:Stated",
    sequence_probability="reflectune.confidence.likelihood:SequenceProbability",
    semantic_entropy="reflectune.confidence.entropy:SemanticEntropy",
    answer_entropy="reflectune.confidence.entropy:AnswerEntropy",
    probe="reflectune.confidence.probe:Probe",
)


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
