"""MPS: one control daemon for each shared GPU, and what its clients are given."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from agent.model import problems
from agent.model.findings import Finding
from agent.model.injection import Grant, Mount
from agent.model.paths import RUN_DIR, ContainerPath, HostPath, under
from agent.model.roles import Role, Sharing

DIRECTORY = under(RUN_DIR, "mps/v1")
# The daemon and all of its clients must see one /dev/shm. The host's is a tmpfs of half its memory.
SHM = HostPath("/dev/shm/gpu-node-agent-mps")
CONTROL_PROGRAM = "nvidia-cuda-mps-control"
PIPE_VARIABLE = "CUDA_MPS_PIPE_DIRECTORY"
_CLIENT_PIPE = ContainerPath("/mps/pipe")


@dataclass(frozen=True, slots=True)
class Limits:
    thread_percent: int
    memory_mib: int | None


@dataclass(frozen=True, slots=True)
class MpsState:
    serving: Mapping[str, Role] = field(default_factory=dict)
    """By GPU, the role that its daemon is up for."""
    involved: frozenset[str] = frozenset()
    """The GPUs that have a daemon, or whose compute mode is not restored yet."""
    daemons: int = 0

    def objections(self, roles: Mapping[str, Role]) -> list[Finding]:
        shared = {uuid for uuid, role in roles.items() if role.sharing is Sharing.MPS}
        unsettled = {uuid for uuid in shared if self.serving.get(uuid) != roles[uuid]} | (
            self.involved - shared
        )
        return [problems.MPS_CHANGING.found(device=uuid) for uuid in sorted(unsettled)]


def pipe_directory(uuid: str) -> HostPath:
    return under(DIRECTORY, uuid, "pipe")


def share(held: int, replicas: int, memory_bytes: int | None) -> Limits:
    return Limits(100 * held // replicas, memory_bytes and (memory_bytes >> 20) * held // replicas)


def daemon_limits(role: Role, memory_bytes: int | None) -> Limits:
    """A client can only lower these. So they hold it to its share only if no client may have more."""
    return share(1 if role.one_each else role.replicas, role.replicas, memory_bytes)


def add_client(grant: Grant, uuid: str, limits: Limits) -> None:
    grant.env[PIPE_VARIABLE] = _CLIENT_PIPE
    grant.env["CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"] = str(limits.thread_percent)
    if limits.memory_mib:
        grant.env["CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"] = f"0={limits.memory_mib}M"
    grant.mounts += [
        Mount(pipe_directory(uuid), _CLIENT_PIPE, True),
        Mount(SHM, ContainerPath("/dev/shm"), True),
    ]
