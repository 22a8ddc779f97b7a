"""The sidecar's settings: Knative's variables, and our own QUEUEPROXY_ ones."""

import json
from collections.abc import Mapping
from typing import TYPE_CHECKING

from queueproxy.probes.spec import Exec, Probe, parse_probe
from queueproxy.settings import (
    BOOLEAN,
    LISTEN_PORT,
    PORT,
    SECONDS,
    TEXT,
    Kind,
    Setting,
    Settings,
    choice,
    whole_number,
)
from queueproxy.waiting import DEFAULT_MAX_WAITING

if TYPE_CHECKING:
    from argparse import Namespace

H2C_PORT = 8013

_JSON = Kind("JSON", str)


class SidecarSettings(Settings):
    app_port = Setting("USER_PORT", "--user-port", PORT, 8080, "the app's port on 127.0.0.1")
    port = Setting("QUEUE_SERVING_PORT", "--port", LISTEN_PORT, 8012, "port for traffic and probes")
    host = Setting("QUEUEPROXY_HOST", "--host", TEXT, "", "address to listen on; all by default")
    app_protocol = Setting(
        "QUEUEPROXY_APP_PROTOCOL",
        "--app-protocol",
        choice({"http1": "http1", "h2c": "h2c"}),
        "",
        f"what the app speaks; by default h2c if our port is {H2C_PORT}, else http1",
    )
    detect_http2 = Setting(
        "ENABLE_HTTP2_AUTO_DETECTION", "--detect-http2", BOOLEAN, False, "use h2c if the app can"
    )
    startup_json = Setting(
        "SERVING_STARTUP_PROBE", "--startup-probe", _JSON, "", "a Kubernetes probe, or a list"
    )
    readiness_json = Setting(
        "SERVING_READINESS_PROBE",
        "--readiness-probe",
        _JSON,
        "",
        "a Kubernetes probe, or a list; by default the app's port must be open",
    )
    strict_probes = Setting(
        "QUEUEPROXY_STRICT_PROBES",
        "--strict-probes",
        BOOLEAN,
        False,
        "check once a period as the kubelet does, not eagerly",
    )
    concurrency = Setting(
        "CONTAINER_CONCURRENCY",
        "--concurrency",
        whole_number(),
        0,
        "requests in the app at once; 0, the default, is unlimited",
    )
    queue_size = Setting(
        "QUEUEPROXY_QUEUE_SIZE",
        "--queue-size",
        whole_number(),
        0,
        f"requests that may wait; by default 10 x the concurrency, or {DEFAULT_MAX_WAITING}",
    )
    hold_slots = Setting(
        "QUEUEPROXY_HOLD_SLOTS",
        "--hold-slots",
        BOOLEAN,
        False,
        "keep a slot taken until the app has answered, even if its caller has gone",
    )
    timeout = Setting(
        "REVISION_TIMEOUT_SECONDS", "--timeout", SECONDS, 300.0, "for a whole request; 0 is off"
    )
    response_start_timeout = Setting(
        "REVISION_RESPONSE_START_TIMEOUT_SECONDS",
        "--response-start-timeout",
        SECONDS,
        0.0,
        "until the response begins; off by default",
    )
    idle_timeout = Setting(
        "REVISION_IDLE_TIMEOUT_SECONDS",
        "--idle-timeout",
        SECONDS,
        0.0,
        "between pieces of the response; off by default",
    )
    drain_seconds = Setting(
        "QUEUEPROXY_DRAIN_SECONDS",
        "--drain-seconds",
        SECONDS,
        30.0,
        "how long after a stop signal, and after the last request, to wait for more",
    )
    restart_seconds = Setting(
        "QUEUEPROXY_RESTART_SECONDS",
        "--restart-seconds",
        SECONDS,
        30.0,
        "how long to wait for an app that is being restarted to close its port",
    )
    admin_port = Setting(
        "QUEUEPROXY_ADMIN_PORT", "--admin-port", LISTEN_PORT, 8022, "port for /wait-for-drain"
    )
    stats_port = Setting(
        "QUEUEPROXY_STATS_PORT", "--stats-port", LISTEN_PORT, 9090, "port for the autoscaler"
    )
    metrics_port = Setting(
        "QUEUEPROXY_METRICS_PORT", "--metrics-port", LISTEN_PORT, 9091, "port for Prometheus"
    )
    namespace = Setting("SERVING_NAMESPACE", "", TEXT, "", "")
    revision = Setting("SERVING_REVISION", "", TEXT, "", "")
    pod = Setting("SERVING_POD", "", TEXT, "", "")

    def __init__(self, environ: Mapping[str, str], flags: "Namespace | None" = None) -> None:
        super().__init__(environ, flags)
        if self.port == self.app_port:
            name = "app_port" if self.is_given("app_port") else "port"
            raise self.error(name, "the app and the sidecar must have different ports")
        self.startup = self._probes("startup_json", self.startup_json)
        self.readiness = self._probes("readiness_json", self.readiness_json)
        if any(isinstance(probe.action, Exec) for probe in self.readiness):
            problem = "a sidecar cannot run exec probes; use httpGet, tcpSocket or grpc"
            raise self.error("readiness_json", problem)

    def _probes(self, name: str, text: str) -> list[Probe]:
        try:
            value = json.loads(text or "[]")
        except (ValueError, RecursionError) as error:
            raise self.error(
                name, f"must be a probe, or a list of them, as JSON: {error}"
            ) from None
        try:
            probes = value if isinstance(value, list) else [value]
            return [parse_probe(probe, self.app_port) for probe in probes]
        except ValueError as error:
            raise self.error(name, str(error)) from None

    @property
    def app_speaks_http2(self) -> bool:
        return self.app_protocol == "h2c" if self.app_protocol else self.port == H2C_PORT

    @property
    def max_waiting(self) -> int:
        if self.is_given("queue_size"):
            return self.queue_size
        return 10 * self.concurrency or DEFAULT_MAX_WAITING

    @property
    def log_fields(self) -> dict[str, str]:
        if not self.revision:
            return {}
        return {"knative.dev/key": f"{self.namespace}/{self.revision}", "knative.dev/pod": self.pod}
