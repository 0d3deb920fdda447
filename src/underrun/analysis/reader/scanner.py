"""Walks the array of events in a trace, a piece at a time, so that memory stays flat."""

import math
import re
from bisect import bisect_left
from collections.abc import Iterator

from underrun.analysis.reader.decode import DAMAGE, Event, decode_many, decode_one, salvage
from underrun.analysis.reader.source import Unreadable
from underrun.text import size

# Bounds the buffer: one event, or the metadata on either side of the events.
MAX_ITEM_BYTES = 16 * 2**20
MAX_NESTING = 500

_EVENTS_KEY = re.compile(rb'"traceEvents"\s*:\s*\[')
_EVENTS_START = re.compile(rb"\A\s*\[|" + _EVENTS_KEY.pattern)
_BETWEEN_TRACES = re.compile(rb"(?:[\s,\0]+|\xef\xbb\xbf)*")
# Between two objects. Valid JSON cannot hold this inside a string.
_BOUNDARY = re.compile(rb'\}\s*,\s*(?=\{\s*"[\w ]+"\s*:)')
_PHASE = re.compile(rb'"ph"\s*:')
_TOKEN = re.compile(rb'"[^"\\]*(?:\\.[^"\\]*)*"?|[{}\[\]]', re.DOTALL)
_SEPARATORS = re.compile(rb"[\s,]*")
_AFTER_EVENT = re.compile(rb"\s*(?:,\s*)?(?:[{\]]|\Z)")
_LAST_EVENT_END = re.compile(rb'\}(?=\s*(?:,\s*)?\]\s*(?:,\s*"|\}|\Z))')
_BOUNDARY_SEARCH_BYTES = 2**12


class NotATrace(Unreadable):
    """The file can be read, and holds something else."""

    def __init__(self, reason: str) -> None:
        super().__init__(
            f"is not a PyTorch trace: {reason}. "
            "Give a file from torch.profiler's export_chrome_trace."
        )


class Scanner:
    """Iterates over one trace's events in batches. Read its attributes after that.

    The scanner of a trace that follows another is given that one's `rest`. It raises `NotATrace`,
    or `RecursionError` if events are nested deeper than `MAX_NESTING`.
    """

    def __init__(self, chunks: Iterator[bytes], rest: bytes = b"") -> None:
        self._chunks, self._head = chunks, rest
        self.rest = b""
        """What was read beyond the trace. It is empty only if nothing follows."""
        self.metadata = b""
        """The text before and after the events."""
        self.complete = False
        """Whether the array was closed."""
        self.closed = False
        """Whether the object around the array, if there is one, was closed too."""
        self.follows_other_data = False
        self.repaired = 0
        self.dropped = 0

    def __iter__(self) -> Iterator[list[Event]]:
        buffer = self._skip_head()
        while True:
            events, buffer = self._take(buffer)
            yield events
            if self.complete or self.rest or not (more := self._more(buffer)):
                break
            buffer += more
        if not (self.complete or self.rest):
            events, buffer = self._one_by_one(buffer, last=True)
            yield events
        if self.complete:
            self._read_tail(buffer)

    def _more(self, held: bytes) -> bytes:
        """At least as much again as is held, so that a long item is not scanned many times."""
        if len(held) > MAX_ITEM_BYTES:
            raise NotATrace(f"an event or its metadata passes the limit of {size(MAX_ITEM_BYTES)}")
        more = b""
        for chunk in self._chunks:
            more += chunk.rstrip(b"\0")  # What a crash leaves of blocks that were never written.
            if len(more) > len(held):
                break
        return more

    def _skip_head(self) -> bytes:
        head = self._head
        while not (start := _EVENTS_START.search(head)):
            if not self._head and head.lstrip()[:1] not in (b"", b"{"):
                raise NotATrace("it is not JSON")
            if not (more := self._more(head)):
                raise NotATrace("it has no traceEvents" if head.strip() else "it is empty")
            head += more
        self.metadata = head[: start.start()]
        self.follows_other_data = self.metadata.lstrip()[:1] not in (b"", b"{")
        return head[start.end() :]

    def _read_tail(self, tail: bytes) -> None:
        """From the bracket that closes the events to the start of whatever follows the trace."""
        depth = 2 if self.metadata else 1
        while True:
            following = _EVENTS_KEY.search(tail)
            end = _closing(tail, 0, following.start() if following else len(tail), depth)
            if end or following or not (more := self._more(tail)):
                break
            tail += more
        self.closed = end is not None
        end = end or (1 if following else len(tail))
        self.metadata += tail[:end]
        rest = tail[end:]
        while not (rest := rest[_skip(_BETWEEN_TRACES, rest, 0) :]) and (rest := self._more(b"")):
            pass
        self.rest = rest

    def _take(self, buffer: bytes) -> tuple[list[Event], bytes]:
        """The whole events at the start of the buffer, and what is left."""
        boundary = _last_boundary(buffer, max(len(buffer) - _BOUNDARY_SEARCH_BYTES, 0), len(buffer))
        if boundary := boundary or _last_boundary(buffer, 0, len(buffer)):
            try:
                piece = memoryview(buffer)[: boundary.start() + 1]
                return decode_many(b"".join((b"[", piece, b"]"))), buffer[boundary.end() :]
            except DAMAGE:
                pass
        return self._one_by_one(buffer, last=False)

    def _one_by_one(self, buffer: bytes, last: bool) -> tuple[list[Event], bytes]:
        # A trace that was cut short ends where the next one's events begin.
        following = _EVENTS_KEY.search(buffer)
        cut = following.start() if following else len(buffer)
        buffer, beyond = buffer[:cut], buffer[cut:]
        phases = [match.start() for match in _PHASE.finditer(buffer)]
        events: list[Event] = []
        at = _skip(_SEPARATORS, buffer, 0)
        while at < len(buffer):
            if buffer.startswith(b"]", at):
                self.complete = True
                break
            # Every event has one phase, so this one must end before the second from here.
            second = bisect_left(phases, at) + 1
            limit = phases[second] if second < len(phases) else len(buffer)
            end = _object_end(buffer, at, limit)
            if end is None and limit < len(buffer):
                end = _damaged_end(buffer, at, limit)
            elif end is None and last and (close := _LAST_EVENT_END.search(buffer, at)):
                end = close.end()
            if end is None:
                break
            if event := self._decode(buffer[at:end]):
                events.append(event)
            at = _skip(_SEPARATORS, buffer, end)
        if beyond and not self.complete:
            self.rest = buffer[at:] + beyond
        return events, buffer[at:] + beyond

    def _decode(self, raw: bytes) -> Event | None:
        try:
            return decode_one(raw)
        except DAMAGE:
            event = salvage(raw)
        self.repaired += event is not None
        self.dropped += event is None
        return event


def _skip(pattern: re.Pattern[bytes], buffer: bytes, at: int) -> int:
    match = pattern.match(buffer, at)
    return match.end() if match else at


def _closing(
    buffer: bytes, start: int, limit: int, depth: int = 0, max_depth: float = math.inf
) -> int | None:
    """Where the brackets close, of which `depth` are already open at `start`."""
    for token in _TOKEN.finditer(buffer, start, limit):
        depth += (token[0] in b"{[") - (token[0] in b"}]")
        if depth > max_depth:
            raise RecursionError
        if depth <= 0 and token[0] in b"}]":
            return token.end()
    return None


def _last_boundary(buffer: bytes, start: int, end: int) -> re.Match[bytes] | None:
    return max(_BOUNDARY.finditer(buffer, start, end), key=re.Match.start, default=None)


def _object_end(buffer: bytes, start: int, limit: int) -> int | None:
    """Where the brackets that open at `start` close, if what follows can follow an event."""
    end = _closing(buffer, start, limit, max_depth=MAX_NESTING)
    return end if end and buffer[end - 1] == ord("}") and _AFTER_EVENT.match(buffer, end) else None


def _damaged_end(buffer: bytes, start: int, next_phase: int) -> int:
    """Where an event with unbalanced brackets ends and the next begins."""
    if boundary := _last_boundary(buffer, start, next_phase + len(b'"ph" :')):
        return boundary.start() + 1
    brace = buffer.rfind(b"{", start + 1, next_phase)
    return brace if brace > 0 else next_phase
