import asyncio

import pytest

from tests.support.streams import HTTP2, Peers


class Chain:
    """A caller, a relay in this loop, and an app."""

    def __init__(self, caller, proxy, app, app_protocol):
        self.caller, self.proxy, self.app = caller, proxy, app
        self.connection = caller.connection
        self._app_protocol = app_protocol

    def route(self):
        return self.proxy.add_app(self.app.port, http2=self._app_protocol == HTTP2)

    async def warm_up(self):
        """One whole exchange with an app that has no handler. Returns the app's stream."""
        stream = await self.caller.send("/warm-up")
        served = await self.app.accept()
        await served.answer()
        assert (await stream.read_message()).body == b"ok"
        return served


@pytest.fixture
async def peers(make_proxy):
    """Ends before the proxies do, which then check that nothing has leaked."""
    peers = Peers()
    yield peers
    await peers.close()
    await asyncio.sleep(0)


@pytest.fixture
async def make_chain(make_proxy, peers):
    async def make(caller=HTTP2, app=HTTP2, *, handler=None, settings=None, held=False, **options):
        proxy = await make_proxy(**options)
        listening = await peers.app(handler, settings=settings).start()
        chain = Chain(await peers.caller(proxy.port, caller), proxy, listening, app)
        if not held:
            chain.route()
        return chain

    return make


@pytest.fixture
async def chain(make_chain):
    """HTTP/2 on both sides."""
    return await make_chain()
