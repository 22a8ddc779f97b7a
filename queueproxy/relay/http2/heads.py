"""Watches a caller's frames for two things that the engine does not tell.

- A head that has begun and not ended, which blocks the whole connection.
- How many heads are in one read. HPACK lets a byte stand for 4 KiB, and the engine decodes all
  that it is given before we can refuse any of it.
"""

from math import inf
from struct import Struct

_PREFACE_BYTES = 24
_FRAME_HEADER_BYTES = 9
_HEADERS, _CONTINUATION = 1, 9
_END_HEADERS = 4
_HEAD_BYTES_AT_ONCE = 4096

_read_frame_header = Struct(">IB").unpack_from


class HeadWatch:
    def __init__(self, now: float) -> None:
        self.unfinished_since = now  # Infinite between heads. The preface counts as one.
        self._next_frame = _PREFACE_BYTES  # Where it begins, counted from the next read.
        self._header_so_far = b""
        self._in_head = self._continues = True

    def split(self, data: memoryview, now: float) -> list[memoryview]:
        """The pieces in which to give a read to the engine."""
        if self._header_so_far:
            data = memoryview(self._header_so_far + data)
        pieces = []
        start = head_bytes = 0
        position, size = self._next_frame, len(data)
        while position + _FRAME_HEADER_BYTES <= size:
            length_and_kind, flags = _read_frame_header(data, position)
            length, kind = _FRAME_HEADER_BYTES + (length_and_kind >> 8), length_and_kind & 0xFF
            if kind != _CONTINUATION:
                self.unfinished_since = inf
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
        is_unfinished = self._in_head and (self._continues or position > size)
        self.unfinished_since = min(self.unfinished_since, now) if is_unfinished else inf
        return pieces
