"""The admin port, its page, and `activator status`."""

import asyncio
import html
import json
import shutil

import pytest

from tests.local.machine import STARTUP, app_service
from tests.support.ports import free_port

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
MARKUP = "<img/src=x>\x1b[2J"


async def one_ready_one_failed(machine):
    await machine.serve(app_service(startupProbe=STARTUP), app_service("odd", command=[MARKUP]))
    await machine.ask(headers={"Host": "kiln"})
    await machine.call(headers={"Host": "odd"})
    await machine.service_when(lambda service: not service["replicas"], "odd")


async def status(programs, port, *flags):
    program = await programs.run("activator", "status", "--admin-port", port, *flags)
    return await program.exit_code(), "\n".join(program.output + program.log)


async def test_status_metrics_and_the_terminal_tell_the_same_story(machine, programs):
    await one_ready_one_failed(machine)
    port = machine.activator.admin_port
    (_, document), (code, text) = await asyncio.gather(
        status(programs, port, "--json"), status(programs, port)
    )
    kiln, odd = json.loads(document)["services"]
    assert (kiln["state"], odd["state"]) == ("ready", "failed")
    assert kiln["url"] == f"http://kiln.localhost:{machine.activator.port}"
    [start] = kiln["cold_starts"]
    steps = [start[step] for step in ("port_open", "startup_passed", "ready", "first_answer")]
    assert steps == sorted(steps)
    assert steps[0] > 0

    assert code == 0
    assert "Ready: True (ContainersReady)" in text
    assert f"{start['first_answer']:.3f} s" in text
    assert "could not run <img/src=x>\\x1b[2J" in text

    metrics = (await machine.admin("/metrics")).body.decode()
    labels = 'namespace="default",service="kiln"'
    assert f'activator_requests_total{{code="200",{labels}}} 1.0' in metrics
    assert f'activator_replicas{{{labels},state="ready"}} 1.0' in metrics
    assert f"activator_cold_start_seconds_count{{{labels}}} 1.0" in metrics

    for path in ("/", "/status", "/metrics"):
        assert (await machine.admin(path, "localhost.example.test")).status == 403
        assert (await machine.admin(path, f"127.0.0.1:{port}")).status == 200


async def test_status_says_when_no_activator_answers(programs, app):
    nobody, stranger = await asyncio.gather(
        status(programs, free_port()), status(programs, app.port)
    )
    assert nobody[0] == stranger[0] == 1
    assert "connection refused; is `activator serve` running" in nobody[1]
    assert "is not the admin port" in stranger[1]


@pytest.mark.skipif(CHROMIUM is None, reason="Chromium is not installed")
async def test_the_page_shows_every_service_and_keeps_text_as_text(machine, tmp_path):
    await one_ready_one_failed(machine)
    browser = await asyncio.create_subprocess_exec(
        *(CHROMIUM, "--headless", "--no-sandbox", "--disable-gpu", f"--user-data-dir={tmp_path}/p"),
        "--disable-background-networking",
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        *("--virtual-time-budget=2500", "--dump-dom"),
        f"http://127.0.0.1:{machine.activator.admin_port}",
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.DEVNULL,
    )
    page = (await browser.communicate())[0].decode().partition("<script>")[0]
    assert '<span class="badge ready">ready</span>' in page
    assert "Ready: False (StartFailed)" in page
    assert "<td>kiln-00001-1</td>" in page
    assert 'title="First answer"' in page
    assert html.escape("could not run <img/src=x>") in page
    assert "<img" not in page
