import asyncio
import signal
from time import monotonic

from tests.sidecar.helpers import READY, STARTED, open_tunnel, probe, send, until_probe_says
from tests.support.programs import KUBELET
from tests.support.waiting import until
from tests.support.wire import Wire, call


async def terminate(sidecar):
    sidecar.process.terminate()
    await sidecar.logged("draining")


def pre_stop(sidecar):
    return asyncio.create_task(call(sidecar.admin_port, "/wait-for-drain"))


async def test_an_idle_sidecar_exits_after_the_quiet_period_it_was_given(programs, app):
    sidecar = await programs.sidecar(app.port, QUEUEPROXY_DRAIN_SECONDS=0)
    idle = await Wire.connect(sidecar.port)
    assert (await call(sidecar.admin_port, "/other")).status == 404
    sidecar.process.send_signal(signal.SIGINT)
    assert await sidecar.exit_code() == 0
    assert await idle.is_closed()


async def test_draining_fails_probes_but_serves_and_tells_callers_to_move(programs, app, peers):
    sidecar = await programs.sidecar(app.port, QUEUEPROXY_DRAIN_SECONDS=1000)
    await until_probe_says(sidecar, 200)
    http2 = await peers.caller(sidecar.port)
    stream = await http2.send("/hold/stream")
    await until(lambda: app.working)
    await terminate(sidecar)

    for headers in (KUBELET, {"K-Network-Probe": "probe", "K-Network-Hash": "1"}):
        answer = await probe(sidecar, headers)
        assert (answer.status, answer.body) == (503, b"shutting down\n")
    assert (await probe(sidecar)).get("Queueproxy-State") == "draining"
    answer = await call(sidecar.port)
    assert (answer.body, answer.get("Connection")) == (b"hello", "close")
    assert (await call(sidecar.stats_port, "/metrics")).status == 200
    await http2.connection.until(lambda: http2.connection.goaways)
    app.release("stream")
    assert (await stream.read_message()).body == b"hello"

    sidecar.process.terminate()
    assert await sidecar.exit_code() == 1


async def test_a_request_restarts_the_quiet_period_and_probes_do_not(programs, app):
    sidecar = await programs.sidecar(app.port, QUEUEPROXY_DRAIN_SECONDS=1)
    held = await send(sidecar, "/hold/open")  # Keeps it alive, however slow this machine.
    await until(lambda: app.working)
    await terminate(sidecar)
    hook = pre_stop(sidecar)
    await asyncio.sleep(0.5)
    last_request = monotonic()
    await call(sidecar.port)
    app.release("open")
    await held.read_message()
    prober = await Wire.connect(sidecar.port)

    def is_over_though_probed():
        prober.request(headers=KUBELET)
        return hook.done()

    await until(is_over_though_probed)
    assert hook.result().status == 200
    assert monotonic() - last_request >= 1
    assert await sidecar.exit_code() == 0


async def test_the_app_is_not_let_go_while_a_request_stream_or_tunnel_is_open(
    programs, scripted, peers
):
    sidecar = await programs.sidecar(scripted.port, QUEUEPROXY_DRAIN_SECONDS=0)
    tunnel, tunnels_app = await open_tunnel(sidecar, scripted)
    request, requests_app = await send(sidecar), await scripted.accept()
    stream, streams_app = await (await peers.caller(sidecar.port)).send(), await scripted.accept()
    await terminate(sidecar)
    hooks = [pre_stop(sidecar), pre_stop(sidecar)]

    for caller, app in ((request, requests_app), (stream, streams_app)):
        app.answer()
        assert (await caller.read_message()).body == b"ok"
    await asyncio.sleep(1.2)  # Past the second after which a lone preStop call would return.
    tunnels_app.send(b"still open")
    assert await tunnel.read(10) == b"still open"
    assert not any(hook.done() for hook in hooks)

    tunnels_app.close()
    assert [(answer.status, answer.body) for answer in await asyncio.gather(*hooks)] == [
        (200, b"")
    ] * 2
    assert await sidecar.exit_code() == 0


async def test_pre_stop_without_a_signal_holds_off_until_the_next_app_has_started(programs, app):
    sidecar = await programs.sidecar(
        app.port, SERVING_STARTUP_PROBE=STARTED, SERVING_READINESS_PROBE=READY
    )
    await until_probe_says(sidecar, 200)
    assert (await pre_stop(sidecar)).status == 200

    asked = len(app.paths)
    caller = await send(sidecar)
    assert (await probe(sidecar)).get("Queueproxy-State") == "starting"
    assert len(app.paths) == asked  # The dying app would still say yes.

    await app.stop()
    await sidecar.logged("is starting", times=2)
    await app.start()
    answer = await caller.read_message()
    assert (answer.body, answer.get("Connection")) == (b"hello", None)
    assert app.paths[asked:] == ["/started", "/ready", "/"]


async def test_a_stray_pre_stop_call_costs_readiness_only_for_a_while(programs, app):
    sidecar = await programs.sidecar(app.port, QUEUEPROXY_RESTART_SECONDS=0.1)
    await until_probe_says(sidecar, 200)
    hook = pre_stop(sidecar)
    while not hook.done():
        assert (await probe(sidecar)).get("Queueproxy-State") != "draining"
        await asyncio.sleep(0.05)
    await sidecar.logged("is being restarted")
    await until_probe_says(sidecar, 200)
