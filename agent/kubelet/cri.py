"""Asks a container runtime what it is, how it is set up and what it runs. Nothing here can change it."""

from pathlib import Path
from typing import Any, NamedTuple

import orjson

from agent.kubelet.sockets import connect
from agent.kubelet.wire import cri_pb2 as wire
from agent.kubelet.wire.cri_grpc import RuntimeServiceStub
from agent.model.injection import Mount
from agent.model.node import Subject
from agent.model.paths import ContainerPath, HostPath

_SECONDS = 3
_SANDBOX_READY, _CONTAINER_RUNNING = 0, 1
_POD_UID, _NAME = "io.kubernetes.pod.uid", "io.kubernetes.container.name"


class RuntimeInfo(NamedTuple):
    name: str
    version: str
    config: dict[str, Any]
    """The settings in force, not always those in its files. containerd and a newer CRI-O give them."""


async def describe_runtime(socket: Path) -> RuntimeInfo:
    """Return the runtime's name, version and settings. Raises CallError."""
    async with connect(socket, _SECONDS) as channel:
        runtime = RuntimeServiceStub(channel)
        version = await runtime.Version(wire.VersionRequest())
        status = await runtime.Status(wire.StatusRequest(verbose=True))
    try:
        config = orjson.loads(status.details.get("config", "{}"))
    except orjson.JSONDecodeError:
        config = {}
    return RuntimeInfo(version.name, version.version, config if isinstance(config, dict) else {})


class Sandbox(NamedTuple):
    pod: Subject
    running: bool
    """It is ready, or one of its containers has outlived it. That holds however the pod was deleted."""


async def list_sandboxes(socket: Path) -> dict[str, Sandbox]:
    """Return each pod's sandbox, by the pod's UID. Raises CallError."""
    async with connect(socket, _SECONDS) as channel:
        runtime = RuntimeServiceStub(channel)
        # A pod keeps the sandboxes of its earlier starts.
        sandboxes = (await runtime.ListPodSandbox(wire.ListPodSandboxRequest())).sandboxes
        pods = {it.pod.uid: Subject(it.pod.namespace, it.pod.name, it.pod.uid) for it in sandboxes}
        running = {it.pod.uid for it in sandboxes if it.state == _SANDBOX_READY}
        if pods.keys() - running:
            request = wire.ListContainersRequest()
            request.filter.state.state = _CONTAINER_RUNNING
            running |= {it.labels[_POD_UID] for it in (await runtime.ListContainers(request)).containers}
    return {uid: Sandbox(pod, uid in running) for uid, pod in pods.items()}


class PodContainer(NamedTuple):
    pod_uid: str
    name: str


async def list_containers(socket: Path) -> dict[str, PodContainer]:
    """Return each container's pod and name, by the container's ID. Raises CallError."""
    async with connect(socket, _SECONDS) as channel:
        listing = await RuntimeServiceStub(channel).ListContainers(wire.ListContainersRequest())
    return {it.id: PodContainer(it.labels[_POD_UID], it.labels[_NAME]) for it in listing.containers}


async def container_mounts(socket: Path, id_: str) -> list[Mount]:
    """Return the mounts that the kubelet asked for. Raises CallError."""
    async with connect(socket, _SECONDS) as channel:
        reply = await RuntimeServiceStub(channel).ContainerStatus(wire.ContainerStatusRequest(id=id_))
    return [Mount(HostPath(it.host_path), ContainerPath(it.container_path)) for it in reply.status.mounts]
