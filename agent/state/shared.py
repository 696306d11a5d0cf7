"""The agent's whole shared state. `reconcile` and `until` follow whichever cells they read."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from agent.core.bus import Bus
from agent.core.findings import FindingRegistry
from agent.core.metrics import Registry
from agent.core.reconcile import Cell, Trigger
from agent.core.watchdog import Watchdog
from agent.model import problems
from agent.model.assignments import Assignments, device_of
from agent.model.claims import Claims, Schedulable
from agent.model.controls import ControlAnnotations, ControlLabels, read_control_labels
from agent.model.daemons import DaemonReport
from agent.model.findings import Finding
from agent.model.health import ErrorCounts
from agent.model.holders import Holders
from agent.model.injection import InstalledPlan, NriState
from agent.model.inventory import Snapshot
from agent.model.memory_limits import PodKey, PodLimits
from agent.model.mps import MpsState
from agent.model.node import NodeView
from agent.model.runtime import Runtime
from agent.model.tuning import Tuning
from agent.model.validation import ActiveResult, Validation
from agent.model.vfio import Passthrough
from agent.settings.core import Settings
from agent.state.node import Answers, Outbox, Wishes, WishTable
from agent.state.offers import Offers, derive_offers, objections, out_of_service, with_held, with_passthrough
from agent.state.plugins import Plugins, PluginTable
from agent.state.vfio import vfio_objections


class State:
    def __init__(self, settings: Settings) -> None:
        self.bus = Bus()
        self.metrics = Registry()
        self.watchdog = Watchdog()
        self.settings = Cell(settings, self.bus)
        self.inventory = Cell(Snapshot(), self.bus)
        self.runtime = Cell[Runtime | None](None, self.bus)
        """None until the runtime has been asked."""
        self.nri = Cell[NriState | None](None, self.bus)
        """None until the agent has tried to register."""
        self.installed = Cell(InstalledPlan(), self.bus)
        self.holders = Cell(Holders(), self.bus)
        self.claims = Cell(Claims(), self.bus)
        self.schedulable = Cell(Schedulable(), self.bus)
        self.has_published_slices = False
        """Claims may name the GPUs from now on, so their DRA names must last."""
        self.assignments = Cell(Assignments(), self.bus)
        self.reserved = Cell[tuple[Finding, ...]](())
        """Why reservations and interrupted changes withhold devices."""
        self.driver_release = Cell[str | None](None)
        """Why a reservation wants the driver released. `controls` has this too."""
        self.is_uninstalling = Cell(False)
        """The plugins are being stopped for good, and should leave nothing for a successor."""
        self.locked = Cell(frozenset[str]())
        """The GPUs that a reservation may change right now."""
        self.rebound = Cell(frozenset[str]())
        """The addresses of the cards that the agent has taken from their driver, or is taking."""
        self.passthrough = Cell[Mapping[str, Passthrough]]({})
        """By UUID, the GPUs that are offered to virtual machines."""
        self.resets = Cell(Counter[str]())
        """How often this run of the agent has reset each GPU."""
        self.tuning = Cell[dict[str, Tuning]]({})
        """By UUID, the values of tuning rules that are in force."""
        self.resets_seen = Cell[Counter[str] | None](None)
        """The resets that the health plugin's findings take into account. None until it has reported."""
        self.mps = Cell(MpsState(), self.bus)
        self.daemons = Cell[Mapping[str, DaemonReport]]({})
        self.channel_claims = Cell[tuple[str, ...]](())
        """The claims of ComputeDomains that the node has not finished with."""
        self.memory_limits = Cell[PodLimits]({})
        self.errors = Cell(ErrorCounts(), self.bus)
        self.usage = Cell[dict[str, dict[str, float | None]]]({})
        """By UUID, how busy each device is, as `gpu-agent status` shows it."""
        self.pod_memory = Cell[Mapping[PodKey, int]]({})
        """The MiB that each container uses, for the same view."""
        self.usage_wanted = Trigger()
        """Fires when somebody has a live view open, and wants fresher figures."""
        self.validation = Cell(Validation(), self.bus)
        self.check_requests = Cell[Mapping[str, str]]({})
        """By UUID, a token for each GPU that the repair plugin withholds until its active checks have run."""
        self.check_results = Cell[Mapping[str, ActiveResult]]({})
        """By UUID, the validator's answer to the latest of those requests."""
        self.findings = FindingRegistry(self.bus)
        self.plugins = PluginTable(Plugins(), self.bus)
        self.node = Cell[NodeView | None](None, self.bus)
        """None until the Node has been read. While the API server is away, it is the last one seen."""
        self.requests = Cell(ControlAnnotations(), self.bus)
        self.wishes = WishTable(Wishes(), self.bus)
        self.events = Outbox()
        self.answers = Answers(())
        self.summary = Cell[str | None](None)
        """What the Node's summary is to be. None leaves it as it is."""

        # These are derived from the others; never set them.
        self.controls = Cell(ControlLabels(), self.bus)
        self.offers = Cell(Offers(), self.bus)
        for source in (self.settings, self.node, self.requests, self.driver_release):
            source.feeds(self._derive_control_labels)
        # The objections come first, so that a device is never on offer in between.
        common = (self.inventory, self.assignments, self.holders, self.passthrough)
        for cell in (*common, self.settings, self.requests, self.reserved, self.mps):
            cell.feeds(self._derive_objections)
        for part in (*common, self.installed, self.findings, self.plugins, self.validation):
            part.feeds(self._derive_offers)

    def unvetted(self) -> set[str]:
        """Return the GPUs that some plugin has yet to vet."""
        vetters = [each.vetted for each in self.plugins.current.by_name.values() if each.vetted is not None]
        return {
            gpu.uuid for gpu in self.inventory.current.gpus if any(gpu.uuid not in seen for seen in vetters)
        }

    def _derive_control_labels(self) -> None:
        labels = (self.node.current or self.requests.current).labels
        controls = read_control_labels(labels, ignore_false=self.settings.current.pause.ignore_false)
        self.controls.set(replace(controls, release=controls.release or self.driver_release.current))

    def _derive_objections(self) -> None:
        snapshot, assignments = self.inventory.current, self.assignments.current
        found = [
            *objections(
                snapshot.gpus, self.settings.current, self.requests.current.annotations, snapshot.detached
            )
        ]
        found += out_of_service(snapshot, self.requests.current.annotations)
        found += [*assignments.findings, *self.reserved.current]
        # Replicas are shared anyway. A whole device's ID is its UUID.
        forgotten, passed = self.holders.current.forgotten, self.passthrough.current.keys()
        for uuid in sorted(forgotten & assignments.by_uuid.keys() | passed & map(device_of, forgotten)):
            found.append(problems.STILL_HELD.found(device=uuid))
        # A GPU that is excluded or still held is not waiting for its MPS daemon.
        explained = {finding.device for finding in found if finding.withholds}
        mps = self.mps.current.objections(assignments.by_uuid) if snapshot.driver else []
        vfio = vfio_objections(snapshot, self.settings.current, self.requests.current, passed)
        found += [finding for finding in (*vfio, *mps) if finding.device not in explained]
        self.findings.report("offers", found)

    def _derive_offers(self) -> None:
        snapshot, installed = self.inventory.current, self.installed.current
        findings, unvetted = self.findings.current.all, self.unvetted()
        # These two last for milliseconds, and are not worth reporting.
        if snapshot.driver:
            findings += tuple(problems.BEING_CHECKED.found(device=uuid) for uuid in unvetted)
            if snapshot.driver.nvml != installed.library:
                findings += (problems.INJECTION_OUTDATED.found(),)
        # A GPU's first listing waits, so that a restart of the agent does not show it as unhealthy.
        listed = {offer.gpu_uuid for offers in self.offers.current.resources.values() for offer in offers}
        gpus = tuple(gpu for gpu in snapshot.gpus if gpu.uuid in listed or gpu.uuid not in unvetted)
        assignments, unchecked = self.assignments.current.by_uuid, self.validation.current.unchecked
        offers = derive_offers(gpus, assignments, installed.plan.devices, findings, unchecked)
        offers = with_passthrough(offers, self.passthrough.current, snapshot, self.findings.current.all)
        self.offers.set(with_held(offers, self.holders.current))
