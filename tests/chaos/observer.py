"""This module observes the node through /proc, the simulator and Kubernetes. It never asks the agent."""

import json
import os
import re
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path

from agent.sim.hardware.mig import capability_minors
from agent.sim.host import devnodes, vfio
from agent.sim.host.processes import start_time
from agent.sim.state import Gpu
from agent.sim.store import StateCache, StateStore
from tests.chaos.clients import (
    CLIQUES,
    DOMAINS,
    KUBELET,
    LEASES,
    NAME,
    PODS,
    SLICES,
    Kubelet,
    UnreachableError,
    Watch,
)
from tests.chaos.scenario import CLAIM, MEMBER, PARTITION, SHARED_SPEC, STATE_DIRECTORY
from tests.e2e.harness.domains import LEASE
from tests.e2e.harness.release import NAMESPACE

_TASKS = Path("/run/containerd/io.containerd.runtime.v2.task/k8s.io")
CDI = Path("/run/cdi")
_LEADERS_CONNECTIONS = 4  # It watches domains, templates and cliques, and renews its Lease.


@dataclass(frozen=True)
class Share:
    """Describes a container's GPU or MIG device, as it was when the container was first seen."""

    gpu: int
    mig: str | None = None
    serial: int | None = None
    resets: int = 0
    mps_daemon: int | None = None
    vfio: bool = False


@dataclass(frozen=True)
class Container:
    pod: str
    name: str
    pid: int
    started: int
    shares: tuple[Share, ...] = ()
    imex_daemon: int | None = None
    """If the container has a channel, this daemon ran when it was first seen."""

    @property
    def runs(self):
        return start_time(self.pid) == self.started

    @property
    def mark_of_finishing(self):
        return Path(f"/proc/{self.pid}/root/etc/ld.so.conf.d/+gpu-node-agent.conf")


@dataclass
class Machine:
    """Holds what can be observed even while the API server or the kubelet is down."""

    gpus: list[Gpu]
    driver: str | None
    mps_daemons: dict[int, str]
    """This maps each daemon's pid to its GPU's UUID."""
    workloads: list[Container]
    ours: list[Container]
    """These are the containers of the agent's pod."""
    ended: list[Container] = field(default_factory=list)
    """These containers have ended since the previous observation."""
    reset: set[int] = field(default_factory=set)
    """These GPUs have been reset since then."""
    asked_to_reboot: bool = False
    """Whether `systemctl reboot` has run since then."""
    members: list[Container] = field(default_factory=list)
    """These containers belong to the ComputeDomain."""
    has_clique: bool = False
    imex_daemon: int | None = None
    unbound: set[int] = field(default_factory=set)
    """These GPUs are not bound to NVIDIA's driver."""
    on_vfio: set[int] = field(default_factory=set)

    @property
    def containers(self):
        return [*self.workloads, *self.members]

    @property
    def daemons(self):
        return {*self.mps_daemons, self.imex_daemon} - {None}

    @property
    def agent(self):
        return next((container for container in self.ours if container.name == "agent"), None)

    def gpu_of(self, id_):
        """Return the index of the GPU that this device or replica ID belongs to, or None if it is gone."""
        uuid = id_.partition("::")[0]
        found = (
            gpu for gpu in self.gpus if uuid in (gpu.bus_id, gpu.uuid, *(each.uuid for each in gpu.mig or ()))
        )
        return next((gpu.index for gpu in found), None)

    def holders(self, gpu):
        return [each for each in self.workloads if any(share.gpu == gpu for share in each.shares)]


@dataclass
class Cluster:
    """Holds what the API server and the kubelet report."""

    labels: dict[str, str]
    annotations: dict[str, str]
    allocatable: dict[str, int]
    kubelet: dict[str, set[str]]
    slices: dict[str, tuple[str, str]]
    """This maps each device that a claim can get to its class, and to its own UUID or else its GPU's."""
    pods: dict[str, dict]
    allocated: dict[str, set[tuple[str, str]]] = field(default_factory=dict)
    """This maps each pod to the resources and IDs that the kubelet has given it."""
    taints: list[str] = field(default_factory=list)
    offers_channel: bool = True
    cliques: list[list[dict]] = field(default_factory=list)
    """This has the entries of each ComputeDomainClique."""
    domain: dict[str, str] = field(default_factory=dict)
    """This maps each node in the ComputeDomain's status to its state."""

    @property
    def offered(self):
        return _pairs(self.kubelet) | set(self.slices.values())


@dataclass
class Slots:
    """Holds the names of the repair slots that the node has, and what has become of them."""

    held: list[str] = field(default_factory=list)
    freed: list[str] = field(default_factory=list)
    """The node has had these since the previous observation."""
    seized: list[str] = field(default_factory=list)
    """Since then, these have passed between it and another node without having been free."""


@dataclass
class Traces:
    """Holds the files, descriptors, threads and processes that the agent could leak."""

    sockets: set[str]
    specs: dict[str, list[str]]
    """This maps each CDI spec file to the names of its devices."""
    drafts: list[str]
    descriptors: list[str]
    threads: int
    children: list[int]
    nvml_clients: list[int]
    domain_connections: int = 0

    @property
    def own_descriptors(self):
        """Count the descriptors, without each resource's listener and connection, and the domain's."""
        return len(self.descriptors) - 2 * len(self.sockets) - self.domain_connections


class Observer:
    """Observes the node, and remembers the containers that it has seen."""

    def __init__(self, sim, api):
        self._sim, self._hardware = sim, StateCache(StateStore(Path("/")))
        self._earlier, self._turns = self._hardware.current(), deque()
        self._nodes = Watch(api, "/api/v1/nodes", f"fieldSelector=metadata.name={NAME}")
        self._pods = Watch(api, PODS, f"labelSelector=node={NAME}")
        self._slices = Watch(api, SLICES, f"fieldSelector=spec.nodeName={NAME}")
        self._cliques, self._domains = Watch(api, CLIQUES), Watch(api, DOMAINS)
        self._leader = Watch(api, LEASES, f"fieldSelector=metadata.name={LEASE.rpartition('/')[2]}")
        self._slots = Watch(
            api, LEASES, "labelSelector=gpu-node-agent/slot", lambda *turn: self._turns.append(turn)
        )
        self._kubelet = Kubelet()
        self._known = {}
        self._sandboxes = {}

    def machine(self):
        """Observe the machine.

        A container counts only if it runs both before and after the hardware is read.
        """
        new = {task: found for task in self._new_tasks() if (found := self._read_task(task))}
        state, imex = self._hardware.current(), (daemon := self._sim.imex_daemon()) and daemon.pid
        earlier, self._earlier = self._earlier, state
        daemons = {daemon.pid: daemon.devices[0] for daemon in self._sim.mps_daemons()}
        for task, (namespace, container, nodes) in new.items():
            shares = (*_shares(nodes, state.gpus, daemons), *_vfio_shares(nodes, state))
            its_imex = imex if (devnodes.IMEX_MAJOR, 0) in nodes else None
            self._known[task] = (namespace, replace(container, shares=shares, imex_daemon=its_imex))
        ended = [self._known.pop(task)[1] for task, (_, each) in list(self._known.items()) if not each.runs]
        theirs = [each for namespace, each in self._known.values() if namespace != NAMESPACE]
        ours = [each for namespace, each in self._known.values() if namespace == NAMESPACE]
        return Machine(
            state.gpus,
            state.module and state.module.version,
            daemons,
            [each for each in theirs if each.name != MEMBER],
            ours,
            ended,
            reset={gpu.index for gpu in state.gpus if gpu.resets > earlier.gpus[gpu.index].resets},
            asked_to_reboot=_reboots(state) > _reboots(earlier),
            members=[each for each in theirs if each.name == MEMBER],
            has_clique=bool(state.clique),
            imex_daemon=imex,
            unbound=_unbound(state),
            on_vfio={gpu.index for gpu in state.gpus if state.bindings.get(gpu.bus_id)},
        )

    def unbound(self):
        return _unbound(self._hardware.current())

    def node(self):
        return self._nodes.objects()[NAME]

    def pods(self):
        return self._pods.objects()

    def slots(self):
        """Observe the slots, and each change of one. Return None while the API server is down."""
        try:
            slots = Slots([name for name, lease in self._slots.objects().items() if _holder(lease) == NAME])
        except UnreachableError:
            return None
        while self._turns:
            before, after = turn = self._turns.popleft()
            name, holders = (before or after)["metadata"]["name"], set(map(_holder, turn))
            if NAME in holders:
                (slots.freed if None in holders or len(holders) == 1 else slots.seized).append(name)
        return slots

    def sandboxes(self):
        return [each for each in self._sandboxes.values() if each.started and each.runs]

    def look_again_at(self, container):
        self._known = {task: known for task, known in self._known.items() if known[1].pid != container.pid}

    def cluster(self):
        node, pods, slices = self.node(), self.pods(), self._slices.objects().values()
        counts = node["status"]["allocatable"].items()
        statuses = [each.get("status", {}) for each in self._domains.objects().values()]
        return Cluster(
            labels=node["metadata"]["labels"],
            annotations=node["metadata"].get("annotations", {}),
            allocatable={name: int(n) for name, n in counts if name.startswith("nvidia.com/") and n != "0"},
            kubelet=self._kubelet.allocatable_ids(),
            slices=dict(_untainted(slices)),
            pods=pods,
            allocated=_allocated(pods),
            taints=[taint["key"] for taint in node["spec"].get("taints", ())],
            offers_channel=any(each["spec"]["driver"] != CLAIM for each in slices),
            cliques=[each.get("daemons") or [] for each in self._cliques.objects().values()],
            domain={
                each["name"]: each["status"] for status in statuses for each in status.get("nodes") or ()
            },
        )

    def offers_and_names(self, cluster=None):
        """Return what is offered, and what each name refers to. A component that is down offers nothing."""
        offered, names = set(), dict(_cdi_names(self._hardware.current().gpus))
        with suppress(UnreachableError):
            offered |= _pairs(cluster.kubelet if cluster else self._kubelet.allocatable_ids())
        with suppress(UnreachableError):
            slices = self._slices.objects().values()
            offered |= {offer for _, offer in _untainted(slices)}
            names |= _dra_names(slices)
        return offered, names

    def traces(self, agent):
        """Observe the agent's process and files. Raise OSError if one disappears while it is read."""
        process = Path(f"/proc/{agent.pid}")
        threads = list(process.glob("task/*"))
        leads = NAME in map(_holder, self._leader.objects().values())
        members = sum(container.name == MEMBER for _, container in self._known.values())  # Each has a watch.
        return Traces(
            sockets={path.name for path in KUBELET.glob("device-plugins/*.sock")} - {"kubelet.sock"},
            specs={
                path.name: list(_spec_devices(path.read_bytes()))
                for path in (*CDI.glob("*.json"), *CDI.glob("*.yaml"))  # Both kinds contain JSON.
            },
            drafts=[
                str(path)
                for directory in (CDI, Path(STATE_DIRECTORY), Path("/run/gpu-node-agent"))
                for path in directory.rglob("*.tmp")
            ],
            descriptors=sorted(filter(None, map(_target, process.glob("fd/*")))),
            threads=len(threads),
            children=[int(pid) for thread in threads for pid in (thread / "children").read_text().split()],
            nvml_clients=self._sim.clients(),
            domain_connections=_LEADERS_CONNECTIONS * leads + members,
        )

    def _new_tasks(self):
        return set(os.listdir(_TASKS)) - self._known.keys() - self._sandboxes.keys()

    def _read_task(self, task):
        with suppress(OSError, ValueError):  # The task has not begun yet, or has ended.
            pid = int((_TASKS / task / "init.pid").read_text())
            notes = json.loads((_TASKS / task / "config.json").read_text())["annotations"]
            if notes["io.kubernetes.cri.container-type"] == "sandbox":
                name = notes["io.kubernetes.cri.sandbox-name"]
                self._sandboxes[task] = Container(name, "sandbox", pid, start_time(pid))
                return None
            pod, name, namespace = (
                notes[f"io.kubernetes.cri.{key}"]
                for key in ("sandbox-name", "container-name", "sandbox-namespace")
            )
            container = Container(pod, name, pid, start_time(pid))
            if Path(f"/proc/{pid}/comm").read_text().startswith("runc"):  # It is still being set up.
                return None
            nodes = set() if namespace == NAMESPACE else _device_numbers(pid)
            # A process that is ending loses its root before it is a zombie.
            if container.started and os.path.exists(f"/proc/{pid}/root/dev"):
                return namespace, container, nodes
        return None


def _reboots(state):
    return sum("reboot" in command for command in state.systemctl_commands)


def _unbound(state):
    return {gpu.index for gpu in state.gpus if gpu.bus_id in state.bindings}


def _holder(lease):
    return (lease or {}).get("spec", {}).get("holderIdentity") or None


def _pairs(ids_by_resource):
    return {(resource, id_) for resource, ids in ids_by_resource.items() for id_ in ids}


def _allocated(pods):
    """Read each pod's IDs from the kubelet's checkpoint, the only source that includes init containers."""
    names, found = {pod["metadata"]["uid"]: name for name, pod in pods.items()}, {}
    checkpoint = json.loads((KUBELET / "device-plugins/kubelet_internal_checkpoint").read_text())
    for entry in checkpoint["Data"]["PodDeviceEntries"] or ():
        if name := names.get(entry["PodUID"]):
            ids = (id_ for ids in entry["DeviceIDs"].values() for id_ in ids)
            found.setdefault(name, set()).update((entry["ResourceName"], id_) for id_ in ids)
    return found


def _cdi_names(gpus):
    by_node = {devnodes.gpu_node(gpu).path: gpu.uuid for gpu in gpus}
    with suppress(OSError):  # There is no spec yet, or a fault covers its directory.
        for name, nodes in _spec_devices((CDI / SHARED_SPEC).read_bytes()).items():
            if nodes:
                yield f"the CDI name {name}", " and ".join(sorted(by_node.get(it, it) for it in nodes))


@lru_cache(maxsize=32)  # A spec is large, and seldom changes between two looks.
def _spec_devices(content):
    """Return the names of a CDI spec's devices, each with its GPU nodes."""
    return {
        device["name"]: [
            node["path"]
            for node in device["containerEdits"].get("deviceNodes", ())
            if re.fullmatch(r"/dev/nvidia\d+", node["path"])
        ]
        for device in json.loads(content)["devices"]
    }


def _dra_names(slices):
    for device in _devices(slices):
        attributes = device["attributes"]
        gpu = attributes.get("parentUUID", attributes.get("uuid"))["string"]
        yield f"the DRA device {device['name']}", gpu
        if "index" in attributes:
            yield f"the DRA index {attributes['index']['int']}", gpu


def _devices(slices):
    specs = (each["spec"] for each in slices if each["spec"]["driver"] == CLAIM)
    return (device for spec in specs for device in spec.get("devices") or ())


def _untainted(slices):
    for device in _devices(slices):
        if all(taint["effect"] == "None" for taint in device.get("taints", ())):
            attributes = {key: value.get("string") for key, value in device["attributes"].items()}
            kind = CLAIM if attributes["type"] == "gpu" else PARTITION
            yield device["name"], (kind, attributes.get("uuid") or attributes["parentUUID"])


def _target(link):
    with suppress(FileNotFoundError):
        return os.readlink(link)


def _device_numbers(pid):
    dev = Path(f"/proc/{pid}/root/dev")
    paths = [*dev.glob("nvidia*"), *dev.glob("nvidia-caps*/*"), *dev.glob("vfio/[0-9]*")]
    return {(os.major(numbers), os.minor(numbers)) for numbers in (path.stat().st_rdev for path in paths)}


def _vfio_shares(nodes, state):
    for gpu in state.gpus:
        if (vfio.GROUP_MAJOR, state.cdevs.get(gpu.bus_id)) in nodes:
            yield Share(gpu.index, resets=gpu.resets, vfio=True)


def _shares(nodes, gpus, daemons):
    for gpu in gpus:
        if (devnodes.NVIDIA_MAJOR, gpu.minor) in nodes:
            devices = [
                device
                for device in gpu.mig or ()
                if {(devnodes.CAPS_MAJOR, minor) for minor in capability_minors(gpu, device)} <= nodes
            ]
            daemon = next((pid for pid, uuid in daemons.items() if uuid == gpu.uuid), None)
            yield from (Share(gpu.index, device.uuid, device.serial, gpu.resets) for device in devices)
            if not devices:
                yield Share(gpu.index, resets=gpu.resets, mps_daemon=daemon)
