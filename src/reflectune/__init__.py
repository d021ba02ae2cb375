"""Teach a language model to say which answers it would give and how often, and measure whether that is true.

The names in `__all__` are the public API. Every submodule is internal and may change.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from reflectune.errors import UserError

if TYPE_CHECKING:
    from reflectune.api import calibration, eagle_confidence, run, score_summaries
    from reflectune.serving.asking import load
    from reflectune.train.reward import selfreflect_reward

__all__ = ["UserError", "calibration", "eagle_confidence", "load", "run", "score_summaries", "selfreflect_reward"]


def __getattr__(name: str) -> Any:
    """Import a function when it is first used, so that importing the package costs nothing."""
    if name not in __all__:
        raise AttributeError(f"module 'reflectune' has no attribute {name!r}")
    module = {"load": "serving.asking", "selfreflect_reward": "train.reward"}.get(name, "api")
    return getattr(import_module(f"reflectune.{module}"), name)
