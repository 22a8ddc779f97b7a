"""A lean HTTP/1.1 and HTTP/2 client and server, which share no code with the relay under test.

Both ends of both protocols see an exchange as a Stream, with HTTP/2's pseudo-headers in its heads.
"""

import asyncio

from benchmarks.lab import LOOPBACK, Failed
from benchmarks.wire.http1 import Http1
from benchmarks.wire.http2 import Http2
from benchmarks.wire.stream import Connection, Cut, Fields, Handler, Stream

__all__ = ["Connection", "Cut", "Fields", "Stream", "connect", "expect", "listen", "request_head"]


def request_head(method: bytes, path: bytes, host: bytes = b"localhost") -> Fields:
    return {b":method": method, b":scheme": b"http", b":authority": host, b":path": path}


async def connect(port: int, *, h2: bool = False, window: int = 1 << 16) -> Connection:
    connection = Http2(window=window) if h2 else Http1()
    await asyncio.get_running_loop().create_connection(lambda: connection, LOOPBACK, port)
    return connection


async def expect(stream: Stream, expected: bytes) -> None:
    status, body = (await stream.head())[b":status"], await stream.body()
    if (status, body) != (b"200", expected):
        raise Failed(f"wrong answer: {status.decode()} {body[:200]!r}")


async def listen(port: int, handler: Handler) -> asyncio.Server:
    """Serve both protocols on one port."""
    loop = asyncio.get_running_loop()
    return await loop.create_server(lambda: _Undecided(handler), LOOPBACK, port, backlog=4096)


class _Undecided(asyncio.Protocol):
    def __init__(self, handler: Handler) -> None:
        self._handler = handler
        self._received = b""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = transport

    def data_received(self, data: bytes) -> None:
        self._received += data
        if len(self._received) >= 4:
            connection = (Http2 if self._received.startswith(b"PRI ") else Http1)(self._handler)
            self._transport.set_protocol(connection)
            connection.connection_made(self._transport)
            connection.data_received(self._received)
