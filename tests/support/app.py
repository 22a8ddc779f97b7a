"""An ordinary app, inside the test's own loop, that remembers what it was asked."""

import asyncio
import hashlib
from collections import defaultdict

from aiohttp import web

from tests.support.ports import free_port


class App:
    """/started and /ready answer as `started` and `ready` say. /hold/NAME waits for
    `release(NAME)`, /hash answers with the body's SHA-256, /ws echoes, and the rest says hello.
    """

    def __init__(self, *, started=True, ready=True):
        self.port = free_port()
        self.started, self.ready = started, ready
        self.requests = []
        self.working = self.most_working = 0
        self._gates = defaultdict(asyncio.Event)
        self._runner = None

    @property
    def paths(self):
        return [request.path for request in self.requests]

    async def start(self):
        self._runner = web.ServerRunner(web.Server(self._handle), shutdown_timeout=0.01)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self.port, backlog=1024).start()
        return self

    async def stop(self):
        """As if it were killed: the port and every connection close."""
        runner, self._runner = self._runner, None
        if runner is not None:
            for site in runner.sites:
                await site.stop()
            for connection in runner.server.connections:
                connection.force_close()
            await runner.cleanup()

    def release(self, name):
        self._gates[name].set()

    async def _handle(self, request):
        self.requests.append(request)
        if request.path in ("/started", "/ready"):
            return web.Response(status=200 if getattr(self, request.path[1:]) else 503)
        self.working += 1
        self.most_working = max(self.most_working, self.working)
        try:
            return await self._work(request)
        finally:
            self.working -= 1

    async def _work(self, request):
        if request.path.startswith("/hold/"):
            await self._gates[request.path.removeprefix("/hold/")].wait()
        elif request.path == "/hash":
            digest = hashlib.sha256()
            async for piece in request.content.iter_any():
                digest.update(piece)
            return web.Response(text=digest.hexdigest())
        elif request.path == "/ws":
            socket = web.WebSocketResponse()
            await socket.prepare(request)
            async for message in socket:
                await socket.send_str(message.data)
            return socket
        return web.Response(text="hello")
