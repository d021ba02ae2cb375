"""Let requests that wait for a model share its next batch."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass(frozen=True)
class _Waiting(Generic[Item, Result]):
    item: Item
    has_left: Callable[[], Awaitable[bool]]
    result: asyncio.Future[Result | None]


class Batcher(Generic[Item, Result]):
    """Calls `work` on one batch at a time, in a thread, so that the event loop goes on answering."""

    def __init__(self, work: Callable[[Sequence[Item]], Sequence[Result]], size: int) -> None:
        self._work, self._size = work, size
        self._queue: asyncio.Queue[_Waiting[Item, Result]] = asyncio.Queue()

    async def submit(self, item: Item, has_left: Callable[[], Awaitable[bool]]) -> Result | None:
        """Return an item's result, or `None` if its client had left when its turn came."""
        waiting = _Waiting[Item, Result](item, has_left, asyncio.get_running_loop().create_future())
        self._queue.put_nowait(waiting)
        return await asyncio.shield(waiting.result)

    async def run(self) -> None:
        """Work until cancelled. A lone request never waits for company."""
        while True:
            batch: list[_Waiting[Item, Result]] = []
            while not batch or (len(batch) < self._size and not self._queue.empty()):
                waiting = await self._queue.get()
                if await waiting.has_left():
                    waiting.result.set_result(None)
                else:
                    batch.append(waiting)
            await self._settle(batch)

    async def _settle(self, batch: Sequence[_Waiting[Item, Result]]) -> None:
        try:
            results = await asyncio.to_thread(self._work, [one.item for one in batch])
        except Exception as error:
            if len(batch) == 1:
                batch[0].result.set_exception(error)
                return
        else:
            for one, result in zip(batch, results, strict=True):
                one.result.set_result(result)
            return
        # So that only the request at fault fails, and a batch that was too large for the memory passes in parts.
        await self._settle(batch[: len(batch) // 2])
        await self._settle(batch[len(batch) // 2 :])
