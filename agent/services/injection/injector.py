"""Keeps the CDI spec and the mount sources on disk in step with the inventory."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from agent.host.blocking import off_loop
from agent.host.tree import Host
from agent.host.writer import HostWriter
from agent.log import Log
from agent.model import problems
from agent.model.driver import Driver
from agent.model.findings import Finding, Severity
from agent.model.injection import CDI_STRATEGIES, Delivery, Plan, Strategy
from agent.model.inventory import Snapshot
from agent.model.paths import HostPath, under
from agent.model.runtime import DEFAULT_CDI_DIRS, Runtime
from agent.services.injection import cdi, links
from agent.services.injection.plan import EMPTY_DIRECTORY, GDS_FILES, make_plan
from agent.services.injection.remedy import with_remedy
from agent.services.injection.strategy import cdi_directory, choose_strategies
from agent.settings.core import InjectionSettings, Settings
from agent.state.shared import State

# Someone may tidy the files away, and a full disk may empty.
_RECHECK_SECONDS = 10

log = Log("injection")


async def keep_deliverable(state: State, host: Host) -> None:
    done_for, trail = None, host.traced()
    with state.bus.subscribe(Snapshot, Runtime, Settings) as changes:
        while True:
            await changes.wait(_RECHECK_SECONDS)
            snapshot, runtime = state.inventory.current, state.runtime.current
            # Without a driver the files stay as they are. They then lead nowhere, which fails cleanly.
            if snapshot.driver is None or runtime is None:
                continue
            settings = state.settings.current.injection
            if (snapshot, runtime, settings) == done_for and not await off_loop(trail.changed):
                continue
            # Its own writes change the trail, so one more round follows, which finds nothing to write.
            trail = host.traced()
            delivery, findings = await off_loop(_deliver, trail, snapshot, snapshot.driver, runtime, settings)
            unwritten = any(finding.code == problems.INJECTION_NOT_WRITTEN.code for finding in findings)
            done_for = None if unwritten else (snapshot, runtime, settings)
            if delivery.strategies != state.delivery.current.strategies:
                strategies = ",".join(sorted(delivery.strategies))
                log.info(
                    "Chose how to inject",
                    strategies=strategies,
                    runtime=runtime.name,
                    version=runtime.version,
                )
            state.findings.report("injection", findings)
            state.delivery.set(delivery)


def decide(
    host: Host, snapshot: Snapshot, driver: Driver, runtime: Runtime, settings: InjectionSettings
) -> tuple[Plan, frozenset[Strategy], list[Finding]]:
    """What would be delivered, and how. This writes nothing."""
    gds_files = {path: resolved for path in GDS_FILES if (resolved := host.resolve(path))}
    plan, findings = make_plan(snapshot, driver, settings, gds_files)
    strategies, objections = choose_strategies(settings, runtime)
    findings += (with_remedy(finding, host, runtime, settings) for finding in objections)
    if settings.hook and strategies & CDI_STRATEGIES and not host.resolve(settings.hook):
        findings.append(problems.HOOK_MISSING.found(f"The hook {settings.hook} does not exist on the host."))
    return plan, strategies, findings


def _deliver(
    host: Host, snapshot: Snapshot, driver: Driver, runtime: Runtime, settings: InjectionSettings
) -> tuple[Delivery, list[Finding]]:
    plan, strategies, findings = decide(host, snapshot, driver, runtime, settings)
    linked_mounts, targets = links.by_way_of_links(plan.mounts, driver.version)
    plain, with_cdi = Strategy.PLAIN in strategies, bool(strategies & CDI_STRATEGIES)

    if settings.mask_cuda_compat:
        with _writing(links.DIRECTORY, findings, needed=True):
            if not ((entry := host.entry(EMPTY_DIRECTORY)) and entry.is_directory):
                HostWriter(host).directory(EMPTY_DIRECTORY)
    # What was once handed out is kept current too: the containers of older pods restart with it.
    if plain or host.resolve(links.DIRECTORY):
        with _writing(links.DIRECTORY, findings, needed=plain):
            links.retarget(host, targets)
    directory = cdi_directory(settings, runtime)
    others = [other for other in (directory, *DEFAULT_CDI_DIRS, *runtime.cdi_dirs) if _has_spec(host, other)]
    if with_cdi or others:
        with _writing(directory, findings, needed=with_cdi):
            _write_spec(host, cdi.render_spec(plan), directory, others)
    return Delivery(plan, strategies, linked_mounts, driver.nvml), list(dict.fromkeys(findings))


@contextmanager
def _writing(directory: HostPath, findings: list[Finding], *, needed: bool) -> Iterator[None]:
    """A failure withholds the GPUs only if new pods need the files."""
    try:
        yield
    except OSError as error:
        finding = problems.INJECTION_NOT_WRITTEN.found(f"Cannot write in {directory}: {error.strerror}.")
        findings.append(finding if needed else replace(finding, severity=Severity.WARNING, withholds=False))


def _has_spec(host: Host, directory: HostPath) -> bool:
    return host.resolve(under(directory, cdi.FILE_NAME)) is not None


def _write_spec(host: Host, spec: bytes | None, directory: HostPath, others: list[HostPath]) -> None:
    writer = HostWriter(host)
    if spec:
        writer.write(under(directory, cdi.FILE_NAME), spec)
    for other in others:
        if not spec or host.resolve(other) != host.resolve(directory):
            writer.remove(under(other, cdi.FILE_NAME))
