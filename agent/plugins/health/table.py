"""The policy table: what each signal means, and what to do about it. The docs' table comes from it."""

from enum import StrEnum
from typing import NamedTuple


class Verdict(StrEnum):
    IGNORE = "ignore"
    WARN = "warn"
    WITHDRAW = "withdraw"


class Remedy(StrEnum):
    NONE = "none"
    RESTART_APPLICATION = "restart-application"
    RESET = "reset"
    REBOOT = "reboot"
    REPLACE = "replace"


class Rule(NamedTuple):
    meaning: str
    verdict: Verdict
    remedy: Remedy


IGNORE, WARN, WITHDRAW = Verdict
NONE, RESTART, RESET, REBOOT, REPLACE = Remedy

XID_ROWS = {
    "8": Rule("a channel timed out while idle", WARN, RESTART),
    "11 25 32": Rule("an application sent a bad command stream", WARN, RESTART),
    "13": Rule("graphics engine exception, usually the application's", WARN, RESTART),
    "31": Rule("an application touched memory that it does not own", WARN, RESTART),
    "37 38": Rule("driver firmware error", IGNORE, NONE),
    "39-41 70-72 75-77 85 126-135": Rule("copy engine fault", WARN, RESTART),
    "43": Rule("a channel stopped after a software fault", IGNORE, NONE),
    "44": Rule("fault during a context switch", IGNORE, NONE),
    "45": Rule("channels were cleaned up after another error or a kill", IGNORE, NONE),
    "46": Rule("the GPU timed out and stopped", WITHDRAW, RESET),
    "48": Rule("double-bit ECC error", WITHDRAW, RESET),
    "54": Rule("auxiliary power is missing; check the cables", WITHDRAW, REBOOT),
    "60 68 82-84 86 88 89 96-105 139": Rule("video, JPEG or optical flow engine fault", WARN, RESTART),
    "62": Rule("an internal microcontroller halted", WITHDRAW, RESET),
    "63": Rule("a memory row or page is marked for replacement at the next reset", IGNORE, NONE),
    "64": Rule("a bad memory row or page could not be marked for replacement", WITHDRAW, RESET),
    "66 67": Rule("illegal access by the driver", IGNORE, NONE),
    "69": Rule("graphics class error, the application's", WARN, RESTART),
    "74": Rule("NVLink error", WITHDRAW, RESET),
    "78": Rule("a vGPU failed to start", WARN, NONE),
    "79": Rule("the GPU has fallen off the bus", WITHDRAW, REBOOT),
    "80": Rule("corrupt data was sent to the GPU", WARN, RESTART),
    "92": Rule("high rate of single-bit ECC errors", IGNORE, NONE),
    "93": Rule("the InfoROM has passed its wear limit", IGNORE, NONE),
    "94": Rule("memory error, contained to one application", WARN, RESTART),
    "95": Rule("memory error that could not be contained", WITHDRAW, RESET),
    "106 107": Rule("test message", IGNORE, NONE),
    # Applications cause it too. Where the GPU is at fault, its recovery action says so.
    "109": Rule("a context switch timed out", WARN, RESTART),
    "110": Rule("security fault", WITHDRAW, RESET),
    "119 120": Rule("the GSP firmware timed out or failed", WITHDRAW, RESET),
    "121": Rule("corrected chip-to-chip link error", IGNORE, NONE),
    "136": Rule("link training failed", WITHDRAW, RESET),
    "137": Rule("NVLink privilege fault, the application's", IGNORE, NONE),
    "140": Rule("an ECC error could not be recovered", WITHDRAW, RESET),
    "141": Rule("CUDA fast path error", IGNORE, NONE),
    "142": Rule("video encoder hardware error", WITHDRAW, RESET),
    "143": Rule("the GPU failed to initialise", WITHDRAW, RESET),
    "144-146 149": Rule("NVLink 5 fault; see `nvlink-fatal`", WARN, NONE),
    "147 148": Rule("NVLink 5 fault that needs no action", IGNORE, NONE),
    "150": Rule("NVLink 5 microcode fault", WITHDRAW, RESET),
    "151": Rule("confidential computing key rotation failed", WITHDRAW, REBOOT),
    "152 153": Rule("deep learning accelerator fault", IGNORE, NONE),
    "154": Rule("the recovery action has changed, and is read at once", IGNORE, NONE),
    "155": Rule("software-defined NVLink error", WITHDRAW, RESET),
    "156": Rule("a resource was retired", WITHDRAW, RESET),
    "157 160 161": Rule("a resource or channel retirement was recorded, or failed", IGNORE, NONE),
    "158": Rule("fatal GPU timeout", WITHDRAW, RESET),
    "171 172": Rule("more about an Xid 48", IGNORE, NONE),
    "9 12 16 18 19 26-30 33-36 42 47 59 61 65 81 123": Rule("fault of a GPU before Ampere", WITHDRAW, RESET),
}
OTHER_XID = Rule("an error that this table does not know", WARN, NONE)

# They happen once, and a withdrawal lasts until there is evidence of the remedy.
INCIDENTS = {
    "gpu-lost": Rule("NVML has lost the GPU", WITHDRAW, REBOOT),
    "nvlink-fatal": Rule("an Xid from 144 to 149 that the kernel log calls fatal", WITHDRAW, RESET),
    "sxid-fatal": Rule("an NVSwitch error that takes down every GPU on the fabric", WITHDRAW, REBOOT),
    "sxid-link": Rule("an NVSwitch error on one link; a GPU that it hits gives its own Xid", WARN, RESET),
    "sxid-non-fatal": Rule("an NVSwitch error that was corrected", IGNORE, NONE),
}

# They are read again and again, and last while they are seen.
STATES = {
    "needs-reset": Rule("the driver asks for a reset of the GPU", WITHDRAW, RESET),
    "needs-reboot": Rule("the driver asks for a reboot", WITHDRAW, REBOOT),
    "needs-drain": Rule(
        "the driver asks for peer traffic to stop, or for IMEX to recover", WITHDRAW, RESTART
    ),
    "reset-required": Rule("NVML refuses the GPU until it is reset", WITHDRAW, RESET),
    "gpu-hung": Rule("NVML calls for the GPU hang or crash", WITHDRAW, RESET),
    "gpu-missing": Rule("NVML no longer lists the GPU, or cannot use it", WITHDRAW, REBOOT),
    "ecc-uncorrected": Rule("uncorrectable ECC errors since the last reset", WARN, RESET),
    "sram-threshold": Rule("too many uncorrectable SRAM errors", WITHDRAW, REPLACE),
    "remap-pending": Rule("a memory row will be replaced at the next reset", WARN, RESET),
    "remap-failure": Rule("a bad memory row could not be replaced", WITHDRAW, REPLACE),
    "retirement-pending": Rule("a memory page will be retired at the next reset", WARN, RESET),
    "retired-pages": Rule("63 or more memory pages are retired", WITHDRAW, REPLACE),
    "nvlink-down": Rule("fewer NVLinks are up than before, or than on the GPU's peers", WARN, RESET),
    "nvlink-errors": Rule("new NVLink replay or recovery errors", WARN, RESET),
    "fabric-not-ready": Rule("the NVLink fabric is not up yet; check Fabric Manager", WITHDRAW, NONE),
    "fabric-failed": Rule("the GPU could not join the NVLink fabric, or that is unhealthy", WITHDRAW, RESET),
    "pcie-narrow": Rule("the PCIe link is narrower than it can be", WARN, NONE),
    "throttled": Rule("the hardware slows the GPU down, for heat or power", WARN, NONE),
}


def _codes(row: str) -> list[int]:
    ranges = (part.partition("-") for part in row.split())
    return [code for first, _, last in ranges for code in range(int(first), int(last or first) + 1)]


def xid(code: int) -> str:
    return f"xid-{code}"


RULES = {xid(code): rule for row, rule in XID_ROWS.items() for code in _codes(row)} | INCIDENTS | STATES
