"""The concurrency limit, its queue, and the three timeouts."""

import asyncio

import pytest

from tests.sidecar.helpers import close_tunnel, open_tunnel, probe, send
from tests.support.streams import PROTOCOLS, Broken
from tests.support.waiting import until
from tests.support.wire import call

DEPTH = "queueproxy_queue_depth"


async def fill(sidecar, app, running, waiting):
    wires = [await send(sidecar, f"/hold/{n}") for n in range(running)]
    await until(lambda: app.working == running)
    for n in range(waiting):
        wires.append(await send(sidecar, f"/hold/{running + n}"))
        await sidecar.metric_reaches(DEPTH, n + 1)
    return wires


@pytest.mark.parametrize(
    ("running", "waiting", "env"), [(1, 10, {}), (2, 20, {}), (1, 0, {"QUEUEPROXY_QUEUE_SIZE": 0})]
)
async def test_the_queue_has_its_size_and_a_strict_order(programs, app, running, waiting, env):
    sidecar = await programs.sidecar(app.port, CONTAINER_CONCURRENCY=running, **env)
    await sidecar.logged("is ready")
    wires = await fill(sidecar, app, running, waiting)

    refused = await call(sidecar.port)
    assert (refused.status, refused.body) == (503, b"pending request queue full\n")
    assert refused.get("Retry-After") is None
    assert (await probe(sidecar)).status == 200

    for n, wire in enumerate(wires):
        app.release(str(n))
        assert (await wire.read_message()).status == 200
        await until(lambda n=n: len(app.paths) == min(n + 1 + running, len(wires)))
    assert app.paths[running:] == [f"/hold/{n}" for n in range(running, len(wires))]
    assert app.most_working == running


async def test_without_a_limit_nothing_waits(programs, app):
    sidecar = await programs.sidecar(app.port, CONTAINER_CONCURRENCY=0)
    wires = await fill(sidecar, app, 50, 0)
    assert await sidecar.metric("queueproxy_requests_in_flight") == len(wires)


async def test_a_kubelet_probe_header_does_not_skip_the_limit(programs, app):
    sidecar = await programs.sidecar(app.port, CONTAINER_CONCURRENCY=1)
    wires = await fill(sidecar, app, 1, 0)
    wires.append(await send(sidecar, "/sneak", headers={"K-Kubelet-Probe": "x"}))
    await sidecar.metric_reaches(DEPTH, 1)
    assert app.paths == ["/hold/0"]


async def test_a_queued_post_whose_caller_left_is_dropped(programs, app):
    sidecar = await programs.sidecar(app.port, CONTAINER_CONCURRENCY=1)
    (first,) = await fill(sidecar, app, 1, 0)
    post = await send(sidecar, "/order", "POST", body=b"one pizza")
    await sidecar.metric_reaches(DEPTH, 1)
    post.close()
    await sidecar.metric_reaches(DEPTH, 0)
    app.release("0")
    await first.read_message()
    await call(sidecar.port, "/next")
    assert app.paths == ["/hold/0", "/next"]


@pytest.mark.parametrize("holds", [False, True])
async def test_a_slot_can_be_held_until_the_app_is_done(programs, scripted, holds):
    sidecar = await programs.sidecar(
        scripted.port, CONTAINER_CONCURRENCY=1, QUEUEPROXY_HOLD_SLOTS=holds
    )
    first = await send(sidecar, "/first")
    app = await scripted.accept()
    await app.read_head()
    first.reset()
    second = await send(sidecar, "/second")
    if holds:
        await sidecar.metric_reaches(DEPTH, 1)
        app.answer()
    else:
        assert await app.is_closed()
        app = await scripted.accept()
    assert (await app.read_head()).target == b"/second"
    app.answer()
    assert (await second.read_message()).status == 200


async def test_a_tunnel_holds_a_slot(programs, scripted):
    sidecar = await programs.sidecar(scripted.port, CONTAINER_CONCURRENCY=1)
    tunnel = await open_tunnel(sidecar, scripted)
    waiting = await send(sidecar)
    await sidecar.metric_reaches(DEPTH, 1)
    close_tunnel(tunnel)
    (await scripted.accept()).answer()
    assert (await waiting.read_message()).status == 200


@pytest.mark.parametrize("kind", ["", "RESPONSE_START_", "IDLE_"])
async def test_each_timeout_names_itself_and_runs_while_waiting_too(programs, make_app, kind):
    setting, app = f"REVISION_{kind}TIMEOUT_SECONDS", make_app()
    sidecar = await programs.sidecar(app.port, **{setting: 0.2})
    caller = await send(sidecar)
    held = await caller.read_message()
    await app.start()
    await probe(sidecar)
    await sidecar.logged("is ready")
    caller.request("/hold/forever")
    unanswered = await caller.read_message()
    for answer, circumstance in ((held, "waiting for the app"), (unanswered, "before the app")):
        assert (answer.status, answer.body) == (504, b"request timeout")
        assert f"{setting} (0.2 s) ran out {circumstance}" in answer.get("Proxy-Status")


@pytest.mark.parametrize("protocol", PROTOCOLS)
async def test_a_timeout_in_mid_body_breaks_the_transfer_off(programs, peers, protocol):
    async def begin(stream):
        stream.respond(200)
        await stream.write(b"half")

    app = await peers.app(begin).start()
    sidecar = await programs.sidecar(app.port, REVISION_TIMEOUT_SECONDS=1)
    await sidecar.logged("is ready")
    stream = await (await peers.caller(sidecar.port, protocol)).send()
    assert (await stream.read_head()).status == 200
    assert await stream.read() == b"half"
    with pytest.raises(Broken):
        await stream.read()


async def test_a_busy_tunnel_outlives_the_start_and_idle_timeouts(programs, scripted):
    sidecar = await programs.sidecar(
        scripted.port,
        REVISION_TIMEOUT_SECONDS=0,
        REVISION_RESPONSE_START_TIMEOUT_SECONDS=1.5,
        REVISION_IDLE_TIMEOUT_SECONDS=1.5,
    )
    await sidecar.logged("is ready")
    caller, app = await open_tunnel(sidecar, scripted)
    for _ in range(40):  # One way only: the caller's bytes count too.
        caller.send(b".")
        assert await app.read(1) == b"."
        await asyncio.sleep(0.05)
    assert await caller.is_closed()
    assert await sidecar.metric("queueproxy_errors_total", error="http_response_timeout") == 1


async def test_the_revision_timeout_ends_a_tunnel(programs, scripted):
    sidecar = await programs.sidecar(scripted.port, REVISION_TIMEOUT_SECONDS=1)
    await sidecar.logged("is ready")
    caller, app = await open_tunnel(sidecar, scripted)
    assert await caller.is_closed()
    assert await app.is_closed()
