"""dcgm-exporter's fields, and where NVML has each. The docs' table comes from this."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from agent.model.text import nearest

Convert = Callable[[Any], Any]
Kind = Literal["gauge", "counter", "label"]


class Field(NamedTuple):
    kind: Kind
    help: str
    source: str
    """One of the worker's, or empty for a field that is worked out from others."""
    convert: Convert = lambda value: value
    default: bool = False


def _mib(part: str) -> Convert:
    return lambda memory: memory[part] >> 20 if part in memory else None


def _watts(milliwatts: int) -> float:
    return milliwatts / 1000


def _ratio(percent: float) -> float:
    return round(percent / 100, 6)


def _bytes(mebibytes: float) -> int:
    return int(mebibytes * 2**20)


def _megabytes(kib_a_second: float) -> int:
    return int(kib_a_second / 1000)  # as DCGM rounds it


XID_ERRORS, DRIVER_VERSION = "DCGM_FI_DEV_XID_ERRORS", "DCGM_FI_DRIVER_VERSION"
XID_COUNT, CLOCK_EVENTS, P2P = (
    "DCGM_EXP_XID_ERRORS_COUNT",
    "DCGM_EXP_CLOCK_EVENTS_COUNT",
    "DCGM_EXP_P2P_STATUS",
)
# The worker gives totals, and these fields are rates.
RATES = ("nvlink_kib", "nvlink0_kib")

_DEFAULT_DEV = {
    "SM_CLOCK": Field("gauge", "SM clock, in MHz.", "sm_clock"),
    "MEM_CLOCK": Field("gauge", "Memory clock, in MHz.", "memory_clock"),
    "MEMORY_TEMP": Field(
        "gauge", "Memory temperature, in Celsius.", "field:82", lambda c: c if 0 < c <= 200 else None
    ),
    "GPU_TEMP": Field("gauge", "GPU temperature, in Celsius.", "temperature"),
    "POWER_USAGE": Field("gauge", "Power, in watts.", "power", _watts),
    "TOTAL_ENERGY_CONSUMPTION": Field("counter", "Energy since the driver loaded, in millijoules.", "energy"),
    "PCIE_REPLAY_COUNTER": Field("counter", "PCIe packets that were sent again.", "pcie_replays"),
    "GPU_UTIL": Field("gauge", "Percent of time with a kernel running.", "utilization", lambda u: u["gpu"]),
    "MEM_COPY_UTIL": Field(
        "gauge", "Percent of time with memory busy.", "utilization", lambda u: u["memory"]
    ),
    "ENC_UTIL": Field("gauge", "Percent of time with the encoder busy.", "encoder"),
    "DEC_UTIL": Field("gauge", "Percent of time with the decoder busy.", "decoder"),
    "XID_ERRORS": Field("gauge", "The last Xid since the agent started, or 0.", ""),
    "FB_FREE": Field("gauge", "Free memory, in MiB.", "memory", _mib("free")),
    "FB_USED": Field("gauge", "Used memory, in MiB.", "memory", _mib("used")),
    "FB_RESERVED": Field("gauge", "Memory that the driver keeps, in MiB.", "memory", _mib("reserved")),
    "FB_TOTAL": Field("gauge", "All memory, in MiB.", "memory", _mib("total")),
    "NVLINK_BANDWIDTH_TOTAL": Field(
        "counter", "Traffic on all NVLinks, in MB/s: a rate.", "nvlink_kib", _megabytes
    ),
    "VGPU_LICENSE_STATUS": Field("gauge", "1 if a vGPU licence is held.", "licensed"),
    "UNCORRECTABLE_REMAPPED_ROWS": Field("counter", "Rows replaced after uncorrectable errors.", "field:143"),
    "CORRECTABLE_REMAPPED_ROWS": Field("counter", "Rows replaced after correctable errors.", "field:142"),
    "ROW_REMAP_FAILURE": Field("gauge", "1 if a row could not be replaced.", "field:145"),
}
_DEFAULT_PROF = {
    "GR_ENGINE_ACTIVE": Field("gauge", "Share of time with the graphics engine active.", "gpm:1", _ratio),
    "PIPE_TENSOR_ACTIVE": Field("gauge", "Share of cycles with a tensor pipe active.", "gpm:5", _ratio),
    "DRAM_ACTIVE": Field("gauge", "Share of memory bandwidth in use.", "gpm:10", _ratio),
    "PCIE_TX_BYTES": Field("gauge", "Sent over PCIe, in bytes a second.", "gpm:20", _bytes),
    "PCIE_RX_BYTES": Field("gauge", "Received over PCIe, in bytes a second.", "gpm:21", _bytes),
}
_OPTIONAL_PROF = {
    "SM_ACTIVE": Field("gauge", "Share of SMs that have work.", "gpm:2", _ratio),
    "SM_OCCUPANCY": Field("gauge", "Share of warp slots in use.", "gpm:3", _ratio),
    **{
        f"PIPE_FP{bits}_ACTIVE": Field(
            "gauge", f"Share of cycles with the FP{bits} pipe active.", f"gpm:{id_}", _ratio
        )
        for bits, id_ in ((64, 11), (32, 12), (16, 13))
    },
}
_VIOLATIONS = {
    "POWER": "the power limit",
    "THERMAL": "heat",
    "SYNC_BOOST": "sync boost",
    "BOARD_LIMIT": "the board's limit",
    "LOW_UTIL": "low use",
    "RELIABILITY": "the reliability limit",
}
_OPTIONAL_DEV = {
    "ECC_SBE_VOL_TOTAL": Field("counter", "Single-bit ECC errors since the driver loaded.", "field:3"),
    "ECC_DBE_VOL_TOTAL": Field("counter", "Double-bit ECC errors since the driver loaded.", "field:4"),
    "ECC_SBE_AGG_TOTAL": Field("counter", "Single-bit ECC errors, ever.", "field:5"),
    "ECC_DBE_AGG_TOTAL": Field("counter", "Double-bit ECC errors, ever.", "field:6"),
    "RETIRED_SBE": Field("counter", "Pages retired after single-bit errors.", "field:29"),
    "RETIRED_DBE": Field("counter", "Pages retired after double-bit errors.", "field:30"),
    "RETIRED_PENDING": Field("counter", "1 if pages await retirement.", "field:31"),
    "ROW_REMAP_PENDING": Field("gauge", "1 if a row awaits replacement.", "field:144"),
    **{
        f"{name}_VIOLATION": Field("counter", f"Nanoseconds slowed down by {cause}.", f"field:{id_}")
        for id_, (name, cause) in enumerate(_VIOLATIONS.items(), 74)
    },
    "NVLINK_CRC_FLIT_ERROR_COUNT_TOTAL": Field("counter", "NVLink flow control CRC errors.", "field:38"),
    "NVLINK_CRC_DATA_ERROR_COUNT_TOTAL": Field("counter", "NVLink data CRC errors.", "field:45"),
    "NVLINK_REPLAY_ERROR_COUNT_TOTAL": Field("counter", "NVLink replays.", "field:52"),
    "NVLINK_RECOVERY_ERROR_COUNT_TOTAL": Field("counter", "NVLink recoveries.", "field:59"),
    "NVLINK_BANDWIDTH_L0": Field(
        "counter", "Traffic on NVLink 0, in MB/s: a rate.", "nvlink0_kib", _megabytes
    ),
    "PCIE_TX_THROUGHPUT": Field("counter", "Sent over PCIe, in KB/s. It takes 20 ms to read.", "pcie_tx"),
    "PCIE_RX_THROUGHPUT": Field("counter", "Received over PCIe, in KB/s. It takes 20 ms to read.", "pcie_rx"),
    "PCIE_LINK_GEN": Field("gauge", "The PCIe link's generation.", "pcie_generation"),
    "PCIE_LINK_WIDTH": Field("gauge", "The PCIe link's width.", "pcie_width"),
    "MAX_SM_CLOCK": Field("gauge", "The highest SM clock, in MHz.", "max_sm_clock"),
    "MAX_MEM_CLOCK": Field("gauge", "The highest memory clock, in MHz.", "max_memory_clock"),
    "CLOCKS_EVENT_REASONS": Field(
        "gauge", "Why the clocks are held down, as NVML's bit mask.", "clock_events"
    ),
    "CLOCK_THROTTLE_REASONS": Field("gauge", "The same, under its older name.", "clock_events"),
    "PSTATE": Field(
        "gauge",
        "The performance state; 0 is the highest.",
        "performance_state",
        lambda p: p if p < 16 else None,
    ),
    "FAN_SPEED": Field("gauge", "Fan speed, in percent.", "fan"),
    "POWER_MGMT_LIMIT": Field("gauge", "The power limit that is set, in watts.", "power_limit", _watts),
    "ENFORCED_POWER_LIMIT": Field(
        "gauge", "The power limit that applies, in watts.", "enforced_power_limit", _watts
    ),
    "SERIAL": Field("label", "The board's serial number.", "serial"),
    "VBIOS_VERSION": Field("label", "The VBIOS version.", "vbios"),
    "INFOROM_IMAGE_VER": Field("label", "The InfoROM's version.", "inforom_image"),
    **{
        f"{part}_INFOROM_VER": Field("label", f"The version of its {part} part.", f"inforom_{part.lower()}")
        for part in ("OEM", "ECC", "POWER")
    },
}


def _named(prefix: str, fields: dict[str, Field], *, default: bool = False) -> dict[str, Field]:
    return {f"DCGM_FI_{prefix}_{name}": field._replace(default=default) for name, field in fields.items()}


FIELDS = {
    **_named("DEV", _DEFAULT_DEV, default=True),
    **_named("PROF", _DEFAULT_PROF, default=True),
    DRIVER_VERSION: Field("label", "The driver's version.", "", default=True),
    **_named("PROF", _OPTIONAL_PROF),
    **_named("DEV", _OPTIONAL_DEV),
    "DCGM_FI_NVML_VERSION": Field("label", "NVML's version.", "nvml_version"),
    XID_COUNT: Field("gauge", "Xids within the window, by code.", ""),
    CLOCK_EVENTS: Field(
        "gauge", "Samples within the window with the clocks held down, by reason.", "clock_events"
    ),
    P2P: Field("gauge", "Whether a peer can be reached over NVLink; 0 is yes.", ""),
}


def why_unknown(name: str) -> str:
    if guess := nearest(name, FIELDS, cutoff=0.92):
        return f"is not a field. Did you mean {guess}?"
    return "is not a field that the agent has. docs/metrics.md lists those, and what is missing."
