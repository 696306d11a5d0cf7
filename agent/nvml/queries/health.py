"""A GPU's state of health. What it does not support is None."""

import ctypes
from typing import Any

import pynvml

from agent.nvml.queries.calls import fields, optional
from agent.nvml.queries.events import relay

_FIELDS = {
    "recovery_action": 230,
    "ecc_uncorrected": 4,
    "retired_corrected": 29,
    "retired_uncorrected": 30,
    "retirement_pending": 31,
    # Unlike nvmlDeviceGetRemappedRows, these answer while MIG instances exist.
    "remap_pending": 144,
    "remap_failure": 145,
    "nvlink_replays": 52,
    "nvlink_recoveries": 59,
}


def health(handle: Any) -> dict[str, Any]:
    relay.watch(handle)  # first, so that nothing falls between this reading and the events
    return {
        **dict(zip(_FIELDS, fields(handle, list(_FIELDS.values())), strict=True)),
        **(optional(_fabric_with_health, handle) or optional(_fabric, handle) or {}),
        **_nvlinks(handle),
        "sram_threshold_exceeded": optional(_sram_threshold_exceeded, handle),
        "pcie_width": optional(pynvml.nvmlDeviceGetCurrPcieLinkWidth, handle),
        "pcie_max_width": optional(pynvml.nvmlDeviceGetMaxPcieLinkWidth, handle),
        "slowdown": _slowdown(handle),
    }


def _fabric_with_health(handle: Any) -> dict[str, Any]:
    info = pynvml.c_nvmlGpuFabricInfo_v3_t()
    pynvml.nvmlDeviceGetGpuFabricInfoV(handle, ctypes.byref(info))
    return {"fabric_state": info.state, "fabric_status": info.status, "fabric_health": info.healthSummary}


def _fabric(handle: Any) -> dict[str, Any]:
    info = pynvml.c_nvmlGpuFabricInfo_t()
    pynvml.nvmlDeviceGetGpuFabricInfo(handle, ctypes.byref(info))
    return {"fabric_state": info.state, "fabric_status": info.status}


def _nvlinks(handle: Any) -> dict[str, Any]:
    states = []
    for link in range(pynvml.NVML_NVLINK_MAX_LINKS):
        if (state := optional(pynvml.nvmlDeviceGetNvLinkState, handle, link)) is None:
            break
        states.append(state)
    if not any(states):
        # MIG turns them off, and the inventory may not know yet that it is on.
        mode = states and optional(pynvml.nvmlDeviceGetMigMode, handle)
        return {"nvlinks": 0 if states and not (mode and mode[0]) else None}
    kind = optional(pynvml.nvmlDeviceGetNvLinkRemoteDeviceType, handle, states.index(1))
    return {"nvlinks": sum(states), "on_nvswitch": kind == pynvml.NVML_NVLINK_DEVICE_TYPE_SWITCH}


def _sram_threshold_exceeded(handle: Any) -> bool:
    status = pynvml.c_nvmlEccSramErrorStatus_v1_t()
    pynvml.nvmlDeviceGetSramEccErrorStatus(handle, ctypes.byref(status))
    return bool(status.bThresholdExceeded)


def _slowdown(handle: Any) -> Any:
    reasons = optional(pynvml.nvmlDeviceGetCurrentClocksEventReasons, handle)
    return optional(pynvml.nvmlDeviceGetCurrentClocksThrottleReasons, handle) if reasons is None else reasons
