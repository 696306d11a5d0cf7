"""GPUs that are passed through to virtual machines, and the forms in which those get them."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from enum import StrEnum

from agent.model.devices import DeviceNode, Gpu, PciCard, VfioNodes
from agent.model.injection import Grant
from agent.model.paths import ContainerPath, HostPath

VFIO_DIRECTORY = "/dev/vfio/"
GROUP_API, IOMMUFD_API = "/dev/vfio/vfio", "/dev/iommu"
KATA_RESOURCE = "nvidia.com/pgpu"
NO_TOOLKIT = {"NVIDIA_VISIBLE_DEVICES": "void"}
_DRA_PREFIX = "gpu-vfio-"


class VfioMode(StrEnum):
    """Whose names and device nodes a GPU is offered with."""

    KUBEVIRT = "kubevirt"
    KATA = "kata"
    DRA = "dra"


@dataclass(frozen=True, slots=True)
class Passthrough:
    """A GPU on VFIO, as it is offered."""

    gpu: Gpu
    card: PciCard
    nodes: VfioNodes
    mode: VfioMode
    resource: str
    product: str
    """Its name in the PCI ID database."""
    egm: tuple[tuple[str, frozenset[str]], ...] = ()
    """Grace's nodes of extended GPU memory, each with the addresses of all the GPUs that share it."""

    @property
    def id(self) -> str:
        """Return what the kubelet calls it."""
        return self.nodes.number if self.mode is VfioMode.KATA else self.card.bus_id


def is_vfio_driver(name: str | None) -> bool:
    """Say whether this is vfio-pci, or a variant such as nvgrace_gpu_vfio_pci."""
    return name is not None and name.replace("_", "-").endswith("vfio-pci")


def dra_names(addresses: tuple[str, ...]) -> Mapping[str, str]:
    """Return by address the names that NVIDIA's DRA driver gives these cards on VFIO."""
    return {address: f"{_DRA_PREFIX}{position}" for position, address in enumerate(addresses)}


def is_dra_name(name: str) -> bool:
    return name.startswith(_DRA_PREFIX)


def device_nodes(nodes: VfioNodes, *, prefers_iommufd: bool, with_api: bool = True) -> list[DeviceNode]:
    """Return the nodes of one of the kernel's two interfaces: iommufd's, or the group's."""
    api, own = GROUP_API, [f"{VFIO_DIRECTORY}{nodes.group}"]
    if prefers_iommufd and nodes.cdevs:
        api, own = IOMMUFD_API, [f"{VFIO_DIRECTORY}devices/vfio{number}" for number in nodes.cdevs]
    return [_node(path) for path in ([api] * with_api + own)]


def kata_nodes(nodes: VfioNodes) -> list[DeviceNode]:
    return device_nodes(nodes, prefers_iommufd=True, with_api=not nodes.cdevs)


def grant_for(devices: Collection[Passthrough]) -> Grant:
    """Return the answer to Allocate for these devices of one resource."""
    addresses, nodes = [each.card.bus_id for each in devices], list[DeviceNode]()
    env = dict(NO_TOOLKIT)
    for each in devices:
        if each.mode is VfioMode.KATA:
            nodes += kata_nodes(each.nodes)
            continue
        nodes += device_nodes(each.nodes, prefers_iommufd=False)
        nodes += device_nodes(each.nodes, prefers_iommufd=True)
        nodes += [_node(path) for path, sharers in each.egm if sharers.issubset(addresses)]
        # As KubeVirt spells it, which keeps a hyphen.
        name = each.resource.upper().replace("/", "_").replace(".", "_")
        env[f"PCI_RESOURCE_{name}"] = ",".join(addresses)
    return Grant(env=env, nodes=list(dict.fromkeys(nodes)))


def _node(path: str) -> DeviceNode:
    return DeviceNode(ContainerPath(path), HostPath(path), None)
