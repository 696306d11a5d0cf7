"""Counting errors that may come twice: as an NVML event, and as a line in the kernel log."""

from collections import Counter
from typing import Literal

from agent.model.health import ErrorCounts
from agent.plugins.health.lines import Xid

Source = Literal["event", "log"]

# A twin that takes longer than this is another error.
_PAIR_SECONDS = 10
_MAX_CODES = 4096


class Tally:
    def __init__(self, counts: ErrorCounts) -> None:
        self._xids = Counter(counts.xids)
        self._sxids = Counter(counts.sxids)
        self._last = dict(counts.last_xid)
        # By GPU and code, and then by source and instance: how many await a twin, and since when.
        self._unpaired: dict[tuple[str, int], dict[tuple[Source, tuple[int, ...]], tuple[int, float]]] = {}

    def xid(self, gpu: str, error: Xid, meaning: str, source: Source, now: float) -> bool:
        """False if this is the twin of one that has been counted."""
        key = (gpu, error.code)
        if key not in self._xids and len(self._xids) >= _MAX_CODES:
            return True
        waiting = self._unpaired[key] = {
            origin: (count, when)
            for origin, (count, when) in self._unpaired.get(key, {}).items()
            if count and now - when <= _PAIR_SECONDS
        }
        for (other, instance), (count, _) in waiting.items():
            # One source may name a MIG device less exactly than the other, or not at all.
            if other != source and all(a == b for a, b in zip(instance, error.instance, strict=False)):
                waiting[other, instance] = (count - 1, now)
                return False
        count, _ = waiting.get((source, error.instance), (0, now))
        waiting[source, error.instance] = (count + 1, now)
        self._xids[key] += 1
        self._last[gpu] = (error.code, meaning)
        return True

    def sxid(self, code: int) -> None:
        if code in self._sxids or len(self._sxids) < _MAX_CODES:
            self._sxids[code] += 1

    def counts(self) -> ErrorCounts:
        return ErrorCounts(dict(self._xids), dict(self._last), dict(self._sxids))
