"""Who is using a GPU."""

from typing import Any

import pynvml

from agent.nvml.queries.calls import UNSUPPORTED, unless

_LISTS = (
    pynvml.nvmlDeviceGetComputeRunningProcesses_v3,
    pynvml.nvmlDeviceGetGraphicsRunningProcesses_v3,
    pynvml.nvmlDeviceGetMPSComputeRunningProcesses_v3,
)


def processes(handle: Any) -> list[dict[str, Any]]:
    found = {
        (process.pid, process.gpuInstanceId, process.computeInstanceId): process.usedGpuMemory
        for query in _LISTS
        for process in unless(UNSUPPORTED, query, handle) or ()
    }
    return [
        {"pid": pid, "instance": instance, "memory_bytes": used} for (pid, *instance), used in found.items()
    ]
