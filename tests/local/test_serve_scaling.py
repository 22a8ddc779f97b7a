"""The autoscaler's decisions, carried out on real replicas."""

import asyncio
import os
import signal

from tests.local.machine import app_service, is_alive
from tests.support.waiting import until
from tests.support.wire import Wire


async def test_one_request_starts_one_replica_and_more_start_more_up_to_the_limit(machine):
    await machine.serve_command("--concurrency", 1, "--max-scale", 2, "--idle-window", 1)
    first = await machine.hold("first")
    service = await machine.service_when(lambda s: s["replicas"][0]["age_seconds"] > 2.2)
    assert [replica["state"] for replica in service["replicas"]] == ["ready"]

    second = await machine.hold("second")
    third = machine.begin()
    await machine.service_when(lambda service: service["waiting"])
    machine.set("second")
    assert (await third)["pid"] == (await second)["pid"]
    assert len(machine.pids()) == 2

    await machine.replicas_are("ready")  # The idle one goes, although it is the newer.
    machine.set("first")
    assert (await first)["pid"] != (await second)["pid"]


async def test_with_no_idle_replica_one_is_drained_before_it_is_signalled(machine):
    await machine.serve(app_service(scaling={"initial-scale": 2, "window": "6s"}))
    await machine.replicas_are("ready", "ready")
    held = [await machine.hold("a"), await machine.hold("b")]
    assert len(set(machine.pids(event="/hold/a") + machine.pids(event="/hold/b"))) == 2
    await machine.service_when(lambda service: service["wanted_replicas"] == 1)
    assert len({(await machine.ask())["pid"] for _ in range(4)}) == 1
    assert "SIGTERM" not in machine.events()
    machine.set("a", "b")
    await asyncio.gather(*held)
    await machine.replicas_are("ready")


async def test_min_scale_runs_unasked_and_a_killed_replica_costs_no_request(machine):
    await machine.serve(app_service(scaling={"min-scale": 2}))
    await machine.replicas_are("ready", "ready")
    victim = machine.pids()[0]
    os.kill(victim, signal.SIGKILL)
    await until(lambda: not is_alive(victim))
    await asyncio.gather(*(machine.ask(f"/{n}", method="POST") for n in range(50)))
    assert all(machine.events().count(f"/{n}") == 1 for n in range(50))


async def test_an_extra_replica_that_cannot_start_fails_no_request(machine):
    activator = await machine.serve_command("--concurrency", 1)
    first = await machine.hold("first")
    machine.set("app.crash")
    second = machine.begin()
    await activator.logged("failed to start")
    assert (await machine.service())["ready"]["status"] == "True"
    machine.set("first")
    assert (await second)["pid"] == (await first)["pid"]


async def test_with_hold_slots_an_abandoned_request_keeps_its_replica_busy(machine):
    await machine.serve_command("--concurrency", 1, "--max-scale", 1, "--hold-slots")
    wire = await Wire.connect(machine.activator.port)
    wire.request("/hold/abandoned")
    await machine.seen("/hold/abandoned")
    wire.reset()
    second = machine.begin()
    await machine.service_when(lambda service: service["waiting"])
    assert (await machine.service())["waiting"] == 1
    machine.set("abandoned")
    await second
