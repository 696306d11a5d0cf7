"""A driver container that is being stopped deletes its ready file, and then tries to unload the module."""

from time import monotonic

from agent.host.tree import Host
from agent.model.driver import Driver
from agent.services.driver.layouts import CONTAINER_ROOT, OPERATOR_CONTAINER_READY

# If the driver is still there after this long, the file went for another reason.
_PATIENCE_SECONDS = 120


class Farewell:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._vouched_for: Driver | None = None
        self._since: float | None = None

    def cause(self, in_use: Driver | None) -> str | None:
        """Why the driver should be left alone right now, if it should."""
        if in_use and in_use.root != CONTAINER_ROOT:
            self._vouched_for = None
        elif self._host.resolve(OPERATOR_CONTAINER_READY):
            self._vouched_for, self._since = in_use, None
        elif self._vouched_for:
            self._since = self._since or monotonic()
            if self._host.resolve(self._vouched_for.nvml) and monotonic() - self._since < _PATIENCE_SECONDS:
                return "the driver container is stopping"
            self._vouched_for = None
        return None
