"""curl and h2load, through the activator and the sidecar."""

import asyncio
import random
import shutil

import pytest

from tests.support.streams import HTTP1, HTTP2, echo


async def run(program, *arguments):
    if shutil.which(program) is None:
        pytest.skip(f"{program} is not installed")
    process = await asyncio.create_subprocess_exec(
        program, *arguments, stdout=asyncio.subprocess.PIPE
    )
    output, _ = await process.communicate()
    assert process.returncode == 0
    return output


async def read_and_answer(stream):
    await stream.answer((await stream.read_body()).body)


@pytest.fixture(params=[HTTP1, HTTP2])
async def serve(request, programs, peers):
    async def serve(handler):
        app = await peers.app(handler).start()
        sidecar = await programs.sidecar(app.port, f"--app-protocol={request.param}")
        activator = await programs.static([sidecar.port], "--h2c")
        return app, f"http://127.0.0.1:{activator.port}"

    return serve


@pytest.fixture
def upload(tmp_path):
    path = tmp_path / "upload"
    path.write_bytes(random.Random(0).randbytes(900_000))
    return path


async def test_curl_is_served_with_prior_knowledge_and_when_it_asks_to_upgrade(serve, upload):
    _, url = await serve(read_and_answer)
    curl = ("curl", "-q", "-sS", "--noproxy", "*", "-m30", "-w", "|%{http_code} %{http_version}")
    for way, outcome in (("--http2-prior-knowledge", b"|200 2"), ("--http2", b"|200 1.1")):
        assert await run(*curl, way, url) == outcome
        sent = await run(*curl, way, "--data-binary", f"@{upload}", url)
        assert sent == upload.read_bytes() + outcome


async def test_h2load_gets_every_request_answered(serve, upload):
    app, url = await serve(echo)
    assert b" 1000 2xx" in await run("h2load", "-n1000", "-c4", "-m50", url)
    # Small windows, so that both directions wait for each other all the time.
    report = await run("h2load", "-n8", "-c2", "-m4", "-w14", "-W15", "-d", upload, url)
    assert b"8 succeeded" in report
    assert b"(7200000) data" in report
    assert len(app.requests) == 1008
