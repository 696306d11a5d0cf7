"""Says what the book holds, everywhere at once, and each thing no more often than is of use."""

from dataclasses import replace
from time import monotonic

from agent.model import problems
from agent.model.coordination import OUT_OF_SERVICE
from agent.model.findings import Finding
from agent.model.inventory import DriverState
from agent.model.node import Event, Wish
from agent.plugin import Context
from agent.plugins.health.book import Book, Fault
from agent.plugins.health.explain import finding_of, node_wish, pod_events
from agent.plugins.health.settings import HealthSettings
from agent.plugins.health.table import Remedy, Rule, Verdict
from agent.services.node.status import event_of
from agent.state.offers import device_name, read_selector, selected

_WARN_AGAIN_SECONDS = 300
_MAX_WARNED = 1000
_OUT_OF_SERVICE = Rule("an operator took it out of service", Verdict.WITHDRAW, Remedy.NONE)


class Teller:
    def __init__(self, context: Context[HealthSettings], book: Book) -> None:
        self._context = context
        self._book = book
        self._warned: dict[tuple[str, str], float] = {}
        self._told_pods: set[Event] = set()

    def publish(self, consumed: dict[str, str], complaints: list[Finding]) -> None:
        context, settings, gpus = self._context, self._context.settings, self._context.inventory.gpus
        rules = [(fault, settings.rule(fault.signal)) for _, fault in sorted(self._book.faults.items())]
        # An Xid says more than the states that follow from it, so it leads.
        rules.sort(key=lambda pair: not pair[0].signal.startswith("xid"))
        found = [(finding_of(fault, rule, gpus), rule) for fault, rule in rules]

        terms, bad_terms = read_selector(context.state.requests.current.annotations, OUT_OF_SERVICE, gpus)
        for gpu, device in selected(terms, gpus):
            message = f"{device_name(gpu, device)} ({device.uuid}) is listed in {OUT_OF_SERVICE}."
            found.append((problems.OUT_OF_SERVICE.found(message, device=device.uuid), _OUT_OF_SERVICE))
        context.report([*(finding for finding, _ in found), *bad_terms, *complaints])

        withdrawn = [(finding, rule) for finding, rule in found if finding.withholds]
        if gpus or withdrawn:
            context.wish(replace(node_wish(withdrawn, settings), consumed_annotations=consumed))
        elif context.inventory.state is DriverState.NO_GPU:
            context.wish(Wish())
        events = {event for finding, _ in withdrawn for event in self._for_pods(finding)}
        for event in events - self._told_pods:
            context.announce(event)
        self._told_pods = events

    def warn(self, fault: Fault) -> None:
        """For an incident that withdraws nothing, and so leaves no finding behind."""
        key, now = (fault.device, fault.signal), monotonic()
        if now < self._warned.get(key, 0):
            return
        if len(self._warned) > _MAX_WARNED:
            self._warned = {key: until for key, until in self._warned.items() if until > now}
        self._warned[key] = now + _WARN_AGAIN_SECONDS
        finding = finding_of(fault, self._context.settings.rule(fault.signal), self._context.inventory.gpus)
        self._context.log.warning(finding.message, code=finding.code, device=fault.device, fix=finding.fix)
        for event in (event_of(finding), *self._for_pods(finding)):
            self._context.announce(event)

    def recovered(self, faults: list[Fault], how: str) -> None:
        for device in dict.fromkeys(fault.device for fault in faults if self._book.withdraws(fault)):
            if not any(f.device == device and self._book.withdraws(f) for f in self._book.faults.values()):
                self._context.log.info("A device is well again", device=device, how=how)
                self._context.announce(Event("GPURecovered", f"{device} is no longer withdrawn: {how}."))

    def _for_pods(self, finding: Finding) -> list[Event]:
        holders, gpus = self._context.state.holders.current, self._context.inventory.gpus
        return list(pod_events(event_of(finding), finding.device or "", gpus, holders))
