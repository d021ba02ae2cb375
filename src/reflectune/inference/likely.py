"""What enumeration finds. Needs only the standard library, so that stored results are read without torch."""

from dataclasses import dataclass, field

from reflectune.inference.generation import Completion

DEFAULT_FLOOR = 0.02
LOWEST_FLOOR = 1e-5  # up to 100,000 prefixes at one depth


@dataclass(frozen=True)
class LikelyAnswer:
    """A finished, stripped answer, and the probability that a sample is that answer."""

    text: str
    probability: float


@dataclass(frozen=True)
class Leaf:
    """An end of the enumeration's tree: a finished answer, or a prefix that was not followed to its end."""

    tokens: list[int]  # without the stop token
    probability: float
    text: str | None = None  # of a finished answer


@dataclass(frozen=True)
class Enumeration:
    """One prompt's answers, likeliest first and ungrouped. A finished greedy answer is among them, however rare."""

    answers: list[LikelyAnswer]
    greedy: Completion
    greedy_probability: float
    cut_off: float  # the mass that was followed as far as the token limit
    leaves: list[Leaf] = field(default_factory=list)  # only where rivals were asked for

    @property
    def unexplored(self) -> float:
        """The mass of the prefixes that fell below the floor."""
        return max(0.0, 1 - self.cut_off - sum(answer.probability for answer in self.answers))

    @property
    def weighted(self) -> list[tuple[str, float]]:
        """Each answer with its probability."""
        return [(answer.text, answer.probability) for answer in self.answers]
