"""The plugin interface: a name, a settings model and one coroutine. See `docs/plugins.md`."""

from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from typing import Generic, TypeVar

from agent.host.tree import Host
from agent.log import Log
from agent.model.findings import Finding, Problem, Severity
from agent.model.inventory import Snapshot
from agent.settings.types import PluginSettings
from agent.state.offers import Offers
from agent.state.shared import State

__all__ = ["Context", "Finding", "Offers", "Plugin", "PluginSettings", "Problem", "Severity", "Snapshot"]

S = TypeVar("S", bound=PluginSettings)


class Context(Generic[S]):
    """All that a plugin gets. Built-in plugins get the same."""

    def __init__(self, name: str, state: State, host: Host) -> None:
        self.name = name
        self.state = state
        self.bus = state.bus
        self.host = host
        self.log = Log(name)

    @property
    def settings(self) -> S:
        """This plugin's own section, as it is now."""
        section: S = getattr(self.state.settings.current, self.name)
        return section

    @property
    def inventory(self) -> Snapshot:
        return self.state.inventory.current

    @property
    def offers(self) -> Offers:
        return self.state.offers.current

    def report(self, findings: Iterable[Finding] = (), *, topic: str = "") -> None:
        """Replace this plugin's findings on `topic`. They outlast a crash of the plugin."""
        self.state.findings.report(f"{self.name}/{topic}", findings)

    def serving(self, resources: Iterable[str]) -> None:
        """Say which resources the kubelet is hearing of from this plugin. Readiness follows from it."""
        self.state.plugins.update(self.name, serving=frozenset(resources))


@dataclass(frozen=True, slots=True)
class Plugin(Generic[S]):
    name: str
    settings: type[S]
    run: Callable[[Context[S]], Awaitable[None]]
    """Runs until it is cancelled. If it raises, it is called again after a back-off."""
    serves_devices: bool = False
    """The agent is then not ready until the plugin has called `serving`."""
