"""The first half of a reservation: withhold devices, and wait until nobody holds them."""

from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import anyio

from agent.core.reconcile import Trigger, until, untracked
from agent.gpus.holders import HolderTracker
from agent.gpus.journal import Journal
from agent.model.assignments import DRA_DRIVER
from agent.model.devices import Gpu
from agent.model.findings import Finding, GpuApi
from agent.model.holders import Allocation
from agent.model.quantity import parse_quantity
from agent.state.shared import State

Scope = Mapping[str, frozenset[str] | None]
"""For each GPU, the MIG devices that are reserved. None is the whole GPU."""

# For an Allocate call that was under way as the device was withheld.
_SETTLE_SECONDS = 0.1
# The Node is waited for to spare pods a failed admission. Safety does not rest on it.
_NODE_SECONDS = 30
_RECHECK_SECONDS = 2


class Holder(NamedTuple):
    """Something that keeps a GPU from being free."""

    gpu_index: int
    name: str

    def __str__(self) -> str:
        return f"GPU {self.gpu_index} is held by {self.name}"


class Withheld:
    """Keeps `state.reserved`: the findings of all reservations, and of the journal's open entries."""

    def __init__(self, state: State, journal: Journal) -> None:
        self.mps_stopped = Trigger()
        self._state = state
        self._journal = journal
        self._findings: dict[Withholding, list[Finding]] = {}
        for cell in (state.inventory, journal.revision):
            cell.feeds(self._publish)
        self._publish()

    def put(self, owner: "Withholding", findings: list[Finding]) -> None:
        self._findings[owner] = findings
        self._publish()

    def drop(self, owner: "Withholding") -> None:
        if self._findings.pop(owner, None):
            self._publish()

    def without_mps(self) -> set[str]:
        self.mps_stopped.watch()
        return {gpu.uuid for owner in self._findings if owner._stops_mps for gpu, _ in owner._overlapping()}

    def _publish(self) -> None:
        """Withhold what reservations name, and whatever an open entry may have left half made."""
        with untracked():
            detaching = (entry.bus_id for entry in self._journal.all() if entry.change.detaches)
            self._state.rebound.set(frozenset(filter(None, detaching)))
            gpus = {gpu.uuid: gpu for gpu in self._state.inventory.current.all_gpus}
            findings = [finding for withheld in self._findings.values() for finding in withheld]
            for entry in self._journal.open_entries():
                gpu, devices = gpus.get(entry.gpu), {entry.gpu}
                if gpu and gpu.mig_enabled and entry.spared:
                    devices = {device.uuid for device in gpu.mig_devices} - entry.spared
                findings += _withholding(entry.reason if gpu else None, devices)
        self._state.reserved.set(tuple(dict.fromkeys(findings)))


class Withholding:
    """Keeps new pods off some devices, and knows who still holds them."""

    def __init__(self, state: State, holders: HolderTracker, withheld: Withheld, *, for_reset: bool) -> None:
        self._state = state
        self._holders = holders
        self._withheld = withheld
        self._for_reset = for_reset
        self._scope: Scope = {}
        self._has_node = self._has_released = False
        self._reason: Finding | None = None
        self._since = anyio.current_time()
        self._stops_mps = False

    def withhold(self, scope: Scope, reason: Finding) -> bool:
        """Withhold these devices in place of the earlier ones. Return True if that changes anything."""
        devices = _devices_in(scope)
        if devices - _devices_in(self._scope):
            self._since = anyio.current_time()
            self.stop_mps(self._has_released)  # the added devices may have clients
        is_new = (scope, reason) != (self._scope, self._reason)
        self._scope, self._reason = scope, reason
        self._withheld.put(self, list(_withholding(reason, devices)))
        return is_new

    def withhold_node(self, reason: Finding) -> None:
        """Withhold every GPU, also those that a driver has yet to list."""
        if not self._has_node:
            self._has_node, self._reason, self._since = True, None, anyio.current_time()
        if reason != self._reason:
            self._reason = reason
            self._withheld.put(self, [replace(reason, device=None, withholds=True, api=None)])

    def release_driver(self, cause: str | None) -> None:
        """Have the agent let go of the driver, until this is called with None or the reservation ends.

        It is for a reservation of the whole node. MPS stays off until that ends.
        """
        if self._has_node and (cause or self._has_released):  # it never ends another's release
            self._has_released = cause is not None
            self.stop_mps(self._stops_mps or cause is not None)
            self._state.driver_release.set(cause)

    def stop_mps(self, stops: bool = True) -> None:
        """End MPS on the reserved GPUs, for a caller that knows it to have no clients."""
        if stops != self._stops_mps:
            self._stops_mps = stops
            self._withheld.mps_stopped.fire()

    def release(self) -> None:
        """Stop withholding. Devices with an open entry in the journal stay withheld."""
        self.release_driver(None)
        self._has_node = False
        self.stop_mps(False)
        self._scope, self._reason = {}, None
        self._withheld.drop(self)

    def scheduler_has_seen(self) -> bool:
        """Say whether the scheduler has seen the devices withheld, so that no new pod can get them."""
        waited, assignments = anyio.current_time() - self._since, self._state.assignments.current.by_uuid
        devices = {uuid for _, near in self._overlapping() for uuid in near}
        resources = {assignments[uuid].resource for uuid in devices & assignments.keys()}
        if not assignments:  # the agent is starting, and the ResourceSlices of its last run still stand
            resources = {DRA_DRIVER}
        passed = self._state.passthrough.current
        resources |= {passed[uuid].resource for uuid in devices & passed.keys()}
        is_shown = all(_scheduler_is_current(self._state, resource) for resource in resources)
        return not resources or (waited >= _SETTLE_SECONDS and (is_shown or waited > _NODE_SECONDS))

    def recheck_seconds(self) -> float:
        """Return how soon to look at the holders again, since no event reports that a process has ended."""
        return _SETTLE_SECONDS if anyio.current_time() - self._since < 1 else _RECHECK_SECONDS

    def allocations(self) -> list[Allocation]:
        """Return the allocations that pods and claims have on the reserved devices."""
        devices = {uuid for _, near in self._overlapping() for uuid in near}
        return self._state.holders.current.allocations_on(devices)

    def holders(self) -> list[Holder]:
        """Return everything that keeps the reserved devices from being free."""
        found, known = [], self._state.holders.current
        if self._for_reset:
            known = replace(known, unreadable=tuple(each for each in known.unreadable if each.gpu is None))
        for gpu, near in self._overlapping():
            holders = known.of(gpu.uuid, near)
            if gpu.uuid in self._state.mps.current.involved:
                holders.append("MPS")
            if self._for_reset:
                holders += [it.purpose for it in self._state.daemons.current.values() if it.blocks_resets]
            if gpu.uuid in self._state.locked.current:
                holders.append("another change")
            found += [Holder(gpu.index, name) for name in holders]
        return found

    async def wait(
        self,
        is_wanted: Callable[[], object] = lambda: True,
        make_way: Callable[[bool], Awaitable[object]] | None = None,
    ) -> bool:
        """Return True once the devices are free, or False once they are no longer wanted.

        MPS ends on them once no pod has them.
        `make_way` is called on each round, with whether the scheduler has seen the withholding. It may
        report or evict the holders. While it returns something true, the wait goes on.
        """

        def situation() -> object:
            return bool(is_wanted()), self.scheduler_has_seen(), self.holders()

        while is_wanted():
            has_seen = self.scheduler_has_seen()
            if has_seen:  # only now is the list of holders final
                await self._holders.refresh()
            if not is_wanted():  # nobody is evicted for a plan that has gone stale
                break
            self.stop_mps(self._has_released or (has_seen and not self.allocations()))
            before = (True, has_seen, self.holders())
            is_blocked = make_way and await make_way(has_seen)
            if has_seen and not is_blocked and not self.holders() and is_wanted():
                return True
            await until(lambda before=before: situation() != before, self.recheck_seconds())  # type: ignore[misc]
        return False

    def _overlapping(self) -> Iterator[tuple[Gpu, set[str]]]:
        """Yield each reserved GPU with the devices that must be free. These always include the whole GPU."""
        for gpu in self._state.inventory.current.all_gpus:
            # A GPU on VFIO is in nobody's way who needs the whole driver.
            if gpu.uuid in self._scope or (self._has_node and gpu in self._state.inventory.current.gpus):
                parts = self._scope.get(gpu.uuid)
                yield gpu, {gpu.uuid, *((d.uuid for d in gpu.mig_devices) if parts is None else parts)}


def _devices_in(scope: Scope) -> set[str]:
    return {uuid for gpu, parts in scope.items() for uuid in ([gpu] if parts is None else parts)}


def _withholding(reason: Finding | None, devices: Iterable[str]) -> Iterator[Finding]:
    if reason:
        yield from (replace(reason, device=uuid, withholds=True, api=None) for uuid in sorted(devices))


def _scheduler_is_current(state: State, resource: str) -> bool:
    """Say whether the scheduler sees no more of this resource than is on offer."""
    offers = state.offers.current
    if resource == DRA_DRIVER:
        gpus = offers.resources.get(resource, ())
        withheld = {offer.uuid for gpu in gpus for offer in gpu.with_parts if offer.withheld}
        knows_claims = state.claims.current.complete or not state.settings.current.serving(GpuApi.DRA)
        return knows_claims and withheld.isdisjoint(state.schedulable.current.uuids)
    node = state.node.current
    return node is None or parse_quantity(node.allocatable.get(resource, 0)) <= offers.healthy(resource)
