import asyncio
import base64
import ssl

import aiohttp
import pytest

from tests.kube.knative import HELLO, KUBELET, SYSTEM
from tests.sidecar.certificates import NAME, KeyPair
from tests.support.ports import free_port
from tests.support.waiting import until
from tests.support.wire import Wire, call

BUNDLE = {"networking.knative.dev/trust-bundle": "true"}


def give_secret(knative, pair, authority=None):
    files = {"tls.crt": pair.certificate, "tls.key": pair.key}
    if authority:
        files["ca.crt"] = authority.certificate
    data = {name: base64.b64encode(content).decode() for name, content in files.items()}
    metadata = {"namespace": SYSTEM, "name": "routing-serving-certs"}
    knative.api.put("secrets", {"metadata": metadata, "data": data})


async def secure_pod(knative, pair, folder):
    """Returns its two ports: the one for probes, and the one with TLS."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    pair.write(folder)
    context.load_cert_chain(folder / "tls.crt", folder / "tls.key")
    clear, secure = await knative.stock_sidecar(), await knative.stock_sidecar(context)
    clear.tls_port = secure.port
    return clear, secure


async def call_securely(activator, pair, headers=HELLO, context=None):
    context = context or pair.client()
    wire = await Wire.connect(activator.tls_port, ssl=context, server_hostname=NAME)
    try:
        wire.request(headers=headers)
        return await wire.read_message()
    finally:
        wire.close()


@pytest.fixture
def knative(knative):
    knative.configure({"system-internal-tls": "Enabled"})
    return knative


async def test_it_waits_for_its_key_pair_and_follows_its_rotation(knative):
    activator, first, second = await knative.activator(ready=False), KeyPair(), KeyPair()
    await activator.logged("until the secret routing-serving-certs holds a key pair")
    assert (await call(activator.port, headers=KUBELET)).status == 503
    give_secret(knative, first)
    await activator.logged("ready after")
    assert (await call_securely(activator, first, KUBELET)).status == 200

    give_secret(knative, second)
    await activator.logged("loaded the key pair", times=2)
    broken = KeyPair()
    broken.key = first.key
    give_secret(knative, broken)
    await activator.logged("the key is not the certificate's")
    assert (await call_securely(activator, second, KUBELET)).status == 200

    old = second.client()
    old.maximum_version = ssl.TLSVersion.TLSv1_2
    with pytest.raises((ssl.SSLError, ConnectionError)):
        await call_securely(activator, second, KUBELET, old)


async def test_a_request_waits_until_its_pods_authority_is_trusted(knative, tmp_path):
    ours, theirs = KeyPair(), KeyPair()
    give_secret(knative, ours, authority=ours)
    clear, secure = await secure_pod(knative, theirs, tmp_path)
    knative.create()
    knative.list_pods([clear])
    activator = await knative.activator()
    request = asyncio.create_task(call_securely(activator, ours))
    await activator.logged("certificate verify failed", times=2)

    bundle = {"junk": "not PEM", "ca": f"# Société\n{theirs.certificate.decode()}"}
    knative.configure(bundle, "authorities", BUNDLE)
    assert int((await request).body) == secure.port
    assert (clear.requests, secure.probes) == ([], [])
    await activator.logged("ignoring junk of config map authorities")


async def test_a_trusted_certificate_of_another_namespace_is_refused(knative, tmp_path):
    pair = KeyPair()
    give_secret(knative, pair, authority=pair)
    clear, secure = await secure_pod(knative, pair, tmp_path)
    knative.namespace = "n" * 63
    knative.create()
    knative.list_pods([clear])
    activator = await knative.activator()
    knative.send(activator, headers={**HELLO, "Knative-Serving-Namespace": knative.namespace})
    await activator.logged("Hostname mismatch")
    assert (clear.requests, secure.requests) == ([], [])


async def test_an_h2c_revision_gets_http2_for_requests_and_http1_for_websockets(
    knative, programs, app, tmp_path
):
    pair, tls_port = KeyPair().write(tmp_path), free_port()
    give_secret(knative, pair, authority=pair)
    sidecar = await programs.sidecar(
        app.port,
        f"--cert-dir={tmp_path}",
        f"--tls-port={tls_port}",
        OBSERVABILITY_CONFIG={
            "enableRequestLog": True,
            "requestLogTemplate": "{{.Request.Proto}} {{.Request.TLS}}",
        },
    )
    sidecar.tls_port = tls_port
    knative.create(container={"ports": [{"name": "h2c"}]})
    knative.list_pods([sidecar], port_name="http2")
    activator = await knative.activator()
    assert (await knative.send(activator)).body == b"hello"
    async with (
        aiohttp.ClientSession(headers=HELLO) as session,
        session.ws_connect(f"ws://127.0.0.1:{activator.port}/ws") as socket,
    ):
        await socket.send_str("ping")
        assert await socket.receive_str() == "ping"
    await until(lambda: len(sidecar.output) == 2)
    assert sidecar.output == ["HTTP/2.0 &{}", "HTTP/1.1 &{}"]


async def test_a_wrong_tls_variable_ends_it_with_its_name(knative):
    activator = await knative.activator(ready=False, ACTIVATOR_TLS_MIN_VERSION="1.1")
    assert await activator.exit_code() == 1
    assert activator.log[-1] == "activator: ACTIVATOR_TLS_MIN_VERSION='1.1': must be 1.2 or 1.3"
