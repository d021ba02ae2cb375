"""Judge-free checks: stated shares against the exact ones, or those of samples that the summary has not seen."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class ShareCheck:
    """How one summary's shares compare with the true ones, exact or sampled. All four are fractions."""

    total_variation: float
    named_mass: float
    stated_top: float | None
    sampled_top: float | None  # the true share of the answer that the summary puts on top


# The worst of both figures, so that a model gains nothing by writing what cannot be read.
UNREADABLE = ShareCheck(total_variation=1, named_mass=0, stated_top=None, sampled_top=None)


def check_shares(named: Sequence[str], percents: Sequence[float], fresh: Sequence[str]) -> ShareCheck:
    """Compare a summary's group labels and percentages with the labels of fresh samples."""
    stated: dict[str, float] = {}
    for label, percent in zip(named, percents, strict=True):
        stated[label] = stated.get(label, 0) + percent / max(100, sum(percents))
    counts = Counter(fresh)
    return check_fractions(stated, {label: counts[label] / len(fresh) for label in stated})


def check_fractions(stated: Mapping[str, float], true: Mapping[str, float]) -> ShareCheck:
    """Compare the stated and the true fraction of each named group."""
    named_mass = sum(true.values())
    rest = abs(sum(stated.values()) - named_mass)  # what is unnamed is one group
    top = max(stated, key=stated.__getitem__)
    variation = (sum(abs(stated[label] - true[label]) for label in stated) + rest) / 2
    return ShareCheck(variation, named_mass, stated[top], true[top])
