"""Asks a container runtime what it is, how it is set up and what it runs. Nothing here can change it."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import orjson

from agent.kubelet.sockets import CallError, connect
from agent.kubelet.wire import cri_pb2 as wire
from agent.kubelet.wire.cri_grpc import RuntimeServiceStub
from agent.model.injection import Mount
from agent.model.node import Subject
from agent.model.paths import ContainerPath, HostPath

_SECONDS = 3
_SANDBOX_READY = 0
_MAY_RUN = (1, 3)  # a container that runs, or that the runtime has lost track of
_UID, _NAME = "io.kubernetes.pod.uid", "io.kubernetes.container.name"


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
        listing = await RuntimeServiceStub(channel).ListPodSandbox(wire.ListPodSandboxRequest())
    pods = {it.pod.uid: Subject(it.pod.namespace, it.pod.name, it.pod.uid) for it in listing.sandboxes}
    # A pod keeps the sandboxes of its earlier starts.
    running = {it.pod.uid for it in listing.sandboxes if it.state == _SANDBOX_READY}
    if pods.keys() - running:
        with suppress(CallError):  # the ready sandboxes must count in any case
            running |= {it.labels[_UID] for it in await _containers(socket) if it.state in _MAY_RUN}
    return {uid: Sandbox(pod, uid in running) for uid, pod in pods.items()}


class PodContainer(NamedTuple):
    pod_uid: str
    name: str


async def list_containers(socket: Path) -> dict[str, PodContainer]:
    """Return each container's pod and name, by the container's ID. Raises CallError."""
    return {it.id: PodContainer(it.labels[_UID], it.labels[_NAME]) for it in await _containers(socket)}


async def _containers(socket: Path) -> Iterable[wire.Container]:
    async with connect(socket, _SECONDS) as channel:
        return (await RuntimeServiceStub(channel).ListContainers(wire.ListContainersRequest())).containers


async def container_mounts(socket: Path, id_: str) -> list[Mount]:
    """Return the mounts that the kubelet asked for. Raises CallError."""
    async with connect(socket, _SECONDS) as channel:
        reply = await RuntimeServiceStub(channel).ContainerStatus(wire.ContainerStatusRequest(id=id_))
    return [Mount(HostPath(it.host_path), ContainerPath(it.container_path)) for it in reply.status.mounts]
