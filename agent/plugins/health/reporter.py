"""Publishes faults as findings, on the Node and as Events."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from math import inf
from time import monotonic

from agent.plugin import Context, Event, Finding, Wish
from agent.plugin.model import DriverState, problems, worst_first
from agent.plugins.health.conditions import node_wish
from agent.plugins.health.faults import Fault, FaultTracker
from agent.plugins.health.findings import Describer
from agent.plugins.health.settings import HealthSettings

_FAULTS_OF_OTHER_PLUGINS = (
    problems.CUDA_FAILED.code,
    problems.CUDA_WRONG_RESULT.code,
    problems.GPU_NEEDS_REPLACEMENT.code,
)
_WARN_AGAIN_SECONDS = 300
# The limits for that time. Events are sent slowly after a burst, and must not delay a withdrawal's Event.
_MAX_WARNINGS, _MAX_WARNING_EVENTS = 100, 10


class FaultReporter:
    """Reports the tracker's faults, and limits how often a repeated warning is given."""

    def __init__(self, context: Context[HealthSettings], tracker: FaultTracker) -> None:
        self._context, self._tracker = context, tracker
        self._warned_at: dict[tuple[str, str], float] = {}
        self._warning_event_times = deque([-inf] * _MAX_WARNING_EVENTS, _MAX_WARNING_EVENTS)
        self._counted = context.inventory
        self._sent_to_pods: set[Event] = set()
        self._reported_withdrawn = tracker.withdrawn()
        self._has_shown_any = False

    def publish(
        self, dismissed: Iterable[str], consumed: dict[str, str], other_findings: list[Finding]
    ) -> None:
        """Update the findings, the pods' Events and the Node, and remove the consumed annotations."""
        context, gpus = self._context, self._context.inventory.gpus
        findings = self._describer().findings(
            self._tracker.faults.values(), dismissed, self._tracker.is_mended
        )
        context.report([*findings, *other_findings])
        self._reported_withdrawn = self._tracker.withdrawn()
        standing = context.state.findings.current.all
        findings += [finding for finding in standing if finding.code == problems.OUT_OF_SERVICE.code]
        findings += [finding for finding in context.inventory.findings if finding.degrades]
        self._announce_to_pods([finding for finding in findings if finding.withholds or finding.degrades])

        findings += [each for each in standing if each.code in _FAULTS_OF_OTHER_PLUGINS and each.withdraws]
        has_no_gpu = context.inventory.state in (DriverState.NO_GPU, DriverState.NOT_NEEDED)
        if gpus or findings:
            context.wish(replace(node_wish(findings, context.settings), consumed_annotations=consumed))
        elif has_no_gpu or consumed or self._has_shown_any:  # otherwise the Node keeps its last verdict
            context.wish(Wish(consumed_annotations=consumed))
        self._has_shown_any = bool(findings or consumed)

    def warn(self, fault: Fault) -> None:
        """Log and announce an incident that withdraws nothing, and so leaves no finding behind."""
        key, now = (fault.device, fault.signal), monotonic()
        since = now - _WARN_AGAIN_SECONDS
        if self._warned_at.get(key, -inf) > since:
            return
        self._warned_at = {key: when for key, when in self._warned_at.items() if when > since}
        if len(self._warned_at) >= _MAX_WARNINGS:
            return
        self._warned_at[key] = now
        finding = self._describer().finding(fault)
        self._context.log.warning(finding.message, code=finding.code, device=fault.device, fix=finding.fix)
        for event in (Event.of(finding), *self._pod_events(finding)):
            if self._warning_event_times[0] <= since:
                self._warning_event_times.append(now)
                self._context.announce(event)

    def announce_recovery(self, ended: list[Fault], how: str) -> None:
        """Announce each device that was reported as withdrawn, and has no such fault left."""
        recovered = ({fault.device for fault in ended} & self._reported_withdrawn) - self._tracker.withdrawn()
        self._reported_withdrawn -= recovered
        for device in sorted(recovered):
            self._context.log.info("A device is well again", device=device, how=how)
            self._context.announce(Event("GPURecovered", f"{device} is no longer withdrawn: {how}."))

    def _describer(self) -> Describer:
        # A GPU stays missing while the driver is away.
        if self._context.inventory.has_counted or not self._counted.has_counted:
            self._counted = self._context.inventory
        return Describer(self._context.state.settings.current, self._counted)

    def _announce_to_pods(self, findings: list[Finding]) -> None:
        """Send each pod one Event for its device's first fault. The other faults follow from that one."""
        first = {finding.device: finding for finding in reversed(worst_first(findings))}
        events = {event for finding in first.values() for event in self._pod_events(finding)}
        for event in events - self._sent_to_pods:
            self._context.announce(event)
        self._sent_to_pods = events

    def _pod_events(self, finding: Finding) -> Iterator[Event]:
        device, gpus = finding.device or "", self._context.inventory.gpus
        affected = {device, *(part.uuid for gpu in gpus if gpu.uuid == device for part in gpu.mig_devices)}
        for allocation in self._context.state.holders.current.allocations_on(affected):
            if allocation.pod and allocation.pod.name:
                yield replace(Event.of(finding), pod=allocation.pod)
