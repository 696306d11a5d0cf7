"""ResourceClaims, as far as they concern this node's GPUs."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from agent.model.assignments import Assignment
from agent.model.devices import Gpu, MigDevice
from agent.model.mps import Limits
from agent.model.node import Subject

_MIG = "-mig-"


class Place(NamedTuple):
    """Where a GPU instance is, or could be. Start and size are in memory slices."""

    profile: str
    start: int
    size: int

    def overlaps(self, other: "Place") -> bool:
        if "+me" in self.profile and "+me" in other.profile:  # the media engines go to one instance only
            return True
        return self.start < other.start + other.size and other.start < self.start + self.size


class Iommu(NamedTuple):
    """Which of VFIO's device nodes a claim asks for."""

    prefers_iommufd: bool = False
    with_api: bool = False


@dataclass(frozen=True, slots=True)
class Claimed:
    """One device of a claim."""

    request: str
    name: str
    gpu: str
    place: Place | None = None
    """None for a whole GPU."""
    uuid: str | None = None
    """None while a MIG device is yet to be made."""
    made: bool = False
    """It was made for this claim."""
    admin: bool = False
    share_id: str | None = None
    """Set if other claims may have the device too."""
    memory_mib: int | None = None
    """Its share of such a device."""
    time_slice: int = 0
    mps: Limits | None = None
    """What a client of the MPS daemon may use."""
    daemon: str | None = None
    iommu: Iommu | None = None
    """Set for a GPU on VFIO."""

    def overlaps(self, other: "Claimed") -> bool:
        if self.gpu != other.gpu or self.admin or other.admin:
            return False
        if self.place == other.place and self.uuid and other.uuid:  # compute instances share a place
            return self.uuid == other.uuid
        return self.place is None or other.place is None or self.place.overlaps(other.place)


@dataclass(frozen=True, slots=True)
class Claim:
    """A claim on this node. It is allocated at first, then admitted (`boot`), then prepared (`ready`)."""

    uid: str
    namespace: str
    name: str
    pods: tuple[Subject, ...] = ()
    devices: tuple[Claimed, ...] = ()
    daemons: dict[str, Limits] = field(default_factory=dict)
    boot: str | None = None
    """The boot in which it was admitted. A claim that is only allocated has None, and holds its GPUs too."""
    ready: bool = False
    """Its devices are set up, and its CDI spec is written."""
    name_in_pod: str | None = None
    """What its pod calls it, if it was made from a template."""

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"


@dataclass(frozen=True, slots=True)
class Claims:
    by_uid: Mapping[str, Claim] = field(default_factory=dict)
    boot: str = ""
    complete: bool = False
    """The API server has confirmed that none is missing."""

    @property
    def admitted(self) -> list[Claim]:
        return [claim for claim in self.by_uid.values() if claim.boot == self.boot]


@dataclass(frozen=True, slots=True)
class Schedulable:
    """What the scheduler is shown."""

    uuids: frozenset[str] = frozenset()
    """The GPUs and MIG devices for which a claim may still turn up."""
    no_counters: bool = False
    """The cluster is known to lack partitionable devices, so no instance is made on demand."""

    def is_on_demand(self, assignment: Assignment) -> bool:
        return assignment.mig_on_demand and not self.no_counters


def gpu_name(gpu: Gpu) -> str:
    return f"gpu-{gpu.minor if gpu.dra_minor is None else gpu.dra_minor}"


def split_name(name: str) -> tuple[str, str]:
    """Split a device's name into the GPU's name and the rest, which is empty for a whole GPU."""
    of_gpu, separator, rest = name.partition(_MIG)
    return of_gpu, separator + rest


def partition_name(gpu: Gpu, profile: str, profile_id: int, start: int) -> str:
    slug = re.sub(r"[^a-z0-9-]", "-", profile.replace(".", "").lower())
    return f"{gpu_name(gpu)}{_MIG}{slug}-{profile_id}-{start}"


def named_devices(gpus: Iterable[Gpu]) -> Iterator[tuple[str, Gpu, Gpu | MigDevice]]:
    """Yield each existing device with the name that NVIDIA's DRA driver gives it, and with its GPU."""
    for gpu in gpus:
        yield gpu_name(gpu), gpu, gpu
        for device in gpu.mig_devices:
            if device.profile_id is not None:
                name = partition_name(gpu, device.profile, device.profile_id, device.start)
                split = device.compute_slices != device.gpu_slices
                yield (f"{name}-ci{device.compute_instance}" if split else name), gpu, device


def place_of(device: MigDevice) -> Place:
    return Place(re.sub(r"^[0-9]+c\.", "", device.profile), device.start, device.size)
