"""The stored forms of assignments, allocations, claims and MIG profiles. Their fields are the formats."""

from dataclasses import astuple, dataclass, field, replace
from typing import Annotated, Literal, Self

from pydantic import Field

from agent.daemons.mps.stored import StoredLimits
from agent.host.store import FileFormat, Report, Store
from agent.host.tree import Host
from agent.model.assignments import MAX_REPLICAS, Assignment, Sharing
from agent.model.claims import Claim, Claimed, Iommu, Place
from agent.model.holders import Allocation, Reply
from agent.model.mig.layout import MigState, Profile, SliceCount, SliceIndex
from agent.model.node import Subject


@dataclass(frozen=True, slots=True)
class StoredAssignment:
    resource: str = "nvidia.com/gpu"
    sharing: Literal["none", "time-slicing", "mps", "memory"] = "none"
    replicas: Annotated[int, Field(ge=1, le=MAX_REPLICAS)] = 1
    one_each: bool = False
    renamed: bool = False
    mig_on_demand: bool = False
    limits_memory: bool = False

    @classmethod
    def of(cls, it: Assignment) -> Self:
        switches = it.one_each, it.renamed, it.mig_on_demand, it.limits_memory
        return cls(it.resource, it.sharing.value, it.replicas, *switches)

    def restore(self) -> Assignment:
        switches = self.one_each, self.renamed, self.mig_on_demand, self.limits_memory
        return Assignment(self.resource, Sharing(self.sharing), self.replicas, *switches)


@dataclass(frozen=True, slots=True)
class StoredPod:
    namespace: str
    name: str
    uid: str | None = None

    @classmethod
    def of(cls, pod: Subject) -> Self:
        return cls(pod.namespace, pod.name, pod.uid)

    def restore(self) -> Subject:
        return Subject(self.namespace, self.name, self.uid)


@dataclass(frozen=True, slots=True)
class StoredReply:
    cdi_devices: tuple[str, ...] = ()
    paths: tuple[str, ...] = ()
    needs_toolkit: bool = False


@dataclass(frozen=True, slots=True)
class StoredAllocation:
    """An entry that has left the kubelet's checkpoint while its pod may still run."""

    resource: str
    ids: frozenset[str]
    pod: StoredPod | None = None
    container: str = ""
    mps: bool | None = None
    inherited: StoredReply | None = None
    has_vfio: bool = False

    @classmethod
    def of(cls, it: Allocation) -> Self:
        reply = it.inherited
        inherited = StoredReply(reply.cdi_devices, reply.paths, reply.needs_toolkit) if reply else None
        pod = StoredPod.of(it.pod) if it.pod else None
        return cls(it.resource, it.ids, pod, it.container, it.mps, inherited, it.has_vfio)

    def restore(self) -> Allocation:
        pod, reply = self.pod.restore() if self.pod else None, self.inherited
        inherited = Reply(reply.cdi_devices, reply.paths, reply.needs_toolkit) if reply else None
        held = Allocation(self.resource, self.ids, pod, self.container, self.mps)
        return replace(held, inherited=inherited, has_vfio=self.has_vfio)


@dataclass(frozen=True, slots=True)
class StoredDevice:
    request: str
    name: str
    gpu: str
    place: tuple[str, SliceIndex, SliceCount] | None = None
    uuid: str | None = None
    made: bool = False
    admin: bool = False
    share_id: str | None = None
    memory_mib: int | None = None
    time_slice: Annotated[int, Field(ge=0, le=3)] = 0
    mps: StoredLimits | None = None
    daemon: str | None = None
    iommu: tuple[bool, bool] | None = None

    @classmethod
    def of(cls, it: Claimed) -> Self:
        identity = (it.request, it.name, it.gpu, it.place, it.uuid, it.made, it.admin)
        mps = StoredLimits.of(it.mps) if it.mps else None
        return cls(*identity, it.share_id, it.memory_mib, it.time_slice, mps, it.daemon, it.iommu)

    def restore(self) -> Claimed:
        place, mps = self.place and Place(*self.place), self.mps.restore() if self.mps else None
        identity = (self.request, self.name, self.gpu, place, self.uuid, self.made, self.admin)
        sharing = (self.share_id, self.memory_mib, self.time_slice, mps, self.daemon)
        return Claimed(*identity, *sharing, Iommu(*self.iommu) if self.iommu else None)


@dataclass(frozen=True, slots=True)
class StoredClaim:
    uid: str
    namespace: str
    name: str
    pods: tuple[StoredPod, ...] = ()
    devices: tuple[StoredDevice, ...] = ()
    daemons: dict[str, StoredLimits] = field(default_factory=dict)
    boot: str | None = None
    ready: bool = False
    name_in_pod: str | None = None

    @classmethod
    def of(cls, it: Claim) -> Self:
        pods, devices = tuple(map(StoredPod.of, it.pods)), tuple(map(StoredDevice.of, it.devices))
        daemons = {name: StoredLimits.of(limits) for name, limits in it.daemons.items()}
        return cls(it.uid, it.namespace, it.name, pods, devices, daemons, it.boot, it.ready, it.name_in_pod)

    def restore(self) -> Claim:
        pods = tuple(map(StoredPod.restore, self.pods))
        devices = tuple(map(StoredDevice.restore, self.devices))
        daemons = {name: limits.restore() for name, limits in self.daemons.items()}
        progress = (self.boot, self.ready, self.name_in_pod)
        return Claim(self.uid, self.namespace, self.name, pods, devices, daemons, *progress)


ASSIGNMENTS = FileFormat("roles.json", dict[str, StoredAssignment])
ALLOCATIONS = FileFormat("holds.json", frozenset[StoredAllocation], has_copy=True)


@dataclass(frozen=True, slots=True)
class StoredProfile:
    """The planner tries every arrangement, so a damaged number must not reach it."""

    name: str
    id: int
    slices: SliceCount
    most: Annotated[int, Field(ge=0, le=16)]
    size: SliceCount
    starts: Annotated[tuple[SliceIndex, ...], Field(max_length=16)]
    memory_mib: int = 0
    multiprocessors: int = 0
    engines: tuple[tuple[str, int], ...] = ()


PROFILES = FileFormat("mig-profiles.json", dict[str, tuple[StoredProfile, ...]], may_bar=False)


class KnownProfiles:
    """Remembers each GPU's MIG profiles, since older drivers tell them only while MIG is on."""

    def __init__(self, host: Host, report: Report | None) -> None:
        self._store = Store(host, PROFILES, report)
        self._by_uuid: dict[str, tuple[StoredProfile, ...]] | None = None

    def complete(self, state: MigState) -> MigState:
        """Remember the profiles that the GPU tells, or fill them in if it no longer does."""
        if self._by_uuid is None:
            self._by_uuid = self._store.load() or {}
        if state.profiles and state.layout.enabled:
            told = tuple(StoredProfile(*astuple(profile)) for profile in state.profiles)
            self._by_uuid = self._by_uuid | {state.uuid: told}
            self._store.save(self._by_uuid)
        if state.profiles or not state.capable:
            return state
        known = self._by_uuid.get(state.uuid, ())
        return replace(state, profiles=tuple(Profile(*astuple(profile)) for profile in known))
