"""From zero to an answer, and back."""

import asyncio
import json
import re
from pathlib import Path

from tests.local.machine import (
    LIVENESS,
    PATIENT,
    READINESS,
    STARTUP,
    app_service,
    command,
    is_alive,
)
from tests.local.manifests import source
from tests.support.waiting import until

EXAMPLES = Path(__file__).parents[2] / "config" / "examples"


async def test_a_command_starts_on_the_first_request_and_stops_when_idle(machine):
    words = command("app", "--port=$(PORT)")
    await machine.serve_command("--idle-window", 1, "--name", "oven", words=words)
    assert (await machine.service())["state"] == "idle"
    assert not machine.journal()

    first = await machine.ask()
    assert first["arguments"] == [f"--port={first['env']['PORT']}"]
    assert first["env"]["K_REVISION"] == "oven-00001"
    await machine.replicas_are()
    assert not is_alive(first["pid"])
    assert (await machine.ask())["pid"] != first["pid"]


async def test_the_example_is_served_at_the_url_that_is_logged(machine):
    activator = await machine.start(EXAMPLES / "slow-start.yaml")
    assert f"slow-start is served at http://127.0.0.1:{activator.port}" in activator.messages
    answer = await machine.call()
    assert (answer.status, answer.body[:27]) == (200, b"Hello from slow-start-00001")
    assert answer.get("Server-Timing").startswith("wait;dur=")


async def test_nothing_else_reaches_the_app_until_its_startup_probe_passes(machine):
    machine.set("app.loading")
    probes = {"readinessProbe": READINESS, "livenessProbe": LIVENESS}
    startup = {**STARTUP, "periodSeconds": 600, "failureThreshold": 1}
    activator = await machine.serve(app_service(startupProbe=startup, **probes))
    predict = machine.begin("/predict", method="POST", body=b"x")
    await machine.seen("/started", times=5)
    assert set(machine.events()) == {"spawned", "/started"}
    machine.clear("app.loading")
    await predict
    assert machine.events().index("/ready") < machine.events().index("/predict")
    assert sum("waiting for the startup probe" in line for line in activator.messages) == 1


async def test_without_a_probe_an_early_400_passes_through_and_the_log_says_why(machine):
    machine.set("app.loading")
    activator = await machine.serve_command()
    assert (await machine.call("/predict", "POST", body=b"x")).status == 400
    await activator.logged("only TCP was checked")


async def test_a_request_waits_for_an_exec_readiness_probe(machine):
    script = 'echo "probe $$$$ $0:$PORT" >> journal; test -e warm'
    probe = {"exec": {"command": ["sh", "-c", script, "$(K_SERVICE)"]}, **PATIENT}
    await machine.serve(app_service(readinessProbe=probe))
    request = machine.begin("/work")
    [replica] = (await machine.replicas_are("starting"))["replicas"]
    await machine.seen(f"kiln:{replica['port']}", times=3)
    assert "/work" not in machine.events()
    machine.set("warm")
    await request


async def test_strict_probes_count_failures_as_the_kubelet_does(machine):
    machine.set("app.loading")
    probe = json.dumps({**STARTUP, "failureThreshold": 2})
    await machine.serve_command("--strict-probes", "--startup-probe", probe)
    assert b"did not pass in 2 tries" in (await machine.call()).body
    assert machine.events().count("/started") <= 2


async def test_held_uploads_are_each_served_once(machine):
    machine.set("app.loading")
    await machine.serve_command("--startup-probe", json.dumps(STARTUP), "--max-scale", 1)
    paths = [f"/{number}" for number in range(100)]
    uploads = [machine.begin(path, method="POST", body=b"x" * 20_000) for path in paths]
    await machine.service_when(lambda service: service["waiting"] == 100)
    machine.clear("app.loading")
    await asyncio.gather(*uploads)
    assert sorted(e for e in machine.events() if e[1:].isdigit()) == sorted(paths)


async def test_the_host_alone_picks_the_service_and_internal_headers_are_dropped(machine):
    await machine.serve(app_service("north", "north"), app_service("south", "south"))
    internal = {
        "Knative-Serving-Revision": "north-00001",
        "Knative-Serving-Namespace": "default",
        "K-Original-Host": "north.localhost",
        "K-Proxy-Request": "activator",
        "K-Network-Probe": "queue",
        "Queueproxy-Hand-Back": "0",
    }
    answer = await machine.ask(headers={"Host": "south.localhost:80", **internal})
    assert answer["headers"] == {"Host": "south.localhost:80", "X-Forwarded-For": "127.0.0.1"}
    assert (await machine.call(headers={"Host": "west.localhost"})).status == 404
    assert not (await machine.service("north"))["replicas"]
    north = await machine.ask(headers={"Host": "north.default.svc.cluster.local"})
    assert north["role"] == "north"
    assert north["env"]["PORT"] != answer["env"]["PORT"]


async def test_timeout_seconds_alone_decides_how_long_an_app_may_be_silent(machine):
    brief = app_service("brief", scaling={"min-scale": 1}, pod={"timeoutSeconds": 1})
    await machine.serve(brief, app_service("patient", pod={"timeoutSeconds": 3600}))
    patient = machine.begin("/hold/done", headers={"Host": "patient"})
    await machine.seen("/hold/done")
    answer = await machine.call("/hold/done", headers={"Host": "brief"})
    assert answer.status == 504
    assert "timeoutSeconds (1 s)" in answer.get("Proxy-Status")
    machine.set("done")
    await patient


async def test_variables_reach_the_app_and_secrets_reach_nothing_else(machine):
    token = "hunter2-$(PORT)"
    env = [
        {"name": "TOKEN", "valueFrom": {"secretKeyRef": {"name": "keys", "key": "token"}}},
        {"name": "URL", "value": "http://$(TOKEN)@$(K_SERVICE):$(PORT)/$(LATER)/$$(PORT)"},
        {"name": "LATER", "value": "x"},
    ]
    words = ["sh", "-c", 'echo "using $URL"; exec "$@"', "sh", *command("app", "$(TOKEN)")]
    secret = source("Secret", "keys", stringData={"token": token})
    activator = await machine.serve(app_service(command=words, env=env), secret)
    answer = await machine.ask()
    rest = f"@kiln:{answer['env']['PORT']}/$(LATER)/$(PORT)"
    assert (answer["env"]["URL"], answer["arguments"]) == (f"http://{token}{rest}", [token])
    await until(lambda: f"[kiln-00001-1] using http://***{rest}" in activator.messages)
    status = json.dumps(await machine.status())
    await machine.shut_down()
    state = (machine.path / "state" / "state.json").read_text()
    assert not re.search("hunter2", status + state + "".join(activator.log))
