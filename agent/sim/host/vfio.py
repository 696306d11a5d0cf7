"""This module shows a node's IOMMU groups, its PCI drivers and the device nodes of VFIO."""

import os
import posixpath
from collections.abc import Iterator
from contextlib import suppress

from agent.sim.host import devnodes, sysfs
from agent.sim.host.tree import Tree
from agent.sim.state import NodeState

DRIVERS = "/sys/bus/pci/drivers"
GROUPS = "/sys/kernel/iommu_groups"
# The name of each module's driver.
MODULES = {"vfio-pci": "vfio-pci", "nvgrace-gpu-vfio-pci": "nvgrace_gpu_vfio_pci"}
CONTROLS = ("unbind", "bind")
GROUP_MAJOR, _CDEV_MAJOR = 506, 507
_ALIASES = """\
alias pci:v000010DEd*sv*sd*bc03sc02i00* nvidia
alias vfio_pci:v*d*sv*sd*bc*sc*i* vfio_pci
alias vfio_pci:v000015B3d0000101Esv*sd*bc*sc*i* mlx5_vfio_pci
alias vfio_pci:v000010DEd00002941sv*sd*bc*sc*i* nvgrace_gpu_vfio_pci
"""
_PRODUCTS = {
    0x1EB8: "TU104GL [Tesla T4]",
    0x20B0: "GA100 [A100 SXM4 40GB]",
    0x20B7: "GA100GL [A30 PCIe]",
    0x2330: "GH100 [H100 SXM5 80GB]",
    0x27B8: "AD104GL [L4]",
}


def groups(state: NodeState) -> dict[str, int]:
    """Return each device's IOMMU group. The functions of one slot share theirs."""
    # A card that leaves the bus renumbers no other group.
    present = {device.bus_id[:-2] for device in sysfs.pci_devices(state)}
    slots = sorted(present | {gpu.bus_id[:-2] for gpu in state.gpus})
    own = {device.bus_id: 10 + slots.index(device.bus_id[:-2]) for device in sysfs.pci_devices(state)}
    return {address: own[state.shared_groups.get(address, address)] for address in own}


def loaded_drivers(state: NodeState) -> list[str]:
    return [
        *["nvidia"] * bool(state.module),
        sysfs.AUDIO_DRIVER,
        *map(MODULES.__getitem__, state.vfio_modules),
    ]


def boot(tree: Tree, state: NodeState) -> None:
    """Forget every binding, and the modules of VFIO."""
    state.bindings, state.vfio_modules, state.cdevs, state.unbinding = {}, [], {}, None
    if "iommu" not in state.extras:
        return
    tree.write(f"/lib/modules/{state.kernel}/modules.alias", _ALIASES)
    products = "".join(f"\t{number:04x}  {name}\n" for number, name in _PRODUCTS.items())
    tree.write("/usr/share/misc/pci.ids", f"10de  NVIDIA Corporation\n{products}10df  Emulex Corporation\n")
    for device in sysfs.pci_devices(state):
        tree.write(f"{sysfs.PCI}/{device.bus_id}/driver_override", "(null)\n")


def show(tree: Tree, state: NodeState) -> None:
    if "iommu" not in state.extras:
        return
    owner, kept = tree.owned_by("vfio"), set[str]()
    # A lab node's kernel may have no such directory to mount over.
    home = GROUPS if not state.live or GROUPS in state.mounts else f"{sysfs.HIERARCHY}/iommu_groups"

    def link(path: str, target: str) -> None:
        kept.add(located := owner.locate(path))
        text = posixpath.relpath(owner.directory(target), posixpath.dirname(located))
        if (
            not os.path.islink(local := tree.local(posixpath.dirname(located)) / posixpath.basename(path))
            or os.readlink(local) != text
        ):
            owner.link(path, text)

    for address, group in groups(state).items():
        link(f"{sysfs.PCI}/{address}/subsystem", "/sys/bus/pci")
        link(f"{sysfs.PCI}/{address}/iommu_group", f"{home}/{group}")
        link(f"{home}/{group}/devices/{address}", f"{sysfs.PCI}/{address}")
    for driver in loaded_drivers(state):
        for name in CONTROLS:  # the node's daemon reads these
            kept.add(path := owner.locate(f"{DRIVERS}/{driver}/{name}"))
            state.owners[path] = "vfio"
            with suppress(FileExistsError):
                os.mkfifo(tree.local(path), 0o600)
    for address, number in state.cdevs.items():
        has_cdev = "iommufd" in state.extras
        path = f"{sysfs.PCI}/{address}/vfio-dev/vfio{number}/{'dev' if has_cdev else 'uevent'}"
        owner.write(path, f"{_CDEV_MAJOR}:{number}\n" * has_cdev)
        kept.add(owner.locate(path))
    for node in _nodes(state):
        owner.device(*node)
        kept.add(owner.locate(node.path))
    owner.remove(keep=kept)


def _nodes(state: NodeState) -> Iterator[devnodes.DeviceNode]:
    has_iommufd = "iommufd" in state.extras
    if state.vfio_modules:
        yield devnodes.DeviceNode("/dev/vfio/vfio", devnodes.MISC_MAJOR, 196)
        yield from [devnodes.DeviceNode("/dev/iommu", devnodes.MISC_MAJOR, 120)] * has_iommufd
    for address, number in state.cdevs.items():
        if address == address[:-1] + "0":  # the minor has nothing to do with the group's number
            yield devnodes.DeviceNode(f"/dev/vfio/{groups(state)[address]}", GROUP_MAJOR, number)
        if has_iommufd:
            yield devnodes.DeviceNode(f"/dev/vfio/devices/vfio{number}", _CDEV_MAJOR, number)
