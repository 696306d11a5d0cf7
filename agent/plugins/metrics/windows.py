"""The recent past, for the two fields that count within a window."""

from collections import Counter, deque
from collections.abc import Mapping
from time import monotonic

from agent.model.health import ErrorCounts
from agent.plugins.metrics.sample import Sample
from agent.plugins.metrics.settings import MetricsSettings

_CLOCK_EVENTS = (
    "gpu_idle",
    "clocks_setting",
    "power_cap",
    "hw_slowdown",
    "sync_boost",
    "sw_thermal",
    "hw_thermal",
    "hw_power_brake",
    "display_clocks",
)
_MAX_KEPT = 10_000


class Windows:
    def __init__(self) -> None:
        self._before = ErrorCounts()
        """The counts as they were when the window opened."""
        self._xids: deque[tuple[float, ErrorCounts]] = deque(maxlen=_MAX_KEPT)
        self._masks: deque[tuple[float, dict[str, int]]] = deque(maxlen=_MAX_KEPT)

    def add(self, samples: Mapping[str, Sample], errors: ErrorCounts, settings: MetricsSettings) -> None:
        now = monotonic()
        if errors is not (self._xids[-1][1] if self._xids else self._before):
            self._xids.append((now, errors))
        while self._xids and self._xids[0][0] < now - settings.xid_window_ms / 1000:
            self._before = self._xids.popleft()[1]
        masks = {
            uuid: sample.values["clock_events"]
            for uuid, sample in samples.items()
            if sample.values.get("clock_events")
        }
        if masks:
            self._masks.append((now, masks))
        while self._masks and self._masks[0][0] < now - settings.clock_events_window_ms / 1000:
            self._masks.popleft()

    def xids(self, gpu: str, errors: ErrorCounts) -> dict[int, int]:
        recent = Counter(errors.xids) - Counter(self._before.xids)
        return {code: count for (uuid, code), count in recent.items() if uuid == gpu}

    def clock_events(self, gpu: str) -> Counter[str]:
        masks = (masks.get(gpu, 0) for _, masks in self._masks)
        return Counter(name for mask in masks for bit, name in enumerate(_CLOCK_EVENTS) if mask >> bit & 1)
