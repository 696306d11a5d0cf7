"""A library that is not the simulator's: it has only the essential calls, on a tree with no /proc or /sys."""

import subprocess

from agent.sim.demo.process import AgentProcess
from agent.sim.kubelet import StandInKubelet

SOURCE = r"""
#include <stdio.h>
int defined_nowhere(void);
int never_called(void) { return defined_nowhere(); }
int nvmlInitWithFlags(unsigned flags) { return 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 2; return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *handle) { *handle = index + 1; return 0; }
int nvmlDeviceGetMinorNumber(long handle, unsigned *minor) { *minor = handle - 1; return 0; }
int nvmlDeviceGetUUID(long handle, char *text, unsigned size) {
  return snprintf(text, size, "GPU-%ld", handle) < 0;
}
"""


async def test_gpus_are_served_whatever_else_nvml_lacks(tmp_path):
    for directory in ("usr/lib64", "dev"):
        (tmp_path / directory).mkdir(parents=True)
    for name in ("nvidiactl", "nvidia0", "nvidia1"):
        (tmp_path / "dev" / name).touch()
    compile_library(tmp_path / "usr/lib64/libnvidia-ml.so.550.90.07", SOURCE)
    compile_library(tmp_path / "usr/lib64/libcuda.so.550.90.07", "int unused;")

    async with StandInKubelet(tmp_path) as kubelet, AgentProcess(tmp_path) as agent:
        assert await kubelet.offered(2) == ["GPU-1", "GPU-2"]
        grant = await kubelet.allocate(["GPU-2"])
        assert [node.container_path for node in grant.nodes] == ["/dev/nvidiactl", "/dev/nvidia1"]
        report = await agent.status(lambda report: report["usage"])
        assert report["findings"] == []


def compile_library(path, source):
    command = ["cc", "-shared", "-fPIC", "-Wl,-z,lazy", "-xc", "-", "-o", path]
    subprocess.run(command, input=source, text=True, check=True)
