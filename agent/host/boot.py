"""Tells one boot and one load of the driver from another, and reads the time since the boot."""

from dataclasses import dataclass
from time import CLOCK_BOOTTIME, clock_gettime

from agent.host.tree import Host
from agent.model.paths import BOOT_ID

_MODULE = "/sys/module/nvidia"


@dataclass(frozen=True, slots=True)
class DriverLoadId:
    """Identifies one boot, and one load of the kernel module. A part that is None is unknown."""

    boot_id: str | None = None
    module: str | None = None

    def rebooted_since(self, before: "DriverLoadId") -> bool:
        return _differ(before.boot_id, self.boot_id)

    def reloaded_since(self, before: "DriverLoadId") -> bool:
        return self.rebooted_since(before) or _differ(before.module, self.module)

    def or_module_of(self, other: "DriverLoadId") -> "DriverLoadId":
        """Fill in an unknown module from the same boot. An ID without one could never show a reload."""
        return other if self.module is None and self.boot_id == other.boot_id else self


def read_load_id(host: Host) -> DriverLoadId:
    module, version = host.entry(_MODULE), host.text(f"{_MODULE}/version")
    boot_id = host.text(BOOT_ID) or None
    return DriverLoadId(boot_id, f"{version}/{module.inode}" if module and version else None)


def _differ(before: str | None, now: str | None) -> bool:
    return before is not None and now is not None and before != now


def since_boot() -> float:
    return clock_gettime(CLOCK_BOOTTIME)


@dataclass(frozen=True, slots=True)
class StoredLoadId:
    """A `DriverLoadId` as stored files have it."""

    boot_id: str | None = None
    module: str | None = None

    @classmethod
    def of(cls, load_id: DriverLoadId) -> "StoredLoadId":
        return cls(load_id.boot_id, load_id.module)

    def restore(self) -> DriverLoadId:
        return DriverLoadId(self.boot_id, self.module)
