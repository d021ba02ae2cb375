"""The record of one question's explanations, for the `explain` stage, the sweep and the report."""

from reflectune.explanations.results import Explanation
from reflectune.store.table import Record


class Explained(Explanation, Record):
    """An `Explanation` under its question's key.

    `figures` holds, for each kind (`words_`, `chain_`): `readable` (0 or 1), `verbalized`, `sample_probing`,
    `model_probing` and `faithfulness`. Words also have `words_erasure`, and a `_feature` twin of each figure that
    rests on rank agreement.
    """
