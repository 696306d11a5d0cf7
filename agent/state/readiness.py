"""Whether the agent is doing its job, and if not, the first reason why."""

from typing import NamedTuple

from agent.model import problems
from agent.model.findings import Finding, Severity
from agent.model.inventory import DriverState
from agent.model.text import counted
from agent.state.shared import State

# No GPU is on offer, and that is as it should be.
_AS_INTENDED = (problems.NO_GPU, problems.DRIVER_RELEASING, problems.DRIVER_RELEASED, problems.GPUS_PAUSED)
_OBSTACLES = (
    problems.NOT_THE_ONLY_AGENT,
    problems.KUBELET_UNREACHABLE,
    problems.PLUGIN_FAILED,
    problems.GPU_UNIDENTIFIED,
    problems.GPU_INACCESSIBLE,
)


class Readiness(NamedTuple):
    ready: bool
    """What the probe says."""
    code: str
    message: str

    @property
    def working(self) -> bool:
        return self.code in ("serving", "driver-ready")


def readiness(state: State) -> Readiness:
    snapshot, offers, findings = state.inventory.current, state.offers.current, state.findings.current.all
    for problem in _AS_INTENDED:
        if cause := next((finding for finding in findings if finding.code == problem.code), None):
            return Readiness(True, cause.code, cause.message)

    servers = [s.serving for s in state.plugins.current.by_name.values() if s.serving is not None]
    if not servers and state.plugins.current.by_name and snapshot.state is DriverState.READY:
        return Readiness(True, "driver-ready", "The driver works. No plugin that serves GPUs is on.")
    served = sorted(frozenset[str]().union(*servers))
    if amounts := [f"{count} {name}" for name in served if (count := offers.available(name))]:
        return Readiness(True, "serving", f"On offer: {', '.join(amounts)}.")

    reasons = [offer.withheld for listed in offers.resources.values() for offer in listed]
    if reasons and all(
        withheld and all(f.severity is Severity.INFO for f in withheld) for withheld in reasons
    ):
        return Readiness(True, reasons[0][0].code, reasons[0][0].message)  # excluded, or changing over

    # One withheld GPU is not the reason while others are only waiting for the kubelet.
    all_withheld = not any(map(offers.available, offers.resources))
    for finding in findings:
        if _is_obstacle(finding) or (
            finding.withholds and (finding.device is None or (offers.resources and all_withheld))
        ):
            return Readiness(False, finding.code, f"{finding.message} {finding.fix}")
    if snapshot.state is DriverState.READY and state.delivery.current.strategies and not offers.resources:
        return Readiness(
            False, "no-devices", f"None of {counted(len(snapshot.gpus), 'GPU')} has a device to offer."
        )
    return Readiness(False, "starting", "The agent is starting.")


def _is_obstacle(finding: Finding) -> bool:
    return any(finding.code == problem.code for problem in _OBSTACLES)
