"""One run of a container's command, and everything that it starts.

The command joins a process group led by a guard: a shell that waits on a pipe from us. However we
die, the pipe closes and the guard kills the rest. The guard is reaped last, so the group's number
cannot pass to a stranger while we may still signal it.
"""

import asyncio
import os
import signal
import subprocess
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from time import monotonic

from activator.local.output import Output

_GUARD = """# activator: ends a replica if the activator dies
trap '' HUP INT QUIT TERM USR1 USR2
end() {
    kill -STOP $1
    for child in $(cat /proc/$1/task/*/children); do end $child; done
    kill -KILL -$1 $1
}
read app && { read nothing; end $app; }
kill -KILL 0
"""
_READ_BYTES = 65536
_LAST_OUTPUT_SECONDS = 1


class Process:
    """Raises OSError if it cannot be run. `on_exit` is told how the command itself ended."""

    def __init__(
        self,
        command: Sequence[str],
        env: Mapping[str, str],
        cwd: str,
        output: Output,
        on_exit: Callable[[str], None],
    ) -> None:
        nothing, pipe = subprocess.DEVNULL, subprocess.PIPE
        self._guard = subprocess.Popen(
            ("/bin/sh", "-c", _GUARD),
            bufsize=0,
            stdin=pipe,
            stdout=nothing,
            stderr=nothing,
            process_group=0,
        )
        try:
            self._app = subprocess.Popen(
                command,
                env=env,
                cwd=cwd,
                bufsize=0,
                stdin=nothing,
                stdout=pipe,
                stderr=subprocess.STDOUT,
                process_group=self._guard.pid,
            )
        except BaseException:
            self._guard.communicate()
            raise
        assert self._app.stdout is not None
        self.pid = self._app.pid
        self._tell_guard(b"%d\n" % self.pid)
        self._pipe = self._app.stdout
        self._output = output
        self._on_exit = on_exit
        self._exited, self._silent = asyncio.Event(), asyncio.Event()
        self._loop = asyncio.get_running_loop()
        os.set_blocking(self._pipe.fileno(), False)
        self._loop.add_reader(self._pipe.fileno(), self._read)
        # The loop's own subprocesses cannot join a group, and fork where this uses vfork.
        threading.Thread(target=self._wait, daemon=True).start()

    async def end(self, grace: float, *, failed: bool) -> bool:
        """SIGTERM, then SIGKILL. Returns whether the grace ran out. To be called once."""
        groups, overdue = {self._guard.pid}, False
        if self._app.returncode is None:
            groups |= _groups_under(self.pid)
            _signal(groups, signal.SIGTERM)
            # A wrapper script dies at once, but the server under it keeps the output open.
            overdue = not await self._is_over_within(grace)
        if self._app.returncode is None:
            groups |= _groups_under(self.pid)
        _signal(groups, signal.SIGKILL)
        await self._exited.wait()
        await self._is_over_within(_LAST_OUTPUT_SECONDS)
        self._loop.remove_reader(self._pipe.fileno())
        self._pipe.close()
        self._output.close(failed=failed)
        self._guard.communicate()
        return overdue

    async def _is_over_within(self, seconds: float) -> bool:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._exited.wait()
                return await self._silent.wait()
        return False

    def _tell_guard(self, line: bytes) -> None:
        assert self._guard.stdin is not None
        with suppress(BrokenPipeError):  # An app can kill its own group.
            self._guard.stdin.write(line)

    def _read(self) -> None:
        data = self._pipe.read(_READ_BYTES)
        if data:
            self._output.feed(data, monotonic())
        elif data is not None:
            self._loop.remove_reader(self._pipe.fileno())
            self._silent.set()

    def _wait(self) -> None:
        code = self._app.wait()
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._report_exit, code)

    def _report_exit(self, code: int) -> None:
        self._exited.set()
        if code >= 0:
            self._on_exit(f"exited with code {code}")
        else:
            self._on_exit(f"was ended by signal {-code} ({signal.strsignal(-code)})")


def _groups_under(pid: int) -> set[int]:
    """A process may leave for a group of its own. Only Linux can list its descendants."""
    groups, family = set(), [pid]
    for member in family:
        with suppress(OSError):
            groups.add(os.getpgid(member))
            for listing in Path(f"/proc/{member}/task").glob("*/children"):
                family.extend(map(int, listing.read_text().split()))
    return groups - {os.getpgrp()}


def _signal(groups: set[int], number: signal.Signals) -> None:
    for group in groups:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(group, number)
