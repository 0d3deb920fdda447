"""Runs file system calls that may never return, as on NFS whose server has gone."""

import asyncio
import logging
import queue
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from underrun.errors import NoAnswer
from underrun.text import duration

log = logging.getLogger(__name__)
T = TypeVar("T")

_POLL_S = 0.25


class DiskThread:
    """Makes calls one at a time, in order. It hangs while one has taken over `timeout_s`.

    A blocked call cannot be cancelled, so only its caller gives up. An executor will not do, as
    Python waits for its threads at exit.
    """

    def __init__(self, subject: str, timeout_s: float) -> None:
        self.timeout_s = timeout_s
        self._subject = subject
        self._calls: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = queue.SimpleQueue()
        self._busy_since: float | None = None
        self._hang_is_logged = False
        threading.Thread(target=self._serve, daemon=True).start()

    @property
    def hang(self) -> str | None:
        """The cause and the remedy, while it hangs."""
        since = self._busy_since
        if since is None or time.monotonic() - since < self.timeout_s:
            return None
        return (
            f"{self._subject} does not answer: a call has been blocked for over "
            f"{duration(self.timeout_s)}. Check the disk or its file server."
        )

    def refuse_if_hung(self) -> None:
        if hang := self.hang:
            if not self._hang_is_logged:
                self._hang_is_logged = True
                log.error("%s", hang)
            raise NoAnswer(hang)

    def note_progress(self) -> None:
        """For a call that does many things, so that it does not pass for a blocked one."""
        self._busy_since = time.monotonic()

    def submit(self, call: Callable[[], T]) -> Future[T]:
        """The call is made in its turn, however long that takes to come."""
        future: Future[T] = Future()
        self._calls.put((call, future))
        return future

    async def run(self, call: Callable[[], T]) -> T:
        """Raises `NoAnswer` on a hang. A call that had begun by then may still take effect."""
        self.refuse_if_hung()
        return await self.unless_hung(asyncio.wrap_future(self.submit(call)))

    async def unless_hung(self, work: Awaitable[T]) -> T:
        """Awaits work that needs the same disk. On a hang, cancels it and raises `NoAnswer`."""
        future = asyncio.ensure_future(work)
        # Else asyncio logs an error that comes once the caller has given up.
        future.add_done_callback(lambda done: done.cancelled() or done.exception())
        try:
            while not (await asyncio.wait([future], timeout=_POLL_S))[0]:
                self.refuse_if_hung()
            return future.result()
        finally:
            if future.cancel():
                await asyncio.wait([future])

    def _serve(self) -> None:
        while True:
            self._make(*self._calls.get())

    def _make(self, call: Callable[[], T], future: Future[T]) -> None:
        if not future.set_running_or_notify_cancel():
            return
        self.note_progress()
        try:
            try:
                result = call()
            finally:  # Before the caller wakes, or its next call could be refused.
                self._note_answer()
        except Exception as error:
            future.set_exception(error)
        else:
            future.set_result(result)

    def _note_answer(self) -> None:
        self._busy_since = None
        if self._hang_is_logged:
            self._hang_is_logged = False
            log.info("%s answers again", self._subject)
