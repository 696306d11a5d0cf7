"""Changes a device's name, sharing mode or API without ever giving it to two owners.

A device whose assignment must change is reserved. It switches once the scheduler has seen that it is
withheld, and nobody holds it.
"""

from agent.core.log import Log
from agent.core.reconcile import reconcile
from agent.gpus.holders import HolderTracker
from agent.gpus.reservation import Reservation
from agent.gpus.service import Gpus
from agent.gpus.stored import ASSIGNMENTS, StoredAssignment
from agent.host.store import Store
from agent.host.tree import Host
from agent.model import problems
from agent.model.assignments import DRA_DRIVER, REPLICA_SEPARATOR, Assignment, Assignments, Sharing, device_of
from agent.model.devices import Gpu, MigDevice
from agent.model.findings import Finding
from agent.model.holders import Allocation, Holders
from agent.state.assignments import wanted_assignments
from agent.state.offers import all_devices
from agent.state.shared import State

log = Log("handover")


class Handover:
    """Moves `state.assignments` towards what the settings ask for, as devices become free."""

    def __init__(self, state: State, host: Host, gpus: Gpus, tracker: HolderTracker) -> None:
        self._state = state
        self._gpus = gpus
        self._tracker = tracker
        self._store = Store(host, ASSIGNMENTS, state.findings.report)
        self._assignments: dict[str, Assignment] = {}
        self._reservations: dict[str, Reservation] = {}
        self._on_offer: set[str] = set()
        for cell in (state.inventory, state.assignments, state.settings):
            cell.feeds(self._withhold_split_gpus)

    async def run(self) -> None:
        self._assignments = {uuid: stored.restore() for uuid, stored in (self._store.load() or {}).items()}

        async def step() -> float | None:
            # With no good config the settings are a stand-in, and no assignment may follow from them.
            is_stand_in = self._state.findings.current.first(problems.NO_GOOD_CONFIG, problems.NODE_NOT_READ)
            if self._state.inventory.current.driver and not is_stand_in:
                await self._reassign()
            return min(map(Reservation.recheck_seconds, self._reservations.values()), default=None)

        await reconcile(step)

    async def _reassign(self) -> None:
        state = self._state
        snapshot, settings, requests = state.inventory.current, state.settings.current, state.requests.current
        wanted, flaws = wanted_assignments(snapshot.gpus, settings, requests.annotations, snapshot.absent)
        devices = {device.uuid: (gpu, device) for gpu, device in all_devices(snapshot.gpus)}
        assignments = {uuid: assignment for uuid, assignment in self._assignments.items() if uuid in devices}
        for uuid, assignment in wanted.items():
            if uuid in assignments and assignment.continues(assignments[uuid]):
                assignments[uuid] = assignment
        changing = [uuid for uuid in assignments if assignments[uuid] != wanted.get(uuid)]
        due = [uuid for uuid in changing if self._is_out_of_reach(uuid, assignments[uuid])]

        holders = state.holders.current
        is_contested = bool(self._reservations.keys() - changing)
        if due or is_contested or wanted.keys() - state.assignments.current.by_uuid.keys():
            holders = await self._tracker.refresh(processes=bool(due))
            if state.settings.current is not settings or state.requests.current is not requests:
                return

        waiting = {}
        for uuid in changing:
            gpu, device = devices[uuid]
            holding = holders.of(gpu.uuid, _overlapping(gpu, device)) or self._leftovers(gpu)
            before, after = assignments[uuid], wanted.get(uuid)
            if uuid in due and (not holding or _is_outdated(holders, gpu, device, before, after)):
                log.info("A device changes over", device=uuid, was=assignments.pop(uuid), now=after)
            else:
                waiting[uuid] = _waiting(gpu, device, f"from {before}", after, holding)
        for uuid, assignment in wanted.items():
            gpu, device = devices[uuid]
            if not (_overlapping(gpu, device) - {uuid}) & assignments.keys():
                assignments.setdefault(uuid, assignment)
            # With no record of the old assignment, as after another plugin, the pods' IDs still tell.
            strangers = _held_otherwise(holders, gpu, device, assignment)
            if not strangers and assignment.resource != DRA_DRIVER:
                strangers = self._leftovers(gpu)
            if strangers and assignments.get(uuid) == assignment:
                waiting[uuid] = _waiting(gpu, device, "from what it was", assignment, strangers)

        for uuid, reason in waiting.items():
            gpu, device = devices[uuid]
            reservation = self._reservations.setdefault(uuid, self._gpus.reservation())
            reservation.withhold({gpu.uuid: None if device is gpu else frozenset([uuid])}, reason)
        self._on_offer = (self._on_offer | (assignments.keys() - waiting.keys())) & assignments.keys()
        # A GPU that is out of sight for now may come back with its holders.
        away = {uuid for uuid in self._assignments.keys() - devices.keys() if uuid.startswith("GPU-")}
        self._assignments = {uuid: self._assignments[uuid] for uuid in away} | assignments
        self._store.save({uuid: StoredAssignment.of(each) for uuid, each in self._assignments.items()})
        state.assignments.set(Assignments(assignments, tuple(flaws)))
        for uuid in self._reservations.keys() - waiting.keys():
            self._reservations.pop(uuid).release()
        self._withhold_split_gpus()

    def _leftovers(self, gpu: Gpu) -> list[str]:
        """Name what a claim's end is about to take away. Its instance must not go to another pod first."""
        return ["the MIG layout of a claim"] if self._gpus.journal.temporary_layout(gpu.uuid) else []

    def _is_out_of_reach(self, uuid: str, assignment: Assignment) -> bool:
        """Say whether no new pod can get the device under its present assignment."""
        # ResourceSlices outlast the agent. The kubelet's list does not.
        if uuid not in self._on_offer and assignment.resource != DRA_DRIVER:
            return True
        return uuid in self._reservations and self._reservations[uuid].scheduler_has_seen()

    def _withhold_split_gpus(self) -> None:
        """Withhold a GPU as soon as MIG is on. Until the next step, it is still assigned as a whole."""
        state, assignments = self._state, self._state.assignments.current
        whole = {uuid for uuid, each in assignments.by_uuid.items() if each.resource != DRA_DRIVER}
        whole -= {*self._reservations, *(finding.device for finding in assignments.findings)}
        findings = [
            problems.HANDOVER.found(f"GPU {gpu.index} has MIG on now.", device=gpu.uuid)
            for gpu in state.inventory.current.gpus
            if gpu.mig_enabled and gpu.uuid in whole
        ]
        has_own_finding = state.settings.current.mig_strategy == "none"
        state.findings.report("handover/split", [] if has_own_finding else findings)


def _overlapping(gpu: Gpu, device: Gpu | MigDevice) -> set[str]:
    """Return the devices that share hardware with this one, itself included."""
    return {gpu.uuid, *(part.uuid for part in (gpu.mig_devices if device is gpu else (device,)))}


def _fits(allocation: Allocation, gpu: Gpu, device: Gpu | MigDevice, assignment: Assignment) -> bool:
    """Say whether the allocation could have been made while the device had this assignment."""
    if allocation.resource == assignment.resource == DRA_DRIVER:
        return True
    near = _overlapping(gpu, device)
    forms = {(device_of(id_), REPLICA_SEPARATOR in id_) for id_ in allocation.ids if device_of(id_) in near}
    return (
        allocation.resource == assignment.resource
        and forms == {(device.uuid, assignment.sharing is not Sharing.NONE)}
        and allocation.mps in (None, assignment.sharing is Sharing.MPS)
        and not allocation.fits_no_role
    )


def _held_otherwise(holders: Holders, gpu: Gpu, device: Gpu | MigDevice, assignment: Assignment) -> list[str]:
    allocations = holders.allocations_on(_overlapping(gpu, device))
    return [str(allocation) for allocation in allocations if not _fits(allocation, gpu, device, assignment)]


def _is_outdated(
    holders: Holders, gpu: Gpu, device: Gpu | MigDevice, assignment: Assignment, wanted: Assignment | None
) -> bool:
    """Say whether the device's pods show that it already has the wanted assignment, unrecorded."""
    # An allocation does not tell how the memory was divided when it was given.
    if wanted is None or wanted.divides_memory or wanted.sharing is Sharing.MEMORY:
        return False
    if holders.unknowns(gpu.uuid):
        return False
    # A claim holds from when it is allocated, so a process may be that of an earlier owner.
    near = _overlapping(gpu, device)
    if wanted.resource == DRA_DRIVER and any(process.device in near for process in holders.processes):
        return False
    allocations = holders.allocations_on(near)
    return bool(allocations) and all(
        _fits(allocation, gpu, device, wanted) and not _fits(allocation, gpu, device, assignment)
        for allocation in allocations
    )


def _waiting(
    gpu: Gpu, device: Gpu | MigDevice, before: str, after: Assignment | None, holding: list[str]
) -> Finding:
    becomes = after or "another MIG strategy or layout"
    change = f"{gpu.name_of(device)} changes {before} to {becomes} once it is free."
    holding = list(dict.fromkeys(holding))
    more = f" and {len(holding) - 3} more" if len(holding) > 3 else ""
    held = f" It is held by {', '.join(holding[:3])}{more}." if holding else ""
    return problems.HANDOVER.found(change + held, device=device.uuid)
