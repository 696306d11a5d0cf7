"""Whether the agent is doing its job, and if not, the first reason why."""

from typing import NamedTuple

from agent.model.findings import Finding, Severity
from agent.model.inventory import DriverState
from agent.model.text import counted
from agent.state.shared import State


class Readiness(NamedTuple):
    ready: bool
    code: str
    message: str


def readiness(state: State) -> Readiness:
    snapshot, offers = state.inventory.current, state.offers.current
    if snapshot.state is DriverState.NO_GPU:
        return Readiness(True, "no-gpu", "This node has no NVIDIA GPU.")

    servers = [s.serving for s in state.plugins.current.by_name.values() if s.serving is not None]
    if not servers and snapshot.state is DriverState.READY:
        return Readiness(True, "driver-ready", "The driver works. No plugin that serves GPUs is on.")
    served = sorted(frozenset[str]().union(*servers))
    if amounts := [f"{count} {name}" for name in served if (count := offers.available(name))]:
        return Readiness(True, "serving", f"On offer: {', '.join(amounts)}.")

    if cause := next(filter(_prevents_serving, state.findings.current.all), None):
        return Readiness(False, cause.code, f"{cause.message} {cause.fix}")
    if snapshot.state is DriverState.READY and state.delivery.current.strategies and not offers.resources:
        return Readiness(
            False, "no-devices", f"None of {counted(len(snapshot.gpus), 'GPU')} has a device to offer."
        )
    return Readiness(False, "starting", "The agent is starting.")


def _prevents_serving(finding: Finding) -> bool:
    return finding.withholds or finding.severity is Severity.ERROR
