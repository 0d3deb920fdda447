import asyncio
import gc

from underrun.disk_thread import DiskThread
from underrun.errors import UnderrunError


def test_work_that_fails_as_its_caller_is_cancelled_logs_no_traceback(caplog):
    """As when a service manager signals the daemon and its analysis child at once."""

    async def main():
        async def work():
            caller.cancel()
            try:
                await asyncio.Event().wait()
            finally:  # `wait_for` drops a cancellation that comes together with its result.
                raise UnderrunError("status -9")

        caller = asyncio.create_task(DiskThread("The disk", 60).unless_hung(work()))
        await asyncio.wait([caller])
        return caller.cancelled()

    assert asyncio.run(main())
    gc.collect()
    assert caplog.text == ""
