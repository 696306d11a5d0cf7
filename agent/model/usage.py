"""How busy each device is, for people to look at."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class DeviceUsage:
    utilization_percent: int | None = None
    memory_used_mib: int | None = None
    memory_total_mib: int | None = None
    temperature_celsius: int | None = None
    power_watts: float | None = None


@dataclass(frozen=True, slots=True)
class Usage:
    by_uuid: Mapping[str, DeviceUsage] = field(default_factory=dict)


class Watched:
    """Somebody has a live view open, and would like fresher figures."""
