"""The time of day by the API server's clock, for what the agent writes to the cluster or reads from it."""

from contextlib import suppress
from datetime import UTC, datetime
from time import monotonic, time

# The server tells its time in whole seconds and with a delay, so a clock this close to it is more exact.
_CLOSE_SECONDS = 5


class ServerClock:
    """Follows the node's own clock until the server has answered."""

    def __init__(self) -> None:
        self._offset: float | None = None

    def set(self, now: float) -> None:
        self._offset = now - monotonic()

    def now(self) -> float:
        own = time()
        servers = own if self._offset is None else monotonic() + self._offset
        return own if abs(own - servers) < _CLOSE_SECONDS else servers

    def timestamp(self) -> str:
        return datetime.fromtimestamp(self.now(), UTC).strftime("%Y-%m-%dT%H:%M:%SZ")

    def seconds_since(self, stamp: str | None) -> float:
        """Return the age of a timestamp, or 0 if it is not valid or not past."""
        with suppress(ValueError, TypeError):
            age = datetime.fromtimestamp(self.now(), UTC) - datetime.fromisoformat(stamp or "")
            return max(0, age.total_seconds())
        return 0
