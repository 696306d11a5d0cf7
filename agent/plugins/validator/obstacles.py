"""The reasons why a CUDA check cannot run now, on any device or on one."""

import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from agent.plugin import Context, Finding, Gpu, MigDevice
from agent.plugin.model import problems
from agent.plugins.validator.results import ResultStore
from agent.plugins.validator.settings import COMPONENT, ValidatorSettings

# If the container passes its memory limit, the kernel may kill all of it. Each check has a CUDA context.
_AGENT_MIB, _CHECK_MIB, _SPARE_MIB = 128, 192, 64
_MAX_AT_ONCE = 8
_MAX_UNFINISHED = 2
# The first two are the checks' own, and the others wait for a check.
_NO_OBSTACLE = {
    problem.code
    for problem in (
        problems.CUDA_FAILED,
        problems.CUDA_WRONG_RESULT,
        problems.MPS_CHANGING,
        problems.GPU_CHECKING,
        problems.DRIVER_UPGRADING,
        problems.GPU_NEEDS_REPLACEMENT,  # an operator may still reset it, and then wants to know
    )
}
# These can last for days, and say nothing against the GPU. A repair keeps its slot until the checks are over.
_NO_OBSTACLE_AFTER_REPAIR = {
    *_NO_OBSTACLE,
    *problems.OF_THE_CONFIG,
    problems.MIG_CHANGING.code,  # the change itself ends a check, which then starts anew
    problems.NODE_REBOOTING.code,
    problems.VFIO_CHANGING.code,
}
Tolerance = Callable[[Finding], bool]
"""Says whether a check may run in spite of a finding that withholds its device."""


class Obstacles:
    """Says in a sentence what keeps a check from running, or returns None if nothing does."""

    def __init__(self, context: Context[ValidatorSettings], results: ResultStore) -> None:
        self._context, self._results = context, results
        self._lack_of_memory = lack_of_memory()

    def for_node(self) -> str | None:
        if not self._context.settings.cuda:
            return "validator.cuda is off."
        if cause := self._context.paused(COMPONENT):
            return f"It is paused by {cause}."
        if self._results.current.unfinished >= _MAX_UNFINISHED:
            return "The agent was killed twice during this check. It waits for a reboot or a driver reload."
        return self._lack_of_memory

    def for_device(self, gpu: Gpu, device: Gpu | MigDevice, tolerated: Tolerance | None = None) -> str | None:
        state = self._context.state
        if self._context.inventory.driver is None:
            return "No driver is in use."
        if gpu.uuid in state.mps.current.involved:
            return "It is shared through MPS."
        if holders := state.holders.current.of(gpu.uuid, gpu.overlapping(device)):
            return f"It is held by {holders[0]}."
        for finding in withheld_by_others(self._context, None, gpu.uuid, device.uuid):
            if not (tolerated and tolerated(finding)):
                return f"It is withheld: {finding.code}."
        return None


def withheld_by_others(context: Context[ValidatorSettings], *devices: str | None) -> list[Finding]:
    """Return the findings that withhold one of these devices from both APIs. None is the whole node."""
    found = [
        finding
        for finding in context.state.findings.current.all
        if finding.withholds and finding.api is None and finding.device in devices
    ]
    is_repaired = any(finding.code == problems.GPU_CHECKING.code for finding in found)
    harmless = _NO_OBSTACLE_AFTER_REPAIR if is_repaired else _NO_OBSTACLE
    return [finding for finding in found if finding.code not in harmless]


def lack_of_memory(root: Path = Path("/")) -> str | None:
    limit, needed = _memory_limit_mib(root), _AGENT_MIB + _CHECK_MIB + _SPARE_MIB
    if limit and limit < needed:
        return f"The agent's memory limit is {limit} MiB, and this needs {needed}."
    return None


def checks_at_once(root: Path = Path("/")) -> int:
    limit = _memory_limit_mib(root)
    return max(1, min(_MAX_AT_ONCE, (limit - _AGENT_MIB) // _CHECK_MIB)) if limit else _MAX_AT_ONCE


def _memory_limit_mib(root: Path) -> int | None:
    """Return the memory limit of the agent's own cgroup."""
    limits = []
    with suppress(OSError):
        groups = (root / "proc/self/cgroup").read_text()
        for is_v2, group in re.findall(r"(?m)^(?:(0):|\d+:memory):/(.*)$", groups):
            directory, name = ("", "memory.max") if is_v2 else ("memory", "memory.limit_in_bytes")
            for place in (group, ""):  # a container may have its own group mounted as the top
                with suppress(OSError, ValueError):
                    limits.append(int(Path(root, "sys/fs/cgroup", directory, place, name).read_text()) >> 20)
    return min(limits, default=None)
