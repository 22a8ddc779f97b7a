"""The admin port: metrics, and whatever else a command adds to them."""

import logging
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from aiohttp import web

from queueproxy.relay.server import ListenError
from queueproxy.telemetry.exposition import CONTENT_TYPE, Scrape

log = logging.getLogger(__name__)


def metrics_app(report: Callable[[Scrape], None]) -> web.Application:
    async def metrics(request: web.Request) -> web.Response:
        scrape = Scrape()
        report(scrape)
        return web.Response(body=scrape.render(), headers={"Content-Type": CONTENT_TYPE})

    app = web.Application()
    app.router.add_get("/metrics", metrics)
    return app


@asynccontextmanager
async def serving(
    app: web.Application, host: str, port: int, *, required: bool
) -> AsyncIterator[int | None]:
    """Yields the port, or None if it is taken and nobody had asked for it."""
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host or None, port).start()
        except OSError as error:
            problem = ListenError(host, port, error)
            if required:
                raise problem from None
            log.warning("%s; going on without the admin port", problem)
        yield runner.addresses[0][1] if runner.addresses else None
    finally:
        await runner.cleanup()
