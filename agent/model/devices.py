"""Describes GPUs, MIG devices and their device nodes."""

from dataclasses import dataclass
from enum import IntEnum
from math import ceil

from agent.model.paths import ContainerPath, HostPath

CONTROL_NODE = ContainerPath("/dev/nvidiactl")
UVM_NODE = ContainerPath("/dev/nvidia-uvm")
UVM_TOOLS_NODE = ContainerPath("/dev/nvidia-uvm-tools")
MODESET_NODE = ContainerPath("/dev/nvidia-modeset")
IMEX_CHANNEL_NODE = ContainerPath("/dev/nvidia-caps-imex-channels/channel0")


def gpu_node(minor: int) -> ContainerPath:
    return ContainerPath(f"/dev/nvidia{minor}")


def capability_node(minor: int) -> ContainerPath:
    return ContainerPath(f"/dev/nvidia-caps/nvidia-cap{minor}")


@dataclass(frozen=True, slots=True)
class DeviceNode:
    """A device node, with its path in a container and on the host."""

    path: ContainerPath
    host_path: HostPath
    numbers: tuple[int, int] | None
    mode: int = 0o666
    for_group: bool = False
    """On the host only one group may open it. `mode` gives that group's rights to all of a container."""


@dataclass(frozen=True, slots=True)
class VfioNodes:
    """The numbers of the device nodes that VFIO has made for a card."""

    group: int
    cdevs: tuple[int, ...] = ()
    """One for each of the card's functions, if the kernel has iommufd."""

    @property
    def number(self) -> str:
        """Return the ID that Kata knows the card by."""
        return str(self.cdevs[0] if self.cdevs else self.group)


@dataclass(frozen=True, slots=True)
class PciCard:
    """A GPU as the PCI bus shows it, with or without a driver."""

    bus_id: str
    device_class: int
    kernel_driver: str | None
    vfio: VfioNodes | None = None


@dataclass(frozen=True, slots=True)
class MigDevice:
    """A MIG device, which is one compute instance within a GPU instance."""

    uuid: str
    index: int
    gpu_instance: int
    compute_instance: int
    profile: str
    memory_mib: int
    multiprocessors: int
    gpu_slices: int
    compute_slices: int
    engines: tuple[tuple[str, int], ...]
    profile_id: int | None = None
    """The profile of its GPU instance. `start` and `size` place that instance, in memory slices."""
    start: int = 0
    size: int = 0


@dataclass(frozen=True, slots=True)
class Gpu:
    """A physical GPU. A field is None if it could not be read, since not every GPU supports every query."""

    uuid: str
    index: int
    """The index that users see. Unlike `nvml_index`, it does not change when another GPU is lost."""
    minor: int
    name: str
    bus_id: str | None = None
    memory_bytes: int | None = None
    compute_capability: tuple[int, int] | None = None
    numa_node: int | None = None
    clique: str | None = None
    mig_enabled: bool | None = None
    """None if the GPU cannot do MIG."""
    mig_devices: tuple[MigDevice, ...] = ()
    nvml_index: int = 0
    power_range_mw: tuple[int, int] | None = None
    """The lowest and the highest power limit that it allows."""
    serial: str | None = None
    limits_memory: bool = False
    """Driver and kernel can limit a container's use of its memory."""
    unified_memory: bool = False
    """It has no memory of its own, and draws on the system's, as the pods do."""
    lacks_licence: bool = False
    """It is a vGPU, and the guest holds no licence for it."""
    device_id: str | None = None
    """The kubelet's name for it, where that is not its UUID."""
    offered_with: str | None = None
    """It is no device of its own: whoever gets the GPU with this UUID gets this one too."""
    dra_minor: int | None = None
    """The minor that its DRA names keep, where it has another by now."""

    @property
    def devices(self) -> "tuple[Gpu | MigDevice, ...]":
        """Return the GPU itself, followed by its MIG devices."""
        return self, *self.mig_devices

    def name_of(self, device: "Gpu | MigDevice") -> str:
        """Return the name that messages use for this GPU, or for one of its MIG devices."""
        return f"GPU {self.index}" if device is self else f"MIG device {self.index}:{device.index}"

    def overlapping(self, device: "Gpu | MigDevice") -> set[str]:
        """Return the UUIDs of the devices that share memory with this one, its own included."""
        instance = device.gpu_instance if isinstance(device, MigDevice) else None
        return {self.uuid, *(part.uuid for part in self.mig_devices if instance in (None, part.gpu_instance))}

    def uuid_at(self, gpu_instance: int | None, compute_instance: int | None) -> str:
        """Return the UUID of the MIG device with these IDs, or the GPU's own if there is none."""
        ids = gpu_instance, compute_instance
        matching = (d.uuid for d in self.mig_devices if (d.gpu_instance, d.compute_instance) == ids)
        return next(matching, self.uuid)


class PcieRoute(IntEnum):
    """The nearest thing that two GPUs have in common, from farthest to nearest."""

    UNKNOWN = 0
    SYSTEM = 1
    NUMA_NODE = 2
    HOST_BRIDGE = 3
    SEVERAL_SWITCHES = 4
    ONE_SWITCH = 5
    SAME_BOARD = 6


@dataclass(frozen=True, slots=True)
class Link:
    """How two GPUs reach each other. `nvlinks` counts direct links and those through an NVSwitch."""

    pcie: PcieRoute = PcieRoute.UNKNOWN
    nvlinks: int = 0


def mig_profile_name(
    *, gpu_slices: int, compute_slices: int, memory_mib: int, gpu_memory_bytes: int, suffix: str = ""
) -> str:
    """Return a name such as `1g.5gb`. The size is the instance's share of the GPU, rounded up to eighths."""
    eighths = ceil(memory_mib * 2**20 * 8 / gpu_memory_bytes)
    gigabytes = (eighths * ceil(gpu_memory_bytes / 2**30) + 4) // 8
    compute = "" if compute_slices == gpu_slices else f"{compute_slices}c."
    return f"{compute}{gpu_slices}g.{gigabytes}gb{suffix}"
