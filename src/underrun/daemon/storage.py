"""The store, on a thread of its own, so that a slow disk never holds up a scrape."""

import asyncio
import contextlib
import logging
import shutil
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from underrun.errors import UnderrunError
from underrun.settings.schema import Retention
from underrun.store import Store

log = logging.getLogger(__name__)
T = TypeVar("T")


class Storage:
    def __init__(self, data_dir: Path) -> None:
        self.size_bytes: int | None = None
        self.free_bytes: int | None = None
        self.error: str | None = None
        """Why the last write failed."""
        self._data_dir = data_dir
        self._store = Store(data_dir)
        self._thread = ThreadPoolExecutor(1, "store")

    async def do(self, operation: Callable[[Store], T]) -> T:
        return await asyncio.wrap_future(self._thread.submit(operation, self._store))

    async def change(self, operation: Callable[[Store], T]) -> T:
        """Like `do`, and remembers whether the disk takes writes."""
        try:
            result = await self.do(operation)
        except UnderrunError as error:
            if str(error) != self.error:
                log.error("%s", error)
            self.error = str(error)
            raise
        self.error = None
        return result

    async def prune(self, retention: Retention) -> None:
        def prune(store: Store) -> None:
            try:
                limits = retention.max_size_bytes, retention.max_age_s, retention.owner_share
                store.prune(*limits, time.time())
            except Exception as error:  # Whatever it is, it must not hold up a capture's end.
                log.error("Retention failed: %s", error)
            with contextlib.suppress(Exception):
                self.size_bytes = store.size_bytes()
                self.free_bytes = shutil.disk_usage(self._data_dir).free

        await self.do(prune)

    async def close(self) -> None:
        await self.do(Store.close)
        self._thread.shutdown()
