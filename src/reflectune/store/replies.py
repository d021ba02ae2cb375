"""A model's replies, cached under the whole content of each request."""

from collections.abc import Sequence
from dataclasses import dataclass

from reflectune.hashing import digest
from reflectune.inference.generation import Completion, Request
from reflectune.inference.manager import ModelManager
from reflectune.store.checkpoints import Checkpoint
from reflectune.store.fill import fill_table
from reflectune.store.run import Run
from reflectune.store.table import Record


class _Replies(Record):
    replies: list[Completion]


@dataclass(frozen=True)
class CachedGenerator:
    """A `Generator` that loads its model only for the requests that the run has no reply to."""

    run: Run
    models: ModelManager
    checkpoint: Checkpoint
    stem: str  # of the table
    made_by: str  # the command that fills it
    batch_size: int

    def generate(self, requests: Sequence[Request]) -> list[list[Completion]]:
        """Return each request's replies. Every process of a launch must make the same call."""
        if not requests:
            return []

        def make(batch: Sequence[Request]) -> list[_Replies]:
            replies = self.models.writer(self.checkpoint).generate(batch)
            return [_Replies(key=_key(request), replies=own) for request, own in zip(batch, replies, strict=True)]

        table = self.run.table(self.stem, _Replies, self.made_by, model=self.run.identity(self.checkpoint))
        fill_table(f"replies of {self.checkpoint.name}", table, requests, make, self.batch_size, _key)
        return [table[_key(request)].replies for request in requests]


def _key(request: Request) -> str:
    return digest({name: value for name, value in vars(request).items() if (name, value) != ("temperature", 1)})
