"""Spare the base model's pass over a batch the blocks below the adapter, which the trained pass has just run."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import takewhile
from typing import Any

from torch import nn

from reflectune.inference.parts import replaced


class FrozenBlocks:
    """The output of the blocks below the lowest adapted one. They must have no dropout, and pass on nothing else."""

    def __init__(self, blocks: Iterable[nn.Module]) -> None:
        self._blocks = list(takewhile(lambda block: not any(one.requires_grad for one in block.parameters()), blocks))
        self._output: Any = None

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Keep their output, unless it depends on something trained, such as adapted embeddings."""

        def keep(_block: Any, _inputs: Any, output: Any) -> None:
            states = output[0] if isinstance(output, tuple) else output
            self._output = None if states.requires_grad else output

        with ExitStack() as stack:
            if self._blocks:
                stack.enter_context(self._blocks[-1].register_forward_hook(keep))
            yield

    @contextmanager
    def replaying(self) -> Iterator[None]:
        """Return the kept output in place of running them. With none kept, they run."""
        with ExitStack() as stack:
            for block in self._blocks if self._output is not None else ():
                stack.enter_context(replaced(block, "forward", lambda *_, **__: self._output))
            yield
