"""grpcio's clients and servers, through the two programs."""

import asyncio
import random
from contextlib import suppress

import grpc
import pytest

from tests.support.grpc_app import GrpcApp, GrpcCaller
from tests.support.waiting import until

Status = grpc.StatusCode


@pytest.fixture
async def app():
    """Not listening yet."""
    app = GrpcApp()
    yield app
    await app.stop()


@pytest.fixture(params=["sidecar", "activator and sidecar"])
async def start(request, programs, app):
    """Starts the programs, and returns the one that callers talk to."""

    async def start(**env):
        front = await programs.sidecar(app.port, "--app-protocol=h2c", **env)
        front.prefix = "queueproxy"
        if request.param != "sidecar":
            front = await programs.static([front.port], "--h2c")
            front.prefix = "activator"
        return front

    return start


@pytest.fixture
async def caller(start, app):
    await app.start()
    async with GrpcCaller((await start()).port) as caller:
        yield caller


async def failure(call):
    with pytest.raises(grpc.aio.AioRpcError) as raised:
        await call
    return raised.value


async def test_all_four_kinds_of_call_pass_with_their_metadata(caller):
    metadata = (("my-text", "a b"), ("my-key-bin", b"\0\xff"), ("my-text", "again"))
    call = caller.echo(b"hello", metadata=metadata)
    assert await call == b"hello"
    initial = [pair for pair in await call.initial_metadata() if pair[0].startswith("my-")]
    assert sorted(initial) == sorted(await call.trailing_metadata()) == sorted(metadata)

    assert await caller.join(iter([b"one", b"two"])) == b"one two"
    assert [word async for word in caller.split(b"one two")] == [b"one", b"two"]

    chat = caller.chat()
    for message in (b"one", b"two", b"three"):
        await chat.write(message)
        assert await chat.read() == message
    await chat.write(b"bye")  # The server ends a call that its client has not.
    assert await chat.read() is grpc.aio.EOF
    assert await chat.code() is Status.OK


async def test_the_apps_errors_keep_their_status_before_and_after_messages(caller):
    error = await failure(caller.fail("no such thing: 100% \N{SNOWMAN}".encode()))
    assert (error.code(), error.details()) == (Status.NOT_FOUND, "no such thing: 100% \N{SNOWMAN}")
    assert error.trailing_metadata()["my-hint"] == "look"

    words = caller.split(b"one fail")
    assert await words.read() == b"one"
    assert (await failure(words.read())).code() is Status.DATA_LOSS

    unknown = caller.channel.unary_unary("/test.App/Unknown")
    assert (await failure(unknown(b""))).code() is Status.UNIMPLEMENTED


async def test_large_messages_and_more_calls_than_one_connection_takes_arrive_intact(caller):
    large = random.Random(0).randbytes(12 << 20)
    messages = [large, *(b"%d" % number for number in range(600))]
    assert await asyncio.gather(*map(caller.echo, messages)) == messages


async def test_deadlines_and_cancellations_reach_the_app(caller, app):
    call = caller.wait(b"", timeout=1000)
    await until(lambda: app.waiting)
    assert 900 < app.time_remaining < 1100
    call.cancel()
    await until(lambda: app.cancelled == 1)

    assert (await failure(caller.wait(b"", timeout=0.2))).code() is Status.DEADLINE_EXCEEDED
    await until(lambda: app.cancelled == app.waiting)


async def test_every_kind_of_call_can_be_the_one_that_wakes_the_app(start, app):
    front = await start()
    large = random.Random(0).randbytes(1 << 20)
    async with GrpcCaller(front.port) as caller:
        unary, joined = caller.echo(large), caller.join(iter([b"one", b"two"]))
        words, chat, abandoned = caller.split(b"one two"), caller.chat(), caller.wait(b"")
        await chat.write(b"first")
        await front.metric_reaches(f"{front.prefix}_queue_depth", 5)
        abandoned.cancel()
        await front.metric_reaches(f"{front.prefix}_queue_depth", 4)

        await app.start()
        assert await unary == large
        assert await joined == b"one two"
        assert [word async for word in words] == [b"one", b"two"]
        assert await chat.read() == b"first"
        await chat.write(b"second")
        assert await chat.read() == b"second"
        await chat.done_writing()
        assert await chat.code() is Status.OK
    assert app.waiting == 0


async def test_our_timeout_is_a_status_that_names_the_setting_even_mid_stream(start, app):
    await app.start()
    async with GrpcCaller((await start(REVISION_IDLE_TIMEOUT_SECONDS=1)).port) as caller:
        with suppress(grpc.aio.AioRpcError):
            await caller.echo(b"")  # Imports and connections may take a busy machine a while.
        unanswered, chat = caller.wait(b""), caller.chat()
        await chat.write(b"hello")
        assert await chat.read() == b"hello"
        for error in (await failure(unanswered), await failure(chat.read())):
            assert error.code() is Status.DEADLINE_EXCEEDED
            assert "REVISION_IDLE_TIMEOUT_SECONDS" in error.details()
        await until(lambda: app.cancelled == 1)


async def test_a_full_queue_is_unavailable_and_streams_count_as_requests(programs, app):
    await app.start()
    flags = ("--app-protocol=h2c", "--concurrency=2", "--queue-size=1")
    sidecar = await programs.sidecar(app.port, *flags)
    async with GrpcCaller(sidecar.port) as caller:
        await caller.echo(b"")
        working = [caller.wait(b""), caller.wait(b"")]
        await until(lambda: app.waiting == 2)
        queued = caller.echo(b"next")
        await sidecar.metric_reaches("queueproxy_queue_depth", 1)
        error = await failure(caller.echo(b""))
        assert error.code() is Status.UNAVAILABLE
        assert "queue full" in error.details()
        working[0].cancel()
        assert await queued == b"next"


async def test_calls_to_an_app_that_dies_are_unavailable_and_the_next_is_held(caller, app):
    call = caller.wait(b"")
    await until(lambda: app.waiting)
    await app.stop()
    assert (await failure(call)).code() in (Status.UNAVAILABLE, Status.CANCELLED)
    later = caller.echo(b"back")
    await app.start()
    assert await later == b"back"


async def test_a_draining_sidecar_lets_an_open_call_finish_and_then_exits(programs, app):
    await app.start()
    sidecar = await programs.sidecar(app.port, "--app-protocol=h2c", "--drain-seconds=0")
    async with GrpcCaller(sidecar.port) as caller:
        chat = caller.chat()
        await chat.write(b"before")
        assert await chat.read() == b"before"
        sidecar.process.terminate()
        await sidecar.logged("draining")
        await chat.write(b"after")
        assert await chat.read() == b"after"
        await chat.done_writing()
        assert await chat.code() is Status.OK
        assert await sidecar.exit_code() == 0


async def test_a_client_that_cancels_many_calls_keeps_its_others(start, app):
    await app.start()
    async with GrpcCaller((await start(QUEUEPROXY_MAX_RESETS=50)).port) as caller:
        chat = caller.chat()
        for batch in range(1, 7):
            calls = [caller.wait(b"") for _ in range(50)]
            await until(lambda: app.waiting == 50 * batch)  # noqa: B023
            for call in calls:
                call.cancel()
            await until(lambda: app.cancelled == app.waiting)
            await chat.write(b"still here")
            assert await chat.read() == b"still here"
