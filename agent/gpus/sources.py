"""Reads what the kubelet, the container runtime and NVML each know of who holds a GPU."""

import posixpath
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import anyio

from agent.host.blocking import off_loop
from agent.host.kubelet import kubelet_path, registration_socket
from agent.host.tree import Entry, Host
from agent.kubelet import checkpoint
from agent.kubelet.cri import Sandbox, list_sandboxes
from agent.kubelet.pod_resources import list_allocations
from agent.kubelet.sockets import CallError
from agent.model import mps
from agent.model.devices import Gpu
from agent.model.holders import Allocation, Process, Unreadable
from agent.model.node import Subject
from agent.model.paths import HostPath, under
from agent.nvml.access import Nvml
from agent.nvml.process import NvmlError
from agent.nvml.session import blames_no_gpu
from agent.runtime.probe import SOCKETS
from agent.state.shared import State

# For a new sandbox to come, where the pod's volumes do not tell whether one will.
_SANDBOX_SECONDS = 120


class Sources:
    """Reads each source. One that fails adds its reason to `unreadable`."""

    def __init__(self, state: State, host: Host, nvml: Nvml) -> None:
        self._state = state
        self._host = host
        self._nvml = nvml
        self._parsed: tuple[Entry | None, set[Allocation]] = None, set()

    async def pod_resources(self, unreadable: list[Unreadable]) -> list[Allocation]:
        path = self._kubelet_path("pod-resources/kubelet.sock")
        try:
            socket = self._host.locate(path)
            return await list_allocations(socket) if socket else []
        except CallError as error:
            unreadable.append(Unreadable(f"{path} does not answer: {error}"))
            return []

    async def checkpointed(self, unreadable: list[Unreadable]) -> set[Allocation]:
        path = self._checkpoint()
        try:
            if not (entry := self._host.entry(path)):  # nothing has ever been offered to this kubelet
                return set()
            if entry != self._parsed[0]:
                settled = entry if entry.is_settled else None
                read = partial(self._host.read, path, limit=checkpoint.MAX_BYTES)
                allocations = await off_loop(lambda: checkpoint.parse_checkpoint(read() or b""))
                self._parsed = settled, set(filter(is_ours, allocations))
            return self._parsed[1]
        except ValueError as error:
            unreadable.append(Unreadable(f"{path} cannot be read: {error}"))
            return set()

    async def sandboxes(self, unreadable: list[Unreadable]) -> dict[str, Sandbox]:
        runtime = self._state.runtime.current
        if not (runtime and runtime.socket):
            return {}
        try:
            return await list_sandboxes(self._host.local(runtime.socket))
        except CallError as error:
            unreadable.append(Unreadable(f"{runtime.socket} does not answer: {error}"))
            return {}

    def runtime_has_yet_to_answer(self) -> bool:
        runtime = self._state.runtime.current
        return not (runtime and runtime.socket) and any(map(self._host.resolve, SOCKETS))

    async def processes(self, unreadable: list[Unreadable]) -> list[Process]:
        found: list[Process] = []
        for gpu in self._state.inventory.current.gpus:
            try:
                answers = await self._nvml.processes(gpu)
            except NvmlError as error:
                if blames_no_gpu(error):
                    why = f"NVML cannot be asked for its processes: {error}"
                    unreadable.append(Unreadable(why, gpu.uuid, lacks_nvml=True))
                    found += self._last_seen_on(gpu)  # a reset would take this GPU for one too faulty to tell
                else:
                    unreadable.append(Unreadable(f"NVML cannot list its processes: {error}", gpu.uuid))
                continue
            for answer in answers:
                if not mps.is_server(name := self._host.text(f"/proc/{answer['pid']}/comm")):
                    found.append(Process(answer["pid"], name, gpu.uuid_at(*answer["instance"])))
        return found

    def _last_seen_on(self, gpu: Gpu) -> list[Process]:
        """Return the GPU's last known processes that still run."""
        devices, known = {device.uuid for device in gpu.devices}, self._state.holders.current.processes
        return [it for it in known if it.device in devices and self._host.resolve(f"/proc/{it.pid}")]

    def has_directory(self, pod_uid: str) -> bool | None:
        """Say whether the kubelet has a directory for the pod. Return None if that cannot be seen."""
        pods = self._kubelet_path("pods")
        return bool(self._host.resolve(under(pods, pod_uid))) if self._host.resolve(pods) else None

    def pod_directories(self) -> list[str]:
        return self._host.names(self._kubelet_path("pods"))

    def has_had_containers(self, pod_uid: str) -> bool:
        return bool(self._host.names(under(self._kubelet_path("pods"), pod_uid, "containers")))

    def has_lost_its_volumes(self, pod_uid: str) -> bool | None:
        """Say whether the kubelet has removed the pod's volumes. Return None if the pod had none."""
        volumes = under(self._kubelet_path("pods"), pod_uid, "volumes")
        kinds = self._host.names(volumes)
        return not any(self._host.names(under(volumes, kind)) for kind in kinds) if kinds else None

    def checkpoint_entry(self) -> Entry | None:
        return self._host.entry(self._checkpoint())

    def checkpoint_directory(self) -> Path | None:
        return self._host.locate(posixpath.dirname(self._checkpoint()))

    def _kubelet_path(self, name: str) -> HostPath:
        return kubelet_path(self._host, self._state.settings.current.kubelet, name)

    def _checkpoint(self) -> HostPath:
        socket = registration_socket(self._host, self._state.settings.current.kubelet)
        return under(posixpath.dirname(socket), checkpoint.FILE_NAME)


def is_ours(allocation: Allocation) -> bool:
    return allocation.resource.startswith("nvidia.com/")


def uid_of(allocation: Allocation) -> str:
    return (allocation.pod and allocation.pod.uid) or ""


def is_static(uid: str) -> bool:
    """Say whether the pod comes from a manifest on the node. Its UID is then a digest of that."""
    return re.fullmatch(r"[0-9a-f]{32}", uid) is not None


class PodStates:
    """Judges pods by what the kubelet and the runtime last said, which `update` takes in."""

    def __init__(self, sources: Sources) -> None:
        self._sources = sources
        self._sandboxes: Mapping[str, Sandbox] = {}
        self._stopped_since: dict[str, float] = {}
        self._ended_names: set[Subject] = set()
        self._each_pod_has_a_sandbox = self._some_pod_has_no_directory = False
        self._have_started: set[str] = set()
        self._names: dict[str, Subject] = {}
        self._unlisted: set[str] = set()

    def update(
        self, listed: Iterable[Allocation], sandboxes: Mapping[str, Sandbox], recorded: set[Allocation]
    ) -> None:
        now, self._sandboxes = anyio.current_time(), sandboxes
        pods = {allocation.pod for allocation in listed}
        names = {uid: replace(sandbox.pod, uid=None) for uid, sandbox in sandboxes.items()}
        running = {names[uid] for uid, sandbox in sandboxes.items() if sandbox.running}
        # Kubelets before 1.34 also list the pods that have ended.
        stopped = {uid for uid in names if names[uid] in pods and not sandboxes[uid].running}
        self._stopped_since = {uid: self._stopped_since.get(uid, now) for uid in stopped}
        coming_back = {names[uid] for uid in stopped if self._is_between_sandboxes(uid)}
        self._ended_names = {names[uid] for uid in stopped} - coming_back - running
        # A pod's name outlasts its sandbox here, so that the kubelet's list can still be asked for it.
        known = self._names | names
        self._unlisted = {uid for uid in known if known[uid] not in pods} if pods and sandboxes else set()
        self._names = {uid: known[uid] for uid in known if uid in names or self._sources.has_directory(uid)}
        # The kubelet lists pods by name, and their directories go by UID, so only the numbers compare.
        starting = len(pods - set(names.values())) if sandboxes else 0
        self._each_pod_has_a_sandbox = bool(pods and sandboxes) and not starting
        self._some_pod_has_no_directory = bool(
            starting and starting > len(set(self._sources.pod_directories()) - sandboxes.keys())
        )
        self._have_started &= set(map(uid_of, recorded))

    def has_ended(self, listed: Allocation) -> bool:
        """Say whether the pod of an allocation from pod-resources has ended. That API gives only its name."""
        return listed.pod in self._ended_names

    def is_live(self, allocation: Allocation, *, recorded: bool) -> bool:
        """Say whether the allocation's pod may still run. `recorded` means that the checkpoint lists it."""
        uid = uid_of(allocation)
        if uid in self._sandboxes:
            self._have_started.add(uid)
            return self._sandboxes[uid].running or (recorded and self._is_between_sandboxes(uid))
        # It has not started yet, or the runtime does not say. Its directory lasts until it is cleaned up.
        has_directory = self._sources.has_directory(uid)
        if has_directory:
            self._have_started.add(uid)
            if (lost := self._sources.has_lost_its_volumes(uid)) is not None:
                return not lost
            # The kubelet may remove an ended pod's sandbox before its directory.
            is_unlisted = uid in self._unlisted or self._each_pod_has_a_sandbox
            return not (is_unlisted and self._sources.has_had_containers(uid))
        # Only the checkpoint has an init container's devices, and the pod's directory can be slow to come.
        may_start = self._some_pod_has_no_directory and uid not in self._have_started
        return recorded and (has_directory is None or may_start)

    def _is_between_sandboxes(self, uid: str) -> bool:
        since = self._stopped_since.get(uid)
        if since is None:
            return False
        lost = self._sources.has_lost_its_volumes(uid)
        return anyio.current_time() - since < _SANDBOX_SECONDS if lost is None else not lost
