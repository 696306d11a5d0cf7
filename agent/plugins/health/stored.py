"""The book on disk. `doctor` reads it too, so that it tells of the same faults as the agent."""

from collections.abc import Sequence

from agent.host.store import Report, Store
from agent.host.tree import Host
from agent.model.devices import Gpu
from agent.model.findings import Finding
from agent.plugins.health.book import Memory
from agent.plugins.health.explain import finding_of
from agent.plugins.health.settings import HealthSettings


def memory_store(host: Host, report: Report | None = None) -> Store[Memory]:
    return Store(host, "health.json", Memory, report)


def stored_findings(host: Host, settings: HealthSettings, gpus: Sequence[Gpu]) -> list[Finding]:
    memory = memory_store(host).load() if settings.enabled else None
    findings = (finding_of(fault, settings.rule(fault.signal), gpus) for fault in (memory or Memory()).faults)
    return [finding for finding in findings if finding.withholds]
