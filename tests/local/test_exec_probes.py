"""Exec probes, and what they leave behind."""

import asyncio

import pytest

from activator.local.exec_probes import check
from queueproxy.probes.spec import Exec, Probe
from tests.local.machine import is_alive
from tests.support.waiting import HANG_SECONDS, until


def shell(script, folder, timeout=HANG_SECONDS):
    return Probe(Exec(("sh", "-c", script), {"NAME": "up"}, str(folder)), timeout=timeout)


async def test_the_exit_code_decides_and_the_output_is_left_out(tmp_path):
    probe = shell('echo secret; test -f "$NAME" || exit 3', tmp_path)
    assert (await check(probe)).failure == "exit code 3"
    (tmp_path / "up").touch()
    assert (await check(probe)).failure == ""


async def test_a_command_that_cannot_be_run_fails():
    result = await check(Probe(Exec(("/nowhere/probe",))))
    assert result.failure == "cannot run it: No such file or directory"


async def test_a_command_that_hangs_fails(tmp_path):
    result = await check(shell("sleep 600", tmp_path, timeout=0.01))
    assert result.failure == "no answer within 0.01 s"


@pytest.mark.parametrize("ending", ["exit", "wait"])
async def test_nothing_is_left_of_a_check_that_has_ended_or_been_cancelled(tmp_path, ending):
    child = tmp_path / "child"
    child.touch()
    checking = asyncio.create_task(check(shell(f"sleep 600 & echo $! > child; {ending}", tmp_path)))
    pid = int(await until(child.read_text))
    if ending == "wait":
        checking.cancel()
    await asyncio.wait([checking])
    await until(lambda: not is_alive(pid))
