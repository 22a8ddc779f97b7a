"""Every fault is reported at once, in its place, with its fix and with no false companions."""

import pytest

from tests.local.manifests import PLAIN, pair, scaled, service

BROKEN = """\
apiVersion: serving.knative.dev/v1
kind: Service
metadata:
  name: Kiln
spec:
  template:
    metadata:
      annotations:
        autoscaling.knative.dev/min-scale: 3
        autoscaling.knative.dev/max-scale: "2"
    spec:
      timeoutSeconds: "30"
      containers:
        - comand: [sh]
          containerConcurrency: 2
          startupprobe:
            httpGet:
              port: admin
            period_seconds: 2
"""


def test_type_spelling_and_meaning_faults_come_in_one_report(folder):
    container = "spec.template.spec.containers[0]"
    expected = [
        (4, "metadata.name", "lower-case"),
        (9, "min-scale", "put it in quotes"),
        (10, "max-scale", "at least min-scale, 3"),
        (12, "spec.template.spec.timeoutSeconds", "write 30 without quotes"),
        (14, f"{container}.comand", "did you mean command?"),
        (15, f"{container}.containerConcurrency", "it belongs under spec.template.spec"),
        (16, f"{container}.startupprobe", "did you mean startupProbe?"),
        (18, "httpGet.port", "no port is named 'admin'"),
        (19, "period_seconds", "did you mean periodSeconds?"),
    ]
    for fault, (line, field, fix) in zip(folder.faults(BROKEN), expected, strict=True):
        assert fault.startswith(f"app.yaml:{line}: ")
        assert f"{field}: " in fault
        assert fix in fault


def named(revision):
    document = service()
    document["spec"]["template"]["metadata"]["name"] = revision
    return document


def on_service(annotation):
    document = service()
    document["metadata"]["annotations"] = {annotation: "1"}
    return document


def two(**fields):
    return service(pod={"containers": [{"command": ["sh"], **fields} for _ in range(2)]})


DEPENDS = "run.googleapis.com/container-dependencies"
SKIP = "queueproxy/skip-for-readiness"
ALLOW = "queueproxy/allow-for-readiness"
STRATEGY = "queueproxy/readiness-strategy"
LATEST = {"latestRevision": True, "percent": 100}

CASES = {
    "name: is missing": service(None),
    "starting with a letter": service("7up"),
    "must start with kiln-": named("oven-1"),
    "list at least one container": service(pod={"containers": []}),
    "containers: is a mapping, but must be a list": service(pod={"containers": {"image": "a"}}),
    "command: is text, but must be a list": service(command="sh -c true"),
    "command[0]: is empty; name the program": service(command=[""]),
    "args[1]: must be text, but YAML reads it as a boolean": service(args=["-v", True]),
    "args[0]: is empty, but must be text": service(args=[None]),
    "env[0]: is text, but must be a mapping": service(env=["A=b"]),
    "holds a NUL byte": service(args=["a\0"]),
    "port: unknown field; did you mean ports?": service(port=[{"containerPort": 3000}]),
    "remove it, or use one of name, image": service(flavour="plum"),
    "it belongs under spec.template.spec.containers": service(pod={"env": []}),
    "less than or equal to 1000": service(pod={"containerConcurrency": 1001}),
    "greater than or equal to 0": service(pod={"timeoutSeconds": -1}),
    "is a decimal number, but must be a whole": service(pod={"timeoutSeconds": 1.5}),
    "none declares a port": two(),
    "is a second port": two(ports=[{"containerPort": 80}]),
    "web is taken": pair(name="web"),
    "queue-proxy is taken": pair(name="queue-proxy"),
    "must be http1, or h2c": service(ports=[{"name": "grpc"}]),
    "protocol: must be TCP": service(ports=[{"protocol": "UDP"}]),
    "exactly one of httpGet": service(startupProbe={"periodSeconds": 1}),
    "httpGet: is text, but must be a mapping": service(startupProbe={"httpGet": "/up"}),
    "must be 1": service(livenessProbe={"tcpSocket": {}, "successThreshold": 2}),
    "scheme must be HTTP or HTTPS": service(startupProbe={"httpGet": {"scheme": "ftp"}}),
    "write 8080 without quotes": service(startupProbe={"tcpSocket": {"port": "8080"}}),
    "from 1 to 65535": service(startupProbe={"tcpSocket": {"port": 65536}}),
    "only the serving container has a default port": pair(startupProbe={"tcpSocket": {}}),
    "sum to 60": service(traffic=[{"percent": 60}]),
    "percent: is text": service(traffic=[{"percent": "all"}]),
    "either a revisionName or latest": service(traffic=[{**LATEST, "revisionName": "kiln-a"}]),
    "tag: is used twice": service(traffic=[{**LATEST, "tag": "a"}, {"tag": "a"}]),
    "did you mean helper?": pair({DEPENDS: '{"web": ["helpr"]}'}),
    "so none can start": pair({DEPENDS: '{"web": ["helper"], "helper": ["web"]}'}),
    "must be JSON such as": pair({DEPENDS: "web: helper"}),
    "no container is named 'db'; choose from helper, web": pair({SKIP: "helper, db"}),
    "no container is named 'x'": pair({STRATEGY: "selected", ALLOW: "x"}),
    "has no effect alone": pair({ALLOW: "helper"}),
    "conflicts with": pair({STRATEGY: "selected", SKIP: "helper"}),
    "must be all or selected": pair({STRATEGY: "some"}),
    f"did you mean {SKIP}?": pair({"queueproxy/skip-for-readyness": "helper"}),
    "belongs under spec.template.metadata": on_service("autoscaling.knative.dev/minScale"),
    "did you mean autoscaling.knative.dev/max-scale?": scaled({"max_scale": "2"}),
    "did you mean autoscaling.knative.dev/target?": on_service("autoscale.knative.dev/target"),
    "must be a duration": service(annotations={"serving.knative.dev/progress-deadline": "600"}),
    "at most max-scale, 2": scaled({"activation-scale": "3", "max-scale": "2"}),
    "at least min-scale, 3": scaled({"activation-scale": "2", "min-scale": "3"}),
}


@pytest.mark.parametrize("words", CASES)
def test_one_mistake_gives_one_fault(folder, words):
    assert words in folder.fault(CASES[words])


@pytest.mark.parametrize(
    ("name", "allowed", "refused"),
    [
        ("class", ["kpa.autoscaling.knative.dev", "example.com"], ["keda.knative.dev"]),
        ("metric", ["rps", "concurrency"], ["cpu", ""]),
        ("target", ["0.01", "1e3"], ["0", "nan", "inf", "1_0", "1,5"]),
        ("target-utilization-percentage", ["1", "100"], ["0.7", "101", "70%"]),
        ("target-burst-capacity", ["-1", "0"], ["-2", "lots"]),
        ("window", ["6s", "1h", "0.1m"], ["5s", "61m", "6500ms", "60", "1d"]),
        ("panic-window-percentage", ["1", "100.0"], ["0", "101"]),
        ("panic-threshold-percentage", ["110", "1000"], ["109", "1001"]),
        ("min-scale", ["0"], ["-1", "1.5", "٣", "9" * 5000]),
        ("initialScale", ["0", "2"], ["one"]),
        ("activation-scale", ["2"], ["1"]),
        ("scale-down-delay", ["0", "0s", "1h"], ["-1s", "1h1s", "1.5s"]),
        ("scale-to-zero-pod-retention-period", ["1.5s"], ["2h"]),
        ("metric-aggregation-algorithm", ["linear", "weightedExponential"], ["mean"]),
    ],
)
def test_autoscaling_annotations_keep_to_their_ranges(folder, name, allowed, refused):
    for text in allowed:
        assert folder.load(scaled({name: text})).services
    for text in refused:
        assert f"/{name}: must be" in folder.fault(scaled({name: text}))


def test_a_service_is_defined_once_in_its_namespace(folder):
    assert "already defined at" in folder.fault(f"{PLAIN}---\n{PLAIN}")
    elsewhere = PLAIN.replace("name: kiln", "name: kiln\n  namespace: '42'")
    services = folder.load(f"{PLAIN}---\n{elsewhere}").services
    assert [found.namespace for found in services] == ["default", "42"]


def test_a_manifest_cannot_forge_a_line_or_steer_the_terminal(folder):
    assert "a\\nb\\x1b[2J" in folder.fault(service(**{"a\nb\x1b[2J": 1}))
    [note] = folder.notes(service(annotations={"run.googleapis.com/a\nb": ""}))
    assert note.endswith("a\\nb")
