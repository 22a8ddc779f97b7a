"""Watches a caller's frames for two things that the engine does not tell.

- A head that has begun and not ended, which blocks the whole connection.
- How many heads are in one read. HPACK lets a byte stand for 4 KiB, and the engine decodes all
  that it is given before we can refuse any of it.
"""

from collections.abc import Callable
from struct import Struct
from time import monotonic

from queueproxy.relay.deadlines import Deadlines

_PREFACE_BYTES = 24
_FRAME_HEADER_BYTES = 9
_HEADERS, _CONTINUATION = 1, 9
_END_HEADERS = 4
_HEAD_BYTES_AT_ONCE = 4096

_read_frame_header = Struct(">IB").unpack_from


class HeadWatch:
    """`on_late` is called when a head, or the connection's preface, takes more than `seconds`."""

    def __init__(self, deadlines: Deadlines, seconds: float, on_late: Callable[[], None]) -> None:
        self._deadlines = deadlines
        self._seconds = seconds
        self._on_late = on_late
        self._next_frame = _PREFACE_BYTES  # Where it begins, counted from the next read.
        self._header_so_far = b""
        self._in_head = self._continues = True
        self._start_timing()

    def split(self, data: memoryview) -> list[memoryview]:
        """The pieces in which to give a read to the engine."""
        if self._header_so_far:
            data = memoryview(self._header_so_far + data)
        pieces = []
        start = head_bytes = 0
        position, size = self._next_frame, len(data)
        while position + _FRAME_HEADER_BYTES <= size:
            length_and_kind, flags = _read_frame_header(data, position)
            length, kind = _FRAME_HEADER_BYTES + (length_and_kind >> 8), length_and_kind & 0xFF
            if self._timing and kind != _CONTINUATION:
                self.stop()
            self._in_head = kind in (_HEADERS, _CONTINUATION)
            if self._in_head:
                if head_bytes > _HEAD_BYTES_AT_ONCE:
                    pieces.append(data[start:position])
                    start, head_bytes = position, 0
                head_bytes += length
                self._continues = not flags & _END_HEADERS
            position += length
        pieces.append(data[start:position])
        self._header_so_far = data[position:].tobytes()
        self._next_frame = max(position - size, 0)
        if self._in_head and (self._continues or position > size):
            if not self._timing:
                self._start_timing()
        elif self._timing:
            self.stop()
        return pieces

    def _start_timing(self) -> None:
        self._timing = True
        self._deadlines.watch(self, monotonic() + self._seconds)

    def stop(self) -> None:
        self._timing = False
        self._deadlines.forget(self)

    def expire(self, now: float) -> None:
        self._on_late()
