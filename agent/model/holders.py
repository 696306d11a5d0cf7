"""Who holds which device."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from agent.model.assignments import GPU_RESOURCE, REPLICA_SEPARATOR, KubeletIds, device_of
from agent.model.devices import Gpu, PciCard
from agent.model.node import Subject


@dataclass(frozen=True, slots=True)
class Reply:
    """What another plugin's answer to Allocate counts on."""

    cdi_devices: tuple[str, ...] = ()
    paths: tuple[str, ...] = ()
    needs_toolkit: bool = False


@dataclass(frozen=True, slots=True)
class Allocation:
    """IDs of one resource that the kubelet gave to one container."""

    resource: str
    ids: frozenset[str]
    pod: Subject | None = None
    """None for an allocation so recent that the kubelet has not told whose it is."""
    container: str = ""
    mps: bool | None = None
    """Whether it was made an MPS client. Only the checkpoint tells."""
    claim: Subject | None = None
    """Through which the pod has it. `ids` are then UUIDs."""
    inherited: Reply | None = None
    fits_no_role: bool = False
    """Another plugin granted it in a way that lets nobody else have the GPU meanwhile."""
    foreign_ids: frozenset[str] = frozenset()
    """What the kubelet calls them, where another plugin gave out IDs of its own kind."""
    memory_mib: tuple[tuple[str, int], ...] = ()
    """The limit that it was given on each GPU, for the driver to enforce. Only the checkpoint tells."""
    has_vfio: bool = False
    """It was given device nodes of VFIO."""

    @property
    def devices(self) -> set[str]:
        return set(map(device_of, self.ids))

    def __str__(self) -> str:
        if self.pod is None and self.claim:
            return f"claim {self.claim.namespace}/{self.claim.name}"
        if self.pod is None:
            return "a pod that is being admitted"
        return f"pod {self.pod.namespace}/{self.pod.name}" if self.pod.name else f"pod {self.pod.uid}"


@dataclass(frozen=True, slots=True)
class Process:
    """A process that NVML sees on a GPU."""

    pid: int
    name: str
    device: str
    """The UUID of its MIG device, or else of its GPU."""

    def __str__(self) -> str:
        return f"process {self.pid}" + (f" ({self.name})" if self.name else "")


@dataclass(frozen=True, slots=True)
class Unreadable:
    """A source of holders that could not be read. Unknown means held."""

    why: str
    gpu: str | None = None
    """The one GPU that this concerns, or None for all."""
    lacks_nvml: bool = False
    """NVML as a whole was out of reach, which says nothing against the GPU."""


@dataclass(frozen=True, slots=True)
class Holders:
    allocations: tuple[Allocation, ...] = ()
    processes: tuple[Process, ...] = ()
    unreadable: tuple[Unreadable, ...] = ()
    forgotten: frozenset[str] = frozenset()
    """IDs that the kubelet has been seen to take for free, though their pods still run."""

    @property
    def devices(self) -> set[str]:
        """Return the devices that a pod or a process is known to hold."""
        allocated = {device for allocation in self.allocations for device in allocation.devices}
        return allocated | {process.device for process in self.processes}

    @property
    def failing_gpus(self) -> set[str]:
        """Return the GPUs whose own fault keeps NVML from listing their processes."""
        return {source.gpu for source in self.unreadable if source.gpu and not source.lacks_nvml}

    @property
    def lacks_nvml(self) -> bool:
        """Say whether NVML as a whole was out of reach when it was last asked."""
        return any(source.lacks_nvml for source in self.unreadable)

    def allocations_on(self, devices: set[str]) -> list[Allocation]:
        return [allocation for allocation in self.allocations if allocation.devices & devices]

    def unknowns(self, gpu: str | None = None) -> list[str]:
        """Return the reasons why this GPU, or else every GPU, may have holders that are not listed."""
        return [source.why for source in self.unreadable if source.gpu in (None, gpu)]

    def of(self, gpu: str, devices: set[str]) -> list[str]:
        """Describe everything that keeps these devices of `gpu` from being free."""
        holders = [str(allocation) for allocation in self.allocations_on(devices)]
        holders += [str(process) for process in self.processes if process.device in devices]
        holders += [f"somebody, perhaps ({why})" for why in self.unknowns(gpu)]
        return list(dict.fromkeys(holders))


def with_uuids(allocation: Allocation, gpus: tuple[Gpu, ...]) -> Allocation:
    """Return the kubelet's allocation with the UUID of a GPU that it knows by another name. Do so once."""
    if not (allocation.resource.startswith("nvidia.com/") and any(gpu.device_id for gpu in gpus)):
        return allocation
    return replace(allocation, ids=frozenset(KubeletIds(gpus).ours([*allocation.ids])))


def adopted(
    allocation: Allocation, gpus: tuple[Gpu, ...], on_vfio: Sequence[tuple[Gpu, PciCard]] = ()
) -> Allocation:
    """Return the allocation with IDs that the agent understands.

    NVIDIA's IDs are the agent's too. Any other becomes `<UUID>::<ID>`, for each GPU that it may mean.
    """
    passed = {card.bus_id: [gpu.uuid] for gpu, card in on_vfio}
    if allocation.has_vfio:  # the plugins of network cards number their devices too
        passed |= {card.vfio.number: [gpu.uuid] for gpu, card in on_vfio if card.vfio}
    possible = {
        id_: passed.get(id_) or _possible_gpus(id_, allocation.resource, gpus) for id_ in allocation.ids
    }
    if any(possible.values()):
        ids = {f"{uuid}{REPLICA_SEPARATOR}{id_}" for id_, uuids in possible.items() for uuid in uuids}
        ids |= {id_ for id_, uuids in possible.items() if not uuids}
        return replace(allocation, ids=frozenset(ids), fits_no_role=True, foreign_ids=allocation.ids)
    # The other plugin's MPS daemon has the GPU to itself, so the agent cannot add clients to it.
    return replace(allocation, fits_no_role=True) if allocation.mps and allocation.inherited else allocation


def with_companions(allocation: Allocation, gpus: tuple[Gpu, ...]) -> Allocation:
    """Return the allocation with the GPUs that come along with the allocated ones."""
    together = {gpu.uuid for gpu in gpus if gpu.device_id or gpu.offered_with}
    if len(together) < 2 or together.isdisjoint(allocation.devices):
        return allocation
    return replace(allocation, ids=allocation.ids | (together - allocation.devices))


def _possible_gpus(id_: str, resource: str, gpus: tuple[Gpu, ...]) -> list[str]:
    """Return the UUIDs of the GPUs that a foreign ID may mean, or none if it needs no translation."""
    if id_.startswith(("GPU-", "MIG-")):  # perhaps with a replica's number, as `GPU-...-3`
        return [gpu.uuid for gpu in gpus if id_.startswith(gpu.uuid) and device_of(id_) != gpu.uuid]
    if resource != GPU_RESOURCE:  # NVIDIA's network cards, say
        return []
    if node := re.fullmatch(r"nvidia(\d{1,9})(/.*)?", id_):  # GKE's plugin
        return [gpu.uuid for gpu in gpus if gpu.minor == int(node[1])]
    return [gpu.uuid for gpu in gpus]  # an unknown ID could mean any GPU, so all count as held
