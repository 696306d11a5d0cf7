"""The inventory is the agent's view of the driver and the GPUs."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum

from agent.model.devices import DeviceNode, Gpu, Link, PciCard
from agent.model.driver import Driver, Flaw, Rejection
from agent.model.findings import Finding
from agent.model.paths import HOST_TOP, ContainerPath, HostPath


class DriverState(StrEnum):
    STARTING = "starting"
    READY = "ready"
    WAITING = "waiting"
    NO_GPU = "no-gpu"
    NOT_NEEDED = "not-needed"
    """The GPUs are all for virtual machines."""
    RELEASING = "releasing"
    RELEASED = "released"


@dataclass(frozen=True, slots=True)
class PlatformName:
    """The kind of machine, for scripts and for people."""

    name: str
    description: str


LINUX = PlatformName("linux", "Linux")


@dataclass(frozen=True, slots=True)
class Snapshot:
    """Everything that is known about the node's driver and GPUs at one moment."""

    state: DriverState = DriverState.STARTING
    driver: Driver | None = None
    cuda_version: int | None = None
    """The version in CUDA's own form, in which 12040 is 12.4."""
    rejected: tuple[Rejection, ...] = ()
    cards: tuple[PciCard, ...] = ()
    gpus: tuple[Gpu, ...] = ()
    """A GPU stays listed when it fails or its driver is unloaded. A finding withholds it."""
    absent: tuple[Gpu, ...] = ()
    """Missing GPUs that an earlier run knew. They keep their indices, and rules count them."""
    detached: tuple[Gpu, ...] = ()
    """GPUs that are on VFIO, or on their way. One that the driver never had has its address as UUID."""
    addresses: tuple[str, ...] = ()
    """With `detached`, the PCI address of each card in order, also of those that have left the bus."""
    links: Mapping[frozenset[str], Link] = field(default_factory=dict)
    """The link between each pair of GPUs, by their UUIDs."""
    dev_root: HostPath = HOST_TOP
    nodes: Mapping[ContainerPath, DeviceNode] = field(default_factory=dict)
    """The usable NVIDIA, DRM and InfiniBand device nodes."""
    device_paths: Mapping[str, tuple[ContainerPath, ...]] = field(default_factory=dict)
    """The device nodes that belong to only one GPU or MIG device, by its UUID."""
    findings: tuple[Finding, ...] = ()
    is_upgrading: bool = False
    """The driver is released for an upgrade that the agent leads, so nobody else needs to unload it."""
    platform: PlatformName = LINUX

    @property
    def all_gpus(self) -> tuple[Gpu, ...]:
        """Return the GPUs that are in the node, whichever driver has them."""
        return *self.gpus, *self.detached

    def at(self, address: str) -> tuple[Gpu | None, PciCard | None]:
        """Return the GPU and the card at a PCI address, whichever driver has them."""
        gpu = next((gpu for gpu in self.all_gpus if gpu.bus_id == address), None)
        return gpu, next((card for card in self.cards if card.bus_id == address), None)

    @property
    def on_vfio(self) -> list[tuple[Gpu, PciCard]]:
        return [
            (gpu, card)
            for gpu in self.detached
            for card in self.cards
            if card.vfio and card.bus_id == gpu.bus_id
        ]

    @property
    def knows_bus(self) -> bool:
        """Say whether a card may change its driver now. None may while NVIDIA's is to be unloaded."""
        return self.state in (DriverState.READY, DriverState.WAITING, DriverState.NOT_NEEDED)

    @property
    def has_counted(self) -> bool:
        """Say whether it is known which GPUs the node has now, which may be none."""
        lists_none = any(rejection.flaw is Flaw.NO_GPUS for rejection in self.rejected)
        all_detached = self.state is DriverState.NOT_NEEDED and 0 < len(self.detached) == len(self.cards)
        return lists_none or all_detached or self.state in (DriverState.READY, DriverState.NO_GPU)

    @property
    def cuda_release(self) -> tuple[int, int] | None:
        return (self.cuda_version // 1000, self.cuda_version % 1000 // 10) if self.cuda_version else None
