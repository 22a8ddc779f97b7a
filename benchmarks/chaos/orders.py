"""What each numbered request asks for. Client and app both work it out from the number alone.

That goes for the bodies too, which lets each side compare every byte that it gets.
"""

import random
from enum import Enum
from typing import NamedTuple


class Kind(Enum):
    """The method, the status that the app gives, and how many in 100 requests are of this kind."""

    GET = b"GET", 200, 24, "a plain download"
    POST = b"POST", 201, 30, "an upload of known length"
    PUT = b"PUT", 200, 5, "the same, but idempotent"
    HEAD = b"HEAD", 200, 3, "an answer with a length and no body"
    DELETE = b"DELETE", 204, 3, "an answer with neither"
    EMPTY = b"POST", 200, 5, "no body, yet not safe to repeat"
    CHUNKED = b"POST", 200, 8, "unknown lengths and trailers, both ways"
    EXPECT = b"POST", 202, 3, "the body waits for 100 Continue"
    ERROR = b"PATCH", 503, 2, "the app's own error, which must not cause a retry"
    CLOSE = b"POST", 200, 2, "the app closes the connection after answering"
    SLOW = b"POST", 200, 3, "the app takes its time"
    EVENTS = b"GET", 200, 2, "an answer in pieces, with pauses"
    DUPLEX = b"POST", 200, 2, "each piece is echoed before the next is sent"
    EARLY = b"POST", 413, 1, "the answer comes before the upload is over"
    TUNNEL = b"GET", 101, 2, "an Upgrade, then echoes"
    PIPELINED = b"GET", 200, 4, "sent together with the request after it, if that is one too"
    ABANDONED = b"POST", 200, 1, "the client leaves in the middle of its upload"

    def __init__(self, method: bytes, status: int, share: int, _description: str) -> None:
        self.method = method
        self.status = status
        self.share = share
        self.idempotent = method not in (b"POST", b"PATCH")


_KINDS = [kind for kind in Kind for _ in range(kind.share)]
_NO_UPLOAD = {Kind.GET, Kind.HEAD, Kind.DELETE, Kind.EMPTY, Kind.EVENTS, Kind.PIPELINED}
_ECHOED = {Kind.DUPLEX, Kind.TUNNEL}
_LARGEST = 300_000  # More than a socket read or an HTTP/2 window.
_NOISE = random.Random(0).randbytes(2 * _LARGEST)


class Order(NamedTuple):
    number: int
    kind: Kind
    upload: bytes
    download: bytes


def order(number: int, seed: int) -> Order:
    dice = hash((seed, number * 0x9E3779B97F4A7C15, number))  # Of ints, so the same everywhere.
    kind = kind_of(number, seed)
    upload = b"" if kind in _NO_UPLOAD else _body(number, dice >> 8)
    if kind in _ECHOED:
        return Order(number, kind, upload, upload)
    return Order(number, kind, upload, b"" if kind is Kind.DELETE else _body(number, dice >> 32))


def kind_of(number: int, seed: int) -> Kind:
    # Neighbours share a kind, so that pipelined requests come in pairs.
    return _KINDS[hash((seed, number // 2 * 0x9E3779B97F4A7C15)) % len(_KINDS)]


def thirds(body: bytes) -> tuple[bytes, bytes, bytes]:
    third = len(body) // 3
    return body[:third], body[third : 2 * third], body[2 * third :]


def _body(number: int, dice: int) -> bytes:
    """Mostly small, and large once in 100."""
    dice, roll = divmod(dice, 100)
    size = dice % (_LARGEST if roll == 0 else 20_000 if roll < 10 else 500)
    start = dice * 7 % _LARGEST
    return b"#%d#%s" % (number, _NOISE[start : start + size])
