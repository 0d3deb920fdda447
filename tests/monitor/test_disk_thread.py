import asyncio
import gc

import pytest

from underrun.disk_thread import DiskThread
from underrun.errors import UnderrunError


def test_work_that_fails_as_its_caller_is_cancelled_logs_no_traceback(caplog):
    """As when a service manager signals the daemon and its analysis child at once."""

    async def main():
        async def work():
            caller.cancel()
            raise UnderrunError("status -9")

        caller = asyncio.create_task(DiskThread("The disk", 60).unless_hung(work()))
        with pytest.raises(asyncio.CancelledError):
            await caller

    asyncio.run(main())
    gc.collect()
    assert caplog.text == ""
