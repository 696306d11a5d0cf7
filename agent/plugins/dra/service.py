"""Serves the kubelet's calls about claims, and its stream of device health."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from typing import TypeVar
from weakref import WeakValueDictionary

import anyio
from anyio.abc import TaskGroup

from agent.plugin import Context, until
from agent.plugin.dra import ClaimError, Health, Prepared, require_ended
from agent.plugin.loops import Family, labels
from agent.plugin.model import DRA_DRIVER, Subject, dra_names, named_devices, problems
from agent.plugin.settings import DraSettings
from agent.plugins.dra.devices import is_fault
from agent.plugins.dra.prepare import Preparer

_OPERATIONS = ("prepare", "unprepare")
# NVIDIA's, and finer ones below them.
_BUCKETS = (0.005, 0.025, *(0.05 * 2**n for n in range(9)))

T = TypeVar("T")
# The kubelet stops believing an entry after 30 s.
_REPEAT_SECONDS = 12


class ClaimService:
    """Serves one call at a time for each claim, and runs it to its end even if the kubelet hangs up."""

    def __init__(
        self, context: Context[DraSettings], preparer: Preparer, tasks: TaskGroup, pool: str
    ) -> None:
        self.pool = pool
        self._context = context
        self._preparer = preparer
        self._tasks = tasks
        self._locks = WeakValueDictionary[str, asyncio.Lock]()
        self._busy = Counter(dict.fromkeys(_OPERATIONS, 0))
        metrics = context.metrics
        self._requests = metrics.counter(
            "nvidia_dra_requests_total", "Claims that the kubelet has asked about."
        )
        self._latency = metrics.histogram(
            "nvidia_dra_request_duration_seconds", "Time to serve one.", _BUCKETS
        )

    async def prepare(self, claim: Subject) -> Sequence[Prepared]:
        return await self._serve("prepare", self._preparer.prepare, claim)

    async def unprepare(self, claim: Subject) -> None:
        await self._serve("unprepare", self._unprepare, claim)

    async def _unprepare(self, claim: Subject) -> None:
        await require_ended(self._context, claim, self._context.state.claims.current.by_uid.values())
        await self._preparer.unprepare(claim)

    async def drop_if_stale(self, uid: str) -> None:
        """Unprepare a claim that the kubelet will never ask about again. Raises ApiError."""
        async with self._lock(uid):
            claim = self._context.state.claims.current.by_uid.get(uid)
            if claim and await self._preparer.is_stale(claim):
                await self._preparer.unprepare(Subject(claim.namespace, claim.name, uid))

    def _lock(self, uid: str) -> asyncio.Lock:
        return self._locks.setdefault(uid, asyncio.Lock())

    def families(self) -> Iterator[Family]:
        busy = [(labels(driver=DRA_DRIVER, operation=name), count) for name, count in self._busy.items()]
        yield Family("nvidia_dra_requests_inflight", "gauge", "Claims that are being served.", busy)
        claims = self._context.state.claims.current.admitted
        devices = (device for claim in claims for device in claim.devices)
        kinds = Counter("vfio" if device.iommu else "mig" if device.place else "gpu" for device in devices)
        counts = [
            (labels(node=self.pool, driver=DRA_DRIVER, device_type=kind), kinds[kind])
            for kind in dict.fromkeys(("gpu", "mig", *kinds))
        ]
        yield Family("nvidia_dra_prepared_devices", "gauge", "Devices of prepared claims.", counts)

    async def _serve(self, operation: str, act: Callable[[Subject], Awaitable[T]], claim: Subject) -> T:
        outcome: list[T | Exception] = []
        ended = anyio.Event()

        async def work() -> None:
            self._busy[operation] += 1
            try:
                with self._latency.timing(driver=DRA_DRIVER, operation=operation):
                    async with self._lock(claim.uid or ""):
                        outcome.append(await act(claim))
            except Exception as error:
                outcome.append(error)
                self._failed(operation, claim, error)
            finally:
                self._busy[operation] -= 1
                ended.set()

        self._requests.add(driver=DRA_DRIVER, operation=operation)
        self._tasks.start_soon(work)
        await ended.wait()
        result = outcome[0] if outcome else ClaimError("the agent is stopping")
        if isinstance(result, Exception):
            raise result
        return result

    def _failed(self, operation: str, claim: Subject, error: Exception) -> None:
        errors = self._context.metrics.counter(
            f"nvidia_dra_node_{operation}_errors_total", f"Claims that failed to {operation}."
        )
        errors.add(driver=DRA_DRIVER, error_type=f"{operation}_devices")
        name = f"{claim.namespace}/{claim.name}"
        self._context.log.warning(f"Could not {operation}", claim=name, reason=error)


async def health_lists(context: Context[DraSettings]) -> AsyncIterator[Sequence[Health]]:
    """Yield the devices' health now, whenever it changes, and often enough for the kubelet."""
    while True:
        sent = list(_health(context))
        yield sent
        await until(lambda: list(_health(context)) != sent, _REPEAT_SECONDS)  # noqa: B023


def _health(context: Context[DraSettings]) -> Iterator[Health]:
    """Yield the health of each device that exists. A pod can hold no other."""
    gpus = context.offers.resources.get(DRA_DRIVER, ())
    offers = {offer.uuid: offer for gpu in gpus for offer in gpu.with_parts}
    snapshot = context.inventory
    passed = ((dra_names(snapshot.addresses)[card.bus_id], gpu, gpu) for gpu, card in snapshot.on_vfio)
    for name, _, device in (*named_devices(snapshot.gpus), *passed):
        if device.uuid in offers:
            withheld = offers[device.uuid].withheld
            faults = [
                each for each in withheld if is_fault(each) and each.code != problems.CLAIM_LEFTOVER.code
            ]
            if faults:
                yield Health(name, False, f"{faults[0].code}: {faults[0].message}")
            else:
                yield Health(
                    name, True if snapshot.driver and not offers[device.uuid].passthrough else None, ""
                )
