"""Window is given back only as the other side takes the bytes."""

import asyncio
import random

import pytest
from h2.settings import SettingCodes

from tests.support.streams import HTTP1, HTTP2
from tests.support.waiting import until

BLOCK = random.Random(0).randbytes(1 << 16)
IN_THE_PROXY = 1 << 20  # More than its windows and queues hold for one stream.
IN_SOCKETS = 64 << 20


async def send_until_stalled(stream, limit):
    """Two pings with no new window in between show that none is on its way."""
    while stream.window:
        assert stream.sent < limit, "nothing slowed the sender"
        stream.fill_window(BLOCK[stream.sent % len(BLOCK) :])
        if not stream.window:
            await stream.connection.ping()
            await stream.connection.ping()


async def assert_the_rest_flows(sender, reader):
    stalled_at = sender.sent
    rest = BLOCK[stalled_at % len(BLOCK) :] + BLOCK * 32
    _, message = await asyncio.gather(sender.finish(rest), reader.read_body())
    assert message.body == BLOCK * (stalled_at // len(BLOCK) + 33)


@pytest.mark.parametrize(("caller", "limit"), [(HTTP2, IN_THE_PROXY), (HTTP1, IN_SOCKETS)])
async def test_a_stalled_reader_stops_the_apps_window_and_no_other_stream(
    make_chain, caller, limit
):
    chain = await make_chain(caller, HTTP2)
    stream = await chain.caller.send()
    served = await chain.app.accept()
    served.respond(200)
    await stream.read_head()
    if caller == HTTP1:
        stream.wire.reader._limit = 1 << 16
    await send_until_stalled(served, limit)
    assert (await chain.warm_up()).connection is served.connection
    await assert_the_rest_flows(served, stream)


@pytest.mark.parametrize(("app", "limit"), [(HTTP2, IN_THE_PROXY), (HTTP1, IN_SOCKETS)])
async def test_an_app_that_does_not_read_stops_the_callers_window_and_no_other_stream(
    make_chain, app, limit
):
    chain = await make_chain(HTTP2, app)
    stream = await chain.caller.open("/", "POST")
    served = await chain.app.accept()
    await send_until_stalled(stream, limit)
    await chain.warm_up()
    await assert_the_rest_flows(stream, served)


async def test_a_stalled_stream_stops_an_http1_app(make_chain):
    chain = await make_chain(HTTP2, HTTP1)
    stream = await chain.caller.send()
    served = await chain.app.accept()
    served.respond(200, {"content-length": 256 * len(BLOCK)})
    served.wire.send(BLOCK * 256)
    await chain.connection.until(lambda: stream.received == 65535)
    for _ in range(20):
        await chain.connection.ping()
    assert not chain.proxy.finished_exchanges
    assert served.wire.writer.transport.get_write_buffer_size()
    assert (await stream.read_message()).body == BLOCK * 256


async def test_a_caller_who_opens_its_windows_but_reads_nothing_stops_the_app(make_chain, peers):
    chain = await make_chain()
    caller = await peers.caller(
        chain.proxy.port, settings={SettingCodes.INITIAL_WINDOW_SIZE: 1 << 30}
    )
    stream = await caller.send()
    served = await chain.app.accept()
    served.respond(200)
    await stream.read_head()
    caller.connection.wire.writer.transport.pause_reading()
    await send_until_stalled(served, IN_SOCKETS)
    caller.connection.wire.writer.transport.resume_reading()
    await assert_the_rest_flows(served, stream)


async def test_a_held_upload_gets_no_more_than_its_first_window(make_chain):
    chain = await make_chain(held=True)
    stream = await chain.caller.open("/", "POST")
    await send_until_stalled(stream, 1 << 16)
    chain.route()
    await assert_the_rest_flows(stream, await chain.app.accept())


async def test_an_answer_that_exactly_fills_the_window_still_ends(chain):
    stream = await chain.caller.send()
    served = await chain.app.accept()
    served.respond(200)
    await served.finish(bytes(65535), {"x-end": "1"})
    await until(lambda: chain.proxy.finished_exchanges)
    response = await stream.read_message()
    assert (len(response.body), response.trailers) == (65535, [("x-end", "1")])
