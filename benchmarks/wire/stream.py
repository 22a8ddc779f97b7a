"""One exchange as either end sees it, and what the two protocols' connections have in common.

Whatever arrives is kept until it is read. To play a slow reader, pause the transport.
"""

import asyncio
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Awaitable, Callable
from typing import cast

Fields = dict[bytes, bytes]
Handler = Callable[["Stream"], Awaitable[None]]


class Cut(Exception):
    """The exchange broke off, in a way that its end could tell."""


class Stream:
    def __init__(self, connection: "Connection", number: int = 0) -> None:
        self.connection = connection
        self.number = number
        self.heads: deque[Fields] = deque()
        self.pieces: list[bytes] = []
        self.trailers: Fields = {}
        self.ended = False
        self.cut: str | None = None
        self._waiter: asyncio.Future[None] | None = None

    async def head(self) -> Fields:
        """The next head, which may be an interim one."""
        while not self.heads:
            await self._change()
        return self.heads.popleft()

    async def read(self) -> bytes:
        """What has arrived of the body; empty once all of it has been read."""
        while not self.pieces and not self.ended:
            await self._change()
        data = b"".join(self.pieces)
        self.pieces.clear()
        return data

    async def body(self) -> bytes:
        while not self.ended:
            await self._change()
        return await self.read()

    def send_head(self, fields: Fields, *, end: bool = False) -> None:
        if self.cut is None:
            self.connection.send_head(self, fields, end)

    def send(self, data: bytes) -> None:
        if self.cut is None and data:
            self.connection.send(self, data)

    def end(self, trailers: Fields | None = None) -> None:
        if self.cut is None:
            self.connection.end(self, trailers)

    def answer(self, status: int, body: bytes = b"") -> None:
        self.send_head({b":status": b"%d" % status, b"content-length": b"%d" % len(body)})
        self.send(body)
        self.end()

    def abort(self) -> None:
        if self.cut is None:
            self.connection.abort(self)

    async def drain(self) -> None:
        while self.cut is not None or self.connection.backed_up(self):
            await self._change()

    def wake(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)

    def break_off(self, reason: str) -> None:
        self.cut = self.cut or reason
        self.wake()

    async def _change(self) -> None:
        if self.cut is not None:
            raise Cut(self.cut)
        self._waiter = asyncio.get_running_loop().create_future()
        await self._waiter


class Connection(asyncio.Protocol, ABC):
    """A server's connection if it has a handler, otherwise a client's."""

    def __init__(self, handler: Handler | None) -> None:
        self.handler = handler
        self.reusable = True
        self.streams: dict[int, Stream] = {}
        self._write_paused = False
        self._tasks: set[asyncio.Task[None]] = set()

    @abstractmethod
    def request(self, fields: Fields, *, end: bool = False) -> Stream: ...

    @abstractmethod
    def send_head(self, stream: Stream, fields: Fields, end: bool) -> None: ...

    @abstractmethod
    def send(self, stream: Stream, data: bytes) -> None: ...

    @abstractmethod
    def end(self, stream: Stream, trailers: Fields | None) -> None: ...

    @abstractmethod
    def abort(self, stream: Stream) -> None: ...

    def backed_up(self, stream: Stream) -> bool:
        return self._write_paused

    def close(self, reason: str = "we closed the connection") -> None:
        self.reusable = False
        self.transport.abort()
        for stream in self.streams.values():
            stream.break_off(reason)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self.close(f"connection lost: {exc or 'closed by the peer'}")

    def pause_writing(self) -> None:
        self._write_paused = True

    def resume_writing(self) -> None:
        self._write_paused = False
        self._wake_all()

    def _wake_all(self) -> None:
        for stream in self.streams.values():
            stream.wake()

    def _write(self, data: bytes) -> None:
        if not self.transport.is_closing():
            self.transport.write(data)

    def _serve(self, stream: Stream, after: asyncio.Task[None] | None = None) -> asyncio.Task[None]:
        async def serve() -> None:
            assert self.handler is not None
            if after is not None:
                await after
            try:
                await self.handler(stream)
            except Cut:
                stream.abort()

        task = asyncio.create_task(serve())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task
