"""Says on the Node how the agent is doing: a condition, the driver's state, Events, the start-up taint."""

from contextlib import suppress
from datetime import UTC, datetime
from time import monotonic

from agent.model import problems
from agent.model.findings import Finding, Severity
from agent.model.inventory import DriverState, Snapshot
from agent.model.node import PREFIX, Condition, Event, NodeView, Wish, reason_of
from agent.model.text import printable
from agent.settings.core import Settings
from agent.state.board import Findings
from agent.state.offers import Offers
from agent.state.plugins import Plugins
from agent.state.readiness import Readiness, readiness
from agent.state.shared import State

CONDITION = "GPUReady"
DRIVER_LABEL = f"{PREFIX}driver"
FAILED = "Failed"

# A restart of the agent or of the kubelet passes in less, and is not worth two writes.
_BLIP_SECONDS = 5
_BLIPS = ("starting", problems.KUBELET_UNREACHABLE.code)
_ON_PURPOSE = (reason_of(problems.GPUS_PAUSED.code), reason_of(problems.DRIVER_RELEASED.code))
# The first could only be sent once it is over, and the second is no news.
_NO_EVENT = (problems.API_UNREACHABLE.code, problems.NO_GPU.code)


class NodeStatus:
    def __init__(self, state: State) -> None:
        self._state = state
        self._unready_since: float | None = monotonic()
        self._was_ready = False
        self._announced: set[tuple[str, str]] = set()

    async def run(self) -> None:
        with self._state.bus.subscribe(Snapshot, Offers, Findings, Plugins, NodeView, Settings) as changes:
            while True:
                await changes.wait(None if self._unready_since is None else 1)
                if node := self._state.node.current:
                    self._converge(node)

    def _converge(self, node: NodeView) -> None:
        verdict, driver = readiness(self._state), self._state.inventory.current.state
        taint = self._state.settings.current.readiness.startup_taint
        # Most nodes of a cluster have no GPU, and nothing is written on those.
        idle = driver is DriverState.NO_GPU and all(present["key"] != taint for present in node.taints)
        if idle or (verdict.ready and driver is not DriverState.NO_GPU):
            self._unready_since, self._was_ready = None, True
        elif self._unready_since is None:
            self._unready_since = monotonic()

        settled = self._unready_since is None or monotonic() - self._unready_since > _BLIP_SECONDS
        self._announce([f for f in self._state.findings.current.all if settled or f.code not in _BLIPS])
        if idle:
            self._state.wishes.wish("agent", Wish())
        elif settled or verdict.code not in _BLIPS:
            condition = self._condition(verdict, node.conditions.get(CONDITION))
            lifted = frozenset([taint] if taint and self._schedulable(verdict, node) else [])
            wish = Wish(
                labels={DRIVER_LABEL: driver.value}, conditions={CONDITION: condition}, lifted_taints=lifted
            )
            self._state.wishes.wish("agent", wish)

    def _condition(self, verdict: Readiness, present: Condition | None) -> Condition:
        message = printable(verdict.message)
        if self._unready_since is None:
            return Condition(verdict.working, reason_of(verdict.code), message)
        waited = monotonic() - self._unready_since
        if present and present.status is False and not self._was_ready and present.reason not in _ON_PURPOSE:
            waited = max(waited, _age(present))  # a restart does not buy more time
        deadline = self._state.settings.current.readiness.deadline
        if waited > deadline:
            lead = f"No GPU on offer after {deadline:g} s; still trying."
            return Condition(False, FAILED, f"{lead} {verdict.code}: {message}")
        return Condition(False, reason_of(verdict.code), message)

    def _schedulable(self, verdict: Readiness, node: NodeView) -> bool:
        """The scheduler reads the Node, which the kubelet tells up to 10 s after we tell the kubelet."""
        names = self._state.offers.current.resources
        return verdict.code == "serving" and any(node.allocatable.get(name, "0") != "0" for name in names)

    def _announce(self, findings: list[Finding]) -> None:
        standing = set()
        for finding in findings:
            if finding.code not in _NO_EVENT:
                standing.add(key := (finding.code, finding.message))
                if key not in self._announced:
                    self._state.events.post(event_of(finding))
        self._announced = standing


def event_of(finding: Finding) -> Event:
    device = f"{finding.device}: " if finding.device and finding.device not in finding.message else ""
    return Event(
        reason_of(finding.code),
        f"{device}{finding.message} Fix: {finding.fix}",
        finding.severity is not Severity.INFO,
    )


def _age(condition: Condition) -> float:
    with suppress(ValueError, TypeError):
        return (datetime.now(UTC) - datetime.fromisoformat(condition.since or "")).total_seconds()
    return 0
