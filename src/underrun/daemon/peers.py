"""The Unix socket: who is at the other end, how much they may take, and their commands."""

import asyncio
import contextlib
import logging
from collections import Counter
from collections.abc import Iterator

import msgspec

from underrun import protocol
from underrun.daemon import agents
from underrun.daemon.control import Control
from underrun.daemon.state import State
from underrun.daemon.wire import Wire, decode
from underrun.errors import UnderrunError
from underrun.jobs import identify
from underrun.protocol import ProtocolError
from underrun.rates import Rates
from underrun.records import messages
from underrun.records.jobs import Peer
from underrun.text import printable

log = logging.getLogger(__name__)

MAX_CONNECTIONS_PER_OWNER = 1024
MAX_COMMANDS_PER_OWNER = 64
"""One whose answer is never read holds over half a MiB."""
CONNECTIONS_PER_S = 50
"""For each uid, beyond a burst as large as the limit on connections."""
CAPTURES_PER_MINUTE = 30
"""That an owner who is no administrator may ask for."""
_ENVELOPE = msgspec.json.Decoder(messages.Envelope)
_OPENING = msgspec.json.Decoder(messages.Hello | messages.Command)


class Peers:
    def __init__(self, state: State) -> None:
        self._state = state
        self._held: Counter[tuple[str, str]] = Counter()
        self._rates = Rates()
        self._tasks: set[asyncio.Task[object]] = set()

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        wire, task = Wire(reader, writer), asyncio.current_task()
        assert task is not None
        self._tasks.add(task)
        try:
            pid, uid = protocol.peer_credentials(writer.get_extra_info("socket"))
            if not self._rates.allows(uid, CONNECTIONS_PER_S, MAX_CONNECTIONS_PER_OWNER):
                raise ProtocolError(f"over {CONNECTIONS_PER_S} connections a second")
            await self._admit(identify(pid, uid), wire)
        except ProtocolError as error:
            self._state.refusals += 1
            if self._rates.allows("log", 0.1, 10):
                log.warning("Refused process %d of uid %d: %s", pid, uid, printable(str(error)))
            wire.send({"type": "refused", "reason": f"The daemon refuses this: {error}."})
        except UnderrunError as error:
            wire.send({"type": "refused", "reason": str(error)})
        except (ConnectionError, asyncio.CancelledError):
            pass
        finally:
            self._tasks.discard(task)
            wire.close()

    async def _admit(self, peer: Peer, wire: Wire) -> None:
        with self._holding(peer, "connections", MAX_CONNECTIONS_PER_OWNER):
            body = await wire.message()
            if (version := decode(body, _ENVELOPE).protocol) > protocol.VERSION:
                raise ProtocolError(f"protocol {version} is newer than its own. Upgrade the daemon")
            opening = decode(body, _OPENING)
            if isinstance(opening, messages.Hello):
                await agents.converse(self._state, peer, opening, wire)
                return
            with self._holding(peer, "commands", MAX_COMMANDS_PER_OWNER):
                await self._obey(peer, opening, wire)
            wire.send({"type": "done"})

    @contextlib.contextmanager
    def _holding(self, peer: Peer, what: str, most: int) -> Iterator[None]:
        one = Counter([(peer.owner, what)])
        if self._held[peer.owner, what] >= most:
            raise ProtocolError(f"over {most} {what} of one owner at once")
        self._held += one
        try:
            yield
        finally:
            self._held -= one

    async def _obey(self, peer: Peer, command: messages.Command, wire: Wire) -> None:
        control = Control(self._state, peer)
        answer: object = None
        match command:
            case messages.GetStatus():
                answer = control.status()
            case messages.ListCaptures(limit):
                answer = await control.captures(limit)
            case messages.GetCapture(capture_id):
                answer = await control.capture(capture_id)
            case messages.SetPaused(paused):
                await control.set_paused(paused)
            case messages.TakeCapture(target, options):
                rate = CAPTURES_PER_MINUTE / 60, CAPTURES_PER_MINUTE
                if not (peer.administrator or self._rates.allows(peer.owner, *rate)):
                    raise ProtocolError(f"over {CAPTURES_PER_MINUTE} captures a minute")
                await control.wait_until_free(target)
                started = control.start_captures(target, options)
                answer = await asyncio.gather(*map(self._state.captures.wait, started))
            case messages.GetFile(capture_id, name):
                async for chunk in await control.read(capture_id, name):
                    await wire.send_chunks(chunk)
                return None
        return await wire.send_chunks(msgspec.json.encode(answer))
