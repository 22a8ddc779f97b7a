"""A service inside the test's own loop, where its timers can be seen."""

import asyncio
import os

import pytest

from activator.local import backoff
from activator.local.service import Service
from queueproxy.relay.server import Server
from queueproxy.waiting import ByteBudget
from tests.local.machine import command
from tests.local.test_state_and_settings import settings
from tests.support.waiting import until
from tests.support.wire import call


@pytest.fixture
async def served(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = settings("--idle-window", "1")
    service = Service(flags.service(command()), flags, ByteBudget())
    service.scale()
    server = Server("activator", service.admission.admit)
    yield service, await server.listen("127.0.0.1", 0)
    await server.close()
    await service.stop("the test is over")


async def test_at_zero_no_timer_task_or_descriptor_is_left(served):
    service, port = served
    assert service._timer is None
    tasks, descriptors = asyncio.all_tasks(), set(os.listdir("/proc/self/fd"))
    assert (await call(port)).status == 200
    assert service._timer is not None
    await until(lambda: service._timer is None)
    assert not service.current.replicas
    assert asyncio.all_tasks() == tasks
    assert len(os.listdir("/proc/self/fd")) <= len(descriptors)


async def test_a_long_back_off_is_explained_and_not_waited_out(served, tmp_path, monkeypatch):
    service, port = served
    monkeypatch.setattr(backoff, "_FIRST_SECONDS", 60)
    (tmp_path / "app.crash").touch()
    *_, third = [await call(port) for _ in range(3)]
    assert third.status == 503
    assert b"exited with code 3; next try in " in third.body
    assert service.failed_starts == 2
