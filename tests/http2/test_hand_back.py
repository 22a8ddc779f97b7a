"""A busy sidecar returns a stream untouched, however much of its body is on the way."""

import asyncio
import random

import pytest

from tests.support.streams import HTTP1, HTTP2, echo
from tests.support.waiting import until

UPLOAD = random.Random(0).randbytes(3 << 20)


@pytest.mark.parametrize("protocol", [HTTP1, HTTP2])
async def test_uploads_move_from_a_sidecar_that_others_have_filled(programs, peers, protocol):
    busy, idle = await peers.app().start(), await peers.app(echo).start()
    flags = ("--app-protocol=h2c", "--concurrency=1")
    sidecars = [await programs.sidecar(app.port, *flags) for app in (busy, idle)]
    await (await peers.caller(sidecars[0].port)).send("/other")
    await until(lambda: busy.requests)
    activator = await programs.static([sidecar.port for sidecar in sidecars], "--h2c")
    await activator.logged("is ready", times=2)
    caller = await peers.caller(activator.port, protocol)

    async def upload(stream, body):
        _, response = await asyncio.gather(stream.finish(body), stream.read_message())
        assert response.status == 200  # And so no interim response has leaked.
        assert response.body == body

    # Two at once, so that the activator must try the busy one.
    for body in (UPLOAD, b"small"):
        streams = [
            await caller.open("/", "POST", each) for each in ({}, {"content-length": len(body)})
        ]
        await asyncio.gather(*(upload(stream, body) for stream in streams))
    assert (busy.targets, len(idle.requests)) == (["/other"], 4)


async def test_an_open_stream_that_is_handed_back_goes_on_where_it_is_taken(programs, peers):
    app = await peers.app().start()
    sidecar = await programs.sidecar(app.port, "--app-protocol=h2c", "--concurrency=1")
    await (await peers.caller(sidecar.port)).send("/other")
    other = await app.accept()
    activator = await programs.static([sidecar.port], "--h2c")
    stream = await (await peers.caller(activator.port)).open("/", "POST")
    await stream.write(b"first")

    async def was_handed_back():
        return await sidecar.metric("queueproxy_requests_total", code="421")

    await until(was_handed_back)
    await other.answer()
    served = await app.accept()
    assert await served.read() == b"first"
    await stream.finish(b"second")
    await served.answer((await served.read_body()).body)
    assert (await stream.read_message()).body == b"second"
    assert app.targets == ["/other", "/"]
