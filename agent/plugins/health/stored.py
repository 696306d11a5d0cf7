"""The format of `health.json`, which keeps the faults across restarts and reboots."""

from dataclasses import dataclass, field, replace
from time import time

from agent.plugin import FileFormat, Snapshot
from agent.plugin.host import DriverLoadId, StoredLoadId, since_boot
from agent.plugin.model import DriverState
from agent.plugins.health.counters import Counters


@dataclass(frozen=True, slots=True)
class StoredFault:
    """A `Fault` that withdraws or degrades its device."""

    device: str
    gpu: str
    signal: str
    detail: str
    epoch: StoredLoadId
    was_reset: bool = False
    action_seen: bool = False
    has_baseline: bool = False


@dataclass(frozen=True, slots=True)
class StoredFaults:
    """The part of a `FaultTracker` that outlasts the process."""

    boot_id: str | None = None
    log_position: int = -1
    faults: tuple[StoredFault, ...] = ()
    strikes: dict[str, tuple[float, ...]] = field(default_factory=dict)
    """The times at which each device was withdrawn."""
    nvlinks: dict[str, int] = field(default_factory=dict)
    cleared_by: str | None = None
    since_boot: bool = False
    """False if `strikes` are in Unix time. A new version would make a rollback lose the faults."""
    pcie_widths: dict[str, tuple[int, int]] = field(default_factory=dict)
    on_nvswitch: frozenset[str] = frozenset()
    accepted_links: frozenset[str] = frozenset()
    counters: dict[str, Counters] = field(default_factory=dict)
    """Each GPU's last counters, while some fault waits for a reset."""
    dismissed: frozenset[str] = frozenset()
    """The UUIDs of absent GPUs that are not missed, and the PCI addresses of those with no name."""
    node_name: str | None = None
    early_xids: tuple[str, ...] = ()
    """The kernel log's lines about GPUs that are not listed yet. They count until `early_epoch` is over."""
    early_epoch: StoredLoadId = field(default_factory=StoredLoadId)

    def dismissed_on(self, node_name: str | None, snapshot: Snapshot) -> frozenset[str]:
        """Return the absent GPUs that are not missed. A CPU node may have a GPU node's cloned disk."""
        is_clone = self.node_name and node_name and self.node_name != node_name
        if is_clone and snapshot.state is DriverState.NO_GPU:
            return frozenset(gpu.uuid for gpu in snapshot.absent)
        return self.dismissed

    def on_current_clock(self, load_id: DriverLoadId) -> "StoredFaults":
        """Convert the withdrawal times to seconds since this boot.

        Nothing says how long the node was down, so after a reboot the last withdrawal counts as just now.
        """
        now, shift = since_boot(), 0.0
        if not self.since_boot:
            shift = now - time()
        elif load_id.rebooted_since(DriverLoadId(self.boot_id)):
            shift = now - max((when for times in self.strikes.values() for when in times), default=now)
        strikes = {
            device: tuple(min(now, when + shift) for when in times) for device, times in self.strikes.items()
        }
        return replace(self, strikes=strikes, since_boot=True)


# The kernel log cannot replace it: that keeps an Xid until the reboot, but not the reset that ended it.
FAULTS_FILE = FileFormat("health.json", StoredFaults, has_copy=True)
