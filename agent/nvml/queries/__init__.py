"""What the worker can be asked. Each query returns plain data, and concerns at most one GPU."""

from collections.abc import Callable
from typing import Any

import pynvml

from agent.nvml.queries import health, inventory, links, mig, telemetry, usage

# These take a handle, and are reached through `checked`.
_ON_A_GPU: dict[str, Callable[..., Any]] = {
    "traits": inventory.traits,
    "health": health.health,
    "telemetry": telemetry.telemetry,
    "peer_status": telemetry.peer_status,
    "mig_state": mig.mig_state,
    "set_mig_mode": mig.set_mig_mode,
    "create_instance": mig.create_instance,
    "destroy_instance": mig.destroy_instance,
    "create_compute": mig.create_compute,
    "destroy_compute": mig.destroy_compute,
    "processes": usage.processes,
    "compute_mode": pynvml.nvmlDeviceGetComputeMode,
    "set_compute_mode": pynvml.nvmlDeviceSetComputeMode,
}


def checked(index: int, uuid: str, query: str, *arguments: Any) -> Any:
    """Indices shift when a GPU goes missing, and the answer must not be its neighbour's."""
    handle = pynvml.nvmlDeviceGetHandleByIndex(index)
    if pynvml.nvmlDeviceGetUUID(handle) != uuid:
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
    return _ON_A_GPU[query](handle, *arguments)


BY_NAME: dict[str, Callable[..., Any]] = {
    "start": inventory.start,
    "count": inventory.count,
    "gpu": inventory.gpu,
    "links": links.links,
    "checked": checked,
}
