"""Stopping, and what one run leaves for the next."""

import asyncio
import json
import os
import signal

import pytest

from tests.local.machine import STARTUP, app_service, command, is_alive


def record(machine):
    return json.loads((machine.path / "state" / "state.json").read_text())


async def test_a_stop_signal_lets_requests_finish_and_the_next_run_begins_at_zero(machine):
    activator = await machine.serve(app_service())
    request = await machine.hold("work")
    activator.process.send_signal(signal.SIGINT)
    await activator.logged("stopping once")
    assert (await machine.status())["shutting_down"]
    with pytest.raises(ConnectionError):
        await machine.call()
    assert "SIGTERM" not in machine.events()
    machine.set("work")
    pid = (await request)["pid"]
    assert await activator.exit_code() == 0
    assert not is_alive(pid)
    assert machine.events()[-2:] == ["SIGTERM", "exited"]
    assert record(machine)["version"] == 1

    await machine.serve(app_service())
    service = await machine.service()
    last = service["last_shutdown"]
    assert (last["phase"], last["reason"], last["replicas"]) == ("Terminated", "Shutdown", 1)
    assert (service["state"], service["replicas"]) == ("idle", [])


async def test_a_request_that_is_held_for_a_starting_replica_is_still_served(machine):
    machine.set("app.loading")
    activator = await machine.serve(app_service(startupProbe=STARTUP))
    request = machine.begin()
    await machine.seen("spawned")
    activator.process.terminate()
    await activator.logged("stopping once")
    machine.clear("app.loading")
    await request
    assert await activator.exit_code() == 0


async def test_nothing_is_restarted_during_a_shutdown(machine):
    activator = await machine.serve_command("--concurrency", 1, "--max-scale", 1)
    running = asyncio.ensure_future(machine.call("/hold/never"))
    await machine.seen("/hold/never")
    held = asyncio.ensure_future(machine.call())
    await machine.service_when(lambda service: service["waiting"])
    activator.process.terminate()
    await activator.logged("stopping once")
    os.kill(machine.pids()[0], signal.SIGKILL)
    assert (await running).status == 502
    assert (await held).status in (502, 503)
    assert await activator.exit_code() == 0
    assert len(machine.pids()) == 1


async def test_requests_that_outlast_the_grace_period_get_503(machine):
    await machine.serve_command("--shutdown-grace-period", 0.2)
    request = asyncio.ensure_future(machine.call("/hold/never"))
    await machine.seen("/hold/never")
    await machine.shut_down()
    assert ((await request).status, (await request).body) == (503, b"shutting down\n")


async def test_with_no_grace_period_the_port_still_closes_first(machine):
    machine.set("app.slow")
    flags = ("--shutdown-grace-period", 0, "--stop-grace-period", 60, "--min-scale", 1)
    activator = await machine.serve_command(*flags)
    await machine.replicas_are("ready")
    activator.process.terminate()
    await machine.seen("SIGTERM")
    with pytest.raises(ConnectionError):
        await machine.call()
    machine.clear("app.slow")
    assert await activator.exit_code() == 0
    assert not any("has run out" in message for message in activator.messages)


async def test_leave_running_brings_back_what_was_running_without_a_request(machine):
    services = app_service("north", "north"), app_service("south", "south")
    await machine.serve(*services, flags=("--shutdown-policy", "LeaveRunning"))
    first = await machine.ask(headers={"Host": "north"})
    await machine.shut_down()
    assert not is_alive(first["pid"])
    assert [(s["name"], s["phase"]) for s in record(machine)["services"]] == [("north", "Running")]

    await machine.serve(*services)
    await machine.service_when(lambda service: service["state"] == "ready", "north")
    assert not machine.pids("south")


async def test_a_second_instance_is_refused_the_state_folder(machine):
    await machine.serve_command()
    [line] = await machine.refused("--state-dir", "state", "--", *command())
    assert "another activator is using it" in line


async def test_a_run_that_cannot_listen_keeps_the_record(machine, app):
    await machine.serve_command("--shutdown-policy", "LeaveRunning", "--min-scale", 1)
    await machine.shut_down()
    [line] = await machine.refused("--state-dir", "state", "--port", app.port, "--", *command())
    assert "address already in use" in line
    assert record(machine)["services"][0]["phase"] == "Running"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((), "give a manifest, or a command after --"),
        (("absent.yaml",), "absent.yaml"),
        (("sh", "app.sh"), "put -- before it"),
        (("--shutdown-policy", "Leave", "--", "true"), "must be SetTerminal or LeaveRunning"),
    ],
)
async def test_a_mistake_on_the_command_line_is_named(machine, arguments, words):
    log = await machine.refused(*arguments)
    assert words in log[-1]
    assert "Traceback" not in "".join(log)
