"""The hold-off: the app gets requests from its first readiness until it is lost.

Readiness that lapses later does not close the gate. It fails our probe answers, and whoever routes
to this pod stops sending; the requests still on their way are better served than held.
"""

import asyncio
import logging
from contextlib import suppress
from time import monotonic

from queueproxy.admission import Admission
from queueproxy.balancer import Replica
from queueproxy.probes import checks
from queueproxy.probes.health import Phase
from queueproxy.probes.prober import Prober
from queueproxy.probes.spec import LOOPBACK, Exec, Probe, TcpSocket
from queueproxy.relay.errors import Unavailable
from queueproxy.relay.upstream import Upstream
from queueproxy.sidecar.settings import SidecarSettings
from queueproxy.telemetry.metrics import Histogram

log = logging.getLogger(__name__)

_DETECTION_SECONDS = 1


class Gate:
    def __init__(self, settings: SidecarSettings, admission: Admission, cold: Histogram) -> None:
        self._settings = settings
        self._admission = admission
        self._cold_starts = cold
        self._app = TcpSocket(LOOPBACK, settings.app_port)
        self._replica: Replica | None = None
        self._detection: asyncio.Task[None] | None = None
        startup = [probe for probe in settings.startup if not isinstance(probe.action, Exec)]
        if len(startup) < len(settings.startup):
            log.warning("cannot hold off for an exec startup probe: only the kubelet can run it")
        self.startup_probes = len(startup)  # How many it enforces.
        self.prober = Prober(
            "the app",
            self._app,
            startup=startup,
            readiness=settings.readiness,
            strict=settings.strict_probes,
            on_change=self._follow_prober,
            is_wanted=lambda: admission.waiting > 0,
            check=self._check,
        )

    async def _check(self, probe: Probe) -> checks.Result:
        return await checks.check(probe, detect_http2=self._settings.detect_http2)

    def _follow_prober(self) -> None:
        self._admission.refusal = None
        if not self.prober.health.has_been_ready:
            self._close()
        elif self._replica is None:
            self._open()
        if self.prober.phase is Phase.FAILED:
            self._admission.refusal = Unavailable(self.prober.explain())
            self._admission.fail_waiting(self._admission.refusal)

    def _open(self) -> None:
        self._cold_starts.observe(monotonic() - self.prober.health.armed_at)
        http2 = self._settings.app_speaks_http2
        upstream = Upstream(LOOPBACK, self._app.port, http2=http2, on_drop=self.prober.suspect)
        self._replica = Replica(upstream, on_lost=lambda error: self.prober.lose(str(error)))
        if self._settings.detect_http2 and not http2:
            self._detection = asyncio.create_task(self._open_after_detection(self._replica))
        else:
            self._admission.add(self._replica)

    async def _open_after_detection(self, replica: Replica) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(_DETECTION_SECONDS):
                replica.upstream.http2 = await checks.speaks_http2(self._app)
        self._admission.add(replica)

    def _close(self) -> None:
        if self._detection is not None:
            self._detection.cancel()
        replica, self._replica = self._replica, None
        if replica is not None:
            self._admission.remove(replica)
            replica.upstream.close()
