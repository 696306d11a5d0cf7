"""The checks that the agent's core does not make by itself. None of them calls NVML."""

from dataclasses import dataclass

from agent.host.tree import Host
from agent.kube.api import Api
from agent.model.findings import Finding
from agent.model.inventory import Snapshot
from agent.model.paths import HostPath
from agent.model.problems import host as host_problems
from agent.model.runtime import Runtime
from agent.services.runtime.config import CONTAINERD_FILES
from agent.settings.core import Settings


@dataclass(frozen=True, slots=True)
class Skipped:
    """A check that could not be made. That is no fault, and withholds nothing."""

    check: str
    reason: str


@dataclass(frozen=True, slots=True)
class Checked:
    findings: tuple[Finding, ...] = ()
    """Root causes, worst first. One withholds only if pods would start without their GPUs, or not at all."""
    skipped: tuple[Skipped, ...] = ()


async def check_node(
    host: Host, settings: Settings, snapshot: Snapshot, runtime: Runtime, api: Api | None = None
) -> Checked:
    if runtime.source is None:
        return Checked(skipped=(Skipped("runtime", "No container runtime was found."),))
    if runtime.nvidia_is_default and runtime.toolkit_accepts_envvar:
        return Checked((host_problems.GPUS_LEAK.found(),))
    return Checked()


def watched_paths(host: Host, settings: Settings, runtime: Runtime) -> list[HostPath]:
    """Files and directories, present or not, whose change calls for another check. This blocks.

    A new Snapshot, Runtime or Settings does too. The list can itself change with each of these.
    """
    return [*map(HostPath, CONTAINERD_FILES), *runtime.cdi_dirs]
