"""Shows the agent's state on the Node: the ready condition, the driver label, Events, the start-up taint."""

from dataclasses import dataclass
from time import monotonic

from agent.core.reconcile import reconcile
from agent.host.boot import read_load_id, since_boot
from agent.host.looks import UnreadableError
from agent.host.store import FileFormat, Report, Store
from agent.host.tree import Host
from agent.kube.clock import ServerClock
from agent.model import problems
from agent.model.findings import Finding
from agent.model.inventory import DriverState
from agent.model.node import DRIVER_LABEL, READY_CONDITION, Condition, Event, NodeView, Wish, reason_of
from agent.model.summary import SUMMARY
from agent.model.text import printable
from agent.state.readiness import Readiness, readiness
from agent.state.shared import State

FAILED = "Failed"

# A restart of the agent or of the kubelet takes less than this, and is not worth two writes.
_GRACE_SECONDS = 5
_TRANSIENT = ("starting", problems.KUBELET_UNREACHABLE.code)
_ON_PURPOSE = [
    reason_of(each.code)
    for each in (
        problems.GPUS_PAUSED,
        problems.DRIVER_RELEASED,
        problems.OTHER_PLUGIN_SERVES,
        problems.VFIO_TAKEN,
        problems.VGPU_HOST,
    )
]
_NO_EVENT = (
    *(problems.API_UNREACHABLE.code, problems.API_FAILED.code),  # the server has enough to do
    problems.NO_GPU.code,  # most nodes have none
    problems.MIG_CHANGING.code,  # the MIG plugin sends one Event for all devices
)


class NodeStatus:
    """Turns the agent's readiness and findings into wishes for the Node writer, and into Events."""

    def __init__(self, state: State, host: Host, clock: ServerClock) -> None:
        self._clock = clock
        self._state = state
        self._record = WaitRecord(host, state.findings.report)
        self._began = monotonic()
        self._unready_since: float | None = self._began
        self._waited_before: float | None = None
        self._cut_off_until: float | None = None
        self._announced: set[tuple[str, str]] = set()

    async def run(self) -> None:
        self._record.read()
        await reconcile(self._step)

    def _step(self) -> float | None:
        if self._record.unreadable:
            self._record.read()
        if node := self._state.node.current:
            self._show(node)
        return 1 if self._unready_since is not None or self._record.unreadable else None

    def _show(self, node: NodeView) -> None:
        verdict, driver = readiness(self._state), self._state.inventory.current.state
        taint = self._state.settings.current.readiness.startup_taint
        present = node.conditions.get(READY_CONDITION)
        if self._waited_before is None:
            self._waited_before = max(0, self._time_waited(present) - (monotonic() - self._began))
        # Most nodes of a cluster have no GPU, and nothing is written on those.
        idle = driver is DriverState.NO_GPU and all(each["key"] != taint for each in node.taints)
        if idle or (verdict.ready and driver is not DriverState.NO_GPU):
            self._unready_since, self._waited_before = None, 0
        elif self._unready_since is None:
            self._unready_since = monotonic()

        # A start that the API server holds up must not make every node write to it when it is back.
        outage = self._state.findings.current.first(problems.API_UNREACHABLE) is not None
        if outage or self._cut_off_until is None:
            self._cut_off_until = monotonic()
        since = self._unready_since
        settled = since is None or monotonic() - max(since, self._cut_off_until) > _GRACE_SECONDS
        if idle:
            self._state.wishes.wish("agent", Wish())
        elif driver is not DriverState.STARTING or monotonic() - self._began > _GRACE_SECONDS:
            findings = self._state.findings.current.all
            self._announce([finding for finding in findings if settled or finding.code not in _TRANSIENT])
            # The label is never delayed, because people unload the module when it says `released`.
            condition = self._condition(verdict) if settled or verdict.code not in _TRANSIENT else present
            # Under this owner, an older release removes the summary. Its heartbeats would vouch for it.
            summary = self._state.summary.current or node.annotations.get(SUMMARY)
            wish = Wish(
                labels={DRIVER_LABEL: driver.value},
                annotations={SUMMARY: summary} if summary else {},
                conditions={READY_CONDITION: condition} if condition else {},
                lifted_taints=frozenset([taint] if taint and self._schedulable(verdict, node) else []),
            )
            self._state.wishes.wish("agent", wish)

    def _time_waited(self, present: Condition | None) -> float:
        """Return how long the node has already been unready under earlier runs of the agent."""
        if not present or present.status is not False or present.reason in _ON_PURPOSE:
            return 0
        if self._record.is_empty:  # the Node's condition is then the only record
            return self._clock.seconds_since(present.since)
        if (waited := self._record.time_waited()) is not None:
            return waited
        # After a reboot, only a deadline that has passed is known.
        return self._state.settings.current.readiness.deadline if present.reason == FAILED else 0

    def _condition(self, verdict: Readiness) -> Condition:
        message = printable(verdict.message)
        if self._unready_since is None:
            return Condition(verdict.working, reason_of(verdict.code), message)
        waited = monotonic() - self._unready_since + (self._waited_before or 0)
        self._record.note(waited)
        deadline = self._state.settings.current.readiness.deadline
        if waited > deadline:
            lead = f"No GPU on offer after {deadline:g} s; still trying."
            return Condition(False, FAILED, f"{lead} {verdict.code}: {message}")
        return Condition(False, reason_of(verdict.code), message)

    def _schedulable(self, verdict: Readiness, node: NodeView) -> bool:
        """Return whether the scheduler can see a GPU. The kubelet updates the Node up to 10 s late."""
        if verdict.code == problems.VGPU_HOST.code:  # the agent will never offer one here
            return True
        if self._state.offers.current.awaits_checks:
            return False
        names = self._state.offers.current.resources
        shown = any(node.allocatable.get(name, "0") != "0" for name in names)
        return verdict.code == "serving" and (shown or bool(self._state.schedulable.current.uuids))

    def _announce(self, findings: list[Finding]) -> None:
        """Send an Event for each finding that is new since the last call."""
        for finding in findings:
            if finding.code not in _NO_EVENT and (finding.code, finding.message) not in self._announced:
                self._state.events.post(Event.of(finding))
        self._announced = {(finding.code, finding.message) for finding in findings}


@dataclass(frozen=True, slots=True)
class StoredWait:
    """The content of waiting.json."""

    boot_id: str | None
    began: float
    """When the node became unready, in seconds since that boot."""


class WaitRecord:
    """Stores when the node became unready, so that a restart does not reset the readiness deadline."""

    def __init__(self, host: Host, report: Report) -> None:
        self.unreadable = False
        self._host = host
        self._store = Store(host, FileFormat("waiting.json", StoredWait, may_bar=False), report)
        self._stored: StoredWait | None = None
        self._boot_id: str | None = None

    def read(self) -> None:
        try:
            self._stored, self._boot_id = self._store.load(), read_load_id(self._host).boot_id
        except UnreadableError:
            self.unreadable = True
        else:
            self.unreadable = False

    @property
    def is_empty(self) -> bool:
        return self._stored is None

    def time_waited(self) -> float | None:
        """Return how long earlier runs of the agent have waited, or None unless that was in this boot."""
        stored = self._stored
        return max(0, since_boot() - stored.began) if stored and stored.boot_id == self._boot_id else None

    def note(self, waited: float) -> None:
        wait, stored = StoredWait(self._boot_id, since_boot() - waited), self._stored
        is_known = stored and stored.boot_id == wait.boot_id and abs(stored.began - wait.began) < 1
        if not (self.unreadable or is_known):
            self._stored = wait
            self._store.save(wait)
