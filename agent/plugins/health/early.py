"""Keeps the logged Xids of GPUs that are not in the inventory yet, as when they hang."""

from collections.abc import Iterable

from agent.plugin.host import DriverLoadId
from agent.plugins.health.lines import Xid, parse_line


class EarlyXids:
    """They count until the driver is reloaded. The lines are kept too, since those are what is stored."""

    def __init__(self, lines: Iterable[str], load_id: DriverLoadId) -> None:
        self.load_id = load_id
        self._found: dict[tuple[str, int], tuple[Xid, str]] = {}
        for line in lines:
            if isinstance(xid := parse_line(line), Xid):
                self.add(xid, line, load_id)

    @property
    def lines(self) -> tuple[str, ...]:
        return tuple(line for _, line in self._found.values())

    def add(self, xid: Xid, line: str, load_id: DriverLoadId) -> None:
        self._found[xid.bus_id, xid.code], self.load_id = (xid, line), load_id

    def take(self, bus_id: str | None) -> list[Xid]:
        """Remove and return the Xids of the GPU at this PCI address."""
        return [self._found.pop(key)[0] for key in list(self._found) if key[0] == bus_id]

    def clear(self) -> None:
        self._found.clear()
