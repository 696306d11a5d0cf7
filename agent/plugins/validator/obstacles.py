"""Why a device must be left alone right now."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from agent.model.devices import Gpu, MigDevice
from agent.model.findings import Finding
from agent.model.problems.validation import CUDA_FAILED, CUDA_WRONG_RESULT
from agent.model.roles import Sharing
from agent.state.shared import State

# The agent, its worker and a CUDA context. Beyond its limit the kernel may end the whole container.
_NEEDED_MIB = 384
_OWN_CODES = (CUDA_FAILED.code, CUDA_WRONG_RESULT.code)


class Obstacle(NamedTuple):
    reason: str
    lasting: bool = False
    """It will not pass by itself, so an earlier failure could never be made good."""


def computing_devices(gpus: tuple[Gpu, ...]) -> Iterator[tuple[Gpu, Gpu | MigDevice]]:
    for gpu in gpus:
        devices: tuple[Gpu | MigDevice, ...] = gpu.mig_devices if gpu.mig_enabled else (gpu,)
        yield from ((gpu, device) for device in devices)


def obstacle(state: State, gpu: Gpu, device: Gpu | MigDevice) -> Obstacle | None:
    if state.inventory.current.driver is None:
        return Obstacle("No driver is in use.")
    role = state.roles.current.by_uuid.get(gpu.uuid)
    if gpu.uuid in state.mps.current.involved or (role and role.sharing is Sharing.MPS):
        return Obstacle("It is shared through MPS.", lasting=True)
    if finding := next(withheld_by_others(state, None, gpu.uuid, device.uuid), None):
        return Obstacle(f"It is withheld: {finding.code}.")
    near = {gpu.uuid}
    if isinstance(device, MigDevice):  # the compute instances of one GPU instance share its memory
        near |= {other.uuid for other in gpu.mig_devices if other.gpu_instance == device.gpu_instance}
    if holders := state.holders.current.of(gpu.uuid, near):
        return Obstacle(f"It is held by {holders[0]}.")
    return None


def withheld_by_others(state: State, *scopes: str | None) -> Iterator[Finding]:
    for finding in state.findings.current.all:
        if finding.withholds and finding.api is None and finding.device in scopes:
            yield from () if finding.code in _OWN_CODES else (finding,)


def lack_of_memory(root: Path = Path("/")) -> str | None:
    """By the limit of the agent's own cgroup."""
    with suppress(OSError):
        for unified, group in re.findall(
            r"(?m)^(?:(0):|\d+:memory):/(.*)$", (root / "proc/self/cgroup").read_text()
        ):
            directory, name = ("", "memory.max") if unified else ("memory", "memory.limit_in_bytes")
            for place in (group, ""):  # a container may have its own group mounted as the top
                with suppress(OSError, ValueError):
                    limit = int(Path(root, "sys/fs/cgroup", directory, place, name).read_text()) >> 20
                    if limit < _NEEDED_MIB:
                        return f"The agent's memory limit is {limit} MiB, and this needs {_NEEDED_MIB}."
    return None
