"""Waits until a GPU is free, and says meanwhile who holds it."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

from agent.plugin import Context, Gpu, off_loop
from agent.plugin.gpus import Reservation
from agent.plugin.host import Processes
from agent.plugin.model import problems
from agent.plugin.vfio import VfioSettings, gpu_node, vfio

_HOLDERS_SHOWN = 3


class CalledOffError(Exception):
    """The change that was being waited for is no longer wanted."""


@asynccontextmanager
async def when_free(
    context: Context[VfioSettings],
    gpu: Gpu,
    what: str,
    is_wanted: Callable[[], Awaitable[bool]],
    *,
    unbinds: bool = True,
) -> AsyncIterator[Reservation]:
    """Reserve the GPU. The wait can take days, so `is_wanted` is asked to the last. Raises CalledOffError."""
    lead = f"GPU {gpu.index} {what} once it is free."

    async def on_wait(reservation: Reservation) -> bool:
        if not await is_wanted():
            raise CalledOffError
        holders = [each.name for each in reservation.holders()]
        if unbinds and not holders and _awaits_checks(context, gpu):
            holders = ["the checks after its repair"]
        if unbinds and not holders and reservation.scheduler_has_seen():
            holders = await _users(context, gpu)
        held = f" It is held by {', '.join(holders[:_HOLDERS_SHOWN])}." if holders else ""
        if not context.state.locked.current:  # a change that closes NVML would show as an unknown holder
            reservation.withhold({gpu.uuid: None}, problems.VFIO_CHANGING.found(lead + held))
        return bool(holders)

    reason = problems.VFIO_CHANGING.found(lead)
    async with (
        context.gpus.reserve([gpu.uuid], reason, on_wait=on_wait, detached=True) as reservation,
        reservation.inventory_frozen(unbinds),  # this waits for another card's move, which closes NVML
    ):
        if not await is_wanted() or (unbinds and _awaits_checks(context, gpu)):
            raise CalledOffError
        yield reservation


def _awaits_checks(context: Context[VfioSettings], gpu: Gpu) -> bool:
    """Say whether a repair has yet to check the GPU. On VFIO that could never be done."""
    found = context.state.findings.current.all
    is_due = any((each.code, each.device) == (problems.GPU_CHECKING.code, gpu.uuid) for each in found)
    return is_due and any(each.uuid == gpu.uuid for each in context.inventory.gpus)


async def _users(context: Context[VfioSettings], gpu: Gpu) -> list[str]:
    """Name who else has the card open. The change itself ends our worker and persistence mode."""
    nodes = [gpu_node(each.minor) for each in context.inventory.gpus if each.uuid == gpu.uuid]
    workers = [worker.process.pid for worker in context.nvml.workers.alive()]

    def search() -> list[str]:
        ignored = [*workers, *Processes(context.host).named("nvidia-persistenced")]
        return list(vfio.users_of(context.host, gpu.bus_id or "", nodes, ignored))

    return await off_loop(search)
