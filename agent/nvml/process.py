"""Starts NVML workers, sends them requests, and ends them."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import AsyncIterator, Collection, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import anyio
import orjson

from agent.core.metrics import Histogram

MAX_UNREAPED = 3
NO_PERMISSION = 4
DRIVER_NOT_LOADED, RESET_REQUIRED, VERSION_MISMATCH = 9, 16, 18
_EVENTS_AT_ONCE = 500
# A deadline is counted in this many steps. Nearly every answer comes in the first, with no read of /proc.
_STEPS = 20
# The driver spins while it waits, so a call that hangs can wait for a CPU too.
_MAX_STRETCH = 10
_PACKAGE_PARENT = Path(__file__).parents[2]
_WORKER = "agent.nvml.worker"
NO_ANSWER = "NVML gave no answer within"


class NvmlError(Exception):
    """A query has failed. `code` is NVML's return code, if the error came from NVML."""

    def __init__(self, message: str, code: int | None = None) -> None:
        super().__init__(message)
        self.code = code


class WorkerLostError(NvmlError):
    """The worker gave no answer, and is of no further use."""

    def __init__(self, message: str, *, hung: bool) -> None:
        super().__init__(message)
        self.hung = hung


class Request(NamedTuple):
    """One call in the worker. Given the index of a `gpu`, the function first gets its handle."""

    path: str
    arguments: tuple[object, ...] = ()
    gpu: int | None = None
    uuid: str | None = None


class Worker:
    """A child process that holds the driver, and answers one request at a time."""

    def __init__(self, process: subprocess.Popen[bytes], channel: socket.socket, latency: Histogram) -> None:
        self._latency = latency
        self.process = process
        self._channel = channel
        self._ended = False
        self._loop: asyncio.AbstractEventLoop | None = None
        self._reply: asyncio.Future[bytes] | None = None
        self._received = b""

    @property
    def usable(self) -> bool:
        return not self._ended and self.process.poll() is None

    async def ask(self, request: Request, seconds: float) -> Any:
        """Return the worker's answer. A request that is cancelled or goes unanswered ends the worker."""
        name = request.path.rpartition(":")[2]
        try:
            line = orjson.dumps(tuple(request), option=orjson.OPT_APPEND_NEWLINE)
            with self._latency.timing(query=name):
                reply = orjson.loads(await self._within(seconds, self._exchange(line)))
        except (orjson.JSONEncodeError, orjson.JSONDecodeError) as error:
            raise NvmlError(f"the query {name} takes and returns only JSON: {error}") from None
        except TimeoutError:
            self.end()
            raise WorkerLostError(f"{NO_ANSWER} {seconds:g} s", hung=True) from None
        except (OSError, EOFError):
            self.end()
            raise WorkerLostError(f"the NVML worker {await self._describe_exit()}", hung=False) from None
        except BaseException:
            self.end()
            raise
        if "error" in reply:
            raise NvmlError(reply["error"], reply["code"])
        return reply["result"]

    def end(self) -> None:
        if not self._ended:
            self._ended = True
            self.process.kill()
            self._stop_listening()
            self._channel.close()
            # Nothing else may poll it for hours, and it can take any time to die.
            threading.Thread(target=self.process.wait, name="reaper", daemon=True).start()

    async def wait_gone(self) -> None:
        while self.process.poll() is None:  # noqa: ASYNC110
            await anyio.sleep(0.005)

    async def _within(self, seconds: float, answer: asyncio.Future[bytes]) -> bytes:
        """Return the answer, or raise TimeoutError.

        Time in which the worker or the agent waits for a CPU does not count: the pod may get very little.
        The kernel tells of the worker's wait only afterwards, so a step that ends late counts as one step.
        """
        loop, before, steps = asyncio.get_running_loop(), None, 0
        step, latest = seconds / _STEPS, loop.time() + seconds * _MAX_STRETCH
        timer: asyncio.TimerHandle

        def check() -> None:
            nonlocal timer, before, steps
            waited = waited_for_cpu(Path(f"/proc/{self.process.pid}/schedstat"))
            before, steps = waited if before is None else before, steps + 1
            if steps < _STEPS + (waited - before) / step and loop.time() < latest:
                timer = loop.call_later(step, check)
            elif not answer.done():
                answer.set_exception(TimeoutError)

        timer = loop.call_later(step, check)
        try:
            return await answer
        finally:
            timer.cancel()

    def _exchange(self, request: bytes) -> asyncio.Future[bytes]:
        self._channel.sendall(request)  # it is short, and the socket's buffer is empty
        if self._loop is None:  # listening anew for each reply would double what a request costs
            self._loop = asyncio.get_running_loop()
            self._loop.add_reader(self._channel, self._receive)
        self._reply, self._received = self._loop.create_future(), b""
        return self._reply

    def _receive(self) -> None:
        try:
            more = self._channel.recv(2**16)
        except BlockingIOError:
            return
        except OSError:
            more = b""
        self._received += more
        if not more:
            self._stop_listening()
        elif more.endswith(b"\n") and self._reply and not self._reply.done():
            self._reply.set_result(self._received)

    def _stop_listening(self) -> None:
        if self._loop:
            self._loop.remove_reader(self._channel)
            self._loop = None
        if self._reply and not self._reply.done():
            self._reply.set_exception(EOFError)

    async def _describe_exit(self) -> str:
        with anyio.move_on_after(1):
            await self.wait_gone()
        status = self.process.returncode
        if status is not None and status < 0:
            return f"crashed ({signal.strsignal(-status)})"
        return f"exited with status {status}"


class Workers:
    """Every worker that may still hold the driver. One that is stuck in the kernel outlives SIGKILL."""

    def __init__(self) -> None:
        self.latency = Histogram(
            "gpu_agent_nvml_duration_seconds", "Time that the worker takes over a query."
        )
        self.stderr: int | None = None
        """New workers write their errors to this descriptor, if it is set."""
        self._workers: list[Worker] = []
        self._spare: Worker | None = None
        self._cuda_children: dict[Worker, frozenset[str]] = {}
        self._cuda_forbidden = False
        # All workers send their events here, so the listener need not care which one is running.
        self._events, self._events_inlet = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._events.setblocking(False)

    async def events(self) -> list[dict[str, Any]]:
        """Wait for NVML events, and return those that have come. There can be only one listener."""
        await anyio.wait_readable(self._events)
        events: list[dict[str, Any]] = []
        with suppress(BlockingIOError):
            while len(events) < _EVENTS_AT_ONCE:
                events.append(orjson.loads(self._events.recv(4096)))
        return events

    def alive(self) -> list[Worker]:
        self._workers = [worker for worker in self._workers if worker.process.poll() is None]
        return self._workers

    def stuck(self) -> int:
        return sum(not worker.usable for worker in self.alive())

    @contextmanager
    def warmed_up(self) -> Iterator[None]:
        """Start an interpreter ahead of the first `spawn`. It loads no driver until it is asked to."""
        with suppress(NvmlError):
            self._spare = self.spawn()
        try:
            yield
        finally:
            if self._spare:
                self._spare.end()

    def spawn(self, env: Mapping[str, str] | None = None, module: str = _WORKER) -> Worker:
        spare, self._spare = self._spare, None
        if spare and spare.usable and not env and module == _WORKER:
            return spare
        if spare:
            spare.end()
        # CUDA checks run side by side, so they can get stuck all at once. That must not cost the node NVML.
        if sum(not (each.usable or each in self._cuda_children) for each in self.alive()) >= MAX_UNREAPED:
            raise NvmlError(f"{MAX_UNREAPED} NVML workers are stuck in the kernel; the node needs a reboot")
        return self._start(module, env or None, self.latency)

    def spawn_cuda(self, devices: Collection[str], env: Mapping[str, str], latency: Histogram) -> Worker:
        """Start the child of a CUDA check. It is ended with the workers, and before a GPU changes."""
        if self._cuda_forbidden:
            raise NvmlError("a GPU is being changed")
        if self.stuck() >= MAX_UNREAPED - 1:
            raise NvmlError("earlier processes are stuck in the kernel")
        child = self._start("agent.cuda.child", env, latency)
        running = {other: used for other, used in self._cuda_children.items() if other.process.poll() is None}
        self._cuda_children = running | {child: frozenset(devices)}
        return child

    async def end_cuda_checks(self, devices: Collection[str], seconds: float) -> None:
        """End the checks on these devices, and wait for their processes to go, which frees their memory."""
        await _end(
            [child for child, used in self._cuda_children.items() if used.intersection(devices)], seconds
        )

    def cuda_pids(self) -> set[int]:
        return {child.process.pid for child in self._cuda_children if child.process.poll() is None}

    @asynccontextmanager
    async def without_cuda_checks(self, seconds: float) -> AsyncIterator[None]:
        """End the CUDA checks that are running, and let none start inside the block."""
        self._cuda_forbidden = True
        try:
            await _end(list(self._cuda_children), seconds)
            yield
        finally:
            self._cuda_forbidden = False

    def _start(self, module: str, env: Mapping[str, str] | None, latency: Histogram) -> Worker:
        ours, theirs = socket.socketpair()
        descriptors = [theirs.fileno(), self._events_inlet.fileno()]
        with theirs:
            try:
                process = subprocess.Popen(
                    [sys.executable, "-m", module, *map(str, descriptors)],
                    cwd=_PACKAGE_PARENT,  # `-m` imports from here, and it must be this same package
                    env=env and {**os.environ, **env},
                    pass_fds=descriptors,
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,  # stub libraries print banners
                    stderr=self.stderr,
                )
            except OSError as error:
                ours.close()
                raise NvmlError(f"the NVML worker cannot be started: {error}") from error
        ours.setblocking(False)
        self._workers.append(Worker(process, ours, latency))
        return self._workers[-1]

    async def end_all(self, seconds: float) -> bool:
        """Kill every worker, and return whether all are gone in time."""
        await _end(self.alive(), seconds)
        return not self.alive()


async def _end(workers: list[Worker], seconds: float) -> None:
    for worker in workers:
        worker.end()
    with anyio.move_on_after(seconds, shield=True):
        for worker in workers:
            await worker.wait_gone()


def waited_for_cpu(schedstat: Path) -> float:
    """Return how many seconds a process has waited for a CPU since it began."""
    try:
        return int(schedstat.read_text().split()[1]) / 1e9
    except (OSError, ValueError, IndexError):
        return 0
