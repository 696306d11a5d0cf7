"""What ends a client that says nothing, and what spares a worker that gets no CPU."""

import socket
import subprocess
import time
from functools import partial
from itertools import count

import anyio
import pytest

from agent.core.metrics import Histogram
from agent.nvml import process
from agent.nvml.process import Request, Worker, WorkerLostError


@pytest.mark.parametrize("request_", [b"", b"GET / HT", b"GET / HTTP/1.0\r\n\r\n"])
async def test_a_client_that_stops_sending_or_reading_is_cut_off(request_):
    from aiohttp import web

    from agent.app.http import _converse
    from agent.host.connections import serve_connections

    body, ended = b"x" * 2**24, anyio.Event()

    async def answer(_):
        return web.Response(body=body)

    async def converse(client):
        try:
            await _converse(web.Server(answer), client)
        finally:
            ended.set()

    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        socket.create_connection(listener.getsockname(), timeout=30) as client,
    ):
        client.sendall(request_)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(partial(serve_connections, listener, converse, limit=1, seconds=0.1))
            await ended.wait()
            with client.makefile("rb") as stream:
                assert len(await anyio.to_thread.run_sync(stream.read)) < len(body)
            tasks.cancel_scope.cancel()


@pytest.fixture
def silent():
    """A worker, and the end of its channel at which it would answer."""
    ours, theirs = socket.socketpair()
    with ours, theirs, subprocess.Popen(["sleep", "600"]) as child:
        yield Worker(child, ours, Histogram("latency", "")), theirs
        child.kill()


async def test_a_worker_that_waits_for_a_cpu_may_answer_late(silent, monkeypatch):
    worker, channel = silent
    looks = count()

    def waited_for_cpu(_):
        if (look := next(looks)) == 25:  # past the deadline, which is at the 20th
            channel.sendall(b'{"result": 4}\n')
        return 60 * look

    monkeypatch.setattr(process, "waited_for_cpu", waited_for_cpu)
    assert await worker.ask(Request("count"), 0.5) == 4


async def test_time_in_which_the_agent_itself_gets_no_cpu_is_not_the_workers(silent, monkeypatch):
    worker, channel = silent
    looks = count()

    def waited_for_cpu(_):
        if (look := next(looks)) == 0:
            time.sleep(0.6)  # The whole pod stands still, and the kernel has yet to count the worker's wait.
        elif look == 2:
            channel.sendall(b'{"result": 4}\n')
        return 0

    monkeypatch.setattr(process, "waited_for_cpu", waited_for_cpu)
    assert await worker.ask(Request("count"), 0.5) == 4


@pytest.mark.parametrize("each_look", [0, 60], ids=["asleep", "spinning"])
async def test_a_worker_that_never_answers_is_hung_however_long_it_has_waited(silent, monkeypatch, each_look):
    waits = count(10**6, each_look)
    monkeypatch.setattr(process, "waited_for_cpu", lambda _: next(waits))
    with pytest.raises(WorkerLostError, match="no answer") as lost:
        await silent[0].ask(Request("count"), 0.02)
    assert lost.value.hung


@pytest.mark.parametrize(("text", "seconds"), [("5000 90000000000 7", 90), ("5000", 0), ("", 0)])
def test_the_wait_for_a_cpu_is_the_second_field_of_schedstat(tmp_path, text, seconds):
    (tmp_path / "schedstat").write_text(text)
    assert process.waited_for_cpu(tmp_path / "schedstat") == seconds
