"""The read-only HTTP port: probes and status."""

import json
import socket

import anyio
from aiohttp import web

from agent.log import Log
from agent.model import problems
from agent.model.backoff import Backoff
from agent.model.text import printable
from agent.report import status_report
from agent.settings.core import HttpSettings
from agent.state.readiness import readiness
from agent.state.shared import State

log = Log("http")


async def serve_http(state: State) -> None:
    async def healthz(_: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def readyz(_: web.Request) -> web.Response:
        ready, code, message = readiness(state)
        return web.Response(status=200 if ready else 503, text=f"{code}: {printable(message)}\n")

    async def status(_: web.Request) -> web.Response:
        # Not orjson: it refuses a host path that is not UTF-8.
        return web.json_response(text=json.dumps(status_report(state)))

    application = web.Application()
    application.add_routes(
        [web.get("/healthz", healthz), web.get("/readyz", readyz), web.get("/status", status)]
    )
    runner = web.AppRunner(application, access_log=None, shutdown_timeout=0.5)
    await runner.setup()
    try:
        listener = await _listen(state, state.settings.current.http)
        await web.SockSite(runner, listener).start()
        log.info("Serving HTTP", port=listener.getsockname()[1])
        await anyio.sleep_forever()
    finally:
        with anyio.move_on_after(1, shield=True):
            await runner.cleanup()


async def _listen(state: State, settings: HttpSettings) -> socket.socket:
    both = not settings.address and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both or ":" in settings.address else socket.AF_INET
    retry = Backoff(0.5, 10)
    while True:
        try:
            listener = socket.create_server(
                (settings.address, settings.port), family=family, dualstack_ipv6=both
            )
        except OSError as error:
            message = f"Cannot listen on port {settings.port}: {error.strerror}."
            state.findings.report("http", [problems.HTTP_UNAVAILABLE.found(message)])
            await anyio.sleep(retry.next())
        else:
            state.findings.report("http")
            return listener
