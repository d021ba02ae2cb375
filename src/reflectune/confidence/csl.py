"""CSL (Lin et al., arXiv 2406.01806): an answer's likelihood, with its tokens weighted by the attention that they get
when the model is asked whether the answer is right.
"""

from collections.abc import Sequence

import numpy as np

from reflectune.confidence.estimator import FittedEstimator
from reflectune.confidence.p_true import true_or_false
from reflectune.confidence.passes import Item, Passes
from reflectune.errors import UserError
from reflectune.settings.confidence import ConfidenceSettings
from reflectune.stats.intervals import resampled_ranks


class Csl(FittedEstimator):
    """Its features are each head's own CSL, and its parameters the heads that count; without labels, all do."""

    needs = frozenset({"logprobs", "states", "attention"})
    needs_labels = False

    def features(self, items: Sequence[Item], passes: Passes) -> list[list[float] | None]:
        return [record.heads for record in true_or_false(items, passes)]

    def fit(self, features: np.ndarray, correct: np.ndarray, settings: ConfidenceSettings) -> list[float]:
        """Return the heads with the best AUROC, best first."""
        ones = np.ones((1, len(correct)))
        rank_sums = np.array([resampled_ranks(head)(ones)[0] @ correct for head in features.T])  # AUROC rises with it
        return np.argsort(-rank_sums, kind="stable")[: settings.csl_heads].tolist()

    def apply(self, features: np.ndarray, parameters: Sequence[float]) -> float | None:
        """Return the confidence under the heads' mean weights, which is the geometric mean of their own."""
        if not all(0 <= head < len(features) for head in parameters):
            raise UserError("The calibration's CSL heads are those of another model; calibrate again for this one.")
        chosen = features[[int(head) for head in parameters]] if parameters else features
        return min(1.0, float(np.exp(np.log(chosen).mean()))) if chosen.all() else 0.0
