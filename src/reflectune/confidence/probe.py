"""A linear probe (as in Azaria and Mitchell, arXiv 2304.13734) on one layer's state at the answer's last token."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from pydantic import BaseModel
from scipy.special import expit

from reflectune.confidence.estimator import FittedEstimator
from reflectune.confidence.passes import Item, Passes
from reflectune.errors import UserError
from reflectune.inference.forcing import ForcedReplies, fitting_chunks
from reflectune.inference.generation import Message
from reflectune.settings.confidence import ConfidenceSettings
from reflectune.stats.fitting import fit_table

if TYPE_CHECKING:
    from reflectune.inference.loading import LanguageModel

_CHUNK = 256
_PRIOR_VARIANCE = 4  # of the logit, were the states independent. There are usually more of them than labels.


class StateRecord(BaseModel):
    """The state after an answer."""

    state: list[float] | None


class Probe(FittedEstimator):
    """A logistic regression of correctness on that state. Its parameters are the weights, then the bias."""

    needs = frozenset({"states"})

    def features(self, items: Sequence[Item], passes: Passes) -> list[list[float] | None]:
        layer = passes.settings.probe_layer

        def read(batch: Sequence[Item]) -> list[StateRecord]:
            states = states_after(passes.backend.states(), passes.prompts(batch), [one for _, one in batch], layer)
            return [StateRecord(state=state) for state in states]

        return [record.state for record in passes.cached("states", StateRecord, items, read, layer=layer)]

    def fit(self, features: np.ndarray, correct: np.ndarray, settings: ConfidenceSettings) -> list[float]:
        fitted = fit_table(features, correct, min(1, _PRIOR_VARIANCE / features.shape[1]))
        return [*fitted.weights, fitted.bias] if fitted else []

    def apply(self, features: np.ndarray, parameters: Sequence[float]) -> float | None:
        if parameters and len(parameters) != len(features) + 1:
            raise UserError("The calibration's probe was fitted for another model; calibrate again for this one.")
        return float(expit(features @ parameters[:-1] + parameters[-1])) if parameters else None


def states_after(
    lm: "LanguageModel", prompts: Sequence[Sequence[Message]], answers: Sequence[str], layer: int | None
) -> list[list[float] | None]:
    """Return a block's state, under the final norm, at each answer's last token. None: past the context length."""
    from reflectune.inference.tree import read_rows

    layer = layer or -(-2 * lm.model.config.get_text_config().num_hidden_layers // 3)
    replies = ForcedReplies(lm.chat)
    sequences = [replies.encode(prompt, answer.strip())[0] for prompt, answer in zip(prompts, answers, strict=True)]
    found: list[list[float] | None] = [None] * len(sequences)
    for rows in fitting_chunks(lm.window, sequences, _CHUNK):
        states = read_rows(lm, [sequences[row] for row in rows], [[-1]] * len(rows), [layer])
        for row, state in zip(rows, states, strict=True):
            found[row] = [float(f"{value:.5g}") for value in state[0, 0].tolist()]  # a third of the size as JSON
    return found
