"""The agent's whole shared state. To hear of a cell's changes, subscribe to the type of its value."""

from agent.model.coordination import Coordination, read_coordination
from agent.model.injection import Delivery
from agent.model.inventory import Snapshot
from agent.model.node import NodeView
from agent.model.runtime import Runtime
from agent.settings.core import Settings
from agent.state.board import Board
from agent.state.bus import Bus, Cell
from agent.state.node import Outbox, Wishes, WishTable
from agent.state.offers import Offers, derive_offers
from agent.state.plugins import Plugins, PluginTable


class State:
    def __init__(self, settings: Settings) -> None:
        self.bus = Bus()
        self.settings = Cell(self.bus, settings)
        self.inventory = Cell(self.bus, Snapshot())
        self.runtime = Cell[Runtime | None](self.bus, None)
        """None until the runtime has been asked."""
        self.delivery = Cell(self.bus, Delivery())
        self.findings = Board(self.bus)
        self.plugins = PluginTable(self.bus, Plugins())
        self.node = Cell[NodeView | None](self.bus, None)
        """None until the Node has been read. While the API server is away, it is the last one seen."""
        self.wishes = WishTable(self.bus, Wishes())
        self.events = Outbox(self.bus)

        # These are derived from the others; never set them.
        self.coordination = Cell(self.bus, Coordination())
        self.offers = Cell(self.bus, Offers())
        for source in (self.settings, self.node):
            source.feeds(self._derive_coordination)
        for cell in (self.settings, self.inventory, self.delivery, self.findings):
            cell.feeds(self._derive_offers)

    def _derive_coordination(self) -> None:
        labels = self.node.current.labels if self.node.current else {}
        self.coordination.set(
            read_coordination(labels, ignore_false=self.settings.current.pause.ignore_false)
        )

    def _derive_offers(self) -> None:
        previous = self.offers.current.findings
        offers = derive_offers(
            self.inventory.current.gpus,
            self.delivery.current.plan.devices,
            (finding for finding in self.findings.current.all if finding not in previous),
            self.settings.current,
        )
        self.offers.set(offers)
        self.findings.report("offers", offers.findings)
