"""A slow starter whose readiness endpoint says yes too early, and which tells what it has seen."""

import asyncio
import os
import time
import uuid
from pathlib import Path

from aiohttp import web

STARTED_MARK = Path("/dev/shm/started")  # For exec probes.
RELEASE_MARK = Path("/dev/shm/release")
state = {"pod": os.environ["HOSTNAME"], "run": uuid.uuid4().hex, "too_early": []}
started_at = time.monotonic() + 2
alive = True


async def handle(request):
    global alive
    started = time.monotonic() >= started_at
    if request.path == "/started":
        return web.Response(status=200 if started else 503)
    if not started:
        state["too_early"].append(request.path)
    if request.path == "/alive":
        return web.Response(status=200 if alive else 500)
    if request.path == "/sicken":
        alive = False
    if request.path == "/crash":
        asyncio.get_running_loop().call_later(0.5, os._exit, 1)
    if request.path == "/hold":
        print("holding", flush=True)
        while not RELEASE_MARK.exists():
            await asyncio.sleep(0.1)
    body = await request.text()
    await asyncio.sleep(0.02)  # So that under load some request is always in flight.
    return web.json_response({**state, "body": body})


async def mark_start(_):
    STARTED_MARK.unlink(missing_ok=True)
    asyncio.get_running_loop().call_later(started_at - time.monotonic(), STARTED_MARK.touch)


app = web.Application()
app.router.add_route("*", "/{path:.*}", handle)
app.on_startup.append(mark_start)
web.run_app(app, port=int(os.environ["PORT"]), print=None)
