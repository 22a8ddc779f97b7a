"""Single checks against real ports, with the kubelet's verdicts."""

import asyncio

import pytest

from queueproxy.probes.checks import Result, check
from queueproxy.probes.spec import HttpGet, Probe, TcpSocket, parse_probe
from tests.support.ports import free_port


def begin(scripted, **fields):
    probe = parse_probe({"httpGet": fields, "timeoutSeconds": 30}, scripted.port)
    return asyncio.create_task(check(probe))


async def answer(scripted, status, fields=b""):
    app = await scripted.accept()
    request = await app.read_head()
    app.send(b"HTTP/1.1 %d X\r\n%bContent-Length: 0\r\n\r\n" % (status, fields))
    return request


@pytest.mark.parametrize("status", [200, 204, 302, 399, 400, 503])
async def test_statuses_from_200_to_399_pass(scripted, status):
    result = begin(scripted)
    await answer(scripted, status)
    assert (await result).failure == ("" if status < 400 else f"status {status}")


async def test_the_request_is_the_kubelets(scripted):
    result = begin(scripted, path="ready now?full=1#part")
    request = await answer(scripted, 200)
    await result
    assert request.start_line == b"GET /ready%20now?full=1 HTTP/1.1"
    assert dict(request.fields) == {
        "User-Agent": "kube-probe/1.34",
        "Accept": "*/*",
        "Connection": "close",
        "Host": f"127.0.0.1:{scripted.port}",
    }


async def test_custom_headers_replace_repeat_or_remove(scripted):
    pairs = [("Host", "app.test"), ("User-Agent", "mine"), ("Accept", ""), ("A", "1"), ("A", "2")]
    result = begin(scripted, httpHeaders=[{"name": n, "value": v} for n, v in pairs])
    request = await answer(scripted, 200)
    await result
    assert request.fields == [*pairs[:2], *pairs[3:], ("Connection", "close")]


async def test_a_redirect_on_the_same_host_is_followed(scripted):
    result = begin(scripted, path="/a/b")
    await answer(scripted, 307, b"Location: c?d\r\n")
    assert (await answer(scripted, 500)).target == b"/a/c?d"
    assert (await result).failure == "status 500"


async def test_a_redirect_to_another_host_passes_without_being_followed(scripted):
    result = begin(scripted)
    await answer(scripted, 302, b"Location: http://localhost:%d/\r\n" % scripted.port)
    assert (await result).failure == ""
    assert len(scripted.wires) == 1


async def test_a_redirect_loop_fails(scripted):
    result = begin(scripted)
    for _ in range(10):
        await answer(scripted, 302, b"Location: /\r\n")
    assert (await result).failure == "stopped after 10 redirects"


async def test_an_endless_body_does_not_hold_up_the_verdict(scripted):
    result = begin(scripted)
    (await scripted.accept()).send(b"HTTP/1.1 200 OK\r\n\r\n" + b"x" * 20_000)
    assert (await result).failure == ""


async def test_silence_fails_at_the_timeout_and_leaves_no_connection(scripted):
    result = await check(Probe(HttpGet("127.0.0.1", scripted.port), timeout=0.5))
    assert result.failure == "no answer within 0.5 s"
    assert (await (await scripted.accept()).read_to_end()).startswith(b"GET / ")


async def test_a_check_tells_an_open_port_from_a_closed_one(scripted):
    assert await check(Probe(TcpSocket("127.0.0.1", scripted.port))) == Result("", True)
    for action in (TcpSocket, HttpGet):
        result = await check(Probe(action("127.0.0.1", free_port()), timeout=30))
        assert "connection refused" in result.failure and result.port_open is False


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ("x", "must be an object"),
        ({}, "exactly one of"),
        ({"httpGet": {}, "tcpSocket": {}}, "exactly one of"),
        ({"tcpSocket": {"port": 70000}}, "port must be"),
        ({"tcpSocket": {}, "periodSeconds": "2"}, "periodSeconds must be"),
        ({"tcpSocket": {}, "failureThreshold": -1}, "failureThreshold must be"),
        ({"httpGet": {"scheme": "ftp"}}, "scheme must be"),
        ({"httpGet": {"httpHeaders": [{"name": "A", "value": "1\r\nB: 2"}]}}, "one line"),
        ({"exec": {"command": "ls"}}, "list of words"),
    ],
)
def test_a_bad_probe_names_its_field(fields, complaint):
    with pytest.raises(ValueError, match=complaint):
        parse_probe(fields, 8080)


@pytest.mark.parametrize("port", [None, 0, "http1", "8080", 8080])
def test_zeros_and_gaps_take_the_defaults(port):
    probe = parse_probe({"tcpSocket": {"port": port}, "timeoutSeconds": 0}, 8080)
    assert probe == Probe(TcpSocket("127.0.0.1", 8080), 0, 10, 1, 1, 3, on_demand=True)


async def test_a_host_that_is_no_name_fails_the_check():
    result = await check(Probe(HttpGet("a..b", 80), timeout=30))
    assert result.failure == "cannot connect to a..b:80: not a host name"
