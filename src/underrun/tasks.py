"""Background tasks that end with whatever started them."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Collection
from typing import Any


async def cancel(tasks: Collection["asyncio.Future[Any]"]) -> None:
    """Waits until they have ended, and raises the error of any that failed."""
    for task in tasks:
        task.cancel()
    for outcome in await asyncio.gather(*tasks, return_exceptions=True):
        if isinstance(outcome, Exception):
            raise outcome


@contextlib.asynccontextmanager
async def background(*work: Awaitable[object]) -> AsyncIterator[None]:
    tasks = [asyncio.ensure_future(one) for one in work]
    try:
        yield
    finally:
        await cancel(tasks)
