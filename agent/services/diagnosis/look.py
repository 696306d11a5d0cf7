"""One look at a node, with no running agent and no change to the host."""

from dataclasses import dataclass

from agent.host.tree import Host
from agent.model.findings import Finding, worst_first
from agent.model.inventory import Snapshot
from agent.model.runtime import Runtime
from agent.services.driver.survey import Surveyor
from agent.services.injection.injector import decide
from agent.services.runtime.probe import identify_runtime
from agent.settings.core import Settings
from agent.state.offers import objections
from agent.state.roles import assign_roles


@dataclass(frozen=True, slots=True)
class Diagnosis:
    snapshot: Snapshot
    runtime: Runtime
    findings: list[Finding]


async def diagnose(settings: Settings) -> Diagnosis:
    host = Host(settings.host)
    surveyor = Surveyor(host)
    try:
        snapshot = await surveyor.survey(settings.driver.model_copy(update={"prepare_node": False}))
    finally:
        await surveyor.close()
    runtime = await identify_runtime(host)
    findings = list(snapshot.findings)
    if snapshot.driver:
        findings += decide(host, snapshot, snapshot.driver, runtime, settings.injection)[2]
        findings += objections(snapshot.gpus, settings, {})
        findings += assign_roles(snapshot.gpus, settings).flaws
    return Diagnosis(snapshot, runtime, worst_first(findings))
