"""One look at one GPU. A scrape reads these, and never NVML."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from agent.model.holders import Hold


@dataclass(frozen=True, slots=True)
class ProcessUse:
    device: str
    name: str
    hold: Hold | None
    """The allocation that it runs under, if it has one."""
    memory_bytes: int | None
    utilization: float | None


@dataclass(frozen=True, slots=True)
class Sample:
    taken: float
    values: Mapping[str, Any]
    """By source."""
    instances: Mapping[int, Mapping[str, Any]]
    """By GPU instance id, the values that differ from the whole GPU's."""
    processes: tuple[ProcessUse, ...] | None
    totals: Mapping[str, int] = field(default_factory=dict)
    """What the next sample works its rates out from."""
    peers: Mapping[int, int] = field(default_factory=dict)
    idle_since: Mapping[str, float] = field(default_factory=dict)
    """By device, for those that are allocated and do nothing."""
