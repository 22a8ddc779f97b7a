import asyncio
from contextlib import AsyncExitStack, aclosing

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from activator.kube import api as api_module
from activator.kube.api import Access, Api, ApiError
from tests.support.ports import free_port


@pytest.fixture
async def api_served_by():
    async with AsyncExitStack() as stack:

        async def connect(handler, **access):
            server = await stack.enter_async_context(RawTestServer(handler))
            return await stack.enter_async_context(Api(Access(str(server.make_url("")), **access)))

        yield connect


def writing(*pieces, then_hang=False):
    async def handler(request):
        response = web.StreamResponse()
        await response.prepare(request)
        for piece in pieces:
            await response.write(piece)
            await asyncio.sleep(0.001)
        if then_hang:
            await asyncio.Event().wait()
        return response

    return handler


@pytest.mark.parametrize(
    ("host", "server"),
    [("10.96.0.1", "https://10.96.0.1:443"), ("fd00::1", "https://[fd00::1]:443")],
)
def test_a_pod_finds_the_server_in_its_environment(host, server):
    environ = {"KUBERNETES_SERVICE_HOST": host, "KUBERNETES_SERVICE_PORT": "443"}
    assert Access.in_cluster(environ).server == server


def test_outside_a_pod_the_error_names_the_variables():
    with pytest.raises(ValueError, match="KUBERNETES_SERVICE_HOST"):
        Access.in_cluster({})


async def test_a_rotated_token_is_used_and_a_vanished_one_is_kept(api_served_by, tmp_path):
    async def echo(request):
        return web.json_response({"as": request.headers["Authorization"]})

    token = tmp_path / "token"
    token.write_text("first\n")
    api = await api_served_by(echo, token_file=token)
    assert await api.request("GET", "/") == {"as": "Bearer first"}
    token.write_text("second")
    assert await api.request("GET", "/") == {"as": "Bearer second"}
    token.unlink()
    assert await api.request("GET", "/") == {"as": "Bearer second"}


@pytest.mark.parametrize(
    ("status", "body", "error_status", "message"),
    [
        (410, '{"kind": "Status", "message": "too old"}', 410, "GET /pods: 410 too old"),
        (502, "<html>", 502, "502 Bad Gateway"),
        (200, "[]", None, "not a JSON object"),
    ],
)
async def test_a_bad_answer_is_an_api_error(api_served_by, status, body, error_status, message):
    async def answer(_):
        return web.Response(status=status, text=body)

    api = await api_served_by(answer)
    with pytest.raises(ApiError, match=message) as caught:
        await api.request("GET", "/pods")
    assert caught.value.status == error_status


async def test_a_refused_connection_is_an_api_error_with_no_status():
    async with Api(Access(f"http://127.0.0.1:{free_port()}")) as api:
        with pytest.raises(ApiError) as caught:
            await api.request("GET", "/")
    assert caught.value.status is None


async def test_events_arrive_whole_however_they_are_cut(api_served_by):
    large = "x" * 2_000_000
    api = await api_served_by(
        writing(b'{"a"', b': 1}\n{"b": 2}\n{"c', f'": "{large}"}}\n'.encode())
    )
    assert [event async for event in api.stream("/", {}, 60)] == [{"a": 1}, {"b": 2}, {"c": large}]


async def test_an_event_is_delivered_while_the_watch_is_open(api_served_by):
    api = await api_served_by(writing(b'{"a": 1}\n', then_hang=True))
    async with aclosing(api.stream("/", {}, 60)) as events:
        assert await anext(events) == {"a": 1}


async def test_a_silent_watch_times_out(api_served_by):
    api = await api_served_by(writing(then_hang=True))
    with pytest.raises(ApiError, match="timed out"):
        await anext(api.stream("/", {}, 0.05))


async def test_an_endless_event_is_refused(api_served_by):
    api = await api_served_by(writing(b"x" * (api_module.MAX_EVENT_BYTES + 1), then_hang=True))
    with pytest.raises(ApiError, match="over 16 MiB"):
        await anext(api.stream("/", {}, 60))
