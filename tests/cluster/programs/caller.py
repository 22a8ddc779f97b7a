"""Calls from inside the cluster, where pod addresses can be reached, and prints each outcome.

caller.py once|load METHOD URL HEADERS_AS_JSON. A load lasts until standard input closes.
"""

import asyncio
import json
import sys
import time
import uuid

import aiohttp

CALLERS = 4
LONGEST_LOAD = 400
mode, method, url, headers = sys.argv[1:]


async def call(session):
    # With a POST no client or proxy may hide a failure by trying again.
    sent = uuid.uuid4().hex if method == "POST" else None
    try:
        async with session.request(method, url, data=sent, headers=json.loads(headers)) as answer:
            outcome = {"status": answer.status, "text": await answer.text()}
    except (aiohttp.ClientError, TimeoutError) as error:
        outcome = {"status": None, "text": repr(error)}
    print(json.dumps({**outcome, "sent": sent}), flush=True)


async def keep_calling(session, stopped):
    deadline = time.monotonic() + LONGEST_LOAD
    while not stopped.is_set() and time.monotonic() < deadline:
        await call(session)
        await asyncio.sleep(0.01)


async def main():
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=150)) as session:
        if mode == "once":
            await call(session)
        else:
            stopped = asyncio.Event()
            asyncio.get_running_loop().add_reader(sys.stdin, stopped.set)
            await asyncio.gather(*(keep_calling(session, stopped) for _ in range(CALLERS)))


asyncio.run(main())
