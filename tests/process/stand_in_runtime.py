"""This stand-in for a container runtime answers the CRI calls that the agent makes."""

import json

from grpclib.const import Status
from grpclib.exceptions import GRPCError

from agent.kubelet.sockets import serve
from agent.kubelet.wire import cri_pb2 as wire
from agent.kubelet.wire.cri_grpc import RuntimeServiceBase

CONTAINERD = "/run/containerd/containerd.sock"
NVIDIA_RUNTIME = "/usr/bin/nvidia-container-runtime"


class _Service(RuntimeServiceBase):
    def __init__(self, name, version, config, sandboxes, containers, starting):
        self._starting = starting
        self._sandboxes, self._containers = sandboxes, containers
        self._identity = wire.VersionResponse(name=name, version=version)
        self._details = {"config": json.dumps(config)} if config else {}

    async def Version(self, stream):  # noqa: N802
        await stream.recv_message()
        if self._starting:
            self._starting = False
            raise GRPCError(Status.UNKNOWN, "server is not initialized yet")
        await stream.send_message(self._identity)

    async def Status(self, stream):  # noqa: N802
        verbose = (await stream.recv_message()).verbose
        await stream.send_message(wire.StatusResponse(details=self._details if verbose else {}))

    async def ListPodSandbox(self, stream):  # noqa: N802
        await stream.recv_message()
        await stream.send_message(wire.ListPodSandboxResponse(sandboxes=self._sandboxes))

    async def ListContainers(self, stream):  # noqa: N802
        await stream.recv_message()
        if self._containers is None:
            raise GRPCError(Status.UNAVAILABLE, "busy")
        await stream.send_message(wire.ListContainersResponse(containers=self._containers))

    async def ContainerStatus(self, stream):  # noqa: N802
        await stream.recv_message()
        await stream.send_message(wire.ContainerStatusResponse())


def sandbox(name, uid=None, *, namespace="default", ready=True):
    return wire.PodSandbox(
        pod={"name": name, "namespace": namespace, "uid": uid or name}, state=int(not ready)
    )


def runtime(root, socket, name, version, config=None, sandboxes=(), *, containers=(), starting=False):
    """Return an async context manager that serves CRI on the node's socket.

    `starting` fails one call. With `containers` of None, each list of them fails.
    """
    path = root / socket.lstrip("/")
    path.parent.mkdir(parents=True, exist_ok=True)
    return serve(path, _Service(name, version, config, sandboxes, containers, starting))


def containerd(root, version="v2.0.4", *, socket=CONTAINERD, default="runc", **config):
    """Serve as a containerd that has NVIDIA's runtime installed, under the name `gpu`."""
    handlers = {"runc": {"options": {"BinaryName": ""}}, "gpu": {"options": {"BinaryName": NVIDIA_RUNTIME}}}
    config["containerd"] = {"defaultRuntimeName": default, "runtimes": handlers}
    return runtime(root, socket, "containerd", version, config)
