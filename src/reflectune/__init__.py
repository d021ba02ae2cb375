"""Teach a language model to say which answers it would give and how often, and measure whether that is true.

The names in `__all__` are the public API. Plug-ins may also import `summaries.shares`, `summaries.strategies` and
`train.losses`. Every other submodule is internal and may change.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from reflectune.common import UserError

if TYPE_CHECKING:
    from reflectune.api import abstention_threshold, calibration, eagle_confidence, run, score_summaries
    from reflectune.serving.asking import load
    from reflectune.serving.opening import likely_answers
    from reflectune.serving.rating import load_rater
    from reflectune.summaries.shares import read_shares
    from reflectune.train.grpo import selfreflect_reward

__all__ = [
    "UserError",
    "abstention_threshold",
    "calibration",
    "eagle_confidence",
    "likely_answers",
    "load",
    "load_rater",
    "read_shares",
    "run",
    "score_summaries",
    "selfreflect_reward",
]
_MODULES = {
    "likely_answers": "serving.opening",
    "load": "serving.asking",
    "load_rater": "serving.rating",
    "read_shares": "summaries.shares",
    "selfreflect_reward": "train.grpo",
}


def __getattr__(name: str) -> Any:
    """Import a function when it is first used, so that importing the package costs nothing."""
    if name not in __all__:
        raise AttributeError(f"module 'reflectune' has no attribute {name!r}")
    return getattr(import_module(f"reflectune.{_MODULES.get(name, 'api')}"), name)
