"""What `underrun capture` does for a job that spans nodes."""

from underrun.errors import UnderrunError
from underrun.gateway.http_client import Failure, HttpClient
from underrun.gateway.job import JOINING_S, MAX_WAIT_S, JobCapture
from underrun.gateway.survey import Surveyor
from underrun.records.captures import Capture
from underrun.records.cluster import CaptureRequest
from underrun.records.messages import CaptureOptions
from underrun.settings.gateway import Daemons


async def on_hosts(daemons: Daemons, job_id: str, options: CaptureOptions) -> list[Capture]:
    async with HttpClient.to(daemons) as client:
        job = JobCapture(client, job_id, options, alarm=None)
        await job.start(await Surveyor(client, options).of(tuple(daemons.urls)))
        return [await job.finish()]


async def through_gateway(url: str, access: Daemons, request: CaptureRequest) -> list[Capture]:
    async with HttpClient.to(access) as client:
        try:
            await client.fetch(f"{url}/-/ready")  # The next request may take long.
            route = f"{url}/api/v1/captures"
            return await client.ask(route, list[Capture], request, MAX_WAIT_S + JOINING_S)
        except Failure as failure:
            who = f"The gateway at {url}" if failure.status is None else "The gateway:"
            raise UnderrunError(f"{who} {failure}") from None
