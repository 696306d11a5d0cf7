"""What a container is given, whichever way that reaches the runtime."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from agent.model.devices import DeviceNode
from agent.model.paths import ContainerPath, HostPath

UUIDS_VARIABLE = "ALLOCATED_GPU_UUIDS"


class Strategy(StrEnum):
    AUTO = "auto"
    PLAIN = "plain"
    CDI_CRI = "cdi-cri"
    CDI_ANNOTATIONS = "cdi-annotations"
    ENVVAR = "envvar"
    VOLUME_MOUNTS = "volume-mounts"


CDI_STRATEGIES = frozenset({Strategy.CDI_CRI, Strategy.CDI_ANNOTATIONS})
TOOLKIT_STRATEGIES = frozenset({Strategy.ENVVAR, Strategy.VOLUME_MOUNTS})


class Mount(NamedTuple):
    source: HostPath
    target: ContainerPath
    writable: bool = False


@dataclass(frozen=True, slots=True)
class PlannedDevice:
    index: str
    """`2` for a GPU, `2:0` for a MIG device."""
    minor: int
    nodes: tuple[DeviceNode, ...]


@dataclass(frozen=True, slots=True)
class Plan:
    """The mounts, nodes and variables that every GPU container gets, and each device's own nodes."""

    env: Mapping[str, str] = field(default_factory=dict)
    mounts: tuple[Mount, ...] = ()
    control_nodes: tuple[DeviceNode, ...] = ()
    optional_nodes: tuple[DeviceNode, ...] = ()
    """GDS, MOFED, GDRCopy, NVSwitch and IMEX, as far as they are on and present."""
    hooks: tuple[tuple[str, ...], ...] = ()
    devices: Mapping[str, PlannedDevice] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Delivery:
    """A plan whose CDI spec or mount sources are on disk, and the strategies that deliver it."""

    plan: Plan = field(default_factory=Plan)
    strategies: frozenset[Strategy] = frozenset()
    linked_mounts: tuple[Mount, ...] = ()
    """The plan's mounts, by way of links that outlast a driver upgrade."""
    library: HostPath | None = None
    """The NVML of the driver that it was made for."""


@dataclass(slots=True)
class Grant:
    """The kubelet's answer to Allocate, for one container."""

    env: dict[str, str] = field(default_factory=dict)
    driver_mounts: tuple[Mount, ...] = ()
    """The same for every container, and therefore encoded only once."""
    mounts: list[Mount] = field(default_factory=list)
    nodes: list[DeviceNode] = field(default_factory=list)
    annotations: dict[str, str] = field(default_factory=dict)
    cdi_devices: list[str] = field(default_factory=list)
