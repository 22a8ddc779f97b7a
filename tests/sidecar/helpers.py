from tests.support.ports import free_port
from tests.support.programs import ACTIVATOR
from tests.support.waiting import until
from tests.support.wire import Wire, call

STARTED = {"httpGet": {"path": "/started"}, "failureThreshold": 100}
READY = {"httpGet": {"path": "/ready"}}
UPGRADE = {"Connection": "Upgrade", "Upgrade": "raw"}


async def probe(sidecar, headers=ACTIVATOR):
    return await call(sidecar.port, "/healthz", headers=headers)


async def until_probe_says(sidecar, status, headers=ACTIVATOR):
    async def answer():
        message = await probe(sidecar, headers)
        return message if message.status == status else None

    return await until(answer)


async def send(sidecar, *request, **options):
    """A request whose answer the test reads later, or never."""
    wire = await Wire.connect(sidecar.port)
    wire.request(*request, **options)
    return wire


async def open_tunnel(sidecar, scripted):
    caller = await send(sidecar, headers=UPGRADE)
    app = await scripted.accept()
    await app.read_head()
    app.send(b"HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: raw\r\n\r\n")
    assert (await caller.read_head()).status == 101
    return caller, app


def close_tunnel(ends):
    for wire in ends:
        wire.close()


def free_ports():
    """For a sidecar that `programs.sidecar` cannot wait for."""
    names = ("USER", "QUEUE_SERVING", "QUEUEPROXY_ADMIN", "QUEUEPROXY_STATS", "QUEUEPROXY_METRICS")
    return {"QUEUEPROXY_HOST": "127.0.0.1", **{f"{name}_PORT": free_port() for name in names}}


async def last_words(programs, *arguments, **env):
    """The one line with which a sidecar refuses to start."""
    program = await programs.run("queueproxy", *arguments, env=free_ports() | env)
    assert await program.exit_code() == 1
    (line,) = program.log
    return line


async def is_listening(port):
    try:
        (await Wire.connect(port)).close()
    except ConnectionRefusedError:
        return False
    return True


# All that Knative's controller sets with its default configuration, but for the ports.
STOCK = {
    "SERVING_NAMESPACE": "shop",
    "SERVING_SERVICE": "cart",
    "SERVING_CONFIGURATION": "cart-config",
    "SERVING_REVISION": "cart-00001",
    "SERVING_POD": "pod-1",
    "SERVING_POD_IP": "192.0.2.7",
    "QUEUE_SERVING_TLS_PORT": "8112",
    "CONTAINER_CONCURRENCY": "0",
    "REVISION_TIMEOUT_SECONDS": "300",
    "REVISION_RESPONSE_START_TIMEOUT_SECONDS": "0",
    "REVISION_IDLE_TIMEOUT_SECONDS": "0",
    "SERVING_LOGGING_CONFIG": "",
    "SERVING_LOGGING_LEVEL": "",
    "SYSTEM_NAMESPACE": "knative-serving",
    "SERVING_READINESS_PROBE": {"tcpSocket": {"host": "127.0.0.1"}, "successThreshold": 1},
    "HOST_IP": "192.0.2.1",
    "ENABLE_HTTP2_AUTO_DETECTION": "false",
    "ENABLE_HTTP_FULL_DUPLEX": "false",
    "ENABLE_MULTI_CONTAINER_PROBES": "false",
    "ROOT_CA": "",
    "QUEUE_PROXY_TLS_MIN_VERSION": "",
    "QUEUE_PROXY_TLS_MAX_VERSION": "",
    "QUEUE_PROXY_TLS_CIPHER_SUITES": "",
    "QUEUE_PROXY_TLS_CURVE_PREFERENCES": "",
    "OBSERVABILITY_CONFIG": {
        "tracing": {"protocol": "none"},
        "metrics": {"protocol": "none"},
        "runtime": {"profiling": "disabled", "exportInterval": 15000000000},
        "requestMetrics": {"protocol": "none"},
        "requestLogTemplate": "{{.Request.Method}}",
    },
}


async def observed(programs, app_port, config, **env):
    """A sidecar as in a pod, with this OBSERVABILITY_CONFIG."""
    return await programs.sidecar(app_port, **STOCK | {"OBSERVABILITY_CONFIG": config} | env)


def with_constants(folder, module, **values):
    """The environment for a sidecar in which a module's fixed times are other ones."""
    lines = [f"import {module} as module"]
    lines += [f"module.{name} = {value!r}" for name, value in values.items()]
    (folder / "sitecustomize.py").write_text("\n".join(lines))
    return {"PYTHONPATH": str(folder)}
