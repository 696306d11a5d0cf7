"""`gpu-agent status --watch`."""

import asyncio
import json
import os
import pty
import re
import signal
import socket
import sys
from contextlib import asynccontextmanager

import anyio
import pytest

from agent.sim.demo.process import clean_environment

ENTER_SCREEN, LEAVE_SCREEN, SHOW_CURSOR = b"\x1b[?1049h", b"\x1b[?1049l", b"\x1b[?25h"


@asynccontextmanager
async def watching(url, *flags, stdout=asyncio.subprocess.PIPE):
    watcher = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "agent", "status", "--watch", "--url", url, *flags),
        env=clean_environment() | {"TERM": "xterm"},
        stdout=stdout,
        stderr=asyncio.subprocess.PIPE,
    )
    try:
        with anyio.fail_after(60):
            yield watcher
    finally:
        if watcher.returncode is None:
            watcher.kill()
        await watcher.communicate()


async def line_that(watcher, accept):
    async for line in watcher.stdout:
        if accept(line.decode()):
            return line.decode()
    pytest.fail(f"the watcher ended: {await watcher.stderr.read()}")


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        return placeholder.getsockname()[1]


async def test_it_gets_fresh_figures_and_outlasts_the_agent(make_node, serve, port):
    node, url = make_node(gpus=1), f"http://127.0.0.1:{port}"
    env = {"GPU_AGENT_HTTP__PORT": str(port), "DCGM_EXPORTER_INTERVAL": "3600000"}

    def busy(percent):
        return lambda line: (
            percent in [u["utilization_percent"] for u in json.loads(line).get("usage", {}).values()]
        )

    async with watching(url, "--json") as script, watching(url) as pipe:
        await line_that(script, lambda line: "No agent answers" in json.loads(line)["error"])
        kubelet, agent = await serve(node, **env)
        await kubelet.offered(1)
        await kubelet.admit(1, pod="job")
        for percent in (40, 70):
            node.set_load(0, percent)
            await line_that(script, busy(percent))
        await line_that(pipe, re.compile(r"^ +0 +A100\S* +70% .* ok +default/job\n").match)
        await agent.stop()
        await line_that(script, lambda line: "error" in json.loads(line))
        async with agent:
            await line_that(script, busy(70))
            script.send_signal(signal.SIGINT)
            assert (await script.wait(), await script.stderr.read()) == (0, b"")


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM])
async def test_it_leaves_the_terminal_as_it_was(port, ending):
    ours, theirs = pty.openpty()
    shown = b""

    async def read_until(wanted):
        nonlocal shown
        while wanted not in shown:
            await anyio.wait_readable(ours)
            shown += os.read(ours, 65536)

    try:
        async with watching(f"http://127.0.0.1:{port}", stdout=theirs) as watcher:
            await read_until(b"Trying again")
            watcher.send_signal(ending)
            await read_until(LEAVE_SCREEN)
            await read_until(SHOW_CURSOR)
            assert (await watcher.wait(), await watcher.stderr.read()) == (0, b"")
    finally:
        os.close(ours)
        os.close(theirs)
    assert ENTER_SCREEN in shown


def test_a_bad_url_is_refused_rather_than_retried(gpu_agent):
    done = gpu_agent("status", "--watch", "--url", "localhost:9400")
    assert (done.returncode, done.stdout) == (2, "")
