"""How a GPU is connected: PCIe, NVLink and the NVSwitch fabric."""

import ctypes
from contextlib import suppress
from typing import Any

import pynvml

from agent.nvml.queries.calls import optional


def links(index: int, peers: list[int]) -> dict[str, Any]:
    handle = pynvml.nvmlDeviceGetHandleByIndex(index)
    up = nvlinks_up(handle) or []
    switched = end_at_switches(handle, up)
    ends = [optional(pynvml.nvmlDeviceGetNvLinkRemotePciInfo, handle, link) for link in up if not switched]
    return {
        "switched": len(up) if switched else 0,
        "direct": [end.busId for end in ends if end],
        "ancestors": [_ancestor(handle, peer) for peer in peers],
    }


def nvlinks_up(handle: Any) -> list[int] | None:
    """None if the GPU has no NVLink at all, or if they cannot all be read."""
    states = {}
    for link in range(pynvml.NVML_NVLINK_MAX_LINKS):
        try:
            states[link] = pynvml.nvmlDeviceGetNvLinkState(handle, link)
        except pynvml.NVMLError as error:
            if error.value == pynvml.NVML_ERROR_INVALID_ARGUMENT:  # past the last one
                break
            if error.value != pynvml.NVML_ERROR_NOT_SUPPORTED:  # which is only a gap
                return None
    return [link for link, state in states.items() if state] if states else None


def end_at_switches(handle: Any, up: list[int]) -> bool:
    """A GPU's links all end at switches or all at other GPUs, and asking about each takes long."""
    kind = optional(pynvml.nvmlDeviceGetNvLinkRemoteDeviceType, handle, up[0]) if up else None
    return bool(kind == pynvml.NVML_NVLINK_DEVICE_TYPE_SWITCH)


def fabric_info(handle: Any) -> Any:
    """None if there is no fabric. Only newer drivers give a `healthSummary`."""
    for query, info in (
        (pynvml.nvmlDeviceGetGpuFabricInfoV, pynvml.c_nvmlGpuFabricInfo_v3_t()),
        (pynvml.nvmlDeviceGetGpuFabricInfo, pynvml.c_nvmlGpuFabricInfo_t()),
    ):
        if optional(query, handle, ctypes.byref(info)) is not None:
            return info
    return None


def _ancestor(handle: Any, peer: int) -> int | None:
    with suppress(pynvml.NVMLError):  # a peer's trouble is not this GPU's
        return int(
            pynvml.nvmlDeviceGetTopologyCommonAncestor(handle, pynvml.nvmlDeviceGetHandleByIndex(peer))
        )
    return None
