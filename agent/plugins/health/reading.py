"""From one reading of a GPU to the signals that it shows."""

from dataclasses import dataclass

# By NVML_GPU_RECOVERY_ACTION.
_ACTIONS = {
    **dict.fromkeys((1, 4, 6), "needs-reset"),
    **dict.fromkeys((2, 7), "needs-reboot"),
    **dict.fromkeys((3, 5), "needs-drain"),
}
_FABRIC_STARTING, _FABRIC_COMPLETE, _FABRIC_UNHEALTHY = (1, 2), 3, 2
_SLOWDOWNS = {0x8: "hardware slowdown", 0x40: "too hot", 0x80: "power brake"}
_MAX_RETIRED_PAGES = 63

Signals = dict[str, str | None]
"""For each signal that could be read: a detail, which may be empty, if it is raised, else None."""


@dataclass(frozen=True, slots=True)
class Reading:
    """None is a signal that the GPU does not support, or that could not be read this time."""

    recovery_action: int | None = None
    ecc_uncorrected: int | None = None
    sram_threshold_exceeded: bool | None = None
    retired_corrected: int | None = None
    retired_uncorrected: int | None = None
    retirement_pending: int | None = None
    remap_pending: int | None = None
    remap_failure: int | None = None
    nvlinks: int | None = None
    on_nvswitch: bool = False
    nvlink_replays: int | None = None
    nvlink_recoveries: int | None = None
    fabric_state: int | None = None
    fabric_status: int | None = None
    fabric_health: int | None = None
    pcie_width: int | None = None
    pcie_max_width: int | None = None
    slowdown: int | None = None

    @property
    def nvlink_errors(self) -> int | None:
        if self.nvlink_replays is None or self.nvlink_recoveries is None:
            return None
        return self.nvlink_replays + self.nvlink_recoveries


def asks_for_reset(action: int | None) -> bool:
    """Unlike a drain, such a recovery action ends only with a reset or a reboot."""
    return bool(action) and _ACTIONS.get(action or 0) != "needs-drain"


def judge(now: Reading, before: Reading | None, expected_nvlinks: int) -> Signals:
    signals: Signals = dict.fromkeys(("gpu-hung", "gpu-missing", "reset-required"))

    def tell(signal: str, read: object, raised: object, detail: str = "") -> None:
        if read is not None:
            signals[signal] = detail if raised else None

    action = now.recovery_action
    for signal in dict.fromkeys(_ACTIONS.values()):
        tell(signal, action, action and _ACTIONS.get(action, "needs-reset") == signal)
    tell("ecc-uncorrected", now.ecc_uncorrected, now.ecc_uncorrected)
    tell("sram-threshold", now.sram_threshold_exceeded, now.sram_threshold_exceeded)
    tell("remap-pending", now.remap_pending, now.remap_pending)
    tell("remap-failure", now.remap_failure, now.remap_failure)
    tell("retirement-pending", now.retirement_pending, now.retirement_pending)
    retired = (now.retired_corrected or 0) + (now.retired_uncorrected or 0)
    tell("retired-pages", now.retired_uncorrected, retired >= _MAX_RETIRED_PAGES)

    up = now.nvlinks or 0
    tell(
        "nvlink-down", True, now.nvlinks is not None and up < expected_nvlinks, f"{up} of {expected_nvlinks}"
    )
    errors = before.nvlink_errors if before else None
    tell("nvlink-errors", True, errors is not None and (now.nvlink_errors or 0) > errors)
    tell("fabric-not-ready", now.fabric_state, now.fabric_state in _FABRIC_STARTING)
    failed = now.fabric_state == _FABRIC_COMPLETE and (
        now.fabric_status or now.fabric_health == _FABRIC_UNHEALTHY
    )
    tell("fabric-failed", now.fabric_state, failed, f"status {now.fabric_status}")

    narrow = now.pcie_width and now.pcie_max_width and now.pcie_width < now.pcie_max_width
    tell("pcie-narrow", narrow, narrow, f"x{now.pcie_width} of x{now.pcie_max_width}")
    reasons = [name for bit, name in _SLOWDOWNS.items() if (now.slowdown or 0) & bit]
    tell("throttled", now.slowdown, reasons, ", ".join(reasons))
    return signals
