"""Counting errors that may come twice: as an NVML event, and as a line in the kernel log."""

from collections import Counter
from typing import Literal

from agent.model.health import ErrorCounts

Source = Literal["event", "log"]

# A twin that takes longer than this is another error.
_PAIR_SECONDS = 10
_MAX_CODES = 4096


class Tally:
    def __init__(self, counts: ErrorCounts) -> None:
        self._xids = Counter(counts.xids)
        self._sxids = Counter(counts.sxids)
        self._last = dict(counts.last_xid)
        # By GPU and code: which source is ahead, by how many, and when it last spoke.
        self._unpaired: dict[tuple[str, int], tuple[Source, int, float]] = {}

    def xid(self, gpu: str, code: int, meaning: str, source: Source, now: float) -> bool:
        """False if this is the twin of one that has been counted."""
        key = (gpu, code)
        if key not in self._xids and len(self._xids) >= _MAX_CODES:
            return True
        leader, lead, when = self._unpaired.get(key, (source, 0, now))
        lead = lead if now - when <= _PAIR_SECONDS else 0
        if lead and leader != source:
            self._unpaired[key] = (leader, lead - 1, now)
            return False
        self._unpaired[key] = (source, lead + 1, now)
        self._xids[key] += 1
        self._last[gpu] = (code, meaning)
        return True

    def sxid(self, code: int) -> None:
        if code in self._sxids or len(self._sxids) < _MAX_CODES:
            self._sxids[code] += 1

    def counts(self) -> ErrorCounts:
        return ErrorCounts(dict(self._xids), dict(self._last), dict(self._sxids))
