"""Listens for callers, and hands each request that they send to one handler."""

import asyncio
import logging
import os
import resource
import socket
from collections.abc import Callable
from ssl import SSLContext
from typing import Protocol, cast

from queueproxy.relay import sockets
from queueproxy.relay.deadlines import Deadlines
from queueproxy.relay.errors import ProxyError, Unavailable
from queueproxy.relay.exchange import Exchange
from queueproxy.relay.http1.server import Http1Connection
from queueproxy.relay.limits import DEFAULT_LIMITS, Limits

log = logging.getLogger(__name__)

Handler = Callable[[Exchange], None]

_BACKLOG = 65535  # The kernel lowers it to net.core.somaxconn.
_CALLERS_SHARE = 0.75  # Of the descriptors. Without some for the app, no request could finish.


class ListenError(Exception):
    def __init__(self, host: str, port: int, cause: OSError) -> None:
        reason = os.strerror(cause.errno) if cause.errno and cause.errno > 0 else "no such host"
        super().__init__(f"cannot listen on {host or '*'}:{port}: {reason.lower()}")


class Connection(Protocol):
    def connection_made(self, transport: asyncio.BaseTransport) -> None: ...

    def expire(self, now: float) -> None: ...

    def drain(self) -> None:
        """Tell the caller to move, without failing any request."""

    def shut(self) -> None:
        """Close now if idle, and otherwise as soon as the requests in flight are answered."""


class Server:
    def __init__(self, name: str, handler: Handler, limits: Limits = DEFAULT_LIMITS) -> None:
        self.name = name.encode()
        self.limits = limits
        self.deadlines = Deadlines()
        self.draining = self.closing = False
        self.connections: set[Connection] = set()
        self._handler = handler
        self._listeners: list[asyncio.Server] = []
        self._all_closed = asyncio.Event()
        descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._max_connections = min(limits.connections, int(descriptors * _CALLERS_SHARE))

    async def listen(self, host: str, port: int, tls: SSLContext | None = None) -> int:
        """An empty host is every interface, and port 0 any port. Returns the port."""
        dual_stack = not host and socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if dual_stack or ":" in host else socket.AF_INET
        try:
            sock = socket.create_server((host, port), family=family, dualstack_ipv6=dual_stack)
        except OSError as error:
            raise ListenError(host, port, error) from None
        sockets.keep_alive(sock)
        listener = await asyncio.get_running_loop().create_server(
            lambda: Http1Connection(self, secure=tls is not None),
            sock=sock,
            backlog=_BACKLOG,
            ssl=tls,
            ssl_handshake_timeout=self.limits.head_seconds if tls else None,
        )
        self._listeners.append(listener)
        return int(sock.getsockname()[1])

    def begin_drain(self) -> None:
        """Go on serving, but ask every caller to take its next request elsewhere."""
        self.draining = True
        for connection in list(self.connections):
            connection.drain()

    def cancel_drain(self) -> None:
        self.draining = False

    async def close(self) -> None:
        """Stop accepting, and return once every answer in flight has been sent."""
        self.draining = self.closing = True
        for listener in self._listeners:
            listener.close()
        self._listeners.clear()
        for connection in list(self.connections):
            connection.shut()
        if self.connections:
            await self._all_closed.wait()

    # For connections.

    def handle(self, exchange: Exchange) -> None:
        try:
            if exchange.request.target == b"*":
                exchange.respond(200)
            else:
                self._handler(exchange)
        except ProxyError as error:
            exchange.fail(error)
        except Exception:
            log.exception("a request could not be handled")
            exchange.fail(ProxyError("internal error", status=500))

    def opened(self, connection: Connection) -> ProxyError | None:
        """The reason to turn it away, if there is one."""
        self.connections.add(connection)
        if self.closing:
            return Unavailable("shutting down")
        if len(self.connections) > self._max_connections:
            reason = f"more than {self._max_connections} connections are open"
            return Unavailable(reason, kind="connection_limit_reached")
        return None

    def hand_over(self, old: Connection, new: Connection, transport: asyncio.Transport) -> None:
        self.connections.add(new)
        self.closed(old)
        transport.set_protocol(cast(asyncio.BaseProtocol, new))
        new.connection_made(transport)

    def closed(self, connection: Connection) -> None:
        self.connections.discard(connection)
        self.deadlines.forget(connection)
        if self.closing and not self.connections:
            self._all_closed.set()
