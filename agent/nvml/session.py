"""One driver's NVML, for as long as that driver lasts, however many workers that takes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import anyio

from agent.core.log import Log
from agent.core.reconcile import Backoff
from agent.nvml.process import MAX_UNREAPED, NvmlError, Request, Worker, WorkerLostError, Workers
from agent.nvml.query import BUILT_IN_QUERIES, Query

# Without persistence mode, NVML's start wakes every GPU.
START_FACTOR = 3
# A change of MIG mode may reset the GPU.
CHANGE_FACTOR = 6

_COUNT = Request("agent.nvml.queries.inventory:count")
_DRIVER_VERSION = Request("agent.nvml.queries.inventory:driver_version")
NOT_IN_USE = -1
"""The code of a StartError for a driver that has failed its `Loading.check`. NVML has no such code."""

log = Log("nvml")


class StartError(NvmlError):
    """NVML as a whole does not start. No GPU is to blame."""


def blames_no_gpu(error: Exception) -> bool:
    """Say whether NVML as a whole was out of reach, as it is while another GPU is reset."""
    return isinstance(error, StartError) or isinstance(error.__cause__, StartError)


class GpuUnresponsiveError(NvmlError):
    """A built-in query about this GPU hung or crashed a worker. The GPU is left alone until it answers."""


@dataclass(frozen=True, slots=True)
class Loading:
    """What a worker needs to load a driver, besides the paths of NVML and libcuda."""

    env: Mapping[str, str] = field(default_factory=dict)
    check: Request | None = None
    """This comes first, and returns why the driver must not be used."""
    nvml_is_optional: bool = False
    """There is one GPU, and NVML need not know its UUID. If NVML does not start, it supports no query."""

    async def require_in_use(self, worker: Worker, seconds: float) -> None:
        if self.check and (objection := await worker.ask(self.check, seconds)):
            raise NvmlError(objection, NOT_IN_USE)


_PLAIN = Loading()


@dataclass(slots=True)
class _Suspension:
    """Why a GPU, or a plugin's query, gets no requests for now, and when it is tried again."""

    reason: str
    probe: Request
    """The read that failed. That another read works would prove nothing."""
    backoff: Backoff = field(default_factory=lambda: Backoff(2, 300))
    until: float = 0

    def extend(self) -> None:
        self.until = anyio.current_time() + self.backoff.next()


class Session:
    """Sends requests to the worker one at a time, so that a hang or a crash has only one possible cause."""

    def __init__(
        self,
        workers: Workers,
        nvml: Path,
        cuda: Path,
        seconds: float,
        on_unresponsive: Callable[[], None] = lambda: None,
        loading: Loading = _PLAIN,
    ) -> None:
        self.cuda_version: int | None = None
        self.gpu_count = 0
        self._workers = workers
        self._loading = loading
        self._start = Request(
            "agent.nvml.queries.inventory:start", (str(nvml), str(cuda), loading.nvml_is_optional)
        )
        self._driver_version: str | None = None
        self._seconds = seconds
        self._on_unresponsive = on_unresponsive
        self._worker: Worker | None = None
        self._lock = anyio.Lock(fast_acquire=True)
        self._closed = False
        self._stall: StartError | None = None
        self._suspended_gpus: dict[int, _Suspension] = {}
        self._left: dict[int, _Suspension] = {}
        """The GPUs that were suspended when the session was closed."""
        self._suspended_queries: dict[str, _Suspension] = {}

    @property
    def lost_worker(self) -> bool:
        worker = self._worker  # read once, since another thread calls this
        return self._stall is not None or (worker is not None and not worker.usable)

    @property
    def has_unresponsive_gpus(self) -> bool:
        return bool(self._suspended_gpus)

    async def count(self) -> int:
        count: int = await self.ask(_COUNT)
        if count != self.gpu_count:  # indices have shifted
            self.gpu_count = count
            self._suspended_gpus.clear()
        return count

    async def driver_version(self) -> str | None:
        self._driver_version = self._driver_version or await self.ask(_DRIVER_VERSION)
        return self._driver_version

    async def ask(self, request: Request) -> Any:
        """Send a read that concerns no single GPU. If it loses the worker, no GPU is blamed."""
        async with self._lock:
            return await self._send(request, changes=False)

    async def ask_about(
        self, index: int, query: Query[Any], *arguments: object, uuid: str | None = None
    ) -> Any:
        """Run a query on the GPU at `index`. Given `uuid`, the worker refuses any other GPU."""
        request = Request(query.path, arguments, index, None if self._loading.nvml_is_optional else uuid)
        self._refuse_if_suspended(index, query)
        async with self._lock:
            self._refuse_if_suspended(index, query)  # an earlier request may have hung meanwhile
            try:
                return await self._send(request, changes=query.changes)
            except WorkerLostError as error:
                if self._closed:
                    raise StartError("the driver is not in use") from error
                if error.hung:
                    await self._rule_out_a_stall()
                raise self._suspend(index, query, request, error) from None

    async def probe_unresponsive_gpus(self) -> bool:
        """Try each GPU whose probe is due, in a worker of its own. Return whether any answers."""
        recovered = False
        for index, suspension in list(self._suspended_gpus.items()):
            # An earlier probe takes long enough for the indices to shift.
            is_due = index in self._suspended_gpus and anyio.current_time() >= suspension.until
            # The last free place is kept for the worker that serves the other GPUs.
            if is_due and self._workers.stuck() < MAX_UNREAPED - 1:
                if await self._answers(suspension.probe):
                    self._suspended_gpus.pop(index, None)
                    recovered = True
                suspension.extend()
        return recovered

    def succeed(self, closed: "Session") -> None:
        """Go on sparing an earlier session's hung GPUs, if one more stuck worker would end all access."""
        if closed._left and self._workers.stuck() >= MAX_UNREAPED - 1:
            self.gpu_count, self._suspended_gpus = closed.gpu_count, dict(closed._left)
            self._on_unresponsive()

    def close(self) -> None:
        self._closed = True
        if self._suspended_gpus:
            self._left, self._suspended_gpus = self._suspended_gpus, {}
        if self._worker:
            self._worker.end()

    async def _rule_out_a_stall(self) -> None:
        """Raise StartError unless the driver answers a new worker. Only then was the hang one GPU's.

        The driver has one lock for all GPUs, so the GPU that was asked may only have been next in line.
        """
        try:
            await (await self._current_worker()).ask(_COUNT, self._seconds)
        except (StartError, WorkerLostError) as error:
            self._stall = StartError(f"{error}, also in a new process", error.code)
            raise self._stall from None

    def _refuse_if_suspended(self, index: int, query: Query[Any]) -> None:
        if gpu := self._suspended_gpus.get(index):
            raise GpuUnresponsiveError(gpu.reason)
        suspension = self._suspended_queries.get(query.path)
        # Each further hang could leave another worker stuck in the kernel.
        if suspension and (anyio.current_time() < suspension.until or self._workers.stuck()):
            raise NvmlError(f"the query {query.path} is suspended: {suspension.reason}")

    def _suspend(self, index: int, query: Query[Any], request: Request, error: WorkerLostError) -> NvmlError:
        """Stop sending what has lost a worker, and return the error for the caller."""
        if query not in BUILT_IN_QUERIES.values():
            # The plugin's own code may be at fault. If it is the GPU, the next built-in query shows that.
            self._suspended_queries.setdefault(query.path, _Suspension(str(error), request)).extend()
            return NvmlError(f"the query {query.path} failed: {error}")
        if query.changes and not error.hung:
            return error  # one crash proves nothing, since the worker may have been killed from outside
        probe = Request(BUILT_IN_QUERIES["gpu"].path, gpu=index) if query.changes else request
        self._suspended_gpus[index] = _Suspension(str(error), probe)
        self._suspended_gpus[index].extend()
        self._on_unresponsive()
        return GpuUnresponsiveError(str(error))

    async def _send(self, request: Request, *, changes: bool) -> Any:
        seconds = self._seconds * (CHANGE_FACTOR if changes else 1)
        try:
            return await (await self._current_worker()).ask(request, seconds)
        except WorkerLostError as error:
            if error.hung or changes:  # the change may have been made before the crash
                raise
        # The worker may have been killed from outside. Only a second crash is the query's fault.
        return await (await self._current_worker()).ask(request, seconds)

    async def _answers(self, probe: Request) -> bool:
        try:
            worker = await self._start_worker()
        except NvmlError:
            return False
        try:
            await worker.ask(probe, self._seconds)
        except NvmlError as error:
            return not isinstance(error, WorkerLostError)  # an error is an answer too
        finally:
            worker.end()
        return True

    async def _current_worker(self) -> Worker:
        if self._stall:  # the scanner ends this session, and tries again with a new one
            raise self._stall
        if not self._closed and (self._worker is None or not self._worker.usable):
            lost, self._worker = self._worker, None
            if lost:
                lost.end()
                log.warning("Replacing the NVML worker", pid=lost.process.pid)
            self._worker = await self._start_worker()
        if self._closed or self._worker is None:  # a call that was waiting must not open the driver again
            self.close()
            raise StartError("the driver is not in use")
        return self._worker

    async def _start_worker(self, *, again: bool = True) -> Worker:
        worker = None
        try:
            worker = self._workers.spawn(self._loading.env)
            await self._loading.require_in_use(worker, self._seconds * START_FACTOR)
            self.cuda_version = await worker.ask(self._start, self._seconds * START_FACTOR)
        except NvmlError as error:
            if worker:
                worker.end()
            if again and isinstance(error, WorkerLostError) and not error.hung and not self._closed:
                return await self._start_worker(again=False)  # it may have been killed from outside
            raise StartError(str(error), error.code) from error
        return worker
