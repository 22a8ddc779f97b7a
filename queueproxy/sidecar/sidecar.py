"""Wires the sidecar together. A request's way through it is `Sidecar._handle`."""

import asyncio
import logging
from time import monotonic

from queueproxy.admission import Admission, hand_back
from queueproxy.headers import prepare_for_app
from queueproxy.probes.health import Phase
from queueproxy.relay.errors import ProxyError
from queueproxy.relay.exchange import HAND_BACK, Exchange
from queueproxy.relay.server import Handler, ListenError, Server
from queueproxy.relay.timeouts import Timeouts
from queueproxy.sidecar.drain import Drain
from queueproxy.sidecar.gate import Gate
from queueproxy.sidecar.probe_answers import ProbeAnswers, is_probe
from queueproxy.sidecar.settings import SidecarSettings
from queueproxy.sidecar.stats import Stats
from queueproxy.telemetry.metrics import RequestMetrics
from queueproxy.waiting import ByteBudget

log = logging.getLogger(__name__)

NAME = "queueproxy"

_TIMEOUT_NAMES = (
    "REVISION_TIMEOUT_SECONDS",
    "REVISION_RESPONSE_START_TIMEOUT_SECONDS",
    "REVISION_IDLE_TIMEOUT_SECONDS",
)


class Sidecar:
    def __init__(self, settings: SidecarSettings) -> None:
        self._settings = settings
        self._stats = Stats(settings.pod, monotonic())
        self._metrics = RequestMetrics()
        self._server = Server(NAME, self._handle, settings.limits)
        self._side_servers: list[Server] = []
        self._admission = Admission(
            Timeouts(
                settings.timeout,
                settings.response_start_timeout,
                settings.idle_timeout,
                names=_TIMEOUT_NAMES,
                body="request timeout",
            ),
            concurrency=settings.concurrency,
            max_waiting=settings.max_waiting,
            budget=ByteBudget(settings.max_held_bytes),
            observers=(self._stats, self._metrics),
            on_demand=lambda: self._gate.prober.nudge(),
            hold_slots=settings.hold_slots,
        )
        self._gate: Gate = Gate(settings, self._admission, self._metrics.cold_start)
        self._probes = ProbeAnswers(self._server, self._gate, settings.concurrency)
        self._drain = Drain(self._server, self._admission, settings.drain_seconds)

    def _handle(self, exchange: Exchange) -> None:
        headers = exchange.request.headers
        if is_probe(headers):
            self._probes.answer(exchange)
            return
        if HAND_BACK in headers.fields:
            milliseconds = headers.take(HAND_BACK)[:6]
            exchange.patience = int(milliseconds) / 1000 if milliseconds.isdigit() else 0
            if self._server.draining:
                hand_back(exchange, b"unready")
                return
        self._drain.last_arrival = exchange.arrived
        prepare_for_app(exchange)
        self._admission.admit(exchange)

    async def serve(self, stop: asyncio.Event) -> None:
        settings, prober = self._settings, self._gate.prober
        await self._listen_aside("admin_port", b"/wait-for-drain", self._drain.wait_for_drain)
        await self._listen_aside("stats_port", b"/metrics", self._stats.answer)
        await self._listen_aside("metrics_port", b"/metrics", self._answer_scrape)
        port = await self._server.listen(settings.host, settings.port)
        log.info("listening on port %d for the app on port %d", port, settings.app_port)
        prober.start()
        ticker = asyncio.create_task(self._stats.run())
        try:
            await self._drain.run(stop, lambda: prober.expect_restart(settings.restart_seconds))
            await asyncio.gather(*(each.close() for each in (self._server, *self._side_servers)))
        finally:
            ticker.cancel()
            prober.stop()
        log.info("drained")

    async def _listen_aside(self, setting: str, path: bytes, answer: Handler) -> None:
        def route(exchange: Exchange) -> None:
            if exchange.request.target.partition(b"?")[0] != path:
                raise ProxyError("not found", status=404, kind="destination_not_found")
            answer(exchange)

        settings, server = self._settings, Server(NAME, route)
        try:
            port = await server.listen(settings.host, getattr(settings, setting))
        except ListenError as error:
            # Outside Knative, a port that nobody asked for is no reason not to serve.
            if settings.revision or settings.is_given(setting):
                raise
            log.warning("%s; going on without the %s", error, setting.replace("_", " "))
        else:
            log.debug("%s %d", setting.replace("_", " "), port)
            self._side_servers.append(server)

    def _answer_scrape(self, exchange: Exchange) -> None:
        from queueproxy.telemetry.exposition import CONTENT_TYPE, Scrape

        scrape = Scrape()
        self._metrics.report(scrape, NAME, self._admission, {})
        for phase in (Phase.STARTING, Phase.FAILED, Phase.UNREADY, Phase.READY):
            is_current = phase is self._gate.prober.phase
            help = "1 for the state that the app's probes are in."
            scrape.gauge(f"{NAME}_probe_state", help, {"state": phase.value}, is_current)
        exchange.respond(200, scrape.render(), ((b"Content-Type", CONTENT_TYPE.encode()),))
