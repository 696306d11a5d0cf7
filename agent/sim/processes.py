"""Processes on a GPU: made up in a scratch tree, and real ones on a live node."""

from pathlib import Path

from agent.sim.state import Gpu, GpuProcess, MigDevice, State
from agent.sim.tree import Tree

KINDS = ("compute", "graphics", "mps")

# Where a kubelet with containerd puts a container of a burstable pod, by its cgroup driver.
_SYSTEMD = "/kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod{unit}.slice"
CGROUPS = {
    "systemd": f"0::{_SYSTEMD}/cri-containerd-{{container}}.scope\n",
    "cgroupfs": "0::/kubepods/burstable/pod{pod}/{container}\n",
    "v1": "".join(
        f"{hierarchy}:/kubepods/burstable/pod{{pod}}/{{container}}\n"
        for hierarchy in ("4:devices", "3:memory", "2:cpu,cpuacct", "1:name=systemd")
    ),
}
_NO_POD = "0::/system.slice/job.service\n"
_COMM_BYTES = 15


def running(gpu: Gpu, mig: MigDevice | None = None) -> list[GpuProcess]:
    """Those of one MIG device, or all of the GPU's."""
    return [
        process
        for process in gpu.processes
        if (mig is None or process.mig == mig.uuid)
        and (process.started is None or process.started == start_time(process.pid))
    ]


def start_time(pid: int) -> int | None:
    """What tells a real process from a later one with its pid. None once it has ended."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return None
    return None if fields[0] in (b"Z", b"X") else int(fields[19])


def show(tree: Tree, state: State) -> None:
    """Give each made-up process its directory in /proc."""
    files: dict[str, str | bytes] = {}
    for process in (process for gpu in state.gpus for process in gpu.processes if not state.live):
        files[f"/proc/{process.pid}/comm"] = process.name.encode(errors="replace")[:_COMM_BYTES] + b"\n"
        files[f"/proc/{process.pid}/cgroup"] = _cgroup(process)
    tree.owned_by("processes").mirror(files)


def _cgroup(process: GpuProcess) -> str:
    if process.pod is None:
        return _NO_POD
    unit = process.pod.replace("-", "_")
    return CGROUPS[process.cgroups].format(pod=process.pod, unit=unit, container=process.container)
