"""NVML for services and plugins. They share the inventory's worker, and its protection from hangs."""

from collections.abc import Callable
from typing import Any, overload

from agent.core.reconcile import Cell
from agent.model.devices import Gpu
from agent.nvml.process import NvmlError, Workers
from agent.nvml.query import BUILT_IN_QUERIES, Query, R
from agent.nvml.session import Session, StartError


class Nvml:
    """Sends queries to whichever driver is in use now."""

    def __init__(self, workers: Workers, locate: Callable[[Gpu], tuple[Session, int] | None]) -> None:
        """`locate` gives the session that has a GPU now, and its index there."""
        self.workers = workers
        self.events = workers.events
        self.warmed_up = workers.warmed_up
        self.latency = workers.latency
        self.is_closed = Cell(False)
        """True while a change of any GPU, such as a reset, needs every handle closed."""
        self._locate = locate

    @overload
    async def ask(self, gpu: Gpu, query: Query[R], *arguments: object) -> R: ...
    @overload
    async def ask(self, gpu: Gpu, query: str, *arguments: object) -> Any: ...
    async def ask(self, gpu: Gpu, query: Query[Any] | str, *arguments: object) -> Any:
        """Run a query, or the built-in query of that name, on one GPU.

        Raises NvmlError if it fails, and also while there is no driver or the driver is released.
        """
        if isinstance(query, str):
            if query not in BUILT_IN_QUERIES:
                raise NvmlError(f"there is no built-in query named {query}")
            query = BUILT_IN_QUERIES[query]
        if (located := self._locate(gpu)) is None:
            raise StartError("the driver is not in use")
        session, index = located
        return await session.ask_about(index, query, *arguments, uuid=gpu.uuid)

    async def processes(self, gpu: Gpu) -> list[dict[str, Any]]:
        """Return the processes on a GPU, except the agent's own CUDA check, which can always be ended."""
        own = self.workers.cuda_pids()
        found = await self.ask(gpu, "processes")
        own |= self.workers.cuda_pids()
        return [process for process in found if process["pid"] not in own]
