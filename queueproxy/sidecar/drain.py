"""The end of the pod's life, and the look-alike of it: a restart of the app alone.

On deletion we get SIGTERM while the app's preStop hook calls /wait-for-drain, and the app is
stopped when that call returns. A call with no SIGTERM means that the kubelet is restarting the app.
"""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from time import monotonic

from queueproxy.admission import Admission
from queueproxy.relay.exchange import Exchange
from queueproxy.relay.server import Server

log = logging.getLogger(__name__)

_SIGNAL_SECONDS = 1  # How far a SIGTERM may lag behind the preStop call.


class Drain:
    def __init__(self, server: Server, admission: Admission, quiet_seconds: float) -> None:
        self.last_arrival = 0.0
        self.is_final = False  # We have had the signal, so this is no restart of the app.
        self._server = server
        self._admission = admission
        self._quiet_seconds = quiet_seconds
        self._hooks: list[Exchange] = []
        self._hook_called = asyncio.Event()
        self._finished = False

    def wait_for_drain(self, exchange: Exchange) -> None:
        if self._finished:
            exchange.respond(200)
        else:
            self._hooks.append(exchange)
            self._hook_called.set()

    async def run(self, stop: asyncio.Event, on_restart: Callable[[], None]) -> None:
        """Return once we have been told to stop and no more work is here or expected."""
        restarts = asyncio.create_task(self._tell_restarts(stop, on_restart))
        try:
            await stop.wait()
        finally:
            restarts.cancel()
        self.is_final = True
        log.info("draining: stopping after %g s without a new request", self._quiet_seconds)
        self._server.begin_drain()
        self.last_arrival = monotonic()
        while True:
            await self._admission.until_idle()
            remaining = self.last_arrival + self._quiet_seconds - monotonic()
            if remaining <= 0:
                break
            await asyncio.sleep(remaining)
        self._finished = True
        self._release_hooks()

    async def _tell_restarts(self, stop: asyncio.Event, on_restart: Callable[[], None]) -> None:
        while True:
            await self._hook_called.wait()
            self._server.begin_drain()
            with suppress(TimeoutError):
                await asyncio.wait_for(stop.wait(), _SIGNAL_SECONDS)
                return
            self._server.cancel_drain()
            on_restart()
            self._release_hooks()

    def _release_hooks(self) -> None:
        self._hook_called.clear()
        hooks, self._hooks = self._hooks, []
        for exchange in hooks:
            exchange.respond(200)
